// Sessions without libkvside, over one socket that does not wait for its replies.
#pragma once

#include <fcntl.h>

#include "shm/files.h"
#include "support/harness.h"

namespace kvside::test {

class RawSessions {
 public:
  // The sessions have the ids 1 to `count`. ZeroMQ reads no more than `replies_read_ahead` before receive() is called.
  explicit RawSessions(const Sidecar& sidecar, uint64_t count = 1, int replies_read_ahead = 1000)
      : lock_(open_file(sidecar.dir() + "/lock", O_RDONLY)) {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::rcvtimeo, 60'000);
    socket_.set(zmq::sockopt::rcvhwm, replies_read_ahead);
    socket_.connect("ipc://" + sidecar.dir() + "/control.sock");
    for (uint64_t session = 1; session <= count; ++session) {
      EXPECT_TRUE(try_lock_byte(lock_, session));
      EXPECT_EQ(ask({.verb = "hello", .session = session, .version = 1}), KVS_OK);
    }
  }

  void send(const Request& request) {
    socket_.send(zmq::buffer(encode(request)));
    ++unanswered;
  }
  // Fills `reply`, whose views last until the next call.
  kvs_status receive() {
    if (!socket_.recv(frame_)) throw Error(KVS_TIMEOUT, "{} requests have no reply", unanswered);
    decode(frame_.to_string_view(), reply = {});
    --unanswered;
    return to_status(reply.status);
  }
  kvs_status ask(const Request& request) {
    while (unanswered != 0) receive();
    send(request);
    return receive();
  }
  // As if the process had died.
  void die() { lock_ = Fd(); }

  size_t unanswered = 0;
  Reply reply;

 private:
  Fd lock_;
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::dealer};
  zmq::message_t frame_;
};

}  // namespace kvside::test

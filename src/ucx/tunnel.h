// Carries transfers over ZeroMQ with CURVE, in place of UCX, through the port that peers' requests come to.
//
// So the tunnel owns that port's socket, and passes the requests on to the server for peers. A reader makes a separate
// connection for transfers, so no request waits in a queue behind payload.
#pragma once

#include <atomic>
#include <map>
#include <set>

#include "base/posix.h"
#include "protocol/dialer.h"
#include "ucx/messenger.h"

namespace kvside::ucx {

class Tunnel final : public Messenger {
 public:
  // `listener` is a ROUTER whose callers have their key's proof as User-Id. `requests` is an endpoint in `context`:
  // it gets each request with two frames in front, the caller's host and User-Id, and returns those with the reply.
  Tunnel(zmq::context_t& context, zmq::socket_t listener, const std::string& requests);

  void receive(unsigned message, Receiver receiver) override { receivers_[message] = std::move(receiver); }
  uint64_t connect(const Door& door) override;
  void close(uint64_t channel) override;
  [[nodiscard]] bool is_open(uint64_t channel) const override { return channels_.contains(channel); }
  [[nodiscard]] unsigned sends_in_flight(uint64_t channel) const override { return *channels_.at(channel).sends; }

  bool progress() override;
  bool arm() override { return ready_.empty() && failed_.empty(); }
  [[nodiscard]] int fd() const override { return epoll_.get(); }

 private:
  // A channel has a dialer if this side connected, and otherwise a caller.
  struct Channel {
    std::unique_ptr<Dialer> dialer;
    std::shared_ptr<const ClusterKey> unproved;  // Until the listener has shown that it has this key.
    std::string caller;
    std::shared_ptr<std::atomic<unsigned>> sends = std::make_shared<std::atomic<unsigned>>(0);
  };
  struct Parcel;

  void post(uint64_t channel, unsigned message, std::string_view header, const Pieces& data,
            const Guard& guard) override;
  void watch(int fd, uint64_t channel);
  // serve_listener() and serve_dialer() each take one message, and return whether there may be more.
  bool serve_listener();
  bool serve_dialer(uint64_t id, Channel& channel);
  uint64_t channel_of(const std::string& caller, std::string_view proof);
  void deliver(uint64_t channel, std::string_view head, std::string_view data);

  zmq::context_t& context_;
  zmq::socket_t listener_, requests_;
  Fd epoll_;
  std::shared_ptr<Signal> has_sent_ = std::make_shared<Signal>();
  std::map<unsigned, Receiver> receivers_;
  std::map<uint64_t, Channel> channels_;
  std::map<std::string, uint64_t> callers_;
  uint64_t last_channel_ = 0;
  // Any call on a socket can use up the event on its descriptor, so a socket stays listed until it has nothing left.
  std::set<uint64_t> ready_;
  std::vector<uint64_t> failed_;
};

}  // namespace kvside::ucx

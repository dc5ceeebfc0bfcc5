#pragma once

#include <functional>
#include <string>

#include "protocol/dialer.h"
#include "protocol/messages.h"
#include "shm/records.h"
#include "sidecar/loop/reactor.h"

namespace kvside {

// Who sent a request. Keep a copy to answer later.
struct Caller {
  std::vector<std::string> envelope;
  uint64_t request_id = 0;
};

// A ROUTER that is bound there, with the bounds that every listener has.
zmq::socket_t listen_at(zmq::context_t& context, const std::string& endpoint, const Prepare& prepare);

// A ROUTER socket that takes requests and sends replies. Whatever its handler throws becomes the reply.
class RequestServer {
 public:
  // Requests come here from the tunnel, which says in their envelopes what it knew of their connections.
  static constexpr const char* kBehindTunnel = "inproc://tunnelled-requests";

  using Handler = std::function<void(const Request& request, const Caller& caller)>;

  RequestServer(zmq::context_t& context, Reactor& reactor, const Records& records, const std::string& endpoint,
                Handler handler, const Prepare& prepare = {});
  RequestServer(const RequestServer&) = delete;
  RequestServer& operator=(const RequestServer&) = delete;
  ~RequestServer() { reactor_.forget(fd_); }

  // Never waits: the reply to a caller that has gone, or reads nothing, is dropped.
  void send(const Caller& caller, Reply reply);

  // With the port that was picked.
  [[nodiscard]] std::string endpoint() const { return socket_.get(zmq::sockopt::last_endpoint); }
  // Where the request that is being handled came from, if that was over TCP.
  [[nodiscard]] std::string_view caller_host() const;
  // What the authentication called its connection.
  [[nodiscard]] std::string_view caller_user() const;
  [[nodiscard]] uint64_t requests() const { return requests_; }
  [[nodiscard]] uint64_t refusals() const { return refusals_; }

  std::string_view role;  // Goes into every reply.

 private:
  bool serve();
  void handle(std::string_view frame, bool fits_envelope);

  zmq::socket_t socket_;
  Reactor& reactor_;
  const Records& records_;
  Handler handler_;
  int fd_;
  bool is_behind_tunnel_;
  Caller caller_;
  const zmq::message_t* serving_ = nullptr;
  uint64_t requests_ = 0, refusals_ = 0;
};

}  // namespace kvside

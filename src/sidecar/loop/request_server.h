#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "protocol/dialer.h"
#include "protocol/messages.h"
#include "shm/records.h"
#include "sidecar/loop/latency.h"
#include "sidecar/loop/reactor.h"
#include "sidecar/loop/sliced.h"

namespace kvside {

// The most that one connection can make the sidecar keep: of requests that are not done, and of unread replies.
constexpr size_t kConnectionBytesMax = size_t{128} << 20U;

// A request, and the way back to its sender. To answer later, keep a copy: every copy keeps the request's views valid,
// and the request counts against its connection until the last copy goes.
class Caller {
 public:
  [[nodiscard]] const Request& request() const;
  // The sender's address. For a local sender, ZeroMQ ends it with what SO_PEERCRED gives: ":uid:gid:pid".
  [[nodiscard]] const std::string& host() const;

  // Never waits. The reply to a sender that has gone is dropped.
  void reply(Reply reply) const;
  void refuse(const Error& error) const;
  // For a reply that takes several slices to make: append that many packed extents to the frame, and send() it.
  [[nodiscard]] std::string begin_reply(Reply reply, size_t extents) const;
  void send(std::string frame) const;
  // Runs the remaining slices, after those of earlier requests. What the work throws becomes the reply.
  void finish(Sliced work) const;

 private:
  friend class RequestServer;
  struct Received;

  explicit Caller(std::shared_ptr<Received> received) : received_(std::move(received)) {}

  std::shared_ptr<Received> received_;
};

// A ROUTER socket and its table of verbs. An Error that a handler throws becomes the reply.
class RequestServer {
 public:
  using Handler = std::function<void(const Request& request, const Caller& caller)>;

  RequestServer(zmq::context_t& context, Reactor& reactor, const Records& records, const std::string& endpoint,
                const Prepare& prepare = {});
  RequestServer(const RequestServer&) = delete;
  RequestServer& operator=(const RequestServer&) = delete;
  ~RequestServer() { reactor_.forget(fd_); }

  // `verb` is a literal. The handler gets that literal as the request's verb, so it may keep the view.
  void serve(std::string_view verb, Handler handler) { verbs_.emplace(verb, std::move(handler)); }

  // What the authentication called the connection of the request that is being handled.
  [[nodiscard]] std::string_view caller_user() const;
  [[nodiscard]] uint64_t requests() const { return requests_; }
  [[nodiscard]] uint64_t refusals() const { return refusals_; }
  // The loop's time on each request, by verb.
  [[nodiscard]] const Latencies& latencies() const { return latencies_; }

  // Runs before the handler of every verb.
  Handler first = [](const Request& /*request*/, const Caller& /*caller*/) {};
  std::string_view role;                               // Goes into every reply.
  std::string_view unknown_verb = "there is no verb";  // How the refusal of any other verb begins.

 private:
  friend class Caller;

  // What one connection has made the sidecar keep.
  struct Account {
    size_t request_bytes = 0, sliced_requests = 0;
    std::atomic<size_t> reply_bytes = 0;  // ZeroMQ's own thread lowers this.
  };
  struct Unfinished {
    Caller caller;
    Sliced work;
  };

  bool receive();
  void handle(std::vector<std::string> envelope, zmq::message_t& frame, bool fits_envelope);
  void admit(Caller::Received& received);
  void stamp(const Caller& caller, Reply& reply) const;
  bool run_slice();
  void count_time(Caller::Received& received, Time since);

  zmq::socket_t socket_;
  Reactor& reactor_;
  const Records& records_;
  int fd_;
  std::unordered_map<std::string_view, Handler> verbs_;
  std::unordered_map<std::string, std::shared_ptr<Account>> accounts_;  // By ZeroMQ's id of the connection.
  size_t accounts_after_sweep_ = 0;
  // One request at a time makes progress, so only one has the memory of a large reply or lease.
  std::deque<Unfinished> unfinished_;
  const zmq::message_t* serving_ = nullptr;
  uint64_t requests_ = 0, refusals_ = 0;
  Latencies latencies_;
};

}  // namespace kvside

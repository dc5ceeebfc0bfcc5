#include "sidecar/loop/request_server.h"

#include "base/size.h"
#include "protocol/cluster_key.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// Leaves the rest queued, so that a flood of requests cannot delay timers or other sockets.
constexpr unsigned kRequestsPerTurn = 32;
// A REQ socket's envelope has three frames at most: its identity, the request's number, and an empty one.
constexpr size_t kEnvelopeFramesMax = 4, kEnvelopeFrameBytesMax = 255;
// Messages that ZeroMQ queues for each connection. One client can have a reply on the way for every task.
constexpr int kRequestsQueued = kConnectionBytesMax / kFrameBytesMax, kRepliesQueued = 4096;
// A message up to this size passes whatever its connection holds, so an unlock is never refused. The counts of waiting
// requests and of queued replies bound these.
constexpr size_t kSmallMessageBytes = 4096;
constexpr size_t kSlicedRequestsMax = 4096;
// ZeroMQ leaves a smaller frame in its receive buffer, so a kept frame would keep that whole buffer.
constexpr size_t kSharedFrameBytesMax = 8192;

size_t bytes_of_lists(const Request& request) {
  size_t bytes = 0;
  for (const auto* list : {&request.namespaces, &request.layouts, &request.keys, &request.peers, &request.sources,
                           &request.places, &request.orders}) {
    bytes += list->capacity() * sizeof(kvs_bytes);
  }
  for (const auto* list : {&request.release, &request.sizes, &request.checksums, &request.indices}) {
    bytes += list->capacity() * sizeof(uint64_t);
  }
  return bytes;
}

zmq::socket_t listen_at(zmq::context_t& context, const std::string& endpoint, const Prepare& prepare) {
  zmq::socket_t socket(context, zmq::socket_type::router);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::maxmsgsize, kFrameBytesMax);
  socket.set(zmq::sockopt::rcvhwm, kRequestsQueued);
  socket.set(zmq::sockopt::sndhwm, kRepliesQueued);
  socket.set(zmq::sockopt::backlog, static_cast<int>(kSessionsMax));
  socket.set(zmq::sockopt::ipv6, endpoint.starts_with("tcp://["));
  socket.set(zmq::sockopt::tcp_keepalive, 1);
  if (prepare) prepare(socket);
  try {
    socket.bind(endpoint);
  } catch (const zmq::error_t& error) {
    throw Error(KVS_SYSTEM, "cannot listen on {:?}: {}", endpoint, error.what());
  }
  return socket;
}

}  // namespace

// ---- Replying ----

struct Caller::Received {
  Received(RequestServer& to, std::vector<std::string> frames) : server(to), envelope(std::move(frames)) {}
  Received(const Received&) = delete;
  Received& operator=(const Received&) = delete;
  ~Received() {
    if (account) account->request_bytes -= bytes;
  }

  RequestServer& server;
  std::vector<std::string> envelope;
  std::string host;
  zmq::message_t frame;
  Request request;  // Its views point into the frame.
  std::shared_ptr<RequestServer::Account> account;
  size_t bytes = 0;  // As charged to the account.
  size_t unfinished = 0;
  Clock::duration spent{};
  bool is_timed = false;
};

const Request& Caller::request() const { return received_->request; }
const std::string& Caller::host() const { return received_->host; }

void RequestServer::stamp(const Caller& caller, Reply& reply) const {
  reply.id = caller.request().id;
  reply.incarnation = records_.incarnation();
  reply.arena_id = records_.arena_id();
  reply.arena_bytes = records_.arena_bytes();
  reply.role = role;
}

void Caller::reply(Reply reply) const {
  received_->server.stamp(*this, reply);
  send(encode(reply));
}

void Caller::refuse(const Error& error) const {
  ++received_->server.refusals_;
  log(Level::kDebug, "refused a request: {}", error.what());
  reply({.status = error.status(), .error = std::string_view(error.what())});
}

std::string Caller::begin_reply(Reply reply, size_t extents) const {
  received_->server.stamp(*this, reply);
  return encode_before_extents(reply, extents);
}

void Caller::send(std::string frame) const {
  // A large reply, from send() until ZeroMQ has written it to the connection or dropped it.
  struct Unread {
    static void release(void* /*data*/, void* self) {
      const std::unique_ptr<Unread> unread(static_cast<Unread*>(self));
      unread->account->reply_bytes -= unread->frame.capacity();
    }

    std::shared_ptr<RequestServer::Account> account;
    std::string frame;
  };

  RequestServer& server = received_->server;
  const std::shared_ptr<RequestServer::Account>& account = received_->account;
  const bool is_large = frame.size() > kSmallMessageBytes && account;
  if (is_large && account->reply_bytes + frame.capacity() > kConnectionBytesMax) {
    return refuse({KVS_LIMIT, "the connection is at its limit of {} of unread replies; read them, and ask again",
                   format_size(kConnectionBytesMax)});
  }
  if (fault("request.handled")) return;
  for (const std::string& part : received_->envelope) send_frame(server.socket_, part, true);
  if (is_large) {
    auto* const unread = new Unread{account, std::move(frame)};
    account->reply_bytes += unread->frame.capacity();
    Frames body;
    body.emplace_back(unread->frame.data(), unread->frame.size(), Unread::release, unread);
    send_frames(server.socket_, body);
  } else {
    send_frame(server.socket_, frame, false);
  }
  if (server.serving_ == nullptr) server.reactor_.nudge(server.fd_);
}

// ---- Slices ----

void Caller::finish(Sliced work) const {
  RequestServer& server = received_->server;
  try {
    if (work.has_ended()) return;
    if (received_->account->sliced_requests >= kSlicedRequestsMax) {
      throw Error(KVS_LIMIT, "the connection is at its limit of {} large requests that wait", kSlicedRequestsMax);
    }
  } catch (const Error& error) {
    return refuse(error);
  }
  ++received_->account->sliced_requests;
  ++received_->unfinished;
  if (server.unfinished_.empty()) server.reactor_.post([&server] { return server.run_slice(); });
  server.unfinished_.push_back({*this, std::move(work)});
}

bool RequestServer::run_slice() {
  const auto& [caller, work] = unfinished_.front();
  Caller::Received& received = *caller.received_;
  const Time began = Clock::now();
  fault("request.slice");
  bool has_ended = true;
  try {
    work.run_slice();
    has_ended = work.has_ended();
  } catch (const Error& error) {
    caller.refuse(error);
  }
  if (has_ended) {
    --received.account->sliced_requests;
    --received.unfinished;
  }
  count_time(received, began);
  if (has_ended) unfinished_.pop_front();
  return !unfinished_.empty();
}

void RequestServer::count_time(Caller::Received& received, Time since) {
  received.spent += Clock::now() - since;
  if (received.unfinished == 0 && !std::exchange(received.is_timed, true))
    latencies_[received.request.verb].add(received.spent);
}

// ---- Receiving ----

RequestServer::RequestServer(zmq::context_t& context, Reactor& reactor, const Records& records,
                             const std::string& endpoint, const Prepare& prepare)
    : socket_(listen_at(context, endpoint, prepare)),
      reactor_(reactor),
      records_(records),
      fd_(socket_.get(zmq::sockopt::fd)) {
  reactor_.watch(fd_, [this] { return receive(); });
}

std::string_view RequestServer::caller_user() const { return user_of(*serving_); }

bool RequestServer::receive() {
  const Time until = Clock::now() + kTurnShare;
  for (unsigned served = 0; served < kRequestsPerTurn && (served == 0 || Clock::now() < until); ++served) {
    zmq::message_t frame;
    if (!receive_frame(socket_, frame)) return false;
    std::vector<std::string> envelope;
    envelope.reserve(kEnvelopeFramesMax);
    bool fits = true;
    while (frame.more()) {
      fits = fits && envelope.size() < kEnvelopeFramesMax && frame.size() <= kEnvelopeFrameBytesMax;
      if (fits) envelope.push_back(frame.to_string());
      if (!receive_frame(socket_, frame)) return false;
    }
    serving_ = &frame;
    handle(std::move(envelope), frame, fits);
    serving_ = nullptr;
  }
  return true;
}

void RequestServer::handle(std::vector<std::string> envelope, zmq::message_t& frame, bool fits_envelope) {
  ++requests_;
  if (fault("request.received")) return;
  // The envelope ends at its empty frame. Anything between that and the last frame is a second body.
  const auto delimiter = std::ranges::find(envelope, "");
  if (delimiter != envelope.end() && delimiter + 1 != envelope.end()) {
    envelope.erase(delimiter + 1, envelope.end());
    fits_envelope = false;
  }
  const Caller caller(std::make_shared<Caller::Received>(*this, std::move(envelope)));
  Caller::Received& received = *caller.received_;
  Request& request = received.request;
  try {
    if (!fits_envelope) throw Error(KVS_INVALID, "a request is one frame");
    received.host = host_of(frame);
    frame.size() > kSharedFrameBytesMax ? received.frame.copy(frame)
                                        : received.frame.rebuild(frame.data(), frame.size());
    decode(received.frame.to_string_view(), request);
    const Time began = Clock::now();
    const auto verb = verbs_.find(request.verb);
    if (verb != verbs_.end()) request.verb = verb->first;
    first(request, caller);
    admit(received);
    if (verb == verbs_.end())
      throw Error(KVS_INVALID, "{} {:?}", unknown_verb, request.verb.substr(0, kVerbBytesShown));
    verb->second(request, caller);
    count_time(received, began);
  } catch (const Error& error) {
    caller.refuse(error);
  }
}

void RequestServer::admit(Caller::Received& received) {
  if (accounts_.size() > 2 * accounts_after_sweep_ + kSessionsMax) {
    std::erase_if(accounts_,
                  [](const auto& entry) { return entry.second->request_bytes + entry.second->reply_bytes == 0; });
    accounts_after_sweep_ = accounts_.size();
  }
  std::shared_ptr<Account>& account = accounts_[received.envelope.at(0)];
  if (!account) account = std::make_shared<Account>();
  const size_t bytes = received.frame.size() + bytes_of_lists(received.request);
  if (bytes > kSmallMessageBytes && account->request_bytes + bytes > kConnectionBytesMax) {
    throw Error(KVS_LIMIT, "the connection is at its limit of {} of requests that are not done",
                format_size(kConnectionBytesMax));
  }
  received.account = account;
  account->request_bytes += received.bytes = sizeof received + bytes;
}

}  // namespace kvside

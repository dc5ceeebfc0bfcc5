#include "sidecar/loop/request_server.h"

#include "protocol/cluster_key.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// Leaves the rest queued, so that a flood of requests cannot delay timers or other sockets.
constexpr unsigned kRequestsPerTurn = 32;
// A REQ socket's envelope has three frames at most: its identity, the request's number, and an empty one.
constexpr size_t kEnvelopeFramesMax = 4, kEnvelopeFrameBytesMax = 255;
// The tunnel's identity, and the caller's host and user.
constexpr size_t kTunnelFrames = 3;
// Messages queued for each connection. One client can have a reply on the way for every task.
constexpr int kRequestsQueued = 64, kRepliesQueued = 4096;

}  // namespace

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

RequestServer::RequestServer(zmq::context_t& context, Reactor& reactor, const Records& records,
                             const std::string& endpoint, Handler handler, const Prepare& prepare)
    : socket_(listen_at(context, endpoint, prepare)),
      reactor_(reactor),
      records_(records),
      handler_(std::move(handler)),
      fd_(socket_.get(zmq::sockopt::fd)),
      is_behind_tunnel_(endpoint == kBehindTunnel) {
  reactor_.watch(fd_, [this] { return serve(); });
}

void RequestServer::send(const Caller& caller, Reply reply) {
  reply.id = caller.request_id;
  reply.incarnation = records_.incarnation();
  reply.arena_id = records_.arena_id();
  reply.arena_bytes = records_.arena_bytes();
  reply.role = role;
  if (fault("request.handled")) return;
  for (const std::string& frame : caller.envelope) send_frame(socket_, frame, true);
  send_frame(socket_, encode(reply), false);
  if (serving_ == nullptr) reactor_.nudge(fd_);
}

std::string_view RequestServer::caller_host() const {
  return is_behind_tunnel_ ? caller_.envelope[1] : host_of(*serving_);
}

std::string_view RequestServer::caller_user() const {
  return is_behind_tunnel_ ? caller_.envelope[2] : user_of(*serving_);
}

bool RequestServer::serve() {
  for (unsigned served = 0; served < kRequestsPerTurn; ++served) {
    zmq::message_t frame;
    if (!receive_frame(socket_, frame)) return false;
    caller_.envelope.clear();
    bool fits = true;
    while (frame.more()) {
      fits = fits && caller_.envelope.size() < kEnvelopeFramesMax + (is_behind_tunnel_ ? kTunnelFrames : 0) &&
             frame.size() <= kEnvelopeFrameBytesMax;
      if (fits) caller_.envelope.push_back(frame.to_string());
      if (!receive_frame(socket_, frame)) return false;
    }
    serving_ = &frame;
    handle(frame.to_string_view(), fits);
    serving_ = nullptr;
  }
  return true;
}

void RequestServer::handle(std::string_view frame, bool fits_envelope) {
  ++requests_;
  if (fault("request.received")) return;
  // The envelope ends at its empty frame. Anything between that and the last frame is a second body.
  const auto delimiter = std::ranges::find(caller_.envelope, "");
  if (delimiter != caller_.envelope.end() && delimiter + 1 != caller_.envelope.end()) {
    caller_.envelope.erase(delimiter + 1, caller_.envelope.end());
    fits_envelope = false;
  }
  Request request;
  try {
    if (!fits_envelope) throw Error(KVS_INVALID, "a request is one frame");
    decode(frame, request);
    caller_.request_id = request.id;
    handler_(request, caller_);
  } catch (const Error& error) {
    ++refusals_;
    log(Level::kDebug, "refused a request: {}", error.what());
    caller_.request_id = request.id;
    send(caller_, {.status = error.status(), .error = error.what()});
  }
}

}  // namespace kvside

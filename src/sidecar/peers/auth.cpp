#include "sidecar/peers/auth.h"

#include <sodium.h>

namespace kvside {
namespace {

// Bounded, so that a flood of callers cannot delay requests.
constexpr unsigned kHandshakesPerTurn = 16;
constexpr const char* kAuthMonitor = "inproc://auth-monitor";

// The frames of a request to a ZAP handler (ZeroMQ RFC 27), at a ROUTER.
enum ZapFrame { kZapRoute, kZapEmpty, kZapVersion, kZapId, kZapDomain, kZapHost, kZapName, kZapMechanism, kZapKey };

}  // namespace

PeerAuth::PeerAuth(const ClusterKeys& keys, Reactor& reactor) : reactor_(reactor), context_(1) {
  set_keys(keys);
  for (zmq::socket_t* socket : {&zap_, &monitor_}) {
    socket->set(zmq::sockopt::linger, 0);
    // A full queue would block ZeroMQ's own thread.
    socket->set(zmq::sockopt::rcvhwm, 0);
  }
  zap_.bind("inproc://zeromq.zap.01");
  reactor_.watch(zap_.get(zmq::sockopt::fd), [this] { return judge_handshakes(); });
  reactor_.watch(monitor_.get(zmq::sockopt::fd), [this] { return count_failures(); });
}

PeerAuth::~PeerAuth() {  // NOLINT(bugprone-exception-escape): an open socket always gives its descriptor.
  for (zmq::socket_t* socket : {&zap_, &monitor_}) reactor_.forget(socket->get(zmq::sockopt::fd));
  // Or an event could wait for ever for the monitor's reader.
  context_.shutdown();
}

Prepare PeerAuth::guard() {
  return [this](zmq::socket_t& socket) {
    listen_with_curve(socket);
    const int events = ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;
    if (zmq_socket_monitor(socket.handle(), kAuthMonitor, events) != 0) throw zmq::error_t();
    monitor_.connect(kAuthMonitor);
  };
}

const PeerAuth::Pass& PeerAuth::check(std::string_view user, std::string_view host) {
  const auto pass = std::ranges::find_if(passes_, [&](const Pass& known) { return known.key->is_proved_by(user); });
  if (pass != passes_.end()) return *pass;
  refusals.note(fmt::format("refused a request from {}: its cluster key has been withdrawn", host));
  throw Error(KVS_DENIED, "the cluster key of this connection has been withdrawn");
}

void PeerAuth::set_keys(const ClusterKeys& keys) {
  const std::vector<Pass> before = std::exchange(passes_, {});
  for (const auto& key : keys) {
    const auto kept = std::ranges::find(before, key->public_key, [](const Pass& pass) { return pass.key->public_key; });
    Pass& pass = passes_.emplace_back(kept != before.end() ? *kept : Pass{key, std::string(ClusterKey::kBytes, '\0')});
    if (kept == before.end()) randombytes_buf(pass.secret.data(), pass.secret.size());
  }
}

std::vector<Secret> PeerAuth::secrets() const {
  std::vector<Secret> all;
  for (const Pass& pass : passes_) all.push_back({pass.key->fingerprint(), pass.secret});
  return all;
}

bool PeerAuth::judge_handshakes() {
  for (unsigned judged = 0; judged < kHandshakesPerTurn; ++judged) {
    const Frames asked = receive_frames(zap_);
    if (asked.empty()) return false;
    const auto text = [&](ZapFrame frame) { return frame < asked.size() ? asked[frame].to_string_view() : ""; };
    const auto pass =
        std::ranges::find_if(passes_, [&](const Pass& known) { return known.key->public_key == text(kZapKey); });
    const bool is_peer = pass != passes_.end();
    if (!is_peer) refusals.note(fmt::format("refused a caller from {}: it has another cluster key", text(kZapHost)));
    for (const std::string_view frame :
         std::initializer_list<std::string_view>{text(kZapRoute), "", "1.0", text(kZapId), is_peer ? "200" : "400", "",
                                                 is_peer ? std::string_view(pass->key->proof) : ""}) {
      send_frame(zap_, frame, true);
    }
    send_frame(zap_, "", false);
  }
  return true;
}

// ZeroMQ does not say who these were. One with no key often hangs up before it has said so.
bool PeerAuth::count_failures() {
  for (unsigned counted = 0; counted < kHandshakesPerTurn; ++counted) {
    if (receive_frames(monitor_).empty()) return false;
    refusals.note("refused a caller that showed no cluster key");
  }
  return true;
}

}  // namespace kvside

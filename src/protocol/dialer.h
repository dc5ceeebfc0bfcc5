#pragma once

#include <kvside.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>
#include <zmq.hpp>

namespace kvside {

// Larger than kMessageBytesMax, so that a message a little too large gets an answer and not a closed connection.
constexpr int64_t kFrameBytesMax = int64_t{16} << 20U;

// For a context of links. Each takes three sockets, and those of its last connection may still be closing.
constexpr int kLinkSocketsMax = 8 * KVS_LINKS_MAX;

// Sets further options of a socket, before it binds or connects.
using Prepare = std::function<void(zmq::socket_t& socket)>;

// A socket that connects, and knows when it has lost its connection, which ZeroMQ otherwise hides.
class Dialer {
 public:
  enum class Redial { kAlways, kNever };
  // Why a handshake failed. Only a dialer with kNever learns that.
  enum class Refusal { kNone, kHungUp, kOtherMechanism, kDenied };

  // `type` is REQ or DEALER. With kAlways, messages never wait for a connection, so none reaches a later sidecar.
  Dialer(zmq::context_t& context, zmq::socket_type type, const std::string& endpoint, Redial redial,
         const Prepare& prepare = {});
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;
  ~Dialer();

  // Takes in the monitor's news.
  void update();
  [[nodiscard]] bool connected() const { return connected_; }
  // Counts connections made. What was sent before it changed may be lost.
  [[nodiscard]] uint64_t connections() const { return connections_; }
  // A connection was refused or has ended.
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  [[nodiscard]] Refusal refusal() const { return refusal_; }
  // One of them is readable when there may be news.
  [[nodiscard]] std::array<int, 2> fds() const { return {socket.get(zmq::sockopt::fd), monitor.get(zmq::sockopt::fd)}; }

  // Never waits.
  [[nodiscard]] bool send(std::string_view frame);
  [[nodiscard]] std::optional<zmq::message_t> receive(zmq::recv_flags flags = zmq::recv_flags::dontwait);

  zmq::socket_t socket;
  zmq::socket_t monitor;
  uint64_t connection_checked = 0;  // For its user, who may want to look at each connection once.

 private:
  bool is_dealer_;
  bool connected_ = false;
  bool has_failed_ = false;
  Refusal refusal_ = Refusal::kNone;
  uint64_t connections_ = 0;
};

// Receives one frame. A signal counts as nothing having come yet.
bool receive_frame(zmq::socket_t& socket, zmq::message_t& frame, zmq::recv_flags flags = zmq::recv_flags::dontwait);
// Sends one frame, or returns false if that would have to wait.
bool send_frame(zmq::socket_t& socket, std::string_view frame, bool more);

using Frames = std::vector<zmq::message_t>;
// A whole message, or none. Neither waits.
Frames receive_frames(zmq::socket_t& socket);
bool send_frames(zmq::socket_t& socket, Frames& frames);

}  // namespace kvside

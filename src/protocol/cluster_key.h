// The key that the nodes of a cluster share, and how it is used with ZeroMQ's CURVE.
//
// A listener cannot replace its CURVE key pair without dropping every connection. So every listener has the same pair,
// which proves nothing, and both directions rest on the cluster key: a caller shows the key's pair in the handshake,
// and the listener then shows `proof`. A man in the middle cannot get the proof, because the listener tells it only to
// a caller that has the pair, and CURVE's vouch holds for one connection only.
#pragma once

#include <memory>
#include <string>
#include <vector>
#include <zmq.hpp>

namespace kvside {

struct ClusterKey {
  static constexpr size_t kBytes = 32;

  explicit ClusterKey(std::string_view seed);

  // Call before the socket connects.
  void show_on(zmq::socket_t& socket) const;
  [[nodiscard]] bool is_proved_by(std::string_view shown) const;
  // The id and the fingerprint are not secret.
  [[nodiscard]] uint32_t id() const;
  [[nodiscard]] std::string fingerprint() const;

  std::string secret_key, public_key;
  std::string storage_key;  // For the object store.
  std::string proof;        // Text, so that it can be a connection's User-Id.
};

// A node calls with the first, and admits all.
using ClusterKeys = std::vector<std::shared_ptr<const ClusterKey>>;

// With commas between them.
std::string fingerprints_of(const ClusterKeys& keys);

// Call before the socket binds. Its context's ZAP handler decides who gets in.
void listen_with_curve(zmq::socket_t& socket);
// What that handler called the connection of this frame, or "".
std::string_view user_of(const zmq::message_t& frame);
// Where it came from, if that was over TCP, or "".
std::string_view host_of(const zmq::message_t& frame);
// The time that it takes does not tell where they differ.
bool is_same_secret(std::string_view left, std::string_view right);

}  // namespace kvside

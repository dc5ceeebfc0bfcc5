// Sidecars with a cluster key, and a mock peer that calls them.
#pragma once

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "protocol/cluster_key.h"
#include "support/harness.h"

namespace kvside::test {

// The line that kvctl keygen writes.
inline std::string new_key_line() {
  const Scratch scratch;
  return (std::ostringstream() << std::ifstream(rig::keygen(scratch / "key")).rdbuf()).str();
}

struct KeyedNode {
  // With no `keys` it has no --cluster-key, and with no `transport` no --transport.
  KeyedNode(const std::string& keys, const std::string& transport, Words more_flags = {}) {
    if (!keys.empty()) more_flags.insert(more_flags.end(), {"--cluster-key", scratch.write("key", keys)});
    if (!transport.empty()) more_flags.insert(more_flags.end(), {"--transport", transport});
    sidecar.flags.insert(sidecar.flags.end(), more_flags.begin(), more_flags.end());
    sidecar.start();
    client = std::make_unique<Client>(sidecar.dir());
  }

  [[nodiscard]] const std::string& address() const { return port.address(); }
  [[nodiscard]] std::string fingerprints() const { return report(sidecar, "stats").at("cluster_keys"); }
  [[nodiscard]] bool has_logged(const std::string& part) const {
    return eventually([&] { return contains(sidecar.process().err(), part); });
  }
  [[nodiscard]] bool has_drained() const {
    return eventually([&] { return !contains(client->report("peers"), "draining"); });
  }
  // `keys` must differ from those that it has.
  void reload(const std::string& keys) const {
    const std::string before = fingerprints();
    scratch.write("key", keys);
    sidecar.process().signal(SIGHUP);
    ASSERT_TRUE(eventually([&] { return fingerprints() != before; }));
  }

  Scratch scratch;
  Port port;
  Sidecar sidecar{patient_peer_flags("16MiB", port, {}), Sidecar::Start::kLater};
  std::unique_ptr<Client> client;
};

class KeyedCaller {
 public:
  KeyedCaller(const std::string& address, const ClusterKey& key)
      : dialer_(context_, zmq::socket_type::dealer, "tcp://" + address, Dialer::Redial::kNever,
                [&](zmq::socket_t& socket) { key.show_on(socket); }) {}

  // The reply's views last until the next call. Throws if the connection fails.
  Reply ask(const Request& request) {
    (void)dialer_.send(encode(request));
    const auto is_over = [&] {
      dialer_.update();
      return (frame_ = dialer_.receive()) || dialer_.has_failed();
    };
    if (!eventually(is_over) || !frame_) throw Error(KVS_PEER_FAILED, "no reply came");
    Reply reply;
    decode(frame_->to_string_view(), reply);
    return reply;
  }

 private:
  zmq::context_t context_;
  Dialer dialer_;
  std::optional<zmq::message_t> frame_;
};

}  // namespace kvside::test

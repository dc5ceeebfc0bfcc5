// Which interfaces and cards the payload takes.
#pragma once

#include <array>

#include "base/host.h"
#include "net/connection.h"
#include "ucx/context.h"

namespace kvside::payload {

enum class Transport {
  kAuto,  // With no key: RDMA with each peer that it reaches, and streams with the others.
  kTcp,
  kRdma,
  kCurve,  // Streams, encrypted.
  kUcx,    // As kRdma, on whatever UCX has.
};
constexpr std::array<std::string_view, 5> kTransportNames{"auto", "tcp", "rdma", "curve", "ucx"};
inline std::string_view name_of(Transport transport) { return kTransportNames.at(static_cast<size_t>(transport)); }
// Whether a node can exchange payload with one that names this transport.
bool can_exchange(Transport own, std::string_view theirs);

// Where a peer's engine is, and what opens it.
struct Door {
  SocketAddress address;
  std::vector<SocketAddress> addresses;  // Of its --devices.
  Secret secret;                         // Empty in a cluster with no key.
};

std::vector<RdmaPort> usable_ports();
// The index of the port's best RoCE address on this interface. `port` is its folder in /sys.
std::optional<int> gid_on(const std::filesystem::path& port, const std::string& interface);

struct Devices {
  // `names` are interfaces and RDMA ports. With no interface among them it takes that of `listen`, and with no port,
  // those that belong to the interfaces. Throws if they cannot serve the transport, or an arena of this size.
  static Devices choose(Transport transport, const std::vector<std::string>& names, const SocketAddress& listen,
                        uint64_t arena_bytes);
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_one_sided_only() const { return transport == Transport::kRdma || transport == Transport::kUcx; }
  // There is at least one, and each address of either node has one.
  [[nodiscard]] std::vector<NetworkPath> paths_to(const Door& door) const;

  Transport transport = Transport::kTcp;  // It is kAuto only if there are cards.
  std::optional<SocketAddress> listen;    // Unless that is a wildcard.
  std::vector<std::string> interfaces;
  std::vector<OwnAddress> addresses;  // One for each interface of --devices, unless `listen` would be the only one.
  std::vector<ucx::Device> cards;
};

}  // namespace kvside::payload

// Which network devices the transfer engine uses. UCX is never left to pick them.
#pragma once

#include <string>
#include <vector>

#include "base/host.h"
#include "ucx/address.h"

namespace kvside::ucx {

enum class Transport {
  kAuto,  // With no key: RDMA with each peer that it reaches, and TCP with the others.
  kTcp,
  kRdma,   // No payload goes over TCP.
  kCurve,  // No UCX: the tunnel carries the payload.
};

std::vector<RdmaPort> usable_ports();

struct Devices {
  // `names` are interfaces and RDMA ports. With no interface among them it takes that of `address`, and with no port,
  // those that belong to the interfaces. Throws if they cannot serve the transport, or an arena of this size.
  static Devices choose(Transport transport, const std::vector<std::string>& names, const SocketAddress& address,
                        uint64_t arena_bytes);
  [[nodiscard]] std::string text() const;

  std::vector<std::string> interfaces;
  std::vector<std::string> rdma_ports;  // Such as "mlx5_0:1".
  bool demands_rdma = false;
};

}  // namespace kvside::ucx

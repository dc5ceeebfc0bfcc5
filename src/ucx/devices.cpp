#include "ucx/devices.h"

#include <fmt/format.h>
#include <net/if.h>
#include <sys/resource.h>

#include "base/posix.h"
#include "base/size.h"

namespace kvside::ucx {
namespace {

std::string describe(const std::vector<RdmaPort>& ports) {
  if (ports.empty()) return "this host has no active InfiniBand or RoCE port with a device in /dev/infiniband";
  std::string text = "the active RDMA ports are";
  for (const RdmaPort& port : ports) text += " " + port.name;
  return text;
}

void check_locked_memory(uint64_t arena_bytes, size_t cards) {
  const uint64_t need = locked_bytes_for(arena_bytes, cards);
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur >= need) return;
  // Some processes are exempt from the limit. Locking addresses that have no memory behind them tests for that
  // exemption.
  void* const trial = mmap(nullptr, need, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  if (trial != MAP_FAILED) return (void)munmap(trial, need);
  throw Error(KVS_SYSTEM, "RDMA needs {} of locked memory, and the limit is {}; {}", format_size(need),
              format_size(limit.rlim_cur), kLockedMemoryRemedy);
}

}  // namespace

std::vector<RdmaPort> usable_ports() {
  std::vector<RdmaPort> ports = rdma_ports();
  std::erase_if(ports, [](const RdmaPort& port) { return !port.is_usable(); });
  return ports;
}

Devices Devices::choose(Transport transport, const std::vector<std::string>& names, const SocketAddress& address,
                        uint64_t arena_bytes) {
  if (transport == Transport::kCurve) return {};
  const std::vector<RdmaPort> usable = usable_ports();
  Devices chosen{.demands_rdma = transport == Transport::kRdma};
  std::set<std::string> ports, cards;
  const auto take_ports = [&](const auto& is_wanted) {
    bool any = false;
    for (const RdmaPort& port : usable) {
      if (!is_wanted(port)) continue;
      ports.insert(port.name);
      cards.insert(port.device);
      any = true;
    }
    return any;
  };

  for (const std::string& name : names) {
    if (take_ports([&](const RdmaPort& port) { return name == port.name || name == port.device; })) {
      if (transport == Transport::kTcp) throw Error(KVS_INVALID, "--transport tcp cannot use the RDMA port {:?}", name);
    } else if (if_nametoindex(name.c_str()) != 0) {
      chosen.interfaces.push_back(name);
    } else {
      throw Error(KVS_INVALID, "--devices: there is no interface {:?}, and {}", name, describe(usable));
    }
  }
  if (!address.is_wildcard()) {
    const std::string own = address.interface();
    if (chosen.interfaces.empty()) chosen.interfaces.push_back(own);
  } else if (chosen.interfaces.empty()) {
    throw Error(KVS_INVALID, "--listen {} is a wildcard, so --devices must name the interfaces for UCX",
                address.host());
  }
  if (ports.empty() && transport != Transport::kTcp) {
    for (const std::string& interface : chosen.interfaces) {
      take_ports([&](const RdmaPort& port) { return port.interfaces.contains(interface); });
    }
  }
  if (ports.empty() && chosen.demands_rdma) {
    throw Error(KVS_SYSTEM, "--transport rdma finds no RDMA port on {:?}: {}; {}", chosen.text(), describe(usable),
                usable.empty() ? "leave out --transport to use TCP" : "name one with --devices");
  }
  if (!ports.empty()) check_locked_memory(arena_bytes, cards.size());
  chosen.rdma_ports.assign(ports.begin(), ports.end());
  return chosen;
}

std::string Devices::text() const {
  return fmt::format("{}{}{}", fmt::join(interfaces, ","), rdma_ports.empty() ? "" : ",", fmt::join(rdma_ports, ","));
}

}  // namespace kvside::ucx

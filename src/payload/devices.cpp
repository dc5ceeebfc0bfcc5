#include "payload/devices.h"

#include <fmt/format.h>
#include <net/if.h>
#include <sys/resource.h>

#include "base/posix.h"
#include "base/size.h"
#include "payload/wire.h"

namespace kvside::payload {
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

// All of 127.0.0.0/8 is the loopback interface's, which lists only one of those addresses.
bool has_address(const OwnAddress& own, const SocketAddress& address) {
  return own.address.host() == address.host() || (address.is_loopback() && own.is_in_subnet(address));
}

void choose_addresses(Devices& chosen, const SocketAddress& listen) {
  const std::vector<OwnAddress> all = OwnAddress::all();
  const auto home = std::ranges::find_if(all, [&](const OwnAddress& own) { return has_address(own, listen); });
  if (!listen.is_wildcard()) {
    if (home == all.end()) throw Error(KVS_INVALID, "no interface of this host has the address {}", listen.host());
    chosen.listen = listen;
    if (chosen.interfaces.empty() || chosen.interfaces == std::vector{home->interface})
      return (void)(chosen.interfaces = {home->interface});
  }
  for (const std::string& interface : chosen.interfaces) {
    const auto own = std::ranges::find_if(all, [&](const OwnAddress& each) {
      return each.interface == interface && each.address.is_ipv6() == listen.is_ipv6();
    });
    if (home != all.end() && home->interface == interface) {
      chosen.addresses.push_back({interface, listen, home->mask});
    } else if (own != all.end()) {
      chosen.addresses.push_back(*own);
    } else if (chosen.transport == Transport::kTcp || chosen.transport == Transport::kCurve) {
      throw Error(KVS_INVALID, "--devices: the interface {:?} has no IPv{} address", interface,
                  listen.is_ipv6() ? 6 : 4);
    }
  }
}

ucx::Device device_of(const RdmaPort& port, const Devices& chosen) {
  const auto card = std::filesystem::path("/sys/class/infiniband") / port.device;
  ucx::Device device{port.name, chosen.transport != Transport::kUcx};
  std::ifstream(card / "device/numa_node") >> device.numa_node;
  for (const std::string& interface : chosen.interfaces) {
    if (!device.gid) device.gid = gid_on(card / "ports" / port.name.substr(port.device.size() + 1), interface);
  }
  return device;
}

}  // namespace

bool can_exchange(Transport own, std::string_view theirs) {
  const auto suits_auto = [](std::string_view name) { return name == "tcp" || name == "rdma"; };
  return name_of(own) == theirs || (own == Transport::kAuto && suits_auto(theirs)) ||
         (theirs == "auto" && suits_auto(name_of(own)));
}

std::vector<RdmaPort> usable_ports() {
  std::vector<RdmaPort> ports = rdma_ports();
  std::erase_if(ports, [](const RdmaPort& port) { return !port.is_usable(); });
  return ports;
}

// Only RoCE v2 crosses a router, and only with an address that is not link-local. Switches expect IPv4.
std::optional<int> gid_on(const std::filesystem::path& port, const std::string& interface) {
  std::optional<std::tuple<bool, bool, bool, int>> best;
  for (const auto& entry : entries_of(port / "gid_attrs/ndevs")) {
    if (first_line(entry) != interface) continue;
    const std::string address = first_line(port / "gids" / entry.filename());
    const std::tuple rank(first_line(port / "gid_attrs/types" / entry.filename()) != "RoCE v2",
                          address.starts_with("fe80:"), !address.starts_with("0000:0000:0000:0000:0000:ffff:"),
                          std::stoi(entry.filename()));
    best = std::min(rank, best.value_or(rank));
  }
  return best ? std::optional(std::get<int>(*best)) : std::nullopt;
}

Devices Devices::choose(Transport transport, const std::vector<std::string>& names, const SocketAddress& listen,
                        uint64_t arena_bytes) {
  if (names.size() > kCardsMax) throw Error(KVS_INVALID, "--devices takes up to {} names", kCardsMax);
  const bool may_use_cards = transport != Transport::kTcp && transport != Transport::kCurve;
  // UCX can also use a card that has no reliable connections.
  std::vector<RdmaPort> usable = rdma_ports();
  std::erase_if(usable, [&](const RdmaPort& port) {
    return transport == Transport::kUcx ? !port.is_open || !port.is_active : !port.is_usable();
  });
  Devices chosen{transport};
  std::map<std::string, RdmaPort> ports;
  const auto take_ports = [&](const auto& is_wanted) {
    return std::ranges::count_if(usable, [&](const RdmaPort& port) {
             return is_wanted(port) && (ports.emplace(port.name, port), true);
           }) != 0;
  };

  for (const std::string& name : names) {
    if (take_ports([&](const RdmaPort& port) { return name == port.name || name == port.device; })) {
      if (may_use_cards) continue;
      throw Error(KVS_INVALID,
                  "--transport {} cannot use the RDMA port {:?}; on a trusted network, give --transport rdma",
                  name_of(transport), name);
    }
    if (if_nametoindex(name.c_str()) == 0)
      throw Error(KVS_INVALID, "--devices: there is no interface {:?}, and {}", name, describe(usable));
    if (std::ranges::count(chosen.interfaces, name) == 0) chosen.interfaces.push_back(name);
  }
  choose_addresses(chosen, listen);
  if (ports.empty() && may_use_cards) {
    for (const std::string& interface : chosen.interfaces)
      take_ports([&](const RdmaPort& port) { return port.interfaces.contains(interface); });
  }
  if (ports.empty() && transport == Transport::kRdma) {
    throw Error(KVS_SYSTEM, "--transport rdma finds no RDMA port on {:?}: {}; {}", chosen.text(), describe(usable),
                usable.empty() ? "leave out --transport to use TCP" : "name one with --devices");
  }
  if (!ports.empty()) check_locked_memory(arena_bytes, ports.size());
  for (const auto& [name, port] : ports) chosen.cards.push_back(device_of(port, chosen));
  if (ports.empty() && transport == Transport::kUcx) chosen.cards.push_back({.is_rdma = false});
  if (ports.empty() && transport == Transport::kAuto) chosen.transport = Transport::kTcp;
  return chosen;
}

std::string Devices::text() const {
  std::vector<std::string> names = interfaces;
  for (const ucx::Device& card : cards) {
    if (!card.port.empty()) names.push_back(card.port);
  }
  return fmt::to_string(fmt::join(names, ","));
}

// Addresses of one subnet pair up first, and the others in their order.
std::vector<NetworkPath> Devices::paths_to(const Door& door) const {
  const std::vector<SocketAddress> theirs = door.addresses.empty() ? std::vector{door.address} : door.addresses;
  std::vector<NetworkPath> paths;
  std::vector<size_t> uses(theirs.size());
  for (const OwnAddress& own : addresses) {
    const auto cost = [&](size_t index) { return std::pair(!own.is_in_subnet(theirs[index]), uses[index]); };
    size_t best = 0;
    for (size_t index = 1; index < theirs.size(); ++index) best = cost(index) < cost(best) ? index : best;
    ++uses[best];
    paths.push_back({own.address, theirs[best]});
  }
  for (size_t index = 0; index < theirs.size(); ++index) {
    if (uses[index] != 0) continue;
    const auto own =
        std::ranges::find_if(addresses, [&](const OwnAddress& each) { return each.is_in_subnet(theirs[index]); });
    paths.push_back({own != addresses.end() ? own->address
                     : addresses.empty()    ? listen
                                            : addresses[index % addresses.size()].address,
                     theirs[index]});
  }
  for (NetworkPath& path : paths) {
    if (path.from && (path.from->is_ipv6() != path.to.is_ipv6() || path.from->is_loopback() != path.to.is_loopback()))
      path.from.reset();
  }
  return paths;
}

}  // namespace kvside::payload

#include "ucx/context.h"

#include <fmt/format.h>

#include <cstdlib>

#include "base/posix.h"
#include "ucx/address.h"
#include "ucx/wire.h"

namespace kvside::ucx {
namespace {

using Settings = std::initializer_list<std::pair<const char*, std::string>>;
using Configuration = std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)>;

Configuration configuration(Settings settings) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "read its UCX_* variables");
  Configuration config(read, ucp_config_release);
  for (const auto& [name, value] : settings) check(ucp_config_modify(read, name, value.c_str()), "take a setting");
  return config;
}

// UCX binds the port of its TCP transport without SO_REUSEADDR, so a predecessor's stays taken for a minute. Given a
// range of which all are taken, it would try for ever.
uint16_t free_port_after(uint16_t port, bool is_ipv6) {
  for (int next = port + 1; next < port + kFixedPorts; ++next) {
    const SocketAddress address(is_ipv6 ? "::" : "0.0.0.0", next);
    const Fd probe(socket(address.get()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (bind(probe.get(), address.get(), address.size()) == 0) return next;
  }
  throw_errno("--ucx-port {} needs one of the ports {} to {} as well", port, port + 1, port + kFixedPorts - 1);
}

Configuration for_tcp(const std::string& devices, bool is_ipv6, uint16_t port) {
  // A transport's own settings can only be given through the environment in every version of UCX.
  const std::string segment = std::to_string(kFragmentBytes + 1024);
  for (const auto& [name, value] : Settings{{"UCX_TCP_AF_PRIO", is_ipv6 ? "inet6" : "inet"},
                                            {"UCX_TCP_TX_SEG_SIZE", segment},
                                            {"UCX_TCP_RX_SEG_SIZE", segment},
                                            {"UCX_TCP_MAX_IOV", "16"},
                                            {"UCX_TCP_PUT_ENABLE", "n"},
                                            {"UCX_TCP_CONN_NB", "y"}}) {
    setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  }
  if (port != 0) {
    const std::string range = std::to_string(free_port_after(port, is_ipv6));
    setenv("UCX_TCP_CM_REUSEADDR", "y", 1);          // NOLINT(concurrency-mt-unsafe)
    setenv("UCX_TCP_PORT_RANGE", range.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  }
  // A fragment goes out from the arena itself, in one piece, on one lane: so fragments arrive in order.
  return configuration({{"TLS", "tcp"},
                        {"SOCKADDR_TLS_PRIORITY", "tcp"},
                        {"NET_DEVICES", devices},
                        {"ZCOPY_THRESH", "8k"},
                        {"MAX_EAGER_LANES", "1"},
                        {"MAX_EAGER_RAILS", "1"}});
}

Configuration for_rdma(const std::string& devices) {
  // Both ends of a read are registered already, so a bounce buffer only pays for the very smallest.
  Configuration config = configuration(
      {{"TLS", "rc"}, {"SOCKADDR_TLS_PRIORITY", "tcp"}, {"NET_DEVICES", devices}, {"ZCOPY_THRESH", "256"}});
  // With keepalives on, UCX 1.13 aborts the process when a handshake fails. Later versions keep them, since only a
  // keepalive tells an owner that a reader is gone.
  if (std::string_view(ucp_get_version_string()).starts_with("1.13.")) {
    check(ucp_config_modify(config.get(), "KEEPALIVE_INTERVAL", "inf"), "take a setting");
  }
  return config;
}

}  // namespace

void check(ucs_status_t status, std::string_view what) {
  if (status != UCS_OK) throw Error(KVS_SYSTEM, "UCX cannot {}: {}", what, ucs_status_string(status));
}

Context::Context(std::span<char> arena, Network network, const std::vector<std::string>& devices, uint16_t port)
    : arena_(arena), network_(network) {
  const std::string names = fmt::to_string(fmt::join(devices, ","));
  const bool is_rdma = network == Network::kRdma;
  const std::string where =
      is_rdma ? fmt::format("on the RDMA ports {:?} (--transport tcp does without)", names)
              : fmt::format("with IPv{} on the devices {:?}", network == Network::kIpv6 ? 6 : 4, names);
  const Configuration config = is_rdma ? for_rdma(names) : for_tcp(names, network == Network::kIpv6, port);
  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = uint64_t{is_rdma ? UCP_FEATURE_RMA : UCP_FEATURE_AM} | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config.get(), &context), "start " + where);
  context_.reset(context);

  const ucp_mem_map_params_t memory{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
      .address = arena.data(),
      .length = arena.size(),
      .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ};
  ucp_mem_h registration = nullptr;
  check(ucp_mem_map(context, &memory, &registration), "register the arena " + where);
  registration_ = {registration, [context](ucp_mem_h handle) { ucp_mem_unmap(context, handle); }};
}

std::string Context::packed_rkey() const {
  void* packed = nullptr;
  size_t size = 0;
  check(ucp_rkey_pack(get(), registration(), &packed, &size), "pack the arena's key");
  const std::unique_ptr<void, decltype(&ucp_rkey_buffer_release)> owner(packed, ucp_rkey_buffer_release);
  return {static_cast<const char*>(packed), size};
}

}  // namespace kvside::ucx

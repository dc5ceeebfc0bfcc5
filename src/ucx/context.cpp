#include "ucx/context.h"

#include <fmt/format.h>

#include <cstdlib>

namespace kvside::ucx {
namespace {

// A transport's own settings can only be given through the environment in every version of UCX. The user's stay.
// NOLINTBEGIN(concurrency-mt-unsafe)
void set_transport_variables(const Device& device, Millis stall) {
  constexpr int kRetriesInAStall = 8;
  static const bool has_own_gid = std::getenv("UCX_IB_GID_INDEX") != nullptr;
  if (!device.is_rdma) return (void)setenv("UCX_MM_ERROR_HANDLING", "y", 0);
  setenv("UCX_RC_TIMEOUT", fmt::format("{}us", std::chrono::microseconds(stall).count() / kRetriesInAStall).c_str(), 0);
  if (!has_own_gid) setenv("UCX_IB_GID_INDEX", device.gid ? std::to_string(*device.gid).c_str() : "auto", 1);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

void check(ucs_status_t status, std::string_view what) {
  if (status != UCS_OK) throw Error(KVS_SYSTEM, "UCX cannot {}: {}", what, ucs_status_string(status));
}

Context::Context(const Device& device, Millis stall)
    : where_(fmt::format("on {} (--transport tcp does without)", device.port.empty()
                                                                     ? "its own choice of devices"
                                                                     : fmt::format("the port {:?}", device.port))) {
  set_transport_variables(device, stall);
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "read its UCX_* variables");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(read, ucp_config_release);
  const auto set = [&](const char* name, const char* value) {
    check(ucp_config_modify(config.get(), name, value), "take a setting");
  };
  set("TLS", device.is_rdma ? "rc" : "^tcp");
  set("SOCKADDR_TLS_PRIORITY", "tcp");
  if (!device.port.empty()) set("NET_DEVICES", device.port.c_str());
  // Both ends of a read are registered already, so a bounce buffer only pays for the very smallest.
  set("ZCOPY_THRESH", "256");
  // A stream tells when a peer has gone. With keepalives on, UCX 1.13 aborts the process when a handshake fails.
  set("KEEPALIVE_INTERVAL", "inf");

  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config.get(), &context), "start " + where_);
  context_.reset(context);
}

void Context::register_arena(std::span<char> arena) {
  const ucp_mem_map_params_t memory{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
      .address = arena.data(),
      .length = arena.size(),
      .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ};
  ucp_mem_h registration = nullptr;
  check(ucp_mem_map(get(), &memory, &registration), "register the arena " + where_);
  registration_ = {registration, [context = get()](ucp_mem_h handle) { ucp_mem_unmap(context, handle); }};
  arena_ = arena;
}

ucp_mem_h Context::registration_of(const char* address) const {
  return address >= arena_.data() && address < arena_.data() + arena_.size() ? registration_.get() : nullptr;
}

std::string Context::packed_rkey() const {
  void* packed = nullptr;
  size_t size = 0;
  check(ucp_rkey_pack(get(), registration_.get(), &packed, &size), "pack the arena's key");
  const std::unique_ptr<void, decltype(&ucp_rkey_buffer_release)> owner(packed, ucp_rkey_buffer_release);
  return {static_cast<const char*>(packed), size};
}

}  // namespace kvside::ucx

#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kvside::ucx {

// With a fixed port, UCX listens on that port and on one of those that follow. The whole range has this many ports.
constexpr uint16_t kFixedPorts = 16;

// Throws unless the status is UCS_OK.
void check(ucs_status_t status, std::string_view what);

// UCX with its settings for one kind of network, and the arena registered there.
class Context {
 public:
  // TCP carries messages only. Over TCP, UCX would do a one-sided operation with whatever address the other side sends,
  // so a peer could read or write any memory of the process. A TCP context is IPv4 or IPv6, never both: UCX 1.13
  // corrupts its heap when a connection and a device differ in the family. RDMA carries one-sided reads only.
  enum class Network { kIpv4, kIpv6, kRdma };

  // For TCP it sets variables of the environment, so no other thread may be reading that.
  // `port` is where its worker will listen, or 0.
  Context(std::span<char> arena, Network network, const std::vector<std::string>& devices, uint16_t port = 0);

  [[nodiscard]] ucp_context_h get() const { return context_.get(); }
  [[nodiscard]] Network network() const { return network_; }
  [[nodiscard]] std::span<char> arena() const { return arena_; }
  [[nodiscard]] ucp_mem_h registration() const { return registration_.get(); }
  [[nodiscard]] std::string packed_rkey() const;

 private:
  std::span<char> arena_;
  Network network_;
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_mem, std::function<void(ucp_mem_h)>> registration_;
};

}  // namespace kvside::ucx

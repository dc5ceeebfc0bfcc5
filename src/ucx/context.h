#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/posix.h"

namespace kvside::ucx {

// Throws unless the status is UCS_OK.
void check(ucs_status_t status, std::string_view what);

struct Device {
  std::string port;        // Such as "mlx5_0:1". If it is empty, UCX picks.
  bool is_rdma = true;     // Or UCX may use any transport but TCP.
  std::optional<int> gid;  // The index of its address.
  int numa_node = -1;
};

// UCX on one device, for one-sided reads. It never uses TCP: there, UCX reads or writes whatever address of the process
// a caller names.
class Context {
 public:
  // It sets variables of the environment, so no other thread may be reading that. A card repeats a lost packet several
  // times within `stall`.
  Context(const Device& device, Millis stall);

  // Takes long for a large arena.
  void register_arena(std::span<char> arena);

  [[nodiscard]] ucp_context_h get() const { return context_.get(); }
  // Null unless the address is in the arena.
  [[nodiscard]] ucp_mem_h registration_of(const char* address) const;
  [[nodiscard]] std::string packed_rkey() const;

 private:
  std::string where_;
  std::span<char> arena_;
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_mem, std::function<void(ucp_mem_h)>> registration_;
};

}  // namespace kvside::ucx

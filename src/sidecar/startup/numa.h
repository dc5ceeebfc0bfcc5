// Puts the parts of an arena on NUMA nodes.
#pragma once

#include <sched.h>

#include <array>

#include "sidecar/store/store.h"

namespace kvside {

// `nodes` is the value of --numa-nodes. A zone has a multiple of `step` bytes. Throws if a node cannot be used.
Zones plan_zones(const std::string& nodes, uint64_t arena_bytes, uint64_t step);

// While this lives, the pages that its thread makes in `memory`, at `offset` of the arena, lie on that zone's node.
class Placement {
 public:
  Placement(const Zones& zones, uint64_t offset, std::span<char> memory);
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;
  ~Placement() {
    if (has_moved_) sched_setaffinity(0, sizeof cpus_, cpus_.data());
  }

  bool has_worked = true;

 private:
  std::array<cpu_set_t, 8> cpus_{};
  bool has_moved_ = false;
};

}  // namespace kvside

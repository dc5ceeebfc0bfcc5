#include "sidecar/startup/numa.h"

#include <numa.h>
#include <numaif.h>

// Replaces libnuma's own, which would add a line to our error.
void numa_warn(int /*number*/, char* /*format*/, ...) {}  // NOLINT(cert-dcl50-cpp)

namespace kvside {
namespace {

using NodeMask = std::unique_ptr<bitmask, decltype(&numa_bitmask_free)>;

}  // namespace

Zones plan_zones(const std::string& nodes, uint64_t arena_bytes, uint64_t step) {
  if (nodes.empty()) return {};
  const NodeMask named(numa_parse_nodestring(nodes.c_str()), numa_bitmask_free);
  Zones zones;
  for (unsigned node = 0; named && node < named->size && zones.numa_nodes.size() < Allocator::kAnyZone; ++node) {
    if (numa_bitmask_isbitset(named.get(), node) == 0) continue;
    zones.numa_nodes.push_back(static_cast<int>(node));
    // This also fills libnuma's cache of the node's CPUs, which threads must not do at once.
    if (!Placement({{zones.numa_nodes.back()}}, 0, {}).has_worked) {
      throw_errno("--numa-nodes: this process may use no CPU of node {}, and cannot call mbind() either", node);
    }
  }
  if (zones.numa_nodes.empty())
    throw Error(KVS_INVALID, "--numa-nodes {:?} names no nodes that this process may use", nodes);
  const uint64_t steps = (arena_bytes + step - 1) / step;
  zones.numa_nodes.resize(std::min<uint64_t>(zones.numa_nodes.size(), steps));
  zones.bytes = (steps + zones.numa_nodes.size() - 1) / zones.numa_nodes.size() * step;
  zones.numa_nodes.resize((arena_bytes - 1) / zones.bytes + 1);
  return zones;
}

// The kernel takes a page from the node of the CPU that first touches it. A container's default seccomp profile allows
// that, and withholds mbind(), which only a node with no CPU of ours needs.
Placement::Placement(const Zones& zones, uint64_t offset, std::span<char> memory) {
  sched_getaffinity(0, sizeof cpus_, cpus_.data());
  if (zones.numa_nodes.empty()) return;
  const int node = zones.numa_nodes[std::min<uint64_t>(offset / zones.bytes, zones.numa_nodes.size() - 1)];
  has_moved_ = numa_run_on_node(node) == 0;
  if (has_moved_) return;
  const NodeMask mask(numa_bitmask_setbit(numa_allocate_nodemask(), node), numa_bitmask_free);
  has_worked = mbind(memory.data(), memory.size(), MPOL_PREFERRED, mask->maskp, mask->size + 1, 0) == 0;
}

}  // namespace kvside

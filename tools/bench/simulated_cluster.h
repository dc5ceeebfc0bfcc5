#pragma once

#include <deque>

#include "baselines.h"
#include "sidecar/store/front.h"
#include "simulated_cache.h"

namespace kvside::bench {

// Nodes that pull from each other and spill to each other by the sidecar's own rules. Every message takes no time.
class SimulatedCluster {
 public:
  struct Totals {
    size_t hits = 0, pulled = 0, spilled = 0;  // In blocks.
  };

  SimulatedCluster(size_t nodes, size_t capacity_blocks_each, EvictionPolicy policy, bool spills = true);

  void serve(size_t node, std::span<const uint32_t> chain);
  // Deals the requests to the first `busy_nodes`, by their `routes`.
  const Totals& serve_all(const Requests& requests, size_t busy_nodes);

 private:
  struct Node {
    Node(size_t capacity_blocks, EvictionPolicy policy);

    SimulatedCache cache;
    Front front;
  };

  size_t pull(Node& node, std::span<const uint32_t> chain, size_t local_hits);
  // Returns whether a peer took a run.
  bool spill(Node& node);

  std::deque<Node> nodes_;
  bool spills_;
  Totals totals_;
};

}  // namespace kvside::bench

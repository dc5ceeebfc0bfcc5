// What the eviction policy is measured against.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvctl/replay/workloads.h"

namespace kvside::bench {

// A trace with its blocks numbered from 0, so that a simulation needs no hash table.
struct Requests {
  explicit Requests(const kvctl::Trace& trace);

  std::vector<std::vector<uint32_t>> chains;
  std::vector<size_t> routes;  // For each request, a number whose remainder picks the node. At first they go in turn.
  size_t blocks = 0;
  size_t distinct_blocks = 0;
};

// These return the blocks found in the cached prefixes of all the requests.

// Adaptive replacement (Megiddo and Modha, FAST 2003). It knows nothing of chains.
size_t arc_hits(const Requests& requests, size_t capacity_blocks);
// Evicts what is next asked for furthest in the future, which no real policy can know.
size_t belady_hits(const Requests& requests, size_t capacity_blocks);

}  // namespace kvside::bench

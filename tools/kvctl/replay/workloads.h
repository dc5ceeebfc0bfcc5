// Generated traces in the shapes that LLM traffic takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvctl {

// The block ids of each request, in order. An id stands for the whole prefix up to its block.
using Trace = std::vector<std::vector<uint64_t>>;

constexpr size_t kSimulatedNodesMax = 64;

std::vector<std::string> workload_names();

// The same arguments give the same trace on every platform. Ids are below 2^53, so JSON carries them exactly.
// Throws std::invalid_argument for a name that workload_names() lacks.
Trace generate_workload(std::string_view name, size_t requests, uint64_t seed);

}  // namespace kvctl

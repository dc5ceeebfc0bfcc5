// The keys and bytes that stand for a trace's blocks. Both follow from the id, so any replay can check any other's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace kvctl {

// "SIZE:ID". The size keeps replays with different block sizes apart.
std::string block_key(uint64_t id, size_t block_bytes);

void fill_block(uint64_t id, std::span<std::byte> block);
bool block_matches(uint64_t id, std::span<const std::byte> block);

}  // namespace kvctl

#include "kvctl/replay/blocks.h"

#include <fmt/core.h>

#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kvctl {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);

// A block is an arithmetic sequence of 64-bit words. That is as fast to write and to check as memory allows, and
// since both the start and the step depend on the id, bytes from another block or another offset do not match.
struct Sequence {
  explicit Sequence(uint64_t id) : word(XXH64(&id, sizeof id, 0)), step(XXH64(&id, sizeof id, 1) | 1U) {}
  uint64_t word;
  uint64_t step;
};

}  // namespace

std::string block_key(uint64_t id, size_t block_bytes) { return fmt::format("{}:{}", block_bytes, id); }

void fill_block(uint64_t id, std::span<std::byte> block) {
  auto [word, step] = Sequence(id);
  const size_t words = block.size() / kWordBytes;
  for (size_t i = 0; i < words; ++i, word += step) std::memcpy(block.data() + i * kWordBytes, &word, kWordBytes);
  std::memcpy(block.data() + words * kWordBytes, &word, block.size() % kWordBytes);
}

bool block_matches(uint64_t id, std::span<const std::byte> block) {
  auto [word, step] = Sequence(id);
  const size_t words = block.size() / kWordBytes;
  uint64_t difference = 0;
  for (size_t i = 0; i < words; ++i, word += step) {
    uint64_t found = 0;
    std::memcpy(&found, block.data() + i * kWordBytes, kWordBytes);
    difference |= found ^ word;
  }
  return difference == 0 && std::memcmp(block.data() + words * kWordBytes, &word, block.size() % kWordBytes) == 0;
}

}  // namespace kvctl

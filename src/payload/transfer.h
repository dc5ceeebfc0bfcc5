// What the payload engine and its user tell each other.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace kvside::payload {

struct Range {
  uint64_t offset, size;  // In the arena.
};

inline uint64_t total_bytes(std::span<const Range> ranges) {
  uint64_t bytes = 0;
  for (const Range& range : ranges) bytes += range.size;
  return bytes;
}

struct ReadOptions {
  // Reads of one queue go in the order of their starts. The queues take turns, so a large read delays no other.
  uint64_t queue = 0;
  // Whether to report the checksum of each range. If not, a read reports only its end, and each fragment is checked
  // against the owner's checksum.
  bool checksums = true;
  // The owner may take any time over the first byte.
  bool may_wait = false;
};

// A peer wants to read.
struct Asked {
  uint64_t number = 0;
  std::string read_request;
  uint64_t bytes = 0;  // To serve any other number is to refuse.
  bool is_one_sided = false;
};

// More of a read has come.
struct Landed {
  // After any state but kRunning, nothing more is written for this transfer.
  enum class State { kRunning, kDone, kRefused, kBroken, kCorrupt };

  uint64_t transfer = 0;
  std::vector<uint32_t> checksums;  // The checksums of the next ranges, which are now whole.
  State state = State::kRunning;
};

}  // namespace kvside::payload

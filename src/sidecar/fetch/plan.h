// Decides which source each missing object comes from. It is a pure function of what the sources offer.
#pragma once

#include "protocol/messages.h"
#include "shm/format.h"

namespace kvside {

enum class Distance : uint8_t { kDisk, kPeer, kObjectStore };

// What one source has. Here, as in a lease, key k of namespace n is entry k * ranks + n.
struct Offer {
  std::span<const Extent> extents;  // By entry. An extent with no flags, or past the end, is a miss.
  Distance distance = Distance::kPeer;
};

struct Plan {
  struct Read {
    bool operator==(const Read&) const = default;

    uint32_t entry;
    uint32_t offer;
  };

  std::vector<Read> reads;  // In the order of the entries.
  bool is_complete = true;  // The reads bring every entry that is not held.
};

// Gives each entry from `first_key` on that is not `held` to the nearest offer that has it, and among peers to the one
// with the fewest bytes so far. Without `each`, the plan ends before the first key that cannot be made whole.
Plan plan_reads(std::span<const Slot> held, size_t ranks, size_t first_key, bool each, std::span<const Offer> offers);

}  // namespace kvside

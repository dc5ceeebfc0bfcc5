#pragma once

#include <cstdint>
#include <span>

#include "base/posix.h"
#include "shm/format.h"

namespace kvside {

enum class EvictionPolicy { kLearned, kLru };

// What is known of an object when it is stored.
struct Arrival {
  uint64_t identity = 0;    // A hash of its namespace and key, the same each time that they are stored.
  uint32_t batch_size = 1;  // New objects that its request brought.
  bool ends_batch = true;
  bool pulled = false;  // From a peer: it was stored before, and has now been asked for again.
};

// Decides which stored object goes next. Every call is O(1), amortised.
//
// An object cannot go while it is pinned, and should not while it has children. Such an object leaves its queue when
// it reaches the old end, and returns to that end as soon as it can go, so tails go first with no walk of a chain.
class Eviction {
 public:
  // `objects` is the whole table. The policy writes only their `use`.
  Eviction(std::span<ObjectRecord> objects, EvictionPolicy policy);

  // Time is counted in requests: call this once for each lock and each commit.
  void tick() { ++now_; }

  // The object is now live, and its record names its parent.
  void add(Slot slot, const Arrival& arrival);
  // The same for the objects that a restart finds, in any order.
  void restore(std::span<const Slot> slots);
  // A lock has hit these objects, in the order of their chain. Entries of kNoSlot are skipped.
  void use(std::span<const Slot> slots);
  // Call while the object is still live. `identity` is as in Arrival if it was evicted, and 0 if it was removed.
  void remove(Slot slot, uint64_t identity);

  // Any record can be pinned, live or not. These return whether it was the first pin, and the last.
  bool pin(Slot slot) { return nodes_[slot].pins++ == 0; }
  bool unpin(Slot slot) {
    Node& node = nodes_[slot];
    if (--node.pins != 0) return false;
    if (node.place == Place::kAside) reconsider(slot);
    return true;
  }
  [[nodiscard]] uint32_t pins(Slot slot) const { return nodes_[slot].pins; }

  // The next to go, or kNoSlot. Where only parents are left it takes one of those, but none of `spared_chain`: room
  // for a tail is not worth its own prefix.
  Slot victim(uint32_t spared_chain);

 private:
  enum class Place : uint8_t { kNowhere, kQueue, kParents, kAside };

  struct Node {
    Slot older, younger;
    uint32_t pins;
    uint32_t children;
    Place place;
  };
  struct Queue {
    Slot oldest = kNoSlot, youngest = kNoSlot;
  };

  [[nodiscard]] Slot parent_of(Slot slot) const;
  void unlink(Slot slot);
  void link(Slot slot, Place place, bool as_oldest);
  void reconsider(Slot slot);

  std::span<ObjectRecord> objects_;
  LazyArray<Node> nodes_;
  Queue queue_;
  Queue parents_;  // Overdue and unpinned, but with children.
  uint64_t now_ = 0;
};

}  // namespace kvside

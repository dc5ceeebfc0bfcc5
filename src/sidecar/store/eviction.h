#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "base/posix.h"
#include "shm/format.h"
#include "sidecar/store/ghosts.h"
#include "sidecar/store/reuse_model.h"
#include "sidecar/store/tenants.h"

namespace kvside {

enum class EvictionPolicy { kLearned, kLru };

// What is known of an object when it is stored.
struct Arrival {
  uint64_t identity = 0;    // A hash of its namespace and key, the same each time that they are stored.
  uint32_t batch_size = 1;  // New objects that its request brought.
  bool ends_batch = true;
  bool pulled = false;  // From a peer: it was stored before, and has now been asked for again.
  uint32_t ttl_s = 0;   // The time to live that it had there.
};

// Decides which stored object goes next, as docs/eviction.md describes. Every call is O(1), amortised.
//
// Each kind of object has a queue in order of last use, and the victim is whichever end of a queue the model values
// least. Plain LRU has one kind and takes the old end.
//
// An object cannot go while it is pinned, and should not while it has children. Such an object leaves its queue when
// its turn comes, and returns to the same end as soon as it can go, so tails go first with no walk of a chain.
//
// Each tenant has a pool of such queues, and all other objects share that of kNoTenant. One model serves them all.
class Eviction {
 public:
  // `objects` is the whole table. The policy writes only their `use`. The table or the arena sets the capacity.
  Eviction(std::span<ObjectRecord> objects, EvictionPolicy policy, uint64_t arena_bytes = UINT64_MAX);

  // Call this once for each lock and each commit.
  void tick();

  // Enters the pool at this priority, or with none withdraws it.
  void rank(TenantId pool, std::optional<Priority> priority);
  // Picks the pool before add() or restore(); without this it is kNoTenant's.
  void assign(Slot slot, TenantId pool) { nodes_[slot].pool = pool; }
  // The same for a live object, which loses its place in the order.
  void move(Slot slot, TenantId pool);
  [[nodiscard]] TenantId pool_of(Slot slot) const { return nodes_[slot].pool; }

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
  // for a tail is not worth its own prefix. It comes from the pool of `owner`, or else from those of the lowest
  // priority.
  Slot victim(uint32_t spared_chain, TenantId owner = kNoTenant);

 private:
  enum class Place : uint8_t { kNowhere, kNursery, kQueue, kParents, kAside };
  enum End : uint8_t { kOld, kYoung };

  struct Node {
    std::array<Slot, 2> next;  // Towards each End.
    uint32_t pins;
    uint32_t children;
    uint32_t epoch;  // Of its last use.
    Kind kind;
    Place place;
    End end;  // Where it left its queue.
    TenantId pool;
  };
  static_assert(sizeof(Node) == 24);
  using Queue = std::array<Slot, 2>;  // The object at each End.

  // The objects that one request left at one end of a queue are worth the same, so one choice serves for them all.
  struct Choice {
    TenantId pool;
    Kind kind;
    End end;
    uint64_t last_use;
  };
  // Pools that a victim may come from.
  struct Contest {
    std::vector<TenantId> pools;
    size_t turn = 0;
    std::optional<Choice> choice;
    uint64_t chosen_at = 0;
  };
  struct Pool {
    size_t live = 0, nursery_size = 0;
    Queue nursery{};  // Just stored, and safe until nothing else is left.
    Queue parents{};  // Overdue and unpinned, but with children.
    std::array<Queue, ReuseModel::kKinds> queues{};
    Contest own;
  };

  [[nodiscard]] Slot parent_of(Slot slot) const;
  [[nodiscard]] Wait wait_of(Slot slot) const { return {nodes_[slot].kind, epoch_ - nodes_[slot].epoch}; }
  [[nodiscard]] Kind after_reuse(Kind kind) const;
  Kind classify(Slot parent, const Arrival& arrival);
  void stamp(Slot slot, Kind kind, Place place);
  void pass_time(uint64_t stored_bytes);
  void wean(Slot slot);
  void wean_overdue(const Pool& pool);

  Slot victim_of(Contest& contest, uint32_t spared_chain);
  [[nodiscard]] Slot chosen(const std::optional<Choice>& choice) const;
  [[nodiscard]] Slot newborn(const Contest& contest) const;
  void choose(Contest& contest, bool by_worth);
  void reconsider(Slot slot);

  Queue& queue_of(const Node& node);
  void unlink(Slot slot);
  void link(Slot slot, Place place, End end);

  std::span<ObjectRecord> objects_;
  bool learns_;
  uint64_t arena_bytes_;
  LazyArray<Node> nodes_;
  size_t live_ = 0;

  std::vector<Pool> pools_ = std::vector<Pool>(kTenantRecordsMax);
  std::array<Contest, kPriorityNames.size()> by_priority_;

  ReuseModel model_;
  Ghosts ghosts_;
  uint32_t epoch_ = 0;
  uint64_t epoch_objects_ = 0, epoch_bytes_ = 0;  // Stored in this epoch.

  uint64_t now_ = 0;       // In requests.
  uint32_t returned_ = 0;  // Objects of this request that had a ghost.
  unsigned luck_ = 0;      // Of this request: at least n with a chance of 1 in 2^n.
  std::minstd_rand random_;
};

// Whether a lock has hit the object. Plain LRU keeps no such note.
bool was_reused(const UseHistory& use);

}  // namespace kvside

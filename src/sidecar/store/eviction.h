#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "base/posix.h"
#include "shm/format.h"
#include "sidecar/store/epoch_clock.h"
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
  bool pulled = false;              // From a peer: it was stored before, and has now been asked for again.
  uint32_t ttl_s = 0;               // The time to live that it had there.
  std::optional<uint64_t> idle_us;  // Set if a peer has spilled it: for how long it had gone unused.
};

// An object that a client can do without.
struct Candidate {
  uint64_t identity = 0;  // As in Arrival.
  uint64_t size = 0;
  Slot parent = kNoSlot;        // Its nearest ancestor that is live.
  uint32_t batch_size = 1;      // New objects that its request brings.
  uint64_t missing_parent = 0;  // The identity of a parent that it names, and that is not stored.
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
//
// Two more queues make up the front, which goes before all others: first the spare copies, and then the condemned,
// which are orphans, released objects, or victims on their way to a peer. An object in the front does not count as a
// child.
class Eviction {
 public:
  // `objects` is the whole table. The policy writes only their `use`, and their parent in link_up().
  // The table or the arena sets the capacity.
  Eviction(std::span<ObjectRecord> objects, EvictionPolicy policy, uint64_t arena_bytes = UINT64_MAX);

  // Call this once for each lock and each commit.
  void tick();
  // Only since() depends on this time.
  void elapse(uint64_t microseconds) { now_ = std::max(now_, clock_ += microseconds); }

  // Enters the pool at this priority, or with none withdraws it.
  void rank(TenantId pool, std::optional<Priority> priority);
  // What a hit in this pool saves for each byte. At first that is 1 in every pool.
  void weigh(TenantId pool, float weight) { pools_[pool].weight = weight; }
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
  void use(std::span<const Slot> slots, bool by_peer = false);
  // Gives a live object that has no parent this one. link_up() is for a parent that is known to be no descendant.
  void adopt(Slot child, Slot parent);
  void link_up(Slot child, Slot parent);
  // If the object is an orphan and this parent can be hit, it gets the parent and no longer goes first.
  void reclaim(Slot orphan, Slot parent);
  [[nodiscard]] Slot parent_of(Slot slot) const;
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
  // These two are in eviction_admission.cpp. The second notes an object that was declined, as if it had come and gone.
  [[nodiscard]] bool declines(const Candidate& candidate, TenantId pool, Slot victim) const;
  void pass_over(const Candidate& candidate);
  // What the object would be worth to a lower tier, which serves it only once the arena has turned over.
  [[nodiscard]] float worth_after_eviction(Slot slot) const {
    return pools_[nodes_[slot].pool].weight * model_.worth({nodes_[slot].kind, ReuseModel::kEpochsPerTurnover});
  }
  // Objects that were stored or offered again after their eviction, not counting copies from peers.
  [[nodiscard]] uint64_t stored_again() const { return stored_again_; }
  [[nodiscard]] const ReuseModel& model() const { return model_; }
  ReuseModel& model() { return model_; }

  // The victim that would come after the front, from no higher priority than this. kNoSlot if none is near.
  Slot next_to_condemn(Priority highest = Priority::kHigh);
  // For an object that can go. Returns its parent if that can go now and is at the end of its queue,
  // and kNoSlot otherwise.
  Slot condemn(Slot slot);
  // Condemns a live object, unless it has children. If it is still pinned when its turn comes, it is pardoned.
  void dismiss(Slot slot) {
    if (!is_in_front(slot) && nodes_[slot].children == 0) condemn(slot);
  }
  [[nodiscard]] bool is_condemned(Slot slot) const { return nodes_[slot].place == Place::kCondemned; }
  // Its turn has come, and only a pin has kept it.
  [[nodiscard]] bool is_set_aside(Slot slot) const { return nodes_[slot].place == Place::kAside; }
  [[nodiscard]] bool is_spare(Slot slot) const { return nodes_[slot].place == Place::kSpares; }
  // Undoes condemn() for those that are still condemned. The last of them is then the first to go.
  void pardon(std::span<const Slot> slots);
  // A peer has taken the object over.
  void make_spare(Slot slot);
  // A peer has pulled the last of these live objects, and has them all. Those that are not hot here become spare.
  void copied(std::span<const Slot> chain);
  // This node is about to tell a peer the same of these.
  void promise(std::span<const Slot> slots);
  // A peer counts on this copy. It always changes the object's `last_use`.
  void take_over(Slot slot, uint64_t idle_us);
  // Takes an object and its ancestors out of the front, since it is to get a child.
  void shelter(Slot slot);
  // The clock of `last_use`.
  [[nodiscard]] uint64_t now() const { return now_; }
  [[nodiscard]] uint64_t since(uint64_t time) const { return now_ - std::min(now_, time); }
  [[nodiscard]] uint64_t bytes_spare() const { return bytes_spare_; }
  [[nodiscard]] uint64_t bytes_condemned() const { return bytes_condemned_; }

 private:
  enum class Place : uint8_t { kNowhere, kNursery, kQueue, kParents, kAside, kSpares, kCondemned };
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
    float weight = 1;
    Queue nursery{};  // Just stored, and safe until nothing else is left.
    Queue parents{};  // Overdue and unpinned, but with children.
    Queue spares{}, condemned{};
    std::array<Queue, kinds::kCount> queues{};
    Contest own;
  };

  [[nodiscard]] Wait wait_of(Slot slot) const { return {nodes_[slot].kind, epoch_ - nodes_[slot].epoch}; }
  [[nodiscard]] float worth_of(Slot slot) const {
    return pools_[nodes_[slot].pool].weight * model_.worth(wait_of(slot));
  }
  // The luck is the request's, so that a chain stays of one kind.
  [[nodiscard]] Kind after_reuse(Wait wait) const { return kinds::after_reuse(wait.kind, wait.age, luck_); }
  Kind classify(Slot parent, const Arrival& arrival);
  void stamp(Slot slot, Kind kind, Place place);
  void pass_time(uint64_t stored_bytes);
  void wean(Slot slot);
  void wean_overdue(const Pool& pool);

  Slot victim_of(Contest& contest, uint32_t spared_chain, size_t passed_max = SIZE_MAX);
  [[nodiscard]] Slot chosen(const std::optional<Choice>& choice) const;
  [[nodiscard]] Slot newborn(const Contest& contest) const;
  void choose(Contest& contest, bool by_worth);
  void reconsider(Slot slot);

  [[nodiscard]] bool is_in_front(Slot slot) const { return nodes_[slot].place >= Place::kSpares; }
  uint64_t& bytes_in(Place front) { return front == Place::kSpares ? bytes_spare_ : bytes_condemned_; }
  Slot first_of_front(const Contest& contest);
  void recall(Slot slot);
  void gain_child(Slot parent);
  // Returns the parent if that is overdue and can go now, and kNoSlot otherwise.
  Slot leave_parent(Slot child);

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
  EpochClock epoch_clock_;

  uint64_t bytes_spare_ = 0, bytes_condemned_ = 0, stored_again_ = 0;

  // In microseconds, and one more for each request in the same microsecond. It starts above any age that a peer gives.
  static constexpr uint64_t kFirstTime = uint64_t{1} << 50U;
  uint64_t now_ = kFirstTime, clock_ = kFirstTime;
  uint32_t returned_ = 0;  // Objects of this request that had a ghost.
  uint32_t steps_left_ = 0;
  Slot adopted_ = kNoSlot, adopted_root_ = kNoSlot;  // So that a chain of adoptions walks up once.
  unsigned luck_ = 0;                                // Of this request: at least n with a chance of 1 in 2^n.
  std::minstd_rand random_;
};

// Whether a lock has hit the object. Plain LRU keeps no such note.
bool was_reused(const UseHistory& use);

}  // namespace kvside

// The life of an object: reserved, live, retiring, free. Every change goes through here, so that its record, its
// extent, the index, the eviction order and the byte counts never disagree.
//
// Invariant: a pinned record keeps its extent, unless its one pin is a retention's. Any other may move.
// A reserved or retiring record is always pinned.
#pragma once

#include <deque>
#include <optional>

#include "shm/allocator.h"
#include "shm/index.h"
#include "shm/records.h"
#include "sidecar/store/deadlines.h"
#include "sidecar/store/eviction.h"
#include "sidecar/store/expiry_list.h"
#include "sidecar/store/lost_keys.h"
#include "sidecar/store/namespaces.h"
#include "sidecar/store/observer.h"

namespace kvside {

class Objects {
 public:
  struct Totals {
    uint64_t objects = 0;
    uint64_t records = 0;
    uint64_t bytes_used = 0, bytes_reserved = 0, bytes_retiring = 0;
    uint64_t bytes_held = 0;
    uint64_t bytes_past_capacity = 0;
    uint64_t evictions = 0, bytes_evicted = 0, bytes_moved = 0, expirations = 0;
    uint64_t objects_stored = 0, bytes_stored = 0;  // By this node's clients.
    uint64_t objects_declined = 0;
    uint64_t pinned = 0, bytes_pinned = 0;  // By the operator.
    uint64_t bytes_retained = 0;
  };

  // Rebuilds everything from the records. Once the holds have pinned theirs, call free_orphans().
  // With an empty `arena`, objects have places but no bytes.
  Objects(Records& records, Index& index, Namespaces& namespaces, EvictionPolicy policy, std::span<char> arena,
          uint64_t zone_bytes);
  void free_orphans();

  const ObjectRecord& operator[](Slot slot) const { return table_[slot]; }
  [[nodiscard]] Slot slot_count() const { return table_.count(); }
  [[nodiscard]] std::span<const ObjectRecord> all() const { return table_.all(); }
  [[nodiscard]] uint64_t max_records() const { return records_.max_objects(); }
  // For the front, which changes only the order of eviction.
  [[nodiscard]] Eviction& eviction() { return eviction_; }
  [[nodiscard]] const Totals& totals() const { return totals_; }
  // What is used, reserved, retiring or free.
  [[nodiscard]] uint64_t capacity() const { return records_.capacity() + totals_.bytes_past_capacity; }
  [[nodiscard]] uint64_t bytes_free() const { return allocator_.free_bytes(); }
  [[nodiscard]] const Allocator& allocator() const { return allocator_; }
  [[nodiscard]] bool is_held(Slot slot) const { return eviction_.pins(slot) != 0; }

  // Evicts to make room, but not from the chain of `parent`. Returns a record with one pin, or kNoSlot.
  // An orphan, and what is reserved as its descendant, is committed with no parent and goes first.
  Slot reserve(NamespaceId space, std::string_view key, uint64_t size, Slot parent, bool is_orphan = false);
  // These two are in objects_admission.cpp. Ask the first before reserve(), for an object that is optional.
  bool declines(NamespaceId space, const Candidate& candidate);
  void pass_over(const Candidate& candidate);
  // Returns the object that has the key from now on: `slot`, or one that came first.
  Slot commit(Slot slot, uint32_t checksum, Slot parent, Arrival arrival);
  // Ends the writing of an object that no key is to find. It goes with its last pin.
  void commit_unlisted(Slot slot, uint32_t checksum) {
    table_[slot].checksum = checksum;
    remove(slot);
  }
  // Ends a live or reserved object. Those who pinned it keep its bytes.
  void remove(Slot slot, Departure why = Departure::kRemoved);

  void pin(Slot slot) {
    if (eviction_.pin(slot)) totals_.bytes_held += extent_bytes(table_[slot].size);
  }
  void unpin(Slot slot) {
    if (!eviction_.unpin(slot)) return;
    totals_.bytes_held -= extent_bytes(table_[slot].size);
    if (table_[slot].state != State::kLive) release(slot);
  }

  // One request has been served, which hit these objects.
  void use(std::span<const Slot> slots, bool by_peer = false) {
    eviction_.tick();
    eviction_.use(slots, by_peer);
    for (Observer& observer : observers) observer.used(slots);
    if (namespaces_.tenants.by_name().empty() && own_expiries_.empty()) return;
    for (const Slot slot : slots) {
      if (slot != kNoSlot) renew(slot);
    }
  }

  // Makes a namespace miss at once. Its objects go in the calls of sweep() that follow.
  void flush(NamespaceId space);
  // Does a bounded amount of that work, and returns whether more is left.
  bool sweep();

  // These three are in objects_chains.cpp. The first notes that a key has found no room.
  void note_refused(NamespaceId space, std::string_view key);
  // Whether no lock could hit a batch with this parent: the parent is lost, or of late another rank lost an ancestor.
  bool is_cut_off(NamespaceId space, std::string_view parent, size_t batch_size);
  // Evicts the nearest ancestor that the disk has, and returns whether there was one.
  bool shed_ancestor(Slot child);

  // These two are in objects_shrink.cpp. The first is for a start: it evicts what the capacity has no room for, moves
  // the rest below the capacity, and returns the length that the arena still needs for held objects.
  uint64_t compact();
  bool is_held_past_capacity();

  // These are in objects_quota_ttl.cpp. A value of 0 takes the term away.
  void set_term(std::string_view name, Term which, uint64_t value);
  [[nodiscard]] bool exceeds_quota(const Tenant& tenant, uint64_t more_bytes, uint64_t more_records) const;
  // Gives live objects the operator's pin, and appends those that had none. Throws KVS_LIMIT with nothing changed.
  void keep(std::span<const Slot> named, std::vector<Slot>& newly_kept);
  // Returns whether it had such a pin.
  bool let_go(Slot slot);
  [[nodiscard]] bool is_kept(Slot live) const { return table_[live].used_unix_s == ObjectRecord::kPinned; }
  // The shorter of its namespace's and its own, or 0.
  [[nodiscard]] uint32_t ttl_seconds(Slot slot) const;
  // Call after every turn. Does a bounded amount of the work that terms ask for, and returns when more is due.
  uint64_t enforce(uint64_t unix_ms);

  // For a live object. It is then pinned until it is removed, but may move if nothing else pins it.
  void set_retained(Slot slot, bool is_retained);
  // What pins and retentions keep from eviction. An object that has both counts twice.
  [[nodiscard]] uint64_t bytes_kept() const { return totals_.bytes_pinned + totals_.bytes_retained; }

  Observers observers;
  const LowerTier* disk = nullptr;
  bool may_decline = false;

 private:
  // Whether the key was lately refused, evicted or stored as an orphan, and no lock would find a chain through it.
  [[nodiscard]] bool is_lost(NamespaceId space, std::string_view key) const;
  // Tells the other ranks of the model, if there are any, that this one has lost the key.
  void note_cut(NamespaceId space, std::string_view key);
  NamespaceId model_of(NamespaceId rank);

  // What may be evicted for a put.
  struct Victims {
    uint32_t spared_chain = 0;
    TenantId owner = kNoTenant;  // If set, only its objects.
    bool moves_retained = false;
  };
  struct Run {
    Allocator::Block first, last;
  };

  static uint32_t seal_of(const ObjectRecord& object, NamespaceId space);
  [[nodiscard]] bool is_whole(const ObjectRecord& object) const;
  [[nodiscard]] NamespaceId space_of(const ObjectRecord& object) const { return namespaces_.at(object.space)->id; }
  [[nodiscard]] bool is_flushed(const ObjectRecord& object) const {
    return namespaces_.at(object.space)->state != State::kLive;
  }
  bool adopt(Slot slot);
  void count(const ObjectRecord& object, int64_t change);
  void set_state(ObjectRecord& object, State state);
  void unlist(Slot slot, Departure why);
  Allocator::Block release(Slot slot);

  Allocator::Block evict(Slot slot);
  Slot victim(Victims victims) { return eviction_.victim(victims.spared_chain, victims.owner); }
  Slot take_slot(Victims victims);

  // These six are in objects_room.cpp. An object that is to move has given up its extent, and another one fits.
  bool make_room(uint64_t bytes, Victims victims);
  [[nodiscard]] bool wants_room_in(Allocator::Zone zone, uint64_t bytes) const;
  void make_room_in(Allocator::Zone zone, uint64_t bytes, Victims victims);
  [[nodiscard]] std::optional<Run> find_run(Allocator::Block near, uint64_t bytes, uint64_t smaller_than,
                                            Victims victims) const;
  void clear(Run run);
  void move(Slot slot);

  [[nodiscard]] uint64_t bytes_past_capacity(const ObjectRecord& object) const;
  [[nodiscard]] bool is_held_in_place(Slot slot) const;
  void move_below_capacity(Slot slot);

  [[nodiscard]] TenantId pool_for(Slot slot) const;
  void renew(Slot slot);
  void restore_terms(std::span<const Slot> live);
  [[nodiscard]] uint64_t records_allowed(const Tenant& tenant) const;
  // Evicts the tenant's own until `bytes` more fit its quota, and says whether the neighbours' must be spared.
  bool fit_quota(TenantId id, uint64_t bytes, Victims& for_bytes, Victims& for_slot);
  void count_kept(Slot slot, int64_t change);
  void move_some(int& steps);
  uint64_t expire(TenantId id, uint64_t unix_ms, int& steps);
  uint64_t expire_copies(uint64_t unix_ms, int& steps);

  Records& records_;
  std::span<char> arena_;
  Table<ObjectRecord>& table_;
  Index& index_;
  Namespaces& namespaces_;
  Allocator allocator_;
  Eviction eviction_;
  ExpiryList expiry_list_;
  Deadlines own_expiries_;  // Of the objects that came with a time to live. 0 stands for "just used".
  LazyArray<bool> is_retained_;
  Totals totals_;
  std::vector<Slot> orphans_;  // Found at start-up in a state that needs a pin.
  std::vector<Slot> past_capacity_;
  struct Cut {
    NamespaceId space;
    uint64_t batch;
    std::string key;
  };
  std::deque<Cut> cuts_;  // Where the latest batches have ended a rank's chain.
  uint64_t batches_ = 0;
  LostKeys lost_;
  uint64_t unswept_ = 0;  // Live objects of flushed namespaces.
  Slot sweep_cursor_ = 0;
  Slot moving_cursor_ = kNoSlot;
};

// Pins the slots, and at its end unpins whichever they are by then.
class Pins {
 public:
  Pins(Objects& objects, std::span<const Slot> slots) : objects_(objects), slots_(slots) {
    for (const Slot slot : slots_) {
      if (slot != kNoSlot) objects_.pin(slot);
    }
  }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (const Slot slot : slots_) {
      if (slot != kNoSlot) objects_.unpin(slot);
    }
  }

 private:
  Objects& objects_;
  std::span<const Slot> slots_;
};

}  // namespace kvside

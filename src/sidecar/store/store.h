// The cache of one node, and the verbs on it. It has no socket, thread or clock, so a seeded test can drive it.
#pragma once

#include "protocol/messages.h"
#include "sidecar/store/holds.h"

namespace kvside {

struct Query {
  std::span<const NamespaceId> spaces;  // kNoNamespace always misses.
  Keys keys;
  bool each = false;
  bool peek = false;
  bool by_peer = false;

  // Up to `count` keys from `first` on.
  [[nodiscard]] Query part(size_t first, size_t count) const {
    return {spaces, keys.subspan(first, std::min(count, keys.size() - first)), each, peek, by_peer};
  }
};

// An entry for an object that is not in the arena.
constexpr Slot kOnDisk = UINT32_MAX;

// Equal parts of the arena, each on a NUMA node.
struct Zones {
  std::vector<int> numa_nodes;
  uint64_t bytes = UINT64_MAX;
};

struct Batch {
  NamespaceId space;
  Keys keys;
  std::span<const uint64_t> sizes;
  std::string_view parent;
  bool unchained = false;
  bool optional = false;
};

class Store {
 public:
  Store(Records& records, Index& index, EvictionPolicy policy, std::span<char> arena, Zones zones = {});

  // From now on, the namespace's new objects lie on that NUMA node where they can. Any other number means anywhere.
  void place_near(NamespaceId space, uint64_t numa_node);

  // Checks the request's keys too.
  std::vector<NamespaceId> open_spaces(const Request& request);
  // The same, but it makes no namespace.
  [[nodiscard]] std::vector<NamespaceId> find_spaces(const Request& request) const;
  // For a request that names one namespace.
  [[nodiscard]] NamespaceId find_space(const Request& request) const;
  // The slots of a query's objects, in the order of a lease's entries. A prefix query has none past its first miss.
  [[nodiscard]] std::vector<Slot> find(const Query& query) const;
  [[nodiscard]] Slot find(NamespaceId space, std::string_view key) const { return index_.find(space, key); }
  // As find(), with kOnDisk where only the disk has the object.
  [[nodiscard]] std::vector<Slot> find_in_any_tier(const Query& query) const;
  // Visits the objects among `most` places of the arena, and then of the disk, from `first` on. Returns where to go on,
  // or 0 at the end. An object that moves between the two meanwhile may come twice, or not at all if it is read back.
  [[nodiscard]] uint64_t walk(uint64_t first, size_t most, const Visit& visit) const;

  // These four make a hold. If `id` has one already, the request is a repeat, and they return that.
  Hold& lock(HoldId id, const Query& query, uint64_t unix_ms);
  Hold& join(HoldId id, HoldId original, uint64_t unix_ms);
  // Keys that are stored get their object as the entry, and those that found no room get none.
  Hold& reserve(HoldId id, const Batch& batch, uint64_t unix_ms);
  // Throws KVS_EXISTS or KVS_NO_ROOM.
  Hold& create_cache(HoldId id, NamespaceId space, std::string_view name, const kvs_cache_layout& layout,
                     uint64_t unix_ms);

  // The slices of lock(), join(), reserve() and commit(), for a caller that serves others in between. Each returns
  // whether more is left, and throws if a flush or a release came between two slices. The first three end with add().
  bool lock_slice(const Query& query, PinnedEntries& entries);
  bool join_slice(HoldId original, PinnedEntries& entries);
  struct Reserve {
    size_t keys_done = 0;
    bool is_orphan = false;
    std::optional<Candidate> candidate;  // What the keys of an optional batch have in common.
    bool is_declined = false;            // From the first new key that has no entry.
  };
  bool reserve_slice(const Batch& batch, PinnedEntries& entries, Reserve& progress);
  struct Commit {
    std::vector<uint64_t> statuses;
    uint32_t new_objects = 0;
  };
  bool commit_slice(HoldId id, std::span<const uint64_t> checksums, Commit& progress);
  Hold& add(HoldId id, HoldKind kind, PinnedEntries& entries, size_t ranks, bool unchained, uint64_t unix_ms);

  // A lease on these very objects, each by itself.
  Hold& lease(HoldId id, std::vector<Slot> entries, size_t ranks, uint64_t unix_ms);

  // Takes a checksum for each key, and returns a status for each. Unless it throws KVS_INVALID, it ends the hold.
  std::vector<uint64_t> commit(HoldId id, std::span<const uint64_t> checksums);
  // Throws KVS_INVALID unless the lease has all these keys.
  Hold& check_keys_of(HoldId id, std::span<const uint64_t> indices);
  void unlock_keys(HoldId id, std::span<const uint64_t> indices);
  // Returns whether there was such a hold.
  bool release(HoldId id);
  size_t remove(NamespaceId space, Keys keys);

  // Throws KVS_NOT_FOUND unless there is a hold of this kind.
  Hold& get(HoldId id, HoldKind kind);
  // Null if the id is unused. Throws if it has a hold of another kind.
  Hold* repeated(HoldId id, HoldKind kind);
  // None of the slots is a miss.
  [[nodiscard]] bool is_any_flushed(std::span<const Slot> slots) const {
    return std::ranges::any_of(slots,
                               [&](Slot slot) { return namespaces.at(objects[slot].space)->state != State::kLive; });
  }
  // Trailing misses are left out.
  [[nodiscard]] std::vector<Extent> extents(std::span<const Slot> slots) const;

  Namespaces namespaces;
  Objects objects;
  Holds holds;

 private:
  Slot reserve_key(const Batch& batch, const PinnedEntries& entries, size_t key, bool is_orphan);
  void check_live(std::span<const NamespaceId> spaces) const;
  // Whether the next key of an optional batch is declined, now or before. It counts the key if so.
  bool declines(const Batch& batch, const PinnedEntries& entries, Reserve& progress);

  Index& index_;
  Zones zones_;
};

// The number of keys that have an entry for every rank.
size_t count_hits(std::span<const Slot> entries, size_t ranks);

}  // namespace kvside

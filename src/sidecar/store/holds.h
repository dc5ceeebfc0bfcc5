// Leases, reservations, caches, tasks and tickets: lists of pinned objects, each with an owner.
//
// A session's hold is also in the records, so it outlives the sidecar. The holds of peers and of tasks are not, since
// transfers end with the sidecar.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "sidecar/store/objects.h"

namespace kvside {

// Set in the owner of a peer's hold. A session's id is a file offset, so it never has this bit.
constexpr uint64_t kPeerOwner = uint64_t{1} << 63U;
// Owns what outlives every session: queues and tickets.
constexpr uint64_t kNodeOwner = kSidecarByte;
constexpr size_t kHoldsPerOwnerMax = 65536;
// One slice of the request loop finds, pins or unpins this many entries. It reserves, commits or removes fewer objects,
// since each of those takes several times as long.
constexpr size_t kEntriesPerSlice = 4096, kChangesPerSlice = 1024;
constexpr uint64_t kMovedBytesPerSlice = 4U << 20U;
constexpr size_t keys_per_slice(size_t ranks) { return kEntriesPerSlice / ranks; }
static_assert(keys_per_slice(KVS_RANKS_MAX) != 0);

struct HoldId {
  uint64_t owner, id;
  auto operator<=>(const HoldId&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads <=>.
};

inline std::string_view kind_name(HoldKind kind) {
  return std::array{"lease", "reservation", "cache", "task", "consumer", "ticket", "queue"}.at(
      static_cast<size_t>(kind) - 1);
}

struct Outcome;

struct Hold {
  [[nodiscard]] HoldId id() const { return {about.owner, about.id}; }
  [[nodiscard]] size_t key_count() const { return entries.size() / about.ranks; }

  HoldRecord::Description about;
  // A lease has key k of namespace n at k * ranks + n. A reservation has the parent, then one entry a key.
  std::vector<Slot> entries;
  std::string note;  // What its maker wants to find again after a restart.
  std::vector<uint32_t> records;
  uint64_t bytes = 0;  // Of its objects.

  // The verb that made the hold for a session, or empty after a restart. Only that verb may use the id again.
  std::string_view verb;
  bool is_declined = false;  // Why a reservation has misses. After a restart they seem to have had no room.

  // How a lease's task went. A restart forgets these.
  uint64_t started_us = 0;
  kvs_status shortfall = KVS_OK;
  std::vector<uint8_t> origins;      // Empty, or for each entry 0, or the flag of Extent for its source.
  std::shared_ptr<Outcome> outcome;  // Of a task.
};

class Holds;

// The entries of a hold that is still being put together. It keeps them pinned until Holds::add() takes them over.
class PinnedEntries {
 public:
  // Pins the slots.
  explicit PinnedEntries(Holds& holds, std::vector<Slot> slots = {});
  PinnedEntries(const PinnedEntries&) = delete;
  PinnedEntries& operator=(const PinnedEntries&) = delete;
  ~PinnedEntries();

  // Pins and appends the slots. `total` is how many entries there will be in the end.
  void append(std::span<const Slot> more, size_t total);
  void fill_with_misses(size_t total) { slots_.resize(total); }
  // For an entry that is a miss. It takes over the pin that Objects::reserve() gave.
  void adopt(size_t index, Slot reserved);

  [[nodiscard]] size_t size() const { return slots_.size(); }
  Slot operator[](size_t index) const { return slots_[index]; }
  [[nodiscard]] std::span<const Slot> slots() const { return slots_; }

 private:
  friend class Holds;

  void pin_from(size_t first);

  Holds& holds_;
  std::vector<Slot> slots_;
  uint64_t bytes_ = 0;
};

class Holds {
 public:
  struct Counts {
    [[nodiscard]] uint64_t all() const { return leases + reservations + caches + tasks + others; }

    uint64_t leases = 0, reservations = 0, caches = 0, tasks = 0, others = 0;
  };

  Holds(Records& records, Objects& objects);

  // Pins the entries. Throws KVS_LIMIT, with nothing changed, if the table is full.
  Hold& add(HoldRecord::Description about, std::vector<Slot> entries, std::string note = "");
  // Empties `entries`, unless it throws KVS_LIMIT.
  Hold& add(HoldRecord::Description about, PinnedEntries& entries, std::string note = "");
  // Replaces the note, so that a restart finds the old one or the new. False, with nothing changed, if the table is
  // full.
  [[nodiscard]] bool annotate(Hold& hold, std::string note);
  // Pins `slot` in place of what the entry had. Either may be kNoSlot.
  void set(Hold& hold, size_t index, Slot slot);
  // The hold ends at once. If it has more than kEntriesPerSlice entries, they stay pinned until unpin_slice().
  void release(Hold& hold);
  // Unpins some entries of the large holds that have ended. Returns whether it found any.
  bool unpin_slice();
  [[nodiscard]] bool is_unpinning() const { return !unpinning_.empty(); }

  Hold* find(HoldId id);
  Hold* find_cache(NamespaceId space, std::string_view name);
  [[nodiscard]] size_t count_caches(NamespaceId space) const;
  // The first hold of the owner, or null.
  Hold* first_of(uint64_t owner);
  [[nodiscard]] const std::map<HoldId, Hold>& all() const { return holds_; }
  // Only those who hold something.
  [[nodiscard]] const std::map<uint64_t, Counts>& owners() const { return owners_; }
  [[nodiscard]] bool can_lose_an_owner() const { return owners_.size() > owners_.count(kNodeOwner); }
  [[nodiscard]] const Counts& counts() const { return counts_; }

  // Stops the task of a hold that is about to end, whoever ends it.
  std::function<void(HoldId)> before_release = [](HoldId /*hold*/) {};

 private:
  friend class PinnedEntries;

  // The number of its namespace's record, which a flush changes, and a name that lies in its object's record.
  using CacheName = std::pair<uint16_t, std::string_view>;

  [[nodiscard]] CacheName name_of(Slot cache) const { return {objects_[cache].space, objects_[cache].key()}; }
  [[nodiscard]] uint64_t size_of(Slot slot) const { return slot != kNoSlot ? objects_[slot].size : 0; }
  [[nodiscard]] bool is_whole(const HoldRecord& head) const;
  bool adopt(uint32_t head, std::vector<bool>& claimed);
  // Returns the records, or none if the table is full.
  std::vector<uint32_t> write(const HoldRecord::Description& about, std::span<const Slot> words, std::string_view note);
  Hold& insert(Hold hold);
  void unpin(std::vector<Slot> slots);
  void unpin_now(std::span<const Slot> slots);
  void count(const Hold& hold, int64_t change);

  Table<HoldRecord>& table_;
  Objects& objects_;
  std::map<HoldId, Hold> holds_;
  std::map<CacheName, HoldId> caches_;
  std::map<uint64_t, Counts> owners_;
  Counts counts_;
  size_t entry_count_ = 0;
  std::deque<std::vector<Slot>> unpinning_;
  size_t unpinned_ = 0;  // Entries of the first of those lists.
};

}  // namespace kvside

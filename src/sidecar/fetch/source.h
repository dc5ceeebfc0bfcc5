// A place that a fetch can read objects from. A source serves one window, and numbers keys and entries from the start
// of that window.
#pragma once

#include "sidecar/fetch/context.h"
#include "sidecar/fetch/plan.h"

namespace kvside {

// What one fetch is after. Its windows and their sources share this.
struct FetchGoal {
  [[nodiscard]] size_t ranks() const { return query.spaces.size(); }
  [[nodiscard]] bool is_whole(size_t key) const {
    return std::ranges::count(std::span(lease.entries).subspan(key * ranks(), ranks()), kNoSlot) == 0;
  }
  // One of its namespaces has been flushed.
  [[nodiscard]] bool is_stale() const {
    return !std::ranges::all_of(query.spaces, [&](NamespaceId id) { return fetches.store.namespaces.is_live(id); });
  }
  [[nodiscard]] bool has_failed(const LinkRef& link) const { return std::ranges::count(failed_links, link) != 0; }

  Fetches& fetches;
  Job& job;
  Hold& lease;
  Query query;
  FetchSources sources;
  Time deadline;
  std::vector<LinkRef> failed_links;  // The fetch does not ask these again.
  bool has_asked = false;             // The first round of the first window has begun.
};

// The keys of one window.
struct Wanted {
  [[nodiscard]] size_t entries() const { return keys.size() * goal.ranks(); }
  [[nodiscard]] NamespaceId space_of(size_t entry) const { return goal.query.spaces[entry % goal.ranks()]; }
  [[nodiscard]] std::string_view key_of(size_t entry) const { return as_view(keys[entry / goal.ranks()]); }
  // The window's part of the lease.
  [[nodiscard]] std::span<const Slot> held() const {
    return std::span(goal.lease.entries).subspan(first_key * goal.ranks(), entries());
  }
  // Keeps the first reason for which objects may be missing.
  void note(kvs_status why) { shortfall = shortfall == KVS_OK ? why : shortfall; }

  FetchGoal& goal;
  size_t first_key;  // In the query.
  Keys keys;
  kvs_status shortfall;
};

// In each round a source is asked, makes an offer, is perhaps read, and is released.
class Source {
 public:
  struct Target {
    uint32_t entry;
    Slot slot;  // Reserved, with the size on offer.
  };

  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  [[nodiscard]] virtual Distance distance() const = 0;
  // Starts a round for these keys.
  virtual void ask(std::span<const uint32_t> keys, Time now) = 0;
  [[nodiscard]] virtual bool is_asking() const { return false; }
  // Brings the offer up to date, just before a plan is made.
  virtual void refresh(Time now) = 0;
  // The job hears of the transfer through landed(), with a checksum for each target in turn.
  virtual void read(uint64_t transfer, std::span<const Target> targets, Time now) = 0;
  // The transfer still reports its end. Returns the positions of targets that it will write no more meanwhile.
  virtual std::vector<size_t> cancel(uint64_t transfer) = 0;
  // Ends the source's part in the round.
  virtual void release(Time /*now*/) {}

  // These two report how a read went.
  virtual void arrived(std::span<const Target> /*all*/, std::span<const uint32_t> /*damaged*/, Time /*now*/) {}
  virtual void ended(payload::Landed::State /*how*/, bool /*has_failed*/, Time /*now*/) {}
  // False if the object that was read has been removed or replaced since.
  [[nodiscard]] virtual bool is_current(uint32_t /*entry*/) const { return true; }
  [[nodiscard]] virtual uint32_t ttl_of(uint32_t /*entry*/) const { return 0; }

  std::vector<Extent> offer;   // By entry, or empty.
  kvs_status cut_by = KVS_OK;  // Why the source has offered less than it has.
};

}  // namespace kvside

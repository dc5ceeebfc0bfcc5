// The disk tier: it writes behind whatever the store gets, and brings back what a lock misses. docs/storage.md
// describes it.
//
// Invariant: at most one drive has an entry for a key.
#pragma once

#include "sidecar/disk/intake.h"
#include "sidecar/disk/reader.h"
#include "sidecar/loop/jobs.h"
#include "sidecar/loop/reactor.h"

namespace kvside::disk {

class Tier final : LowerTier, Observer {
 public:
  // Reads the catalogs, and starts to write what only RAM has.
  Tier(Folders& folders, const Config& config, std::span<char> arena, const Records& records, Store& store,
       Verifier& verifier, Jobs& jobs, Reactor& reactor);
  ~Tier() override;

  // All zero for a miss. The extent has no offset.
  [[nodiscard]] Extent find(NamespaceId space, std::string_view key) const;
  // The same, but an object on a drive that does not answer is a miss, and sets `is_cut`.
  [[nodiscard]] Extent find_readable(NamespaceId space, std::string_view key, Time now, bool& is_cut) const;
  [[nodiscard]] uint64_t objects_in(NamespaceId space) const;
  [[nodiscard]] Counters counters() const;

  // Fills reserved objects, each given with the checksum from find(). The job that has the id `transfer` hears of them.
  void read(uint64_t transfer, std::span<const std::pair<Slot, uint32_t>> objects, Time now);
  // Returns the positions of those whose room is no longer needed.
  std::vector<size_t> cancel(uint64_t transfer) { return reader_.cancel(transfer); }

  // Call remove() and flush() just before the store's. The result says when the removal is durable.
  std::shared_ptr<const TierRemoval> remove(NamespaceId space, Keys keys);
  std::shared_ptr<const TierRemoval> flush(std::vector<NamespaceId> spaces);
  // Call right after the flush that the log tells of, which ends only once the log is written.
  void save_flush_log(const std::string& lines);

  // Call after every turn of the reactor. Returns whether to call again at once.
  bool tick(Time now);
  // Writes the backlog, and syncs. Returns false if it gave up, since a drive stalled or `is_interrupted` said so. A
  // worker may then never return, so the process must exit without destroying this.
  [[nodiscard]] bool finish(const std::function<bool()>& is_interrupted);

 private:
  struct Copy {
    size_t drive = 0;
    Catalog::Entry* entry = nullptr;  // Null if there is no copy.
  };
  struct Flush {
    std::vector<NamespaceId> spaces;  // Sorted.
    std::shared_ptr<TierRemoval> removal;
    uint64_t place = 0;  // Where to sweep next, as in walk().
  };

  [[nodiscard]] Copy locate(NamespaceId space, std::string_view key) const;
  [[nodiscard]] Copy locate(Slot slot) const;
  void forget(Copy copy, Departure why);
  void drop_duplicates();

  [[nodiscard]] bool has(NamespaceId space, std::string_view key) const override {
    return locate(space, key).entry != nullptr;
  }
  [[nodiscard]] uint64_t walk(uint64_t first, size_t most, const Visit& visit) const override;
  // The first place from this one on that is in a segment, or 0.
  [[nodiscard]] uint64_t next_place(uint64_t place) const;
  void stored(Slot slot, const Arrival& /*arrival*/) override { offer(slot); }
  void offer(Slot slot);
  void used(std::span<const Slot> slots) override;
  void removed(Slot slot, Departure why) override;
  void flushed(const NamespaceRecord& space) override;
  void forgetting(const Catalog::Entry& entry) const;

  void sweep();
  void confirm(std::shared_ptr<TierRemoval> removal);
  void ask_confirmation();
  void end_removals();
  void save_rosters();
  void lose_failed_drives(Time now);
  bool forget_some_of(Drive& lost);
  bool drop_unwanted(Time now);
  void take_news();

  Folders& folders_;
  Store& store_;
  Jobs& jobs_;
  Reactor& reactor_;
  Signal news_;
  Counters counters_;
  Backlog backlog_;
  Writer::Shared shared_;
  Reader reader_{counters_, news_};
  Drives drives_;
  Intake intake_{store_, backlog_, drives_, counters_};
  size_t next_drive_ = 0;                              // The first to be offered the backlog.
  Timer watch_{reactor_.timers, [](Time /*now*/) {}};  // Brings a tick, in which a drive that hangs is noticed.
  bool is_finishing_ = false;
  std::deque<Flush> flushes_;
  uint64_t last_confirmation_ = 0;
  std::deque<std::pair<uint64_t, std::shared_ptr<TierRemoval>>> unconfirmed_;  // With the number that each waits for.
  Departure cause_ = Departure::kEvicted;                                      // Why a catalog is forgetting its entry.
};

}  // namespace kvside::disk

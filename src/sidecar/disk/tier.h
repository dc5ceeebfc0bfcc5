// The disk tier: it writes behind whatever the store gets, and brings back what a lock misses. docs/disk.md describes
// it.
#pragma once

#include "sidecar/disk/reader.h"
#include "sidecar/disk/writer.h"
#include "sidecar/loop/jobs.h"
#include "sidecar/loop/reactor.h"

namespace kvside::disk {

class Tier final : LowerTier, Observer {
 public:
  // Reads the catalog, and starts to write what only RAM has.
  Tier(SegmentFiles& folder, uint64_t size, std::span<char> arena, const Records& records, Store& store,
       Verifier& verifier, Jobs& jobs, Reactor& reactor);
  ~Tier() override;

  // All zero for a miss. The extent has no offset.
  [[nodiscard]] Extent find(NamespaceId space, std::string_view key) const;
  [[nodiscard]] uint64_t objects_in(NamespaceId space) const { return catalog_.objects_in(space); }
  [[nodiscard]] Counters counters() const;

  // Locks skip a disk that has stopped answering, until it does again.
  [[nodiscard]] bool is_stalled(Time now) const;
  // Fills reserved objects, each given with the checksum from find(). The job that has the id `transfer` hears of them.
  void read(uint64_t transfer, std::span<const std::pair<Slot, uint32_t>> objects, Time now);
  // Returns the position from which on their room is no longer needed, or SIZE_MAX.
  size_t cancel(uint64_t transfer) { return reader_.cancel(transfer); }

  // Call remove() and flush() just before the store's. The result says when the removal is durable.
  std::shared_ptr<const Removal> remove(NamespaceId space, Keys keys);
  std::shared_ptr<const Removal> flush(std::vector<NamespaceId> spaces);
  // Call right after the flush that the log tells of, which ends only once the log is written.
  void save_flush_log(std::string bytes) { writer_.save_flush_log(std::move(bytes)); }

  // Call after every turn of the reactor. Returns whether to call again at once.
  bool tick(Time now);
  // Writes the backlog, and syncs. Returns false if it gave up, since the disk stalled or `is_interrupted` said so. A
  // worker may then never return, so the process must exit without destroying this.
  [[nodiscard]] bool finish(const std::function<bool()>& is_interrupted);

 private:
  struct Flush {
    std::vector<NamespaceId> spaces;  // Sorted.
    std::shared_ptr<Removal> removal;
    uint64_t segment = 0;  // The next to sweep.
  };

  [[nodiscard]] bool has(NamespaceId space, std::string_view key) const override {
    return catalog_.find(space, key) != nullptr;
  }
  [[nodiscard]] uint64_t walk(uint64_t first, size_t most, const Visit& visit) const override;
  void stored(Slot slot, const Arrival& /*arrival*/) override { writer_.offer(slot); }
  void removed(Slot slot, Departure why) override;
  void flushed(const NamespaceRecord& space) override;
  void forgetting(const Catalog::Entry& entry) const;

  void sweep();
  void take_news();

  std::span<char> arena_;
  Store& store_;
  Jobs& jobs_;
  Reactor& reactor_;
  Signal news_;
  Catalog catalog_;
  Counters counters_;
  Reader reader_;
  Writer writer_;
  std::deque<Flush> flushes_;
  Departure cause_ = Departure::kEvicted;  // Why the catalog is forgetting its current entry.
};

}  // namespace kvside::disk

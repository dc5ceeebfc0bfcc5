#pragma once

#include <memory>

#include "sidecar/disk/backlog.h"
#include "sidecar/disk/catalog.h"
#include "sidecar/disk/counters.h"
#include "sidecar/integrity/verifier.h"
#include "sidecar/loop/workers.h"
#include "sidecar/store/store.h"

namespace kvside::disk {

// What became of a remove or a flush.
struct Removal {
  uint64_t objects = 0;  // The objects that were only on disk.
  bool has_ended = false;
  std::string error;  // If it is empty at the end, no restart brings the objects back.
};

// Makes the files follow the catalog and the backlog, one batch at a time: a batch is what gathered during the last.
//
// An object has its entry from the start of its batch. It is pinned until the end, so nobody asks the disk for it
// sooner.
class Writer {
 public:
  Writer(SegmentFiles& folder, uint64_t size, std::span<char> arena, const Records& records, Store& store,
         Verifier& verifier, Catalog& catalog, Counters& counters, const Signal& news);

  // The object is new in RAM.
  void offer(Slot slot);
  // The object leaves RAM. Returns whether it was still waiting to be written.
  bool withdraw(Slot slot) { return backlog_.remove(slot); }
  // Ends the removal once all that the catalog has forgotten is gone for good.
  void confirm(std::shared_ptr<Removal> removal) { unconfirmed_.push_back(std::move(removal)); }
  // Writes the log once all that the catalog has forgotten is durably erased. A removal must follow.
  void save_flush_log(std::string bytes) { flush_log_ = std::move(bytes); }

  // Starts a batch, if none runs and there is work.
  void tick(Time now);
  // Starts a last batch, after which all that was written survives a loss of power.
  void sync(Time now) { start(true, now); }

  [[nodiscard]] Workers& workers() { return workers_; }
  [[nodiscard]] uint64_t backlog() const { return backlog_.size(); }

 private:
  struct Batch {
    SegmentFiles::Deletions deletions;
    SegmentFiles::Addition addition;
    std::vector<Slot> slots;
    std::vector<std::pair<NamespaceId, Catalog::Space>> spaces;  // As they are once their files are written.
    std::vector<std::shared_ptr<Removal>> removals;
    std::string flush_log;
    bool is_last = false;
    uint64_t bytes_used = 0;  // The tier's size after the batch.

    // How it went.
    bool has_erased = false, has_logged = false;
    std::vector<uint32_t> checksums;
    std::error_code error;
    uint64_t bytes_available = 0;
  };

  [[nodiscard]] bool is_about_to_go(const Catalog::Entry& entry) const;
  void start(bool is_last, Time now);
  void take_objects(Batch& batch);
  [[nodiscard]] bool has_room_in_segment() const;
  void take_spaces(Batch& batch);
  void make_room();
  void run(Batch& batch, std::span<char> buffer);
  void finish(Batch& batch);
  void drop_damaged(const Batch& batch);
  void fail(Batch& batch);
  void set_limit(uint64_t room);

  SegmentFiles& folder_;
  uint64_t size_;
  std::span<char> arena_;
  Store& store_;
  Verifier& verifier_;
  Catalog& catalog_;
  Counters& counters_;
  Backlog backlog_;
  uint64_t limit_ = 0;  // size_, or less if the file system has no room for that.
  Time next_measure_;
  bool ran_out_ = false;       // Since the last measure.
  bool is_open_ = false;       // Whether the newest segment may take more.
  bool cannot_erase_ = false;  // Nothing is written then, since the limit could not be kept.
  std::error_code last_error_;
  std::vector<std::shared_ptr<Removal>> unconfirmed_;
  std::string flush_log_;
  Workers workers_;
};

}  // namespace kvside::disk

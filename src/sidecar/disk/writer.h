#pragma once

#include <memory>

#include "sidecar/disk/budget.h"
#include "sidecar/disk/catalog.h"
#include "sidecar/disk/counters.h"
#include "sidecar/integrity/verifier.h"
#include "sidecar/loop/workers.h"
#include "sidecar/store/backlog.h"
#include "sidecar/store/store.h"

namespace kvside::disk {

// Makes one drive's files follow its catalog, and takes objects from the backlog, one batch at a time: a batch is what
// gathered during the last.
//
// An object has its entry from the start of its batch. It is pinned until the end, so nobody asks the disk for it
// sooner.
//
// A namespace with a quota has segments of its own, so that it can make room at its own cost.
class Writer {
 public:
  // What the writers of all drives have in common.
  struct Shared {
    std::span<char> arena;
    Store& store;
    Verifier& verifier;
    Backlog& backlog;
    Counters& counters;
    const Signal& news;
    std::function<void(Slot)> forget_copy;  // On whichever drive it is.
    std::function<void(Slot)> write_again;
  };

  Writer(const Shared& shared, SegmentFiles& folder, uint64_t size, Catalog& catalog, WriteBudget budget);

  // Whether the drive would take this object of the backlog.
  [[nodiscard]] bool accepts(Slot slot, Time now) const;
  [[nodiscard]] bool is_about_to_go(uint64_t segment) const;
  void make_room(uint64_t spared_segment = 0);

  // confirmed() reaches this number once all that the catalog has forgotten is gone for good, or that has failed.
  void confirm(uint64_t number) { to_confirm_ = number; }
  [[nodiscard]] uint64_t confirmed() const { return confirmed_; }
  [[nodiscard]] std::error_code why_unconfirmed() const { return why_unconfirmed_; }
  // Writes the file once all that the catalog has forgotten is durably erased, and before the next confirmation.
  void save(const SealedFile& file, std::string lines) { notes_[&file] = std::move(lines); }

  // Starts a batch, if none runs and there is work. Returns whether the batch has objects.
  bool tick(Time now);
  // Starts a last batch, after which all that was written survives a loss of power.
  void sync(Time now) { start(true, now); }
  // The drive no longer counts towards the tier's capacity.
  void give_up();

  [[nodiscard]] Workers& workers() { return workers_; }
  [[nodiscard]] const WriteBudget& budget() const { return budget_; }
  [[nodiscard]] std::error_code last_error() const { return last_error_; }

 private:
  using Notes = std::map<const SealedFile*, std::string>;
  struct Batch {
    SegmentFiles::Deletions deletions;
    SegmentFiles::Addition addition;
    std::vector<Slot> slots;
    std::vector<std::pair<NamespaceId, Catalog::Space>> spaces;  // As they are once their files are written.
    uint64_t confirms = 0;
    Notes notes;
    bool is_last = false, is_given_up = false;
    uint64_t bytes_used = 0;  // The drive's size after the batch.

    // How it went.
    bool has_erased = false, has_noted = false;
    std::vector<uint32_t> checksums;
    std::error_code error;
    uint64_t bytes_available = 0;
  };
  // What may be taken of the drive, by all objects or by those of a namespace with a quota.
  struct Room {
    NamespaceId owner;
    uint64_t bytes, entries;
  };

  [[nodiscard]] Room whole_room() const { return {kNoNamespace, limit_, catalog_.entries_max()}; }
  [[nodiscard]] Room room_for(Slot slot) const;
  bool start(bool is_last, Time now);
  void take_objects(Batch& batch, Time now);
  [[nodiscard]] bool has_room_in(uint64_t segment, const Room& room) const;
  void take_spaces(Batch& batch);
  void fit_quota(const Room& room, uint64_t spared_segment);
  void drop_segment(uint64_t segment, const Room& room);
  void run(Batch& batch, std::span<char> buffer);
  void finish(Batch& batch);
  void drop_damaged(const Batch& batch);
  void fail(Batch& batch);
  void set_limit(uint64_t room);

  const Shared& shared_;
  Store& store_;
  SegmentFiles& folder_;
  uint64_t size_;
  Catalog& catalog_;
  WriteBudget budget_;
  uint64_t limit_ = 0;  // size_, or less if the file system has no room for that.
  Time next_measure_;
  bool ran_out_ = false, was_idle_ = true;  // Since the last measure.
  std::map<NamespaceId, uint64_t> open_;    // By Room::owner, the segment that may take more.
  bool cannot_erase_ = false;               // Nothing is written then, since the limit could not be kept.
  std::error_code last_error_, why_unconfirmed_;
  uint64_t to_confirm_ = 0, confirmed_ = 0;
  Notes notes_;
  std::shared_ptr<Batch> running_;
  Workers workers_;
};

}  // namespace kvside::disk

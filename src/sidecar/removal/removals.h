// Removes objects from every tier, and says when they are gone for good.
//
// That covers a disk tier which this run does not have. The removal is noted in the records, for the start that has the
// disk again. Since a reboot ends the records, the last disk is told too, if it is in reach.
#pragma once

#include <list>

#include "sidecar/disk/tier.h"
#include "sidecar/integrity/flush_log.h"
#include "sidecar/loop/config.h"

namespace kvside {

// Call at the start, before the tier reads its files. Makes the arena and the disk each lose what was removed while
// they were apart, and returns the log that both have then. `folders` is null without --disk.
FlushLog reconcile_tiers(const Config& config, const Records& records, Store& store, disk::Folders* folders);

class Removals {
 public:
  // A removal that has begun. Its objects miss already.
  struct Removal {
    std::vector<NamespaceId> spaces;  // Whose objects are being swept out of the arena.
    uint64_t objects = 0;
    std::shared_ptr<const TierRemoval> on_disk, in_object_store;
    Time patience = Time::max();  // How long to wait for the disk.
    std::string error;
  };
  // The reply has the count of objects, a failure, or KVS_RUNNING if the deadline came first.
  using Done = std::function<void(Reply)>;

  // `tier` is null without --disk.
  Removals(const Config& config, Reactor& reactor, const Records& records, Store& store, disk::Tier* tier,
           FlushLog log);

  // Call before a removal that is to be awaited. Throws KVS_LIMIT.
  void check_room() const;
  Removal remove(std::string_view space, Keys keys);
  Removal flush(std::string_view space);
  Removal clear(std::string_view model);
  // Leaves the namespace as it is. The removal ends once the namespace's earlier removals are durable.
  Removal flush_nothing(std::string_view space) { return flush_all({}, space, false); }
  // Call right after the flush that carries the order out.
  void log_order(std::string_view space, const Order& order, Removal& removal);
  [[nodiscard]] const FlushLog& log() const { return log_; }

  void await(Removal removal, Time deadline, Done done);
  // Call after every turn of the reactor. Returns when to call again at the latest.
  Time tick(Time now);

  // Only a cluster flush reaches the object store, which all nodes share. The result may be null.
  std::function<std::shared_ptr<const TierRemoval>(std::string_view space)> flush_object_store;

 private:
  struct Waiter {
    Removal removal;
    Time deadline;
    Done done;
  };

  Removal flush_all(std::vector<NamespaceId> spaces, std::string_view name, bool is_model);
  Removal tell_absent_disk(std::string_view name, bool is_model);
  // Null if no earlier run had a disk, or that disk hangs.
  std::shared_ptr<const TierRemoval> change_absent_disk(std::function<void(disk::SegmentFiles&)> change);
  [[nodiscard]] bool answer_if_due(const Waiter& waiter, Time now) const;

  std::filesystem::path dir_;
  const Records& records_;
  Store& store_;
  disk::Tier* tier_;
  FlushLog log_;
  std::list<Waiter> waiters_;
  Background background_;
};

}  // namespace kvside

#pragma once

#include "sidecar/disk/drive.h"

namespace kvside::disk {

// Decides which objects join the backlog: all of them while the drives' budgets last, and then those that the eviction
// policy values most.
//
// The last of the budgets is a reserve. The share of the reserve that is left is the share of the offers that is taken,
// so the writes settle at the rate at which the budgets fill.
class Intake {
 public:
  Intake(Store& store, Backlog& backlog, const Drives& drives, Counters& counters);

  void offer(Slot slot);
  // Call whenever a drive has spent some of its budget, or is lost.
  void count_budgets(Time now);
  [[nodiscard]] bool has_declined() const { return counters_.writes_declined != 0; }

 private:
  [[nodiscard]] double share_after(uint64_t bytes) const;
  bool admits(Slot slot);

  Store& store_;
  Backlog& backlog_;
  const Drives& drives_;
  Counters& counters_;
  uint64_t left_ = 0, reserve_ = 0;
  Ranking ranking_;
};

}  // namespace kvside::disk

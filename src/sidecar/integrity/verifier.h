// Checks objects against their checksums, off the request loop, and drops the copies that fail.
//
// Only the arena's copy goes. The key then comes from the disk or a peer, or the next put stores it.
#pragma once

#include <list>

#include "sidecar/loop/task.h"
#include "sidecar/loop/workers.h"
#include "sidecar/store/store.h"

namespace kvside {

class Verifier {
 public:
  Verifier(Reactor& reactor, std::span<const char> arena, Store& store, Jobs& jobs)
      : arena_(arena), store_(store), jobs_(jobs), background_(reactor) {}

  // Calls the job's verified() in a later turn, and stops early if the job ends. Misses and slots that are still being
  // written have no checksum, and pass.
  void check(std::span<const Slot> slots, const Job& job) { start(slots, job.id()); }
  // Checks objects that a peer or the disk's writer has found damaged. Nobody waits for the result, so reports past a
  // bound are ignored.
  void check_reported(std::span<const Slot> slots);

  [[nodiscard]] bool is_idle() const { return checks_.empty(); }
  [[nodiscard]] uint64_t dropped() const { return dropped_; }

 private:
  struct Check {
    std::vector<Slot> slots;  // The objects that are left to check. Each is pinned.
    uint64_t job;             // 0 for a report.
    bool is_good = true;
  };

  void start(std::span<const Slot> slots, uint64_t job);
  // Checks take turns, a slice each, so a large one delays no other.
  void post_slice();
  void end_slice(std::span<const uint8_t> is_bad);
  [[nodiscard]] bool is_wanted(const Check& check) const;
  void drop(Slot slot);

  std::span<const char> arena_;
  Store& store_;
  Jobs& jobs_;
  std::list<Check> checks_;  // The worker has a slice of the first.
  size_t reports_ = 0;       // How many of the checks are reports.
  uint64_t dropped_ = 0;
  Background background_;
};

// A check of its hold's entries, for those who wait for nothing else.
class Verification final : public Task {
 public:
  Verification(uint64_t id, Hold& hold, Verifier& verifier)
      : Task(id, hold, 1, Time::max()), verifier_(verifier), slots_(hold.entries) {}

  void start(Time /*now*/) { verifier_.check(slots_, *this); }
  void verified(bool is_good, Time now) override;
  [[nodiscard]] std::string_view kind() const override { return "verify"; }

 private:
  bool stop(Time /*now*/) override { return true; }
  [[nodiscard]] std::string waiting_for() const override { return "the check"; }

  Verifier& verifier_;
  std::vector<Slot> slots_;
};

constexpr std::string_view kSourceIsDamaged =
    "an object of the source fails its checksum, and is no longer stored there";

// The entries of the lease that a `verify` request names.
std::vector<Slot> suspects_of(const Hold& lease, const Request& request);

}  // namespace kvside

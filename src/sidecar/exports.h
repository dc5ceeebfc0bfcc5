// What peers may ask of this node: to lock objects for a while, and to read them. Nothing here changes the cache.
//
// No kernel reports a remote death, so these leases expire. That is safe, since a reader checks every object that it
// gets against the checksum in the lock's reply.
#pragma once

#include "sidecar/router.h"
#include "sidecar/store.h"
#include "ucx/engine.h"

namespace kvside {

class Exports {
 public:
  Exports(Store& store, ucx::Engine& engine) : store_(store), engine_(engine) {}

  void handle(const Request& request, const Caller& caller, Router& router, Time now);
  void serve(ucx::Asked ask);
  // Ends the leases that have expired, and returns when to call again.
  Time tick(Time now);

  [[nodiscard]] uint64_t bytes_served() const { return bytes_served_; }

 private:
  Reply lock(HoldId id, const Request& request, Time now);
  Reply describe(const Hold& lease, uint64_t first);
  void end(HoldId id);

  struct Export {
    Time expiry;
    bool was_read = false;
  };

  Store& store_;
  ucx::Engine& engine_;
  std::map<HoldId, Export> leases_;
  std::vector<Extent> extents_;  // Of the reply being made.
  Time next_check_;
  uint64_t bytes_served_ = 0;
};

}  // namespace kvside

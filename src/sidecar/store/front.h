// Decides what a node spills to which peer, and what it takes in. The sidecar and the simulation of a cluster both use
// this class, and docs/eviction.md gives the reasons for its rules.
//
// No request waits for a spill, so victims must leave before their room is needed. The front is that room: what is
// free, spare or condemned.
#pragma once

#include <functional>

#include "sidecar/store/eviction.h"

namespace kvside {

// What a node could take from a peer.
struct Room {
  uint64_t unused_bytes = 0;  // Free or spare, beyond what the node's own clients need.
  uint64_t idle_us = 0;       // For how long the node's victims have gone unused.
};

class Front {
 public:
  struct Space {
    uint64_t capacity, free;
  };
  // Condemned objects of one chain, parents first.
  struct Run {
    std::vector<Slot> slots;
    uint64_t bytes = 0;
    size_t peer = 0;
  };

  // A victim that `may_spill` refuses is condemned like any other, but is in no run.
  Front(std::span<const ObjectRecord> objects, Eviction& eviction, std::function<Space()> space,
        std::function<bool(Slot)> may_spill)
      : objects_(objects), eviction_(eviction), space_(std::move(space)), may_spill_(std::move(may_spill)) {}

  // This node's own clients have stored or pulled so much, as part of a burst of that size.
  void note_demand(uint64_t bytes, uint64_t burst_bytes);
  // Whether the next burst could evict more than the front.
  [[nodiscard]] bool is_short() const;
  // Condemns the next run of victims if some peer has room for it, and takes its bytes off that room.
  std::optional<Run> next_run(std::span<Room> rooms);

  Room room();
  // Whether so many bytes, idle for so long, are worth more than all that they would push out.
  bool takes(uint64_t bytes, uint64_t idle_us, Priority priority);

 private:
  [[nodiscard]] uint64_t unused_bytes() const;
  Run condemn_run(Slot tip);

  std::span<const ObjectRecord> objects_;
  Eviction& eviction_;
  std::function<Space()> space_;
  std::function<bool(Slot)> may_spill_;
  uint64_t burst_bytes_ = 0;                     // The largest of late.
  uint64_t victims_last_use_ = eviction_.now();  // A moving mean.
  size_t last_peer_ = 0;
};

}  // namespace kvside

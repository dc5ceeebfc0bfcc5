// Keeps a node's next victims chosen ahead of time, so that they can reach a peer before a put needs their room. The
// sidecar and the simulation of a cluster both use this class, and docs/eviction.md gives the reasons for its rules.
#pragma once

#include <deque>
#include <functional>

#include "sidecar/store/eviction.h"

namespace kvside {

// What a node could take from a peer.
struct Room {
  // Whether objects that have been idle for so long are worth more than what they would push out.
  [[nodiscard]] bool takes(uint64_t bytes, uint64_t their_idle_us) const {
    return bytes <= unused_bytes || their_idle_us < idle_us / 2;
  }

  uint64_t unused_bytes = 0;  // Free or spare, beyond what the node's own front needs.
  uint64_t idle_us = 0;       // Of the object that the node would condemn next.
};

class Front {
 public:
  // Condemned objects of one chain, parents first.
  struct Run {
    std::vector<Slot> slots;
    uint64_t bytes = 0, idle_us = 0;
  };
  // Returns false if nothing more can be sent now.
  using Send = std::function<bool(size_t peer, const Run& run)>;

  // Objects that `may_spill` refuses are condemned like any other, but are in no run.
  Front(std::span<const ObjectRecord> objects, Eviction& eviction, uint64_t capacity,
        std::function<bool(Slot)> may_spill)
      : objects_(objects), eviction_(eviction), capacity_(capacity), may_spill_(std::move(may_spill)) {}

  // Call after each turn, with what the turn has stored for this node's clients and what is being spilled. The front
  // must outlast both.
  void note_demand(uint64_t stored_bytes, uint64_t spilling_bytes);
  // Condemns a bounded number of objects if the front is short, and returns whether it is still short.
  bool fill(uint64_t free_bytes);
  // Some runs have not been offered yet. What peers spill here is no reason to offer any, or runs could go in circles.
  [[nodiscard]] bool has_news() const { return has_news_ && has_demand_; }
  // Sends each run to the peer that has the best room for it. A run that no peer takes waits for the next call.
  void deal(std::span<Room> rooms, const Send& send);

  Room room(uint64_t free_bytes);

 private:
  struct Waiting {
    std::vector<std::pair<Slot, uint32_t>> objects;  // With their serials, children first.
    uint64_t bytes = 0;
  };

  [[nodiscard]] uint64_t wanted() const;
  [[nodiscard]] uint64_t bytes(uint64_t free_bytes) const;
  [[nodiscard]] Run rest_of(const Waiting& waiting) const;
  [[nodiscard]] std::optional<size_t> peer_for(const Run& run, std::span<const Room> rooms) const;

  std::span<const ObjectRecord> objects_;
  Eviction& eviction_;
  uint64_t capacity_;
  std::function<bool(Slot)> may_spill_;
  uint64_t demand_ = 0;
  std::deque<Waiting> waiting_;
  size_t objects_waiting_ = 0, last_peer_ = 0;
  bool is_filling_ = false, has_news_ = false, has_demand_ = false;
};

}  // namespace kvside

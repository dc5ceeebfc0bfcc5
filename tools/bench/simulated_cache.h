#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "sidecar/store/eviction.h"

namespace kvside::bench {

// The real eviction policy over blocks of one size that have no bytes, called as the store calls it.
// Block ids are small numbers: see Requests.
class SimulatedCache {
 public:
  SimulatedCache(size_t capacity_blocks, EvictionPolicy policy);

  // Locks and unlocks the cached prefix, and returns its length.
  size_t lock(std::span<const uint32_t> chain);
  // Stores what is missing of the chain, as far as there is room for it, and with `may_decline` is worth it.
  void store(std::span<const uint32_t> chain, Arrival arrival = {}, bool may_decline = false);
  // Uses those of the blocks that it holds.
  void use_each(std::span<const uint32_t> blocks, bool by_peer);
  // Both, as for one request of a replay. Returns the blocks hit.
  size_t serve(std::span<const uint32_t> chain);
  size_t serve_all(std::span<const std::vector<uint32_t>> chains);
  // Forgets all but the records and the model's evidence, as a restart of the sidecar does.
  void restart();

  [[nodiscard]] bool holds(uint32_t block) const {
    return block < slot_of_block_.size() && slot_of_block_[block] != kNoSlot;
  }
  [[nodiscard]] std::span<ObjectRecord> records() { return records_; }
  [[nodiscard]] Eviction& eviction() { return *eviction_; }
  [[nodiscard]] Slot slot_of(uint32_t block) const { return slot_of_block_[block]; }
  [[nodiscard]] uint32_t block_in(Slot slot) const { return block_in_slot_[slot]; }
  [[nodiscard]] size_t free_blocks() const { return free_.size(); }

 private:
  std::vector<Slot> cached_prefix(std::span<const uint32_t> chain);
  // Passes over the blocks of `rest` that have no free slot yet, unless the first of them is worth a victim.
  bool decline(std::span<const uint32_t> rest, uint32_t missing, Slot anchor, uint32_t chain_id);
  bool evict(uint32_t spared_chain);

  EvictionPolicy policy_;
  std::vector<ObjectRecord> records_;
  std::optional<Eviction> eviction_;
  std::vector<Slot> free_;
  std::vector<Slot> slot_of_block_;
  std::vector<uint32_t> block_in_slot_;
};

}  // namespace kvside::bench

#include "simulated_cache.h"

#include <algorithm>

#include "shm/hash.h"

namespace kvside::bench {

namespace {

uint64_t identity_of(uint32_t block) { return hash_value(block, 0); }

}  // namespace

SimulatedCache::SimulatedCache(size_t capacity_blocks, EvictionPolicy policy)
    : policy_(policy), records_(capacity_blocks + 1), block_in_slot_(capacity_blocks + 1) {
  eviction_.emplace(records_, policy_);
  for (auto slot = static_cast<Slot>(capacity_blocks); slot != kNoSlot; --slot) free_.push_back(slot);
}

size_t SimulatedCache::lock(std::span<const uint32_t> chain) {
  const std::vector<Slot> prefix = cached_prefix(chain);
  eviction_->tick();
  eviction_->use(prefix);
  return prefix.size();
}

void SimulatedCache::store(std::span<const uint32_t> chain) {
  const std::vector<Slot> prefix = cached_prefix(chain);
  if (prefix.size() == chain.size()) return;
  const Slot anchor = prefix.empty() ? kNoSlot : prefix.back();
  const uint32_t chain_id = chain.front() + 1;
  std::span<const uint32_t> missing = chain.subspan(prefix.size());

  if (anchor != kNoSlot) eviction_->pin(anchor);
  while (free_.size() < missing.size()) {
    if (!evict(chain_id)) missing = missing.first(free_.size());
  }
  eviction_->tick();
  Slot parent = anchor;
  for (const uint32_t& block : missing) {
    // Only a trace whose ids do not stand for their prefixes has a cached block after a missing one.
    if (slot_of_block_[block] == kNoSlot) {
      const Slot slot = free_.back();
      free_.pop_back();
      records_[slot] = {.state = State::kLive,
                        .serial = records_[slot].serial + 1,
                        .parent = parent,
                        .parent_serial = records_[parent].serial,
                        .chain = chain_id};
      slot_of_block_[block] = slot;
      block_in_slot_[slot] = block;
      eviction_->add(slot, {.identity = identity_of(block),
                            .batch_size = static_cast<uint32_t>(missing.size()),
                            .ends_batch = &block == &missing.back()});
    }
    parent = slot_of_block_[block];
  }
  if (anchor != kNoSlot) eviction_->unpin(anchor);
}

size_t SimulatedCache::serve(std::span<const uint32_t> chain) {
  const size_t hits = lock(chain);
  store(chain);
  return hits;
}

size_t SimulatedCache::serve_all(std::span<const std::vector<uint32_t>> chains) {
  size_t hits = 0;
  for (const auto& chain : chains) hits += serve(chain);
  return hits;
}

void SimulatedCache::restart() {
  std::vector<Slot> live;
  for (Slot slot = 1; slot < records_.size(); ++slot) {
    if (records_[slot].state == State::kLive) live.push_back(slot);
  }
  eviction_.emplace(records_, policy_);
  eviction_->restore(live);
}

std::vector<Slot> SimulatedCache::cached_prefix(std::span<const uint32_t> chain) {
  for (const uint32_t block : chain) {
    if (block >= slot_of_block_.size()) slot_of_block_.resize(size_t{block} + 1);
  }
  std::vector<Slot> prefix;
  for (const uint32_t block : chain) {
    if (slot_of_block_[block] == kNoSlot) break;
    prefix.push_back(slot_of_block_[block]);
  }
  return prefix;
}

bool SimulatedCache::evict(uint32_t spared_chain) {
  const Slot slot = eviction_->victim(spared_chain);
  if (slot == kNoSlot) return false;
  eviction_->remove(slot, identity_of(block_in_slot_[slot]));
  records_[slot].state = State::kFree;
  slot_of_block_[block_in_slot_[slot]] = kNoSlot;
  free_.push_back(slot);
  return true;
}

}  // namespace kvside::bench

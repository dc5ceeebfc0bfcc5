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

void SimulatedCache::store(std::span<const uint32_t> chain, Arrival arrival, bool may_decline) {
  const std::vector<Slot> prefix = cached_prefix(chain);
  if (prefix.size() == chain.size()) return;
  const Slot anchor = prefix.empty() ? kNoSlot : prefix.back();
  const uint32_t chain_id = anchor != kNoSlot ? records_[anchor].chain : chain.front() + 1;
  const std::span<const uint32_t> rest = chain.subspan(prefix.size());
  // Only in a cluster, or in a trace whose ids do not stand for their prefixes, is a block held after a missing one.
  std::vector<Slot> pinned;
  for (const uint32_t block : rest) {
    if (holds(block)) pinned.push_back(slot_of_block_[block]);
  }
  size_t missing = rest.size() - pinned.size();
  if (anchor != kNoSlot) pinned.push_back(anchor);
  for (const Slot slot : pinned) eviction_->pin(slot);
  eviction_->shelter(anchor);

  while (free_.size() < missing) {
    if ((may_decline && decline(rest, missing, anchor, chain_id)) || !evict(chain_id)) missing = free_.size();
  }
  eviction_->tick();
  arrival.batch_size = missing;
  Slot parent = anchor;
  for (const uint32_t block : rest) {
    Slot& slot = slot_of_block_[block];
    if (slot != kNoSlot) {
      eviction_->adopt(slot, parent);
    } else if (missing == 0) {
      break;
    } else {
      slot = free_.back();
      free_.pop_back();
      records_[slot] = {.state = State::kLive,
                        .serial = records_[slot].serial + 1,
                        .parent = parent,
                        .parent_serial = records_[parent].serial,
                        .chain = chain_id};
      block_in_slot_[slot] = block;
      arrival.identity = identity_of(block);
      arrival.ends_batch = block == rest.back();
      --missing;
      eviction_->add(slot, arrival);
    }
    parent = slot;
  }
  for (const Slot slot : pinned) eviction_->unpin(slot);
}

void SimulatedCache::use_each(std::span<const uint32_t> blocks, bool by_peer) {
  std::vector<Slot> slots;
  for (const uint32_t block : blocks) {
    if (holds(block)) slots.push_back(slot_of_block_[block]);
  }
  if (slots.empty()) return;
  eviction_->tick();
  eviction_->use(slots, by_peer);
}

size_t SimulatedCache::serve(std::span<const uint32_t> chain) {
  const size_t hits = lock(chain);
  store(chain, {}, true);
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
  const auto evidence = eviction_->model().fits() != 0 ? std::optional(eviction_->model().evidence()) : std::nullopt;
  eviction_.emplace(records_, policy_);
  eviction_->restore(live);
  if (evidence) eviction_->model().resume(*evidence);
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

bool SimulatedCache::decline(std::span<const uint32_t> rest, uint32_t missing, Slot anchor, uint32_t chain_id) {
  const auto candidate = [&](uint32_t block) {
    return Candidate{.identity = identity_of(block), .parent = anchor, .batch_size = missing};
  };
  rest = rest.subspan(free_.size());
  const Slot victim = eviction_->victim(chain_id);
  if (victim == kNoSlot || !eviction_->declines(candidate(rest.front()), kNoTenant, victim)) return false;
  for (const uint32_t block : rest) {
    if (!holds(block)) eviction_->pass_over(candidate(block));
  }
  return true;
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

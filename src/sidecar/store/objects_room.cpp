// Makes a hole for a new object. The policy chooses what goes, and other objects move out of the way.
#include <cstring>

#include "sidecar/store/objects.h"

namespace kvside {
namespace {

// Up to this share of the arena, and this many times the size wanted, stays free so that few objects need to move.
constexpr uint64_t kSlackShare = 64, kSlackFactor = 4;
// The policy evicts the size wanted up to so many times.
constexpr unsigned kRoundsMax = 8;
// How far from the last victim to look for a run: this many blocks, or times the size.
constexpr uint64_t kRunSearchBlocks = 4096, kRunSearchFactor = 8;

}  // namespace

bool Objects::make_room(uint64_t bytes, Victims victims) {
  if (allocator_.fits(bytes)) return true;
  uint64_t& refused_bytes = namespaces_.tenants[victims.owner].refused_bytes;
  // Where held objects leave no run this long, a caller that keeps trying must not empty the cache for nothing.
  const bool is_retry = bytes >= refused_bytes && allocator_.free_bytes() >= bytes;
  const uint64_t least = is_retry ? 1 : bytes;
  const uint64_t slack = victims.owner != kNoTenant ? 0 : std::min(capacity() / kSlackShare, kSlackFactor * bytes);
  Allocator::Block hole = 0;
  for (unsigned round = 1; !allocator_.fits(bytes); ++round) {
    uint64_t evicted = 0;
    while ((evicted < least || allocator_.free_bytes() < bytes + slack) && !allocator_.fits(bytes)) {
      const Slot slot = victim(victims);
      if (slot == kNoSlot) break;
      evicted += extent_bytes(table_[slot].size);
      hole = evict(slot);
    }
    if (allocator_.fits(bytes)) break;
    // All chains may share one root, so only the policy can tell that nothing but a prefix is left to take.
    const Victims in_run{evicted >= least ? 0 : victims.spared_chain, victims.owner};
    std::optional<Run> run = find_run(hole, bytes, bytes, in_run);
    if (!run) {
      // An object as large as the new one has nowhere to move. To evict it for its place is the last resort.
      run = find_run(hole, bytes, UINT64_MAX, in_run);
      // A few small retained objects, spread over the arena, must not shut out every large one.
      if (!run && totals_.bytes_retained != 0)
        run = find_run(hole, bytes, bytes, {in_run.spared_chain, in_run.owner, true});
      if (!run) break;
      if (evicted >= least && round < kRoundsMax) continue;
    }
    clear(*run);
  }
  const bool has_room = allocator_.fits(bytes);
  if (!has_room) refused_bytes = std::min(refused_bytes, bytes);
  if (has_room && bytes >= refused_bytes) refused_bytes = UINT64_MAX;
  return has_room;
}

bool Objects::wants_room_in(Allocator::Zone zone, uint64_t bytes) const {
  return zone != Allocator::kAnyZone && allocator_.free_bytes() < capacity() / kSlackShare &&
         !allocator_.fits(bytes, zone);
}

// The policy does not know the zones. So it evicts ahead of need, and each writer takes the holes in its own zone.
void Objects::make_room_in(Allocator::Zone zone, uint64_t bytes, Victims victims) {
  for (uint64_t evicted = 0;
       victims.owner == kNoTenant && evicted < kSlackFactor * bytes && wants_room_in(zone, bytes);) {
    const Slot slot = victim(victims);
    if (slot == kNoSlot) return;
    evicted += extent_bytes(table_[slot].size);
    evict(slot);
  }
}

// Finds adjacent blocks that span `bytes`, and that may all be evicted.
std::optional<Objects::Run> Objects::find_run(Allocator::Block near, uint64_t bytes, uint64_t smaller_than,
                                              Victims victims) const {
  const auto can_move = [&](Slot slot) {
    return eviction_.pins(slot) == (victims.moves_retained && is_retained_[slot] ? 1 : 0);
  };
  const auto can_go = [&](Allocator::Block block) {
    return allocator_.is_hole(block) || (block != 0 && allocator_.size(block) < smaller_than && can_move(block) &&
                                         (victims.spared_chain == 0 || table_[block].chain != victims.spared_chain) &&
                                         (victims.owner == kNoTenant || pool_for(block) == victims.owner));
  };
  // The run grows towards its smaller neighbour, so that it takes little more than it needs.
  Run run{near, near};
  uint64_t span = allocator_.size(near);
  for (uint64_t blocks = 0, searched = 0; span < bytes; ++blocks) {
    if (blocks > kRunSearchBlocks && searched > kRunSearchFactor * bytes) return std::nullopt;
    const Allocator::Block left = allocator_.before(run.first);
    const Allocator::Block right = allocator_.after(run.last);
    const bool is_open = can_go(run.last);
    if (is_open && can_go(left) && (!can_go(right) || allocator_.size(left) < allocator_.size(right))) {
      run.first = left;
      span += allocator_.size(left);
      continue;
    }
    run.last = right;
    searched += allocator_.size(right);
    if (is_open && can_go(right)) {
      span += allocator_.size(right);
    } else {
      run.first = right;
      span = can_go(right) ? allocator_.size(right) : 0;
    }
  }
  return run;
}

// Moves the run's objects into holes elsewhere, the retained and the largest first, and evicts those that find none.
void Objects::clear(Run run) {
  std::vector<Slot> slots;
  for (Allocator::Block block = run.first; block != allocator_.after(run.last); block = allocator_.after(block)) {
    if (!allocator_.is_hole(block)) slots.push_back(block);
  }
  std::ranges::sort(slots, std::greater(), [&](Slot slot) { return std::pair(is_retained_[slot], table_[slot].size); });
  Allocator::Block hole = run.first;
  for (const Slot slot : slots) hole = allocator_.release(slot);
  allocator_.close(hole);
  for (const Slot slot : slots) {
    if (allocator_.fits(extent_bytes(table_[slot].size))) {
      move(slot);
    } else {
      evict(slot);
    }
  }
  allocator_.open(hole);
}

// The record is free during the move, so a kill costs this object alone.
void Objects::move(Slot slot) {
  ObjectRecord& object = table_[slot];
  count(object, -1);
  publish(object.state, State::kFree);
  const uint64_t offset = allocator_.allocate(slot, extent_bytes(object.size), namespaces_.usage(object.space).zone);
  if (!arena_.empty()) std::memmove(&arena_[offset], &arena_[object.offset], object.size);
  fault("move.copied");
  object.offset = offset;
  object.seal = seal_of(object, space_of(object));
  publish(object.state, State::kLive);
  count(object, 1);
  totals_.bytes_moved += extent_bytes(object.size);
}

}  // namespace kvside

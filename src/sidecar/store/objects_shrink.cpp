// Clears the part of the arena that lies past its capacity, after a start with a smaller size.
#include "sidecar/store/objects.h"

namespace kvside {

uint64_t Objects::bytes_past_capacity(const ObjectRecord& object) const {
  const uint64_t end = object.offset + extent_bytes(object.size);
  return end - std::min(end, std::max(object.offset, records_.capacity()));
}

// An operator's pin keeps an object, but not at one place.
bool Objects::is_held_in_place(Slot slot) const {
  return eviction_.pins(slot) > (table_[slot].state == State::kLive && is_kept(slot) ? 1U : 0U);
}

bool Objects::is_held_past_capacity() {
  std::erase_if(past_capacity_, [&](Slot slot) {
    return table_[slot].state == State::kFree || bytes_past_capacity(table_[slot]) == 0;
  });
  return std::ranges::any_of(past_capacity_, [&](Slot slot) { return is_held_in_place(slot); });
}

uint64_t Objects::compact() {
  // The policy chooses first, so that an object's place does not decide whether it stays.
  while (totals_.bytes_used + totals_.bytes_reserved + totals_.bytes_retiring > records_.capacity()) {
    const Slot slot = victim({});
    if (slot == kNoSlot) break;
    evict(slot);
  }
  uint64_t end = records_.capacity();
  std::partition(past_capacity_.begin(), past_capacity_.end(), [&](Slot slot) { return is_held(slot); });
  for (const Slot slot : past_capacity_) {
    const ObjectRecord& object = table_[slot];
    if (is_held_in_place(slot)) {
      end = std::max(end, object.offset + extent_bytes(object.size));
    } else if (object.state == State::kLive) {
      move_below_capacity(slot);
    }
  }
  return end;
}

void Objects::move_below_capacity(Slot slot) {
  const uint64_t bytes = extent_bytes(table_[slot].size);
  allocator_.release(slot);
  pin(slot);
  const bool has_room = bytes <= records_.capacity() && make_room(bytes, {});
  unpin(slot);
  if (!has_room) return (void)evict(slot);
  move(slot);
}

}  // namespace kvside

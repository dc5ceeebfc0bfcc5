#include "sidecar/store/backlog.h"

namespace kvside {

Backlog::Backlog(Store& store, const Records& records, uint64_t parts)
    : objects_(store.objects),
      namespaces_(store.namespaces),
      parts_(parts),
      bytes_max_(std::max<uint64_t>(1, records.arena_bytes() / parts)),
      pins_max_(std::max<uint64_t>(1, records.max_objects() / parts)),
      places_(records.objects.all().size()) {}

bool Backlog::add(Slot slot) {
  if (extent_bytes(objects_[slot].size) > bytes_max_) return false;
  places_[slot] = {&unpinned_, unpinned_.insert(unpinned_.end(), slot)};
  bytes_ += extent_bytes(objects_[slot].size);
  pin_more(2);
  // A namespace that waits for its quota holds up no other.
  if (places_[slot].list == &unpinned_ && !fits_quota(unpinned_.front()) && fits_arena(slot) && fits_quota(slot))
    pin(slot);
  return true;
}

bool Backlog::remove(Slot slot) {
  if (!has(slot)) return false;
  if (places_[slot].list == &pinned_) removed_.push_back(slot);
  unlist(slot);
  return true;
}

void Backlog::unlist(Slot slot) {
  const Place place = std::exchange(places_[slot], {});
  place.list->erase(place.at);
  bytes_ -= extent_bytes(objects_[slot].size);
}

bool Backlog::is_wanted(Slot slot) const {
  return namespaces_.at(objects_[slot].space)->state == State::kLive && objects_.ttl_seconds(slot) == 0;
}

bool Backlog::settle(bool may_pin) {
  may_pin_ = may_pin;
  for (const Slot slot : std::exchange(removed_, {})) release(slot);
  if (may_pin) return pin_more(kChangesPerSlice);
  for (size_t steps = 0; !pinned_.empty() && steps < kChangesPerSlice; ++steps) {
    const Slot slot = pinned_.back();
    unpinned_.splice(unpinned_.begin(), pinned_, places_[slot].at);
    places_[slot].list = &unpinned_;
    release(slot);
  }
  return !pinned_.empty();
}

bool Backlog::fits_arena(Slot slot) const {
  const uint64_t bytes = all_.bytes + extent_bytes(objects_[slot].size) + objects_.bytes_kept() / parts_;
  return may_pin_ && all_.pins < pins_max_ && (all_.pins == 0 || bytes <= bytes_max_);
}

// A single object always fits, or a large one would never be written.
bool Backlog::fits_quota(Slot slot) const {
  const ObjectRecord& object = objects_[slot];
  const Held& held = by_space_[object.space];
  const uint64_t quota = namespaces_.tenants[namespaces_.usage(object.space).tenant].quota_bytes();
  // A quota has the same share of the records as of the bytes.
  return quota == 0 || held.pins == 0 ||
         (held.bytes + extent_bytes(object.size) <= quota / parts_ &&
          held.pins < __uint128_t{quota / parts_} * pins_max_ / bytes_max_);
}

void Backlog::pin(Slot slot) {
  objects_.pin(slot);
  count(slot, 1);
  pinned_.splice(pinned_.end(), unpinned_, places_[slot].at);
  places_[slot].list = &pinned_;
}

bool Backlog::pin_more(size_t most) {
  for (; !unpinned_.empty() && fits_arena(unpinned_.front()) && fits_quota(unpinned_.front()); --most) {
    if (most == 0) return true;
    pin(unpinned_.front());
  }
  return false;
}

void Backlog::count(Slot slot, int64_t change) {
  for (Held* held : {&all_, &by_space_[objects_[slot].space]}) {
    held->bytes += change * extent_bytes(objects_[slot].size);
    held->pins += change;
  }
}

void Backlog::release(Slot slot) {
  count(slot, -1);
  objects_.unpin(slot);
}

}  // namespace kvside

#include "sidecar/eviction.h"

#include <algorithm>
#include <vector>

namespace kvside {

Eviction::Eviction(std::span<ObjectRecord> objects, EvictionPolicy /*policy*/)
    : objects_(objects), nodes_(objects.size()) {}

void Eviction::add(Slot slot, const Arrival& /*arrival*/) {
  objects_[slot].use = {.last_use = now_};
  if (const Slot parent = parent_of(slot)) ++nodes_[parent].children;
  link(slot, Place::kQueue, false);
}

void Eviction::restore(std::span<const Slot> slots) {
  std::vector<std::pair<uint64_t, Slot>> by_age;
  by_age.reserve(slots.size());
  for (const Slot slot : slots) {
    by_age.emplace_back(objects_[slot].use.last_use, slot);
    if (const Slot parent = parent_of(slot)) ++nodes_[parent].children;
  }
  std::sort(by_age.begin(), by_age.end());
  for (const auto& [last_use, slot] : by_age) {
    link(slot, Place::kQueue, false);
    now_ = last_use;
  }
}

void Eviction::use(std::span<const Slot> slots) {
  for (const Slot slot : slots) {
    if (slot == kNoSlot) continue;
    objects_[slot].use.last_use = now_;
    unlink(slot);
    link(slot, Place::kQueue, false);
  }
}

void Eviction::remove(Slot slot, uint64_t /*identity*/) {
  unlink(slot);
  nodes_[slot].children = 0;
  const Slot parent = parent_of(slot);
  if (parent != kNoSlot && --nodes_[parent].children == 0 && nodes_[parent].place == Place::kParents) {
    reconsider(parent);
  }
}

Slot Eviction::victim(uint32_t spared_chain) {
  while (const Slot slot = queue_.oldest) {
    if (nodes_[slot].pins == 0 && nodes_[slot].children == 0) return slot;
    reconsider(slot);
  }
  while (const Slot slot = parents_.oldest) {
    if (nodes_[slot].pins == 0) return objects_[slot].chain == spared_chain ? kNoSlot : slot;
    reconsider(slot);
  }
  return kNoSlot;
}

Slot Eviction::parent_of(Slot slot) const {
  const ObjectRecord& child = objects_[slot];
  const ObjectRecord& parent = objects_[child.parent];
  return parent.state == State::kLive && parent.serial == child.parent_serial ? child.parent : kNoSlot;
}

// Puts an overdue object where it belongs.
void Eviction::reconsider(Slot slot) {
  unlink(slot);
  Node& node = nodes_[slot];
  if (node.pins != 0) {
    node.place = Place::kAside;
  } else if (node.children != 0) {
    link(slot, Place::kParents, false);
  } else {
    link(slot, Place::kQueue, true);
  }
}

void Eviction::unlink(Slot slot) {
  Node& node = nodes_[slot];
  if (node.place == Place::kQueue || node.place == Place::kParents) {
    Queue& queue = node.place == Place::kQueue ? queue_ : parents_;
    (node.older != kNoSlot ? nodes_[node.older].younger : queue.oldest) = node.younger;
    (node.younger != kNoSlot ? nodes_[node.younger].older : queue.youngest) = node.older;
  }
  node.place = Place::kNowhere;
}

void Eviction::link(Slot slot, Place place, bool as_oldest) {
  Queue& queue = place == Place::kQueue ? queue_ : parents_;
  Node& node = nodes_[slot];
  node.place = place;
  node.older = as_oldest ? kNoSlot : queue.youngest;
  node.younger = as_oldest ? queue.oldest : kNoSlot;
  (node.older != kNoSlot ? nodes_[node.older].younger : queue.oldest) = slot;
  (node.younger != kNoSlot ? nodes_[node.younger].older : queue.youngest) = slot;
}

}  // namespace kvside

#pragma once

#include "sidecar/store/tenants.h"

namespace kvside {

// Each tenant's objects in the order of their last use, which is the order in which they expire. The queues of the
// eviction policy cannot serve, since objects leave those and come back.
class ExpiryList {
 public:
  explicit ExpiryList(Slot slots) : slots_(slots), links_(slots + kTenantRecordsMax) {
    for (Slot head = slots; head < slots + kTenantRecordsMax; ++head) links_[head] = {head, head};
  }

  // The slot need not be in any order yet.
  void make_newest(TenantId tenant, Slot slot) {
    erase(slot);
    const Slot head = slots_ + tenant;
    links_[slot] = {.older = links_[head].older, .newer = head};
    links_[links_[head].older].newer = slot;
    links_[head].older = slot;
  }
  void erase(Slot slot) {
    const Link link = std::exchange(links_[slot], {});
    if (link.older == kNoSlot) return;
    links_[link.older].newer = link.newer;
    links_[link.newer].older = link.older;
  }

  // These give kNoSlot at the end.
  [[nodiscard]] Slot oldest(TenantId tenant) const { return unless_head(links_[slots_ + tenant].newer); }
  [[nodiscard]] Slot newest(TenantId tenant) const { return older(slots_ + tenant); }
  [[nodiscard]] Slot older(Slot slot) const { return unless_head(links_[slot].older); }

 private:
  struct Link {
    Slot older, newer;
  };

  [[nodiscard]] Slot unless_head(Slot slot) const { return slot < slots_ ? slot : kNoSlot; }

  Slot slots_;
  LazyArray<Link> links_;  // Rings, with their heads after the slots.
};

}  // namespace kvside

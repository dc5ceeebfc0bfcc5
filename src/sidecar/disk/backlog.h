#pragma once

#include <list>

#include "sidecar/store/store.h"

namespace kvside::disk {

// The objects that wait to be written, in order. Those at the front are pinned, up to half the arena's bytes and half
// its records, and half of a namespace's quota. The rest take their chance: each is pinned in its turn, unless it is
// evicted first.
class Backlog {
 public:
  Backlog(Store& store, const Records& records);

  // False if the object is too large ever to be pinned.
  [[nodiscard]] bool add(Slot slot);
  // Returns whether the object was waiting. add() and remove() free nothing, so the store's observer may call them.
  bool remove(Slot slot);
  // Unpins what was removed, and pins the next in its place.
  void settle();

  // kNoSlot if none is pinned.
  [[nodiscard]] Slot front() const { return pinned_.empty() ? kNoSlot : pinned_.front(); }
  // The front stays pinned, until it is given to release().
  void pop();
  void release(Slot slot);

  [[nodiscard]] uint64_t size() const { return all_.pins + unpinned_.size(); }

 private:
  struct Place {
    std::list<Slot>* list = nullptr;  // Null unless the object waits.
    std::list<Slot>::iterator at;
  };
  struct Held {
    uint64_t bytes = 0, pins = 0;
  };

  [[nodiscard]] bool fits_arena(Slot slot) const;
  [[nodiscard]] bool fits_quota(Slot slot) const;
  void pin(Slot slot);
  void pin_more();
  void count(Slot slot, int64_t change);

  Objects& objects_;
  const Namespaces& namespaces_;
  uint64_t bytes_max_, pins_max_;
  Held all_;
  std::vector<Held> by_space_ = std::vector<Held>(kNamespacesMax);
  std::list<Slot> pinned_, unpinned_;
  std::vector<Slot> removed_;  // Still pinned.
  LazyArray<Place> places_;
};

}  // namespace kvside::disk

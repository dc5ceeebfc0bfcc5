#pragma once

#include <list>

#include "sidecar/store/store.h"

namespace kvside {

// The objects that wait to be written to a lower tier, in order. Those at the front are pinned, up to a share of the
// arena's records, of its bytes that are not kept anyway, and of a namespace's quota. The rest take their chance: each
// is pinned in its turn, unless it is evicted first.
class Backlog {
 public:
  // The share is one in `parts`.
  Backlog(Store& store, const Records& records, uint64_t parts);

  // For an object that does not wait yet. False if it is too large ever to be pinned.
  [[nodiscard]] bool add(Slot slot);
  // Returns whether the object was waiting. add() and remove() free nothing, so the store's observer may call them.
  bool remove(Slot slot);
  // Unpins what was removed, and pins the next in its place. Unless it `may_pin`, it unpins some of the rest.
  // Returns whether there is more to do.
  bool settle(bool may_pin = true);

  // Those that are pinned.
  [[nodiscard]] const std::list<Slot>& ready() const { return pinned_; }
  // False once its namespace is flushed, or it has a time to live.
  [[nodiscard]] bool is_wanted(Slot slot) const;
  // Takes one that is ready. It stays pinned, until it is given to release().
  void take(Slot slot) { unlist(slot); }
  void release(Slot slot);

  [[nodiscard]] uint64_t size() const { return all_.pins + unpinned_.size(); }
  [[nodiscard]] bool is_full() const { return !unpinned_.empty(); }
  // These two leave out what was taken.
  [[nodiscard]] bool has(Slot slot) const { return places_[slot].list != nullptr; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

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
  void unlist(Slot slot);
  void pin(Slot slot);
  // Returns whether more would fit.
  bool pin_more(size_t most);
  void count(Slot slot, int64_t change);

  Objects& objects_;
  const Namespaces& namespaces_;
  uint64_t parts_, bytes_max_, pins_max_, bytes_ = 0;
  bool may_pin_ = true;
  Held all_;
  std::vector<Held> by_space_ = std::vector<Held>(kNamespacesMax);
  std::list<Slot> pinned_, unpinned_;
  std::vector<Slot> removed_;  // Still pinned.
  LazyArray<Place> places_;
};

}  // namespace kvside

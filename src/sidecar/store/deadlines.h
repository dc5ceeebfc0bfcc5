#pragma once

#include <set>

#include "base/posix.h"
#include "shm/format.h"

namespace kvside {

// Objects in the order of a time that each has been given.
class Deadlines {
 public:
  explicit Deadlines(Slot slots) : times_(slots) {}

  void set(Slot slot, uint32_t unix_s) {
    erase(slot);
    order_.emplace(times_[slot] = unix_s, slot);
  }
  void erase(Slot slot) { order_.erase({times_[slot], slot}); }

  [[nodiscard]] bool empty() const { return order_.empty(); }
  [[nodiscard]] std::pair<uint32_t, Slot> earliest() const { return *order_.begin(); }

 private:
  LazyArray<uint32_t> times_;
  std::set<std::pair<uint32_t, Slot>> order_;
};

}  // namespace kvside

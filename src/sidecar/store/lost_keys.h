#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/posix.h"

namespace kvside {

// The identities of the latest keys that the store has lost, in 512 KiB.
//
// A key must outlast the thousands that other ranks lose before its next batch comes. Only 16 later keys of its own set
// push it out, so one key in 200,000 is gone after 32,768 others.
class LostKeys {
 public:
  void insert(uint64_t identity) {
    Set& set = sets_[index_of(identity)];
    auto* const reused = std::find(set.begin(), set.end() - 1, tag_of(identity));
    std::copy_backward(set.begin(), reused, reused + 1);
    set.front() = tag_of(identity);
  }
  void erase(uint64_t identity) { std::ranges::replace(sets_[index_of(identity)], tag_of(identity), 0U); }
  [[nodiscard]] bool contains(uint64_t identity) const {
    return std::ranges::count(sets_[index_of(identity)], tag_of(identity)) != 0;
  }

 private:
  static constexpr size_t kSets = 8192;
  struct alignas(64) Set : std::array<uint32_t, 16> {};  // The newest first. 0 is empty.

  static size_t index_of(uint64_t identity) { return identity % kSets; }
  static uint32_t tag_of(uint64_t identity) { return std::max<uint32_t>(identity >> 32U, 1); }

  LazyArray<Set> sets_{kSets};
};

}  // namespace kvside

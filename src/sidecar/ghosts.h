#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/posix.h"
#include "sidecar/reuse_model.h"

namespace kvside {

// Remembers the waits of evicted objects in four bytes each, so that one that is stored again is known to have come
// back. It is lossy: a full set drops its oldest, and one new key in 4,000 is taken for a ghost.
class Ghosts {
 public:
  explicit Ghosts(size_t objects_max) : sets_(sets_for(objects_max)) {}

  // Growth moves nothing: most ghosts are then in the wrong set, and age out. So it comes in steps of a quarter.
  void fit(size_t objects) {
    if (const size_t wanted = sets_for(objects); wanted > set_count_ + set_count_ / 4) set_count_ = wanted;
  }

  // Call fit() first. Returns the wait that had to be dropped for this one.
  std::optional<Wait> put(uint64_t identity, Wait wait, uint32_t epoch) {
    Entry& oldest = *std::ranges::max_element(
        set_of(identity), {}, [&](Entry entry) { return entry.tag == 0 ? kEpochs : wait_of(entry, epoch).age; });
    const auto dropped = oldest.tag != 0 ? std::optional(wait_of(oldest, epoch)) : std::nullopt;
    const uint32_t began = epoch - std::min(wait.age, ReuseModel::kHorizon);
    oldest = {.tag = tag_of(identity), .wait = static_cast<uint16_t>(began % kEpochs * kKinds + wait.kind)};
    return dropped;
  }

  std::optional<Wait> take(uint64_t identity, uint32_t epoch) {
    if (set_count_ == 0) return std::nullopt;
    Set& set = set_of(identity);
    const auto found = std::ranges::find(set, tag_of(identity), &Entry::tag);
    if (found == set.end()) return std::nullopt;
    return wait_of(std::exchange(*found, {}), epoch);
  }

 private:
  static constexpr uint32_t kKinds = ReuseModel::kKinds;
  static constexpr uint32_t kEpochs = (UINT16_MAX + 1) / kKinds;
  static_assert(kEpochs >= 2 * ReuseModel::kHorizon, "a ghost should be dropped before its age wraps");

  struct Entry {
    uint16_t tag;   // 0 is empty.
    uint16_t wait;  // The epoch in which it began, and its kind.
  };
  using Set = std::array<Entry, 16>;  // One cache line.

  // Six for each object. A small cache has as many as the model can use, up to 128 KiB.
  static size_t sets_for(size_t objects) {
    constexpr size_t kPerObject = 6, kSmallCacheMax = 32768;
    constexpr size_t kUsablePerObject = ReuseModel::kHorizon / ReuseModel::kEpochsPerTurnover;
    return 1 + std::max(kPerObject * objects, std::min(kUsablePerObject * objects, kSmallCacheMax)) / Set{}.size();
  }
  static uint16_t tag_of(uint64_t identity) { return std::max<uint16_t>(identity, 1); }
  static Wait wait_of(Entry entry, uint32_t epoch) {
    return {static_cast<Kind>(entry.wait % kKinds), (epoch - entry.wait / kKinds) % kEpochs};
  }
  Set& set_of(uint64_t identity) { return sets_[(identity >> 32U) * set_count_ >> 32U]; }

  LazyArray<Set> sets_;
  size_t set_count_ = 0;
};

}  // namespace kvside

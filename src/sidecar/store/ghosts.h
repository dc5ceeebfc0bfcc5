#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/posix.h"
#include "sidecar/store/reuse_model.h"

namespace kvside {

// Remembers the waits of evicted objects in five bytes each, so that one that is stored again is known to have come
// back. It is lossy: a full set drops its oldest, and one new key in 5,000 is taken for a ghost.
class Ghosts {
 public:
  explicit Ghosts(size_t objects_max) : sets_(sets_for(objects_max)) {}

  // Growth moves nothing: most ghosts are then in the wrong set, and age out. So it comes in steps of a quarter.
  void fit(size_t objects) {
    if (const size_t wanted = sets_for(objects); wanted > set_count_ + set_count_ / 4) set_count_ = wanted;
  }

  // Call fit() first. Returns the wait that had to be dropped for this one.
  std::optional<Wait> put(uint64_t identity, Wait wait, uint32_t epoch) {
    Set& set = sets_[index_of(identity)];
    const unsigned way =
        highest_way([&](unsigned i) { return set.wait(i, epoch).age | (set.tags[i] == 0 ? kEpochs - 1 : 0); });
    const auto dropped = set.tags[way] != 0 ? std::optional(set.wait(way, epoch)) : std::nullopt;
    set.tags[way] = tag_of(identity);
    set.epochs[way] = epoch - std::min(wait.age, ReuseModel::kHorizon);
    set.kinds[way] = wait.kind;
    return dropped;
  }

  [[nodiscard]] std::optional<Wait> find(uint64_t identity, uint32_t epoch) const {
    const std::optional<unsigned> way = way_of(identity);
    return way ? std::optional(sets_[index_of(identity)].wait(*way, epoch)) : std::nullopt;
  }

  std::optional<Wait> take(uint64_t identity, uint32_t epoch) {
    const std::optional<unsigned> way = way_of(identity);
    if (!way) return std::nullopt;
    Set& set = sets_[index_of(identity)];
    set.tags[*way] = 0;
    return set.wait(*way, epoch);
  }

 private:
  static constexpr uint32_t kEpochs = 2 * ReuseModel::kHorizon;  // A ghost should be dropped before its age wraps.

  // One cache line.
  static constexpr unsigned kWays = 12, kWaysRounded = 16;
  struct alignas(64) Set {
    [[nodiscard]] Wait wait(unsigned way, uint32_t epoch) const {
      return {kinds[way], (epoch - epochs[way]) % kEpochs};
    }

    std::array<uint16_t, kWays> tags;    // 0 is empty.
    std::array<uint16_t, kWays> epochs;  // In which each wait began.
    std::array<Kind, kWays> kinds;
  };

  // Scores are below kEpochs. This has no branch, so it compiles to a few vector instructions.
  static unsigned highest_way(auto score) {
    int16_t highest = 0;
#pragma GCC unroll 1
    for (uint16_t i = 0; i < kWays; ++i) highest = std::max(highest, static_cast<int16_t>(score(i) * kWaysRounded + i));
    return highest % kWaysRounded;
  }

  [[nodiscard]] std::optional<unsigned> way_of(uint64_t identity) const {
    if (set_count_ == 0) return std::nullopt;
    const Set& set = sets_[index_of(identity)];
    const uint16_t tag = tag_of(identity);
    const unsigned way = highest_way([&](unsigned i) { return set.tags[i] == tag; });
    return set.tags[way] == tag ? std::optional(way) : std::nullopt;
  }

  // Six for each object. A small cache has as many as the model can use, up to 171 KiB.
  static size_t sets_for(size_t objects) {
    constexpr size_t kPerObject = 6, kSmallCacheMax = 32768;
    constexpr size_t kUsablePerObject = ReuseModel::kHorizon / ReuseModel::kEpochsPerTurnover;
    return 1 + std::max(kPerObject * objects, std::min(kUsablePerObject * objects, kSmallCacheMax)) / kWays;
  }
  static uint16_t tag_of(uint64_t identity) { return std::max<uint16_t>(identity, 1); }
  [[nodiscard]] size_t index_of(uint64_t identity) const { return (identity >> 32U) * set_count_ >> 32U; }

  LazyArray<Set> sets_;
  size_t set_count_ = 0;
};

}  // namespace kvside

#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvside {

// A class of objects that are expected to behave alike.
using Kind = uint8_t;

// Begins when an object is stored or used. It ends in a reuse, or is abandoned once nothing remembers the object.
struct Wait {
  Kind kind;
  uint32_t age;  // In epochs.

  bool operator==(const Wait&) const = default;
};

// Learns how often each kind of object is asked for again at each age, and from that what it is worth keeping: its hit
// density (Beckmann et al., NSDI 2018). A rate is reuses over time waited, so waits that are abandoned or still open
// do not bias it.
//
// It also keeps score against LRU. While it is behind, as after a change of traffic, it doubts what it has learned:
// it forgets faster, and leans on recency.
class ReuseModel {
 public:
  // The kinds below kFirstReused were never reused. They are one family, and the rest are the other.
  static constexpr Kind kKinds = 32, kFirstReused = 20, kSpilled = 17, kSpare = 18;
  // A turnover stores as much as the cache holds, so every time scale follows the capacity.
  static constexpr uint32_t kEpochsPerTurnover = 32;
  // A wait is abandoned by itself at this age.
  static constexpr uint32_t kHorizon = 32 * kEpochsPerTurnover;

  void begin(Wait wait, uint32_t count) { change(wait, static_cast<int32_t>(count)); }
  void abandon(Wait wait, uint32_t count) { change(wait, -static_cast<int32_t>(count)); }
  // These end waits in a reuse: of objects that are held, and of one that was evicted.
  void hit(Wait wait, uint32_t count);
  void miss(Wait wait);
  void next_request() { run_length_ = 0; }
  void next_epoch(size_t objects_held);

  // Hits for each epoch that the object is held from now on, if it is held for the best length of time.
  [[nodiscard]] float worth(Wait wait) const;

 private:
  // Ages are counted in bands, four to each doubling.
  static constexpr unsigned kBands = 36;
  static constexpr unsigned band_of(uint32_t age) {
    const unsigned shift = std::bit_width(age | 4U) - 3;
    return 4 * shift + (age >> shift);
  }
  static constexpr uint32_t start_of(unsigned band) { return band < 4 ? band : (4 + band % 4) << (band / 4 - 1); }
  // A wait begins, on average, halfway through its first epoch.
  static constexpr float width_of(unsigned band) {
    return band == 0 ? 0.5F : static_cast<float>(start_of(band + 1) - start_of(band));
  }

  using Counts = std::array<int32_t, kKinds>;
  using Curve = std::array<float, kBands>;
  using Curves = std::array<Curve, kKinds>;

  Counts& cohort(uint32_t age) { return cohorts_[(epoch_ - age) % kHorizon]; }
  void change(Wait wait, int32_t count);
  void reuse(Wait wait, uint32_t count);
  void keep_score(size_t objects_held);
  void refit(Kind first, Kind end);
  void fade();
  [[nodiscard]] Curve family_rates(Kind first, Kind end) const;
  static Curve blurred(const Curve& curve);
  static Curve densities(const Curve& rates);

  uint32_t epoch_ = 0;
  std::vector<Counts> cohorts_{kHorizon};  // Open waits, by the epoch in which they began.
  std::array<Counts, kBands> waiting_{};   // The same, by band.
  Curves reuses_{}, waited_{};             // Both fade.
  Curves worth_{};

  uint32_t lru_age_ = kEpochsPerTurnover;  // LRU would hold what is younger than this.
  float lead_ = 0;                         // Hits that LRU would have missed, less the reverse. It fades.
  float doubt_ = 0;                        // How far the lead is below 0, as a share of the cache.

  // A run is the like waits that one request ends. It is one piece of evidence, however long its chain.
  Wait run_{};
  uint32_t run_length_ = 0;
  uint64_t runs_ = 0;
  float run_lengths_ = 0, run_squares_ = 0;  // Both fade.
};

}  // namespace kvside

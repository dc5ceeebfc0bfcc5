#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "sidecar/store/kinds.h"

namespace kvside {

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
  // A turnover stores as much as the cache holds, so every time scale follows the capacity.
  static constexpr uint32_t kEpochsPerTurnover = 32;
  // A wait is abandoned by itself at this age.
  static constexpr uint32_t kHorizon = 32 * kEpochsPerTurnover;

  // Ages are counted in bands, four to each doubling.
  static constexpr unsigned kBands = 36;
  using Curve = std::array<float, kBands>;
  using Curves = std::array<Curve, kinds::kCount>;

  // All that has been learned. It fades.
  struct Evidence {
    Curves reuses{}, waited{};
    // A run is the like waits that one request ends. It is one piece of evidence, however long its chain.
    float run_lengths = 0, run_squares = 0;
  };

  void begin(Wait wait, uint32_t count) { change(wait, static_cast<int32_t>(count)); }
  void abandon(Wait wait, uint32_t count) { change(wait, -static_cast<int32_t>(count)); }
  // These end waits in a reuse: of objects that are held, and of one that was evicted.
  void hit(Wait wait, uint32_t count);
  void miss(Wait wait);
  void next_request() { run_length_ = 0; }
  void next_epoch(size_t objects_held);

  // Hits for each epoch that the object is held from now on, if it is held for the best length of time.
  [[nodiscard]] float worth(Wait wait) const;

  [[nodiscard]] const Evidence& evidence() const { return evidence_; }
  // How often worth() has been fitted to the evidence.
  [[nodiscard]] uint64_t fits() const { return fits_; }
  // Goes on from the evidence of an earlier run. Returns false, with nothing changed, if no model could have had it.
  bool resume(const Evidence& evidence);

 private:
  static constexpr unsigned band_of(uint32_t age) {
    const unsigned shift = std::bit_width(age | 4U) - 3;
    return 4 * shift + (age >> shift);
  }
  static constexpr uint32_t start_of(unsigned band) { return band < 4 ? band : (4 + band % 4) << (band / 4 - 1); }
  // A wait begins, on average, halfway through its first epoch.
  static constexpr float width_of(unsigned band) {
    return band == 0 ? 0.5F : static_cast<float>(start_of(band + 1) - start_of(band));
  }

  using Counts = std::array<int32_t, kinds::kCount>;
  // The evidence of some kinds together.
  struct Sample {
    Curve reuses{}, waited{};
  };

  Counts& cohort(uint32_t age) { return cohorts_[(epoch_ - age) % kHorizon]; }
  void change(Wait wait, int32_t count);
  void reuse(Wait wait, uint32_t count);
  void keep_score(size_t objects_held);
  void refit();
  void refit_family(bool reused);
  void fade();
  // The length of the run that a reuse is in, on average.
  [[nodiscard]] float run_length() const { return (evidence_.run_squares + 1) / (evidence_.run_lengths + 1); }
  void add_to(Sample& sample, Kind kind) const;
  static Curve rates_of(const Sample& family);
  [[nodiscard]] Curve deviation(const Sample& sample, const Curve& rates, float prior_runs) const;
  static Curve blurred(const Curve& curve);
  static Curve densities(const Curve& rates);

  uint32_t epoch_ = 0;
  std::vector<Counts> cohorts_{kHorizon};  // Open waits, by the epoch in which they began.
  std::array<Counts, kBands> waiting_{};   // The same, by band.
  Evidence evidence_;
  Curves worth_{};
  uint64_t fits_ = 0;

  uint32_t lru_age_ = kEpochsPerTurnover;  // LRU would hold what is younger than this.
  float lead_ = 0;                         // Hits that LRU would have missed, less the reverse. It fades.
  float doubt_ = 0;                        // How far the lead is below 0, as a share of its scale.

  Wait run_{};
  uint32_t run_length_ = 0;
  uint64_t runs_ = 0;
};

}  // namespace kvside

#pragma once

#include <algorithm>

namespace kvside {

// The time of the reuse model. It runs as fast as the cache turns over, so every time scale follows the capacity and
// an idle node forgets nothing. But it advances with requests, at a smoothed rate: a prefix comes back after so many
// other requests, however much each of them happens to store.
class EpochClock {
 public:
  void owe(double epochs) { owed_ = std::min(owed_ + epochs, kSmoothingRequests); }

  // Call this for each request. Returns whether an epoch has ended, which is never more than one.
  bool tick() {
    const double step = owed_ / kSmoothingRequests;
    if (step < kStepMin) return false;
    owed_ -= step;
    part_ += step;
    if (part_ < 1) return false;
    --part_;
    return true;
  }

 private:
  // What is stored passes as time over about so many requests.
  static constexpr double kSmoothingRequests = 256;
  // Keeps what is owed from reaching subnormal numbers, which are slow.
  static constexpr double kStepMin = 1e-12;

  double owed_ = 0, part_ = 0;  // In epochs.
};

}  // namespace kvside

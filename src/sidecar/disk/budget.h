// Keeps the writes to a drive within what the drive survives.
#pragma once

#include <array>
#include <optional>

#include "base/posix.h"
#include "sidecar/integrity/sealed_file.h"

namespace kvside::disk {

// A token bucket that holds one day's bytes. It outlasts a restart.
class WriteBudget {
 public:
  static constexpr SealedFile kFile{"writes", 1};

  // `saved` has the lines of the file.
  WriteBudget(uint64_t bytes_a_day, const std::string& saved, Time now);

  [[nodiscard]] uint64_t bytes_a_day() const { return bytes_a_day_; }
  [[nodiscard]] uint64_t left(Time now) const;
  void spend(uint64_t bytes, Time now);
  // The file's lines, if the file has fallen behind by a hundredth of a day's bytes.
  std::optional<std::string> take_news(Time now);

 private:
  uint64_t bytes_a_day_;
  Time full_at_, saved_full_at_;
};

// Picks the objects that are worth most, among those that were offered of late.
class Ranking {
 public:
  // What was offered counts half once so many more bytes have been.
  explicit Ranking(uint64_t half_life_bytes) : half_life_(static_cast<double>(half_life_bytes)) {}

  // Notes the offer, and returns whether it is within this share of the bytes, from the top.
  bool is_among_best(float worth, uint64_t bytes, double share);

 private:
  static constexpr int kStepsPerDoubling = 4, kSteps = 40 * kStepsPerDoubling;

  double half_life_, total_ = 0;
  std::array<double, kSteps> bytes_{};  // By worth, the highest first.
};

}  // namespace kvside::disk

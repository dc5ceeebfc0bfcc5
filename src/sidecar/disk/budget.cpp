#include "sidecar/disk/budget.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

namespace kvside::disk {
namespace {

constexpr Clock::duration kDay = std::chrono::hours(24);
// No object is worth more than 2 to the power of this.
constexpr float kTopDoublings = 12;

}  // namespace

WriteBudget::WriteBudget(uint64_t bytes_a_day, const std::string& saved, Time now) : bytes_a_day_(bytes_a_day) {
  std::string word;
  uint64_t full_at_ms = 0;
  std::istringstream(saved) >> word >> full_at_ms;
  const uint64_t owed_ms = full_at_ms - std::min(full_at_ms, unix_ms());
  saved_full_at_ = full_at_ = now + Millis(std::min<uint64_t>(owed_ms, kDay / Millis(1)));
}

uint64_t WriteBudget::left(Time now) const {
  const double owed = std::chrono::duration<double>(full_at_ - now) / kDay;
  return static_cast<uint64_t>((1 - std::clamp(owed, 0.0, 1.0)) * static_cast<double>(bytes_a_day_));
}

void WriteBudget::spend(uint64_t bytes, Time now) {
  const double days = static_cast<double>(bytes) / static_cast<double>(bytes_a_day_);
  full_at_ = std::max(full_at_, now) + std::chrono::ceil<Clock::duration>(days * kDay);
}

std::optional<std::string> WriteBudget::take_news(Time now) {
  if (full_at_ - std::max(saved_full_at_, now) < kDay / 100) return std::nullopt;
  saved_full_at_ = full_at_;
  return fmt::format("full-at {}\n", unix_ms() + (full_at_ - now) / Millis(1));
}

bool Ranking::is_among_best(float worth, uint64_t bytes, double share) {
  const float steps = (kTopDoublings - std::log2(worth)) * kStepsPerDoubling;
  const auto step = static_cast<size_t>(std::clamp(steps, 0.0F, kSteps - 1.0F));
  bytes_[step] += static_cast<double>(bytes);
  if ((total_ += static_cast<double>(bytes)) > 2 * half_life_) {
    for (double& each : bytes_) each = std::floor(each / 2);
    total_ = std::reduce(bytes_.begin(), bytes_.end());
  }
  return std::reduce(bytes_.begin(), bytes_.begin() + step) + bytes_[step] / 2 <= share * total_;
}

}  // namespace kvside::disk

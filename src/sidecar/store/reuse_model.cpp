#include "sidecar/store/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvside {
namespace {

constexpr uint32_t kEpochsPerRefit = 2;
// Fewer runs than this are chance, and the prior alone decides.
constexpr uint64_t kRunsToTrust = 64;
// The prior is recency, weighted by reuse. It is so faint that it only orders what is otherwise worth next to nothing.
constexpr float kPriorWorth = 1e-4F;
// A kind is taken to be like its family, with the weight of this many runs.
constexpr float kFamilyRuns = 0.5F;
// The weight of a band's evidence in the next band.
constexpr float kBlur = 0.7F;
// Evidence halves in four turnovers, and more slowly at high ages, where it is slow to come.
constexpr float kHalfLifeEpochs = 4 * ReuseModel::kEpochsPerTurnover, kHalfLifeAges = 8;
// A lead over LRU counts up to this share of the cache, so that past success cannot hide a change for long.
constexpr float kLeadMax = 0.125F;
// A doubt of 5% makes recency about as strong as what was learned, and evidence fade ten times as fast.
constexpr float kRecencyPerDoubt = 3, kFadingPerDoubt = 200;
// Keeps what fades from reaching subnormal numbers, which are slow.
constexpr float kFaintest = 1e-9F;

}  // namespace

void ReuseModel::change(Wait wait, int32_t count) {
  if (wait.age >= kHorizon || wait.kind == kSpare) return;
  int32_t& open = cohort(wait.age)[wait.kind];
  // A false ghost ends a wait twice.
  count = std::max(count, -open);
  open += count;
  waiting_[band_of(wait.age)][wait.kind] += count;
}

void ReuseModel::hit(Wait wait, uint32_t count) {
  if (wait.kind == kSpare) return;
  if (wait.age > lru_age_) lead_ += static_cast<float>(count);
  reuse(wait, count);
}

void ReuseModel::miss(Wait wait) {
  if (wait.kind == kSpare) return;
  if (wait.age < lru_age_) --lead_;
  reuse(wait, 1);
}

void ReuseModel::reuse(Wait wait, uint32_t count) {
  if (wait.age >= kHorizon) return;
  abandon(wait, count);
  const auto reuses = static_cast<float>(count);
  reuses_[wait.kind][band_of(wait.age)] += reuses;

  if (wait != run_) run_length_ = 0;
  if (run_length_ == 0) ++runs_;
  run_ = wait;
  run_lengths_ += reuses;
  run_squares_ += reuses * (reuses + 2 * static_cast<float>(run_length_));
  run_length_ += count;
}

void ReuseModel::next_epoch(size_t objects_held) {
  static_assert(start_of(kBands) == kHorizon);
  Counts entering{};
  for (unsigned band = 0; band < kBands; ++band) {
    const Counts& leaving = cohort(start_of(band + 1) - 1);
    for (Kind kind = 0; kind < kKinds; ++kind) {
      waited_[kind][band] += static_cast<float>(waiting_[band][kind]) * std::min(width_of(band), 1.0F);
      waiting_[band][kind] += entering[kind] - leaving[kind];
    }
    entering = leaving;
  }
  ++epoch_;
  cohort(0) = {};
  keep_score(objects_held);
  if (epoch_ % kEpochsPerRefit != 0 || runs_ < kRunsToTrust) return;
  refit(0, kFirstReused);
  refit(kFirstReused, kKinds);
  fade();
}

// LRU would hold the youngest of the open waits, evicted or not, as many as are held now.
void ReuseModel::keep_score(size_t objects_held) {
  size_t younger = 0;
  for (lru_age_ = 0; lru_age_ < 2 * kEpochsPerTurnover; ++lru_age_) {
    younger += std::reduce(cohort(lru_age_).begin(), cohort(lru_age_).end());
    if (younger >= objects_held) break;
  }
  const auto held = static_cast<float>(objects_held);
  lead_ = std::min(lead_ * std::exp2(-1.0F / kEpochsPerTurnover), kLeadMax * held) + kFaintest;
  doubt_ = std::max(0.0F, -lead_) / (held + 1);
}

float ReuseModel::worth(Wait wait) const {
  const int weight = wait.kind < kFirstReused ? 1 : 2 + wait.kind - kFirstReused;
  const float recency = kPriorWorth * static_cast<float>(weight) + kRecencyPerDoubt * doubt_;
  const float prior = recency / (static_cast<float>(wait.age) + 1);
  return wait.age < kHorizon ? prior + worth_[wait.kind][band_of(wait.age)] : prior;
}

// A kind's rate is its family's, scaled by how many reuses it saw against how many that rate would have given it.
void ReuseModel::refit(Kind first, Kind end) {
  const Curve family = family_rates(first, end);
  const float prior_reuses = kFamilyRuns * (run_squares_ + 1) / (run_lengths_ + 1);
  for (Kind kind = first; kind < end; ++kind) {
    Curve expected;
    std::ranges::transform(waited_[kind], family, expected.begin(), std::multiplies());
    expected = blurred(expected);
    const Curve seen = blurred(reuses_[kind]);
    Curve rates;
    for (unsigned band = 0; band < kBands; ++band) {
      rates[band] = family[band] * (seen[band] + prior_reuses) / (expected[band] + prior_reuses);
    }
    worth_[kind] = densities(rates);
  }
}

void ReuseModel::fade() {
  Curve kept;
  for (unsigned band = 0; band < kBands; ++band) {
    const float half_life = kHalfLifeEpochs + kHalfLifeAges * static_cast<float>(start_of(band));
    kept[band] = std::exp2(-float{kEpochsPerRefit} * (1 + kFadingPerDoubt * doubt_) / half_life);
  }
  const auto faded = [](float value, float share) { return value * share + kFaintest; };
  for (Curves* curves : {&reuses_, &waited_}) {
    for (Curve& curve : *curves) std::ranges::transform(curve, kept, curve.begin(), faded);
  }
  run_lengths_ = faded(run_lengths_, kept[0]);
  run_squares_ = faded(run_squares_, kept[0]);
}

ReuseModel::Curve ReuseModel::family_rates(Kind first, Kind end) const {
  const auto total = [&](const Curves& curves) {
    Curve sum{};
    for (Kind kind = first; kind < end; ++kind) std::ranges::transform(sum, curves[kind], sum.begin(), std::plus());
    return blurred(sum);
  };
  const Curve reuses = total(reuses_);
  const Curve waited = total(waited_);
  // One imagined wait fills the ages that nothing has reached, with a rate that goes on falling as 1 / age.
  Curve rates;
  float guess = 0;
  for (unsigned band = 0; band < kBands; ++band) {
    rates[band] = (reuses[band] + guess * width_of(band)) / (waited[band] + width_of(band));
    guess = rates[band] * static_cast<float>(start_of(band) + 1) / static_cast<float>(start_of(band + 1) + 1);
  }
  return rates;
}

// The first band stays apart: time stands still while nothing is stored, so it can hold any number of reuses.
ReuseModel::Curve ReuseModel::blurred(const Curve& curve) {
  Curve sums = curve;
  for (unsigned band = 2; band < kBands; ++band) sums[band] += kBlur * sums[band - 1];
  float above = 0;
  for (unsigned band = kBands - 1; band > 0; --band) {
    sums[band] += above;
    above = kBlur * (above + curve[band]);
  }
  return sums;
}

// The best stay from a band takes in the best stays that follow it, for as long as they raise its density.
ReuseModel::Curve ReuseModel::densities(const Curve& rates) {
  struct Stay {
    float hits, epochs;
    float unused;  // The share that is still waiting at its end.
  };
  std::array<Stay, kBands> following{};
  size_t count = 0;
  Curve best;
  for (unsigned band = kBands; band-- > 0;) {
    const float unused = 1 / (1 + rates[band] * width_of(band));
    Stay stay{.hits = unused * width_of(band) * rates[band], .epochs = unused * width_of(band), .unused = unused};
    while (count != 0 && following[count - 1].hits * stay.epochs > stay.hits * following[count - 1].epochs) {
      const Stay& next = following[--count];
      stay = {stay.hits + stay.unused * next.hits, stay.epochs + stay.unused * next.epochs, stay.unused * next.unused};
    }
    following[count++] = stay;
    best[band] = stay.hits / stay.epochs;
  }
  return best;
}

}  // namespace kvside

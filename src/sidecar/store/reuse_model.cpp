#include "sidecar/store/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvside {
namespace {

constexpr uint32_t kEpochsPerRefit = 4;
// Fewer runs than this are chance, and the prior alone decides.
constexpr uint64_t kRunsToTrust = 64;
// The prior is recency, weighted by reuse. It is so faint that it only orders what is otherwise worth next to nothing.
constexpr float kPriorWorth = 1e-4F;
// A history or a gap is taken to be like its family, with the weight of this many runs. A kind is taken to be what its
// history and its gap predict, with more weight.
constexpr float kFamilyRuns = 0.5F, kPredictionRuns = 4;
// The weight of a band's evidence in the next band.
constexpr float kBlur = 0.7F;
// Evidence halves in 16 turnovers, and more slowly at high ages, where it is slow to come.
constexpr float kHalfLifeEpochs = 16 * ReuseModel::kEpochsPerTurnover, kHalfLifeAges = 32;
// The lead over LRU is measured against the cache, or against this many runs if that is more: where the cache holds
// only a few chains, to lose one is chance.
constexpr float kScaleRuns = 64;
// A lead counts up to this share of its scale, so that past success cannot hide a change for long.
constexpr float kLeadMax = 0.125F;
// A doubt of 5% makes recency about as strong as what was learned, and evidence fade 40 times as fast.
constexpr float kRecencyPerDoubt = 3, kFadingPerDoubt = 800;
// Keeps what fades from reaching subnormal numbers, which are slow.
constexpr float kFaintest = 1e-9F;
// Far above any evidence that traffic can give.
constexpr float kEvidenceMax = 1e18F;

using Curve = ReuseModel::Curve;

Curve product(const Curve& first, const Curve& second) {
  Curve result;
  std::ranges::transform(first, second, result.begin(), std::multiplies());
  return result;
}

}  // namespace

void ReuseModel::change(Wait wait, int32_t count) {
  if (wait.age >= kHorizon || wait.kind == kinds::kSpare) return;
  int32_t& open = cohort(wait.age)[wait.kind];
  // A false ghost ends a wait twice.
  count = std::max(count, -open);
  open += count;
  waiting_[band_of(wait.age)][wait.kind] += count;
}

void ReuseModel::hit(Wait wait, uint32_t count) {
  if (wait.kind == kinds::kSpare) return;
  if (wait.age > lru_age_) lead_ += static_cast<float>(count);
  reuse(wait, count);
}

void ReuseModel::miss(Wait wait) {
  if (wait.kind == kinds::kSpare) return;
  if (wait.age < lru_age_) --lead_;
  reuse(wait, 1);
}

void ReuseModel::reuse(Wait wait, uint32_t count) {
  if (wait.age >= kHorizon) return;
  abandon(wait, count);
  const auto reuses = static_cast<float>(count);
  evidence_.reuses[wait.kind][band_of(wait.age)] += reuses;

  if (wait != run_) run_length_ = 0;
  if (run_length_ == 0) ++runs_;
  run_ = wait;
  evidence_.run_lengths += reuses;
  evidence_.run_squares += reuses * (reuses + 2 * static_cast<float>(run_length_));
  run_length_ += count;
}

void ReuseModel::next_epoch(size_t objects_held) {
  static_assert(start_of(kBands) == kHorizon);
  Counts entering{};
  for (unsigned band = 0; band < kBands; ++band) {
    const Counts& leaving = cohort(start_of(band + 1) - 1);
    for (Kind kind = 0; kind < kinds::kCount; ++kind) {
      evidence_.waited[kind][band] += static_cast<float>(waiting_[band][kind]) * std::min(width_of(band), 1.0F);
      waiting_[band][kind] += entering[kind] - leaving[kind];
    }
    entering = leaving;
  }
  ++epoch_;
  cohort(0) = {};
  keep_score(objects_held);
  if (epoch_ % kEpochsPerRefit != 0 || runs_ < kRunsToTrust) return;
  refit();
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
  const float scale = std::max(held, kScaleRuns * run_length()) + 1;
  lead_ = std::min(lead_ * std::exp2(-held / scale / kEpochsPerTurnover), kLeadMax * scale) + kFaintest;
  doubt_ = std::max(0.0F, -lead_) / scale;
}

float ReuseModel::worth(Wait wait) const {
  const int weight = kinds::was_reused(wait.kind) ? 2 + kinds::history_of(wait.kind) - kinds::kReusedOnce : 1;
  const float recency = kPriorWorth * static_cast<float>(weight) + kRecencyPerDoubt * doubt_;
  const float prior = recency / (static_cast<float>(wait.age) + 1);
  return wait.age < kHorizon ? prior + worth_[wait.kind][band_of(wait.age)] : prior;
}

bool ReuseModel::resume(const Evidence& evidence) {
  const auto is_sound = [](float value) { return value >= 0 && value <= kEvidenceMax; };
  const auto are_sound = [&](const Curve& curve) { return std::ranges::all_of(curve, is_sound); };
  if (!std::ranges::all_of(evidence.reuses, are_sound) || !std::ranges::all_of(evidence.waited, are_sound) ||
      !is_sound(evidence.run_lengths) || !is_sound(evidence.run_squares)) {
    return false;
  }
  evidence_ = evidence;
  runs_ = kRunsToTrust;
  refit();
  return true;
}

// The kinds that were never reused are one family, and the rest are the other.
void ReuseModel::refit() {
  refit_family(false);
  refit_family(true);
  ++fits_;
}

// A kind has little evidence of its own. So its rate is its family's, scaled by how its history deviates from that, by
// how its gap does, and last by how the kind deviates from what those predict.
void ReuseModel::refit_family(bool reused) {
  Sample whole;
  std::array<Sample, kinds::kGaps> by_gap{};
  std::array<Sample, kinds::kHistories> by_history{};
  for (Kind kind = 0; kind < kinds::kCount; ++kind) {
    if (kinds::was_reused(kind) != reused) continue;
    for (Sample* sample : {&whole, &by_gap[kinds::gap_of(kind)], &by_history[kinds::history_of(kind)]}) {
      add_to(*sample, kind);
    }
  }
  const Curve family = rates_of(whole);
  std::array<Curve, kinds::kGaps> of_gap{};
  for (unsigned gap = 0; gap < kinds::kGaps; ++gap) of_gap[gap] = deviation(by_gap[gap], family, kFamilyRuns);

  for (Kind history = 0; history < kinds::kHistories; ++history) {
    if (kinds::was_reused(history) != reused) continue;
    const Curve of_history = product(family, deviation(by_history[history], family, kFamilyRuns));
    for (unsigned gap = 0; gap < kinds::gaps_of(history); ++gap) {
      const Kind kind = kinds::of(history, gap);
      const Curve predicted = product(of_history, of_gap[gap]);
      const Sample own{evidence_.reuses[kind], evidence_.waited[kind]};
      worth_[kind] = densities(product(predicted, deviation(own, predicted, kPredictionRuns)));
    }
  }
}

void ReuseModel::add_to(Sample& sample, Kind kind) const {
  std::ranges::transform(sample.reuses, evidence_.reuses[kind], sample.reuses.begin(), std::plus());
  std::ranges::transform(sample.waited, evidence_.waited[kind], sample.waited.begin(), std::plus());
}

// The reuses that the sample saw, against those that these rates would have given it.
Curve ReuseModel::deviation(const Sample& sample, const Curve& rates, float prior_runs) const {
  const float prior_reuses = prior_runs * run_length();
  const Curve seen = blurred(sample.reuses);
  const Curve expected = blurred(product(sample.waited, rates));
  Curve ratios;
  for (unsigned band = 0; band < kBands; ++band) {
    ratios[band] = (seen[band] + prior_reuses) / (expected[band] + prior_reuses);
  }
  return ratios;
}

void ReuseModel::fade() {
  Curve kept;
  for (unsigned band = 0; band < kBands; ++band) {
    const float half_life = kHalfLifeEpochs + kHalfLifeAges * static_cast<float>(start_of(band));
    kept[band] = std::exp2(-float{kEpochsPerRefit} * (1 + kFadingPerDoubt * doubt_) / half_life);
  }
  const auto faded = [](float value, float share) { return value * share + kFaintest; };
  for (Curves* curves : {&evidence_.reuses, &evidence_.waited}) {
    for (Curve& curve : *curves) std::ranges::transform(curve, kept, curve.begin(), faded);
  }
  evidence_.run_lengths = faded(evidence_.run_lengths, kept[0]);
  evidence_.run_squares = faded(evidence_.run_squares, kept[0]);
}

Curve ReuseModel::rates_of(const Sample& family) {
  const Curve reuses = blurred(family.reuses);
  const Curve waited = blurred(family.waited);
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
Curve ReuseModel::blurred(const Curve& curve) {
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
Curve ReuseModel::densities(const Curve& rates) {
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

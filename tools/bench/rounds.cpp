#include <algorithm>

#include "bench/rows.h"

namespace kvside::bench {
namespace {

constexpr size_t kWarmUpRounds = 4, kRounds = 32, kCallsPerRound = 400;

}  // namespace

Cost cost_of(std::vector<pid_t> others, const std::function<void()>& work) {
  others.push_back(getpid());
  const auto cpu_seconds = [&] {
    double sum = 0;
    for (const pid_t process : others) {
      clockid_t clock{};
      timespec used{};
      if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &used) != 0) throw_errno("no CPU clock");
      sum += static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
    }
    return sum;
  };
  const double before = cpu_seconds(), seconds = seconds_of(work);
  return {seconds, cpu_seconds() - before};
}

double quantile(std::vector<double> samples, double share) {
  const auto wanted = samples.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(samples.size()));
  std::ranges::nth_element(samples, wanted);
  return *wanted;
}

Figures alternate(Figures figures, const Round& ours, const Round& floor) {
  std::vector<std::vector<double>> our_samples(figures.size());
  std::vector<std::vector<double>> floor_samples(figures.size());
  for (size_t round = 0; round < kWarmUpRounds + kRounds; ++round) {
    const std::vector<double> our_round = ours();
    const std::vector<double> floor_round = floor();
    for (size_t i = 0; round >= kWarmUpRounds && i < figures.size(); ++i) {
      our_samples[i].push_back(our_round.at(i));
      floor_samples[i].push_back(floor_round.at(i));
    }
  }
  for (size_t i = 0; i < figures.size(); ++i) {
    figures[i].ours = quantile(our_samples[i], 0.5);
    figures[i].floor = quantile(floor_samples[i], 0.5);
  }
  return figures;
}

std::vector<double> latencies(const std::function<double()>& call) {
  std::vector<double> micros(kCallsPerRound);
  for (double& taken : micros) taken = call() * 1e6;
  return {quantile(micros, 0.5), quantile(micros, 0.99)};
}

}  // namespace kvside::bench

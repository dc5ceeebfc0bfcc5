// The rows of kvside-bench, and how a figure is taken. Each row starts its own sidecars, and throws if it reads a
// wrong byte or misses what it stored.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/posix.h"

namespace kvside::bench {

constexpr size_t kKiB = 1024, kMiB = 1024 * kKiB, kGiB = 1024 * kMiB;

struct Figure {
  std::string name, unit;
  double ours, floor;
  std::string floor_is;
};
using Figures = std::vector<Figure>;

Figures measure_lock();
Figures measure_lookup();
Figures measure_put();
Figures measure_pull();
Figures measure_encrypted();
Figures measure_links();
Figures measure_delay();
Figures measure_blocks();
Figures measure_layers();
Figures measure_send();
Figures measure_handoff();
Figures measure_disk();
Figures measure_disk_ranks();
Figures measure_restart();
Figures measure_scale();
Figures measure_loaded();
Figures measure_long_prompt();

template <class Work>
double seconds_of(const Work& work) {
  const Time start = Clock::now();
  work();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Cost {
  double seconds = 0, cpu_seconds = 0;
};
// The CPU time is that of this process and the others together.
Cost cost_of(std::vector<pid_t> others, const std::function<void()>& work);

double quantile(std::vector<double> samples, double share);

// A round gives one number for each of the figures.
using Round = std::function<std::vector<double>()>;
// Runs the two in turn, so that both meet the same noise, and gives each figure the medians of its rounds.
Figures alternate(Figures figures, const Round& ours, const Round& floor);

// Calls it a round's worth of times. It returns the seconds of its timed part; the result is their p50 and p99 in µs.
std::vector<double> latencies(const std::function<double()>& call);

}  // namespace kvside::bench

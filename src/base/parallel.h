#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace kvside {

// Calls work(i) for each i below count, on up to `threads` threads, of which the caller's is one. `work` must not
// throw.
template <class Work>
void parallel_for(size_t count, size_t threads, const Work& work) {
  std::atomic<size_t> next = 0;
  const auto run = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  threads = std::min(threads, count);
  if (cpu_set_t cpus; threads > 1 && sched_getaffinity(0, sizeof cpus, &cpus) == 0) {
    threads = std::min<size_t>(threads, CPU_COUNT(&cpus));
  }
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(run);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work.
  }
  run();
}

}  // namespace kvside

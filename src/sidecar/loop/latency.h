#pragma once

#include <array>
#include <bit>
#include <map>
#include <numeric>
#include <string_view>

#include "base/posix.h"

namespace kvside {

// How long one kind of work has taken. Bucket i counts what took up to 2^i µs and did not fit the one before; the last
// has no bound.
struct Latency {
  static constexpr size_t kBuckets = 26;

  void add(Clock::duration taken) {
    const uint64_t us = std::chrono::ceil<std::chrono::microseconds>(taken).count();
    ++buckets[std::min<size_t>(std::bit_width(std::max<uint64_t>(us, 1) - 1), kBuckets - 1)];
    total += taken;
  }
  [[nodiscard]] uint64_t count() const { return std::reduce(buckets.begin(), buckets.end()); }
  // The bound of the bucket that this share of them fit.
  [[nodiscard]] uint64_t bound_us(double share) const {
    size_t bucket = 0;
    for (double left = share * static_cast<double>(count()); (left -= static_cast<double>(buckets[bucket])) > 0;)
      ++bucket;
    return uint64_t{1} << bucket;
  }

  std::array<uint64_t, kBuckets> buckets{};
  Clock::duration total{};
};

// The names are the program's own literals, so there are few of them, and they last.
using Latencies = std::map<std::string_view, Latency>;

}  // namespace kvside

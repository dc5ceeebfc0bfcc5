#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/posix.h"

namespace kvside {

// Polls for a reply for a moment before its caller sleeps, since waking an idle CPU can take longer than the request.
// It yields, since ZeroMQ's thread or the sidecar may be waiting for this CPU. If something else keeps that CPU busy, a
// yield costs a time slice, so after each spin in vain it leaves out more of them.
class Spinner {
 public:
  // Returns the first result of `poll` that is not empty, or an empty one.
  template <class Poll>
  auto spin(const Poll& poll) -> decltype(poll()) {
    if (left_out_++ < to_leave_out_) return {};
    left_out_ = 0;
    for (const Time end = Clock::now() + kLongest; Clock::now() < end;) {
      if (auto result = poll()) {
        to_leave_out_ = to_leave_out_ * 7 / 8;
        return result;
      }
      std::this_thread::yield();
    }
    to_leave_out_ = std::min(2 * to_leave_out_ + 1, kLeftOutMax);
    return {};
  }

 private:
  static constexpr std::chrono::microseconds kLongest{250};
  static constexpr unsigned kLeftOutMax = 255;

  // Threads may lose each other's updates, which does no harm.
  std::atomic<unsigned> left_out_ = 0, to_leave_out_ = 0;
};

}  // namespace kvside

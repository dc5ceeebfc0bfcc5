// Tells systemd, or the parent under --supervise, that the request loop runs.
#pragma once

#include <systemd/sd-daemon.h>

#include <atomic>
#include <optional>

#include "base/posix.h"

namespace kvside {

constexpr unsigned kBeatsPerWatchdog = 3;

// The time between beats, if WATCHDOG_USEC asks for them.
inline std::optional<Clock::duration> watchdog_period() {
  uint64_t watchdog_us = 0;
  if (sd_watchdog_enabled(0, &watchdog_us) <= 0) return std::nullopt;
  return std::chrono::microseconds(watchdog_us / kBeatsPerWatchdog);
}

// It lies in memory that the sidecar shares with its parent.
struct Pulse {
  const Clock::duration period = watchdog_period().value_or(std::chrono::seconds(10));
  std::atomic<bool> has_served = false, is_serving = false;
  std::atomic<unsigned> missed = 0;  // The parent counts up once in each period, and a beat starts over.
};

// The sidecar counts as serving for as long as this exists.
class Heartbeat {
 public:
  // `pulse` is null unless there is such a parent.
  explicit Heartbeat(Pulse* pulse) : pulse_(pulse), period_(pulse != nullptr ? pulse->period : watchdog_period()) {
    sd_notify(0, "READY=1");
    if (pulse_ == nullptr) return;
    pulse_->missed = 0;
    pulse_->has_served = pulse_->is_serving = true;
  }
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat() {
    if (pulse_ != nullptr) pulse_->is_serving = false;
  }

  // Call from the loop itself, so that the watchdog ends a sidecar whose loop is stuck. Returns when to call again.
  Time tick(Time now) {
    if (!period_) return Time::max();
    if (now >= next_beat_) {
      sd_notify(0, "WATCHDOG=1");
      if (pulse_ != nullptr) pulse_->missed = 0;
      next_beat_ = now + *period_;
    }
    return next_beat_;
  }

 private:
  Pulse* pulse_;
  std::optional<Clock::duration> period_;
  Time next_beat_;
};

}  // namespace kvside

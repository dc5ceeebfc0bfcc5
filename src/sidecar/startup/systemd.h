// Tells systemd that the request loop runs, for as long as this exists. With no NOTIFY_SOCKET it does nothing.
#pragma once

#include <systemd/sd-daemon.h>

#include "base/posix.h"

namespace kvside {

class Supervisor {
 public:
  Supervisor() {
    sd_notify(0, "READY=1");
    if (sd_watchdog_enabled(0, &watchdog_us_) > 0) next_ping_ = Time();
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { sd_notify(0, "STOPPING=1"); }

  // Call from the loop itself, so that the watchdog ends a sidecar whose loop is stuck. Returns when to call again.
  Time tick(Time now) {
    if (now >= next_ping_) {
      sd_notify(0, "WATCHDOG=1");
      next_ping_ = now + std::chrono::microseconds(watchdog_us_ / 3);
    }
    return next_ping_;
  }

 private:
  uint64_t watchdog_us_ = 0;
  Time next_ping_ = Time::max();
};

}  // namespace kvside

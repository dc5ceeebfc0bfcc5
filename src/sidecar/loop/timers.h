// The one queue of deadlines in the request loop. It reads no clock: the reactor passes the time in.
#pragma once

#include <functional>
#include <map>

#include "base/posix.h"

namespace kvside {

class Timer;

class Timers {
 public:
  // Time::max() if no timer is set.
  [[nodiscard]] Time next() const { return queue_.empty() ? Time::max() : queue_.begin()->first; }
  // Runs the timers that are due, the earliest first. A timer that sets itself again cannot keep the call going.
  void run(Time now);

 private:
  friend class Timer;
  using Queue = std::multimap<Time, Timer*>;

  Queue queue_;
};

// Calls its action once, at the earliest time that it was given since it last ran.
class Timer {
 public:
  Timer(Timers& timers, std::function<void(Time now)> action) : queue_(timers.queue_), action_(std::move(action)) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { cancel(); }

  // Time::max() changes nothing, and Time::min() means as soon as possible.
  void run_by(Time time) {
    if (time >= (place_ != queue_.end() ? place_->first : Time::max())) return;
    cancel();
    place_ = queue_.emplace(time, this);
  }
  void cancel() {
    if (place_ != queue_.end()) queue_.erase(std::exchange(place_, queue_.end()));
  }

 private:
  friend class Timers;

  Timers::Queue& queue_;
  Timers::Queue::iterator place_ = queue_.end();
  std::function<void(Time now)> action_;
};

inline void Timers::run(Time now) {
  for (size_t left = queue_.size(); left != 0 && next() <= now; --left) {
    Timer& timer = *queue_.begin()->second;
    timer.cancel();
    timer.action_(now);
  }
}

}  // namespace kvside

// The request loop. A turn runs the handlers of readable descriptors, the timers that are due, some slices of long
// work, and the upkeep, in that order. Each part does a bounded amount, so no turn grows with the load.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "sidecar/loop/timers.h"

namespace kvside {

// A part of a turn starts no further request or slice after this long.
constexpr std::chrono::microseconds kTurnShare{250};

class Reactor {
 public:
  // Does a bounded amount of work, and returns whether there may be more.
  using Handler = std::function<bool()>;

  Reactor();

  void watch(int fd, Handler handler);
  void forget(int fd);
  // Runs the handler in the next turn. Any call on a ZeroMQ socket can use up the event on its descriptor.
  void nudge(int fd) { ready_.push_back(fd); }
  // Calls `slice` until it returns false, in rotation with the other slices.
  void post(Handler slice) { slices_.push_back(std::move(slice)); }
  // Waits until `deadline` at most.
  void turn(Time deadline);

  // The most CPU time that one turn has taken. The figure can be up to kTurnShare too high.
  [[nodiscard]] Clock::duration longest_turn() const { return longest_turn_; }

  Timers timers;
  // Begins every turn.
  std::function<void(Time now)> on_wake = [](Time /*now*/) {};
  // Ends every turn, for work that follows from the state of the store. Returns the latest time for the next turn.
  std::function<Time(Time now)> upkeep = [](Time /*now*/) { return Time::max(); };

 private:
  void run_handlers();
  void run_slices(Time until);

  Fd epoll_;
  std::unordered_map<int, Handler> handlers_;
  std::vector<int> ready_, running_;
  std::deque<Handler> slices_;
  Time next_upkeep_ = Time::min();
  Time cpu_read_at_;
  Clock::duration cpu_{}, longest_turn_{};
};

}  // namespace kvside

#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "base/posix.h"

namespace kvside {

// Calls handlers when their descriptors are readable. A turn costs nothing for those that are not.
class Reactor {
 public:
  // Does a bounded amount of work, and returns whether there may be more.
  using Handler = std::function<bool()>;

  Reactor();

  void watch(int fd, Handler handler);
  void forget(int fd);
  // Runs the handler in the next turn. Any call on a ZeroMQ socket can use up the news on its descriptor.
  void nudge(int fd) { ready_.push_back(fd); }
  // Waits until `deadline` at most.
  void turn(Time deadline);

 private:
  Fd epoll_;
  std::unordered_map<int, Handler> handlers_;
  std::vector<int> ready_, running_;
};

}  // namespace kvside

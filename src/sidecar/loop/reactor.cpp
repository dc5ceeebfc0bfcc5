#include "sidecar/loop/reactor.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

namespace kvside {

Reactor::Reactor() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) throw_errno("cannot create an epoll descriptor");
}

void Reactor::watch(int fd, Handler handler) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw_errno("cannot watch a descriptor");
  handlers_[fd] = std::move(handler);
  nudge(fd);
}

void Reactor::forget(int fd) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  handlers_.erase(fd);
}

void Reactor::turn(Time deadline) {
  std::array<epoll_event, 64> events;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), ready_.empty() ? timeout_until(deadline) : 0);
  for (int i = 0; i < count; ++i) nudge(events[i].data.fd);

  running_.clear();
  running_.swap(ready_);
  std::ranges::sort(running_);
  running_.erase(std::unique(running_.begin(), running_.end()), running_.end());
  for (const int fd : running_) {
    const auto found = handlers_.find(fd);
    // The copy lets a handler forget itself.
    if (found != handlers_.end() && Handler(found->second)()) nudge(fd);
  }
}

}  // namespace kvside

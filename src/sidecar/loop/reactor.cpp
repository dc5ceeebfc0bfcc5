#include "sidecar/loop/reactor.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

namespace kvside {
namespace {

Clock::duration thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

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
  const bool is_busy = !ready_.empty() || !slices_.empty();
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(),
                               is_busy ? 0 : timeout_until(std::min({deadline, timers.next(), next_upkeep_})));
  for (int i = 0; i < count; ++i) nudge(events[i].data.fd);

  // Reading the CPU time takes a system call, so short turns share one reading.
  const Time began = Clock::now();
  if (began - cpu_read_at_ > kTurnShare) {
    cpu_read_at_ = began;
    cpu_ = thread_cpu_time();
  }
  on_wake(began);
  run_handlers();
  timers.run(Clock::now());
  if (!slices_.empty()) run_slices(Clock::now() + kTurnShare);
  next_upkeep_ = upkeep(Clock::now());
  if (const Clock::duration taken = Clock::now() - began; taken > longest_turn_) {
    longest_turn_ = std::max(longest_turn_, std::min(taken, thread_cpu_time() - cpu_));
  }
}

void Reactor::run_slices(Time until) {
  do {
    Handler slice = std::move(slices_.front());
    slices_.pop_front();
    if (slice()) slices_.push_back(std::move(slice));
  } while (!slices_.empty() && Clock::now() < until);
}

void Reactor::run_handlers() {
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

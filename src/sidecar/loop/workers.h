#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>

#include "sidecar/loop/reactor.h"

namespace kvside {

// Threads for work that blocks or takes long, which the request loop must not do. Only the loop's thread calls this.
class Workers {
 public:
  // It runs on a worker, with that worker's buffer, and returns what the loop's thread is to run next.
  using Work = std::function<std::function<void()>(std::span<char> buffer)>;

  enum class Buffers { kNone, kForDirectIo };

  // `news` is raised when finish() has something to do.
  Workers(size_t threads, const Signal& news, Buffers buffers);

  void post(uint64_t tag, Work work, Time now);
  // Drops the work with this tag that has not begun, and returns how much that was.
  size_t cancel(uint64_t tag);
  void finish(Time now);

  [[nodiscard]] bool is_idle() const { return unfinished_ == 0; }
  // For how long there has been work, and none of it has ended.
  [[nodiscard]] Clock::duration stalled_for(Time now) const { return now - (is_idle() ? now : progress_); }

 private:
  void run(const std::stop_token& stop, std::span<char> buffer);

  const Signal& news_;
  size_t unfinished_ = 0;
  Time progress_;
  LazyArray<char> buffers_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::pair<uint64_t, Work>> queue_;
  std::vector<std::function<void()>> done_;
  std::vector<std::jthread> threads_;
};

// One worker, whose results the reactor runs.
class Background {
 public:
  explicit Background(Reactor& reactor);
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() { reactor_.forget(news_.fd()); }

  // As Workers::Work, with no buffer.
  void post(std::function<std::function<void()>()> work);
  [[nodiscard]] bool is_idle() const { return worker_.is_idle(); }
  [[nodiscard]] Clock::duration stalled_for(Time now) const { return worker_.stalled_for(now); }

 private:
  Reactor& reactor_;
  Signal news_;
  Workers worker_{1, news_, Workers::Buffers::kNone};
};

}  // namespace kvside

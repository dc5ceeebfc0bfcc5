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
  // Work runs on a worker, with that worker's buffer. It returns what the loop's thread is to run next.
  using Work = std::function<std::function<void()>(std::span<char> buffer)>;

  enum class Buffers { kNone, kForDirectIo };

  // `news` is raised when finish() has something to do.
  Workers(size_t threads, const Signal& news, Buffers buffers);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() = default;

  // Stops the threads without waiting for them. Work that has begun runs to its end, and its result is dropped.
  void abandon();
  void post(uint64_t tag, Work work, Time now);
  // Drops the work with this tag that has not begun, and returns how much that was.
  size_t cancel(uint64_t tag);
  void finish(Time now);

  [[nodiscard]] bool is_idle() const { return unfinished_ == 0; }
  // How long work has been pending with none of it ending.
  [[nodiscard]] Clock::duration stalled_for(Time now) const { return now - (is_idle() ? now : progress_); }

 private:
  // An abandoned thread keeps this.
  struct Queues {
    std::mutex mutex;
    std::condition_variable_any has_work;
    std::deque<std::pair<uint64_t, Work>> waiting;
    std::vector<std::function<void()>> done;
  };

  static void run(const std::stop_token& stop, Queues& queues, const Signal& news, std::span<char> buffer);

  size_t unfinished_ = 0;
  Time progress_;
  LazyArray<char> buffers_;
  std::shared_ptr<Queues> queues_ = std::make_shared<Queues>();
  std::vector<std::jthread> threads_;
};

// Workers whose results the reactor runs.
class Background {
 public:
  // kAbandon is for work that can hang, as on a name server. Such work must own all that it uses.
  enum class AtEnd { kWait, kAbandon };

  explicit Background(Reactor& reactor, AtEnd at_end = AtEnd::kWait, size_t threads = 1);
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  // A result may call this, if no other work was posted.
  ~Background();

  // As Workers::Work, with no buffer.
  void post(std::function<std::function<void()>()> work);
  void drop_waiting() { workers_.cancel(0); }
  [[nodiscard]] bool is_idle() const { return workers_.is_idle(); }
  [[nodiscard]] Clock::duration stalled_for(Time now) const { return workers_.stalled_for(now); }

 private:
  Reactor& reactor_;
  AtEnd at_end_;
  Signal news_;
  Workers workers_;
};

}  // namespace kvside

// Threads that each wait for many sockets.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/posix.h"

namespace kvside {

class Loop;

// Gives an actor a step soon. Any thread may call it, also after the actor has ended.
struct Waker {
  void operator()() const;
  bool operator==(const Waker&) const = default;

  Loop* loop = nullptr;
  uint64_t actor = 0;
};

class Actor {
 public:
  // When to step again, at the latest. With nothing, the actor has ended.
  using Next = std::optional<Time>;
  static constexpr Time kAtOnce = Time::min(), kWhenWoken = Time::max();

  Actor() = default;
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

  // Does a bounded amount of work. An actor is woken when its socket becomes readable or writable, and not while the
  // socket stays so.
  virtual Next step() = 0;

  Waker waker;
};

class Loop {
 public:
  Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() { stop(); }

  // Any thread may call these. `socket` is the actor's own, or -1. The first step comes at once.
  Waker add(std::unique_ptr<Actor> actor, int socket);
  void post(std::function<void()> work);
  void wake(uint64_t actor);
  void wake_all();
  // Ends the thread and the actors. Later calls have no effect.
  void stop();

 private:
  struct Entry {
    std::unique_ptr<Actor> actor;
    Time due = Actor::kWhenWoken;
  };

  void run();
  void step(uint64_t id);

  Fd epoll_;
  Signal has_mail_;
  std::mutex mutex_;
  std::vector<std::function<void()>> work_;
  std::vector<uint64_t> woken_;
  std::unordered_map<uint64_t, Entry> added_;
  uint64_t last_actor_ = 0;
  bool is_asleep_ = false, is_stopping_ = false;

  std::unordered_map<uint64_t, Entry> actors_;
  std::set<std::pair<Time, uint64_t>> schedule_;
  std::thread thread_;
};

class Loops {
 public:
  explicit Loops(size_t count) : loops_(count) {}

  [[nodiscard]] size_t size() const { return loops_.size(); }
  Loop& operator[](size_t index) { return loops_[index % size()]; }
  // Any thread may call this.
  size_t take_turn() { return turns_++; }
  void wake_all() {
    for (Loop& loop : loops_) loop.wake_all();
  }
  void stop() {
    for (Loop& loop : loops_) loop.stop();
  }

 private:
  std::vector<Loop> loops_;
  std::atomic<size_t> turns_ = 0;
};

}  // namespace kvside

// Work that takes longer than one reply. Each job belongs to a hold, and hears of time, links and transfers from here.
#pragma once

#include <functional>
#include <memory>

#include "protocol/messages.h"
#include "sidecar/loop/latency.h"
#include "sidecar/store/holds.h"
#include "ucx/wire.h"

namespace kvside {

class Link;

// A job's id numbers its requests to peers. Its transfers have the numbers from there up to the next job's.
constexpr uint64_t kIdsPerJob = std::max(KVS_LINKS_MAX + 1, KVS_LAYERS_MAX);
constexpr size_t kJobsMax = 4096;

class Job {
 public:
  Job(uint64_t id, HoldId hold) : id_(id), hold_id_(hold) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  virtual void link_up(Link& /*link*/, Time /*now*/) {}
  virtual void link_lost(Link& /*link*/, kvs_status /*why*/, Time /*now*/) {}
  virtual void answered(Link& /*link*/, const Reply& /*reply*/, Time /*now*/) {}
  virtual void landed(const ucx::Landed& /*news*/, Time /*now*/) {}
  virtual void verified(bool /*is_good*/, Time /*now*/) {}
  virtual void ready(uint64_t /*layers*/) { throw Error(KVS_INVALID, "the task is not a streamed push"); }
  // Every few milliseconds.
  virtual void tick(Time now) = 0;
  // The hold is not touched again.
  virtual void cancel(Time now) = 0;

  // What the operator sees its time under.
  [[nodiscard]] virtual std::string_view kind() const { return "other"; }
  [[nodiscard]] virtual size_t final_items() const = 0;
  [[nodiscard]] virtual bool has_ended() const = 0;
  // A job stays for as long as one of its transfers may still write to the arena.
  [[nodiscard]] virtual bool can_go() const { return has_ended(); }
  // It then gets a tick whenever any job has moved on.
  [[nodiscard]] virtual bool is_blocked() const { return false; }

  [[nodiscard]] uint64_t id() const { return id_; }
  [[nodiscard]] HoldId hold_id() const { return hold_id_; }

  uint64_t parent = 0;  // A job that gets a tick whenever this one has moved on.
  const Time started = Clock::now();

 private:
  uint64_t id_;
  HoldId hold_id_;
};

class Jobs {
 public:
  [[nodiscard]] size_t size() const { return jobs_.size(); }
  [[nodiscard]] const Latencies& latencies() const { return latencies_; }
  [[nodiscard]] bool is_full() const { return size() >= kJobsMax; }

  // Throws KVS_LIMIT if it is full.
  void check_room() const {
    if (is_full()) throw Error(KVS_LIMIT, "the sidecar is at its limit of {} running tasks", kJobsMax);
  }
  void clear() { jobs_.clear(); }
  // For the hold of a job that the sidecar starts for itself. Like a peer's, it is never written.
  HoldId own_id() { return {own_ | kPeerOwner, ++last_own_id_}; }

  // Makes a `Kind(id, hold, arguments...)` and calls its start().
  template <class Kind, class... Arguments>
  Kind& start(Hold& hold, Time now, Arguments&&... arguments) {
    last_id_ += kIdsPerJob;
    auto made = std::make_unique<Kind>(last_id_, hold, std::forward<Arguments>(arguments)...);
    Kind& job = *made;
    jobs_.emplace(job.id(), std::move(made));
    running_[hold.id()] = job.id();
    next_check_ = std::min(next_check_, now + kCheckInterval);
    advance(job.id(), [&](Job& /*same*/) { job.start(now); });
    return job;
  }

  // Runs one step of the job that has this number, and notes what it changed. Steps can nest.
  void advance(uint64_t id, const std::function<void(Job&)>& step);
  void advance_all(const std::function<void(Job&)>& step);

  [[nodiscard]] bool is_running(uint64_t id) const { return jobs_.contains(id) && !jobs_.at(id)->has_ended(); }
  // Null unless the hold has a job that runs.
  [[nodiscard]] Job* running(HoldId hold) const;
  // Call before the hold is released.
  void cancel(HoldId hold, Time now);
  // Calls `answer` once `at_least` items are final (0: never), the hold's job has ended, or the time is up.
  void await(HoldId hold, uint64_t at_least, Millis timeout, std::function<void()> answer);

  // Call after every turn of the reactor. Returns when to call again at the latest.
  Time tick(Time now);

 private:
  // How closely deadlines are kept.
  static constexpr Millis kCheckInterval{10};

  struct Waiter {
    uint64_t at_least;
    Time deadline;
    std::function<void()> answer;
  };

  [[nodiscard]] bool is_due(HoldId hold, const Waiter& waiter, Time now) const;

  std::map<uint64_t, std::unique_ptr<Job>> jobs_;
  std::map<HoldId, uint64_t> running_;
  std::multimap<HoldId, Waiter> waiters_;
  std::vector<HoldId> changed_;
  std::vector<uint64_t> finished_;
  Latencies latencies_;
  uint64_t last_id_ = 0;
  uint64_t own_ = random_id(), last_own_id_ = 0;
  Time next_check_ = Time::max();
};

}  // namespace kvside

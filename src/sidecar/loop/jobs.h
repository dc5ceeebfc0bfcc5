// Work that takes longer than one reply. Each job belongs to a hold, and the release of that hold cancels the job.
//
// A job hears of time, links and transfers only from here, one step at a time. An event that arises during a step waits
// until that step has returned, so no job is entered twice.
#pragma once

#include <memory>
#include <optional>

#include "payload/transfer.h"
#include "sidecar/loop/request_server.h"
#include "sidecar/store/holds.h"

namespace kvside {

class Jobs;
class Link;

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
  virtual void landed(const payload::Landed& /*news*/, Time /*now*/) {}
  virtual void verified(bool /*is_good*/, Time /*now*/) {}
  virtual void ready(uint64_t /*layers*/) { throw Error(KVS_INVALID, "the task is not a streamed push"); }
  // Runs every few milliseconds, and after Jobs::wake().
  virtual void tick(Time now) = 0;
  // The job must not touch its hold after this call.
  virtual void cancel(Time now) = 0;

  // The label of the job's time in the `latencies` report.
  [[nodiscard]] virtual std::string_view kind() const { return "other"; }
  [[nodiscard]] virtual size_t final_items() const = 0;
  [[nodiscard]] virtual bool has_ended() const = 0;
  // A job stays for as long as one of its transfers may still write to the arena.
  [[nodiscard]] virtual bool can_go() const { return has_ended(); }

  // Replies and transfers with this id, or with one from new_id(), come to this job.
  [[nodiscard]] uint64_t id() const { return id_; }
  uint64_t new_id();
  [[nodiscard]] HoldId hold_id() const { return hold_id_; }

  uint64_t parent = 0;  // A job that is woken whenever this one has made progress.
  // A job keeps about as much as its request names, so the request counts against its connection until the job goes.
  std::optional<Caller> started_by;

 private:
  friend class Jobs;

  uint64_t id_;
  HoldId hold_id_;
  Jobs* jobs_ = nullptr;
  Time started_;
  std::vector<uint64_t> further_ids_;
  bool is_woken_ = false;
};

class Jobs {
 public:
  using Step = std::function<void(Job&)>;

  Jobs(Reactor& reactor, Holds& holds);
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;
  ~Jobs() { clear(); }

  [[nodiscard]] size_t size() const { return jobs_.size(); }
  [[nodiscard]] const Latencies& latencies() const { return latencies_; }
  [[nodiscard]] bool is_full() const { return size() >= kJobsMax; }
  // Throws KVS_LIMIT if no more jobs can run.
  void check_room() const {
    if (is_full()) throw Error(KVS_LIMIT, "the sidecar is at its limit of {} running tasks", kJobsMax);
  }
  // Drops all jobs and waiters, for a stop.
  void clear();

  // For the hold of a job that the sidecar starts for itself. Like a peer's hold, it is not in the records.
  HoldId own_id() { return {own_, ++last_own_id_}; }
  [[nodiscard]] bool is_own(HoldId hold) const { return hold.owner == own_; }
  // For a request to a peer that no job sends. No job has such an id.
  uint64_t unused_id() { return ++last_id_; }

  // Makes a `Kind(id, hold, arguments...)` and calls its start().
  template <class Kind, class... Arguments>
  Kind& start(Hold& hold, Time now, Arguments&&... arguments) {
    auto made = std::make_unique<Kind>(unused_id(), hold, std::forward<Arguments>(arguments)...);
    Kind& job = *made;
    run(add(std::move(made), now), [&](Job& /*same*/) { job.start(now); });
    return job;
  }

  // Runs a step of the job that has this id, if that job is still there. During another step the new step is queued,
  // so it must then own what it refers to.
  void deliver(uint64_t id, Step step);
  void deliver_to_all(const Step& step);
  // Gives the job a tick in a later slice of the loop.
  void wake(uint64_t id);
  // Every job gets a tick by then.
  void tick_by(Time time) { poll_.run_by(time); }
  // Stops the hold's job, and leaves the hold.
  void cancel(HoldId hold, Time now);

  [[nodiscard]] bool knows(uint64_t id) const { return by_id_.contains(id); }
  [[nodiscard]] bool is_running(uint64_t id) const { return knows(id) && !by_id_.at(id)->has_ended(); }
  // Null unless the hold has a job that runs.
  [[nodiscard]] Job* running(HoldId hold) const;
  // Calls `answer` once `at_least` items are final (0: never), the hold's job has ended, or the time is up.
  void await(HoldId hold, uint64_t at_least, Millis timeout, std::function<void()> answer);

 private:
  friend class Job;

  struct Waiter {
    uint64_t at_least;
    Time deadline;
    std::function<void()> answer;
  };
  using Waiters = std::multimap<HoldId, Waiter>;

  Job& add(std::unique_ptr<Job> job, Time now);
  void run(Job& job, const Step& step);
  void note_progress(Job& job);
  void schedule();
  bool run_slice();
  void poll(Time now);
  [[nodiscard]] bool is_due(HoldId hold, const Waiter& waiter, Time now) const;
  void answer_due(Waiters::iterator next, HoldId last, Time now);

  Reactor& reactor_;
  Holds& holds_;
  std::map<uint64_t, std::unique_ptr<Job>> jobs_;
  std::unordered_map<uint64_t, Job*> by_id_;  // With the further ids.
  std::map<HoldId, Job*> running_;
  Waiters waiters_;

  bool is_in_step_ = false, is_scheduled_ = false;
  std::deque<std::pair<uint64_t, Step>> queued_;
  std::deque<uint64_t> woken_;
  std::vector<HoldId> changed_;
  std::vector<uint64_t> finished_;
  Timer poll_{reactor_.timers, [this](Time now) { poll(now); }};

  Latencies latencies_;
  uint64_t last_id_ = 0;
  uint64_t own_ = random_id() | kPeerOwner, last_own_id_ = 0;
};

}  // namespace kvside

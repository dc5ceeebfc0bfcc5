#include "sidecar/loop/jobs.h"

namespace kvside {
namespace {

constexpr size_t kWaitersMax = 16384;

}  // namespace

void Jobs::advance(uint64_t id, const std::function<void(Job&)>& step) {
  const auto found = jobs_.find(id - id % kIdsPerJob);
  if (found == jobs_.end()) return;
  Job& job = *found->second;
  const size_t before = job.final_items();
  const bool had_ended = job.has_ended();
  step(job);
  if (job.can_go()) finished_.push_back(job.id());
  if (had_ended || (!job.has_ended() && job.final_items() == before)) return;
  if (job.has_ended()) latencies_[job.kind()].add(Clock::now() - job.started);
  changed_.push_back(job.hold_id());
  if (job.has_ended() && running(job.hold_id()) == &job) running_.erase(job.hold_id());
  advance(job.parent, [](Job& parent) { parent.tick(Clock::now()); });
}

void Jobs::advance_all(const std::function<void(Job&)>& step) {
  for (const auto& [id, job] : jobs_) advance(id, step);
}

Job* Jobs::running(HoldId hold) const {
  const auto found = running_.find(hold);
  return found != running_.end() ? jobs_.at(found->second).get() : nullptr;
}

void Jobs::cancel(HoldId hold, Time now) {
  if (const Job* job = running(hold)) advance(job->id(), [&](Job& same) { same.cancel(now); });
}

void Jobs::await(HoldId hold, uint64_t at_least, Millis timeout, std::function<void()> answer) {
  const Time now = Clock::now();
  Waiter waiter{at_least, now + timeout, std::move(answer)};
  if (waiters_.size() >= kWaitersMax || is_due(hold, waiter, now)) return waiter.answer();
  waiters_.emplace(hold, std::move(waiter));
}

bool Jobs::is_due(HoldId hold, const Waiter& waiter, Time now) const {
  const Job* job = running(hold);
  return job == nullptr || (waiter.at_least != 0 && job->final_items() >= waiter.at_least) || now >= waiter.deadline;
}

Time Jobs::tick(Time now) {
  const auto answer = [&](auto next, auto end) {
    while (next != end) {
      const auto waiter = next++;
      if (is_due(waiter->first, waiter->second, now)) waiters_.extract(waiter).mapped().answer();
    }
  };
  const auto tick_job = [&](Job& job) { job.tick(now); };
  if (now >= next_check_) {
    next_check_ = now + kCheckInterval;
    advance_all(tick_job);
    answer(waiters_.begin(), waiters_.end());
  }
  while (!changed_.empty()) {
    for (const HoldId hold : std::exchange(changed_, {}))
      answer(waiters_.lower_bound(hold), waiters_.upper_bound(hold));
    for (const auto& [id, job] : jobs_) {
      if (job->is_blocked()) advance(id, tick_job);
    }
  }
  for (const uint64_t id : finished_) jobs_.erase(id);
  finished_.clear();
  if (jobs_.empty()) next_check_ = Time::max();
  return next_check_;
}

}  // namespace kvside

#include "sidecar/loop/jobs.h"

#include <boost/scope_exit.hpp>

namespace kvside {
namespace {

constexpr size_t kWaitersMax = 16384;
// How closely deadlines are kept.
constexpr Millis kPollInterval{10};

}  // namespace

uint64_t Job::new_id() {
  const uint64_t id = further_ids_.emplace_back(jobs_->unused_id());
  jobs_->by_id_.emplace(id, this);
  return id;
}

Jobs::Jobs(Reactor& reactor, Holds& holds) : reactor_(reactor), holds_(holds) {
  holds.before_release = [this](HoldId hold) {
    if (running_.contains(hold)) cancel(hold, Clock::now());
  };
}

void Jobs::clear() {
  holds_.before_release = [](HoldId /*hold*/) {};
  waiters_.clear();
  running_.clear();
  by_id_.clear();
  jobs_.clear();
}

Job& Jobs::add(std::unique_ptr<Job> job, Time now) {
  job->jobs_ = this;
  job->started_ = now;
  running_[job->hold_id()] = by_id_[job->id()] = job.get();
  poll_.run_by(now + kPollInterval);
  const uint64_t id = job->id();
  return *(jobs_[id] = std::move(job));
}

// ---- Steps ----

void Jobs::run(Job& job, const Step& step) {
  const size_t before = job.final_items();
  const bool had_ended = job.has_ended(), is_nested = std::exchange(is_in_step_, true);
  BOOST_SCOPE_EXIT_ALL(&) { is_in_step_ = is_nested; };
  step(job);
  if (job.can_go()) {
    finished_.push_back(job.id());
    schedule();
  }
  if (!had_ended && (job.has_ended() || job.final_items() != before)) note_progress(job);
  if (is_nested) return;
  while (!queued_.empty()) {
    const auto [id, next] = std::move(queued_.front());
    queued_.pop_front();
    if (const auto found = by_id_.find(id); found != by_id_.end()) run(*found->second, next);
  }
}

void Jobs::note_progress(Job& job) {
  if (job.has_ended()) latencies_[job.kind()].add(Clock::now() - job.started_);
  if (job.has_ended() && running(job.hold_id()) == &job) running_.erase(job.hold_id());
  changed_.push_back(job.hold_id());
  schedule();
  wake(job.parent);
}

void Jobs::deliver(uint64_t id, Step step) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return;
  is_in_step_ ? (void)queued_.emplace_back(id, std::move(step)) : run(*found->second, step);
}

// A job that one of these steps starts has not missed the event, so it is left out.
void Jobs::deliver_to_all(const Step& step) {
  const uint64_t last = last_id_;
  for (auto next = jobs_.begin(); next != jobs_.end() && next->first <= last; ++next) deliver(next->first, step);
}

void Jobs::wake(uint64_t id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || std::exchange(found->second->is_woken_, true)) return;
  woken_.push_back(id);
  schedule();
}

void Jobs::cancel(HoldId hold, Time now) {
  if (Job* job = running(hold)) run(*job, [&](Job& same) { same.cancel(now); });
}

Job* Jobs::running(HoldId hold) const {
  const auto found = running_.find(hold);
  return found != running_.end() ? found->second : nullptr;
}

// ---- From the loop ----

void Jobs::schedule() {
  if (!std::exchange(is_scheduled_, true)) reactor_.post([this] { return is_scheduled_ = run_slice(); });
}

bool Jobs::run_slice() {
  const Time now = Clock::now();
  if (!woken_.empty()) {
    const uint64_t id = woken_.front();
    woken_.pop_front();
    deliver(id, [&](Job& job) {
      job.is_woken_ = false;
      job.tick(now);
    });
  }
  for (const HoldId hold : std::exchange(changed_, {})) answer_due(waiters_.lower_bound(hold), hold, now);
  for (const uint64_t id : std::exchange(finished_, {})) {
    const auto job = jobs_.extract(id);
    if (!job) continue;
    by_id_.erase(id);
    for (const uint64_t further : job.mapped()->further_ids_) by_id_.erase(further);
  }
  return !woken_.empty() || !changed_.empty() || !finished_.empty();
}

void Jobs::poll(Time now) {
  for (const auto& [id, job] : jobs_) wake(id);
  answer_due(waiters_.begin(), {UINT64_MAX, UINT64_MAX}, now);
  if (!jobs_.empty()) poll_.run_by(now + kPollInterval);
}

// ---- Waiters ----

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

void Jobs::answer_due(Waiters::iterator next, HoldId last, Time now) {
  while (next != waiters_.end() && next->first <= last) {
    const auto waiter = next++;
    if (is_due(waiter->first, waiter->second, now)) waiters_.extract(waiter).mapped().answer();
  }
}

}  // namespace kvside

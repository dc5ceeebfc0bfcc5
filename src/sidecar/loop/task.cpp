#include "sidecar/loop/task.h"

namespace kvside {
namespace {

constexpr size_t kPeerCauseBytesMax = 512;
constexpr uint64_t kTimeoutMsDefault = 5000;

}  // namespace

Task::Task(uint64_t id, Hold& hold, size_t items, Time deadline)
    : Job(id, hold.id()), outcome_(hold.outcome = std::make_shared<Outcome>()), deadline_(deadline) {
  outcome_->statuses.resize(items, KVS_RUNNING);
}

void Task::tick(Time now) {
  if (now >= deadline_ && !is_stopping()) fail(KVS_TIMEOUT, "the deadline passed, waiting for " + waiting_for(), now);
}

void Task::settle(size_t item, kvs_status status, std::string_view cause) {
  if (is_settled(item)) return;
  outcome_->statuses[item] = status;
  if (status != KVS_OK && first_failure_ == KVS_OK) {
    first_failure_ = status;
    outcome_->cause = cause;
  }
  while (outcome_->final_items < items() && is_settled(outcome_->final_items)) ++outcome_->final_items;
}

void Task::settle_rest(kvs_status status) {
  while (final_items() < items()) settle(final_items(), status, stop_cause_);
}

void Task::fail(kvs_status why, std::string_view cause, Time now) {
  if (!is_stopping()) {
    stop_with_ = why;
    stop_cause_ = cause;
  }
  conclude(now);
}

void Task::fail(const Address& peer, uint64_t status, std::string_view cause, Time now) {
  const kvs_status why = to_status(status);
  const bool is_failure = why != KVS_OK && why != KVS_RUNNING;
  fail(is_failure ? why : KVS_PEER_FAILED,
       fmt::format("peer {}: {}", peer.text(), plain(cause.substr(0, kPeerCauseBytesMax))), now);
}

void Task::conclude(Time now) {
  if (has_ended() || (!is_stopping() && final_items() < items()) || !stop(now)) return;
  settle_rest(stop_with_);
  outcome_->status = first_failure_;
}

Millis time_for(const Request& request) {
  return Millis(request.timeout_ms != 0 ? std::min(request.timeout_ms, kTimeoutMsMax) : kTimeoutMsDefault);
}

Hold& add_task(Holds& holds, const Jobs& jobs, HoldId id, std::vector<Slot> entries) {
  jobs.check_room();
  return holds.add({.owner = id.owner, .id = id.id, .created_unix_ms = unix_ms(), .ranks = 1, .kind = HoldKind::kTask},
                   std::move(entries));
}

void send_task(const Caller& caller, const Hold* task, uint64_t first) {
  if (task == nullptr || !task->outcome) return caller.reply({.status = KVS_NOT_FOUND, .error = "no such task"});
  const Outcome& outcome = *task->outcome;
  const bool is_running = outcome.status == KVS_RUNNING;
  const auto fresh =
      std::span(outcome.statuses).first(outcome.final_items).subspan(std::min(first, outcome.final_items));
  caller.reply({.status = static_cast<uint64_t>(is_running ? KVS_RUNNING : KVS_OK),
                .count = outcome.final_items,
                .shortfall = static_cast<uint64_t>(is_running ? KVS_OK : outcome.status),
                .statuses = {fresh.begin(), fresh.end()},
                .items = outcome.statuses.size(),
                .cause = is_running ? "" : std::string_view(outcome.cause)});
}

}  // namespace kvside

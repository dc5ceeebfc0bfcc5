#pragma once

#include "sidecar/loop/config.h"
#include "sidecar/loop/jobs.h"
#include "sidecar/loop/request_server.h"

namespace kvside {

// What its owner learns of a task. The hold keeps it after the task has gone.
struct Outcome {
  std::vector<uint8_t> statuses;  // KVS_RUNNING until the item is final.
  size_t final_items = 0;
  kvs_status status = KVS_RUNNING;
  std::string cause;
};

// A job with a status for each item, and a deadline. It ends only once none of its bytes can move any more.
class Task : public Job {
 public:
  Task(uint64_t id, Hold& hold, size_t items, Time deadline);

  void tick(Time now) override;
  void cancel(Time now) final { fail(KVS_CANCELLED, "the task was cancelled", now); }
  [[nodiscard]] size_t final_items() const final { return outcome_->final_items; }
  [[nodiscard]] bool has_ended() const final { return outcome_->status != KVS_RUNNING; }
  [[nodiscard]] std::shared_ptr<const Outcome> outcome() const { return outcome_; }

 protected:
  // Stops what still runs, and returns whether all stands still. If not, call conclude() once it does.
  virtual bool stop(Time now) = 0;
  [[nodiscard]] virtual std::string waiting_for() const = 0;

  // An item is settled once; later calls change nothing.
  void settle(size_t item, kvs_status status, std::string_view cause = "");
  void settle_rest(kvs_status status);
  // The items that are not settled by the end get this status.
  void fail(kvs_status why, std::string_view cause, Time now);
  // Fails with the status and the cause of a peer's refusal.
  void fail(const Address& peer, uint64_t status, std::string_view cause, Time now);
  // Ends the task, if it has failed or every item is settled.
  void conclude(Time now);

  [[nodiscard]] size_t items() const { return outcome_->statuses.size(); }
  [[nodiscard]] bool is_settled(size_t item) const { return outcome_->statuses[item] != KVS_RUNNING; }
  [[nodiscard]] bool is_stopping() const { return stop_with_ != KVS_OK || has_ended(); }

 private:
  std::shared_ptr<Outcome> outcome_;
  Time deadline_;
  kvs_status stop_with_ = KVS_OK, first_failure_ = KVS_OK;
  std::string stop_cause_;
};

// How long the task that the request starts may take.
Millis time_for(const Request& request);
// Throws KVS_LIMIT if no more tasks can run.
Hold& add_task(Holds& holds, const Jobs& jobs, HoldId id, std::vector<Slot> entries = {});
// Answers with the task's state, and with the statuses from item `first` on.
void send_task(const Caller& caller, const Hold* task, uint64_t first);

}  // namespace kvside

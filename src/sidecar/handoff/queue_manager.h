// Owns the queues, the routing and the long polls on queues, and lets each act on the others' changes.
#pragma once

#include <list>

#include "sidecar/handoff/routing.h"

namespace kvside {

class QueueManager {
 public:
  // Answers its request and returns true, or returns false to go on waiting. With `is_last` it must answer.
  using Attempt = std::function<bool(Queue& queue, bool is_last)>;

  QueueManager(Records& records, Store& store, std::span<char> arena, Peers* peers)
      : queues(records, store, arena), routing(queues, peers) {}

  // Makes the attempt now, after each change of the queue, and when the time is up. What it throws is the answer.
  void await(const Caller& caller, const Queue& queue, Millis wait, Attempt attempt);
  // Answers an attempt that has succeeded, but only after the long polls that waited for its change.
  void answer_last(const Caller& caller) { late_.push_back(caller); }
  // Acts on all changes. Call after every turn of the reactor; returns when to call again at the latest.
  Time settle(Time now);
  // Returns how many tickets there were.
  size_t drop_tickets_of_model(std::string_view model);
  // Drops the tickets that refer to a flushed namespace of this name.
  void drop_flushed_tickets(std::string_view space);

  Queues queues;
  Routing routing;

 private:
  struct Waiter {
    Caller caller;
    uint64_t queue_id;
    Time deadline;
    Attempt attempt;
  };

  bool run(const std::string& name, Waiter& waiter, Time now);
  void wake(const std::string& name, Time now);

  std::map<std::string, std::list<Waiter>> waiters_;  // By queue.
  size_t waiter_count_ = 0;
  std::vector<Caller> late_;
  Time next_deadline_ = Time::max();
  std::set<std::string> stuck_;  // Queues that found the records full.
};

// Throws KVS_DENIED unless the queue has no grants, or one of these grantees has the access.
void check_access(const Queue& master, uint32_t access, std::initializer_list<std::string> grantees);

}  // namespace kvside

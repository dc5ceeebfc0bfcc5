#include "sidecar/handoff/queue_manager.h"

namespace kvside {
namespace {

constexpr size_t kQueueWaitersMax = 16384;
constexpr Millis kStuckPause{100};

}  // namespace

void check_access(const Queue& master, uint32_t access, std::initializer_list<std::string> grantees) {
  const auto& grants = master.note.grants;
  const auto has_it = [&](const std::string& who) { return grants.contains(who) && (grants.at(who) & access) != 0; };
  if (grants.empty() || std::ranges::any_of(grantees, has_it)) return;
  throw Error(KVS_DENIED, "{} has no grant to {} the queue {:?}", printable(*grantees.begin()),
              access == KVS_ACCESS_READ ? "read" : "write", master.note.name);
}

void QueueManager::await(const Caller& caller, const Queue& queue, Millis wait, Attempt attempt) {
  const Time now = Clock::now();
  const std::string name = queue.note.name;
  Waiter waiter{caller, queue.id(), now + (waiter_count_ < kQueueWaitersMax ? wait : Millis::zero()),
                std::move(attempt)};
  // Earlier waiters go first.
  settle(now);
  if (!run(name, waiter, now)) {
    next_deadline_ = std::min(next_deadline_, waiter.deadline);
    waiters_[name].push_back(std::move(waiter));
    ++waiter_count_;
  }
  settle(now);
}

bool QueueManager::run(const std::string& name, Waiter& waiter, Time now) {
  try {
    Queue& queue = queues.get(name);
    if (queue.id() != waiter.queue_id) throw Error(KVS_NOT_FOUND, "the queue {:?} was removed", name);
    return waiter.attempt(queue, now >= waiter.deadline);
  } catch (const Error& error) {
    waiter.caller.reply({.status = error.status(), .error = error.what()});
    return true;
  }
}

void QueueManager::wake(const std::string& name, Time now) {
  const auto found = waiters_.find(name);
  if (found == waiters_.end()) return;
  waiter_count_ -= found->second.remove_if([&](Waiter& waiter) { return run(name, waiter, now); });
  if (found->second.empty()) waiters_.erase(found);
}

Time QueueManager::settle(Time now) {
  if (now >= next_deadline_) {
    next_deadline_ = Time::max();
    queues.changed.merge(stuck_);
    stuck_.clear();
    for (const auto& [name, waiters] : waiters_) {
      for (const Waiter& waiter : waiters) {
        if (now >= waiter.deadline) queues.changed.insert(name);
        if (now < waiter.deadline) next_deadline_ = std::min(next_deadline_, waiter.deadline);
      }
    }
  }
  queues.expire();
  while (!queues.changed.empty() || routing.step(now)) {
    if (queues.changed.empty()) continue;
    const std::string name = std::move(queues.changed.extract(queues.changed.begin()).value());
    try {
      if (Queue* master = queues.all().contains(name) ? queues.find(master_name(name)) : nullptr) queues.bury(*master);
      routing.queue_changed(name);
    } catch (const Error&) {
      stuck_.insert(name);
      next_deadline_ = std::min(next_deadline_, now + kStuckPause);
    }
    wake(name, now);
  }
  for (const Caller& caller : std::exchange(late_, {})) caller.reply({});
  return std::min({next_deadline_, queues.next_expiry(now), routing.next_check()});
}

void QueueManager::drop_flushed_tickets(std::string_view space) {
  queues.drop_if([&](const Ticket& ticket) {
    return std::ranges::any_of(queues.spaces_of(ticket), [&](const NamespaceRecord* record) {
      return record->state != State::kLive && record->name() == space;
    });
  });
}

size_t QueueManager::drop_tickets_of_model(std::string_view model) {
  return queues.drop_if([&](const Ticket& ticket) {
    return is_of_model(queues.master_of(*ticket.queue).note.model, model) ||
           std::ranges::any_of(queues.spaces_of(ticket),
                               [&](const NamespaceRecord* space) { return is_of_model(space->name(), model); });
  });
}

}  // namespace kvside

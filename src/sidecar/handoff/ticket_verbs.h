// The verbs by which clients on this node use queues. Those for tickets are in ticket_verbs.cpp, and the rest in
// queue_admin_verbs.cpp.
#pragma once

#include "sidecar/clients/sessions.h"
#include "sidecar/handoff/queue_manager.h"

namespace kvside {

class QueueVerbs {
 public:
  QueueVerbs(QueueManager& manager, Store& store, Jobs& jobs, Sessions& sessions)
      : manager_(manager), queues_(manager.queues), store_(store), jobs_(jobs), sessions_(sessions) {}

  // `id` is that of the hold that the request makes.
  Sliced send(HoldId id, Caller caller);
  void take(HoldId id, const Request& request, const Caller& caller);
  void ack(const Request& request, const Caller& caller);
  void outcome(const Request& request, const Caller& caller);

  void create(const Request& request, const Caller& caller);
  void destroy(const Request& request, const Caller& caller);
  void mark(const Request& request, const Caller& caller);
  void grant(const Request& request, const Caller& caller);
  void bind(const Request& request, const Caller& caller);
  void time(const Request& request, const Caller& caller);

 private:
  class Sending;

  static uint64_t uid_of(const Caller& caller);
  Queue& open(const Caller& caller, std::string_view name, uint32_t access);
  Queue& own(const Caller& caller);
  [[nodiscard]] bool is_wanted(HoldId id) const;
  void send_delivery(const Caller& caller, const Ticket& ticket);

  QueueManager& manager_;
  Queues& queues_;
  Store& store_;
  Jobs& jobs_;
  Sessions& sessions_;
};

}  // namespace kvside

// The verbs by which clients on this node use queues. Those for tickets are in ticket_verbs.cpp, and the rest in
// queue_admin_verbs.cpp.
#pragma once

#include "sidecar/clients/sessions.h"
#include "sidecar/handoff/queue_manager.h"

namespace kvside {

class QueueVerbs {
 public:
  QueueVerbs(QueueManager& manager, Store& store, Jobs& jobs, Sessions& sessions, RequestServer& router)
      : manager_(manager), queues_(manager.queues), store_(store), jobs_(jobs), sessions_(sessions), router_(router) {}

  // Each gets the id of the hold that the request may make.
  void send(HoldId id, const Request& request, const Caller& caller);
  void take(HoldId id, const Request& request, const Caller& caller);
  void ack(HoldId id, const Request& request, const Caller& caller);
  void outcome(HoldId id, const Request& request, const Caller& caller);

  void create(HoldId id, const Request& request, const Caller& caller);
  void destroy(HoldId id, const Request& request, const Caller& caller);
  void mark(HoldId id, const Request& request, const Caller& caller);
  void grant(HoldId id, const Request& request, const Caller& caller);
  void bind(HoldId id, const Request& request, const Caller& caller);
  void time(HoldId id, const Request& request, const Caller& caller);
  // Drops the model's tickets, and returns their number.
  size_t clear(std::string_view model);
  // Drops the tickets that refer to a flushed namespace of this name.
  void drop_flushed_tickets(std::string_view space);

 private:
  // Of the request that is being handled.
  [[nodiscard]] uint64_t uid() const;
  Queue& open(const Request& request, std::string_view name, uint32_t access);
  Queue& own(const Request& request);
  [[nodiscard]] bool is_wanted(HoldId id) const;
  void send_delivery(const Caller& caller, const Ticket& ticket);

  QueueManager& manager_;
  Queues& queues_;
  Store& store_;
  Jobs& jobs_;
  Sessions& sessions_;
  RequestServer& router_;
};

}  // namespace kvside

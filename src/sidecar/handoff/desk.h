// The verbs by which clients on this node use queues. Those for tickets are in desk.cpp, and the rest in admin.cpp.
#pragma once

#include "sidecar/handoff/hub.h"
#include "sidecar/sessions.h"

namespace kvside {

class Desk {
 public:
  Desk(Hub& hub, Store& store, Jobs& jobs, Sessions& sessions, Router& router)
      : hub_(hub), queues_(hub.queues), store_(store), jobs_(jobs), sessions_(sessions), router_(router) {}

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

  Hub& hub_;
  Queues& queues_;
  Store& store_;
  Jobs& jobs_;
  Sessions& sessions_;
  Router& router_;
};

}  // namespace kvside

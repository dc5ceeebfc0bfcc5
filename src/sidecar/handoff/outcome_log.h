// The node's latest ticket events, in a ring that survives a restart. The log tells producers of outcomes, lets a queue
// recognise a ticket that it has had before, and is what upstream queues follow.
//
// An event is an outcome, or one of two states. KVS_TICKET_IN_FLIGHT means that a consumer gave the ticket back.
// KVS_TICKET_WAITING means that the ticket left with no outcome, and so waits upstream again.
#pragma once

#include <map>
#include <set>

#include "protocol/messages.h"
#include "shm/records.h"

namespace kvside {

class OutcomeLog {
 public:
  explicit OutcomeLog(const Records& records) : records_(records) {}

  // Call before all else. A node with no queue never does, and so spends no memory here.
  void open();
  void add(uint64_t queue, uint64_t ticket, kvs_ticket_state state);
  // KVS_TICKET_UNKNOWN if it has none.
  [[nodiscard]] kvs_ticket_state outcome(uint64_t queue, uint64_t ticket) const;

  [[nodiscard]] uint64_t last() const { return last_; }
  [[nodiscard]] bool has_all_after(uint64_t serial) const { return serial <= last_ && last_ - serial <= kEventsMax; }
  void read_after(uint64_t serial, uint64_t queue, std::vector<uint64_t>& tickets, std::vector<uint64_t>& states) const;

 private:
  using InQueue = std::pair<uint64_t, uint64_t>;

  void index(const EventRecord& event);

  const Records& records_;
  std::span<EventRecord> ring_;
  uint64_t last_ = 0;
  std::set<InQueue> serials_;
  std::map<InQueue, kvs_ticket_state> outcomes_;
};

}  // namespace kvside

#include "sidecar/handoff/outcome_log.h"

#include "shm/hash.h"

namespace kvside {
namespace {

uint32_t seal_of(const EventRecord& event) {
  return hash_bytes({reinterpret_cast<const char*>(&event), offsetof(EventRecord, seal)}, 0);
}

}  // namespace

void OutcomeLog::open() {
  if (!ring_.empty()) return;
  ring_ = records_.events();
  for (size_t at = 0; at < ring_.size(); ++at) {
    const EventRecord& event = ring_[at];
    if (event.serial == 0 || event.serial % kEventsMax != at || event.seal != seal_of(event)) continue;
    last_ = std::max(last_, event.serial);
    index(event);
  }
}

void OutcomeLog::index(const EventRecord& event) {
  serials_.emplace(event.queue, event.serial);
  if (is_outcome(event.state)) outcomes_[{event.queue, event.ticket}] = to_ticket_state(event.state);
}

void OutcomeLog::add(uint64_t queue, uint64_t ticket, kvs_ticket_state state) {
  EventRecord& event = ring_[++last_ % kEventsMax];
  if (serials_.erase({event.queue, event.serial}) != 0 && is_outcome(event.state)) {
    outcomes_.erase({event.queue, event.ticket});
  }
  event = {.serial = last_, .queue = queue, .ticket = ticket, .state = state};
  publish(event.seal, seal_of(event));
  fault("ticket.noted");
  index(event);
}

kvs_ticket_state OutcomeLog::outcome(uint64_t queue, uint64_t ticket) const {
  const auto found = outcomes_.find({queue, ticket});
  return found != outcomes_.end() ? found->second : KVS_TICKET_UNKNOWN;
}

void OutcomeLog::read_after(uint64_t serial, uint64_t queue, std::vector<uint64_t>& tickets,
                            std::vector<uint64_t>& states) const {
  for (auto next = serials_.upper_bound({queue, serial}); next != serials_.end() && next->first == queue; ++next) {
    tickets.push_back(ring_[next->second % kEventsMax].ticket);
    states.push_back(ring_[next->second % kEventsMax].state);
  }
}

}  // namespace kvside

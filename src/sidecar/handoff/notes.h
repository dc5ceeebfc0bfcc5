// All that a restart must find again of a queue and of a ticket. Each is the note of a hold: see docs/format.md.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kvside {

struct QueueNote {
  [[nodiscard]] bool is_group() const { return !members.empty(); }

  std::string name, model;
  uint64_t depth = 0;
  uint64_t deliveries_max = 0;  // 0 only in a queue of exceptions.
  uint64_t ttl_ms = 0;
  uint64_t creator = 0;  // A user id.
  std::map<std::string, uint32_t> grants;
  std::vector<std::string> routes;  // Places.
  bool had_consumer = false;

  std::vector<std::string> members, marked;
  bool is_ordered = false;
  uint64_t last_numbered = 0, last_merged = 0;  // Sequence numbers.
};

struct TicketNote {
  uint64_t id = 0;
  uint64_t queue = 0;
  std::string request, member;
  uint64_t sequence = 0;
  std::vector<uint64_t> path;
  bool has_header = false;
  uint64_t arrived_us = 0, expiry_us = 0;  // Unix time. An expiry of 0 is never.
  uint64_t place = 0;                      // Orders it in its queue.
  uint64_t deliveries = 0;

  uint64_t session = 0, lease = 0;  // The consumer that has the ticket.
  std::vector<std::string> legs;    // The places that the ticket is at or on its way to, and that have not ended it.
  uint64_t turn = 0;                // Orders it on those ways.
  uint64_t outcome = 0;             // The greatest kvs_ticket_state so far.
  std::string cause;                // Why the ticket is an exception, or is to become one.
};

std::string to_note(const QueueNote& note);
std::string to_note(const TicketNote& note);
// False if the bytes are not such a note.
[[nodiscard]] bool from_note(std::string_view bytes, QueueNote& note);
[[nodiscard]] bool from_note(std::string_view bytes, TicketNote& note);

}  // namespace kvside

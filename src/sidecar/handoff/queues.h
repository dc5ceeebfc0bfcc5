// The queues of one node. A ticket first waits. Then a consumer has it, or it is on its way to later queues. At last it
// has an outcome. Every change is in the records before anybody hears of it.
//
// A ticket stays in each queue that it has passed until the last queue ends it, so the loss of a node loses no ticket.
// But once all its next queues have taken the ticket, it counts against their depth and no longer against this queue's.
#pragma once

#include <deque>
#include <functional>

#include "sidecar/handoff/notes.h"
#include "sidecar/handoff/outcome_log.h"
#include "sidecar/store/store.h"

namespace kvside {

struct Queue;

constexpr std::string_view kHeaderIsDamaged = "its header fails its checksum";

struct Ticket {
  [[nodiscard]] uint64_t number() const { return hold->about.id; }
  [[nodiscard]] size_t ranks() const { return hold->about.ranks; }
  // In the order of a lease's entries. The header follows them in the hold.
  [[nodiscard]] std::span<const Slot> objects() const {
    return std::span(hold->entries).first(hold->entries.size() - 1);
  }
  [[nodiscard]] bool has_expired() const { return note.expiry_us != 0 && note.expiry_us <= unix_us(); }
  [[nodiscard]] bool is_taken() const { return note.session != 0 || legs_taken != 0; }

  TicketNote note;
  Hold* hold;
  Queue* queue;
  size_t legs_taken = 0;
  size_t legs_in_doubt = 0;  // Legs whose places have not said, since a restart, whether they have the ticket.
  uint64_t pull_us = 0, taken_us = 0;
};

struct Queue {
  using ByPlace = std::map<uint64_t, Ticket*>;

  [[nodiscard]] uint64_t id() const { return hold->about.id; }
  [[nodiscard]] size_t length() const { return tickets.size() - passed_on; }
  [[nodiscard]] bool is_full() const { return length() >= note.depth; }
  [[nodiscard]] bool is_abandoned() const { return note.had_consumer && consumers.empty(); }
  [[nodiscard]] bool holds_exceptions() const { return note.deliveries_max == 0; }

  QueueNote note;
  Hold* hold;
  std::map<uint64_t, Ticket*> tickets;  // By id.
  ByPlace all, waiting, doomed;         // A doomed ticket waits for room in the dead-letter queue.
  std::map<std::pair<std::string, uint64_t>, Ticket*> waiting_by_request;
  std::map<std::pair<uint64_t, uint64_t>, Ticket*> waiting_by_sequence;
  size_t passed_on = 0, delivered = 0;
  std::set<uint64_t> consumers;

  // Since the sidecar's start.
  struct Counters {
    uint64_t sent = 0, refused = 0, redeliveries = 0;
    uint64_t waits = 0, wait_us = 0, wait_us_max = 0;
    std::array<uint64_t, KVS_TICKET_EXCEPTION + 1> outcomes{};
  } counters;
};

// A ticket's stages in one queue.
struct Timing {
  std::string queue, request;
  uint64_t id, pull_us, wait_us, work_us;
  kvs_ticket_state outcome;
};

class Queues {
 public:
  // What a queue tells those who feed it.
  static constexpr uint64_t kFull = 1, kAbandoned = 2, kGap = 4, kDraining = 8;

  // Rebuilds everything from the holds.
  Queues(Records& records, Store& store, std::span<char> arena);

  Queue& create(QueueNote note);
  // Returns the number of tickets that it had.
  size_t remove(Queue& queue);
  // Throws KVS_LIMIT, with nothing changed, if there is no room in the records.
  void change(Queue& queue, const std::function<void(QueueNote&)>& edit);
  // A queue of exceptions is made when it is first named. Null if there is none.
  Queue* find(std::string_view name);
  // Throws KVS_NOT_FOUND.
  Queue& get(std::string_view name);
  // The queue whose grants and tag count for this one.
  [[nodiscard]] const Queue& master_of(const Queue& queue) const;
  [[nodiscard]] const std::map<std::string, Queue, std::less<>>& all() const { return queues_; }

  // The state of a ticket that the queue has or had. For a new one it is KVS_TICKET_UNKNOWN, or this throws KVS_INVALID
  // because the ticket has come round in a loop.
  [[nodiscard]] kvs_ticket_state state_of(const Queue& queue, uint64_t id, std::span<const uint64_t> path = {}) const;
  // The caller has seen that it is new, and that there is room, and holds its objects. `request` has its namespaces.
  Ticket& admit(Queue& queue, const TicketInfo& info, const Request& request, std::vector<Slot> objects);
  // Admits a copy of a ticket that is on this node.
  Ticket& admit(Queue& queue, const TicketInfo& info, const Ticket& original);
  // What a later queue or a consumer is told. The result points into the ticket, and leaves a damaged header out.
  [[nodiscard]] TicketInfo info_of(const Ticket& ticket) const;
  [[nodiscard]] bool has_damaged_header(const Ticket& ticket) const;
  // The results of keys_of() and spaces_of() point into the records.
  [[nodiscard]] std::vector<kvs_bytes> keys_of(const Ticket& ticket) const;
  [[nodiscard]] std::vector<const NamespaceRecord*> spaces_of(const Ticket& ticket) const;
  [[nodiscard]] uint64_t bytes_of(const Ticket& ticket) const;

  // update(), turn_away() and deliver() may end the ticket.
  void update(Ticket& ticket, const std::function<void(Ticket&)>& edit);
  // Takes a waiting ticket out of line if no consumer may get it, since it has expired or is damaged.
  bool turn_away(Ticket& ticket);
  void deliver(Ticket& ticket, HoldId lease);
  // Call when a consumer has given the ticket back, here or further on.
  void count_return(const Ticket& ticket) {
    outcome_log_.add(ticket.queue->id(), ticket.note.id, KVS_TICKET_IN_FLIGHT);
  }
  // With KVS_TICKET_WAITING the ticket has no outcome, and goes back to the queue that it came from.
  void end(Ticket& ticket, kvs_ticket_state outcome);
  void recall(Queue& queue, std::span<const uint64_t> ids);
  // Returns how many there were.
  size_t drop_if(const std::function<bool(const Ticket&)>& is_wanted);

  void attend(Queue& queue, uint64_t session, bool stays);
  // Call before any hold of a session is released.
  void releasing(const Hold& hold);
  // Null if there is no such ticket.
  Ticket* ticket_of(HoldId lease);
  Ticket* ticket_of(uint64_t number);
  [[nodiscard]] std::map<uint64_t, Ticket>& tickets() { return tickets_; }
  [[nodiscard]] size_t ticket_count() const { return tickets_.size(); }
  [[nodiscard]] size_t max_objects() const { return records_.max_objects(); }
  uint64_t next_number() { return ++last_number_; }

  // What has happened in the queue since a follower heard of the event `cursor` of the queue `known_id`.
  [[nodiscard]] Reply news(const Queue& queue, uint64_t known_id, uint64_t cursor) const;

  // Ends a bounded number of the tickets that have expired.
  void expire();
  [[nodiscard]] Time next_expiry(Time now) const;
  // Moves the doomed tickets to the dead-letter queue, as far as it has room.
  void bury(Queue& queue);

  std::set<std::string> changed;  // Names, for whoever acts on changes to clear.
  std::function<void(Ticket&)> on_end;
  std::optional<std::deque<Timing>> timings;  // The latest, while they are wanted.

 private:
  void adopt_ticket(Hold& hold);
  Hold& make_empty_exception(Hold& damaged, TicketNote& note);
  Ticket& add(Queue& queue, const TicketInfo& info, std::vector<Slot> entries, size_t ranks, bool unchained);
  void index(Ticket& ticket, bool is_added);
  void time(const Ticket& ticket, kvs_ticket_state outcome);
  static void take_back(Ticket& ticket);

  Records& records_;
  Store& store_;
  std::span<char> arena_;
  OutcomeLog outcome_log_;
  std::map<std::string, Queue, std::less<>> queues_;
  std::map<uint64_t, Queue*> by_id_;
  std::map<uint64_t, Ticket> tickets_;  // By number.
  std::map<HoldId, Ticket*> by_lease_;
  std::map<std::pair<uint64_t, uint64_t>, Ticket*> by_expiry_;
  uint64_t last_number_ = 0;
};

// The name of the queue whose exceptions this name stands for, or else the name itself.
std::string_view master_name(std::string_view name);

}  // namespace kvside

// Sends tickets to one destination, or "place", for all routes and groups that lead there. A forwarder offers one
// ticket at a time, which keeps the order and bounds what is on the way. It also follows the events of the queue there.
//
// It recovers from a restart, a lost link or missed events in one way: it offers every ticket again. The queue
// recognises the tickets that it has or had.
#pragma once

#include "sidecar/handoff/queues.h"

namespace kvside {

class Link;

class Forwarder {
 public:
  Forwarder(Queues& queues, std::string place) : queues_(queues), place_(std::move(place)) {}
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;
  virtual ~Forwarder() = default;

  // Does what can be done now, and returns when to be called again at the latest.
  virtual Time step(Time now) = 0;

  // A leg is one ticket's delivery to one place. The ticket's note must list this leg already.
  void add(Ticket& ticket) { pending_.emplace(ticket.note.turn, &ticket); }
  // As add(), after a restart. A consumer at the place may have the ticket, so the ticket does not expire until the
  // place has answered.
  void adopt(Ticket& ticket);
  // Call when a ticket ends.
  void forget(Ticket& ticket);
  // Takes the leg from the ticket, and the ticket from the place.
  void revoke(Ticket& ticket);
  // All the forwarder's tickets, or only those that the place is known not to have.
  [[nodiscard]] std::vector<Ticket*> tickets(bool only_refused) const;

  [[nodiscard]] const std::string& place() const { return place_; }
  [[nodiscard]] bool is_known() const { return queue_id_ != 0 || is_down(); }
  [[nodiscard]] bool is_down() const { return failure_ != KVS_OK; }
  [[nodiscard]] bool is_gone() const { return is_down() || (flags_ & Queues::kAbandoned) != 0; }
  // The place takes no new tickets, but finishes those that it has.
  [[nodiscard]] bool is_draining() const { return (flags_ & Queues::kDraining) != 0; }
  [[nodiscard]] bool is_idle() const { return pending_.empty() && taken_.empty() && (recalls_.empty() || is_down()); }
  [[nodiscard]] size_t pending() const { return pending_.size(); }
  [[nodiscard]] size_t taken() const { return taken_.size(); }
  [[nodiscard]] uint64_t load() const { return pending_.size() + std::max(length_, taken_.size()); }
  [[nodiscard]] kvs_status failure() const { return failure_; }
  // Why it is down, or why its last offer failed.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }
  [[nodiscard]] const char* state() const;
  // Forgets what was heard of the place, so that is_known() waits for a fresh answer.
  virtual void ask_anew() = 0;
  // Each of these returns whether the event concerns this forwarder.
  virtual bool link_changed(const Link& /*link*/, Time /*now*/) { return false; }
  virtual bool replied(const Link& /*link*/, const Reply& /*reply*/, Time /*now*/) { return false; }

  bool is_watched = false;  // Somebody wants its state, even while it has no tickets.
  uint64_t last_turn = 0;

 protected:
  void hear(const Reply& news);
  // The answer to an offer.
  void answer(Ticket& ticket, kvs_status status, kvs_ticket_state state, std::string_view cause, Time now);
  void go_down(kvs_status why, std::string_view cause);
  // Null if there is none, or the place has no room.
  [[nodiscard]] Ticket* next(Time now) const;
  [[nodiscard]] Time next_try(Time now) const {
    return !pending_.empty() && pause_until_ > now ? pause_until_ : Time::max();
  }

  Queues& queues_;
  std::vector<uint64_t> recalls_;  // Ids.
  uint64_t queue_id_ = 0, cursor_ = 0, flags_ = 0, length_ = 0;
  uint64_t offered_ = 0;  // The number of the ticket whose answer is awaited.
  kvs_status failure_ = KVS_OK;

 private:
  // Returns whether the place had taken the ticket.
  bool remove(const Ticket& ticket);
  void end_leg(Ticket& ticket, kvs_ticket_state outcome, std::string_view cause = "");
  void offer_again(Ticket& ticket);
  void end_doubt(uint64_t number);
  void end_doubts();

  std::string place_, trouble_;
  std::map<uint64_t, Ticket*> pending_;           // By turn.
  std::set<std::pair<uint64_t, Ticket*>> taken_;  // Each with its id. Two queues here may have the same ticket.
  std::set<uint64_t> doubted_;                    // Numbers.
  bool is_refused_ = false;
  Time pause_until_;
};

class LocalForwarder final : public Forwarder {
 public:
  using Forwarder::Forwarder;
  Time step(Time now) override;
  void ask_anew() override { step(Clock::now()); }
};

}  // namespace kvside

#include "sidecar/handoff/forwarder.h"

namespace kvside {
namespace {

// The back-off after a failure whose end no event reports, such as a full arena.
constexpr Millis kOfferPause{100};
constexpr size_t kCauseBytesMax = 512;

}  // namespace

const char* Forwarder::state() const {
  if (!is_known()) return "connecting";
  if (is_gone()) return is_down() ? "away" : "no consumer";
  if (is_draining()) return "draining";
  return (flags_ & Queues::kFull) != 0 ? "full" : "up";
}

std::vector<Ticket*> Forwarder::tickets(bool only_refused) const {
  std::vector<Ticket*> all;
  if (only_refused && !is_refused_ && !is_down() && trouble_.empty()) return all;
  for (const auto& [turn, ticket] : pending_) {
    if (!only_refused || ticket->number() != offered_) all.push_back(ticket);
  }
  for (const auto& [id, ticket] : taken_) {
    if (!only_refused) all.push_back(ticket);
  }
  return all;
}

bool Forwarder::remove(const Ticket& ticket) {
  if (pending_.erase(ticket.note.turn) != 0) return false;
  return taken_.erase({ticket.note.id, const_cast<Ticket*>(&ticket)}) != 0;
}

void Forwarder::adopt(Ticket& ticket) {
  add(ticket);
  if (doubted_.insert(ticket.number()).second) queues_.update(ticket, [](Ticket& same) { ++same.legs_in_doubt; });
}

void Forwarder::end_doubt(uint64_t number) {
  Ticket* ticket = doubted_.erase(number) != 0 ? queues_.ticket_of(number) : nullptr;
  if (ticket != nullptr) queues_.update(*ticket, [](Ticket& same) { --same.legs_in_doubt; });
}

void Forwarder::end_doubts() {
  while (!doubted_.empty()) end_doubt(*doubted_.begin());
}

// The place may have even a pending ticket, from before a restart or a lost answer. So every ticket is recalled.
void Forwarder::forget(Ticket& ticket) {
  remove(ticket);
  doubted_.erase(ticket.number());
  if (offered_ == ticket.number()) offered_ = 0;
  if (recalls_.size() < KVS_KEYS_MAX) recalls_.push_back(ticket.note.id);
}

void Forwarder::revoke(Ticket& ticket) {
  if (offered_ == ticket.number()) offered_ = 0;
  if (recalls_.size() < KVS_KEYS_MAX) recalls_.push_back(ticket.note.id);
  end_leg(ticket, KVS_TICKET_UNKNOWN);
}

void Forwarder::end_leg(Ticket& ticket, kvs_ticket_state outcome, std::string_view cause) {
  end_doubt(ticket.number());
  const bool was_taken = remove(ticket);
  queues_.update(ticket, [&](Ticket& same) {
    std::erase(same.note.legs, place_);
    same.legs_taken -= was_taken ? 1 : 0;
    same.note.outcome = std::max<uint64_t>(same.note.outcome, outcome);
    if (!cause.empty()) same.note.cause = cause;
  });
}

void Forwarder::offer_again(Ticket& ticket) {
  remove(ticket);
  add(ticket);
  queues_.update(ticket, [](Ticket& same) { --same.legs_taken; });
}

void Forwarder::hear(const Reply& news) {
  if (std::exchange(failure_, KVS_OK) != KVS_OK) trouble_.clear();
  queue_id_ = news.queue_id;
  cursor_ = news.next;
  length_ = news.count;
  flags_ = news.flags & (Queues::kFull | Queues::kAbandoned | Queues::kDraining);
  is_refused_ = is_refused_ && (news.flags & (Queues::kFull | Queues::kGap)) == Queues::kFull;
  while ((news.flags & Queues::kGap) != 0 && !taken_.empty()) offer_again(*taken_.begin()->second);

  for (size_t i = 0; i < std::min(news.tickets.size(), news.statuses.size()); ++i) {
    const kvs_ticket_state state = to_ticket_state(news.statuses[i]);
    for (auto next = taken_.lower_bound({news.tickets[i], nullptr});
         next != taken_.end() && next->first == news.tickets[i];) {
      Ticket& ticket = *(next++)->second;
      if (is_outcome(state)) {
        end_leg(ticket, state);
      } else if (state == KVS_TICKET_IN_FLIGHT) {
        queues_.count_return(ticket);
        queues_.update(ticket, [](Ticket& same) { ++same.note.deliveries; });
      } else {
        offer_again(ticket);
      }
    }
  }
}

void Forwarder::answer(Ticket& ticket, kvs_status status, kvs_ticket_state state, std::string_view cause, Time now) {
  const bool is_for_good = status == KVS_INVALID || status == KVS_CORRUPT || status == KVS_LAYOUT_MISMATCH;
  trouble_.clear();
  // Tickets go in order, so the place has none that comes after one that it refuses.
  status == KVS_OK ? end_doubt(ticket.number()) : end_doubts();
  if (status == KVS_OK && is_outcome(state)) {
    end_leg(ticket, state);
  } else if (status == KVS_OK) {
    remove(ticket);
    taken_.emplace(ticket.note.id, &ticket);
    queues_.update(ticket, [](Ticket& same) { ++same.legs_taken; });
  } else if (status == KVS_FULL) {
    is_refused_ = true;
  } else if (is_for_good && !ticket.queue->holds_exceptions()) {
    end_leg(ticket, KVS_TICKET_EXCEPTION, fmt::format("{}: {}", printable(place_), cause.substr(0, kCauseBytesMax)));
  } else {
    trouble_ = cause.substr(0, kCauseBytesMax);
    pause_until_ = now + kOfferPause;
  }
}

void Forwarder::go_down(kvs_status why, std::string_view cause) {
  failure_ = why;
  trouble_ = cause.substr(0, kCauseBytesMax);
  queue_id_ = offered_ = 0;
  end_doubts();
  while (!taken_.empty()) offer_again(*taken_.begin()->second);
}

Ticket* Forwarder::next(Time now) const {
  return !pending_.empty() && queue_id_ != 0 && !is_refused_ && now >= pause_until_ ? pending_.begin()->second
                                                                                    : nullptr;
}

Time LocalForwarder::step(Time now) {
  Queue* queue = nullptr;
  try {
    queue = &queues_.get(place());
  } catch (const Error& error) {
    go_down(error.status(), error.what());
    return Time::max();
  }
  queues_.recall(*queue, std::exchange(recalls_, {}));
  hear(queues_.news(*queue, queue_id_, cursor_));
  while (Ticket* ticket = next(now)) {
    try {
      const TicketInfo info = queues_.info_of(*ticket);
      kvs_ticket_state state = queues_.state_of(*queue, info.id, info.path);
      if (state == KVS_TICKET_UNKNOWN && ticket->has_expired()) state = KVS_TICKET_EXPIRED;
      const bool is_new = state == KVS_TICKET_UNKNOWN, is_refused = is_new && queue->is_full();
      if (is_new && !is_refused) queues_.admit(*queue, info, *ticket);
      answer(*ticket, is_refused ? KVS_FULL : KVS_OK, state, "", now);
    } catch (const Error& error) {
      answer(*ticket, error.status(), KVS_TICKET_UNKNOWN, error.what(), now);
    }
  }
  length_ = queue->length();
  return next_try(now);
}

}  // namespace kvside

#include "sidecar/handoff/routing.h"

namespace kvside {
namespace {

constexpr size_t kStickyRequestsMax = 65536;

bool lists(const std::vector<std::string>& places, std::string_view place) {
  return std::ranges::find(places, place) != places.end();
}

}  // namespace

std::string parse_place(std::string_view text) {
  if (text.size() > kPlaceBytesMax)
    throw Error(KVS_LIMIT, "a place of {} bytes is past the limit of {}", text.size(), kPlaceBytesMax);
  const size_t slash = text.find('/');
  const std::string_view name = is_remote(text) ? text.substr(slash + 1) : text;
  check_name(master_name(name), "a queue");
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
    throw Error(KVS_INVALID, "{:?} is neither NAME nor HOST:PORT/NAME", text);
  }
  return is_remote(text) ? fmt::format("{}/{}", peer_address(text.substr(0, slash)).text(), name) : std::string(name);
}

Routing::Routing(Queues& queues, Peers* peers) : queues_(queues), peers_(peers) {
  queues.on_end = [this](Ticket& ticket) {
    for (const std::string& place : ticket.note.legs) {
      forwarders_.at(place).forwarder->forget(ticket);
      due_.insert(place);
    }
  };
  for (auto& [number, ticket] : queues.tickets()) {
    for (const std::string& place : ticket.note.legs) {
      entry_of(place).forwarder->adopt(ticket);
      if (ticket.queue->note.is_group()) stick(ticket, place);
    }
  }
  reconfigure();
  if (peers == nullptr) return;

  peers->links.on_change = [this](Link& link) {
    const Time now = Clock::now();
    for (const auto& [place, entry] : forwarders_) {
      if (entry.forwarder->link_changed(link, now)) due_.insert(place);
    }
  };
  peers->links.on_reply = [this](Link& link, const Reply& reply) {
    const Time now = Clock::now();
    for (const auto& [place, entry] : forwarders_) {
      if (entry.forwarder->replied(link, reply, now)) return (void)due_.insert(place);
    }
  };
}

// ---- The graph ----

Routing::Entry& Routing::entry_of(const std::string& place) {
  Entry& entry = forwarders_[place];
  if (!entry.forwarder && is_remote(place)) {
    entry.forwarder = std::make_unique<RemoteForwarder>(queues_, place, peers_);
  } else if (!entry.forwarder) {
    entry.forwarder = std::make_unique<LocalForwarder>(queues_, place);
  }
  due_.insert(place);
  return entry;
}

std::shared_ptr<const Forwarder> Routing::probe(const std::string& place) {
  Entry& entry = entry_of(place);
  entry.forwarder->ask_anew();
  ++entry.probes;
  return {entry.forwarder.get(), [this, place](const Forwarder* /*same*/) { --entry_of(place).probes; }};
}

void Routing::reconfigure() {
  mergers_.clear();
  for (auto& [place, entry] : forwarders_) {
    entry.groups.clear();
    entry.has_route = false;
    entry.may_have_orphans = true;
    due_.insert(place);
  }
  for (const auto& [name, queue] : queues_.all()) {
    for (const std::string& place : queue.note.routes) {
      if (place != KVS_DISCARD) entry_of(place).has_route = true;
    }
    for (const std::string& member : queue.note.members) {
      entry_of(member).groups.insert(name);
      if (!queue.note.routes.empty()) mergers_.emplace(member, name);
    }
    queues_.changed.insert(name);
  }
  for (const auto& [name, queue] : queues_.all()) fail_over(queue);
}

const Queue* Routing::merger_of(const Queue& queue) const {
  const auto found = mergers_.find(queue.note.name);
  return found != mergers_.end() ? &queues_.all().find(found->second)->second : nullptr;
}

// A group's own tickets go to its members, and its routes are theirs.
const std::vector<std::string>& Routing::routes_of(const Queue& queue) const {
  if (queue.note.is_group()) return queue.note.members;
  const Queue* merger = merger_of(queue);
  return (merger != nullptr ? merger : &queue)->note.routes;
}

bool Routing::leads_to(const std::string& from, const std::set<std::string>& wanted,
                       std::set<std::string>& seen) const {
  if (wanted.contains(from)) return true;
  const auto found = queues_.all().find(from);
  if (found == queues_.all().end() || !seen.insert(from).second) return false;
  return leads_to(from + KVS_EXCEPTIONS_SUFFIX, wanted, seen) ||
         std::ranges::any_of(routes_of(found->second),
                             [&](const std::string& next) { return leads_to(next, wanted, seen); });
}

void Routing::check_route(const Queue& source, const std::string& place) const {
  const QueueNote& note = source.note;
  if (lists(note.routes, place)) return;
  check_route_count(note.routes.size() + 1);
  if (const Queue* merger = merger_of(source)) {
    throw Error(KVS_INVALID, "{:?} follows the routes of its group {:?}", note.name, merger->note.name);
  }
  for (const std::string& member : note.members) {
    const auto found = queues_.all().find(member);
    if (found == queues_.all().end() || (is_routed(found->second) && merger_of(found->second) != &source)) {
      throw Error(KVS_INVALID,
                  "a group can be a source only of plain queues on this node with no other route, and {:?} is not one",
                  member);
    }
  }
  std::set<std::string> sources(note.members.begin(), note.members.end()), seen;
  sources.insert(note.name);
  if (leads_to(place, sources, seen)) {
    throw Error(KVS_INVALID, "a route from {:?} to {:?} would form a loop", note.name, place);
  }
}

// ---- Choosing ----

void Routing::queue_changed(const std::string& name) {
  if (const auto entry = forwarders_.find(name); entry != forwarders_.end()) due_.insert(name);
  if (!queues_.all().contains(name)) return;
  Queue& queue = queues_.get(name);
  if (const Queue* merger = merger_of(queue); merger != nullptr && merger->note.is_ordered && !queue.note.is_group()) {
    return merge(queues_.get(merger->note.name));
  }
  if (queue.note.is_group()) return spread(queue);
  while (is_routed(queue) && !queue.waiting.empty()) assign(*queue.waiting.begin()->second, routes_of(queue));
}

void Routing::assign(Ticket& ticket, const std::vector<std::string>& places) {
  queues_.update(ticket, [&](Ticket& same) {
    same.note.turn = queues_.next_number();
    for (const std::string& place : places) {
      if (place == KVS_DISCARD) {
        same.note.outcome = KVS_TICKET_DISCARDED;
        continue;
      }
      same.note.legs.push_back(place);
      Forwarder& forwarder = *entry_of(place).forwarder;
      forwarder.add(same);
      forwarder.last_turn = same.note.turn;
    }
  });
}

bool Routing::has_failed(const Queue& group, const std::string& member) const {
  return forwarder(member).is_gone() || lists(group.note.marked, member);
}

bool Routing::is_usable(const Queue& group, const std::string& member) const {
  return !has_failed(group, member) && !forwarder(member).is_draining();
}

bool Routing::has_usable(const Queue& group) const {
  return std::ranges::any_of(group.note.members, [&](const std::string& member) { return is_usable(group, member); });
}

void Routing::spread(Queue& group) {
  while (!group.waiting.empty() && has_usable(group)) {
    Ticket& ticket = *group.waiting.begin()->second;
    const std::string& member = choose(group, ticket);
    stick(ticket, member);
    assign(ticket, {member});
  }
}

const std::string& Routing::choose(const Queue& group, const Ticket& ticket) const {
  const std::vector<std::string>& members = group.note.members;
  const auto sticky = sticky_.find({group.id(), ticket.note.request});
  for (const std::string& wanted : {ticket.note.member, sticky != sticky_.end() ? sticky->second : ""}) {
    const auto found = std::ranges::find(members, wanted);
    if (found != members.end() && is_usable(group, wanted)) return *found;
  }
  if (const std::string& member = members[ticket.note.sequence % members.size()];
      group.note.is_ordered && is_usable(group, member)) {
    return member;
  }
  return *std::ranges::min_element(members, {}, [&](const std::string& member) {
    return std::tuple(!is_usable(group, member), forwarder(member).load(), forwarder(member).last_turn);
  });
}

void Routing::stick(const Ticket& ticket, const std::string& member) {
  if (ticket.note.request.empty() || ticket.queue->note.is_ordered) return;
  const Request request{ticket.queue->id(), ticket.note.request};
  if (sticky_.insert_or_assign(request, member).second) sticky_order_.push_back(request);
  if (sticky_order_.size() <= kStickyRequestsMax) return;
  sticky_.erase(sticky_order_.front());
  sticky_order_.pop_front();
}

// Each member gets its sequence numbers in order. So the lowest ticket that waits can go, unless a lower number is
// still due at a member that has nothing waiting. `last_merged` moves after the ticket has, so a restart can delay a
// later ticket but never skip one.
void Routing::merge(Queue& group) {
  const std::vector<std::string>& members = group.note.members;
  for (;;) {
    Ticket* lowest = nullptr;
    uint64_t awaited = UINT64_MAX;
    for (size_t index = 0; index < members.size(); ++index) {
      const auto found = queues_.all().find(members[index]);
      if (found == queues_.all().end() || found->second.note.is_group() || merger_of(found->second) != &group) continue;
      if (const auto& waiting = found->second.waiting_by_sequence; !waiting.empty()) {
        Ticket* first = waiting.begin()->second;
        if (lowest == nullptr || first->note.sequence < lowest->note.sequence) lowest = first;
      } else if (!lists(group.note.marked, members[index])) {
        const uint64_t next = group.note.last_merged + 1;
        awaited = std::min(awaited, next + (index + members.size() - next % members.size()) % members.size());
      }
    }
    if (lowest == nullptr || lowest->note.sequence > awaited) return;
    const uint64_t sequence = lowest->note.sequence;
    assign(*lowest, group.note.routes);
    if (sequence > group.note.last_merged) queues_.change(group, [&](QueueNote& note) { note.last_merged = sequence; });
  }
}

// ---- Failure ----

// With no member to go to, tickets stay where they are. A member that drains keeps those that it has.
void Routing::fail_over(const Queue& group) {
  if (!has_usable(group)) return;
  for (const std::string& member : group.note.members) {
    if (is_usable(group, member)) continue;
    Forwarder& unusable = *forwarders_.at(member).forwarder;
    for (Ticket* ticket : unusable.tickets(!has_failed(group, member))) {
      if (ticket->queue != &group) continue;
      unusable.revoke(*ticket);
      due_.insert(member);
    }
  }
}

void Routing::review(Entry& entry) {
  Forwarder& forwarder = *entry.forwarder;
  const bool was_gone = std::exchange(entry.was_gone, forwarder.is_gone());
  const bool was_draining = std::exchange(entry.was_draining, forwarder.is_draining());
  if (was_gone != entry.was_gone || was_draining != entry.was_draining || (was_draining && forwarder.pending() != 0)) {
    for (const std::string& group : entry.groups) {
      fail_over(queues_.get(group));
      queues_.changed.insert(group);
    }
  }
  if (!entry.may_have_orphans) return;
  const auto is_orphan = [&](const Ticket* ticket) { return !lists(routes_of(*ticket->queue), forwarder.place()); };
  for (Ticket* ticket : forwarder.tickets(true)) {
    if (!is_orphan(ticket)) continue;
    forwarder.revoke(*ticket);
    due_.insert(forwarder.place());
  }
  entry.may_have_orphans = std::ranges::any_of(forwarder.tickets(false), is_orphan);
}

bool Routing::step(Time now) {
  if (now >= next_check_) {
    next_check_ = Time::max();
    for (const auto& [place, entry] : forwarders_) {
      if (now >= entry.next_step) due_.insert(place);
      if (now < entry.next_step) next_check_ = std::min(next_check_, entry.next_step);
    }
  }
  if (due_.empty()) return false;
  const auto found = forwarders_.find(due_.extract(due_.begin()).value());
  if (found == forwarders_.end()) return true;
  Entry& entry = found->second;
  entry.forwarder->is_watched =
      entry.probes != 0 || !entry.groups.empty() || (entry.has_route && !entry.forwarder->is_known());
  // What has just been heard decides first what is still to be offered.
  review(entry);
  entry.next_step = entry.forwarder->step(now);
  review(entry);
  next_check_ = std::min(next_check_, entry.next_step);
  if (!entry.forwarder->is_watched && !entry.has_route && entry.forwarder->is_idle()) forwarders_.erase(found);
  return true;
}

}  // namespace kvside

#include "sidecar/handoff/queues.h"

#include "base/checksum.h"

namespace kvside {
namespace {

constexpr std::string_view kExceptions = KVS_EXCEPTIONS_SUFFIX;
constexpr size_t kTimingsKept = 1024, kExpiredPerTurn = 256;
constexpr uint64_t kTtlMsMax = uint64_t{1} << 40U;
// Expiry is checked this often at least, so that a step of the wall clock is noticed.
constexpr std::chrono::microseconds kExpiryIntervalMax = std::chrono::minutes(1);

uint64_t since(uint64_t then_us, uint64_t now_us) { return std::max(now_us, then_us) - then_us; }

template <class Map>
void list_if(bool is_listed, bool is_added, Map& map, const typename Map::key_type& key, Ticket& ticket) {
  if (is_listed && is_added) map.emplace(key, &ticket);
  if (is_listed && !is_added) map.erase(key);
}

}  // namespace

std::string_view master_name(std::string_view name) {
  return name.substr(0, name.size() - (name.ends_with(kExceptions) ? kExceptions.size() : 0));
}

// ---- After a restart ----

Queues::Queues(Records& records, Store& store, std::span<char> arena)
    : records_(records), store_(store), arena_(arena), outcome_log_(records) {
  std::map<HoldKind, std::vector<Hold*>> found;
  for (const auto& [id, hold] : store.holds.all()) found[hold.about.kind].push_back(store.holds.find(id));
  for (Hold* hold : found[HoldKind::kQueue]) {
    QueueNote note;
    if (!from_note(hold->note, note) || queues_.contains(note.name)) {
      ++records.damaged;
      store.holds.release(*hold);
      continue;
    }
    outcome_log_.open();
    changed.insert(note.name);
    by_id_[hold->about.id] = &queues_.emplace(note.name, Queue{note, hold}).first->second;
  }
  for (Hold* hold : found[HoldKind::kConsumer]) {
    if (by_id_.contains(hold->about.id)) by_id_[hold->about.id]->consumers.insert(hold->about.owner);
  }
  for (Hold* hold : found[HoldKind::kTicket]) adopt_ticket(*hold);
}

void Queues::adopt_ticket(Hold& hold) {
  TicketNote note;
  const bool is_read = from_note(hold.note, note);
  last_number_ = std::max({last_number_, hold.about.id, note.place, note.turn});
  Queue* queue = is_read && by_id_.contains(note.queue) ? by_id_[note.queue] : nullptr;
  if (queue == nullptr || state_of(*queue, note.id) != KVS_TICKET_UNKNOWN) return store_.holds.release(hold);
  Hold* kept = &hold;
  const bool lacks_something = std::ranges::count(hold.entries, kNoSlot) != (note.has_header ? 0 : 1) ||
                               note.has_header == (hold.entries.back() == kNoSlot);
  if (lacks_something || (hold.entries.size() == 1 && !note.has_header && note.cause.empty())) {
    ++records_.damaged;
    if (!note.path.empty()) {  // The queue before this one still has it whole.
      outcome_log_.add(queue->id(), note.id, KVS_TICKET_WAITING);
      return store_.holds.release(hold);
    }
    kept = &make_empty_exception(hold, note);
  }
  Ticket& ticket = tickets_.emplace(kept->about.id, Ticket{std::move(note), kept, queue}).first->second;
  if (ticket.note.session != 0 && store_.holds.find({ticket.note.session, ticket.note.lease}) == nullptr)
    take_back(ticket);
  if (queue->note.is_ordered) queue->note.last_numbered = std::max(queue->note.last_numbered, ticket.note.sequence);
  index(ticket, true);
}

Hold& Queues::make_empty_exception(Hold& damaged, TicketNote& note) {
  HoldRecord::Description about = damaged.about;
  about.ranks = 1;
  store_.holds.release(damaged);
  note.has_header = false;
  note.session = note.lease = 0;
  note.legs.clear();
  note.outcome = by_id_[note.queue]->holds_exceptions() ? 0 : KVS_TICKET_EXCEPTION;
  note.cause = "its records were damaged, so its keys and header are lost";
  return store_.holds.add(about, {kNoSlot}, to_note(note));
}

// ---- Queues ----

Queue& Queues::create(QueueNote note) {
  if (queues_.size() >= KVS_QUEUES_MAX && note.deliveries_max != 0) {
    throw Error(KVS_LIMIT, "the sidecar is at its limit of {} queues and groups", KVS_QUEUES_MAX);
  }
  outcome_log_.open();
  Hold& hold = store_.holds.add(
      {.owner = kNodeOwner, .id = random_id(), .created_unix_ms = unix_ms(), .ranks = 1, .kind = HoldKind::kQueue}, {},
      to_note(note));
  changed.insert(note.name);
  return *(by_id_[hold.about.id] = &queues_.emplace(note.name, Queue{note, &hold}).first->second);
}

size_t Queues::remove(Queue& queue) {
  const std::string name = queue.note.name;
  size_t count = queue.tickets.size();
  if (const auto found = queues_.find(name + KVS_EXCEPTIONS_SUFFIX); found != queues_.end())
    count += remove(found->second);
  for (const uint64_t session : queue.consumers) store_.release({session, queue.id()});
  while (!queue.all.empty()) end(*queue.all.begin()->second, KVS_TICKET_WAITING);
  by_id_.erase(queue.id());
  store_.holds.release(*queue.hold);
  queues_.erase(name);
  changed.insert(name);
  return count;
}

void Queues::change(Queue& queue, const std::function<void(QueueNote&)>& edit) {
  QueueNote note = queue.note;
  edit(note);
  if (!store_.holds.annotate(*queue.hold, to_note(note))) {
    throw Error(KVS_LIMIT, "the table of holds, or the file system under it, is full");
  }
  queue.note = std::move(note);
  changed.insert(queue.note.name);
}

Queue* Queues::find(std::string_view name) {
  if (const auto found = queues_.find(name); found != queues_.end()) return &found->second;
  const auto master = queues_.find(master_name(name));
  if (master == queues_.end() || master->second.holds_exceptions()) return nullptr;
  return &create({.name = std::string(name), .depth = master->second.note.depth});
}

Queue& Queues::get(std::string_view name) {
  Queue* queue = find(name);
  if (queue == nullptr) throw Error(KVS_NOT_FOUND, "there is no queue {:?}", name.substr(0, kPlaceBytesMax));
  return *queue;
}

const Queue& Queues::master_of(const Queue& queue) const {
  const auto found = queue.holds_exceptions() ? queues_.find(master_name(queue.note.name)) : queues_.end();
  return found != queues_.end() ? found->second : queue;
}

Reply Queues::news(const Queue& queue, uint64_t known_id, uint64_t cursor) const {
  const bool has_gap = known_id != queue.id() || !outcome_log_.has_all_after(cursor);
  Reply reply{.count = queue.length(),
              .next = outcome_log_.last(),
              .queue_id = queue.id(),
              .flags = (queue.is_full() ? kFull : 0) | (queue.is_abandoned() ? kAbandoned : 0) | (has_gap ? kGap : 0)};
  if (!has_gap) outcome_log_.read_after(cursor, queue.id(), reply.tickets, reply.statuses);
  return reply;
}

// ---- Arriving ----

kvs_ticket_state Queues::state_of(const Queue& queue, uint64_t id, std::span<const uint64_t> path) const {
  if (path.size() > KVS_HOPS_MAX) throw Error(KVS_INVALID, "the ticket is past the limit of {} hops", KVS_HOPS_MAX);
  if (std::ranges::count(path, queue.id()) != 0) {
    throw Error(KVS_INVALID, "the ticket has come back to {:?}, so its routes form a loop", queue.note.name);
  }
  const auto found = queue.tickets.find(id);
  if (found == queue.tickets.end()) return outcome_log_.outcome(queue.id(), id);
  return found->second->is_taken() ? KVS_TICKET_IN_FLIGHT : KVS_TICKET_WAITING;
}

// The header is an object that no key finds, so it goes with its last pin.
Ticket& Queues::admit(Queue& queue, const TicketInfo& info, const Request& request, std::vector<Slot> objects) {
  std::array<Slot, 1> header{};
  const Pins pins(store_.objects, header);
  if (!info.header.empty()) {
    const NamespaceId space = store_.namespaces.open(as_view(request.namespaces.front()), request.layout(0));
    header[0] = store_.objects.reserve(space, "header", info.header.size(), kNoSlot);
    if (header[0] == kNoSlot)
      throw Error(KVS_NO_ROOM, "no room for the ticket's header: too much of the arena is held");
    info.header.copy(arena_.data() + store_.objects[header[0]].offset, info.header.size());
    store_.objects.commit_unlisted(header[0], checksum(info.header.data(), info.header.size()));
  }
  const size_t ranks = objects.empty() ? 1 : request.namespaces.size();
  objects.push_back(header[0]);
  return add(queue, info, std::move(objects), ranks, request.each);
}

Ticket& Queues::admit(Queue& queue, const TicketInfo& info, const Ticket& original) {
  return add(queue, info, original.hold->entries, original.ranks(), original.hold->about.unchained != 0);
}

Ticket& Queues::add(Queue& queue, const TicketInfo& info, std::vector<Slot> entries, size_t ranks, bool unchained) {
  const uint64_t now_us = unix_us(), number = next_number();
  const uint64_t ttl_ms = std::min(info.ttl_ms != 0 ? info.ttl_ms : queue.note.ttl_ms, kTtlMsMax);
  TicketNote note{
      .id = info.id,
      .queue = queue.id(),
      .request = std::string(info.request),
      .member = std::string(info.member),
      .sequence = info.sequence == 0 && queue.note.is_ordered ? queue.note.last_numbered + 1 : info.sequence,
      .path = info.path,
      .has_header = entries.back() != kNoSlot,
      .arrived_us = now_us,
      .expiry_us = ttl_ms != 0 ? now_us + ttl_ms * 1000 : 0,
      .place = number,
      .deliveries = std::min<uint64_t>(info.deliveries, UINT32_MAX)};
  Hold& hold = store_.holds.add({.owner = kNodeOwner,
                                 .id = number,
                                 .created_unix_ms = now_us / 1000,
                                 .ranks = static_cast<uint16_t>(ranks),
                                 .kind = HoldKind::kTicket,
                                 .unchained = static_cast<uint8_t>(unchained)},
                                std::move(entries), to_note(note));
  // A restart takes the number from the ticket, if this comes too late or fails.
  if (queue.note.is_ordered && note.sequence > queue.note.last_numbered) {
    queue.note.last_numbered = note.sequence;
    (void)store_.holds.annotate(*queue.hold, to_note(queue.note));
  }
  ++queue.counters.sent;
  Ticket& ticket = tickets_.emplace(number, Ticket{std::move(note), &hold, &queue}).first->second;
  index(ticket, true);
  return ticket;
}

TicketInfo Queues::info_of(const Ticket& ticket) const {
  const TicketNote& note = ticket.note;
  TicketInfo info{.id = note.id,
                  .request = note.request,
                  .member = ticket.queue->note.is_group() ? "" : std::string_view(note.member),
                  .cause = note.cause,
                  .sequence = note.sequence,
                  .ttl_ms = note.expiry_us != 0 ? since(unix_us(), note.expiry_us) / 1000 + 1 : 0,
                  .deliveries = note.deliveries,
                  .path = note.path};
  info.path.push_back(note.queue);
  if (has_damaged_header(ticket)) {
    info.cause = kHeaderIsDamaged;
  } else if (note.has_header) {
    const ObjectRecord& header = store_.objects[ticket.hold->entries.back()];
    info.header = {arena_.data() + header.offset, header.size};
  }
  return info;
}

// The format lets a header have no checksum, and then has 0 in its place.
bool Queues::has_damaged_header(const Ticket& ticket) const {
  if (!ticket.note.has_header) return false;
  const ObjectRecord& header = store_.objects[ticket.hold->entries.back()];
  return header.checksum != 0 && header.checksum != checksum(arena_.data() + header.offset, header.size);
}

bool Queues::turn_away(Ticket& ticket) {
  if (ticket.has_expired()) {
    end(ticket, KVS_TICKET_EXPIRED);
  } else if (!ticket.queue->holds_exceptions() && has_damaged_header(ticket)) {
    update(ticket, [](Ticket& same) {
      same.note.outcome = KVS_TICKET_EXCEPTION;
      same.note.cause = kHeaderIsDamaged;
    });
  } else {
    return false;
  }
  return true;
}

std::vector<kvs_bytes> Queues::keys_of(const Ticket& ticket) const {
  std::vector<kvs_bytes> keys;
  for (size_t entry = 0; entry < ticket.objects().size(); entry += ticket.ranks()) {
    keys.push_back(as_bytes(store_.objects[ticket.objects()[entry]].key()));
  }
  return keys;
}

// A ticket with no keys has one rank, and its first entry is the header. A damaged ticket has neither keys nor header.
std::vector<const NamespaceRecord*> Queues::spaces_of(const Ticket& ticket) const {
  std::vector<const NamespaceRecord*> spaces;
  for (const Slot slot : std::span(ticket.hold->entries).first(ticket.objects().empty() ? 1 : ticket.ranks())) {
    if (slot != kNoSlot) spaces.push_back(store_.namespaces.at(store_.objects[slot].space));
  }
  return spaces;
}

uint64_t Queues::bytes_of(const Ticket& ticket) const {
  uint64_t bytes = 0;
  for (const Slot slot : std::set(ticket.hold->entries.begin(), ticket.hold->entries.end())) {
    if (slot != kNoSlot) bytes += extent_bytes(store_.objects[slot].size);
  }
  return bytes;
}

// ---- Moving on ----

void Queues::index(Ticket& ticket, bool is_added) {
  Queue& queue = *ticket.queue;
  const TicketNote& note = ticket.note;
  const bool is_here = note.session == 0 && note.legs.empty();
  const bool is_doomed =
      is_here && note.outcome == KVS_TICKET_EXCEPTION && !note.cause.empty() && !queue.holds_exceptions();
  const bool is_waiting = is_here && !is_doomed;
  list_if(true, is_added, queue.tickets, note.id, ticket);
  list_if(true, is_added, queue.all, note.place, ticket);
  list_if(is_doomed, is_added, queue.doomed, note.place, ticket);
  list_if(is_waiting, is_added, queue.waiting, note.place, ticket);
  list_if(is_waiting, is_added, queue.waiting_by_sequence, {note.sequence, note.place}, ticket);
  list_if(is_waiting && !note.request.empty(), is_added, queue.waiting_by_request, {note.request, note.place}, ticket);
  list_if(note.session != 0, is_added, by_lease_, {note.session, note.lease}, ticket);
  list_if(note.expiry_us != 0 && !ticket.is_taken() && ticket.legs_in_doubt == 0, is_added, by_expiry_,
          {note.expiry_us, note.place}, ticket);
  const size_t change = is_added ? 1 : -1;
  if (note.session != 0) queue.delivered += change;
  if (!note.legs.empty() && ticket.legs_taken == note.legs.size()) queue.passed_on += change;
  changed.insert(queue.note.name);
}

// Where the records are full, a restart finds an earlier state, which at worst delivers the ticket once more.
void Queues::update(Ticket& ticket, const std::function<void(Ticket&)>& edit) {
  index(ticket, false);
  edit(ticket);
  index(ticket, true);
  Queue::Counters& counters = ticket.queue->counters;
  if (ticket.taken_us == 0 && ticket.is_taken()) {
    const uint64_t wait_us = since(ticket.note.arrived_us, ticket.taken_us = unix_us());
    ++counters.waits;
    counters.wait_us += wait_us;
    counters.wait_us_max = std::max(counters.wait_us_max, wait_us);
  }
  if (ticket.note.outcome != 0 && ticket.queue->waiting.contains(ticket.note.place)) {
    return end(ticket, to_ticket_state(ticket.note.outcome));
  }
  if (std::string note = to_note(ticket.note); note != ticket.hold->note) {
    (void)store_.holds.annotate(*ticket.hold, std::move(note));
  }
}

void Queues::deliver(Ticket& ticket, HoldId lease) {
  store_.lease(lease, {ticket.objects().begin(), ticket.objects().end()}, ticket.ranks(), unix_ms()).verb = "take";
  if (ticket.note.deliveries != 0 && !ticket.queue->holds_exceptions()) ++ticket.queue->counters.redeliveries;
  update(ticket, [&](Ticket& same) {
    same.note.session = lease.owner;
    same.note.lease = lease.id;
    ++same.note.deliveries;
  });
}

void Queues::take_back(Ticket& ticket) {
  TicketNote& note = ticket.note;
  note.session = note.lease = 0;
  if (ticket.queue->holds_exceptions() || note.deliveries < ticket.queue->note.deliveries_max) return;
  note.outcome = KVS_TICKET_EXCEPTION;
  note.cause = fmt::format("no consumer acknowledged it in {} deliveries", note.deliveries);
}

void Queues::time(const Ticket& ticket, kvs_ticket_state outcome) {
  ++ticket.queue->counters.outcomes.at(outcome);
  if (!timings || !is_outcome(outcome)) return;
  if (timings->size() == kTimingsKept) timings->pop_front();
  const uint64_t now_us = unix_us(), taken_us = ticket.taken_us != 0 ? ticket.taken_us : now_us;
  timings->push_back({ticket.queue->note.name, ticket.note.request, ticket.note.id, ticket.pull_us,
                      since(ticket.note.arrived_us, taken_us), since(taken_us, now_us), outcome});
}

void Queues::end(Ticket& ticket, kvs_ticket_state outcome) {
  outcome_log_.add(ticket.queue->id(), ticket.note.id, outcome);
  time(ticket, outcome);
  index(ticket, false);
  on_end(ticket);
  const uint64_t number = ticket.number();
  store_.holds.release(*ticket.hold);
  tickets_.erase(number);
}

void Queues::recall(Queue& queue, std::span<const uint64_t> ids) {
  for (const uint64_t id : ids) {
    if (const auto found = queue.tickets.find(id); found != queue.tickets.end())
      end(*found->second, KVS_TICKET_WAITING);
  }
}

size_t Queues::drop_if(const std::function<bool(const Ticket&)>& is_wanted) {
  const size_t before = tickets_.size();
  for (auto next = tickets_.begin(); next != tickets_.end();) {
    if (Ticket& ticket = (next++)->second; is_wanted(ticket)) end(ticket, KVS_TICKET_DROPPED);
  }
  return before - tickets_.size();
}

void Queues::expire() {
  for (size_t expired = 0; expired < kExpiredPerTurn && next_expiry({}) == Time(); ++expired) {
    end(*by_expiry_.begin()->second, KVS_TICKET_EXPIRED);
  }
}

Time Queues::next_expiry(Time now) const {
  if (by_expiry_.empty()) return Time::max();
  return now +
         std::min(std::chrono::microseconds(since(unix_us(), by_expiry_.begin()->first.first)), kExpiryIntervalMax);
}

// The move comes before the event, since a restart drops a ticket that has an outcome in its queue.
void Queues::bury(Queue& queue) {
  while (!queue.doomed.empty()) {
    Ticket& ticket = *queue.doomed.begin()->second;
    Queue& exceptions = get(queue.note.name + KVS_EXCEPTIONS_SUFFIX);
    if (state_of(exceptions, ticket.note.id) != KVS_TICKET_UNKNOWN) {
      end(ticket, KVS_TICKET_EXCEPTION);
      continue;
    }
    if (exceptions.is_full()) return;
    TicketNote note = ticket.note;
    note.queue = exceptions.id();
    note.place = next_number();
    note.outcome = 0;
    if (!store_.holds.annotate(*ticket.hold, to_note(note))) throw Error(KVS_LIMIT, "the table of holds is full");
    outcome_log_.add(queue.id(), note.id, KVS_TICKET_EXCEPTION);
    time(ticket, KVS_TICKET_EXCEPTION);
    index(ticket, false);
    ticket = {std::move(note), ticket.hold, &exceptions};
    ++exceptions.counters.sent;
    index(ticket, true);
  }
}

// ---- Consumers ----

void Queues::attend(Queue& queue, uint64_t session, bool stays) {
  if (stays && store_.repeated({session, queue.id()}, HoldKind::kConsumer) == nullptr) {
    store_.holds.add(
        {.owner = session, .id = queue.id(), .created_unix_ms = unix_ms(), .ranks = 1, .kind = HoldKind::kConsumer},
        {});
    queue.consumers.insert(session);
    changed.insert(queue.note.name);
  }
  if (const bool has_any = !queue.consumers.empty(); queue.note.had_consumer != has_any) {
    change(queue, [&](QueueNote& note) { note.had_consumer = has_any; });
  }
}

void Queues::releasing(const Hold& hold) {
  if (Ticket* ticket = ticket_of(hold.id())) {
    count_return(*ticket);
    update(*ticket, take_back);
  } else if (hold.about.kind == HoldKind::kConsumer && by_id_.contains(hold.about.id)) {
    Queue& queue = *by_id_[hold.about.id];
    queue.consumers.erase(hold.about.owner);
    changed.insert(queue.note.name);
  }
}

Ticket* Queues::ticket_of(HoldId lease) {
  const auto found = by_lease_.find(lease);
  return found != by_lease_.end() ? found->second : nullptr;
}

Ticket* Queues::ticket_of(uint64_t number) {
  const auto found = tickets_.find(number);
  return found != tickets_.end() ? &found->second : nullptr;
}

}  // namespace kvside

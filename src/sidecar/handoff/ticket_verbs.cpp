#include "sidecar/handoff/ticket_verbs.h"

#include <charconv>

namespace kvside {
namespace {

Millis wait_of(const Request& request) { return Millis(std::min(request.wait_ms, kTimeoutMsMax)); }

Ticket* oldest_waiting(const Queue& queue, const std::string& request) {
  if (request.empty()) return queue.waiting.empty() ? nullptr : queue.waiting.begin()->second;
  const auto found = queue.waiting_by_request.lower_bound({request, 0});
  return found != queue.waiting_by_request.end() && found->first.first == request ? found->second : nullptr;
}

}  // namespace

// Keeps a ticket's objects in place while its sender waits. A repeat of the request shares the hold. If the repeat
// names other objects, the earlier attempt is given up.
class QueueVerbs::Sending {
 public:
  Sending(Store& store, HoldId id, PinnedEntries& entries)
      : store_(store), id_(id), objects_(entries.slots().begin(), entries.slots().end()) {
    if (hold() != nullptr) return;
    if (store.repeated(id, HoldKind::kTask) != nullptr) store.release(id);
    store.add(id, HoldKind::kTask, entries, 1, false, unix_ms()).verb = "send";
  }
  Sending(const Sending&) = delete;
  Sending& operator=(const Sending&) = delete;
  ~Sending() {
    if (hold() != nullptr) store_.release(id_);
  }

  // Null once the sender has given up.
  [[nodiscard]] const Hold* hold() const {
    const Hold* found = store_.holds.find(id_);
    return found != nullptr && found->verb == "send" && found->entries == objects_ ? found : nullptr;
  }

 private:
  Store& store_;
  HoldId id_;
  std::vector<Slot> objects_;
};

uint64_t QueueVerbs::uid_of(const Caller& caller) {
  const std::string_view address = caller.host();
  size_t colon = address.size();
  for (int field = 0; field < 3 && colon - 1 < address.size(); ++field) colon = address.rfind(':', colon - 1);
  uint64_t uid = 0;
  if (colon >= address.size() ||
      std::from_chars(address.data() + colon + 1, address.data() + address.size(), uid).ec != std::errc()) {
    throw Error(KVS_DENIED, "the kernel has not said which user this is");
  }
  return uid;
}

Queue& QueueVerbs::open(const Caller& caller, std::string_view name, uint32_t access) {
  Queue& queue = queues_.get(name);
  if (const Queue& master = queues_.master_of(queue); !master.note.grants.empty()) {
    check_access(master, access,
                 {fmt::format("uid:{}", uid_of(caller)), fmt::format("session:{:016x}", caller.request().session)});
  }
  return queue;
}

// A waiting request must not act for a caller that has given up, or died.
bool QueueVerbs::is_wanted(HoldId id) const {
  return sessions_.is_alive(id.owner) && !sessions_.find(id.owner)->has_given_up(id.id);
}

Sliced QueueVerbs::send(HoldId id, Caller caller) {
  const Request& request = caller.request();
  TicketInfo info;
  decode(request.ticket, info);
  check_ticket(request, info);
  if (queues_.state_of(open(caller, request.queue, KVS_ACCESS_WRITE), info.id) != KVS_TICKET_UNKNOWN)
    co_return caller.reply({});
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const Query query{spaces, request.keys, true, true};
  PinnedEntries entries(store_.holds);
  while (store_.lock_slice(query, entries)) co_await kNextSlice;
  if (entries.size() > kEntriesPerSlice) co_await kNextSlice;
  sessions_.new_hold(request);
  const Queue& queue = open(caller, request.queue, KVS_ACCESS_WRITE);
  const std::string member = info.member.empty() ? "" : parse_place(info.member);
  if (!member.empty() && queue.note.is_group() && std::ranges::count(queue.note.members, member) == 0) {
    throw Error(KVS_INVALID, "the group {:?} has no member {:?}", queue.note.name, member);
  }
  const std::span<const Slot> objects = entries.slots();
  if (const auto miss = std::ranges::find(objects, kNoSlot); miss != objects.end()) {
    const size_t entry = miss - objects.begin();
    throw Error(KVS_NOT_FOUND, "the key {:?} is not stored on this node, in the namespace {:?}",
                as_view(request.keys[entry / spaces.size()]), as_view(request.namespaces[entry % spaces.size()]));
  }
  const auto sending = std::make_shared<const Sending>(store_, id, entries);
  manager_.await(caller, queue, wait_of(request), [this, caller, sending, info, member](Queue& into, bool is_last) {
    if (queues_.state_of(into, info.id) == KVS_TICKET_UNKNOWN) {
      const Hold* hold = sending->hold();
      if (hold == nullptr) throw Error(KVS_CANCELLED, "the sender has given up");
      if (into.is_full() && !is_last) return false;
      if (into.is_full()) {
        ++into.counters.refused;
        throw Error(KVS_FULL, "the queue {:?} is full, at its depth of {}", into.note.name, into.note.depth);
      }
      if (store_.is_any_flushed(hold->entries)) {
        throw Error(KVS_NOT_FOUND, "the ticket's namespace was flushed, or its model cleared, while it waited");
      }
      queues_.admit(into, {info.id, info.request, member, info.header, "", info.sequence, info.ttl_ms},
                    caller.request(), hold->entries);
    }
    // A receiver that waits hears first.
    manager_.answer_last(caller);
    return true;
  });
}

void QueueVerbs::take(HoldId id, const Request& request, const Caller& caller) {
  if (const Ticket* ticket = queues_.ticket_of(id)) return send_delivery(caller, *ticket);
  // An earlier copy of the request may have left a lease, whose ticket has gone or never recorded the delivery.
  if (store_.repeated(id, HoldKind::kLease) != nullptr) store_.release(id);
  check_request_id(request.name);
  Queue& queue = open(caller, request.queue, KVS_ACCESS_READ);
  if (queue.note.is_group()) {
    throw Error(KVS_INVALID, "{:?} is a group; receive from a member, or route the group to a queue", queue.note.name);
  }
  queues_.attend(queue, id.owner, (request.flags & KVS_RECEIVE_ONCE) == 0);
  manager_.await(caller, queue, wait_of(request),
                 [=, this, wanted = std::string(request.name)](Queue& from, bool is_last) {
                   Ticket* ticket = nullptr;
                   while (!manager_.routing.is_routed(from) && (ticket = oldest_waiting(from, wanted)) != nullptr &&
                          queues_.turn_away(*ticket)) {
                     ticket = nullptr;
                   }
                   if (ticket == nullptr && !is_last) return false;
                   if (const Ticket* earlier = queues_.ticket_of(id)) {
                     send_delivery(caller, *earlier);
                   } else if (ticket != nullptr && is_wanted(id) && store_.holds.find(id) == nullptr) {
                     queues_.deliver(*ticket, id);
                     send_delivery(caller, *ticket);
                   } else {
                     caller.reply({});
                   }
                   return true;
                 });
}

void QueueVerbs::send_delivery(const Caller& caller, const Ticket& ticket) {
  const std::vector<Extent> extents = store_.extents(ticket.objects());
  const std::string info = encode(queues_.info_of(ticket));
  Reply reply{.extents = pack_extents(extents),
              .count = ticket.objects().size() / ticket.ranks(),
              .ranks = ticket.ranks(),
              .each = true,
              .keys = queues_.keys_of(ticket),
              .ticket = info};
  for (const NamespaceRecord* space : queues_.spaces_of(ticket)) reply.namespaces.push_back(as_bytes(space->name()));
  reply.namespaces.resize(ticket.ranks(), as_bytes(""));
  caller.reply(std::move(reply));
}

void QueueVerbs::ack(const Request& request, const Caller& caller) {
  const HoldId lease{request.session, request.target};
  sessions_.of(request).note_released(lease.id);
  if (Ticket* ticket = queues_.ticket_of(lease)) queues_.end(*ticket, KVS_TICKET_ACKNOWLEDGED);
  store_.holds.release(store_.get(lease, HoldKind::kLease));
  caller.reply({});
}

void QueueVerbs::outcome(const Request& request, const Caller& caller) {
  const Queue& queue = open(caller, request.queue, KVS_ACCESS_READ | KVS_ACCESS_WRITE);
  manager_.await(caller, queue, wait_of(request), [=, this, ticket = request.target](Queue& same, bool is_last) {
    const kvs_ticket_state state = queues_.state_of(same, ticket);
    const bool is_due = is_last || is_outcome(state) || state == KVS_TICKET_UNKNOWN;
    if (is_due) caller.reply({.state = state});
    return is_due;
  });
}

}  // namespace kvside

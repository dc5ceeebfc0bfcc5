#include "sidecar/handoff/peer_queue_verbs.h"

#include "base/size.h"

namespace kvside {

PeerQueueVerbs::PeerQueueVerbs(QueueManager& manager, Peers& peers, uint64_t arena_bytes)
    : manager_(manager),
      store_(peers.context.fetches.store),
      jobs_(peers.context.fetches.jobs),
      peers_(peers),
      arena_bytes_(arena_bytes) {
  peers.server.serve("forward", std::bind_front(&PeerQueueVerbs::forward, this));
  peers.server.serve("follow", std::bind_front(&PeerQueueVerbs::follow, this));
  peers.server.serve("recall", std::bind_front(&PeerQueueVerbs::recall, this));
}

// While the node drains, its queues are full to peers, who still hear what becomes of their tickets.
Queue& PeerQueueVerbs::queue_of(const Caller& caller) {
  if (!is_draining()) peers_.role.check_may_receive();
  Queue& queue = manager_.queues.get(caller.request().queue);
  check_access(manager_.queues.master_of(queue), KVS_ACCESS_WRITE, {"peer:" + address_of(caller).text()});
  return queue;
}

void PeerQueueVerbs::follow(const Request& request, const Caller& caller) {
  manager_.await(caller, queue_of(caller), answer_within(request),
                 [this, caller, id = request.owner, cursor = request.first, flags = request.flags,
                  wait = peers_.limits.wait(request.session)](Queue& queue, bool is_last) {
                   Reply news = manager_.queues.news(queue, id, cursor);
                   if (is_draining()) news.flags |= Queues::kFull | Queues::kDraining;
                   const bool is_due = is_last || news.flags != flags || !news.tickets.empty();
                   if (is_due) caller.reply(std::move(news));
                   return is_due;
                 });
}

void PeerQueueVerbs::recall(const Request& request, const Caller& caller) {
  manager_.queues.recall(queue_of(caller), request.indices);
  caller.reply({});
}

bool PeerQueueVerbs::answer_early(const Queue& queue, const TicketInfo& info, bool has_expired, const Caller& caller) {
  kvs_ticket_state state = manager_.queues.state_of(queue, info.id, info.path);
  if (state == KVS_TICKET_UNKNOWN && has_expired) state = KVS_TICKET_EXPIRED;
  if (state == KVS_TICKET_UNKNOWN && !queue.is_full() && !is_draining()) return false;
  const kvs_status status = state != KVS_TICKET_UNKNOWN ? KVS_OK : KVS_FULL;
  caller.reply({.status = status, .count = queue.length(), .state = state});
  return true;
}

// No room is kept during the pull. If it is gone by the end, the objects stay cached for the next offer.
void PeerQueueVerbs::forward(const Request& request, const Caller& caller) {
  const Time now = Clock::now();
  TicketInfo info;
  decode(request.ticket, info);
  check_ticket(request, info);
  const Queue& queue = queue_of(caller);
  if (request.target == 0 && answer_early(queue, info, request.peek, caller)) return;
  check_fits(request, info);
  const HoldId lease = request.target != 0 ? peers_.leases.renew(request, now)
                                           : peers_.pushes.pull_objects(caller, request.owner, now).id();
  jobs_.await(lease, 0, answer_within(request), [this, lease, caller, wait = peers_.limits.wait(request.session)] {
    if (jobs_.running(lease) != nullptr) return caller.reply({.status = KVS_RUNNING});
    try {
      finish(lease, caller.request(), caller);
    } catch (const Error& error) {
      caller.reply({.status = error.status(), .error = error.what()});
    }
    peers_.leases.end(lease);
  });
}

void PeerQueueVerbs::check_fits(const Request& request, const TicketInfo& info) const {
  if (!request.sizes.empty() && request.sizes.front() > arena_bytes_) {
    throw Error(KVS_INVALID, "a ticket of {} does not fit an arena of {}", format_size(request.sizes.front()),
                format_size(arena_bytes_));
  }
  if (const uint64_t limit = peers_.limits.bytes_max(); !request.sizes.empty() && request.sizes.front() > limit) {
    throw Error(KVS_INVALID, "a ticket of {} is past the --peer-limit of {}", format_size(request.sizes.front()),
                format_size(limit));
  }
  const size_t header = info.header.empty() ? 0 : 1, most = manager_.queues.max_objects();
  if (request.keys.size() * request.namespaces.size() + header <= most) return;
  std::set<std::string_view> keys;
  for (const kvs_bytes key : request.keys) keys.insert(as_view(key));
  if (const size_t objects = keys.size() * request.namespaces.size() + header; objects > most)
    throw Error(KVS_INVALID, "a ticket of {} objects is past the --max-objects of {}", objects, most);
}

// The answer leaves before the queue's next event does, so the peer never hears of a ticket that it thinks pending.
void PeerQueueVerbs::finish(HoldId lease, const Request& request, const Caller& caller) {
  TicketInfo info;
  decode(request.ticket, info);
  Queue& queue = manager_.queues.get(request.queue);
  if (answer_early(queue, info, request.peek, caller)) return;
  const Hold* pulled = store_.holds.find(lease);
  const size_t ranks = request.namespaces.size();
  if (pulled == nullptr || pulled->entries.size() != request.keys.size() * ranks ||
      std::ranges::count(pulled->entries, kNoSlot) != 0) {
    const kvs_status why = pulled != nullptr && pulled->shortfall != KVS_OK ? pulled->shortfall : KVS_PEER_FAILED;
    throw Error(why, "the pull of the ticket's objects failed: {}", status_name(why));
  }
  if (store_.is_any_flushed(pulled->entries)) throw Error(KVS_STALE, "the ticket's namespace was flushed meanwhile");
  Ticket& ticket = manager_.queues.admit(queue, info, request, pulled->entries);
  ticket.pull_us = std::max(ticket.note.arrived_us, pulled->started_us) - pulled->started_us;
  caller.reply({.count = queue.length(), .state = KVS_TICKET_WAITING});
}

}  // namespace kvside

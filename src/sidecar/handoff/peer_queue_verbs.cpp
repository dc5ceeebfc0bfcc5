#include "sidecar/handoff/peer_queue_verbs.h"

#include "base/size.h"
#include "sidecar/cluster/cluster.h"

namespace kvside {

PeerQueueVerbs::PeerQueueVerbs(QueueManager& manager, Store& store, Jobs& jobs, Peers& peers, uint64_t arena_bytes)
    : manager_(manager), store_(store), jobs_(jobs), peers_(peers), arena_bytes_(arena_bytes) {
  peers.on_request = [this](const Request& request, const Caller& caller) {
    using Verb = std::pair<std::string_view, void (PeerQueueVerbs::*)(const Request&, const Caller&)>;
    static constexpr auto kVerbs = std::to_array<Verb>({{"forward", &PeerQueueVerbs::forward},
                                                        {"follow", &PeerQueueVerbs::follow},
                                                        {"recall", &PeerQueueVerbs::recall}});
    const auto* verb = std::ranges::find(kVerbs, request.verb, &Verb::first);
    if (verb != kVerbs.end()) (this->*verb->second)(request, caller);
    return verb != kVerbs.end();
  };
  peers.cluster().on_drain_or_resume = [this] {
    for (const auto& [name, queue] : manager_.queues.all()) manager_.queues.changed.insert(name);
  };
}

bool PeerQueueVerbs::is_draining() const { return peers_.cluster().is_draining(); }

// While the node drains, its queues are full to peers, who still hear what becomes of their tickets.
Queue& PeerQueueVerbs::queue_of(const Request& request) {
  if (!is_draining()) peers_.check_may_receive();
  Queue& queue = manager_.queues.get(request.queue);
  check_access(manager_.queues.master_of(queue), KVS_ACCESS_WRITE,
               {"peer:" + peers_.push_handler().address_of(request).text()});
  return queue;
}

void PeerQueueVerbs::follow(const Request& request, const Caller& caller) {
  manager_.await(peers_.router(), caller, queue_of(request), answer_within(request),
                 [this, caller, id = request.owner, cursor = request.first, flags = request.flags,
                  wait = peers_.shared().peer_limits.wait(request.session)](Queue& queue, bool is_last) {
                   Reply news = manager_.queues.news(queue, id, cursor);
                   if (is_draining()) news.flags |= Queues::kFull | Queues::kDraining;
                   const bool is_due = is_last || news.flags != flags || !news.tickets.empty();
                   if (is_due) peers_.router().send(caller, std::move(news));
                   return is_due;
                 });
}

void PeerQueueVerbs::recall(const Request& request, const Caller& caller) {
  manager_.queues.recall(queue_of(request), request.indices);
  peers_.router().send(caller, {});
}

bool PeerQueueVerbs::answer_early(const Queue& queue, const TicketInfo& info, bool has_expired, const Caller& caller) {
  kvs_ticket_state state = manager_.queues.state_of(queue, info.id, info.path);
  if (state == KVS_TICKET_UNKNOWN && has_expired) state = KVS_TICKET_EXPIRED;
  if (state == KVS_TICKET_UNKNOWN && !queue.is_full() && !is_draining()) return false;
  const kvs_status status = state != KVS_TICKET_UNKNOWN ? KVS_OK : KVS_FULL;
  peers_.router().send(caller, {.status = status, .count = queue.length(), .state = state});
  return true;
}

// No room is kept during the pull. If it is gone by the end, the objects stay cached for the next offer.
void PeerQueueVerbs::forward(const Request& request, const Caller& caller) {
  const Time now = Clock::now();
  TicketInfo info;
  decode(request.ticket, info);
  check_ticket(request, info);
  const Queue& queue = queue_of(request);
  if (request.target == 0 && answer_early(queue, info, request.peek, caller)) return;
  check_fits(request, info);
  const HoldId lease = request.target != 0 ? peers_.peer_leases().renew(request, now) : start_pull(request, now);
  jobs_.await(lease, 0, answer_within(request),
              [this, lease, caller, frame = encode(request), wait = peers_.shared().peer_limits.wait(request.session)] {
                if (jobs_.running(lease) != nullptr) return peers_.router().send(caller, {.status = KVS_RUNNING});
                try {
                  Request same;
                  decode(frame, same);
                  finish(lease, same, caller);
                } catch (const Error& error) {
                  peers_.router().send(caller, {.status = error.status(), .error = error.what()});
                }
                peers_.peer_leases().end(lease);
              });
}

void PeerQueueVerbs::check_fits(const Request& request, const TicketInfo& info) const {
  if (!request.sizes.empty() && request.sizes.front() > arena_bytes_) {
    throw Error(KVS_INVALID, "a ticket of {} does not fit an arena of {}", format_size(request.sizes.front()),
                format_size(arena_bytes_));
  }
  if (const uint64_t limit = peers_.shared().peer_limits.bytes_max();
      !request.sizes.empty() && request.sizes.front() > limit) {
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

HoldId PeerQueueVerbs::start_pull(const Request& request, Time now) {
  jobs_.check_room();
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const Query query{spaces, request.keys, request.each, true};
  const std::shared_ptr<Link> link = peers_.push_handler().link_back(request, now);
  Hold& lease = peers_.peer_leases().grant(request, query, now);
  lease.started_us = unix_us();
  if (count_hits(lease.entries, spaces.size()) != request.keys.size()) {
    jobs_.start<Fetch>(lease, now, peers_.shared(), std::span(&link, 1), query, now, Millis(kTimeoutMsMax),
                       request.owner);
  }
  return lease.id();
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
  peers_.router().send(caller, {.count = queue.length(), .state = KVS_TICKET_WAITING});
}

}  // namespace kvside

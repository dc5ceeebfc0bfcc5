#include "sidecar/transfers/push_handler.h"

#include "sidecar/fetch/fetch.h"
#include "sidecar/transfers/layer_transfer.h"

namespace kvside {
namespace {

// The sender keeps the deadline. Here a push ends when that says so, or falls silent.
constexpr Millis kNoTimeout{kTimeoutMsMax};

}  // namespace

PushHandler::PushHandler(PeerContext& shared, Links& links, PeerLeases& peer_leases, const Role& role,
                         RequestServer& server)
    : shared_(shared),
      store_(shared.fetches.store),
      jobs_(shared.fetches.jobs),
      links_(links),
      peer_leases_(peer_leases) {
  server.serve("push", [this, &role](const Request& request, const Caller& caller) {
    // A node that drains says its role. Its objects may go to any node of the same role.
    request.role == role.name&& request.destination.empty() ? role.check_takes_work() : role.check_may_receive();
    push(request, caller, Clock::now());
  });
  server.serve("progress",
               [this](const Request& request, const Caller& caller) { progress(request, caller, Clock::now()); });
}

void PushHandler::push(const Request& request, const Caller& caller, Time now, std::optional<uint64_t> idle_us) {
  if (request.target != request.id) throw Error(KVS_INVALID, "a push has its own id as its target");
  request.destination.empty() ? (void)pull_objects(caller, 0, now, idle_us) : take_part(caller, now);
  progress(request, caller, now);
}

Hold& PushHandler::pull_objects(const Caller& caller, uint64_t ticket, Time now, std::optional<uint64_t> idle_us) {
  const Request& request = caller.request();
  jobs_.check_room();
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const Query query{spaces, request.keys, request.each, true};
  FetchSources sender{.peers = &shared_,
                      .links = {link_back(caller, now)},
                      .ticket = ticket,
                      .limits = &shared_.peer_limits,
                      .keys_sought = keys_per_slice(spaces.size()),
                      .idle_us = idle_us};
  Hold& lease = peer_leases_.grant(request, query, now);
  lease.started_us = unix_us();
  if (count_hits(lease.entries, spaces.size()) != request.keys.size())
    jobs_.start<Fetch>(lease, now, shared_.fetches, caller, query, std::move(sender), now + kNoTimeout);
  return lease;
}

void PushHandler::take_part(const Caller& caller, Time now) {
  const Request& request = caller.request();
  jobs_.check_room();
  Side asked;
  decode(request.destination, asked);
  check_side(asked, "the destination");
  const auto open = receives.find({std::string(asked.space), std::string(asked.receive)});
  if (open == receives.end()) {
    throw Error(KVS_NOT_FOUND, "no receive {:?} is open in the namespace {:?}", asked.receive, asked.space);
  }
  if (!request.namespaces.empty() &&
      FlushOrders::issued_ms(request.orders, 0) < shared_.orders.issued_ms(as_view(request.namespaces.front()))) {
    throw Error(KVS_STALE, "the objects are from before a cluster flush of their namespace");
  }
  // A push that does not fit is refused here, where it costs the receive nothing.
  Receive& receive = *open->second;
  Selection part = receive.admit(std::move(asked));
  Shape shape{request.layers, request.tensors, request.sizes};
  (void)part.check(match(shape, part.shape()));

  LinkRef link = link_back(caller, now);
  Hold& hold = add_task(store_.holds, jobs_, peer_leases_.grant(request, true, now));
  const auto pull = [&](Selection into) -> Task& {
    return jobs_.start<Pull>(hold, now, shared_, std::move(link),
                             Pull::Offer{{request.session, request.id}, std::move(shape), request.streamed},
                             std::move(into), now + kNoTimeout);
  };
  receive.take(std::move(part), pull);
  if (Job* job = jobs_.running(hold.id())) job->started_by = caller;
}

Address address_of(const Caller& caller) {
  Address address = peer_address(caller.request().address);
  if (address.host == "0.0.0.0" || address.host == "::") address.host = caller.host();
  return address;
}

LinkRef PushHandler::link_back(const Caller& caller, Time now) {
  if (LinkRef link = links_.find(caller.request().session)) return link;
  const Address address = address_of(caller);
  LinkRef link = links_.open(address, now);
  // This happens when two nodes listen on loopback, or when the sender has restarted and the link has not noticed yet.
  if (link->state() == Link::State::kUp || link->state() == Link::State::kSelf) {
    throw Error(KVS_PEER_FAILED, "another sidecar answers at {}", address.text());
  }
  return link;
}

void PushHandler::progress(const Request& request, const Caller& caller, Time now) {
  const HoldId id = peer_leases_.renew(request, now);
  jobs_.await(id, 0, answer_within(request),
              [this, caller, id, wait = shared_.peer_limits.wait(request.session)] { answer(caller, id); });
}

void PushHandler::answer(const Caller& caller, HoldId id) {
  const Hold* hold = store_.holds.find(id);
  if (hold == nullptr) return caller.reply({.status = KVS_NOT_FOUND, .error = "the push has expired"});
  if (jobs_.running(id) != nullptr) return caller.reply({.status = KVS_RUNNING});
  if (hold->outcome) return caller.reply({.shortfall = hold->outcome->status, .cause = hold->outcome->cause});
  std::string found;
  const size_t ranks = hold->about.ranks;
  for (size_t key = 0; key < hold->key_count(); ++key) {
    found.push_back(static_cast<char>(count_hits(std::span(hold->entries).subspan(key * ranks, ranks), ranks)));
  }
  caller.reply({.found = found, .shortfall = hold->shortfall});
}

}  // namespace kvside

#include "sidecar/verbs/transfer_verbs.h"

#include "sidecar/transfers/layer_transfer.h"
#include "sidecar/transfers/push.h"

namespace kvside {
namespace {

Side side_of(std::string_view encoded, std::string_view what) {
  Side side;
  decode(encoded, side);
  check_side(side, what);
  return side;
}

void on_progress(const NodeParts& node, const Request& request, const Caller& caller) {
  const HoldId id{request.session, request.target};
  // Whoever is told that there is no such task must not see it start later.
  if (Session& session = node.sessions.of(request); node.store.holds.find(id) == nullptr) session.note_released(id.id);
  node.jobs.await(id, request.at_least, bounded(request.timeout_ms),
                  [&node, id, caller] { send_task(caller, node.store.holds.find(id), caller.request().first); });
}

HoldId target_task(const NodeParts& node, const Request& request) {
  node.sessions.of(request);
  return node.store.get({request.session, request.target}, HoldKind::kTask).id();
}

void on_ready(const NodeParts& node, const Request& request, const Caller& caller) {
  if (Job* job = node.jobs.running(target_task(node, request))) job->ready(request.layers);
  caller.reply({});
}

void on_cancel(const NodeParts& node, const Request& request, const Caller& caller) {
  node.jobs.cancel(target_task(node, request), Clock::now());
  caller.reply({});
}

}  // namespace

TransferVerbs::TransferVerbs(const NodeParts& node, Reactor& reactor, std::span<char> arena)
    : store_(node.store),
      jobs_(node.jobs),
      sessions_(node.sessions),
      verifier_(node.fetches.verifier),
      peers_(node.peers),
      copier_(reactor, arena, node.jobs) {
  const auto add = [&](std::string_view verb, void (TransferVerbs::*start)(HoldId, const Request&, Time)) {
    node.server.serve(verb, [this, start](const Request& request, const Caller& caller) {
      const HoldId id = sessions_.new_hold(request);
      if (store_.repeated(id, HoldKind::kTask) == nullptr) (this->*start)(id, request, Clock::now());
      reply(id, caller);
    });
  };
  add("transfer", &TransferVerbs::transfer);
  add("receive", &TransferVerbs::receive);
  node.server.serve("push", [this](const Request& /*request*/, const Caller& caller) { caller.finish(push(caller)); });
  add("link", &TransferVerbs::link);
  add("unlink", &TransferVerbs::unlink);
  serve(node, "progress", on_progress);
  serve(node, "ready", on_ready);
  serve(node, "cancel", on_cancel);
}

void TransferVerbs::reply(HoldId task, const Caller& caller) {
  Hold& hold = store_.get(task, HoldKind::kTask);
  hold.verb = caller.request().verb;
  if (Job* job = jobs_.running(task)) job->started_by = caller;
  send_task(caller, &hold, 0);
}

void TransferVerbs::transfer(HoldId id, const Request& request, Time now) {
  const Side from = side_of(request.source, "the source"), to = side_of(request.destination, "the destination");
  if (!from.peer.empty() && !to.peer.empty()) throw Error(KVS_INVALID, "one side of a transfer must be on this node");
  if (!to.peer.empty()) return push_side(id, from, to, request, now);
  if (request.streamed) throw Error(KVS_INVALID, "only a push can be streamed");
  if (from.peer.empty()) return copy(id, from, to, now, now + time_for(request));

  peers().role.check_may_receive();
  Selection destination(store_, id.owner, to, Selection::Use::kDestination);
  LinkRef link = peers().links.reach(peer_address(from.peer), now);
  jobs_.start<Pull>(add_task(store_.holds, jobs_, id), now, peers().context, std::move(link),
                    Pull::Side{std::string(request.source), std::string(from.space)}, std::move(destination),
                    now + time_for(request));
}

void TransferVerbs::copy(HoldId id, const Side& from, const Side& to, Time now, Time deadline) {
  Selection source(store_, id.owner, from, Selection::Use::kSource);
  Selection destination(store_, id.owner, to, Selection::Use::kDestination);
  const Cut cut = match(source.shape(), destination.shape());
  (void)source.check(cut);
  (void)destination.check(cut);
  if (source.shares_layers(destination) && overlap(source.footprint(), destination.footprint())) {
    throw Error(KVS_INVALID, "the source and the destination have bytes in common");
  }
  jobs_.start<LocalCopy>(add_task(store_.holds, jobs_, id), now, copier_, verifier_, std::move(source),
                         std::move(destination), deadline);
}

void TransferVerbs::push_side(HoldId id, const Side& from, const Side& to, const Request& request, Time now) {
  if (to.receive.empty()) throw Error(KVS_INVALID, "a destination at a peer is the name of a receive task");
  peers().role.check_may_send();
  Selection source(store_, id.owner, from, Selection::Use::kSource);
  if (request.streamed && !source.is_cache()) throw Error(KVS_INVALID, "only a cache has layers to stream");
  Shape shape = source.shape();
  check_stored(shape);
  const std::string address = peers().address();
  // Stored objects show the last cluster flush that they are from after. A lease may hold some from before.
  std::vector<kvs_bytes> spaces, orders;
  if (std::ranges::any_of(source.pinned(), [&](Slot slot) { return store_.objects[slot].state != State::kReserved; })) {
    spaces = {as_bytes(source.space().name())};
    if (source.space().state == State::kLive) orders = peers().orders.of(spaces);
  }
  std::string ask = encode(Request{.verb = "push",
                                   .namespaces = std::move(spaces),
                                   .sizes = std::move(shape.sizes),
                                   .destination = request.destination,
                                   .address = address,
                                   .streamed = request.streamed,
                                   .layers = shape.layers,
                                   .tensors = shape.tensors,
                                   .orders = std::move(orders)});
  LinkRef link = peers().links.reach(peer_address(to.peer), now);
  const size_t items = source.items();
  jobs_.start<Push>(add_task(store_.holds, jobs_, id), now, peers().leases, std::move(link), std::move(ask),
                    std::move(source), items, now + time_for(request));
}

Sliced TransferVerbs::push(Caller caller) {
  const Request& request = caller.request();
  const HoldId id = sessions_.new_hold(request);
  if (store_.repeated(id, HoldKind::kTask) != nullptr) co_return reply(id, caller);
  if (request.peers.size() != 1) throw Error(KVS_INVALID, "push takes one peer");
  peers().role.check_may_send();
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const std::string address = peers().address();
  Request ask{
      .verb = "push", .namespaces = request.namespaces, .keys = request.keys, .each = request.each, .address = address};
  for (const NamespaceId space : spaces) ask.layouts.push_back(as_bytes(store_.namespaces[space].layout()));
  std::string encoded = encode(ask);
  const Query query{spaces, request.keys, request.each, true};
  PinnedEntries entries(store_.holds);
  while (store_.lock_slice(query, entries)) co_await kNextSlice;
  if (store_.repeated(sessions_.new_hold(request), HoldKind::kTask) == nullptr) {
    const Time now = Clock::now();
    LinkRef link = peers().links.reach(addresses_of(request).front(), now);
    jobs_.check_room();
    jobs_.start<Push>(store_.add(id, HoldKind::kTask, entries, 1, false, unix_ms()), now, peers().leases,
                      std::move(link), std::move(encoded), std::nullopt, request.keys.size(), now + time_for(request));
  }
  reply(id, caller);
}

void TransferVerbs::receive(HoldId id, const Request& request, Time now) {
  check_name(request.name, "a receive");
  if (request.streamed) throw Error(KVS_INVALID, "only a push can be streamed");
  peers().role.check_may_receive();
  Selection whole(store_, id.owner, side_of(request.destination, "the destination"), Selection::Use::kDestination);
  Receive::Open::key_type name{whole.space().name(), request.name};
  if (peers().pushes.receives.contains(name)) throw Error(KVS_EXISTS, "a receive {:?} is open already", request.name);
  jobs_.start<Receive>(add_task(store_.holds, jobs_, id), now, store_, jobs_, peers().pushes.receives, std::move(name),
                       std::string(request.destination), std::move(whole), now + time_for(request));
}

std::vector<Address> TransferVerbs::addresses_of(const Request& request) {
  peers();
  check_peer_count(request.peers.size());
  std::vector<Address> addresses;
  for (const kvs_bytes peer : request.peers) addresses.push_back(peer_address(as_view(peer)));
  return addresses;
}

void TransferVerbs::link(HoldId id, const Request& request, Time now) {
  std::vector<Address> addresses = addresses_of(request);
  jobs_.start<Linking>(add_task(store_.holds, jobs_, id), now, peers().links, std::move(addresses),
                       now + time_for(request));
}

void TransferVerbs::unlink(HoldId id, const Request& request, Time now) {
  std::vector<Address> addresses = addresses_of(request);
  jobs_.start<Unlinking>(add_task(store_.holds, jobs_, id), now, peers().links, std::move(addresses), request.force,
                         now + time_for(request));
}

}  // namespace kvside

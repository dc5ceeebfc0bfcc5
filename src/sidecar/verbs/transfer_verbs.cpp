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

}  // namespace

kvs_cache_layout cache_layout(const Request& request) {
  if (request.namespaces.size() != 1) throw Error(KVS_INVALID, "cache takes one namespace");
  check_name(request.name, "a cache");
  const auto within = [](uint64_t count, uint64_t most, std::string_view what) {
    if (count - 1 < most) return count;
    throw Error(count == 0 ? KVS_INVALID : KVS_LIMIT, "a cache has 1 to {} {}, not {}", most, what, count);
  };
  return {.layers = static_cast<uint32_t>(within(request.layers, KVS_LAYERS_MAX, "layers")),
          .tensors = static_cast<uint32_t>(within(request.tensors, KVS_TENSORS_MAX, "tensors in a layer")),
          .blocks = within(request.blocks, UINT32_MAX, "blocks"),
          .block_bytes = within(request.block_bytes, INT64_MAX, "bytes in a block")};
}

TransferVerbs::TransferVerbs(Reactor& reactor, std::span<char> arena, Store& store, Jobs& jobs, Verifier& verifier,
                             Peers* peers)
    : store_(store), jobs_(jobs), verifier_(verifier), peers_(peers), copier_(reactor, arena, jobs) {}

void TransferVerbs::transfer(HoldId id, const Request& request, Time now) {
  const Side from = side_of(request.source, "the source"), to = side_of(request.destination, "the destination");
  if (!from.peer.empty() && !to.peer.empty()) throw Error(KVS_INVALID, "one side of a transfer must be on this node");
  if (!to.peer.empty()) return push_side(id, from, to, request, now);
  if (request.streamed) throw Error(KVS_INVALID, "only a push can be streamed");
  if (from.peer.empty()) return copy(id, from, to, now, now + time_for(request));

  peers().check_may_receive();
  Selection destination(store_, id.owner, to, Selection::Use::kDestination);
  std::shared_ptr<Link> link = peers().links().reach(peer_address(from.peer), now);
  jobs_.start<Pull>(add_task(store_.holds, jobs_, id), now, peers().shared(), std::move(link),
                    std::string(request.source), std::move(destination), now + time_for(request));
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
  peers().check_may_send();
  Selection source(store_, id.owner, from, Selection::Use::kSource);
  if (request.streamed && !source.is_cache()) throw Error(KVS_INVALID, "only a cache has layers to stream");
  Shape shape = source.shape();
  check_stored(shape);
  const std::string address = peers().address();
  // Stored objects show the last cluster flush that they are from after. A lease may hold some from before.
  std::vector<kvs_bytes> spaces, orders;
  if (std::ranges::any_of(source.pinned(), [&](Slot slot) { return store_.objects[slot].state != State::kReserved; })) {
    spaces = {as_bytes(source.space().name())};
    if (source.space().state == State::kLive) orders = peers().orders().of(spaces);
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
  std::shared_ptr<Link> link = peers().links().reach(peer_address(to.peer), now);
  const size_t items = source.items();
  jobs_.start<Push>(add_task(store_.holds, jobs_, id), now, peers().peer_leases(), std::move(link), std::move(ask),
                    std::move(source), items, now + time_for(request));
}

void TransferVerbs::push(HoldId id, const Request& request, Time now) {
  if (request.peers.size() != 1) throw Error(KVS_INVALID, "push takes one peer");
  peers().check_may_send();
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const std::string address = peers().address();
  Request ask{
      .verb = "push", .namespaces = request.namespaces, .keys = request.keys, .each = request.each, .address = address};
  for (const NamespaceId space : spaces) ask.layouts.push_back(as_bytes(store_.namespaces[space].layout()));
  std::shared_ptr<Link> link = peers().links().reach(addresses_of(request).front(), now);
  Hold& hold = add_task(store_.holds, jobs_, id, store_.find({spaces, request.keys, request.each}));
  jobs_.start<Push>(hold, now, peers().peer_leases(), std::move(link), encode(ask), std::nullopt, request.keys.size(),
                    now + time_for(request));
}

void TransferVerbs::ready(HoldId task, uint64_t layers) {
  Job* job = jobs_.running(task);
  if (job != nullptr) job->ready(layers);
}

void TransferVerbs::receive(HoldId id, const Request& request, Time now) {
  check_name(request.name, "a receive");
  if (request.streamed) throw Error(KVS_INVALID, "only a push can be streamed");
  peers().check_may_receive();
  Selection whole(store_, id.owner, side_of(request.destination, "the destination"), Selection::Use::kDestination);
  Receive::Open::key_type name{whole.space().name(), request.name};
  if (peers().receives().contains(name)) throw Error(KVS_EXISTS, "a receive {:?} is open already", request.name);
  jobs_.start<Receive>(add_task(store_.holds, jobs_, id), now, store_, jobs_, peers().receives(), std::move(name),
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
  jobs_.start<Linking>(add_task(store_.holds, jobs_, id), now, peers().links(), std::move(addresses),
                       now + time_for(request));
}

void TransferVerbs::unlink(HoldId id, const Request& request, Time now) {
  std::vector<Address> addresses = addresses_of(request);
  jobs_.start<Unlinking>(add_task(store_.holds, jobs_, id), now, peers().links(), std::move(addresses), request.force,
                         now + time_for(request));
}

}  // namespace kvside

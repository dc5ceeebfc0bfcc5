#include "sidecar/transfers/peer_leases.h"

#include "shm/hash.h"
#include "sidecar/fetch/fetch.h"

namespace kvside {
namespace {

constexpr size_t kLeasesMax = 16384, kWaitingAsksMax = 8;
constexpr uint64_t kLifeMsDefault = 3000, kLifeMsMax = 60'000;
constexpr Millis kExpiryInterval{100};

}  // namespace

Millis lease_life(const Request& request) {
  return Millis(request.timeout_ms == 0 ? kLifeMsDefault : std::min(request.timeout_ms, kLifeMsMax));
}

PeerLeases::PeerLeases(PeerContext& context, const Links& links, const Role& role, Reactor& reactor,
                       RequestServer& server)
    : fetches_(context.fetches),
      store_(fetches_.store),
      engine_(context.engine),
      jobs_(fetches_.jobs),
      links_(links),
      peer_limits_(context.peer_limits),
      orders_(context.orders),
      own_(context.incarnation | kPeerOwner),
      expiry_(reactor.timers, [this](Time now) { end_expired(now); }) {
  server.serve("lock", [this](const Request& request, const Caller& caller) {
    check_counts(0, std::max<size_t>(request.namespaces.size(), 1));
    if (request.target == 0) return lock(request, caller, Clock::now());
    Reply reply = lock_ticket(request, Clock::now());
    orders_.tell(request.namespaces, reply);
    if (!fault("peer.lock")) caller.reply(std::move(reply));
  });
  server.serve("open", [this, &role](const Request& request, const Caller& caller) {
    role.check_may_send();
    check_counts(0, std::max<size_t>(request.namespaces.size(), 1));
    open(request, caller, Clock::now());
  });
  server.serve("verify", [this](const Request& request, const Caller& caller) {
    verifier().check_reported(suspects_of(store_.get(renew(request, Clock::now()), HoldKind::kLease), request));
    caller.reply({});
  });
  server.serve("renew", [this](const Request& request, const Caller& caller) {
    renew(request, Clock::now());
    caller.reply({});
  });
  server.serve("unlock", [this](const Request& request, const Caller& caller) {
    fault("peer.unlock");
    end(renew(request, Clock::now()));
    caller.reply({});
  });
}

HoldId PeerLeases::grant(const Request& request, bool is_push, Time now) {
  const HoldId id{request.session | kPeerOwner, request.id};
  if (leases_.size() >= kLeasesMax) throw Error(KVS_LIMIT, "peers are at their limit of {} leases", kLeasesMax);
  if (id.owner == own_ || leases_.contains(id)) throw Error(KVS_INVALID, "the id {} is in use", id.id);
  peer_limits_.open(id, is_push);
  leases_.try_emplace(id, Export{now + lease_life(request), request.session});
  expiry_.run_by(now + kExpiryInterval);
  return id;
}

Hold& PeerLeases::grant(const Request& request, const Query& pushed, Time now) {
  const HoldId id = grant(request, true, now);
  // A fetch holds what lies past a gap too.
  const std::vector<Slot> found =
      store_.find(Query{pushed.spaces, pushed.keys, true}.part(0, keys_per_slice(pushed.spaces.size())));
  charge(id, found);
  PinnedEntries entries(store_.holds);
  store_.lock_slice(pushed, entries);
  entries.fill_with_misses(pushed.keys.size() * pushed.spaces.size());
  return store_.add(id, HoldKind::kLease, entries, pushed.spaces.size(), pushed.each, unix_ms());
}

void PeerLeases::charge(HoldId lease, std::span<const Slot> slots) {
  if (peer_limits_.pin(lease, slots) == slots.size()) return;
  end(lease);
  throw peer_limits_.past_bytes();
}

size_t PeerLeases::charge_leading(HoldId lease, std::span<const Slot> slots, size_t ranks) {
  const size_t keys = peer_limits_.pin(lease, slots) / ranks;
  if (keys * ranks == slots.size() || count_hits(slots.first(keys * ranks), 1) != 0) return keys;
  end(lease);
  throw peer_limits_.past_bytes();
}

HoldId PeerLeases::renew(const Request& request, Time now) {
  const auto found = leases_.find({request.session | kPeerOwner, request.target});
  if (found == leases_.end() || found->first.owner == own_) {
    throw Error(KVS_NOT_FOUND, "there is no lease {}", request.target);
  }
  found->second.expiry = now + lease_life(request);
  return found->first;
}

void PeerLeases::lock(const Request& request, const Caller& caller, Time now) {
  const std::vector<NamespaceId> spaces = store_.find_spaces(request);
  Query query{spaces, request.keys, request.each, request.peek, true};
  const std::vector<Slot> found = store_.find(query);
  const bool reads_disk =
      request.each && !jobs_.is_full() && std::ranges::count(spaces, kNoNamespace) == 0 && fetches_.can_use_disk(query);
  // Most asks find nothing. Those take no lease, and are no event for eviction.
  if (count_hits(found, 1) == 0 && !reads_disk) {
    Reply miss;
    orders_.tell(request.namespaces, miss);
    if (!fault("peer.lock")) caller.reply(std::move(miss));
    return;
  }

  const HoldId id = grant(request, false, now);
  query.keys = query.keys.first(charge_leading(id, found, spaces.size()));
  Hold& lease = store_.lock(id, query, unix_ms());
  const bool is_cut = query.keys.size() < request.keys.size();
  if (reads_disk) {
    // The fetch peeks, since a peer's lock is not a hit of this node's clients.
    jobs_.start<Fetch>(lease, now, fetches_, caller, Query{spaces, query.keys, true, true},
                       FetchSources{.disk = true, .limits = &peer_limits_}, now + answer_within(request));
  }
  jobs_.await(id, 0, lease_life(request), [this, id, caller, spaces, is_cut] {
    const Hold* held = store_.holds.find(id);
    if (fault("peer.lock")) return;
    if (held == nullptr || !std::ranges::all_of(spaces, [&](NamespaceId space) {
          return space == kNoNamespace || store_.namespaces.is_live(space);
        })) {
      end(id);
      return caller.reply({});
    }
    jobs_.cancel(id, Clock::now());
    std::vector<kvs_bytes> layouts;
    for (const NamespaceId space : spaces) {
      layouts.push_back(space == kNoNamespace ? kvs_bytes{} : as_bytes(store_.namespaces[space].layout()));
    }
    Reply reply{.layouts = std::move(layouts),
                .count = held->key_count(),
                .ranks = held->about.ranks,
                .shortfall = is_cut ? KVS_LIMIT : held->shortfall};
    describe(held->entries, reply);
    attach_data(caller.request(), reply);
    orders_.tell(caller.request().namespaces, reply);
    if (reply.extents.empty()) end(id);
    caller.reply(reply);
  });
}

Reply PeerLeases::lock_ticket(const Request& request, Time now) {
  const Hold& ticket = store_.get({kNodeOwner, request.target}, HoldKind::kTicket);
  const size_t ranks = ticket.about.ranks, keys = (ticket.entries.size() - 1) / ranks;
  std::vector<Slot> entries;
  for (const uint64_t key : request.indices) {
    if (key >= keys || request.indices.size() > keys) throw Error(KVS_INVALID, "the ticket has only {} keys", keys);
    std::copy_n(&ticket.entries[key * ranks], ranks, std::back_inserter(entries));
  }
  const HoldId id = grant(request, false, now);
  const size_t count = charge_leading(id, entries, ranks);
  entries.resize(count * ranks);
  Reply reply{.count = count, .ranks = ranks, .shortfall = count < request.indices.size() ? KVS_LIMIT : KVS_OK};
  describe(store_.lease(id, std::move(entries), ranks, unix_ms()).entries, reply);
  attach_data(request, reply);
  return reply;
}

void PeerLeases::describe(std::span<const Slot> slots, Reply& reply) {
  extents_ = store_.extents(slots);
  reply.extents = pack_extents(extents_);
  ttls_.clear();
  for (size_t entry = 0; entry < extents_.size(); ++entry) {
    const uint32_t ttl = slots[entry] != kNoSlot ? store_.objects.ttl_seconds(slots[entry]) : 0;
    if (ttl == 0) continue;
    ttls_.resize(entry);
    ttls_.push_back(ttl);
  }
  reply.ttls = {reinterpret_cast<const char*>(ttls_.data()), ttls_.size() * sizeof(uint32_t)};
}

void PeerLeases::attach_data(const Request& request, Reply& reply) {
  uint64_t bytes = 0;
  for (const Extent& extent : extents_) bytes += extent.size;
  if (bytes > std::min(request.data_bytes, kReplyDataBytesMax) || engine_.settings().devices.is_one_sided_only())
    return;
  data_.clear();
  for (const Extent& extent : extents_) data_.append(engine_.settings().arena.data() + extent.offset, extent.size);
  reply.data = data_;
  count_served(request.session, bytes, false);
}

void PeerLeases::count_served(uint64_t reader, uint64_t bytes, bool is_one_sided) {
  bytes_served_ += bytes;
  if (const auto link = links_.find(reader)) link->served.add(bytes, is_one_sided);
}

HoldId PeerLeases::start_open(const Request& request, Time now) {
  Side side;
  decode(request.source, side);
  Selection source(store_, 0, side, Selection::Use::kSource);
  if (!source.is_cache()) jobs_.check_room();
  const HoldId id = grant(request, false, now);
  // A cache is held by its session anyway, and has no checksum.
  if (!source.is_cache()) {
    charge(id, source.pinned());
    jobs_.start<Verification>(add_task(store_.holds, jobs_, id, {source.pinned().begin(), source.pinned().end()}), now,
                              verifier());
  }
  leases_.at(id).side.emplace(std::move(source));
  return id;
}

void PeerLeases::open(const Request& request, const Caller& caller, Time now) {
  fault("peer.open");
  auto wait = peer_limits_.wait(request.session);
  const HoldId id = request.target != 0 ? renew(request, now) : start_open(request, now);
  if (request.target == 0) leases_.at(id).opened_by = caller;
  jobs_.await(id, 0, answer_within(request), [this, id, caller, wait = std::move(wait)] {
    if (jobs_.running(id) != nullptr) return caller.reply({.status = KVS_RUNNING});
    const auto lease = leases_.find(id);
    const Selection* side = lease != leases_.end() && lease->second.side ? &*lease->second.side : nullptr;
    if (side == nullptr) return caller.reply({.status = KVS_NOT_FOUND, .error = "the side is no longer open"});
    if (const Hold* check = store_.holds.find(id);
        check != nullptr && check->outcome && check->outcome->status != KVS_OK) {
      end(id);
      return caller.reply({.status = KVS_CORRUPT, .error = kSourceIsDamaged});
    }
    if (!side->pinned().empty() && side->space().state != State::kLive) {
      end(id);
      return caller.reply({.status = KVS_NOT_FOUND, .error = "the namespace has been flushed"});
    }
    Shape shape = side->shape();
    Reply reply{.layers = shape.layers, .tensors = shape.tensors, .sizes = std::move(shape.sizes)};
    orders_.tell(caller.request().namespaces, reply);
    caller.reply(std::move(reply));
  });
}

void PeerLeases::offer(uint64_t push, uint64_t reader, Selection source, uint64_t layers_ready) {
  leases_.try_emplace({own_, push}, Export{Time::max(), reader, false, std::move(source), layers_ready});
}

void PeerLeases::ready(uint64_t push, uint64_t layers) {
  const auto found = leases_.find({own_, push});
  if (found == leases_.end()) return;
  found->second.layers_ready = layers;
  for (payload::Asked& ask : std::exchange(found->second.waiting, {})) serve(std::move(ask));
}

void PeerLeases::serve(payload::Asked ask) {
  const std::optional<ReadRequest> read_request = ReadRequest::unpack(ask.read_request);
  const auto found =
      read_request ? leases_.find({read_request->lease.owner | kPeerOwner, read_request->lease.id}) : leases_.end();
  if (fault("serve.asked") || found == leases_.end()) return engine_.refuse(ask);
  auto& [id, lease] = *found;
  if (lease.side && std::ranges::max(read_request->entries) >= lease.layers_ready) {
    const bool may_wait = lease.layers_ready < KVS_LAYERS_MAX && read_request->entries.size() <= KVS_LAYERS_MAX &&
                          lease.waiting.size() < kWaitingAsksMax;
    return may_wait ? lease.waiting.push_back(std::move(ask)) : engine_.refuse(ask);
  }
  std::vector<payload::Range> ranges;
  try {
    ranges = lease.side ? ranges_of(*lease.side, *read_request) : ranges_of(id, *read_request);
  } catch (const Error& error) {
    log(Level::kDebug, "refused a read: {}", error.what());
    return engine_.refuse(ask);
  }
  count_served(lease.reader, payload::total_bytes(ranges), ask.is_one_sided);
  lease.was_read = true;
  engine_.serve(ask, lease.reader, hash_value(id, 0), std::move(ranges));
}

std::vector<payload::Range> PeerLeases::ranges_of(HoldId lease, const ReadRequest& read_request) {
  const std::vector<Slot>& slots = store_.get(lease, HoldKind::kLease).entries;
  std::vector<payload::Range> ranges;
  for (const uint32_t entry : read_request.entries) {
    if (entry >= slots.size() || slots[entry] == kNoSlot) throw Error(KVS_INVALID, "the lease has no entry {}", entry);
    // A batch usually lies in one piece, which the kernel then sends with no copy.
    add_range(ranges, store_.objects[slots[entry]].offset, store_.objects[slots[entry]].size);
  }
  return ranges;
}

std::vector<payload::Range> PeerLeases::ranges_of(const Selection& side, const ReadRequest& read_request) {
  if (side.check(read_request.cut) * read_request.entries.size() > 2 * KVS_RANGES_MAX)
    throw Error(KVS_LIMIT, "too many ranges");
  std::vector<payload::Range> ranges;
  for (const uint32_t layer : read_request.entries) {
    if (layer >= read_request.cut.layers) throw Error(KVS_INVALID, "the lease has no layer {}", layer);
    side.append(read_request.cut, layer, ranges);
  }
  return ranges;
}

void PeerLeases::end(HoldId id) {
  const auto lease = leases_.extract(id);
  if (!lease) return;
  if (lease.mapped().was_read) engine_.stop_serving(hash_value(id, 0));
  for (const payload::Asked& ask : lease.mapped().waiting) engine_.refuse(ask);
  store_.release(id);
  peer_limits_.close(id);
}

void PeerLeases::end_expired(Time now) {
  std::vector<HoldId> expired;
  for (const auto& [id, lease] : leases_) {
    if (now >= lease.expiry) expired.push_back(id);
  }
  for (const HoldId id : expired) end(id);
  if (!leases_.empty()) expiry_.run_by(now + kExpiryInterval);
}

}  // namespace kvside

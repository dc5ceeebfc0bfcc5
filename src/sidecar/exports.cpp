#include "sidecar/exports.h"

#include "shm/hash.h"
#include "sidecar/ticket.h"

namespace kvside {
namespace {

constexpr size_t kLeasesMax = 16384;
constexpr uint64_t kLifeMsDefault = 3000, kLifeMsMax = 60'000;
constexpr Millis kExpiryInterval{100};

Time expiry(const Request& request, Time now) {
  return now + Millis(request.timeout_ms == 0 ? kLifeMsDefault : std::min(request.timeout_ms, kLifeMsMax));
}

}  // namespace

void Exports::handle(const Request& request, const Caller& caller, Router& router, Time now) {
  const uint64_t owner = request.session | kPeerOwner;
  if (request.verb == "hello") {
    if (fault("peer.hello")) return;
    router.send(caller, {.version = negotiate(request), .ucx_port = engine_.port()});
  } else if (request.verb == "ping") {
    router.send(caller, {});
  } else if (request.verb == "lock") {
    const Reply reply = lock({owner, request.id}, request, now);
    if (!fault("peer.lock")) router.send(caller, reply);
  } else if (request.verb == "result") {
    const Hold& lease = store_.get({owner, request.target}, HoldKind::kLease);
    leases_.at(lease.id()).expiry = expiry(request, now);
    router.send(caller, describe(lease, request.first));
  } else if (request.verb == "unlock") {
    fault("peer.unlock");
    end(store_.get({owner, request.target}, HoldKind::kLease).id());
    router.send(caller, {});
  } else {
    throw Error(KVS_INVALID, "a peer cannot ask for {:?}", request.verb.substr(0, kVerbBytesShown));
  }
}

Reply Exports::lock(HoldId id, const Request& request, Time now) {
  check_query(request);
  if (leases_.size() >= kLeasesMax) throw Error(KVS_LIMIT, "peers are at their limit of {} leases", kLeasesMax);
  std::vector<NamespaceId> spaces;
  std::vector<kvs_bytes> layouts;
  for (size_t rank = 0; rank < request.namespaces.size(); ++rank) {
    spaces.push_back(store_.namespaces.find(as_view(request.namespaces[rank]), request.layout(rank)));
    layouts.push_back(spaces.back() == kNoNamespace ? kvs_bytes{}
                                                    : as_bytes(store_.namespaces[spaces.back()].layout()));
  }
  // Most asks find nothing. Those take no lease, and are no event for eviction.
  const Query query{spaces, request.keys, request.each, request.peek};
  if (!leases_.contains(id) && count_hits(store_.find(query), 1) == 0) return {};

  Reply reply = describe(store_.lock(id, query, unix_ms()), 0);
  leases_[id].expiry = expiry(request, now);
  reply.layouts = std::move(layouts);
  return reply;
}

Reply Exports::describe(const Hold& lease, uint64_t first) {
  extents_ = store_.extents(std::span(lease.entries).subspan(std::min(first, lease.key_count()) * lease.about.ranks));
  return {.extents = pack_extents(extents_), .count = lease.key_count(), .ranks = lease.about.ranks};
}

void Exports::serve(ucx::Asked ask) {
  const std::optional<Ticket> ticket = Ticket::unpack(ask.ticket);
  const Hold* lease = ticket ? store_.holds.find({ticket->lease.owner | kPeerOwner, ticket->lease.id}) : nullptr;
  if (fault("serve.asked") || lease == nullptr) return engine_.refuse(ask);
  std::vector<ucx::Range> ranges;
  uint64_t bytes = 0;
  for (const uint32_t entry : ticket->entries) {
    if (entry >= lease->entries.size() || lease->entries[entry] == kNoSlot) return engine_.refuse(ask);
    const ObjectRecord& object = store_.objects[lease->entries[entry]];
    // A batch usually lies in one piece, and then its small objects need no packing.
    if (ranges.empty() || ranges.back().offset + ranges.back().size != object.offset) ranges.push_back({object.offset});
    ranges.back().size += object.size;
    bytes += object.size;
  }
  bytes_served_ += bytes;
  leases_.at(lease->id()).was_read = true;
  engine_.serve(std::move(ask), hash_value(lease->id(), 0), std::move(ranges));
}

void Exports::end(HoldId id) {
  if (leases_.extract(id).mapped().was_read) engine_.stop_serving(hash_value(id, 0));
  store_.release(id);
}

Time Exports::tick(Time now) {
  if (now >= next_check_) {
    next_check_ = now + kExpiryInterval;
    for (auto next = leases_.begin(); next != leases_.end();) {
      if (const auto& [id, lease] = *next++; now >= lease.expiry) end(id);
    }
  }
  return leases_.empty() ? Time::max() : next_check_;
}

}  // namespace kvside

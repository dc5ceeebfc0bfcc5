// The verbs that read: they make leases, and end them.
#include "sidecar/fetch/fetch.h"
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

bool takes_slices(const Request& query) { return query.keys.size() * query.namespaces.size() > kEntriesPerSlice; }

// Only while the lease's fetch runs.
std::optional<size_t> final_keys_of(const NodeParts& node, HoldId lease) {
  const Job* fetch = node.jobs.running(lease);
  return fetch != nullptr ? std::optional(fetch->final_items()) : std::nullopt;
}

// The entries that a reply has: those of the final keys from `first_key` on, without the misses at the end.
std::pair<size_t, size_t> entries_to_send(const NodeParts& node, const Hold& lease, uint64_t first_key) {
  const size_t final_keys = final_keys_of(node, lease.id()).value_or(lease.key_count());
  const size_t first = std::min(first_key, final_keys) * lease.about.ranks;
  size_t end = final_keys * lease.about.ranks;
  while (end > first && lease.entries[end - 1] == kNoSlot) --end;
  return {first, end};
}

Sliced send_lease(const NodeParts& node, HoldId id, uint64_t first_key, Caller caller) {
  const Hold* lease = &node.store.get(id, HoldKind::kLease);
  std::pair<size_t, size_t> range = entries_to_send(node, *lease, first_key);
  if (range.second - range.first > kEntriesPerSlice) {
    co_await kNextSlice;
    lease = &node.store.get(id, HoldKind::kLease);
    range = entries_to_send(node, *lease, first_key);
  }
  const std::optional<size_t> running = final_keys_of(node, id);
  const size_t size = lease->entries.size();
  std::string frame = caller.begin_reply({.status = static_cast<uint64_t>(running ? KVS_RUNNING : KVS_OK),
                                          .count = running.value_or(lease->key_count()),
                                          .ranks = lease->about.ranks,
                                          .each = lease->about.unchained != 0,
                                          .shortfall = static_cast<uint64_t>(running ? KVS_OK : lease->shortfall)},
                                         range.second - range.first);
  for (size_t first = range.first; first < range.second; first += kEntriesPerSlice) {
    if (first != range.first) {
      co_await kNextSlice;
      lease = &node.store.get(id, HoldKind::kLease);
      if (lease->entries.size() != size) throw Error(KVS_NOT_FOUND, "the lease {} has ended", id.id);
    }
    const size_t count = std::min(kEntriesPerSlice, range.second - first);
    std::vector<Extent> extents = node.store.extents(std::span(lease->entries).subspan(first, count));
    for (size_t i = 0; !lease->origins.empty() && i < extents.size(); ++i) {
      if (extents[i].flags != 0) extents[i].flags |= lease->origins[first + i];
    }
    extents.resize(count);
    frame += pack_extents(extents);
  }
  caller.send(std::move(frame));
}

// Counts a new lease, and starts to fetch what it lacks.
void fetch_the_rest(const NodeParts& node, Hold& lease, const Query& query, const Caller& caller) {
  const Request& request = caller.request();
  const size_t hits = count_hits(lease.entries, query.spaces.size());
  if (!request.peek) {
    node.counters.keys_asked += request.keys.size();
    node.counters.keys_hit += hits;
    node.counters.bytes_hit += lease.bytes;
  }
  if (hits == request.keys.size() && request.cut) {
    lease.shortfall = KVS_LIMIT;
    ++node.fetches.counters.shortfalls;
  }
  if (hits == request.keys.size() || request.ram) return;

  const Time now = Clock::now();
  const bool asks_peers = !request.local && node.cluster != nullptr;
  FetchSources sources{.disk = node.fetches.can_use_disk(query)};
  if (!request.local && node.fetches.object_store != nullptr) {
    lease.shortfall = node.fetches.object_store->note_miss();
    sources.object_store = node.fetches.can_use_object_store(query, lease.entries);
  }
  const bool is_full = node.jobs.is_full(), reads_storage = sources.disk || sources.object_store;
  if (is_full && (asks_peers || reads_storage)) lease.shortfall = KVS_LIMIT;
  if (!is_full && asks_peers) node.cluster->add_sources(sources, lease.shortfall, now);
  if (!is_full && (reads_storage || sources.peers != nullptr)) {
    node.jobs.start<Fetch>(lease, now, node.fetches, caller, query, std::move(sources), now + time_for(request));
  } else if (lease.shortfall != KVS_OK) {
    ++node.fetches.counters.shortfalls;
  }
}

// A prefetch is a lock whose lease belongs to the sidecar, and ends with its fetch.
Sliced on_lock(const NodeParts& node, const Request& request, Caller caller) {
  if (takes_slices(request)) co_await kNextSlice;
  const bool is_prefetch = request.verb == "prefetch";
  const HoldId id = is_prefetch ? node.jobs.own_id() : node.sessions.new_hold(request);
  const std::vector<NamespaceId> spaces = node.store.open_spaces(request);
  const Query query{spaces, request.keys, request.each, request.peek};
  PinnedEntries entries(node.store.holds);
  if (node.store.repeated(id, HoldKind::kLease) == nullptr) {
    while (node.store.lock_slice(query, entries)) co_await kNextSlice;
  }
  if (takes_slices(request)) {
    co_await kNextSlice;
    if (!is_prefetch) node.sessions.new_hold(request);
  }
  if (node.store.repeated(id, HoldKind::kLease) == nullptr) {
    if (entries.size() != query.keys.size() * spaces.size()) throw Error(KVS_STALE, "the lease {} has ended", id.id);
    Hold& lease = node.store.add(id, HoldKind::kLease, entries, spaces.size(), query.each, unix_ms());
    lease.verb = request.verb;
    fetch_the_rest(node, lease, query, caller);
  }
  if (is_prefetch) {
    node.jobs.await(id, 0, Millis(2 * kTimeoutMsMax), [&node, id] { node.store.release(id); });
    caller.reply({});
    co_return;
  }
  caller.finish(send_lease(node, id, 0, caller));
  if (fault("lease.protect")) release_hold(node, id);
}

Sliced on_join(const NodeParts& node, const Request& request, Caller caller) {
  const HoldId original{request.owner & ~kPeerOwner, request.target};
  const Hold* joined = node.store.holds.find(original);
  if (joined != nullptr && joined->entries.size() > kEntriesPerSlice) co_await kNextSlice;
  PinnedEntries entries(node.store.holds);
  for (bool has_more = true; has_more;) {
    if (entries.size() != 0) co_await kNextSlice;
    const HoldId id = node.sessions.new_hold(request);
    if (final_keys_of(node, original)) throw Error(KVS_RUNNING, "the lease is still pulling from a peer or the disk");
    if (node.store.repeated(id, HoldKind::kLease) != nullptr) break;
    has_more = node.store.join_slice(original, entries);
    if (has_more) continue;
    const HoldRecord::Description& about = node.store.get(original, HoldKind::kLease).about;
    node.store.add(id, HoldKind::kLease, entries, about.ranks, about.unchained != 0, unix_ms()).verb = request.verb;
  }
  caller.finish(send_lease(node, {request.session, request.id}, 0, caller));
}

void on_result(const NodeParts& node, const Request& request, const Caller& caller) {
  node.sessions.of(request);
  const HoldId id{request.session, request.target};
  node.jobs.await(id, request.at_least, bounded(request.timeout_ms),
                  [&node, id, caller] { caller.finish(send_lease(node, id, caller.request().first, caller)); });
}

Sliced unlock_keys(const NodeParts& node, const Request& request, Caller caller) {
  const HoldId id{request.session, request.target};
  if (const auto final_keys = final_keys_of(node, id); final_keys && std::ranges::max(request.indices) >= *final_keys) {
    throw Error(KVS_INVALID, "only {} keys of the lease are final", *final_keys);
  }
  const size_t step = keys_per_slice(node.store.check_keys_of(id, request.indices).about.ranks);
  for (std::span<const uint64_t> rest = request.indices; !rest.empty();) {
    if (rest.size() != request.indices.size()) co_await kNextSlice;
    const auto part = rest.first(std::min(step, rest.size()));
    node.store.unlock_keys(id, part);
    rest = rest.subspan(part.size());
  }
  caller.reply({});
}

void on_unlock(const NodeParts& node, const Request& request, const Caller& caller) {
  Session& session = node.sessions.of(request);
  if (!request.indices.empty()) return caller.finish(unlock_keys(node, request, caller));
  session.note_released(request.target);
  if (!release_hold(node, {request.session, request.target}))
    throw Error(KVS_NOT_FOUND, "there is no lease, reservation, cache or task {}", request.target);
  caller.reply({});
}

void on_verify(const NodeParts& node, const Request& request, const Caller& caller) {
  node.sessions.of(request);
  const Hold& lease = node.store.get({request.session, request.target}, HoldKind::kLease);
  Hold& hold = add_task(node.store.holds, node.jobs, node.jobs.own_id(), suspects_of(lease, request));
  node.jobs.start<Verification>(hold, Clock::now(), node.fetches.verifier);
  node.jobs.await(hold.id(), 0, Millis(kTimeoutMsMax), [&node, id = hold.id(), caller] {
    node.store.release(id);
    caller.reply({});
  });
}

}  // namespace

void add_lock_verbs(const NodeParts& node) {
  serve(node, "lock", on_lock);
  serve(node, "prefetch", on_lock);
  serve(node, "join", on_join);
  serve(node, "result", on_result);
  serve(node, "unlock", on_unlock);
  serve(node, "abort", on_unlock);
  serve(node, "verify", on_verify);
}

}  // namespace kvside

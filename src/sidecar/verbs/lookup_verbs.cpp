// The verb `lookup`, which clients and peers may both use.
#include "sidecar/fetch/peer_lookup.h"
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

// `found` has a byte for each object, and may end early at a miss.
void send_found(const NodeParts& node, const Caller& caller, std::span<const NamespaceId> spaces,
                std::string_view found, kvs_status shortfall) {
  const Request& request = caller.request();
  Reply reply{.found = request.each ? found : ""};
  for (size_t first = 0; first < found.size(); first += spaces.size()) {
    const bool is_hit = found.substr(first, spaces.size()).find('\0') == std::string_view::npos;
    if (!is_hit && !request.each) break;
    reply.count += is_hit ? 1 : 0;
  }
  // The lock that follows names only the hits, and counts those.
  if (request.remote && !request.peek) node.counters.keys_asked += request.keys.size() - reply.count;
  if (shortfall != KVS_OK && reply.count != request.keys.size()) {
    reply.shortfall = shortfall;
    ++node.fetches.counters.shortfalls;
  }
  for (const NamespaceId space : spaces) reply.namespace_ids.push_back(static_cast<uint64_t>(space));
  caller.reply(std::move(reply));
}

void ask_peers(const NodeParts& node, const Caller& caller, const std::vector<NamespaceId>& spaces, std::string found,
               kvs_status shortfall) {
  const Time now = Clock::now();
  FetchSources sources;
  if (node.jobs.is_full()) return send_found(node, caller, spaces, found, KVS_LIMIT);
  node.cluster->add_sources(sources, shortfall, now);
  if (sources.peers == nullptr) return send_found(node, caller, spaces, found, shortfall);
  const HoldId id = node.jobs.own_id();
  Hold none{.about = {.owner = id.owner, .id = id.id}};
  node.jobs.start<PeerLookup>(none, now, caller, spaces, std::move(found), std::move(sources),
                              now + time_for(caller.request()), [=, &node](std::string_view all, kvs_status why) {
                                send_found(node, caller, spaces, all, why != KVS_OK ? why : shortfall);
                              });
}

Sliced look_up(const NodeParts& node, Caller caller, bool is_for_peer) {
  const Request& request = caller.request();
  if (request.keys.size() * request.namespaces.size() > kEntriesPerSlice) co_await kNextSlice;
  const std::vector<NamespaceId> spaces =
      is_for_peer ? node.store.find_spaces(request) : node.store.open_spaces(request);
  const bool is_remote = request.remote && !request.ram && !is_for_peer;
  const bool asks_peers = is_remote && node.cluster != nullptr;
  object_store::Tier* const shared = is_remote ? node.fetches.object_store : nullptr;
  const Query query{spaces, request.keys, request.each || asks_peers || shared != nullptr};
  kvs_status shortfall = KVS_OK;
  std::string found;
  for (size_t first = 0; first < query.keys.size() && (query.each || !found.ends_with('\0'));
       first += keys_per_slice(spaces.size())) {
    if (first != 0) co_await kNextSlice;
    const Query part = query.part(first, keys_per_slice(spaces.size()));
    const Time now = Clock::now();
    for (const Slot slot : request.ram ? node.store.find(part) : node.store.find_in_any_tier(part)) {
      const size_t key = found.size() / spaces.size(), rank = found.size() % spaces.size();
      const bool is_shared = slot == kNoSlot && shared != nullptr &&
                             shared->offers(spaces[rank], as_view(query.keys[key]), now, shortfall);
      found.push_back(slot != kNoSlot || is_shared ? 1 : 0);
    }
  }
  if (is_for_peer) {
    caller.reply({.found = found});
  } else if (asks_peers && found.find('\0') != std::string::npos) {
    if (found.size() > kEntriesPerSlice) co_await kNextSlice;
    if (!std::ranges::all_of(spaces, [&](NamespaceId space) { return node.store.namespaces.is_live(space); }))
      co_return send_found(node, caller, spaces, found, KVS_STALE);
    ask_peers(node, caller, spaces, std::move(found), shortfall);
  } else {
    send_found(node, caller, spaces, found, shortfall);
  }
}

}  // namespace

void add_lookup_verbs(const NodeParts& node) {
  const auto add = [&](RequestServer& server, bool is_for_peer) {
    server.serve("lookup", [&node, is_for_peer](const Request& /*request*/, const Caller& caller) {
      caller.finish(look_up(node, caller, is_for_peer));
    });
  };
  add(node.server, false);
  if (node.peers != nullptr) add(node.peers->server, true);
}

}  // namespace kvside

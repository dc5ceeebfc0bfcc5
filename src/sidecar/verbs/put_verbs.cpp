// The verbs that take room in the arena: for objects, or for a paged cache.
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

Sliced send_reservation(const NodeParts& node, HoldId id, Caller caller) {
  std::string extents;
  bool has_room = true;
  for (size_t key = 0;;) {
    const auto rest = std::span(node.store.get(id, HoldKind::kReservation).entries).subspan(1 + key);
    const auto part = rest.first(std::min(rest.size(), kEntriesPerSlice));
    has_room = has_room && std::ranges::count(part, kNoSlot) == 0;
    if (const std::vector<Extent> more = node.store.extents(part); !more.empty()) {
      extents.resize(key * sizeof(Extent));
      extents += pack_extents(more);
    }
    key += part.size();
    if (part.size() == rest.size()) break;
    co_await kNextSlice;
  }
  const bool is_declined = node.store.get(id, HoldKind::kReservation).is_declined;
  if (!has_room && !is_declined) ++node.counters.no_room;
  caller.reply({.extents = extents, .declined = is_declined});
}

Sliced on_reserve(const NodeParts& node, const Request& request, Caller caller) {
  Store& store = node.store;
  if (request.keys.size() > kChangesPerSlice) co_await kNextSlice;
  // The room of a session or a large lease that has just ended may be needed.
  while (release_ended_sessions(node) || store.holds.unpin_slice()) co_await kNextSlice;
  const HoldId id = node.sessions.new_hold(request);
  if (node.peers != nullptr && store.holds.find(id) == nullptr) node.peers->role.check_takes_work();
  if (request.namespaces.size() != 1) throw Error(KVS_INVALID, "reserve takes one namespace");
  if (!request.parent.empty()) check_key(as_bytes(request.parent));
  const Batch batch{store.open_spaces(request).front(),
                    request.keys,
                    request.sizes,
                    request.parent,
                    request.unchained,
                    request.optional};
  PinnedEntries entries(store.holds);
  for (Store::Reserve progress; store.repeated(id, HoldKind::kReservation) == nullptr;) {
    store.place_near(batch.space, request.near - 1);
    if (store.reserve_slice(batch, entries, progress)) {
      co_await kNextSlice;
      node.sessions.new_hold(request);
    } else {
      Hold& hold = store.add(id, HoldKind::kReservation, entries, 1, batch.unchained, unix_ms());
      hold.verb = request.verb;
      hold.is_declined = progress.is_declined;
    }
  }
  caller.finish(send_reservation(node, id, caller));
}

Sliced on_commit(const NodeParts& node, const Request& request, Caller caller) {
  if (request.checksums.size() > kChangesPerSlice) co_await kNextSlice;
  Session& session = node.sessions.of(request);
  const HoldId id{request.session, request.target};
  session.note_released(node.store.get(id, HoldKind::kReservation).about.id);
  Store::Commit progress;
  while (node.store.commit_slice(id, request.checksums, progress)) co_await kNextSlice;
  caller.reply({.statuses = std::move(progress.statuses)});
}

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

Sliced on_cache(const NodeParts& node, const Request& request, Caller caller) {
  Store& store = node.store;
  node.sessions.new_hold(request);
  const kvs_cache_layout layout = cache_layout(request);
  // An engine that has restarted asks for the name that its dead predecessor had.
  if (store.holds.find_cache(store.open_spaces(request).front(), request.name) != nullptr)
    node.sessions.check_holders();
  while (release_ended_sessions(node) || store.holds.unpin_slice()) co_await kNextSlice;
  const HoldId id = node.sessions.new_hold(request);
  const NamespaceId space = store.open_spaces(request).front();
  store.place_near(space, request.near - 1);
  Hold& cache = store.create_cache(id, space, request.name, layout, unix_ms());
  cache.verb = request.verb;
  const std::vector<Extent> extents = store.extents(cache.entries);
  caller.reply({.extents = pack_extents(extents)});
}

}  // namespace

void add_put_verbs(const NodeParts& node) {
  serve(node, "reserve", on_reserve);
  serve(node, "commit", on_commit);
  serve(node, "cache", on_cache);
}

}  // namespace kvside

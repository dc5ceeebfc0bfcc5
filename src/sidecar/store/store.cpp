#include "sidecar/store/store.h"

#include "shm/hash.h"

namespace kvside {
namespace {

constexpr uint64_t kFirstPlaceOnDisk = uint64_t{1} << 63U;

HoldRecord::Description describe(HoldId id, HoldKind kind, size_t ranks, bool unchained, uint64_t unix_ms) {
  return {.owner = id.owner,
          .id = id.id,
          .created_unix_ms = unix_ms,
          .ranks = static_cast<uint16_t>(ranks),
          .kind = kind,
          .unchained = static_cast<uint8_t>(unchained)};
}

}  // namespace

Store::Store(Records& records, Index& index, EvictionPolicy policy, std::span<char> arena, Zones zones)
    : namespaces(records),
      objects(records, index, namespaces, policy, arena, zones.bytes),
      holds(records, objects),
      index_(index),
      zones_(std::move(zones)) {}

void Store::place_near(NamespaceId space, uint64_t numa_node) {
  const auto found = std::ranges::find_if(zones_.numa_nodes, [&](int node) { return std::cmp_equal(node, numa_node); });
  if (zones_.numa_nodes.size() < 2 || !namespaces.is_live(space)) return;
  namespaces.usage(namespace_slot(space)).zone =
      found != zones_.numa_nodes.end() ? found - zones_.numa_nodes.begin() : Allocator::kAnyZone;
}

std::vector<NamespaceId> Store::open_spaces(const Request& request) {
  check_query(request);
  std::vector<NamespaceId> spaces;
  for (size_t rank = 0; rank < request.namespaces.size(); ++rank) {
    spaces.push_back(namespaces.open(as_view(request.namespaces[rank]), request.layout(rank)));
    if (request.namespaces.size() > 1) namespaces.usage(namespace_slot(spaces.back())).first_rank = spaces.front();
  }
  return spaces;
}

std::vector<NamespaceId> Store::find_spaces(const Request& request) const {
  check_query(request);
  std::vector<NamespaceId> spaces;
  for (size_t rank = 0; rank < request.namespaces.size(); ++rank) {
    spaces.push_back(namespaces.find(as_view(request.namespaces[rank]), request.layout(rank)));
  }
  return spaces;
}

NamespaceId Store::find_space(const Request& request) const {
  check_query(request);
  if (request.namespaces.size() != 1) throw Error(KVS_INVALID, "{} takes one namespace", request.verb);
  return namespaces.find(as_view(request.namespaces.front()), request.layout(0));
}

std::vector<Slot> Store::find(const Query& query) const {
  const size_t ranks = query.spaces.size();
  std::vector<Slot> entries(query.keys.size() * ranks);
  std::array<Slot, Index::kGroup> found{};
  for (size_t first = 0; first < query.keys.size(); first += Index::kGroup) {
    const Keys group = query.keys.subspan(first, std::min(Index::kGroup, query.keys.size() - first));
    for (size_t rank = 0; rank < ranks; ++rank) {
      (void)index_.find(query.spaces[rank], group, query.each, found.data());
      for (size_t i = 0; i < group.size(); ++i) entries[(first + i) * ranks + rank] = found[i];
    }
    if (query.each) continue;
    const std::span filled(entries.data() + first * ranks, group.size() * ranks);
    if (const auto miss = std::ranges::find(filled, kNoSlot); miss != filled.end()) {
      std::fill(miss - static_cast<ptrdiff_t>((miss - filled.begin()) % ranks), filled.end(), kNoSlot);
      break;
    }
  }
  return entries;
}

std::vector<Slot> Store::find_in_any_tier(const Query& query) const {
  if (objects.disk == nullptr) return find(query);
  const size_t ranks = query.spaces.size();
  std::vector<Slot> entries = find({query.spaces, query.keys, true});
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    if (entries[entry] != kNoSlot) continue;
    if (objects.disk->has(query.spaces[entry % ranks], as_view(query.keys[entry / ranks]))) {
      entries[entry] = kOnDisk;
    } else if (!query.each) {
      std::ranges::fill(std::span(entries).subspan(entry - entry % ranks), kNoSlot);
      break;
    }
  }
  return entries;
}

uint64_t Store::walk(uint64_t first, size_t most, const Visit& visit) const {
  if (first >= kFirstPlaceOnDisk) {
    if (objects.disk == nullptr) return 0;
    const uint64_t next = objects.disk->walk(first - kFirstPlaceOnDisk, most, [&](const Sighting& object) {
      if (object.space.state == State::kLive && find(object.space.id, object.key) == kNoSlot) visit(object);
    });
    return next != 0 ? kFirstPlaceOnDisk + next : 0;
  }
  const uint64_t end = std::min<uint64_t>(first + most, objects.slot_count());
  for (uint64_t place = std::max<uint64_t>(first, 1); place < end; ++place) {
    const auto slot = static_cast<Slot>(place);
    const ObjectRecord& object = objects[slot];
    if (object.state != State::kLive) continue;
    const NamespaceRecord& space = *namespaces.at(object.space);
    if (space.state == State::kLive) visit({space, object.key(), object.size, object.checksum, slot});
  }
  if (end < objects.slot_count()) return end;
  return objects.disk != nullptr ? kFirstPlaceOnDisk : 0;
}

void Store::check_live(std::span<const NamespaceId> spaces) const {
  if (std::ranges::any_of(spaces, [&](NamespaceId id) { return id != kNoNamespace && !namespaces.is_live(id); }))
    throw Error(KVS_STALE, "the namespace was flushed while the request was being carried out");
}

Hold& Store::add(HoldId id, HoldKind kind, PinnedEntries& entries, size_t ranks, bool unchained, uint64_t unix_ms) {
  return holds.add(describe(id, kind, ranks, unchained, unix_ms), entries);
}

bool Store::lock_slice(const Query& query, PinnedEntries& entries) {
  const size_t ranks = query.spaces.size(), total = query.keys.size() * ranks;
  if (entries.size() != 0) check_live(query.spaces);
  const std::vector<Slot> found = find(query.part(entries.size() / ranks, keys_per_slice(ranks)));
  entries.append(found, total);
  if (!query.peek) objects.use(found, query.by_peer);
  if (!query.each && !found.empty() && found.back() == kNoSlot) entries.fill_with_misses(total);
  return entries.size() < total;
}

Hold& Store::lock(HoldId id, const Query& query, uint64_t unix_ms) {
  if (Hold* hold = repeated(id, HoldKind::kLease)) return *hold;
  PinnedEntries entries(holds);
  while (lock_slice(query, entries)) continue;
  return add(id, HoldKind::kLease, entries, query.spaces.size(), query.each, unix_ms);
}

bool Store::join_slice(HoldId original, PinnedEntries& entries) {
  const std::span<const Slot> all = get(original, HoldKind::kLease).entries;
  const std::span<const Slot> rest = all.subspan(std::min(entries.size(), all.size()));
  entries.append(rest.first(std::min(rest.size(), kEntriesPerSlice)), all.size());
  if (entries.size() > all.size()) throw Error(KVS_NOT_FOUND, "the lease {} has ended", original.id);
  return entries.size() < all.size();
}

Hold& Store::join(HoldId id, HoldId original, uint64_t unix_ms) {
  if (Hold* hold = repeated(id, HoldKind::kLease)) return *hold;
  PinnedEntries entries(holds);
  while (join_slice(original, entries)) continue;
  const HoldRecord::Description& about = get(original, HoldKind::kLease).about;
  return add(id, HoldKind::kLease, entries, about.ranks, about.unchained != 0, unix_ms);
}

Hold& Store::lease(HoldId id, std::vector<Slot> entries, size_t ranks, uint64_t unix_ms) {
  return holds.add(describe(id, HoldKind::kLease, ranks, true, unix_ms), std::move(entries));
}

bool Store::declines(const Batch& batch, const PinnedEntries& entries, Reserve& progress) {
  const size_t key = progress.keys_done;
  if (!progress.candidate) {
    Candidate& first =
        progress.candidate.emplace(Candidate{.parent = batch.unchained ? kNoSlot : entries[key], .batch_size = 0});
    for (size_t entry = key + 1; entry < entries.size(); ++entry) first.batch_size += entries[entry] == kNoSlot ? 1 : 0;
    if (!batch.unchained && !batch.parent.empty() && first.parent == kNoSlot) {
      first.missing_parent = identity(batch.space, batch.parent);
    }
  }
  Candidate& candidate = *progress.candidate;
  candidate.identity = identity(batch.space, as_view(batch.keys[key]));
  candidate.size = batch.sizes[key];
  progress.is_declined = progress.is_declined || objects.declines(batch.space, candidate);
  if (progress.is_declined) objects.pass_over(candidate);
  return progress.is_declined;
}

bool Store::reserve_slice(const Batch& batch, PinnedEntries& entries, Reserve& progress) {
  size_t& keys_done = progress.keys_done;
  const Query query{.spaces = {&batch.space, 1}, .keys = batch.keys, .each = true};
  const size_t keys = batch.keys.size();
  if (batch.sizes.size() != keys) throw Error(KVS_INVALID, "there are {} sizes for {} keys", batch.sizes.size(), keys);
  bool& is_orphan = progress.is_orphan;
  if (entries.size() == 0) {
    is_orphan = !batch.unchained && !batch.parent.empty() && objects.is_cut_off(batch.space, batch.parent, keys);
    entries.append(std::array{batch.parent.empty() || is_orphan ? kNoSlot : find(batch.space, batch.parent)}, keys + 1);
  } else {
    check_live(query.spaces);
  }
  // What is stored already is pinned first, so that making room for the rest cannot take it.
  if (entries.size() <= keys) entries.append(find(query.part(entries.size() - 1, kEntriesPerSlice)), keys + 1);
  if (entries.size() <= keys) return true;
  const uint64_t moved_max = objects.totals().bytes_moved + kMovedBytesPerSlice;
  for (const size_t end = std::min(keys, keys_done + kChangesPerSlice);
       keys_done < end && objects.totals().bytes_moved < moved_max; ++keys_done) {
    if (entries[keys_done + 1] != kNoSlot || (batch.optional && declines(batch, entries, progress))) continue;
    const Slot slot = reserve_key(batch, entries, keys_done, is_orphan);
    if (slot == kNoSlot) {
      objects.note_refused(batch.space, as_view(batch.keys.back()));
      return false;
    }
    entries.adopt(keys_done + 1, slot);
  }
  return keys_done < keys;
}

Slot Store::reserve_key(const Batch& batch, const PinnedEntries& entries, size_t key, bool is_orphan) {
  const auto reserve = [&](Slot parent) {
    return objects.reserve(batch.space, as_view(batch.keys[key]), batch.sizes[key], parent, is_orphan);
  };
  if (batch.unchained) return reserve(kNoSlot);
  Slot slot = reserve(entries[key]);
  // The rest of a long chain reaches the disk only through the arena. A batch that has no hope sheds little.
  for (uint64_t shed = 0; slot == kNoSlot && shed <= batch.sizes[key] && batch.sizes[key] <= objects.capacity();) {
    const uint64_t before = objects.totals().bytes_evicted;
    if (!objects.shed_ancestor(entries[0])) break;
    shed += objects.totals().bytes_evicted - before;
    slot = reserve(entries[key]);
  }
  return slot;
}

// The hold comes last, so that a repeat after a crash finds all of it or none.
Hold& Store::reserve(HoldId id, const Batch& batch, uint64_t unix_ms) {
  if (Hold* hold = repeated(id, HoldKind::kReservation)) return *hold;
  PinnedEntries entries(holds);
  Reserve progress;
  while (reserve_slice(batch, entries, progress)) continue;
  Hold& hold = add(id, HoldKind::kReservation, entries, 1, batch.unchained, unix_ms);
  hold.is_declined = progress.is_declined;
  return hold;
}

Hold& Store::create_cache(HoldId id, NamespaceId space, std::string_view name, const kvs_cache_layout& layout,
                          uint64_t unix_ms) {
  if (Hold* hold = repeated(id, HoldKind::kCache)) return *hold;
  if (holds.find_cache(space, name) != nullptr) throw Error(KVS_EXISTS, "the namespace has a cache {:?} already", name);
  HoldRecord::Description about = describe(id, HoldKind::kCache, 1, false, unix_ms);
  about.layout = {static_cast<uint32_t>(layout.blocks), static_cast<uint16_t>(layout.layers),
                  static_cast<uint16_t>(layout.tensors)};
  std::array<Slot, 1> slot{};
  const Pins pins(objects, slot);
  if (uint64_t size = 0; !__builtin_mul_overflow(about.layout.pages(), layout.block_bytes, &size)) {
    slot[0] = objects.reserve(space, name, size, kNoSlot);
  }
  if (slot[0] == kNoSlot) {
    throw Error(KVS_NO_ROOM,
                "no room for a cache of {} times {} bytes: the arena or the namespace's quota is too small, or too "
                "much of it is held",
                about.layout.pages(), layout.block_bytes);
  }
  return holds.add(about, {slot[0]});
}

bool Store::commit_slice(HoldId id, std::span<const uint64_t> checksums, Commit& progress) {
  Hold& hold = get(id, HoldKind::kReservation);
  const std::span<const Slot> slots = std::span(hold.entries).subspan(1);
  if (checksums.size() != slots.size()) {
    throw Error(KVS_INVALID, "there are {} checksums for {} keys", checksums.size(), slots.size());
  }
  auto& [statuses, new_objects] = progress;
  const auto part = slots.subspan(statuses.size(), std::min(kChangesPerSlice, slots.size() - statuses.size()));
  const auto is_new = [&](Slot slot) { return slot != kNoSlot && objects[slot].state == State::kReserved; };
  if (const auto first = std::ranges::find_if(part, is_new);
      first != part.end() && namespaces.at(objects[*first].space)->state != State::kLive) {
    holds.release(hold);
    throw Error(KVS_STALE, "the namespace was flushed while its objects were being written");
  }
  if (statuses.empty()) {
    new_objects = std::ranges::count_if(slots, is_new);
    statuses.reserve(slots.size());
    objects.use({});
  }

  for (const Slot slot : part) {
    const size_t key = statuses.size();
    statuses.push_back(slot != kNoSlot ? KVS_OK : hold.is_declined ? KVS_DECLINED : KVS_NO_ROOM);
    const Slot parent = hold.about.unchained != 0 ? kNoSlot : hold.entries[key];
    if (!is_new(slot)) {
      objects.eviction().reclaim(slot, parent);
      continue;
    }
    const Slot winner = objects.commit(slot, checksums[key], parent,
                                       {.batch_size = new_objects, .ends_batch = key + 1 == slots.size()});
    if (winner == slot) continue;
    fault("commit.duplicate");
    statuses[key] = KVS_EXISTS;
    holds.set(hold, key + 1, winner);
  }
  if (statuses.size() < slots.size()) return true;
  holds.release(hold);
  return false;
}

std::vector<uint64_t> Store::commit(HoldId id, std::span<const uint64_t> checksums) {
  Commit progress;
  while (commit_slice(id, checksums, progress)) continue;
  return std::move(progress.statuses);
}

Hold& Store::check_keys_of(HoldId id, std::span<const uint64_t> indices) {
  Hold& hold = get(id, HoldKind::kLease);
  if (indices.size() > hold.key_count() ||
      std::ranges::any_of(indices, [&](uint64_t key) { return key >= hold.key_count(); })) {
    throw Error(KVS_INVALID, "the lease has only {} keys", hold.key_count());
  }
  return hold;
}

void Store::unlock_keys(HoldId id, std::span<const uint64_t> indices) {
  Hold& hold = check_keys_of(id, indices);
  for (const uint64_t key : indices) {
    for (size_t rank = 0; rank < hold.about.ranks; ++rank) holds.set(hold, key * hold.about.ranks + rank, kNoSlot);
  }
}

bool Store::release(HoldId id) {
  Hold* hold = holds.find(id);
  if (hold != nullptr) holds.release(*hold);
  return hold != nullptr;
}

size_t Store::remove(NamespaceId space, Keys keys) {
  size_t removed = 0;
  for (const kvs_bytes key : keys) {
    if (const Slot slot = find(space, as_view(key))) {
      objects.remove(slot);
      ++removed;
    }
  }
  return removed;
}

Hold& Store::get(HoldId id, HoldKind kind) {
  Hold* hold = holds.find(id);
  if (hold == nullptr || hold->about.kind != kind) {
    throw Error(KVS_NOT_FOUND, "there is no {} {}", kind_name(kind), id.id);
  }
  return *hold;
}

Hold* Store::repeated(HoldId id, HoldKind kind) {
  Hold* hold = holds.find(id);
  if (hold != nullptr && hold->about.kind != kind) throw Error(KVS_INVALID, "the id {} is in use", id.id);
  return hold;
}

std::vector<Extent> Store::extents(std::span<const Slot> slots) const {
  while (!slots.empty() && slots.back() == kNoSlot) slots = slots.first(slots.size() - 1);
  std::vector<Extent> extents(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] == kNoSlot) continue;
    const ObjectRecord& object = objects[slots[i]];
    extents[i] = {.offset = object.offset,
                  .size = object.size,
                  .checksum = object.checksum,
                  .flags = object.state == State::kReserved ? Extent::kWritable : Extent::kPresent};
  }
  return extents;
}

size_t count_hits(std::span<const Slot> entries, size_t ranks) {
  if (ranks == 1) return entries.size() - std::ranges::count(entries, kNoSlot);
  size_t hits = 0;
  for (size_t first = 0; first < entries.size(); first += ranks) {
    if (std::ranges::count(entries.subspan(first, ranks), kNoSlot) == 0) ++hits;
  }
  return hits;
}

}  // namespace kvside

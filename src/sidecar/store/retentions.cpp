#include "sidecar/store/retentions.h"

#include <kvside_sharing.h>

namespace kvside {
namespace {

// Of the arena's bytes and records: a namespace's share, and that of all retentions and pins together. A namespace with
// a quota may also retain only half of that.
constexpr uint64_t kRetainedShareOfSpace = 4, kRetainedShareOfNode = 2;
constexpr uint64_t kRetainedKeysInNodeMax = 8 * uint64_t{KVS_RETAINED_KEYS_MAX};

}  // namespace

void Retentions::retain(NamespaceId id, std::string_view name, Keys keys, Time until, Outcome& outcome) {
  Space& space = spaces_[id];
  auto found = space.by_name.find(name);
  const auto has_room = [&] { return space.keys < KVS_RETAINED_KEYS_MAX && keys_ < kRetainedKeysInNodeMax; };
  if (found == space.by_name.end()) {
    if (keys.empty() || space.by_name.size() >= KVS_RETENTIONS_MAX || !has_room()) {
      outcome.is_cut |= !keys.empty();
      refusals_ += keys.size();
      if (space.keys == 0) spaces_.erase(id);
      return;
    }
    found = space.by_name.emplace(name, std::make_shared<Retention>(Retention{id})).first;
  }
  Retention& retention = *found->second;
  expiries_.erase({retention.until, id, found->first});
  expiries_.emplace(retention.until = std::max(retention.until, until), id, name);

  for (const kvs_bytes bytes : keys) {
    const std::string_view key = as_view(bytes);
    const bool is_new = !retention.members.contains(key);
    if (is_new && !has_room()) {
      outcome.is_cut = true;
      ++refusals_;
      continue;
    }
    Entry& entry = space.entries[std::string(key)];
    if (is_new) {
      retention.members.insert(retention.keys.emplace_back(key));
      ++entry.retentions;
      ++space.keys;
      ++keys_;
    }
    if (const Slot slot = store_.find(id, key); slot != kNoSlot && entry.pinned == kNoSlot)
      outcome.is_cut |= !pin(space, entry, slot);
    outcome.retained += entry.pinned != kNoSlot ? 1 : 0;
  }
}

bool Retentions::pin(Space& space, Entry& entry, Slot slot) {
  Objects& objects = store_.objects;
  const uint64_t bytes = extent_bytes(objects[slot].size), capacity = objects.capacity();
  const Namespaces::Usage& usage = store_.namespaces.usage(objects[slot].space);
  const uint64_t quota = store_.namespaces.tenants[usage.tenant].quota_bytes();
  const uint64_t own_bytes = std::min(capacity / kRetainedShareOfSpace, quota != 0 ? quota / 2 : UINT64_MAX);
  if (usage.bytes_retained + bytes > own_bytes ||
      space.objects >= __uint128_t{objects.max_records()} * own_bytes / capacity ||
      objects.bytes_kept() + bytes > capacity / kRetainedShareOfNode ||
      objects_ + objects.totals().pinned >= objects.max_records() / kRetainedShareOfNode) {
    ++refusals_;
    return false;
  }
  entry.pinned = slot;
  count_pin(space, slot, 1);
  return true;
}

void Retentions::count_pin(Space& space, Slot slot, int64_t change) {
  store_.objects.set_retained(slot, change > 0);
  space.objects += change;
  objects_ += change;
}

// ---- Following the store ----

std::pair<Retentions::Space*, Retentions::Entry*> Retentions::entry_of(Slot slot) {
  if (spaces_.empty()) return {};
  const ObjectRecord& object = store_.objects[slot];
  const auto space = spaces_.find(store_.namespaces.at(object.space)->id);
  if (space == spaces_.end()) return {};
  const auto entry = space->second.entries.find(object.key());
  return {&space->second, entry != space->second.entries.end() ? &entry->second : nullptr};
}

void Retentions::stored(Slot slot, const Arrival& /*arrival*/) {
  if (const auto [space, entry] = entry_of(slot); entry != nullptr) pin(*space, *entry, slot);
}

void Retentions::removed(Slot slot, Departure /*why*/) {
  const auto [space, entry] = entry_of(slot);
  if (entry == nullptr || entry->pinned != slot) return;
  count_pin(*space, std::exchange(entry->pinned, kNoSlot), -1);
}

void Retentions::flushed(const NamespaceRecord& space) {
  const auto found = spaces_.find(space.id);
  while (found != spaces_.end() && !found->second.by_name.empty())
    end(space.id, std::string(found->second.by_name.begin()->first), false);
}

// ---- Ending ----

std::shared_ptr<const Retentions::Retention> Retentions::find(NamespaceId id, std::string_view name) const {
  const auto space = spaces_.find(id);
  if (space == spaces_.end()) return nullptr;
  const auto found = space->second.by_name.find(name);
  return found != space->second.by_name.end() ? found->second : nullptr;
}

void Retentions::end(NamespaceId id, std::string_view name, bool goes_first) {
  if (!find(id, name)) return;
  const auto ended = spaces_.at(id).by_name.extract(std::string(name));
  ending_.emplace_back(ended.mapped())->goes_first = goes_first;
  expiries_.erase({ended.mapped()->until, id, ended.key()});
}

// Children first, since each can go only once its children have.
void Retentions::dismiss(NamespaceId space, Keys keys) {
  Eviction& eviction = store_.objects.eviction();
  for (size_t index = keys.size(); index-- > 0;) {
    const Slot slot = store_.find(space, as_view(keys[index]));
    if (slot != kNoSlot && !store_.objects.is_kept(slot) && entry_of(slot).second == nullptr) eviction.dismiss(slot);
  }
}

void Retentions::drop_last_key(Retention& retention) {
  const auto place = spaces_.find(retention.space);
  Space& space = place->second;
  const std::string& key = retention.keys.back();
  bool goes_first = retention.goes_first;
  if (const auto entry = space.entries.find(key); --entry->second.retentions == 0) {
    if (const Slot slot = entry->second.pinned) {
      // When the time is up, an object goes only if it would have gone without the retention.
      goes_first = goes_first || store_.objects.eviction().is_set_aside(slot);
      count_pin(space, slot, -1);
    }
    space.entries.erase(entry);
  }
  --keys_;
  if (--space.keys == 0) spaces_.erase(place);
  if (goes_first) dismiss(retention.space, std::array{as_bytes(key)});
  retention.members.erase(key);
  retention.keys.pop_back();
}

Time Retentions::tick(Time now) {
  for (size_t steps = 0; steps < kChangesPerSlice; ++steps) {
    const auto next = std::ranges::find_if(ending_, [](const auto& ending) { return ending.use_count() == 1; });
    if (next != ending_.end()) {
      drop_last_key(**next);
      if ((*next)->keys.empty()) ending_.erase(next);
      continue;
    }
    if (expiries_.empty()) return Time::max();
    const auto [until, space, name] = *expiries_.begin();
    if (until > now) return until;
    end(space, name, false);
  }
  return now;
}

}  // namespace kvside

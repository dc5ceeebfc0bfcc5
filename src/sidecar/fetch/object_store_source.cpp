#include "sidecar/fetch/object_store_source.h"

namespace kvside {

// For a large query, a look at each key would take too long for one turn.
bool Fetches::can_use_object_store(const Query& query, std::span<const Slot> held) const {
  const size_t ranks = query.spaces.size();
  if (held.size() > kEntriesPerSlice) return true;
  for (size_t entry = 0; entry < held.size(); ++entry) {
    if (held[entry] == kNoSlot &&
        object_store->find(query.spaces[entry % ranks], as_view(query.keys[entry / ranks])) != nullptr)
      return true;
  }
  return false;
}

void ObjectStoreSource::refresh(Time now) {
  const std::span<const Slot> held = wanted_.held();
  offer.assign(held.size(), {});
  entries_.assign(held.size(), nullptr);
  cut_by = KVS_OK;
  for (uint32_t entry = 0; entry < held.size(); ++entry) {
    const auto* found = held[entry] == kNoSlot ? tier_.find(wanted_.space_of(entry), wanted_.key_of(entry)) : nullptr;
    if (found == nullptr) continue;
    if (!tier_.can_read(now)) {
      cut_by = KVS_TIMEOUT;
      return;
    }
    // A copy keeps the layout that it was stored with, even if its reader gave none.
    if (!wanted_.goal.fetches.store.namespaces.agree(wanted_.space_of(entry), found->pack->layout)) continue;
    entries_[entry] = found;
    offer[entry] = {.size = found->record.size, .checksum = found->record.checksum, .flags = Extent::kPresent};
  }
}

void ObjectStoreSource::read(uint64_t transfer, std::span<const Target> targets, Time /*now*/) {
  for (const NamespaceId space : wanted_.goal.query.spaces)
    wanted_.goal.fetches.store.namespaces.usage(namespace_slot(space)).is_all_new = false;
  std::vector<std::pair<const object_store::Catalog::Entry*, Slot>> objects;
  for (const auto [entry, slot] : targets) objects.emplace_back(entries_[entry], slot);
  tier_.read(transfer, objects);
}

std::vector<size_t> ObjectStoreSource::cancel(uint64_t transfer) {
  tier_.cancel(transfer);
  return {};
}

}  // namespace kvside

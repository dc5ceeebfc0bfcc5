#include "sidecar/fetch/disk_source.h"

namespace kvside {

// For a large query, a look at each key would take too long for one turn.
bool Fetches::can_use_disk(const Query& query) const {
  if (disk == nullptr) return false;
  return query.keys.size() > keys_per_slice(query.spaces.size())
             ? std::ranges::any_of(query.spaces, [&](NamespaceId space) { return disk->objects_in(space) != 0; })
             : std::ranges::count(store.find_in_any_tier({query.spaces, query.keys, true}), kOnDisk) != 0;
}

void DiskSource::refresh(Time now) {
  const std::span<const Slot> held = wanted_.held();
  offer.assign(held.size(), {});
  bool is_cut = false;
  for (uint32_t entry = 0; entry < held.size(); ++entry) {
    if (held[entry] != kNoSlot) continue;
    offer[entry] = tier_.find_readable(wanted_.space_of(entry), wanted_.key_of(entry), now, is_cut);
  }
  cut_by = is_cut ? KVS_TIMEOUT : KVS_OK;
}

void DiskSource::read(uint64_t transfer, std::span<const Target> targets, Time now) {
  std::vector<std::pair<Slot, uint32_t>> objects;
  for (const auto [entry, slot] : targets) objects.emplace_back(slot, offer[entry].checksum);
  tier_.read(transfer, objects, now);
}

bool DiskSource::is_current(uint32_t entry) const {
  const Extent latest = tier_.find(wanted_.space_of(entry), wanted_.key_of(entry));
  return latest.flags != 0 && latest.size == offer[entry].size && latest.checksum == offer[entry].checksum;
}

}  // namespace kvside

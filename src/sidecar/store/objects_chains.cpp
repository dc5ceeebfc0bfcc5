// Keeps the start of a chain that is longer than its room.
//
// No put evicts its own ancestors, so such a chain has a batch refused, or loses its tail to another rank. The batches
// that follow cannot be hit. They are orphans: they go first, and so take each other's room.
#include "shm/hash.h"
#include "sidecar/store/objects.h"

namespace kvside {
namespace {

constexpr size_t kAncestorsSeenMax = 4096;

}  // namespace

void Objects::note_end(NamespaceId space, std::string_view key, bool is_lost) {
  const uint64_t id = identity(space, key);
  uint64_t& entry = lost_[id % kLostKeysMax];
  if (is_lost || entry == id) entry = is_lost ? id : 0;
}

bool Objects::is_lost(NamespaceId space, std::string_view key) const {
  const uint64_t id = identity(space, key);
  if (lost_[id % kLostKeysMax] != id) return false;
  const Slot slot = index_.find(space, key);
  return slot != kNoSlot ? eviction_.is_condemned(slot) : disk == nullptr || !disk->has(space, key);
}

// The child takes the ancestor's parent as its own, so the start still outlasts the tail.
bool Objects::shed_ancestor(Slot child) {
  for (size_t seen = 0; disk != nullptr && child != kNoSlot && seen < kAncestorsSeenMax; ++seen) {
    const Slot slot = eviction_.parent_of(child);
    if (slot != kNoSlot && !is_held(slot) && disk->has(space_of(table_[slot]), table_[slot].key())) {
      const Slot parent = eviction_.parent_of(slot);
      evict(slot);
      eviction_.link_up(child, parent);
      return true;
    }
    child = slot;
  }
  return false;
}

}  // namespace kvside

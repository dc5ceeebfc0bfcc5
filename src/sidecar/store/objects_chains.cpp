// Keeps the start of a chain that is longer than its room.
//
// No put evicts its own ancestors, so such a chain has a batch refused, or loses its tail to another rank. The batches
// that follow cannot be hit. They are orphans: they go first, and so take each other's room.
#include "shm/hash.h"
#include "sidecar/store/objects.h"

namespace kvside {
namespace {

constexpr size_t kAncestorsSeenMax = 4096;
// The ranks of a model store the same keys at about the same time. These bound how far apart they may be.
constexpr size_t kCutsMax = 4, kCutBatches = 64, kCutAncestors = 256;

}  // namespace

void Objects::note_lost(NamespaceId space, std::string_view key, bool is_lost) {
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

bool Objects::is_cut_off(NamespaceId space, std::string_view parent) {
  const auto model_of = [&](NamespaceId rank) { return namespaces_.usage(namespace_slot(rank)).first_rank; };
  if (model_of(space) == kNoNamespace) return is_lost(space, parent);
  if (is_lost(space, parent)) {
    if (cuts_.size() == kCutsMax) cuts_.pop_front();
    cuts_.push_back({space, std::string(parent)});
    batches_since_cut_ = 0;
    return true;
  }
  if (++batches_since_cut_ > kCutBatches) cuts_.clear();
  const auto is_of_sibling = [&](const Cut& cut) {
    return cut.space != space && model_of(cut.space) == model_of(space);
  };
  if (std::ranges::none_of(cuts_, is_of_sibling)) return false;
  Slot slot = index_.find(space, parent);
  for (size_t seen = 0; slot != kNoSlot && seen < kCutAncestors; ++seen, slot = eviction_.parent_of(slot)) {
    const auto is_here = [&](const Cut& cut) {
      return cut.key == table_[slot].key() && is_of_sibling(cut) && is_lost(cut.space, cut.key);
    };
    if (std::ranges::any_of(cuts_, is_here)) return true;
  }
  return false;
}

// The child takes the ancestor's parent as its own, so the start still outlasts the tail.
bool Objects::shed_ancestor(Slot child) {
  if (disk == nullptr || table_[child].state != State::kLive) return false;
  for (size_t seen = 0; child != kNoSlot && seen < kAncestorsSeenMax; ++seen) {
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

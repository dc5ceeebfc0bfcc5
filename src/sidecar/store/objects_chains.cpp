// Keeps the start of a chain that is longer than its room.
//
// No put evicts its own ancestors, so such a chain has a batch refused, or loses its tail to another rank. The batches
// that follow cannot be hit. They are orphans: they go first, and so take each other's room.
#include <boost/container/static_vector.hpp>

#include "shm/hash.h"
#include "sidecar/store/objects.h"

namespace kvside {
namespace {

constexpr size_t kAncestorsSeenMax = 4096;
// The ranks of a model store the same keys at about the same time. So a batch looks for the latest few cuts among so
// many times its own length of ancestors.
constexpr size_t kCutsMax = 16, kCutBatches = 8;
// A cut is forgotten after so many batches of the whole node, so that puts cease to pay for it.
constexpr uint64_t kCutLifeBatches = 4096;

}  // namespace

NamespaceId Objects::model_of(NamespaceId rank) { return namespaces_.usage(namespace_slot(rank)).first_rank; }

void Objects::note_cut(NamespaceId space, std::string_view key) {
  if (model_of(space) == kNoNamespace) return;
  // Tails go first, so of one batch's victims in a rank the last is the nearest to the start.
  if (cuts_.empty() || cuts_.back().space != space || cuts_.back().batch != batches_) {
    if (cuts_.size() == kCutsMax) cuts_.pop_front();
    cuts_.push_back({space, batches_, ""});
  }
  cuts_.back().key = key;
}

void Objects::note_refused(NamespaceId space, std::string_view key) {
  lost_.insert(identity(space, key));
  note_cut(space, key);
}

bool Objects::is_lost(NamespaceId space, std::string_view key) const {
  if (!lost_.contains(identity(space, key))) return false;
  const Slot slot = index_.find(space, key);
  return slot != kNoSlot ? eviction_.is_condemned(slot) : disk == nullptr || !disk->has(space, key);
}

bool Objects::is_cut_off(NamespaceId space, std::string_view parent, size_t batch_size) {
  ++batches_;
  while (!cuts_.empty() && batches_ - cuts_.front().batch > kCutLifeBatches) cuts_.pop_front();
  if (is_lost(space, parent)) return true;
  if (model_of(space) == kNoNamespace) return false;
  boost::container::static_vector<Slot, kCutsMax> lost_elsewhere;
  for (const Cut& cut : cuts_) {
    if (cut.space == space || model_of(cut.space) != model_of(space)) continue;
    const Slot slot = index_.find(space, cut.key);
    if (slot != kNoSlot && is_lost(cut.space, cut.key)) lost_elsewhere.push_back(slot);
  }
  Slot slot = lost_elsewhere.empty() ? kNoSlot : index_.find(space, parent);
  const size_t seen_max = std::min(kCutBatches * batch_size, kAncestorsSeenMax);
  for (size_t seen = 0; slot != kNoSlot && seen < seen_max; ++seen, slot = eviction_.parent_of(slot)) {
    if (std::ranges::count(lost_elsewhere, slot) != 0) return true;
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

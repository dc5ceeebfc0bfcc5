// Decides whether an optional object is worth the room that it would take.
#include "sidecar/store/eviction.h"

namespace kvside {

bool Eviction::declines(const Candidate& candidate, TenantId pool, Slot victim) const {
  if (!learns_) return false;
  // A prompt that is stored in several puts cannot be hit past the one that was declined.
  if (candidate.missing_parent != 0 && ghosts_.find(candidate.missing_parent, epoch_)) return true;
  const std::optional<Wait> wait = ghosts_.find(candidate.identity, epoch_);
  const Kind kind =
      wait ? after_reuse(*wait) : kinds::of_new(nodes_[candidate.parent].kind, candidate.batch_size, false);
  return !is_in_front(victim) && worth_of(victim) > pools_[pool].weight * model_.worth({kind, 0});
}

// Its ghost lets the model learn whether it would have been hit, so a wrong refusal corrects itself.
void Eviction::pass_over(const Candidate& candidate) {
  const Arrival arrival{.identity = candidate.identity, .batch_size = candidate.batch_size, .ends_batch = false};
  const Wait wait{classify(candidate.parent, arrival), 0};
  model_.begin(wait, 1);
  ghosts_.fit(live_);
  if (const std::optional<Wait> dropped = ghosts_.put(candidate.identity, wait, epoch_)) model_.abandon(*dropped, 1);
  pass_time(candidate.size);
}

}  // namespace kvside

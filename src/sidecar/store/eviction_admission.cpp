// Decides whether an optional object is worth the room that it would take.
#include "sidecar/store/eviction.h"

namespace kvside {

bool Eviction::declines(const Offer& offer, Slot victim) const {
  if (!learns_) return false;
  // A prompt that is stored in several puts cannot be hit past the one that was declined.
  if (offer.missing_parent != 0 && ghosts_.find(offer.missing_parent, epoch_)) return true;
  const std::optional<Wait> wait = ghosts_.find(offer.identity, epoch_);
  const Kind kind = wait ? after_reuse(*wait) : kinds::of_new(nodes_[offer.parent].kind, offer.batch_size, false);
  return model_.worth(wait_of(victim)) > model_.worth({kind, 0});
}

// Its ghost lets the model learn whether it would have been hit, so a wrong refusal corrects itself.
void Eviction::pass_over(const Offer& offer) {
  const Arrival arrival{.identity = offer.identity, .batch_size = offer.batch_size, .ends_batch = false};
  const Wait wait{classify(offer.parent, arrival), 0};
  model_.begin(wait, 1);
  ghosts_.fit(live_);
  if (const std::optional<Wait> dropped = ghosts_.put(offer.identity, wait, epoch_)) model_.abandon(*dropped, 1);
  pass_time(offer.size);
}

}  // namespace kvside

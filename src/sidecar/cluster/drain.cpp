#include "sidecar/cluster/drain.h"

#include "sidecar/transfers/push.h"

namespace kvside {
namespace {

constexpr size_t kScannedInATick = 32768, kCandidatesMax = size_t{1} << 18U, kPushesAtOnce = 8;

}  // namespace

void Drain::tick(Time now) {
  if (is_stopping()) return;
  if (next_slot_ != kNoSlot) scan();
  for (auto next = flights_.begin(); next != flights_.end();) {
    if (next->outcome->status == KVS_RUNNING) {
      ++next;
      continue;
    }
    land(*next);
    next = flights_.erase(next);
  }
  while (next_slot_ == kNoSlot && !candidates_.empty() && !heirs_.empty() && flights_.size() < kPushesAtOnce &&
         !jobs_.is_full()) {
    const Candidate tip = candidates_.back();
    candidates_.pop_back();
    if (is_there(tip.slot, tip.serial)) push(tip, now);
  }
  if (next_slot_ == kNoSlot && flights_.empty()) {
    if (candidates_.empty()) settle(0, KVS_OK);
    if (heirs_.empty()) settle(0, KVS_PEER_FAILED, last_cause_);
    conclude(now);
  }
  Task::tick(now);
}

void Drain::scan() {
  const Slot end = std::min<Slot>(next_slot_ + kScannedInATick, store_.objects.slot_count());
  for (; next_slot_ < end; ++next_slot_) {
    const ObjectRecord& object = store_.objects[next_slot_];
    if (is_there(next_slot_, object.serial))
      candidates_.push_back({{was_reused(object.use), object.use.last_use}, next_slot_, object.serial});
  }
  if (candidates_.size() >= 2 * kCandidatesMax) keep_hottest(kCandidatesMax);
  if (next_slot_ < store_.objects.slot_count()) return;
  next_slot_ = kNoSlot;
  pick_tips();
}

void Drain::keep_hottest(size_t count) {
  if (candidates_.size() <= count) return;
  std::ranges::nth_element(candidates_, candidates_.begin() + static_cast<ptrdiff_t>(count), std::greater(),
                           &Candidate::heat);
  candidates_.resize(count);
}

// An object is worthless without its ancestors, so they count against the limit too. Of a chain that does not fit, the
// beginning is picked.
void Drain::pick_tips() {
  keep_hottest(kCandidatesMax);
  std::ranges::sort(candidates_, std::greater(), &Candidate::heat);
  std::vector<bool> is_picked(store_.objects.slot_count()), is_parent(is_picked.size());
  std::vector<Candidate> picked;
  uint64_t bytes = 0;
  for (const Candidate& candidate : candidates_) {
    if (bytes > bytes_max_ || !is_there(candidate.slot, candidate.serial)) continue;
    for (const Slot slot : chain_to(candidate.slot, is_picked)) {
      const ObjectRecord& object = store_.objects[slot];
      bytes += object.size;
      if (bytes > bytes_max_) break;
      is_picked[slot] = true;
      if (is_there(object.parent, object.parent_serial)) is_parent[object.parent] = true;
      picked.push_back({candidate.heat, slot, object.serial});
    }
  }
  std::erase_if(picked, [&](const Candidate& each) { return is_parent[each.slot]; });
  candidates_.assign(picked.rbegin(), picked.rend());
}

bool Drain::is_there(Slot slot, uint32_t serial) const {
  if (slot == kNoSlot || slot >= store_.objects.slot_count()) return false;
  const ObjectRecord& object = store_.objects[slot];
  return object.state == State::kLive && object.serial == serial &&
         store_.namespaces.at(object.space)->state == State::kLive;
}

std::vector<Slot> Drain::chain_to(Slot tip, const std::vector<bool>& is_left_out) const {
  std::vector<Slot> chain;
  for (Slot slot = tip; chain.size() < KVS_KEYS_MAX && (slot >= is_left_out.size() || !is_left_out[slot]);) {
    chain.push_back(slot);
    const ObjectRecord& object = store_.objects[slot];
    if (!is_there(object.parent, object.parent_serial)) break;
    slot = object.parent;
  }
  std::ranges::reverse(chain);
  return chain;
}

// Each branch goes whole to one peer, which pulls only what it lacks.
void Drain::push(const Candidate& tip, Time now) {
  const NamespaceRecord& space = *store_.namespaces.at(store_.objects[tip.slot].space);
  const Address heir = heirs_[next_heir_++ % heirs_.size()];
  const std::string own = peers_.address();
  std::vector<Slot> chain = chain_to(tip.slot, {});
  Request ask{.verb = "push",
              .namespaces = {as_bytes(space.name())},
              .layouts = {as_bytes(space.layout())},
              .address = own,
              .role = peers_.role.name};
  for (const Slot slot : chain) ask.keys.push_back(as_bytes(store_.objects[slot].key()));
  try {
    LinkRef link = peers_.links.demand(heir, now);
    if (!link->wake(now)) throw Error(KVS_PEER_FAILED, "{}", link->trouble());
    Hold& hold = add_task(store_.holds, jobs_, jobs_.own_id(), std::move(chain));
    Push& job = jobs_.start<Push>(hold, now, peers_.leases, std::move(link), encode(ask), std::nullopt, ask.keys.size(),
                                  Time::max());
    job.parent = id();
    jobs_.wake(id());  // The push may have failed at once.
    flights_.push_back({hold.id(), job.outcome(), tip, heir});
  } catch (const Error& error) {
    disinherit(heir, tip, error.what());
  }
}

void Drain::land(const Flight& flight) {
  const std::vector<Slot>& chain = store_.holds.find(flight.hold)->entries;
  for (size_t item = 0; item < chain.size(); ++item) {
    const ObjectRecord& object = store_.objects[chain[item]];
    if (flight.outcome->statuses[item] != KVS_OK ||
        !counted_.insert(uint64_t{object.serial} << 32U | chain[item]).second)
      continue;
    ++handed_->objects;
    handed_->bytes += object.size;
  }
  store_.release(flight.hold);
  const kvs_status status = flight.outcome->status;
  if (status != KVS_OK && status != KVS_NOT_FOUND) disinherit(flight.heir, flight.tip, flight.outcome->cause);
}

void Drain::disinherit(const Address& heir, const Candidate& tip, std::string_view cause) {
  std::erase(heirs_, heir);
  candidates_.push_back(tip);
  last_cause_ = fmt::format("no peer takes more; {}", cause);
}

bool Drain::stop(Time now) {
  for (const Flight& flight : std::exchange(flights_, {})) {
    jobs_.cancel(flight.hold, now);
    land(flight);
  }
  return true;
}

}  // namespace kvside

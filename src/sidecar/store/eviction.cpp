#include "sidecar/store/eviction.h"

#include <algorithm>
#include <boost/sort/spreadsort/integer_sort.hpp>

namespace kvside {
namespace {

using kinds::kSpare, kinds::kSpilled;

// The newest objects, one in this many, are safe: the rest of their chain, or their first reader, may be on its way.
constexpr size_t kNurseryShare = 64;
// Only its own new objects push on a pool's nursery. Beside other pools it is emptied by age too, so many at a choice.
// Or a pool that stores no more would keep those objects for ever, and with them all their ancestors.
constexpr uint32_t kNurseryEpochs = 2, kWeanedPerChoice = 64;
// A queue can hold nothing but parents. After this many choices for one victim, age alone decides, which ends the walk.
constexpr unsigned kChoicesMax = 64;
// A choice compares the first pool, and in turn as many others as make up this number.
constexpr unsigned kPoolsCompared = 8;

// A search ahead of need passes so many parents and held objects. The next search goes on from there.
constexpr size_t kPassedAheadMax = 16384;

// One request may walk up so many ancestors.
constexpr uint32_t kAdoptionSteps = 8192;

constexpr unsigned kTraitsKindShift = 32;
// The order of use is not the order in memory, so a restore fetches this many nodes ahead.
constexpr size_t kRestoreLookahead = 32;

Kind stored_kind(const UseHistory& use) { return kinds::from_stored(use.traits >> kTraitsKindShift); }

// Its own clients use it so often that a copy here is worth its room.
constexpr uint32_t kHotEpochs = 2;
bool is_hot(Wait wait) { return kinds::history_of(wait.kind) >= kinds::kReusedOften && wait.age < kHotEpochs; }

}  // namespace

bool was_reused(const UseHistory& use) { return kinds::was_reused(stored_kind(use)); }

Eviction::Eviction(std::span<ObjectRecord> objects, EvictionPolicy policy, uint64_t arena_bytes)
    : objects_(objects),
      learns_(policy == EvictionPolicy::kLearned),
      arena_bytes_(arena_bytes),
      nodes_(objects.size()),
      ghosts_(objects.size()) {
  rank(kNoTenant, Priority::kNormal);
}

void Eviction::rank(TenantId pool, std::optional<Priority> priority) {
  for (Contest& contest : by_priority_) {
    std::erase(contest.pools, pool);
    contest.choice.reset();
  }
  if (priority) by_priority_[static_cast<size_t>(*priority)].pools.push_back(pool);
  pools_[pool].own = {.pools = {pool}};
}

void Eviction::move(Slot slot, TenantId pool) {
  recall(slot);
  unlink(slot);
  --pools_[nodes_[slot].pool].live;
  ++pools_[nodes_[slot].pool = pool].live;
  link(slot, Place::kQueue, kOld);
}

void Eviction::tick() {
  ++now_;
  returned_ = 0;
  steps_left_ = kAdoptionSteps;
  luck_ = std::countr_zero(random_());
  model_.next_request();
  if (!epoch_clock_.tick()) return;
  ++epoch_;
  model_.next_epoch(live_);
}

void Eviction::add(Slot slot, const Arrival& arrival) {
  const Slot parent = parent_of(slot);
  gain_child(parent);
  Pool& pool = pools_[nodes_[slot].pool];
  ++live_;
  ++pool.live;
  if (arrival.idle_us) {
    stamp(slot, kSpilled, Place::kQueue);
    objects_[slot].use.last_use -= std::min(*arrival.idle_us, kFirstTime);
    model_.begin(wait_of(slot), 1);
    return pass_time(objects_[slot].size);
  }
  if (!learns_) return stamp(slot, 0, Place::kQueue);

  stamp(slot, classify(parent, arrival), Place::kNursery);
  model_.begin(wait_of(slot), 1);
  // Two at a time, so that the nursery can shrink.
  for (int i = 0; i < 2 && pool.nursery_size > pool.live / kNurseryShare; ++i) wean(pool.nursery[kOld]);
  pass_time(objects_[slot].size);
}

void Eviction::wean(Slot slot) {
  unlink(slot);
  link(slot, Place::kQueue, kYoung);
}

void Eviction::wean_overdue(const Pool& pool) {
  for (uint32_t i = 0; i < kWeanedPerChoice && pool.nursery_size != 0; ++i) {
    if (wait_of(pool.nursery[kOld]).age < kNurseryEpochs) return;
    wean(pool.nursery[kOld]);
  }
}

void Eviction::restore(std::span<const Slot> slots) {
  std::vector<std::pair<uint64_t, Slot>> by_age;
  by_age.reserve(slots.size());
  for (const Slot slot : slots) {
    const UseHistory& use = objects_[slot].use;
    by_age.emplace_back(use.last_use, slot);
    nodes_[slot].kind = learns_ ? stored_kind(use) : 0;
    if (nodes_[slot].kind == kSpare) nodes_[slot].kind = kSpilled;  // The other copy may have gone meanwhile.
    nodes_[slot].epoch = static_cast<uint32_t>(use.traits);
    epoch_ = std::max(epoch_, nodes_[slot].epoch);
    if (const Slot parent = parent_of(slot)) ++nodes_[parent].children;
  }
  boost::sort::spreadsort::integer_sort(by_age.begin(), by_age.end(),
                                        [](const auto& entry, unsigned shift) { return entry.first >> shift; });
  for (size_t i = 0; i < by_age.size(); ++i) {
    if (i + kRestoreLookahead < by_age.size()) __builtin_prefetch(&nodes_[by_age[i + kRestoreLookahead].second]);
    const auto [last_use, slot] = by_age[i];
    link(slot, Place::kQueue, kYoung);
    model_.begin(wait_of(slot), 1);
    ++pools_[nodes_[slot].pool].live;
    now_ = clock_ = std::max(last_use, kFirstTime);
  }
  live_ = slots.size();
}

void Eviction::adopt(Slot child, Slot parent) {
  if (parent == kNoSlot || objects_[parent].state != State::kLive || parent_of(child) != kNoSlot) return;
  // Keys can come in any order, and a circle would never be evicted. The child has no parent, so it could only be the
  // root.
  Slot root = parent == adopted_ ? adopted_root_ : parent;
  for (; parent_of(root) != kNoSlot; root = parent_of(root), --steps_left_) {
    if (steps_left_ == 0) return;
  }
  if (root == child) return;
  link_up(child, parent);
  adopted_ = child;
  adopted_root_ = root;
}

void Eviction::reclaim(Slot orphan, Slot parent) {
  if (!is_condemned(orphan) || parent_of(orphan) != kNoSlot || is_condemned(parent)) return;
  if (objects_[parent].state != State::kLive) return;
  adopt(orphan, parent);
  nodes_[orphan].end = kYoung;
  shelter(orphan);
}

void Eviction::link_up(Slot child, Slot parent) {
  objects_[child].parent = parent;
  objects_[child].parent_serial = objects_[parent].serial;
  if (!is_in_front(child)) gain_child(parent);
}

void Eviction::use(std::span<const Slot> slots, bool by_peer) {
  for (auto next = slots.begin(); next != slots.end();) {
    if (*next == kNoSlot) {
      ++next;
      continue;
    }
    // Neighbours in a chain mostly share their history, and the model hears of them together.
    const Wait wait = wait_of(*next);
    // Only this node's own clients make an object hot.
    const Kind kind = !learns_                   ? 0
                      : by_peer && !is_hot(wait) ? kinds::after_reuse(kinds::kPulled, wait.age, 0)
                                                 : after_reuse(wait);
    uint32_t count = 0;
    for (; next != slots.end() && *next != kNoSlot && wait_of(*next) == wait; ++next, ++count) {
      if (is_in_front(*next)) recall(*next);
      unlink(*next);
      stamp(*next, kind, Place::kQueue);
    }
    if (!learns_) continue;
    model_.hit(wait, count);
    model_.begin({.kind = kind, .age = 0}, count);
  }
}

void Eviction::remove(Slot slot, uint64_t identity) {
  if (learns_) {
    std::optional<Wait> forgotten = wait_of(slot);
    if (identity != 0) {
      // The room is for a newer object. Without this, no request could evict the one before it.
      if (const Slot oldest = pools_[nodes_[slot].pool].nursery[kOld]) wean(oldest);
      ghosts_.fit(live_);
      forgotten = ghosts_.put(identity, *forgotten, epoch_);
    }
    if (forgotten) model_.abandon(*forgotten, 1);
  }
  --live_;
  adopted_ = kNoSlot;
  const Slot parent = is_in_front(slot) ? kNoSlot : leave_parent(slot);
  unlink(slot);
  --pools_[std::exchange(nodes_[slot].pool, kNoTenant)].live;
  nodes_[slot].children = 0;
  reconsider(parent);
}

Slot Eviction::leave_parent(Slot child) {
  const Slot parent = parent_of(child);
  const bool can_go = parent != kNoSlot && --nodes_[parent].children == 0 && nodes_[parent].place == Place::kParents;
  return can_go ? parent : kNoSlot;
}

Slot Eviction::victim(uint32_t spared_chain, TenantId owner) {
  const auto first_of = [&](Contest& contest) {
    const Slot slot = bytes_spare_ + bytes_condemned_ != 0 ? first_of_front(contest) : kNoSlot;
    return slot != kNoSlot ? slot : victim_of(contest, spared_chain);
  };
  if (owner != kNoTenant) return first_of(pools_[owner].own);
  for (const Priority priority : {Priority::kLow, Priority::kNormal, Priority::kHigh}) {
    Contest& contest = by_priority_[static_cast<size_t>(priority)];
    if (contest.pools.empty()) continue;
    if (const Slot slot = first_of(contest)) return slot;
  }
  return kNoSlot;
}

Slot Eviction::victim_of(Contest& contest, uint32_t spared_chain, size_t passed_max) {
  const std::optional<Choice>& choice = contest.choice;
  if (std::exchange(contest.chosen_at, now_) != now_) contest.choice.reset();
  for (unsigned choices = 0;; --passed_max) {
    if (passed_max == 0) return kNoSlot;
    if (chosen(choice) == kNoSlot) choose(contest, learns_ && ++choices <= kChoicesMax);
    const Slot slot = choice ? chosen(choice) : newborn(contest);
    if (slot == kNoSlot) break;
    nodes_[slot].end = choice ? choice->end : kYoung;
    if (nodes_[slot].pins == 0 && nodes_[slot].children == 0) return slot;
    reconsider(slot);
  }
  for (const TenantId pool : contest.pools) {
    const Queue& parents = pools_[pool].parents;
    while (parents[kOld] != kNoSlot && nodes_[parents[kOld]].pins != 0) reconsider(parents[kOld]);
    if (parents[kOld] != kNoSlot && objects_[parents[kOld]].chain != spared_chain) return parents[kOld];
  }
  return kNoSlot;
}

Slot Eviction::parent_of(Slot slot) const {
  const ObjectRecord& child = objects_[slot];
  const ObjectRecord& parent = objects_[child.parent];
  return parent.state == State::kLive && parent.serial == child.parent_serial ? child.parent : kNoSlot;
}

Kind Eviction::classify(Slot parent, const Arrival& arrival) {
  if (const std::optional<Wait> wait = ghosts_.take(arrival.identity, epoch_)) {
    model_.miss(*wait);
    ++returned_;
    stored_again_ += arrival.pulled || wait->kind == kSpare ? 0 : 1;
    // Two nodes that both keep reading an object must not hand it back and forth.
    return wait->kind == kSpare && wait->age < kHotEpochs ? kinds::kReusedOften : after_reuse(*wait);
  }
  if (arrival.pulled) return kinds::kPulled;
  const uint32_t unseen = arrival.batch_size - std::min(returned_, arrival.batch_size);
  return kinds::of_new(nodes_[parent].kind, unseen, arrival.ends_batch);
}

void Eviction::stamp(Slot slot, Kind kind, Place place) {
  nodes_[slot].kind = kind;
  nodes_[slot].epoch = epoch_;
  UseHistory& use = objects_[slot].use;
  use = {.last_use = now_,
         .traits = uint64_t{use.ttl_seconds()} << UseHistory::kTtlShift | uint64_t{kind} << kTraitsKindShift | epoch_};
  link(slot, place, kYoung);
}

void Eviction::pass_time(uint64_t stored_bytes) {
  const double of_table = 1.0 / static_cast<double>(objects_.size());
  const double of_arena = static_cast<double>(extent_bytes(stored_bytes)) / static_cast<double>(arena_bytes_);
  epoch_clock_.owe(std::max(of_table, of_arena) * ReuseModel::kEpochsPerTurnover);
}

// The next object of the current choice, if it has one left.
Slot Eviction::chosen(const std::optional<Choice>& choice) const {
  const Slot slot = choice ? pools_[choice->pool].queues[choice->kind][choice->end] : kNoSlot;
  return slot != kNoSlot && objects_[slot].use.last_use == choice->last_use ? slot : kNoSlot;
}

Slot Eviction::newborn(const Contest& contest) const {
  for (const TenantId pool : contest.pools) {
    if (const Slot slot = pools_[pool].nursery[kOld]) return slot;
  }
  return kNoSlot;
}

// The young end is for reuse that comes late, as in a loop: what has waited longest is then nearest to its hit.
void Eviction::choose(Contest& contest, bool by_worth) {
  std::optional<Choice> least;
  float least_worth = 0;
  const size_t count = contest.pools.size();
  for (size_t seen = 0, compared = 0; seen < count && (compared < kPoolsCompared || !least); ++seen) {
    const TenantId pool = contest.pools[seen == 0 ? 0 : 1 + contest.turn++ % (count - 1)];
    if (pools_[pool].live == 0) continue;
    ++compared;
    if (count > 1) wean_overdue(pools_[pool]);
    for (Kind kind = 0; kind < kinds::kCount; ++kind) {
      const Queue& queue = pools_[pool].queues[kind];
      if (queue[kOld] == kNoSlot) continue;
      for (const End end : {kOld, kYoung}) {
        const Slot slot = queue[end];
        const float worth = by_worth ? worth_of(slot) : 0;
        if (!least || worth < least_worth || (worth == least_worth && objects_[slot].use.last_use < least->last_use)) {
          least = {pool, kind, end, objects_[slot].use.last_use};
          least_worth = worth;
        }
        if (!by_worth) break;
      }
    }
  }
  contest.choice = least;
}

// ---- The front ----

Slot Eviction::next_to_condemn(Priority highest) {
  for (const Priority priority : {Priority::kLow, Priority::kNormal, Priority::kHigh}) {
    Contest& contest = by_priority_[static_cast<size_t>(priority)];
    const Slot slot = contest.pools.empty() ? kNoSlot : victim_of(contest, 0, kPassedAheadMax);
    if (slot != kNoSlot && nodes_[slot].children == 0) return slot;
    if (priority == highest) break;
  }
  return kNoSlot;
}

Slot Eviction::condemn(Slot slot) {
  unlink(slot);
  link(slot, Place::kCondemned, kYoung);
  reconsider(leave_parent(slot));
  const Slot parent = parent_of(slot);
  Node& node = nodes_[parent];
  if (node.place != Place::kQueue || node.pins != 0 || node.children != 0) return kNoSlot;
  const End end = node.kind == nodes_[slot].kind ? nodes_[slot].end : node.end;
  if (queue_of(node)[end] != parent) return kNoSlot;
  node.end = end;
  return parent;
}

void Eviction::pardon(std::span<const Slot> slots) {
  for (const Slot slot : slots) {
    if (nodes_[slot].place == Place::kCondemned) shelter(slot);
  }
}

void Eviction::make_spare(Slot slot) {
  model_.abandon(wait_of(slot), 1);
  const Slot parent = is_in_front(slot) ? kNoSlot : leave_parent(slot);
  unlink(slot);
  stamp(slot, kSpare, Place::kSpares);
  reconsider(parent);
}

void Eviction::promise(std::span<const Slot> slots) {
  tick();
  for (const Slot slot : slots) objects_[slot].use.last_use = now_;
}

// The peer's lock was the last use of the chain's end. An object that is held, or was used or promised since, may be
// one that this node is telling the peer about at this moment. One with several other children is a prefix that many
// share.
void Eviction::copied(std::span<const Slot> chain) {
  const uint64_t locked_at = chain.empty() ? 0 : objects_[chain.back()].use.last_use;
  for (size_t index = chain.size(); index-- > 0;) {
    const Slot slot = chain[index];
    const Node& node = nodes_[slot];
    if (node.kind == kSpare || node.pins != 0 || node.children > 1 || is_hot(wait_of(slot))) return;
    if (objects_[slot].use.last_use > locked_at) return;
    make_spare(slot);
  }
}

void Eviction::take_over(Slot slot, uint64_t idle_us) {
  const uint64_t last_use = std::max(objects_[slot].use.last_use + 1, now_ - std::min(idle_us, kFirstTime));
  if (is_in_front(slot) || nodes_[slot].kind == kSpare) {
    model_.abandon(wait_of(slot), 1);
    recall(slot);
    unlink(slot);
    stamp(slot, kSpilled, Place::kQueue);
    model_.begin(wait_of(slot), 1);
  }
  objects_[slot].use.last_use = last_use;
}

void Eviction::shelter(Slot slot) {
  if (!is_in_front(slot)) return;
  recall(slot);
  reconsider(slot);
}

Slot Eviction::first_of_front(const Contest& contest) {
  for (Queue Pool::*const queue : {&Pool::spares, &Pool::condemned}) {
    for (const TenantId pool : contest.pools) {
      while (const Slot slot = (pools_[pool].*queue)[kOld]) {
        if (nodes_[slot].pins == 0) return slot;
        shelter(slot);
      }
    }
  }
  return kNoSlot;
}

// Makes an object of the front a child again, and its ancestors too. They are all overdue, and wait as parents do.
void Eviction::recall(Slot slot) {
  while (slot != kNoSlot && is_in_front(slot)) {
    unlink(slot);
    link(slot, Place::kParents, kYoung);
    slot = parent_of(slot);
    if (slot != kNoSlot) ++nodes_[slot].children;
  }
}

void Eviction::gain_child(Slot parent) {
  if (parent == kNoSlot) return;
  ++nodes_[parent].children;
  recall(parent);
}

// ---- Queues ----

// Puts an overdue object, if there is one, where it belongs. A spare copy takes its spare ancestors along.
void Eviction::reconsider(Slot slot) {
  for (; slot != kNoSlot; slot = leave_parent(slot)) {
    unlink(slot);
    Node& node = nodes_[slot];
    if (node.pins != 0) {
      node.place = Place::kAside;
      return;
    }
    if (node.children != 0) return link(slot, Place::kParents, kYoung);
    if (node.kind != kSpare) return link(slot, Place::kQueue, node.end);
    link(slot, Place::kSpares, kYoung);
  }
}

inline Eviction::Queue& Eviction::queue_of(const Node& node) {
  Pool& pool = pools_[node.pool];
  if (node.place == Place::kQueue) return pool.queues[node.kind];
  if (node.place >= Place::kSpares) return node.place == Place::kSpares ? pool.spares : pool.condemned;
  return node.place == Place::kNursery ? pool.nursery : pool.parents;
}

inline void Eviction::unlink(Slot slot) {
  Node& node = nodes_[slot];
  if (node.place != Place::kNowhere && node.place != Place::kAside) {
    if (node.place == Place::kNursery) --pools_[node.pool].nursery_size;
    if (is_in_front(slot)) bytes_in(node.place) -= extent_bytes(objects_[slot].size);
    Queue& queue = queue_of(node);
    const auto [older, younger] = node.next;
    (older != kNoSlot ? nodes_[older].next[kYoung] : queue[kOld]) = younger;
    (younger != kNoSlot ? nodes_[younger].next[kOld] : queue[kYoung]) = older;
  }
  node.place = Place::kNowhere;
}

inline void Eviction::link(Slot slot, Place place, End end) {
  Node& node = nodes_[slot];
  node.place = place;
  if (place == Place::kNursery) ++pools_[node.pool].nursery_size;
  if (is_in_front(slot)) bytes_in(place) += extent_bytes(objects_[slot].size);
  Queue& queue = queue_of(node);
  const End other = end == kOld ? kYoung : kOld;
  node.next[end] = kNoSlot;
  node.next[other] = queue[end];
  (queue[end] != kNoSlot ? nodes_[queue[end]].next[end] : queue[other]) = slot;
  queue[end] = slot;
}

}  // namespace kvside

#include "sidecar/fetch/window.h"

#include "shm/hash.h"
#include "sidecar/fetch/disk_source.h"
#include "sidecar/fetch/object_store_source.h"

namespace kvside {
namespace {

// Each round rules out a source or a copy, or brings objects. So only a faulty peer gets a window this far.
constexpr size_t kRoundsMax = 4096;
// A pull of this size or more waits for further peers to answer, for about a quarter of what one peer would take.
constexpr uint64_t kSharedPullBytes = uint64_t{8} << 20U, kBytesPerMillisecondWaited = uint64_t{16} << 20U;
constexpr uint64_t kMillisecondsWaitedMax = 20;

}  // namespace

Window::Window(FetchGoal& goal, size_t first_key, size_t keys, std::span<const LinkRef> leads, kvs_status shortfall)
    : goal_(goal),
      wanted_{goal, first_key, goal.query.part(first_key, keys).keys, shortfall},
      has_leads_(!leads.empty()) {
  if (goal.sources.disk) sources_.push_back(std::make_unique<DiskSource>(wanted_));
  if (goal.sources.object_store) sources_.push_back(std::make_unique<ObjectStoreSource>(wanted_));
  for (const LinkRef& link : goal.sources.links) add_peer(link);
  for (const LinkRef& link : leads) add_peer(link);
}

PeerSource* Window::add_peer(const LinkRef& link) {
  if (source_at(*link) != nullptr) return nullptr;
  auto source = std::make_unique<PeerSource>(wanted_, link);
  peers_.push_back(source.get());
  sources_.push_back(std::move(source));
  return peers_.back();
}

PeerSource* Window::source_at(const Link& link) {
  const auto found = std::ranges::find(peers_, &link, [](const PeerSource* peer) { return peer->link().get(); });
  return found != peers_.end() ? *found : nullptr;
}

bool Window::step(bool is_alone, bool follows_a_read, Time now) {
  if (phase_ == Phase::kAsking) return plan(now);
  if (phase_ == Phase::kReading) return !follows_a_read && commit(is_alone, now);
  if (phase_ != Phase::kParked || !is_alone) return false;
  ask(true, now);
  return true;
}

void Window::renew_leases(Time now) {
  for (PeerSource* peer : peers_) peer->renew_if_due(now);
}

// ---- Asking ----

void Window::ask(bool is_alone, Time now) {
  ++rounds_;
  phase_ = Phase::kAsking;
  was_alone_ = is_alone;
  is_covered_ = false;
  delivery_.reset();
  sharing_deadline_.reset();
  asking_deadline_ = now + (goal_.deadline - now) / 2;
  for (const auto& source : sources_) {
    if (source->distance() != Distance::kPeer) source->ask({}, now);
  }
  find_missing();
  for (PeerSource* peer : peers_) peer->ask(missing_, now);
  goal_.has_asked = true;
  if (!has_leads_) search(now);
}

void Window::find_missing() {
  const std::span<const Slot> held = wanted_.held();
  missing_.clear();
  for (uint32_t entry = final_keys_ * goal_.ranks(); entry < held.size(); ++entry) {
    const bool is_here = held[entry] != kNoSlot || (goal_.sources.disk && sources_.front()->offer[entry].flags != 0);
    const uint32_t key = entry / goal_.ranks();
    if (!is_here && (missing_.empty() || missing_.back() != key)) missing_.push_back(key);
  }
}

void Window::search(Time now) {
  if (goal_.sources.directory == nullptr || missing_.empty() || std::exchange(has_searched_, true)) return;
  const size_t ranks = goal_.ranks();
  std::vector<uint32_t> lacking;
  for (const uint32_t key : missing_) {
    for (uint32_t entry = key * ranks; key >= final_keys_ && entry < (key + 1) * ranks; ++entry) {
      if (wanted_.held()[entry] == kNoSlot) lacking.push_back(entry);
    }
  }
  std::vector<PeerDirectory::Object> objects;
  for (const uint32_t entry : sought_ = PeerDirectory::sample(lacking))
    objects.emplace_back(wanted_.space_of(entry), wanted_.key_of(entry));
  if (objects.empty()) return;
  search_ = goal_.job.new_id();
  goal_.sources.directory->find_peers(search_, objects, !goal_.query.each, now);
}

void Window::follow(uint64_t search, Leads leads, Time now) {
  if (search != search_) return;
  search_ = 0;
  if (phase_ != Phase::kAsking) return;
  for (const LinkRef& link : std::exchange(leads.links, {})) {
    if (PeerSource* peer = add_peer(link)) peer->ask(missing_, now);
  }
  leads_ = std::move(leads);
}

// Some answer may still come.
bool Window::is_open() const { return search_ != 0 || std::ranges::any_of(sources_, &Source::is_asking); }

// Asks the spares, if the peers that the directory named first turn out not to have what it said.
bool Window::ask_further(Time now) {
  const auto has_last_hinted = [&](const PeerSource* peer) {
    return !peer->offer.empty() && peer->offer[sought_[leads_.last_hinted]].flags != 0;
  };
  if (!leads_.spares || std::ranges::any_of(peers_, has_last_hinted)) return false;
  follow(search_, {leads_.spares(now)}, now);
  return true;
}

// ---- Planning ----

// Goes ahead once the offers cover every key, or no more will come in time.
bool Window::plan(Time now) {
  Fetches& fetches = goal_.fetches;
  if (blocker_ && fetches.claims.contains(*blocker_)) {
    fetches.blocked.insert(goal_.job.id());
    return false;
  }
  blocker_.reset();
  // With nothing on offer there is no pull to save time for.
  const auto has_some = [](const auto& source) {
    return source->distance() != Distance::kPeer && std::ranges::any_of(source->offer, &Extent::flags);
  };
  if (is_open() && std::ranges::none_of(peers_, &PeerSource::has_lease) && std::ranges::none_of(sources_, has_some))
    return false;
  // The room of a large lease that has just ended may be needed.
  if (fetches.store.holds.unpin_slice()) return true;

  take_local();
  std::vector<Offer> offers;
  for (const auto& source : sources_) {
    source->refresh(now);
    offers.push_back({source->offer, source->distance()});
  }
  if (!is_open() && ask_further(now)) return true;
  const Plan plan = plan_reads(wanted_.held(), goal_.ranks(), final_keys_, goal_.query.each, offers);
  // The object store is for what no peer has.
  const bool wants_peers = !plan.is_complete || std::ranges::any_of(plan.reads, [&](const Plan::Read& read) {
    return offers[read.offer].distance == Distance::kObjectStore;
  });
  if (wants_peers && !is_open()) search(now);
  if (wants_peers && is_open()) {
    if (now < asking_deadline_) return false;
    wanted_.note(KVS_TIMEOUT);
  }
  if (plan.is_complete && awaits_more_peers(plan, now)) return false;
  for (auto read = plan.reads.rbegin(); read != plan.reads.rend() && !fetches.claims.empty(); ++read) {
    const uint64_t object = identity(wanted_.space_of(read->entry), wanted_.key_of(read->entry));
    if (!fetches.claims.contains(object)) continue;
    blocker_ = object;
    return true;
  }
  delivery_.emplace(wanted_, plan, sources_, now);
  is_covered_ = plan.is_complete && delivery_->has_all_room();
  phase_ = Phase::kReading;
  return true;
}

// Peers that hold the same prefix can each send a part.
bool Window::awaits_more_peers(const Plan& plan, Time now) {
  uint64_t bytes = 0;
  for (const auto [entry, offer] : plan.reads)
    bytes += sources_[offer]->distance() != Distance::kPeer ? 0 : sources_[offer]->offer[entry].size;
  if (bytes < kSharedPullBytes || std::ranges::none_of(peers_, &PeerSource::is_asking)) return false;
  if (!sharing_deadline_)
    sharing_deadline_ = now + Millis(std::min(1 + bytes / kBytesPerMillisecondWaited, kMillisecondsWaitedMax));
  if (now >= std::min(*sharing_deadline_, asking_deadline_)) return false;
  goal_.fetches.jobs.tick_by(*sharing_deadline_);
  return true;
}

// Holds what has come to this node since the lock, as by another fetch.
void Window::take_local() {
  const size_t first = final_keys_ * goal_.ranks();
  const std::vector<Slot> found =
      goal_.fetches.store.find({goal_.query.spaces, wanted_.keys.subspan(final_keys_), true});
  for (size_t index = 0; index < found.size(); ++index) {
    if (found[index] != kNoSlot && wanted_.held()[first + index] == kNoSlot)
      hold(first + index, found[index],
           peers_.empty() && goal_.sources.object_store ? Distance::kObjectStore : Distance::kPeer);
  }
  pass_whole_keys(wanted_.keys.size());
}

// A miss becomes final only with the window's end: a later round may still bring it, or learn why it is missing.
void Window::pass_whole_keys(size_t end) {
  while (final_keys_ < end && goal_.is_whole(final_key())) ++final_keys_;
}

// `from` is a guess for what another fetch has brought.
void Window::hold(size_t entry, Slot slot, Distance from) {
  const size_t in_lease = wanted_.first_key * goal_.ranks() + entry;
  goal_.fetches.store.holds.set(goal_.lease, in_lease, slot);
  const bool was_missing = std::ranges::binary_search(missing_, entry / goal_.ranks());
  goal_.lease.origins[in_lease] = from == Distance::kDisk || !was_missing ? Extent::kFromDisk
                                  : from == Distance::kPeer               ? Extent::kPulled
                                                                          : Extent::kFromObjectStore;
}

// ---- Reading ----

void Window::landed(const payload::Landed& news, Time now) {
  if (delivery_) delivery_->landed(news, now);
}

std::vector<LinkRef> Window::suppliers() const {
  std::vector<LinkRef> links;
  for (const PeerSource* peer : peers_) {
    if (delivery_ && delivery_->reads_from(*peer)) links.push_back(peer->link());
  }
  return links;
}

// This does not change during a round.
bool Window::has_other_sources() const {
  const bool may_search = goal_.sources.directory != nullptr && !has_searched_;
  return rounds_ < kRoundsMax && (sources_.size() > 1 || leads_.spares || may_search);
}

bool Window::commit(bool is_alone, Time now) {
  const bool stops_at_failure = !has_other_sources() && !goal_.query.each;
  const bool has_moved = delivery_->commit(std::bind_front(&Window::hold, this), stops_at_failure);
  const std::optional<size_t> pending = delivery_->pending_key(), failed = delivery_->failed_key();
  if (failed) is_covered_ = false;
  if (pending) pass_whole_keys(*pending);
  if (failed && stops_at_failure) {
    end(now);
  } else if (pending || delivery_->is_transferring()) {
    return has_moved;
  } else {
    end_round(is_alone, now);
  }
  return true;
}

void Window::end_round(bool is_alone, Time now) {
  const bool has_failures = delivery_->failed_key().has_value();
  const auto has_more = [&](const PeerSource* peer) { return peer->cut_by != KVS_OK && delivery_->reads_from(*peer); };
  const auto was_short_of_room = [](const PeerSource* peer) { return peer->cut_by != KVS_OK || peer->was_at_limit(); };
  if (has_failures ? has_other_sources() : rounds_ < kRoundsMax && std::ranges::any_of(peers_, has_more)) {
    const auto spares = std::exchange(leads_, {}).spares;
    if (spares && has_failures) {
      for (const LinkRef& link : spares(now)) add_peer(link);
    }
    ask(is_alone, now);
  } else if (!is_covered_ && !was_alone_ && std::ranges::any_of(peers_, was_short_of_room)) {
    if (wanted_.shortfall == KVS_LIMIT) wanted_.shortfall = KVS_OK;
    phase_ = Phase::kParked;
  } else {
    end(now);
  }
}

void Window::end(Time now) {
  if (std::exchange(phase_, Phase::kEnded) == Phase::kEnded) return;
  if (delivery_) delivery_->abandon();
  for (const auto& source : sources_) {
    source->release(now);
    wanted_.note(source->cut_by);
  }
}

void Window::report_copies(size_t final_keys, Time now) {
  for (PeerSource* peer : peers_) peer->report_copies(final_keys - std::min(final_keys, wanted_.first_key), now);
}

}  // namespace kvside

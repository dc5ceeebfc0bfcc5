#include "sidecar/fetch/fetch.h"

namespace kvside {
namespace {

// Reserving or committing a window is one slice. With blocks of 70 KiB, these windows keep 280 MiB in flight.
constexpr size_t kWindowObjects = kChangesPerSlice, kWindowsMax = 4;
static_assert(kWindowObjects >= KVS_RANKS_MAX);

bool is_active(const Window& window) {
  return window.phase() == Window::Phase::kAsking || window.phase() == Window::Phase::kReading;
}

}  // namespace

Fetch::Fetch(uint64_t id, Hold& lease, Fetches& fetches, Caller caller, const Query& query, FetchSources sources,
             Time deadline)
    : DirectoryUser(id, lease.id()),
      spaces_(query.spaces.begin(), query.spaces.end()),
      goal_{fetches, *this, lease, {spaces_, query.keys, query.each, query.peek}, std::move(sources), deadline},
      first_shortfall_(lease.shortfall) {
  started_by = std::move(caller);
  lease.origins.resize(lease.entries.size());
  final_keys_ = next_key_ = (std::ranges::find(lease.entries, kNoSlot) - lease.entries.begin()) / spaces_.size();
  scanned_keys_ = query.each ? std::min(query.keys.size(), goal_.sources.keys_sought) : final_keys_;
}

// ---- Events ----

void Fetch::tell(const Link& link, const std::function<void(PeerSource&)>& event) {
  for (std::list<Window>* windows : {&windows_, &spent_}) {
    for (Window& window : *windows) {
      PeerSource* source = window.source_at(link);
      if (source == nullptr) continue;
      event(*source);
      goal_.fetches.jobs.wake(id());
    }
  }
}

void Fetch::link_up(Link& link, Time now) {
  tell(link, [&](PeerSource& source) { source.link_up(now); });
}

void Fetch::link_lost(Link& link, kvs_status why, Time /*now*/) {
  tell(link, [&](PeerSource& source) { source.link_lost(why); });
}

void Fetch::answered(Link& link, const Reply& reply, Time now) {
  tell(link, [&](PeerSource& source) { source.answered(reply, now); });
}

void Fetch::follow(uint64_t search, const Leads& leads, Time now) {
  if (phase_ != Phase::kPulling || goal_.is_stale()) return;
  for (Window& window : windows_) window.follow(search, leads, now);
  goal_.fetches.jobs.wake(id());
}

void Fetch::landed(const payload::Landed& news, Time now) {
  for (std::list<Window>* windows : {&windows_, &spent_}) {
    for (Window& window : *windows) window.landed(news, now);
  }
  spent_.remove_if([](const Window& window) { return !window.is_transferring(); });
  goal_.fetches.jobs.wake(id());
}

// ---- Slices ----

void Fetch::tick(Time now) {
  if (phase_ == Phase::kPulling && goal_.is_stale()) stop(KVS_STALE, now);
  if (phase_ == Phase::kPulling && now >= goal_.deadline) stop(KVS_TIMEOUT, now);
  bool has_more = phase_ == Phase::kPulling && (scan() || pull(now));
  if (phase_ == Phase::kTrimming) has_more = trim();
  if (has_more) goal_.fetches.jobs.wake(id());
}

// Holds what the arena has past the first gap, before any window evicts it to make room.
bool Fetch::scan() {
  if (scanned_keys_ == goal_.query.keys.size()) return false;
  Store& store = goal_.fetches.store;
  Query part = goal_.query.part(scanned_keys_, keys_per_slice(goal_.ranks()));
  part.each = true;
  size_t entry = scanned_keys_ * goal_.ranks();
  for (const Slot slot : store.find(part)) {
    const bool is_charged = entry / goal_.ranks() < goal_.sources.keys_sought;
    if (slot != kNoSlot &&
        (is_charged || goal_.sources.limits->reserve(hold_id(), extent_bytes(store.objects[slot].size)))) {
      store.holds.set(goal_.lease, entry, slot);
    }
    ++entry;
  }
  scanned_keys_ += part.keys.size();
  return scanned_keys_ < goal_.query.keys.size();
}

bool Fetch::pull(Time now) {
  const auto active = std::ranges::count_if(windows_, is_active);
  bool has_worked = false, follows_a_read = false;
  for (Window& window : windows_) {
    window.renew_leases(now);
    // Of the parked windows, the first asks again.
    const bool is_alone = active == (is_active(window) ? 1 : 0) && &window == &windows_.front();
    has_worked = has_worked || window.step(is_alone, follows_a_read && !goal_.query.each, now);
    follows_a_read = follows_a_read || window.phase() == Window::Phase::kReading;
  }

  while (!windows_.empty() && windows_.front().phase() == Window::Phase::kEnded) {
    const size_t end_key = windows_.front().end_key();
    close_window(now);
    if (final_keys_ == end_key) continue;
    stop(KVS_OK, now);
    return false;
  }
  if (!has_worked && may_open_window()) {
    open_window(now);
    has_worked = true;
  }
  if (!windows_.empty()) make_final(windows_.front().final_key());
  if (windows_.empty() && next_key_ == goal_.query.keys.size()) stop(KVS_OK, now);
  return has_worked || windows_.empty();
}

// A prefix goes on only past a window that is expected to come whole.
bool Fetch::may_open_window() const {
  const auto is_settled = [&](const Window& window) {
    const bool has_planned = window.phase() == Window::Phase::kReading || window.phase() == Window::Phase::kEnded;
    return has_planned && (goal_.query.each || window.is_covered());
  };
  return next_key_ < goal_.query.keys.size() && windows_.size() < kWindowsMax &&
         std::ranges::all_of(windows_, is_settled);
}

void Fetch::open_window(Time now) {
  while (next_key_ < goal_.query.keys.size() && goal_.is_whole(next_key_)) ++next_key_;
  if (next_key_ == goal_.query.keys.size()) return;
  if (goal_.sources.directory != nullptr && !windows_.empty()) leads_ = windows_.back().suppliers();
  const bool is_alone = std::ranges::none_of(windows_, is_active);
  Window& window = windows_.emplace_back(goal_, next_key_, kWindowObjects / goal_.ranks(), leads_, first_shortfall_);
  next_key_ = window.end_key();
  window.ask(is_alone, now);
}

// For the first window, once it has ended.
void Fetch::close_window(Time now) {
  Window& window = windows_.front();
  const bool had_misses = std::exchange(has_misses_, false);
  make_final(window.end_key());
  window.report_copies(final_keys_, now);
  if (has_misses_ && shortfall_ == KVS_OK) shortfall_ = window.shortfall();
  has_misses_ = has_misses_ || had_misses;
  window.is_transferring() ? spent_.splice(spent_.end(), windows_, windows_.begin()) : windows_.pop_front();
}

// Counts the keys while they are in the lease, since the client may unlock a key as soon as it is final. A prefix stops
// at its first miss.
void Fetch::make_final(size_t end_key) {
  const size_t ranks = goal_.ranks();
  PullCounters unused;
  PullCounters& counters = goal_.query.peek ? unused : goal_.fetches.counters;
  Objects& objects = goal_.fetches.store.objects;
  std::vector<Slot> past_gap;  // The lock has not used these yet.
  for (; final_keys_ < end_key; ++final_keys_) {
    if (!goal_.is_whole(final_keys_)) {
      has_misses_ = true;
      if (goal_.query.each) continue;
      break;
    }
    uint8_t origin = 0;
    for (const uint8_t one : std::span(goal_.lease.origins).subspan(final_keys_ * ranks, ranks)) origin |= one;
    if (origin != 0) {
      ++((origin & Extent::kPulled) != 0            ? counters.keys_pulled
         : (origin & Extent::kFromObjectStore) != 0 ? counters.keys_from_object_store
                                                    : counters.keys_from_disk);
    }
    if (origin != 0 || !goal_.query.each) ++counters.keys_hit;
    for (size_t entry = final_keys_ * ranks; entry < (final_keys_ + 1) * ranks; ++entry) {
      const bool is_unused = goal_.lease.origins[entry] == 0 && !goal_.query.each && !goal_.query.peek;
      const Slot slot = goal_.lease.entries[entry];
      if (!is_unused || objects[slot].state != State::kLive) continue;
      past_gap.push_back(slot);
      if (entry >= ranks) objects.eviction().adopt(slot, goal_.lease.entries[entry - ranks]);
    }
  }
  if (!past_gap.empty()) objects.use(past_gap);
}

// ---- Ending ----

void Fetch::stop(kvs_status why, Time now) {
  // The windows past the end of a prefix say nothing about why it ended.
  const bool has_cause = has_misses_ && !goal_.query.each;
  const kvs_status cause = shortfall_;
  for (Window& window : windows_) window.end(now);
  while (!windows_.empty()) close_window(now);
  make_final(goal_.query.keys.size());
  if (has_cause) shortfall_ = cause;
  if (why != KVS_OK) shortfall_ = why;
  phase_ = Phase::kTrimming;
}

bool Fetch::trim() {
  const size_t first_key =
      std::max(final_keys_, scanned_keys_ - std::min(scanned_keys_, keys_per_slice(goal_.ranks())));
  for (size_t entry = first_key * goal_.ranks(); entry < scanned_keys_ * goal_.ranks(); ++entry) {
    if (goal_.lease.entries[entry] != kNoSlot) goal_.fetches.store.holds.set(goal_.lease, entry, kNoSlot);
  }
  scanned_keys_ = first_key;
  if (first_key == final_keys_) finish();
  return !has_ended();
}

// Only the release of a prefix's lease cancels its fetch, so there is nothing to trim.
void Fetch::cancel(Time now) {
  if (phase_ == Phase::kPulling) stop(KVS_OK, now);
  if (phase_ == Phase::kTrimming) finish();
}

void Fetch::finish() {
  phase_ = Phase::kEnded;
  goal_.lease.shortfall = has_misses_ ? shortfall_ : started_by->request().cut ? KVS_LIMIT : KVS_OK;
  if (goal_.lease.shortfall != KVS_OK) ++goal_.fetches.counters.shortfalls;
}

}  // namespace kvside

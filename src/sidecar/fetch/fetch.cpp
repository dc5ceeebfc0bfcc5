#include "sidecar/fetch/fetch.h"

#include "shm/hash.h"
#include "sidecar/loop/log.h"
#include "sidecar/peers/read_request.h"

namespace kvside {
namespace {

// Each has an id of its own.
constexpr uint64_t kRoundsMax = kIdsPerJob;

}  // namespace

bool Fetches::can_use_disk(const Query& query, kvs_status& shortfall, Time now) const {
  if (disk == nullptr || std::ranges::count(store.find_in_any_tier({query.spaces, query.keys, true}), kOnDisk) == 0) {
    return false;
  }
  if (disk->is_stalled(now)) shortfall = KVS_TIMEOUT;
  return !disk->is_stalled(now);
}

Fetch::Fetch(uint64_t id, Hold& lease, Fetches& fetches, PeerLimits* peer_limits, const Query& query, Time now,
             Millis timeout)
    : Job(id, lease.id()),
      fetches_(fetches),
      peer_limits_(peer_limits),
      disk_(query.from_disk ? fetches.disk : nullptr),
      store_(fetches.store),
      lease_(lease),
      spaces_(query.spaces.begin(), query.spaces.end()),
      each_(query.each),
      peek_(query.peek),
      first_hits_(count_hits(lease.entries, spaces_.size())),
      deadline_(now + timeout),
      asking_deadline_(now + timeout / 2),
      shortfall_(lease.shortfall) {
  for (const kvs_bytes key : query.keys) key_bytes_ += as_view(key);
  const char* next = key_bytes_.data();
  for (const kvs_bytes key : query.keys) keys_.push_back({std::exchange(next, next + key.size), key.size});
  lease_.origins.resize(lease_.entries.size());
  take_local(false);
  sort_keys();
  std::ranges::merge(missing_, recalled_, std::back_inserter(wanted_));
  if (disk_ != nullptr) offers_.push_back({.state = Offer::State::kOver});
}

Fetch::Fetch(uint64_t id, Hold& lease, Shared& shared, std::span<const std::shared_ptr<Link>> links, const Query& query,
             Time now, Millis timeout, uint64_t ticket)
    : Fetch(id, lease, shared.fetches, &shared.peer_limits, query, now, timeout) {
  shared_ = &shared;
  ticket_ = ticket;
  next_renewal_ = now + shared.peer_timeout;
  for (const auto& link : links) offers_.push_back({.link = link});
}

// ---- Asking ----

void Fetch::sort_keys() {
  missing_.clear();
  recalled_.clear();
  for (size_t key = final_keys_; key < keys_.size(); ++key) {
    if (is_whole(key)) continue;
    bool is_here = true;
    for (size_t entry = key * spaces_.size(); entry < (key + 1) * spaces_.size(); ++entry) {
      is_here = is_here && (lease_.entries[entry] != kNoSlot || on_disk(entry).flags != 0);
    }
    (is_here ? recalled_ : missing_).push_back(key);
  }
}

void Fetch::start(Time now) {
  for (Offer& offer : offers_) ask(offer, now);
  if (shared_ == nullptr || missing_.empty()) plan(now);
}

void Fetch::ask(Offer& offer, Time now) {
  const bool is_asked = offer.link && !offer.has_failed && !missing_.empty() && (round_ == 0 || offer.link->wake(now));
  offer.state = is_asked ? Offer::State::kConnecting : Offer::State::kOver;
  if (is_asked && offer.link->state() == Link::State::kUp) send_lock(offer, now);
}

std::vector<std::pair<NamespaceId, std::string_view>> Fetch::seek(size_t most) {
  is_seeking_ = true;
  const size_t ranks = spaces_.size();
  std::vector<size_t> lacking;
  for (size_t peer_entry = 0; peer_entry < missing_.size() * ranks; ++peer_entry) {
    if (lease_.entries[missing_[peer_entry / ranks] * ranks + peer_entry % ranks] == kNoSlot)
      lacking.push_back(peer_entry);
  }
  std::vector<std::pair<NamespaceId, std::string_view>> objects;
  const size_t count = std::min(most, lacking.size());
  for (size_t step = 0; step < count; ++step) {
    const size_t peer_entry =
        sought_.emplace_back(lacking[step * (lacking.size() - 1) / std::max<size_t>(count - 1, 1)]);
    objects.emplace_back(spaces_[peer_entry % ranks], as_view(keys_[missing_[peer_entry / ranks]]));
  }
  return objects;
}

void Fetch::follow(Leads leads, Time now) {
  is_seeking_ = false;
  if (phase_ != Phase::kAsking && phase_ != Phase::kBlocked) return;
  for (const auto& link : std::exchange(leads.links, {})) {
    if (offer_of(*link) != nullptr) continue;
    ask(offers_.emplace_back(Offer{.link = link}), now);
  }
  leads_ = std::move(leads);
  plan(now);
}

void Fetch::link_up(Link& link, Time now) {
  Offer* offer = offer_of(link);
  if (offer != nullptr && offer->state == Offer::State::kConnecting) send_lock(*offer, now);
}

void Fetch::link_lost(Link& link, kvs_status why, Time now) {
  Offer* offer = offer_of(link);
  if (offer == nullptr) return;
  offer->has_failed = true;
  if (offer->state == Offer::State::kOver) return;
  offer->state = Offer::State::kOver;
  note(why);
  plan(now);
}

void Fetch::answered(Link& link, const Reply& reply, Time now) {
  Offer* offer = offer_of(link);
  if (offer == nullptr || offer->state != Offer::State::kAsked || reply.id != remote_id()) return;
  offer->state = reply.extents.empty() ? Offer::State::kOver : Offer::State::kLeased;
  offer->extents = reply.extents;
  offer->ttls = reply.ttls;
  for (size_t rank = 0; rank < spaces_.size(); ++rank)
    offer->flushed_ms.push_back(FlushOrders::issued_ms(reply.orders, rank));
  if (is_stale()) return end(KVS_STALE, now);
  if (reply.status != KVS_OK) {
    note(reply.status == KVS_LAYOUT_MISMATCH || reply.status == KVS_LIMIT ? static_cast<kvs_status>(reply.status)
                                                                          : KVS_PEER_FAILED);
    send_unlock(*offer, now);
  }
  if (reply.shortfall == KVS_LIMIT) {
    note(KVS_LIMIT);
  } else if (reply.shortfall != KVS_OK) {
    offer->cut_by =
        reply.shortfall == KVS_TIMEOUT || reply.shortfall == KVS_CORRUPT ? to_status(reply.shortfall) : KVS_LIMIT;
  }
  // A copy keeps the layout that it was stored with, even if its reader gave none.
  for (size_t rank = 0; rank < std::min(spaces_.size(), reply.layouts.size()); ++rank) {
    const std::string_view layout = as_view(reply.layouts[rank]);
    if (layout.size() > KVS_LAYOUT_BYTES_MAX || !store_.namespaces.agree(spaces_[rank], layout)) {
      note(KVS_LAYOUT_MISMATCH);
      send_unlock(*offer, now);
    }
  }
  plan(now);
}

Fetch::Offer* Fetch::offer_of(const Link& link) {
  const auto found = std::ranges::find(offers_, &link, [](const Offer& offer) { return offer.link.get(); });
  return found != offers_.end() ? &*found : nullptr;
}

void Fetch::send_lock(Offer& offer, Time now) {
  Request request{
      .verb = "lock", .id = remote_id(), .each = true, .peek = peek_, .timeout_ms = offer.link->lease_life_ms()};
  for (const NamespaceId space : spaces_) {
    request.namespaces.push_back(as_bytes(store_.namespaces[space].name()));
    request.layouts.push_back(as_bytes(store_.namespaces[space].layout()));
  }
  for (const size_t key : missing_) request.keys.push_back(keys_[key]);
  request.orders = shared_->orders.of(request.namespaces);
  request.target = ticket_;
  if (ticket_ != 0) request.indices.assign(missing_.begin(), missing_.end());
  const bool sent = !is_stale() && offer.link->send(std::move(request), now);
  offer.state = sent ? Offer::State::kAsked : Offer::State::kOver;
  if (!sent) note(KVS_LIMIT);
  fetches_.counters.peers_asked += sent ? 1 : 0;
  fault("pull.asked");
}

void Fetch::send_unlock(Offer& offer, Time now) {
  const Offer::State state = std::exchange(offer.state, Offer::State::kOver);
  if (state == Offer::State::kAsked || state == Offer::State::kLeased) {
    offer.link->send({.verb = "unlock", .target = remote_id()}, now);
  }
}

void Fetch::tick(Time now) {
  if (has_ended()) return;
  if (now >= deadline_) return end(KVS_TIMEOUT, now);
  if (now >= next_renewal_) {
    next_renewal_ = now + shared_->peer_timeout;
    for (const Offer& offer : offers_) {
      if (offer.state == Offer::State::kLeased) offer.link->renew(remote_id(), now);
    }
  }
  if (phase_ == Phase::kAsking || (is_blocked() && !fetches_.claims.contains(blocker_))) plan(now);
}

// ---- Planning ----

bool Fetch::is_whole(size_t key) const {
  return count_hits(std::span(lease_.entries).subspan(key * spaces_.size(), spaces_.size()), spaces_.size()) == 1;
}

bool Fetch::is_stale() const {
  return !std::ranges::all_of(spaces_, [&](NamespaceId space) { return store_.namespaces.is_live(space); });
}

bool Fetch::has_missed_a_flush(const Offer& offer) const {
  for (size_t rank = 0; rank < offer.flushed_ms.size(); ++rank) {
    if (offer.flushed_ms[rank] < shared_->orders.issued_ms(store_.namespaces[spaces_[rank]].name())) return true;
  }
  return false;
}

Extent Fetch::on_disk(size_t entry) const {
  if (disk_ == nullptr) return {};
  return disk_->find(spaces_[entry % spaces_.size()], as_view(keys_[entry / spaces_.size()]));
}

void Fetch::hold(size_t entry, Slot slot, bool is_fetched) {
  store_.holds.set(lease_, entry, slot);
  if (!is_fetched) return;
  const bool is_recalled = std::ranges::binary_search(recalled_, entry / spaces_.size());
  lease_.origins[entry] = is_recalled ? Extent::kFromDisk : Extent::kPulled;
}

Slot Fetch::parent_of(size_t entry) const {
  const size_t key = entry / spaces_.size();
  return each_ || key == 0 ? kNoSlot : store_.find(spaces_[entry % spaces_.size()], as_view(keys_[key - 1]));
}

// Holds what this node has, past a gap too, since a peer may fill the gap.
void Fetch::take_local(bool is_fetched) {
  const size_t first = final_keys_ * spaces_.size();
  const std::vector<Slot> found = store_.find({spaces_, Keys(keys_).subspan(final_keys_), true});
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] != kNoSlot && lease_.entries[first + i] == kNoSlot) hold(first + i, found[i], is_fetched);
  }
  while (final_keys_ < keys_.size() && is_whole(final_keys_)) ++final_keys_;
}

// Goes ahead once the answers cover every key, or no more will come in time.
void Fetch::plan(Time now) {
  if (phase_ != Phase::kAsking && phase_ != Phase::kBlocked) return;
  if (is_stale()) return end(KVS_STALE, now);
  for (Offer& offer : offers_) {
    if (has_missed_a_flush(offer)) send_unlock(offer, now);
  }
  const auto any_offer = [&](Offer::State state) { return std::ranges::count(offers_, state, &Offer::state) != 0; };
  const bool is_open = is_seeking_ || any_offer(Offer::State::kConnecting) || any_offer(Offer::State::kAsked);
  const auto has_last_hinted = [&](const Offer& offer) {
    return offer.state == Offer::State::kLeased && extent_at(offer.extents, sought_[leads_.last_hinted]).flags != 0;
  };
  if (!is_open && leads_.spares && std::ranges::none_of(offers_, has_last_hinted))
    return follow({leads_.spares(now)}, now);
  // With nothing on offer there is no pull to save time for.
  if (is_open && !any_offer(Offer::State::kLeased) && recalled_.empty()) return;
  take_local(true);
  if (!choose() && is_open) {
    if (now < asking_deadline_) return items_.clear();
    note(KVS_TIMEOUT);
  }

  const auto is_claimed = [&](const Item& item) { return fetches_.claims.contains(item.identity); };
  if (const auto last = std::find_if(items_.rbegin(), items_.rend(), is_claimed); last != items_.rend()) {
    blocker_ = last->identity;
    phase_ = Phase::kBlocked;
    return items_.clear();
  }
  reserve();
  pull(now);
}

// Gives each missing object to the disk, or else to the least loaded peer that has it. Returns whether that covers them
// all.
bool Fetch::choose() {
  const size_t ranks = spaces_.size();
  for (Offer& offer : offers_) offer.bytes = 0;
  bool covered = true;
  auto asked = missing_.begin();
  for (size_t entry = final_keys_ * ranks; entry < lease_.entries.size(); ++entry) {
    if (lease_.entries[entry] != kNoSlot) continue;
    const size_t key = entry / ranks;
    while (asked != missing_.end() && *asked < key) ++asked;
    const size_t peer_entry = (asked - missing_.begin()) * ranks + entry % ranks;
    Extent extent = on_disk(entry);
    Offer* best = extent.flags != 0 ? offers_.data() : nullptr;
    const bool needs_peer = best == nullptr && asked != missing_.end() && *asked == key;
    for (Offer& offer : std::span(offers_).first(needs_peer ? offers_.size() : 0)) {
      const bool has_it = offer.state == Offer::State::kLeased && extent_at(offer.extents, peer_entry).flags != 0 &&
                          !offer.damaged.contains(entry);
      if (!has_it || (best != nullptr && offer.bytes >= best->bytes)) continue;
      best = &offer;
      extent = extent_at(offer.extents, peer_entry);
    }
    if (best == nullptr) {
      covered = false;
      if (each_) continue;
      while (!items_.empty() && items_.back().entry / ranks == key) items_.pop_back();
      break;
    }
    items_.push_back({.entry = entry,
                      .peer_entry = static_cast<uint32_t>(peer_entry),
                      .offer = static_cast<size_t>(best - offers_.data()),
                      .extent = extent,
                      .identity = identity(spaces_[entry % ranks], as_view(keys_[key]))});
    best->bytes += extent.size;
  }
  return covered;
}

// Drops the items from the first key that finds no room.
void Fetch::reserve() {
  const size_t ranks = spaces_.size();
  std::vector<Slot> previous(ranks);
  for (Item& item : items_) {
    const size_t key = item.entry / ranks;
    Slot& parent = previous[item.entry % ranks];
    if (const Slot stored = parent_of(item.entry)) parent = stored;
    const bool is_allowed = peer_limits_ == nullptr || peer_limits_->reserve(lease_.id(), item.extent.size);
    if (is_allowed)
      parent = item.slot =
          store_.objects.reserve(spaces_[item.entry % ranks], as_view(keys_[key]), item.extent.size, parent);
    if (item.slot != kNoSlot) continue;
    shortfall_ = is_allowed ? KVS_NO_ROOM : KVS_LIMIT;
    for (; !items_.empty() && items_.back().entry / ranks >= key; items_.pop_back()) {
      if (items_.back().slot != kNoSlot) store_.objects.unpin(items_.back().slot);
    }
    break;
  }
  fault("pull.reserved");
}

// ---- Pulling ----

void Fetch::pull(Time now) {
  phase_ = Phase::kPulling;
  for (size_t index = 0; index < items_.size(); ++index) {
    offers_[items_[index].offer].items.push_back(index);
    fetches_.claims.insert(items_[index].identity);
  }
  for (Offer& offer : offers_) {
    if (offer.items.empty()) {
      send_unlock(offer, now);
      continue;
    }
    read(offer, now);
    offer.is_transferring = true;
    ++transfers_;
  }
  commit(now);
}

void Fetch::read(Offer& offer, Time now) {
  const uint64_t transfer = id() + (&offer - offers_.data());
  if (!offer.link) {
    std::vector<std::pair<Slot, uint32_t>> objects;
    for (const size_t index : offer.items) objects.emplace_back(items_[index].slot, items_[index].extent.checksum);
    return disk_->read(transfer, objects, now);
  }
  for (const NamespaceId space : spaces_) store_.namespaces.usage(namespace_slot(space)).is_all_new = false;
  ReadRequest read_request{.lease = {shared_->incarnation, remote_id()}};
  std::vector<ucx::Range> into;
  for (const size_t index : offer.items) {
    read_request.entries.push_back(items_[index].peer_entry);
    into.push_back({store_.objects[items_[index].slot].offset, items_[index].extent.size});
  }
  shared_->engine.read(transfer, offer.link->remote(), offer.link->door(), read_request.pack(), std::move(into));
}

void Fetch::landed(const ucx::Landed& news, Time now) {
  fault("pull.landed");
  Offer& offer = offers_[news.transfer - id()];
  const bool over_rdma = offer.link && shared_->engine.uses_rdma(offer.link->remote());
  Request report{.verb = "verify", .timeout_ms = offer.link ? offer.link->lease_life_ms() : 0, .target = remote_id()};
  for (const uint32_t checksum : news.checksums) {
    Item& item = items_[offer.items[offer.landed++]];
    item.state = checksum == item.extent.checksum ? Item::State::kLanded : Item::State::kFailed;
    const bool is_corrupt = item.state == Item::State::kFailed && !has_ended();
    if (is_corrupt) shortfall_ = KVS_CORRUPT;
    if (!offer.link) continue;
    offer.link->pulled.add(item.extent.size, over_rdma);
    fetches_.counters.bytes_pulled += item.extent.size;
    if (!is_corrupt) continue;
    log(Level::kWarning, "an object from peer {} failed its checksum", offer.link->address().text());
    ++fetches_.counters.corrupt_pulls;
    offer.damaged.insert(item.entry);
    if (report.indices.size() < KVS_KEYS_MAX) report.indices.push_back(item.peer_entry);
  }
  if (!report.indices.empty() && offer.state == Offer::State::kLeased) offer.link->send(std::move(report), now);
  if (news.state == ucx::Landed::State::kRunning) return commit(now);

  offer.is_transferring = false;
  --transfers_;
  if (offer.landed < offer.items.size()) {
    note(KVS_PEER_FAILED);
    offer.has_failed = true;
  }
  for (; offer.landed < offer.items.size(); ++offer.landed)
    items_[offer.items[offer.landed]].state = Item::State::kFailed;
  const bool is_same_link = offer.state == Offer::State::kLeased;
  send_unlock(offer, now);
  if (news.state == ucx::Landed::State::kDone && offer.link) offer.link->transfer_succeeded();
  if (news.state == ucx::Landed::State::kBroken && is_same_link) offer.link->transfer_broke(now);
  has_ended() ? give_back() : commit(now);
}

// In order, so that each object finds its parent.
void Fetch::commit(Time now) {
  if (has_ended()) return;
  if (is_stale()) return end(KVS_STALE, now);
  for (; committed_ < items_.size() && items_[committed_].state != Item::State::kFlying; ++committed_) {
    Item& item = items_[committed_];
    if (!offers_[item.offer].link) {
      // A read must not bring back what was removed or replaced since it began.
      const Extent latest = on_disk(item.entry);
      if (latest.flags == 0 || latest.size != item.extent.size || latest.checksum != item.extent.checksum) {
        item.state = Item::State::kFailed;
      }
    }
    if (item.state == Item::State::kFailed) {
      if (!each_ && !has_other_sources()) return end(KVS_OK, now);
      first_failed_key_ = std::min(first_failed_key_, item.entry / spaces_.size());
    }
    if (item.state == Item::State::kLanded) {
      const Arrival arrival{.batch_size = static_cast<uint32_t>(items_.size()),
                            .ends_batch = committed_ + spaces_.size() >= items_.size(),
                            .pulled = true,
                            .ttl_s = ttl_at(offers_[item.offer].ttls, item.peer_entry)};
      hold(item.entry, store_.objects.commit(item.slot, item.extent.checksum, parent_of(item.entry), arrival), true);
      fault("pull.committed");
    }
    store_.objects.unpin(std::exchange(item.slot, kNoSlot));
    fetches_.claims.erase(fetches_.claims.find(item.identity));
  }
  if (committed_ == items_.size()) return end_round(now);
  const size_t next_key = items_[committed_].entry / spaces_.size();
  final_keys_ = has_other_sources() ? std::min(next_key, first_failed_key_) : next_key;
}

// The same throughout a round.
bool Fetch::has_other_sources() const { return round_ + 1 < kRoundsMax && (offers_.size() > 1 || leads_.spares); }

// Each round rules a source or a copy out, or brings objects, so the rounds come to an end.
void Fetch::end_round(Time now) {
  const bool has_failures = first_failed_key_ != SIZE_MAX;
  const bool has_more =
      std::ranges::any_of(offers_, [](const Offer& offer) { return offer.cut_by != KVS_OK && !offer.items.empty(); });
  if (has_failures ? !has_other_sources() : !has_more || round_ + 1 >= kRoundsMax) return end(KVS_OK, now);
  if (transfers_ != 0) return;

  ++round_;
  phase_ = Phase::kAsking;
  asking_deadline_ = now + (deadline_ - now) / 2;
  first_failed_key_ = SIZE_MAX;
  items_.clear();
  committed_ = 0;
  for (Offer& offer : offers_)
    offer = {.link = offer.link, .has_failed = offer.has_failed, .damaged = std::move(offer.damaged)};
  const auto spares = std::exchange(leads_, {}).spares;
  for (const auto& link : spares&& has_failures ? spares(now) : std::vector<std::shared_ptr<Link>>()) {
    if (offer_of(*link) == nullptr) offers_.push_back({.link = link});
  }
  take_local(true);
  sort_keys();
  for (Offer& offer : offers_) ask(offer, now);
  plan(now);
}

void Fetch::end(kvs_status why, Time now) {
  if (has_ended()) return;
  phase_ = Phase::kEnded;
  if (why != KVS_OK) shortfall_ = why;
  for (Offer& offer : offers_) {
    if (offer.is_transferring && offer.link) shared_->engine.cancel(id() + (&offer - offers_.data()));
    send_unlock(offer, now);
  }
  for (const Item& item : std::span(items_).subspan(committed_)) {
    store_.objects.remove(item.slot);
    fetches_.claims.erase(fetches_.claims.find(item.identity));
  }
  if (disk_ != nullptr && offers_.front().is_transferring) {
    // A disk may hang for good, so it keeps only the room of the reads that it has begun.
    const std::vector<size_t>& wanted = offers_.front().items;
    for (size_t position = disk_->cancel(id()); position < wanted.size(); ++position) {
      store_.objects.unpin(std::exchange(items_[wanted[position]].slot, kNoSlot));
    }
  }
  give_back();

  // Keys before final_keys_ may have been unlocked already, so they are not looked at again.
  const size_t ranks = spaces_.size();
  while (final_keys_ < keys_.size() && is_whole(final_keys_)) ++final_keys_;
  for (size_t entry = final_keys_ * ranks; !each_ && entry < lease_.entries.size(); ++entry) {
    if (lease_.entries[entry] != kNoSlot) store_.holds.set(lease_, entry, kNoSlot);
  }
  size_t pulled = 0, recalled = 0;
  for (const size_t key : wanted_) {
    if (each_ ? !is_whole(key) : key >= final_keys_) continue;
    ++(std::ranges::count(std::span(lease_.origins).subspan(key * ranks, ranks), Extent::kPulled) != 0 ? pulled
                                                                                                       : recalled);
  }
  for (const Offer& offer : offers_) note(offer.cut_by);
  lease_.shortfall = pulled + recalled == wanted_.size() ? KVS_OK : shortfall_;
  fetches_.counters.shortfalls += lease_.shortfall != KVS_OK ? 1 : 0;
  if (peek_) return;
  fetches_.counters.keys_pulled += pulled;
  fetches_.counters.keys_from_disk += recalled;
  fetches_.counters.keys_hit += each_ ? pulled + recalled : final_keys_ - first_hits_;
}

// Space that a transfer could still write stays pinned, as retiring, until the engine says that it cannot.
void Fetch::give_back() {
  if (transfers_ != 0) return;
  for (Item& item : items_) {
    if (item.slot != kNoSlot) store_.objects.unpin(std::exchange(item.slot, kNoSlot));
  }
}

}  // namespace kvside

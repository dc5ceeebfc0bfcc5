#include "sidecar/fetch/peer_source.h"

#include "base/checksum.h"
#include "sidecar/peers/read_request.h"

namespace kvside {
namespace {

// Every peer that has the objects sends them with its reply, and only one copy is needed.
constexpr size_t kPeersAskedForDataMax = 8;

}  // namespace

// ---- Asking ----

void PeerSource::ask(std::span<const uint32_t> keys, Time now) {
  keys_.assign(keys.begin(), keys.end());
  offer.clear();
  flushed_ms_.clear();
  cut_by = KVS_OK;
  was_at_limit_ = false;
  if (keys.empty() || link_->state() == Link::State::kSelf) return;
  // Whoever starts a fetch has chosen its links, and may want it to wait even for one that is silent.
  if (wanted_.goal.has_failed(link_) || (wanted_.goal.has_asked && !link_->wake(now)))
    return wanted_.note(KVS_PEER_FAILED);
  state_ = State::kConnecting;
  if (link_->state() == Link::State::kUp) send_lock(now);
}

void PeerSource::link_up(Time now) {
  if (state_ == State::kConnecting) send_lock(now);
}

void PeerSource::link_lost(kvs_status why) {
  rule_out();
  if (std::exchange(state_, State::kOver) != State::kOver) wanted_.note(why);
}

void PeerSource::rule_out() {
  if (!wanted_.goal.has_failed(link_)) wanted_.goal.failed_links.push_back(link_);
}

void PeerSource::send_lock(Time now) {
  const FetchGoal& goal = wanted_.goal;
  state_ = State::kOver;
  if (goal.is_stale()) return;
  lease_id_ = goal.job.new_id();
  next_renewal_ = now + peers_.peer_timeout;
  Request request{.verb = "lock",
                  .id = lease_id_,
                  .each = true,
                  .peek = goal.query.peek,
                  .timeout_ms = link_->lease_life_ms(),
                  .target = goal.sources.ticket};
  for (const NamespaceId space : goal.query.spaces) {
    request.namespaces.push_back(as_bytes(goal.fetches.store.namespaces[space].name()));
    request.layouts.push_back(as_bytes(goal.fetches.store.namespaces[space].layout()));
  }
  for (const uint32_t key : keys_) {
    request.keys.push_back(wanted_.keys[key]);
    if (goal.sources.ticket != 0) request.indices.push_back(wanted_.first_key + key);
  }
  if (goal.sources.links.size() <= kPeersAskedForDataMax && peers_.engine.settings().devices.cards.empty())
    request.data_bytes = kReplyDataBytesMax;
  request.orders = peers_.orders.of(request.namespaces);
  if (link_->send(std::move(request), now)) {
    state_ = State::kAsked;
    ++goal.fetches.counters.peers_asked;
  } else {
    wanted_.note(KVS_LIMIT);
  }
  fault("pull.asked");
}

void PeerSource::answered(const Reply& reply, Time now) {
  if (state_ != State::kAsked || reply.id != lease_id_) return;
  const FetchGoal& goal = wanted_.goal;
  const size_t ranks = goal.ranks();
  state_ = reply.extents.empty() ? State::kOver : State::kLeased;
  was_at_limit_ = reply.status == KVS_LIMIT || reply.shortfall == KVS_LIMIT;
  if (goal.is_stale()) return release(now);
  if (reply.status != KVS_OK) {
    wanted_.note(reply.status == KVS_LAYOUT_MISMATCH || reply.status == KVS_LIMIT ? to_status(reply.status)
                                                                                  : KVS_PEER_FAILED);
    release(now);
  }
  if (reply.shortfall == KVS_LIMIT) {
    wanted_.note(KVS_LIMIT);
  } else if (reply.shortfall != KVS_OK) {
    cut_by = reply.shortfall == KVS_TIMEOUT || reply.shortfall == KVS_CORRUPT ? to_status(reply.shortfall) : KVS_LIMIT;
  }
  // A copy keeps the layout that it was stored with, even if its reader gave none.
  for (size_t rank = 0; rank < std::min(ranks, reply.layouts.size()); ++rank) {
    const std::string_view layout = as_view(reply.layouts[rank]);
    if (layout.size() > KVS_LAYOUT_BYTES_MAX || !goal.fetches.store.namespaces.agree(goal.query.spaces[rank], layout)) {
      wanted_.note(KVS_LAYOUT_MISMATCH);
      release(now);
    }
  }
  if (!has_lease()) return;

  keep_data(reply);
  ttls_ = reply.ttls.substr(0, wanted_.entries() * sizeof(uint32_t));
  for (size_t rank = 0; rank < ranks; ++rank) flushed_ms_.push_back(FlushOrders::issued_ms(reply.orders, rank));
  offer.resize(wanted_.entries());
  for (size_t index = 0; index < keys_.size() * ranks; ++index)
    offer[keys_[index / ranks] * ranks + index % ranks] = extent_at(reply.extents, index);
  for (const uint32_t entry : damaged_) offer[entry] = {};
  const auto last = std::find_if(offer.rbegin(), offer.rend(), [](const Extent& extent) { return extent.flags != 0; });
  offered_end_ = std::max<size_t>(offered_end_, (offer.rend() - last + ranks - 1) / ranks);
}

void PeerSource::keep_data(const Reply& reply) {
  data_extents_.clear();
  if (reply.data.empty() || reply.data.size() > kReplyDataBytesMax) return;
  data_ = reply.data;
  uint64_t offset = 0;
  for (size_t index = 0; index < keys_.size() * wanted_.goal.ranks(); ++index) {
    const uint64_t size = extent_at(reply.extents, index).size;
    if (size > data_.size() - offset) return data_extents_.clear();
    data_extents_.push_back({std::exchange(offset, offset + size), size});
  }
}

void PeerSource::refresh(Time now) {
  for (size_t rank = 0; rank < flushed_ms_.size(); ++rank) {
    const std::string_view space = wanted_.goal.fetches.store.namespaces[wanted_.space_of(rank)].name();
    if (flushed_ms_[rank] < peers_.orders.issued_ms(space)) release(now);
  }
  if (!has_lease()) offer.clear();
}

void PeerSource::renew_if_due(Time now) {
  if (!has_lease() || now < next_renewal_) return;
  next_renewal_ = now + peers_.peer_timeout;
  link_->renew(lease_id_, now);
}

void PeerSource::release(Time now) {
  const State state = std::exchange(state_, State::kOver);
  if (state == State::kAsked || state == State::kLeased) link_->send({.verb = "unlock", .target = lease_id_}, now);
}

// A peek moves objects for another purpose, and a lock of each key by itself is no chain.
void PeerSource::report_copies(size_t end, Time now) {
  const FetchGoal& goal = wanted_.goal;
  end = std::min(end, offered_end_);
  if (end == 0 || !peers_.is_in_pool || goal.query.peek || goal.query.each || goal.is_stale()) return;
  // The keys that this node had before the window are duplicates too.
  const size_t ranks = goal.ranks(), last = wanted_.first_key + end;
  size_t first = wanted_.first_key;
  while (first != 0 && last - first < keys_per_slice(ranks) && goal.lease.origins[(first - 1) * ranks] == 0) --first;
  const auto slots = std::span(goal.lease.entries).subspan(first * ranks, (last - first) * ranks);
  if (std::ranges::count(slots, kNoSlot) != 0) return;
  goal.fetches.store.objects.eviction().promise(slots);

  const Keys keys = goal.query.keys.subspan(first, last - first);
  Request report{.verb = "copied", .keys = {keys.begin(), keys.end()}, .role = peers_.role.name};
  for (const NamespaceId space : goal.query.spaces)
    report.namespaces.push_back(as_bytes(goal.fetches.store.namespaces[space].name()));
  link_->send(std::move(report), now);
}

// ---- Reading ----

uint32_t PeerSource::peer_entry(uint32_t entry) const {
  const size_t ranks = wanted_.goal.ranks();
  return (std::ranges::lower_bound(keys_, entry / ranks) - keys_.begin()) * ranks + entry % ranks;
}

void PeerSource::read(uint64_t transfer, std::span<const Target> targets, Time /*now*/) {
  Store& store = wanted_.goal.fetches.store;
  for (const NamespaceId space : wanted_.goal.query.spaces)
    store.namespaces.usage(namespace_slot(space)).is_all_new = false;
  if (!data_extents_.empty()) return copy_data(transfer, targets);
  ReadRequest request{.lease = {peers_.incarnation, lease_id_}};
  std::vector<payload::Range> into;
  for (const auto [entry, slot] : targets) {
    request.entries.push_back(peer_entry(entry));
    into.push_back({store.objects[slot].offset, offer[entry].size});
  }
  peers_.engine.read(transfer, link_->remote(), link_->door(), request.pack(), std::move(into),
                     {.queue = wanted_.goal.job.id()});
}

void PeerSource::copy_data(uint64_t transfer, std::span<const Target> targets) {
  Fetches& fetches = wanted_.goal.fetches;
  payload::Landed news{.transfer = transfer, .state = payload::Landed::State::kDone};
  for (const auto [entry, slot] : targets) {
    const Extent& from = data_extents_[peer_entry(entry)];
    news.checksums.push_back(
        copy_and_checksum(peers_.engine.settings().arena.data() + fetches.store.objects[slot].offset,
                          data_.data() + from.offset, from.size));
  }
  fetches.jobs.deliver(transfer, [news = std::move(news)](Job& job) { job.landed(news, Clock::now()); });
}

std::vector<size_t> PeerSource::cancel(uint64_t transfer) {
  peers_.engine.cancel(transfer);
  return {};
}

void PeerSource::arrived(std::span<const Target> all, std::span<const uint32_t> damaged, Time now) {
  uint64_t bytes = 0;
  for (const Target& target : all) bytes += offer[target.entry].size;
  link_->pulled.add(bytes, peers_.engine.is_one_sided(link_->remote()));
  peers_.fetches.counters.bytes_pulled += bytes;
  if (damaged.empty()) return;

  Request report{.verb = "verify", .timeout_ms = link_->lease_life_ms(), .target = lease_id_};
  for (const uint32_t entry : damaged) {
    log(Level::kWarning, "an object from peer {} failed its checksum", link_->address().text());
    ++peers_.fetches.counters.corrupt_pulls;
    damaged_.insert(entry);
    report.indices.push_back(peer_entry(entry));
  }
  if (has_lease()) link_->send(std::move(report), now);
}

void PeerSource::ended(payload::Landed::State how, bool has_failed, Time now) {
  if (has_failed) rule_out();
  const bool is_same_connection = has_lease();
  release(now);
  if (how == payload::Landed::State::kDone) link_->transfer_succeeded();
  if (how == payload::Landed::State::kBroken && is_same_connection) link_->transfer_broke(now);
}

}  // namespace kvside

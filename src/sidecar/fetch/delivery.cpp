#include "sidecar/fetch/delivery.h"

#include "shm/hash.h"

namespace kvside {

Delivery::Delivery(Wanted& wanted, const Plan& plan, std::span<const std::unique_ptr<Source>> sources, Time now)
    : wanted_(wanted), fetches_(wanted.goal.fetches), by_source_(sources.size()) {
  reserve(plan, sources);
  for (uint32_t index = 0; index < items_.size(); ++index) {
    Transfer& transfer = by_source_[plan.reads[index].offer];
    transfer.targets.push_back({items_[index].entry, items_[index].slot});
    transfer.items.push_back(index);
    fetches_.claims.insert(items_[index].identity);
  }
  for (size_t index = 0; index < sources.size(); ++index) {
    Transfer& transfer = by_source_[index];
    if (transfer.targets.empty()) {
      sources[index]->release(now);
      continue;
    }
    transfer.id = wanted.goal.job.new_id();
    transfer.source = sources[index].get();
    transfer.is_running = true;
    ++transfers_;
    transfer.source->read(transfer.id, transfer.targets, now);
  }
}

void Delivery::reserve(const Plan& plan, std::span<const std::unique_ptr<Source>> sources) {
  const FetchGoal& goal = wanted_.goal;
  Objects& objects = fetches_.store.objects;
  const size_t ranks = goal.ranks();
  std::vector<Slot> previous(ranks);
  items_.reserve(plan.reads.size());
  for (const auto [entry, offer] : plan.reads) {
    Slot& parent = previous[entry % ranks];
    if (const Slot stored = parent_of(entry)) parent = stored;
    const uint64_t size = sources[offer]->offer[entry].size;
    const NamespaceId space = wanted_.space_of(entry);
    const bool is_allowed = goal.sources.limits == nullptr || goal.sources.limits->reserve(goal.lease.id(), size);
    parent = is_allowed ? objects.reserve(space, wanted_.key_of(entry), size, parent) : kNoSlot;
    if (parent != kNoSlot) {
      items_.push_back({entry, sources[offer].get(), identity(space, wanted_.key_of(entry)), parent});
      continue;
    }
    has_all_room_ = false;
    wanted_.shortfall = is_allowed ? KVS_NO_ROOM : KVS_LIMIT;
    for (; !items_.empty() && items_.back().entry / ranks == entry / ranks; items_.pop_back())
      objects.unpin(items_.back().slot);
    break;
  }
  fault("pull.reserved");
}

Slot Delivery::parent_of(size_t entry) const {
  const Query& query = wanted_.goal.query;
  const size_t key = wanted_.first_key + entry / query.spaces.size();
  return query.each || key == 0 ? kNoSlot : fetches_.store.find(wanted_.space_of(entry), as_view(query.keys[key - 1]));
}

bool Delivery::reads_from(const Source& source) const {
  return std::ranges::count(by_source_, &source, &Transfer::source) != 0;
}

std::optional<size_t> Delivery::pending_key() const {
  return settled_ < items_.size() ? std::optional(items_[settled_].entry / wanted_.goal.ranks()) : std::nullopt;
}

void Delivery::landed(const payload::Landed& news, Time now) {
  const auto transfer = std::ranges::find(by_source_, news.transfer, &Transfer::id);
  if (transfer == by_source_.end()) return;
  fault("pull.landed");
  Source& source = *transfer->source;
  const auto arrived = std::span(transfer->targets).subspan(transfer->landed, news.checksums.size());
  std::vector<uint32_t> damaged;
  for (const uint32_t checksum : news.checksums) {
    Item& item = items_[transfer->items[transfer->landed++]];
    item.state = checksum == source.offer[item.entry].checksum ? Item::State::kLanded : Item::State::kFailed;
    if (item.state == Item::State::kFailed && !is_abandoned_) damaged.push_back(item.entry);
  }
  if (!damaged.empty()) wanted_.shortfall = KVS_CORRUPT;
  source.arrived(arrived, damaged, now);
  if (news.state == payload::Landed::State::kRunning) return;

  transfer->is_running = false;
  --transfers_;
  const auto lost = std::span(transfer->items).subspan(transfer->landed);
  for (const uint32_t index : lost) items_[index].state = Item::State::kFailed;
  const bool has_failed = !lost.empty() && !is_abandoned_;
  if (has_failed) wanted_.note(KVS_PEER_FAILED);
  source.ended(news.state, has_failed, now);
  if (is_abandoned_) give_back_room();
}

// In order, so that each object finds its parent.
bool Delivery::commit(const Take& hold, bool stops_at_failure) {
  Objects& objects = fetches_.store.objects;
  const size_t ranks = wanted_.goal.ranks();
  size_t next = settled_;
  for (; next < items_.size() && items_[next].state != Item::State::kFlying; ++next) {
    Item& item = items_[next];
    // A read must not bring back what was removed or replaced since it began.
    if (item.state == Item::State::kLanded && item.source->is_current(item.entry)) {
      const Arrival arrival{.batch_size = static_cast<uint32_t>(items_.size()),
                            .ends_batch = next + ranks >= items_.size(),
                            .pulled = true,
                            .ttl_s = item.source->ttl_of(item.entry),
                            .idle_us = wanted_.goal.sources.idle_us};
      const uint32_t checksum = item.source->offer[item.entry].checksum;
      hold(item.entry, objects.commit(item.slot, checksum, parent_of(item.entry), arrival), item.source->distance());
      fault("pull.committed");
    } else {
      failed_key_ = failed_key_.value_or(item.entry / ranks);
      if (stops_at_failure) break;
    }
    objects.unpin(std::exchange(item.slot, kNoSlot));
  }
  const bool has_moved = next != settled_;
  end_claims(next);
  return has_moved;
}

void Delivery::end_claims(size_t end) {
  if (settled_ == end) return;
  for (; settled_ < end; ++settled_) fetches_.claims.erase(fetches_.claims.find(items_[settled_].identity));
  for (const uint64_t job : std::exchange(fetches_.blocked, {})) fetches_.jobs.wake(job);
}

void Delivery::abandon() {
  if (std::exchange(is_abandoned_, true)) return;
  Objects& objects = fetches_.store.objects;
  for (const Item& item : std::span(items_).subspan(settled_)) objects.remove(item.slot);
  end_claims(items_.size());
  for (const Transfer& transfer : by_source_) {
    if (!transfer.is_running) continue;
    // A disk may hang for good, so it keeps only the room of the reads that it has begun.
    for (const size_t position : transfer.source->cancel(transfer.id)) {
      if (const Slot slot = std::exchange(items_[transfer.items[position]].slot, kNoSlot)) objects.unpin(slot);
    }
  }
  give_back_room();
}

// Room that a transfer could still write to stays pinned, as retiring, until the transfer has reported its end.
void Delivery::give_back_room() {
  if (is_transferring()) return;
  for (Item& item : items_) {
    if (item.slot != kNoSlot) fetches_.store.objects.unpin(std::exchange(item.slot, kNoSlot));
  }
}

}  // namespace kvside

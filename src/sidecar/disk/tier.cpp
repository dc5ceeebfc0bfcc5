#include "sidecar/disk/tier.h"

#include <poll.h>

#include "base/size.h"
#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

// An entry takes about 170 bytes of memory.
constexpr uint64_t kEntriesMax = uint64_t{1} << 24U;
// The disk counts as stalled when no read has ended for this long.
constexpr Millis kReadStall{2000};
// A stop gives up when no write has ended for this long. Orchestrators wait for 30 seconds or more.
constexpr Millis kStopStall{20'000}, kStopInterval{50};

}  // namespace

Tier::Tier(SegmentFiles& folder, uint64_t size, std::span<char> arena, const Records& records, Store& store,
           Verifier& verifier, Jobs& jobs, Reactor& reactor)
    : arena_(arena),
      store_(store),
      jobs_(jobs),
      reactor_(reactor),
      catalog_(store.namespaces, std::min(size / kBlockBytes, kEntriesMax)),
      counters_{.damaged = catalog_.load(folder)},
      reader_(folder, catalog_, counters_, news_),
      writer_(folder, size, arena, records, store, verifier, catalog_, counters_, news_) {
  if (counters_.damaged != 0) {
    log(Level::kWarning, "dropped {} records in {:?} that were torn or failed their seal", counters_.damaged,
        folder.path().native());
  }
  log(Level::kInfo, "the disk tier in {:?} has {} objects, {} of {} used", folder.path().native(), catalog_.objects(),
      format_size(catalog_.bytes()), format_size(size));
  for (Slot slot = 1; slot < store.objects.slot_count(); ++slot) {
    if (store.objects[slot].state == State::kLive) writer_.offer(slot);
  }
  store.objects.disk = this;
  store.objects.observers.push_back(*this);
  catalog_.on_forget = [this](const Catalog::Entry& entry) { forgetting(entry); };
  reactor.watch(news_.fd(), [this] {
    take_news();
    return false;
  });
}

Tier::~Tier() {
  store_.objects.disk = nullptr;
  reactor_.forget(news_.fd());
}

// ---- Following the store ----

void Tier::removed(Slot slot, Departure why) {
  const ObjectRecord& object = store_.objects[slot];
  const bool was_waiting = writer_.withdraw(slot);
  if (why == Departure::kEvicted && was_waiting) ++counters_.writes_dropped;
  Catalog::Entry* entry = catalog_.find(store_.namespaces.at(object.space)->id, object.key());
  if (entry == nullptr || why == Departure::kToDisk) return;
  cause_ = Departure::kToDisk;
  catalog_.forget(*entry);
  cause_ = Departure::kEvicted;
}

void Tier::flushed(const NamespaceRecord& space) {
  if (objects_in(space.id) != 0) (void)flush({space.id});
}

// Tells the observers of an object that only the disk had. If the arena had the object too, the store tells them, and
// `cause_` is kToDisk to keep this call silent.
void Tier::forgetting(const Catalog::Entry& entry) const {
  if (cause_ == Departure::kToDisk || store_.find(entry.space, entry.record.key()) != kNoSlot) return;
  const NamespaceRecord& space = store_.namespaces[entry.space];
  for (Observer& observer : store_.objects.observers) {
    observer.lost(space, entry.record.key(), space.state == State::kLive ? cause_ : Departure::kFlushed,
                  entry.record.size);
  }
}

// ---- Finding ----

Extent Tier::find(NamespaceId space, std::string_view key) const {
  const Catalog::Entry* entry = catalog_.find(space, key);
  if (entry == nullptr) return {};
  return {.size = entry->record.size, .checksum = entry->record.checksum, .flags = Extent::kPresent};
}

uint64_t Tier::walk(uint64_t first, size_t most, const Visit& visit) const {
  const auto segment = catalog_.segments().lower_bound(first / kSegmentEntriesMax);
  if (segment == catalog_.segments().end()) return 0;
  const uint64_t start = segment->first * kSegmentEntriesMax;
  const std::deque<Catalog::Entry>& entries = segment->second.entries;
  uint64_t index = std::max(first, start) - start;
  for (const uint64_t end = std::min(index + most, entries.size()); index < end; ++index) {
    const Catalog::Entry& entry = entries[index];
    if (entry.space == kNoNamespace) continue;
    visit({store_.namespaces[entry.space], entry.record.key(), entry.record.size, entry.record.checksum, kNoSlot});
  }
  return start + (index < entries.size() ? index : kSegmentEntriesMax);
}

Counters Tier::counters() const {
  Counters counters = counters_;
  counters.objects = catalog_.objects();
  counters.bytes_used = catalog_.bytes();
  counters.backlog = writer_.backlog();
  return counters;
}

// ---- Reading ----

bool Tier::is_stalled(Time now) const { return reader_.workers().stalled_for(now) > kReadStall; }

void Tier::read(uint64_t transfer, std::span<const std::pair<Slot, uint32_t>> objects, Time now) {
  std::vector<Reader::Wanted> wanted;
  for (const auto& [slot, checksum] : objects) {
    const ObjectRecord& object = store_.objects[slot];
    const Catalog::Entry* entry = catalog_.find(store_.namespaces.at(object.space)->id, object.key());
    const bool fits = entry != nullptr && entry->record.size == object.size;
    wanted.push_back({fits ? entry : nullptr, arena_.data() + object.offset, checksum});
  }
  reader_.read(transfer, wanted, now);
}

void Tier::take_news() {
  news_.clear();
  const Time now = Clock::now();
  writer_.workers().finish(now);
  for (const ucx::Landed& landed : reader_.take_news(now)) {
    jobs_.deliver(landed.transfer, [&](Job& job) { job.landed(landed, now); });
  }
}

// ---- Removing ----

std::shared_ptr<const Removal> Tier::remove(NamespaceId space, Keys keys) {
  auto removal = std::make_shared<Removal>();
  cause_ = Departure::kRemoved;
  for (const kvs_bytes key : keys) {
    Catalog::Entry* entry = catalog_.find(space, as_view(key));
    if (entry == nullptr) continue;
    catalog_.forget(*entry);
    removal->objects += store_.find(space, as_view(key)) == kNoSlot ? 1 : 0;
  }
  cause_ = Departure::kEvicted;
  writer_.confirm(removal);
  return removal;
}

std::shared_ptr<const Removal> Tier::flush(std::vector<NamespaceId> spaces) {
  for (const NamespaceId space : spaces) catalog_.disown(space);
  std::ranges::sort(spaces);
  return flushes_.emplace_back(Flush{std::move(spaces), std::make_shared<Removal>()}).removal;
}

// An object that RAM's own sweep has taken is forgotten already, so none is counted twice.
void Tier::sweep() {
  auto& [spaces, removal, next] = flushes_.front();
  const auto segment = catalog_.segments().lower_bound(next);
  if (segment == catalog_.segments().end() ||
      std::ranges::all_of(spaces, [&](NamespaceId space) { return objects_in(space) == 0; })) {
    writer_.confirm(removal);
    return flushes_.pop_front();
  }
  next = segment->first + 1;
  catalog_.forget_if(segment->first, [this, &flush = flushes_.front()](const Catalog::Entry& entry) {
    if (!std::ranges::binary_search(flush.spaces, entry.space)) return false;
    flush.removal->objects += store_.find(entry.space, entry.record.key()) == kNoSlot ? 1 : 0;
    return true;
  });
}

// ---- Between requests ----

bool Tier::tick(Time now) {
  // The disk keeps no times, so it has nothing of a namespace with a time to live.
  for (const auto& [name, tenant] : store_.namespaces.tenants.by_name()) {
    if (store_.namespaces.tenants[tenant].ttl_seconds() == 0 || !flushes_.empty()) continue;
    if (const NamespaceId space = store_.namespaces.find(name, ""); objects_in(space) != 0) (void)flush({space});
  }
  if (!flushes_.empty()) sweep();
  writer_.tick(now);
  return !flushes_.empty();
}

bool Tier::finish(const std::function<bool()>& is_interrupted) {
  for (bool has_synced = false;;) {
    const Time now = Clock::now();
    while (tick(now)) continue;
    if (writer_.workers().is_idle() && reader_.workers().is_idle()) {
      if (std::exchange(has_synced, true)) return true;
      writer_.sync(now);
    }
    if (std::max(writer_.workers().stalled_for(now), reader_.workers().stalled_for(now)) > kStopStall) return false;
    if (is_interrupted()) return false;
    pollfd wanted{.fd = news_.fd(), .events = POLLIN};
    poll(&wanted, 1, kStopInterval.count());
    take_news();
  }
}

}  // namespace kvside::disk

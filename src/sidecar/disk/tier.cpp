#include "sidecar/disk/tier.h"

#include <poll.h>

#include "sidecar/integrity/flush_log.h"
#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

// A stop gives up when no write has ended for this long. Orchestrators wait for 30 seconds or more.
constexpr Millis kStopStall{20'000}, kStopInterval{50};
constexpr Millis kWatchInterval{1000};

// A place numbers an entry among those of all drives. A segment's numbers can grow for as long again as they have.
constexpr uint64_t kPlacesPerDrive = 2 * kSegmentNumberMax * kSegmentEntriesMax;
static_assert(kPlacesPerDrive * kDisksMax <= uint64_t{1} << 63U);
uint64_t segment_at(uint64_t place) { return place % kPlacesPerDrive / kSegmentEntriesMax; }

Extent extent_of(const Catalog::Entry* entry) {
  if (entry == nullptr) return {};
  return {.size = entry->record.size, .checksum = entry->record.checksum, .flags = Extent::kPresent};
}

template <class Record>
bool has_same_bytes(const Catalog::Entry& entry, const Record& other) {
  return entry.record.checksum == other.checksum && entry.record.size == other.size;
}

}  // namespace

Tier::Tier(Folders& folders, const Config& config, std::span<char> arena, const Records& records, Store& store,
           Verifier& verifier, Jobs& jobs, Reactor& reactor)
    : folders_(folders),
      store_(store),
      jobs_(jobs),
      reactor_(reactor),
      counters_{.drives_lost = folders.left_out},
      backlog_(store, records, 2),
      shared_{arena,
              store,
              verifier,
              backlog_,
              counters_,
              news_,
              [this](Slot slot) { forget(locate(slot), Departure::kToDisk); },
              [this](Slot slot) {
                if (!is_finishing_) intake_.offer(slot);
              }} {
  for (Folders::Folder& folder : folders.all) {
    counters_.damaged += drives_.emplace_back(shared_, folder, config).damaged_at_start;
  }
  drop_duplicates();
  save_rosters();
  store.objects.disk = this;
  for (Drive& drive : drives_) {
    drive.writer.make_room();
    drive.catalog.on_forget = [this](const Catalog::Entry& entry) { forgetting(entry); };
  }
  intake_.count_budgets(Clock::now());
  for (Slot slot = 1; slot < store.objects.slot_count(); ++slot) {
    if (store.objects[slot].state == State::kLive) offer(slot);
  }
  store.objects.observers.push_back(*this);
  reactor.watch(news_.fd(), [this] {
    take_news();
    return false;
  });
}

Tier::~Tier() {
  store_.objects.disk = nullptr;
  reactor_.forget(news_.fd());
}

// A crash can leave a key on two drives. If the bytes differ, nothing says which are the later ones.
void Tier::drop_duplicates() {
  for (size_t index = 1; index < drives_.size(); ++index) {
    Catalog& catalog = drives_[index].catalog;
    for (auto next = catalog.segments().begin(); next != catalog.segments().end();) {
      catalog.forget_if(next++->first, [&](const Catalog::Entry& entry) {
        const Copy first = locate(entry.space, entry.record.key());
        if (first.drive == index) return false;
        if (!has_same_bytes(*first.entry, entry.record)) forget(first, Departure::kEvicted);
        return true;
      });
    }
  }
}

// ---- Finding ----

Tier::Copy Tier::locate(NamespaceId space, std::string_view key) const {
  for (size_t index = 0; index < drives_.size(); ++index) {
    if (Catalog::Entry* entry = drives_[index].catalog.find(space, key)) return {index, entry};
  }
  return {};
}

Tier::Copy Tier::locate(Slot slot) const {
  const ObjectRecord& object = store_.objects[slot];
  return locate(store_.namespaces.at(object.space)->id, object.key());
}

Extent Tier::find(NamespaceId space, std::string_view key) const { return extent_of(locate(space, key).entry); }

Extent Tier::find_readable(NamespaceId space, std::string_view key, Time now, bool& is_cut) const {
  const Copy copy = locate(space, key);
  if (copy.entry == nullptr || drives_[copy.drive].can_read(now)) return extent_of(copy.entry);
  is_cut = true;
  return {};
}

uint64_t Tier::objects_in(NamespaceId space) const {
  uint64_t objects = 0;
  for (const Drive& drive : drives_) objects += drive.catalog.objects_in(space);
  return objects;
}

uint64_t Tier::next_place(uint64_t place) const {
  for (uint64_t drive = place / kPlacesPerDrive; drive < drives_.size(); place = ++drive * kPlacesPerDrive) {
    const auto& segments = drives_[drive].catalog.segments();
    if (const auto segment = segments.lower_bound(segment_at(place)); segment != segments.end()) {
      return std::max(place, drive * kPlacesPerDrive + segment->first * kSegmentEntriesMax);
    }
  }
  return 0;
}

uint64_t Tier::walk(uint64_t first, size_t most, const Visit& visit) const {
  const uint64_t place = next_place(first), start = place - place % kSegmentEntriesMax;
  if (place == 0) return 0;
  const auto& entries = drives_[place / kPlacesPerDrive].catalog.segments().at(segment_at(place)).entries;
  uint64_t index = place - start;
  for (const uint64_t end = std::min(index + most, entries.size()); index < end; ++index) {
    const Catalog::Entry& entry = entries[index];
    if (entry.space == kNoNamespace) continue;
    visit({store_.namespaces[entry.space], entry.record.key(), entry.record.size, entry.record.checksum, kNoSlot});
  }
  return start + (index < entries.size() ? index : kSegmentEntriesMax);
}

Counters Tier::counters() const {
  Counters counters = counters_;
  for (const Drive& drive : drives_) {
    counters.objects += drive.catalog.objects();
    counters.bytes_used += drive.catalog.bytes();
    counters.budget_left += drive.is_lost ? 0 : drive.writer.budget().left(Clock::now());
  }
  counters.backlog = backlog_.size();
  return counters;
}

// ---- Following the store ----

void Tier::offer(Slot slot) {
  const Copy copy = locate(slot);
  if (copy.entry != nullptr && has_same_bytes(*copy.entry, store_.objects[slot])) {
    if (!drives_[copy.drive].writer.is_about_to_go(copy.entry->segment)) return;
  } else {
    forget(copy, Departure::kToDisk);
  }
  intake_.offer(slot);
}

// A use makes an object worth more than when it was declined.
void Tier::used(std::span<const Slot> slots) {
  if (!intake_.has_declined()) return;
  for (const Slot slot : slots) {
    if (slot != kNoSlot && store_.objects[slot].state == State::kLive && locate(slot).entry == nullptr) {
      intake_.offer(slot);
    }
  }
}

void Tier::removed(Slot slot, Departure why) {
  const bool was_waiting = backlog_.remove(slot);
  if (why == Departure::kEvicted && was_waiting) ++counters_.writes_dropped;
  if (why != Departure::kToDisk) forget(locate(slot), Departure::kToDisk);
}

void Tier::flushed(const NamespaceRecord& space) {
  if (objects_in(space.id) != 0) (void)flush({space.id});
}

void Tier::forget(Copy copy, Departure why) {
  if (copy.entry == nullptr) return;
  cause_ = why;
  drives_[copy.drive].catalog.forget(*copy.entry);
  cause_ = Departure::kEvicted;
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

// ---- Reading ----

void Tier::read(uint64_t transfer, std::span<const std::pair<Slot, uint32_t>> objects, Time now) {
  std::vector<Reader::Wanted> wanted;
  for (const auto& [slot, checksum] : objects) {
    const ObjectRecord& object = store_.objects[slot];
    const auto [drive, entry] = locate(slot);
    const bool fits = entry != nullptr && entry->record.size == object.size;
    wanted.push_back({&drives_[drive], fits ? entry : nullptr, shared_.arena.data() + object.offset, checksum});
  }
  reader_.read(transfer, wanted, now);
}

void Tier::take_news() {
  news_.clear();
  const Time now = Clock::now();
  for (Drive& drive : drives_) {
    drive.writer.workers().finish(now);
    drive.readers.finish(now);
  }
  for (const payload::Landed& landed : reader_.take_news()) {
    jobs_.deliver(landed.transfer, [&](Job& job) { job.landed(landed, now); });
  }
}

// ---- Removing ----

std::shared_ptr<const TierRemoval> Tier::remove(NamespaceId space, Keys keys) {
  auto removal = std::make_shared<TierRemoval>();
  for (const kvs_bytes key : keys) {
    const Copy copy = locate(space, as_view(key));
    forget(copy, Departure::kRemoved);
    removal->objects += copy.entry != nullptr && store_.find(space, as_view(key)) == kNoSlot ? 1 : 0;
  }
  confirm(removal);
  return removal;
}

std::shared_ptr<const TierRemoval> Tier::flush(std::vector<NamespaceId> spaces) {
  for (Drive& drive : drives_) {
    for (const NamespaceId space : spaces) drive.catalog.disown(space);
  }
  std::ranges::sort(spaces);
  return flushes_.emplace_back(Flush{std::move(spaces), std::make_shared<TierRemoval>()}).removal;
}

void Tier::save_flush_log(const std::string& lines) {
  for (Drive& drive : drives_) drive.writer.save(FlushLog::kFile, lines);
}

// An object that RAM's own sweep has taken is forgotten already, so none is counted twice.
void Tier::sweep() {
  Flush& flush = flushes_.front();
  const uint64_t place = next_place(flush.place);
  if (place == 0 || std::ranges::all_of(flush.spaces, [&](NamespaceId space) { return objects_in(space) == 0; })) {
    confirm(flush.removal);
    return flushes_.pop_front();
  }
  flush.place = place + kSegmentEntriesMax;
  drives_[place / kPlacesPerDrive].catalog.forget_if(segment_at(place), [&](const Catalog::Entry& entry) {
    if (!std::ranges::binary_search(flush.spaces, entry.space)) return false;
    flush.removal->objects += store_.find(entry.space, entry.record.key()) == kNoSlot ? 1 : 0;
    return true;
  });
}

void Tier::confirm(std::shared_ptr<TierRemoval> removal) {
  ask_confirmation();
  unconfirmed_.emplace_back(last_confirmation_, std::move(removal));
}

void Tier::ask_confirmation() {
  ++last_confirmation_;
  for (Drive& drive : drives_) drive.writer.confirm(last_confirmation_);
}

void Tier::end_removals() {
  uint64_t confirmed = last_confirmation_;
  std::error_code error;
  for (const Drive& drive : drives_) {
    if (drive.is_lost) continue;
    confirmed = std::min(confirmed, drive.writer.confirmed());
    if (!error) error = drive.writer.why_unconfirmed();
  }
  for (; !unconfirmed_.empty() && unconfirmed_.front().first <= confirmed; unconfirmed_.pop_front()) {
    TierRemoval& removal = *unconfirmed_.front().second;
    removal.has_ended = true;
    if (error) removal.error = error.message();
  }
}

// ---- Losing a drive ----

// What a lost drive has not erased is gone for good once the others have written their rosters.
void Tier::save_rosters() {
  bool has_news = false;
  for (Drive& drive : drives_) {
    if (std::optional<std::string> roster = folders_.new_roster(drive.folder)) {
      drive.writer.save(Folders::kRoster, std::move(*roster));
      has_news = true;
    }
  }
  if (has_news) ask_confirmation();
  for (auto& waiting : unconfirmed_) waiting.first = last_confirmation_;
}

// The last drive stays, in case it recovers.
void Tier::lose_failed_drives(Time now) {
  for (Drive& drive : drives_) {
    const std::optional<std::string> failure = drive.is_lost ? std::nullopt : drive.failure(now);
    if (!failure || std::ranges::count(drives_, false, &Drive::is_lost) == 1) continue;
    log(Level::kError, "going on without the drive of {:?} until the next start: {}",
        drive.folder.files.path().native(), *failure);
    drive.is_lost = true;
    drive.writer.give_up();
    ++counters_.drives_lost;
    folders_.mark_gone(drive.folder.id);
    save_rosters();
  }
}

// Returns whether more is left.
bool Tier::forget_some_of(Drive& lost) {
  lost.catalog.deletions = {};
  if (lost.catalog.segments().empty()) return false;
  lost.catalog.forget_if(lost.catalog.segments().begin()->first, [this](const Catalog::Entry& entry) {
    if (const Slot slot = store_.find(entry.space, entry.record.key())) intake_.offer(slot);
    return true;
  });
  return true;
}

// ---- Between requests ----

// Takes the objects that no drive would from the front of the backlog. Returns whether there were any.
bool Tier::drop_unwanted(Time now) {
  for (uint32_t dropped = 0; dropped < kSegmentEntriesMax; ++dropped) {
    if (backlog_.ready().empty()) return dropped != 0;
    const Slot slot = backlog_.ready().front();
    const auto accepts = [&](const Drive& drive) { return !drive.is_lost && drive.writer.accepts(slot, now); };
    if (std::ranges::any_of(drives_, accepts)) return dropped != 0;
    counters_.writes_dropped += backlog_.is_wanted(slot) ? 1 : 0;
    backlog_.take(slot);
    backlog_.release(slot);
  }
  return true;
}

bool Tier::tick(Time now) {
  // The disk keeps no times, so it has nothing of a namespace with a time to live.
  for (const auto& [name, tenant] : store_.namespaces.tenants.by_name()) {
    if (store_.namespaces.tenants[tenant].ttl_seconds() == 0 || !flushes_.empty()) continue;
    if (const NamespaceId space = store_.namespaces.find(name, ""); objects_in(space) != 0) (void)flush({space});
  }
  if (!flushes_.empty()) sweep();
  lose_failed_drives(now);
  bool has_more = backlog_.settle();
  has_more |= drop_unwanted(now);
  for (size_t turn = 0, first = next_drive_; turn < drives_.size(); ++turn) {
    const size_t index = (first + turn) % drives_.size();
    if (drives_[index].is_lost) {
      has_more |= forget_some_of(drives_[index]);
    } else if (drives_[index].writer.tick(now)) {
      next_drive_ = index + 1;
    }
    if (!drives_[index].is_lost && !drives_[index].is_idle() && drives_.size() > 1) watch_.run_by(now + kWatchInterval);
  }
  intake_.count_budgets(now);
  end_removals();
  return has_more || !flushes_.empty();
}

bool Tier::finish(const std::function<bool()>& is_interrupted) {
  is_finishing_ = true;
  for (bool has_synced = false;;) {
    const Time now = Clock::now();
    while (tick(now)) continue;
    const auto is_at_rest = [&](Drive& drive) { return drive.is_idle() || drive.stalled_for(now) > kStopStall; };
    if (std::ranges::all_of(drives_, is_at_rest)) {
      if (std::exchange(has_synced, true)) return std::ranges::all_of(drives_, &Drive::is_idle);
      for (Drive& drive : drives_) {
        if (!drive.is_lost && drive.is_idle()) drive.writer.sync(now);
      }
    }
    if (is_interrupted()) return false;
    pollfd wanted{.fd = news_.fd(), .events = POLLIN};
    poll(&wanted, 1, kStopInterval.count());
    take_news();
  }
}

}  // namespace kvside::disk

#include "sidecar/disk/writer.h"

#include "base/size.h"
#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

// Room is made a segment at a time, so one is a small share of the tier.
constexpr uint64_t kSegmentsLeast = 32, kSegmentBytesMax = uint64_t{1} << 30U;
// A batch ends past this, so that its pins and a removal behind it do not wait long.
constexpr uint64_t kBatchBytes = uint64_t{16} << 20U;
// Some file systems are slow to count what was deleted as free, and the tier must not shrink for that again and again.
constexpr Millis kMeasureInterval{1000};

}  // namespace

Writer::Writer(const Shared& shared, SegmentFiles& folder, uint64_t size, Catalog& catalog, WriteBudget budget)
    : shared_(shared),
      store_(shared.store),
      folder_(folder),
      size_(size),
      catalog_(catalog),
      budget_(budget),
      workers_(1, shared.news, Workers::Buffers::kForDirectIo) {
  set_limit(catalog_.bytes() + folder_.bytes_available());
  if (limit_ < size_) {
    log(Level::kWarning, "the file system of {:?} has room for {} of --disk-size {}", folder_.path().native(),
        format_size(limit_), format_size(size_));
  }
}

void Writer::set_limit(uint64_t room) {
  const uint64_t before = std::exchange(limit_, std::min(size_, room - room / kSegmentsLeast));
  shared_.counters.bytes_capacity += limit_ - before;
}

// A batch that hangs keeps its objects pinned, but must not keep others out of the backlog.
void Writer::give_up() {
  set_limit(size_ = 0);
  if (!running_) return;
  running_->is_given_up = true;
  for (const Slot slot : running_->slots) {
    store_.objects.pin(slot);
    shared_.backlog.release(slot);
  }
}

// A quota has the same share of the drive as of the arena.
Writer::Room Writer::room_for(Slot slot) const {
  const uint16_t space = store_.objects[slot].space;
  const uint64_t quota = store_.namespaces.tenants[store_.namespaces.usage(space).tenant].quota_bytes();
  const uint64_t arena = store_.objects.capacity();
  if (quota == 0 || quota >= arena) return whole_room();
  const auto share_of = [&](uint64_t all) { return static_cast<uint64_t>(__uint128_t{all} * quota / arena); };
  return {store_.namespaces.at(space)->id, share_of(limit_), share_of(catalog_.entries_max())};
}

bool Writer::accepts(Slot slot, Time now) const {
  const uint64_t size = store_.objects[slot].size;
  return shared_.backlog.is_wanted(slot) && !cannot_erase_ && size <= room_for(slot).bytes / 2 &&
         size < budget_.left(now);
}

// The oldest segment goes first, so an object that is still in use is written again before its turn comes.
bool Writer::is_about_to_go(uint64_t segment) const {
  const bool is_nearly_full = 4 * catalog_.bytes() > 3 * limit_ || 4 * catalog_.entries() > 3 * catalog_.entries_max();
  const uint64_t oldest = catalog_.segments().begin()->first;
  return is_nearly_full && segment - oldest < (catalog_.newest() - oldest) / 4;
}

// ---- Making a batch ----

bool Writer::tick(Time now) {
  if (!workers_.is_idle()) return false;
  const std::list<Slot>& ready = shared_.backlog.ready();
  const bool has_objects = !ready.empty() && accepts(ready.front(), now);
  const bool has_deletions = !catalog_.deletions.empty() && !cannot_erase_;
  const bool may_have_recovered = (cannot_erase_ || limit_ < size_) && now >= next_measure_;
  return (has_objects || has_deletions || may_have_recovered || to_confirm_ > confirmed_) && start(false, now);
}

bool Writer::start(bool is_last, Time now) {
  const auto batch = running_ = std::make_shared<Batch>(Batch{.is_last = is_last});
  batch->confirms = to_confirm_ > confirmed_ ? to_confirm_ : 0;
  take_objects(*batch, now);
  make_room(batch->addition.segment);
  take_spaces(*batch);
  if (std::optional<std::string> lines = budget_.take_news(now)) save(WriteBudget::kFile, std::move(*lines));
  batch->notes = std::exchange(notes_, {});
  batch->deletions = std::exchange(catalog_.deletions, {});
  batch->bytes_used = catalog_.bytes();
  const auto work = [this, batch](std::span<char> buffer) {
    run(*batch, buffer);
    return [this, batch] { finish(*batch); };
  };
  workers_.post(0, work, now);
  return !batch->slots.empty();
}

bool Writer::has_room_in(uint64_t segment, const Room& room) const {
  const auto open = catalog_.segments().find(segment);
  // Every segment takes two files, so a quota is cut more coarsely.
  const uint64_t parts = room.owner == kNoNamespace ? kSegmentsLeast : kSegmentsLeast / 4;
  return open != catalog_.segments().end() && open->second.bytes() < std::min(room.bytes / parts, kSegmentBytesMax) &&
         open->second.entries.size() < std::min<uint64_t>(room.entries / parts, kSegmentEntriesMax);
}

// They all go to one segment.
void Writer::take_objects(Batch& batch, Time now) {
  const std::list<Slot>& ready = shared_.backlog.ready();
  if (ready.empty() || !accepts(ready.front(), now)) return;
  const Room room = room_for(ready.front());
  std::vector<Slot>& slots = batch.slots;
  uint64_t bytes = 0, looks = 0;
  const uint64_t bytes_max = std::min(kBatchBytes, budget_.left(now));
  for (auto next = ready.begin(); next != ready.end() && bytes < bytes_max && ++looks <= kSegmentEntriesMax; ++next) {
    if (room_for(*next).owner != room.owner || !accepts(*next, now)) continue;
    slots.push_back(*next);
    bytes += store_.objects[*next].size;
  }

  // An older copy may be the last object of the open segment, which would go with it.
  shared_.forget_copy(slots.front());
  SegmentFiles::Addition& addition = batch.addition;
  addition.segment = open_[room.owner];
  if (!has_room_in(addition.segment, room) || is_about_to_go(addition.segment)) {
    std::erase_if(open_, [&](const auto& open) { return !catalog_.segments().contains(open.second); });
    addition.segment = open_[room.owner] = catalog_.add_segment();
  }
  const Catalog::Segment& segment = catalog_.segments().at(addition.segment);
  const uint64_t bytes_before = segment.bytes();
  addition.first = segment.entries.size();
  uint64_t offset = in_blocks(segment.payload_bytes);
  for (const Slot slot : slots) {
    if (!addition.entries.empty() && !has_room_in(addition.segment, room)) break;
    const ObjectRecord& object = store_.objects[slot];
    shared_.forget_copy(slot);
    shared_.backlog.take(slot);
    addition.pieces.push_back({shared_.arena.data() + object.offset, offset, object.size});
    addition.entries.push_back(
        catalog_.add(addition.segment, store_.namespaces.at(object.space)->id, object, offset).record);
    offset += object.size;
  }
  slots.resize(addition.entries.size());
  // The last block of the entries is written again.
  budget_.spend(segment.bytes() - bytes_before + kBlockBytes, now);
  if (room.owner != kNoNamespace) fit_quota(room, addition.segment);
}

void Writer::make_room(uint64_t spared_segment) {
  for (auto next = catalog_.segments().begin(); next != catalog_.segments().end();) {
    if (catalog_.bytes() <= limit_ && catalog_.entries() <= catalog_.entries_max()) return;
    if (const uint64_t oldest = next++->first; oldest != spared_segment) drop_segment(oldest, whole_room());
  }
}

void Writer::fit_quota(const Room& room, uint64_t spared_segment) {
  std::vector<uint64_t> going;
  uint64_t bytes = 0, entries = 0;
  for (auto next = catalog_.segments().end(); next != catalog_.segments().begin();) {
    const auto& [number, segment] = *--next;
    if (segment.sole_space != room.owner) continue;
    bytes += segment.bytes();
    entries += segment.entries.size();
    if ((bytes > room.bytes || entries > room.entries) && number != spared_segment) going.push_back(number);
  }
  // After a quota was cut, the rest follow with later batches.
  going.erase(going.begin(), going.end() - std::min<ptrdiff_t>(std::ssize(going), 2));
  for (const uint64_t segment : going) drop_segment(segment, room);
}

// What never leaves RAM, as a system prompt, is never read back either, so it is written again here. That comes to an
// end only if all of RAM fits with room to spare.
void Writer::drop_segment(uint64_t segment, const Room& room) {
  uint64_t bytes = store_.objects.totals().bytes_used, objects = store_.objects.totals().objects;
  uint64_t room_bytes = shared_.counters.bytes_capacity;
  if (room.owner != kNoNamespace) {
    const Namespaces::Usage& usage = store_.namespaces.usage(namespace_slot(room.owner));
    // In a small share, each object can need a segment of its own.
    objects = usage.objects;
    bytes = usage.bytes + objects * 2 * kBlockBytes;
    room_bytes = room.bytes;
  }
  const bool keeps_ram = limit_ == size_ && 2 * bytes <= room_bytes && 2 * objects <= room.entries;
  catalog_.forget_if(segment, [&](const Catalog::Entry& entry) {
    const Slot slot = keeps_ram ? store_.find(entry.space, entry.record.key()) : kNoSlot;
    if (slot != kNoSlot) shared_.write_again(slot);
    return true;
  });
}

// A namespace can get its layout long after its first object.
void Writer::take_spaces(Batch& batch) {
  for (auto [id, space] : catalog_.spaces()) {
    const NamespaceRecord& record = store_.namespaces[id];
    if (record.state != State::kLive || space.saved_layout_size == record.layout_size) continue;
    space.saved_layout_size = record.layout_size;
    batch.spaces.emplace_back(id, space);
    batch.addition.spaces.emplace(space.number, encode_space(space.number, record.name(), record.layout()));
  }
}

// ---- On the worker ----

void Writer::run(Batch& batch, std::span<char> buffer) {
  try {
    folder_.erase(batch.deletions);
    if (batch.confirms != 0 || !batch.notes.empty()) folder_.sync_erased();
    batch.has_erased = true;
    for (const auto& [file, lines] : batch.notes) file->write(folder_.path(), lines, SealedFile::Sync::kYes);
    batch.has_noted = true;
    batch.checksums = folder_.add(batch.addition, buffer);
    if (batch.is_last) folder_.sync_all();
  } catch (const std::system_error& error) {
    batch.error = error.code();
  }
  batch.bytes_available = folder_.bytes_available();
}

// ---- Afterwards ----

void Writer::finish(Batch& batch) {
  cannot_erase_ = !batch.has_erased;
  if (batch.confirms != 0) {
    confirmed_ = batch.confirms;
    why_unconfirmed_ = batch.has_noted ? std::error_code() : batch.error;
  }
  if (batch.error) {
    fail(batch);
  } else {
    drop_damaged(batch);
    for (const Piece& piece : batch.addition.pieces) shared_.counters.bytes_written += piece.size;
    for (const auto& [id, saved] : batch.spaces) {
      const auto space = catalog_.spaces().find(id);
      if (space != catalog_.spaces().end() && space->second.number == saved.number) {
        space->second.saved_layout_size = saved.saved_layout_size;
      }
    }
  }
  for (const Slot slot : batch.slots) batch.is_given_up ? store_.objects.unpin(slot) : shared_.backlog.release(slot);
  running_.reset();

  was_idle_ = was_idle_ && batch.slots.empty();
  if (const Time now = Clock::now(); now >= next_measure_) {
    next_measure_ = now + kMeasureInterval;
    // A quota can run out where the file system has room.
    const uint64_t room = std::exchange(ran_out_, false) ? catalog_.bytes() : batch.bytes_used + batch.bytes_available;
    // Where deleting frees nothing, an idle drive would else shrink for ever.
    if (!std::exchange(was_idle_, true) || room - room / kSegmentsLeast > limit_) set_limit(room);
  }
}

void Writer::drop_damaged(const Batch& batch) {
  const SegmentFiles::Addition& addition = batch.addition;
  std::vector<Slot> damaged;
  for (uint32_t i = 0; i < batch.slots.size(); ++i) {
    if (batch.checksums[i] == addition.entries[i].checksum) continue;
    damaged.push_back(batch.slots[i]);
    if (Catalog::Entry* entry = catalog_.at(addition.segment, addition.first + i)) catalog_.forget(*entry);
  }
  if (!damaged.empty()) shared_.verifier.check_reported(damaged);
}

void Writer::fail(Batch& batch) {
  if (!batch.has_noted) notes_.merge(batch.notes);
  ++shared_.counters.errors;
  if (std::exchange(last_error_, batch.error) != batch.error) {
    log(Level::kWarning, "cannot write to {:?}: {}", folder_.path().native(), batch.error.message());
  }
  ran_out_ |= batch.error.value() == ENOSPC || batch.error.value() == EDQUOT;
  open_.clear();
  shared_.counters.writes_dropped += batch.slots.size();
  if (!batch.slots.empty()) {
    catalog_.forget_if(batch.addition.segment,
                       [&](const Catalog::Entry& entry) { return entry.index >= batch.addition.first; });
  }
  if (cannot_erase_) catalog_.deletions.merge(std::exchange(catalog_.deletions, std::move(batch.deletions)));
}

}  // namespace kvside::disk

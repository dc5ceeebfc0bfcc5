#include "sidecar/disk/writer.h"

#include "base/size.h"
#include "sidecar/integrity/flush_log.h"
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

Writer::Writer(SegmentFiles& folder, uint64_t size, std::span<char> arena, const Records& records, Store& store,
               Verifier& verifier, Catalog& catalog, Counters& counters, const Signal& news)
    : folder_(folder),
      size_(size),
      arena_(arena),
      store_(store),
      verifier_(verifier),
      catalog_(catalog),
      counters_(counters),
      backlog_(store, records),
      workers_(1, news, Workers::Buffers::kForDirectIo) {
  set_limit(catalog_.bytes() + folder_.bytes_available());
  if (limit_ < size_) {
    log(Level::kWarning, "the file system of {:?} has room for {} of --disk-size {}", folder_.path().native(),
        format_size(limit_), format_size(size_));
  }
  make_room();
}

void Writer::set_limit(uint64_t room) {
  counters_.bytes_capacity = limit_ = std::min(size_, room - room / kSegmentsLeast);
}

void Writer::offer(Slot slot) {
  const ObjectRecord& object = store_.objects[slot];
  Catalog::Entry* entry = catalog_.find(store_.namespaces.at(object.space)->id, object.key());
  if (entry != nullptr && (entry->record.checksum != object.checksum || entry->record.size != object.size)) {
    catalog_.forget(*std::exchange(entry, nullptr));
  }
  if (entry == nullptr) {
    counters_.writes_dropped += backlog_.add(slot) ? 0 : 1;
  } else if (is_about_to_go(*entry)) {
    (void)backlog_.add(slot);
  }
}

// The oldest segment goes first, so an object that is still in use is written again before its turn comes.
bool Writer::is_about_to_go(const Catalog::Entry& entry) const {
  const bool is_nearly_full = 4 * catalog_.bytes() > 3 * limit_ || 4 * catalog_.entries() > 3 * catalog_.entries_max();
  const uint64_t oldest = catalog_.segments().begin()->first;
  return is_nearly_full && entry.segment - oldest < (catalog_.newest() - oldest) / 4;
}

// ---- Making a batch ----

void Writer::tick(Time now) {
  backlog_.settle();
  const bool has_deletions = !catalog_.deletions.empty() && !cannot_erase_;
  if (workers_.is_idle() && (backlog_.front() != kNoSlot || has_deletions || !unconfirmed_.empty())) start(false, now);
}

void Writer::start(bool is_last, Time now) {
  const auto batch = std::make_shared<Batch>(Batch{
      .removals = std::exchange(unconfirmed_, {}), .flush_log = std::exchange(flush_log_, {}), .is_last = is_last});
  take_objects(*batch);
  make_room();
  take_spaces(*batch);
  batch->deletions = std::exchange(catalog_.deletions, {});
  batch->bytes_used = catalog_.bytes();
  const auto work = [this, batch](std::span<char> buffer) {
    run(*batch, buffer);
    return [this, batch] { finish(*batch); };
  };
  workers_.post(0, work, now);
}

bool Writer::has_room_in_segment() const {
  const auto open = catalog_.segments().find(catalog_.newest());
  return is_open_ && open != catalog_.segments().end() &&
         open->second.bytes() < std::min(limit_ / kSegmentsLeast, kSegmentBytesMax) &&
         open->second.entries.size() < std::min<uint64_t>(catalog_.entries_max() / kSegmentsLeast, kSegmentEntriesMax);
}

void Writer::take_objects(Batch& batch) {
  SegmentFiles::Addition& addition = batch.addition;
  uint64_t offset = 0, bytes = 0;
  for (uint32_t taken = 0; taken < kSegmentEntriesMax && bytes < kBatchBytes && backlog_.front() != kNoSlot; ++taken) {
    const Slot slot = backlog_.front();
    const ObjectRecord& object = store_.objects[slot];
    const NamespaceRecord& space = *store_.namespaces.at(object.space);
    const bool is_wanted = space.state == State::kLive && store_.objects.ttl_seconds(slot) == 0;
    if (!is_wanted || object.size > limit_ / 2 || cannot_erase_) {
      counters_.writes_dropped += is_wanted ? 1 : 0;
      backlog_.pop();
      backlog_.release(slot);
      continue;
    }
    if (!has_room_in_segment()) {
      if (!batch.slots.empty()) return;
      catalog_.add_segment();
      is_open_ = true;
    }
    if (batch.slots.empty()) {
      const Catalog::Segment& segment = catalog_.segments().at(addition.segment = catalog_.newest());
      addition.first = segment.entries.size();
      offset = in_blocks(segment.payload_bytes);
    }
    backlog_.pop();
    batch.slots.push_back(slot);
    addition.pieces.push_back({arena_.data() + object.offset, offset + bytes, object.size});
    addition.entries.push_back(catalog_.add(space.id, object, offset + bytes).record);
    bytes += object.size;
  }
}

void Writer::make_room() {
  // What never leaves RAM, as a system prompt, is never read back either, so it is written again here. That comes to an
  // end only if all of RAM fits with room to spare.
  const Objects::Totals& ram = store_.objects.totals();
  const bool keeps_ram = 2 * ram.bytes_used <= limit_ && 2 * ram.objects <= catalog_.entries_max();
  while (catalog_.bytes() > limit_ || catalog_.entries() > catalog_.entries_max()) {
    const uint64_t oldest = catalog_.segments().begin()->first;
    if (oldest == catalog_.newest() && is_open_) return;
    catalog_.forget_if(oldest, [&](const Catalog::Entry& entry) {
      const Slot slot = keeps_ram && limit_ == size_ ? store_.find(entry.space, entry.record.key()) : kNoSlot;
      if (slot != kNoSlot) (void)backlog_.add(slot);
      return true;
    });
  }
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
    if (!batch.removals.empty() || !batch.flush_log.empty()) folder_.sync_erased();
    batch.has_erased = true;
    if (!batch.flush_log.empty()) FlushLog::write(folder_.path(), batch.flush_log, FlushLog::Sync::kYes);
    batch.has_logged = true;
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
  for (const std::shared_ptr<Removal>& removal : batch.removals) {
    removal->has_ended = true;
    if (!batch.has_logged) removal->error = batch.error.message();
  }
  if (batch.error) {
    fail(batch);
  } else {
    drop_damaged(batch);
    for (const Piece& piece : batch.addition.pieces) counters_.bytes_written += piece.size;
    for (const auto& [id, saved] : batch.spaces) {
      const auto space = catalog_.spaces().find(id);
      if (space != catalog_.spaces().end() && space->second.number == saved.number) {
        space->second.saved_layout_size = saved.saved_layout_size;
      }
    }
  }
  for (const Slot slot : batch.slots) backlog_.release(slot);

  if (const Time now = Clock::now(); now >= next_measure_) {
    next_measure_ = now + kMeasureInterval;
    // A quota can run out where the file system has room.
    set_limit(std::exchange(ran_out_, false) ? catalog_.bytes() : batch.bytes_used + batch.bytes_available);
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
  if (!damaged.empty()) verifier_.check_reported(damaged);
}

void Writer::fail(Batch& batch) {
  if (!batch.has_logged && flush_log_.empty()) flush_log_ = std::move(batch.flush_log);
  ++counters_.errors;
  if (std::exchange(last_error_, batch.error) != batch.error) {
    log(Level::kWarning, "cannot write to {:?}: {}", folder_.path().native(), batch.error.message());
  }
  ran_out_ |= batch.error.value() == ENOSPC || batch.error.value() == EDQUOT;
  is_open_ = false;
  counters_.writes_dropped += batch.slots.size();
  if (!batch.slots.empty()) {
    catalog_.forget_if(batch.addition.segment,
                       [&](const Catalog::Entry& entry) { return entry.index >= batch.addition.first; });
  }
  if (cannot_erase_) catalog_.deletions.merge(std::exchange(catalog_.deletions, std::move(batch.deletions)));
}

}  // namespace kvside::disk

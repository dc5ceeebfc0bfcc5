#include "sidecar/store/holds.h"

#include "shm/hash.h"

namespace kvside {
namespace {

constexpr size_t kEntries = HoldRecord::kEntries;
// Peers' holds take no records, but count against the same bounds.
constexpr size_t kEntriesMax = kHoldRecordsMax * kEntries;

constexpr size_t kNoteBytesMax = size_t{4} << 20U;

uint32_t seal_of(const HoldRecord::Description& about, std::string_view note) {
  return hash_value(about, note.empty() ? 0 : hash_bytes(note, 0));
}

size_t entries_for(size_t note_bytes) { return (note_bytes + sizeof(Slot) - 1) / sizeof(Slot); }

}  // namespace

PinnedEntries::PinnedEntries(Holds& holds, std::vector<Slot> slots) : holds_(holds), slots_(std::move(slots)) {
  pin_from(0);
}

PinnedEntries::~PinnedEntries() { holds_.unpin(std::move(slots_)); }

void PinnedEntries::append(std::span<const Slot> more, size_t total) {
  slots_.reserve(total);
  slots_.insert(slots_.end(), more.begin(), more.end());
  pin_from(slots_.size() - more.size());
}

void PinnedEntries::adopt(size_t index, Slot reserved) {
  slots_[index] = reserved;
  bytes_ += holds_.size_of(reserved);
}

void PinnedEntries::pin_from(size_t first) {
  for (const Slot slot : std::span(slots_).subspan(first)) {
    if (slot == kNoSlot) continue;
    holds_.objects_.pin(slot);
    bytes_ += holds_.size_of(slot);
  }
}

bool Holds::is_whole(const HoldRecord& head) const {
  const HoldRecord::Description& about = head.description;
  const bool has_note = about.kind == HoldKind::kTicket || about.kind == HoldKind::kQueue;
  if (head.state != State::kLive || about.size > KVS_OBJECTS_MAX || about.owner >= kPeerOwner ||
      head.note_size > kNoteBytesMax || has_note != (about.owner == kNodeOwner)) {
    return false;
  }
  if (about.kind == HoldKind::kQueue || about.kind == HoldKind::kConsumer) return about.size == 0;
  if (about.kind == HoldKind::kTicket)
    return about.ranks != 0 && about.size != 0 && (about.size - 1) % about.ranks == 0;
  if (about.kind == HoldKind::kLease) return about.ranks != 0 && about.size % about.ranks == 0;
  if (about.kind != HoldKind::kCache) return about.kind == HoldKind::kReservation && about.size != 0;
  const Slot slot = head.entries.front();
  return about.size == 1 && slot != kNoSlot && slot < objects_.slot_count() &&
         objects_[slot].state == State::kReserved && !objects_.is_held(slot) && about.layout.pages() != 0 &&
         !caches_.contains(name_of(slot));
}

Holds::Holds(Records& records, Objects& objects) : table_(records.holds), objects_(objects) {
  std::vector<bool> claimed(table_.count());
  for (uint32_t number = 1; number < table_.count(); ++number) {
    if (table_[number].state != State::kFree && !adopt(number, claimed)) ++records.damaged;
  }
  for (uint32_t number = table_.count(); number-- > 1;) {
    if (!claimed[number]) table_.give(number);
  }
  fault("start.rebuilding");
  objects_.free_orphans();
}

bool Holds::adopt(uint32_t head, std::vector<bool>& claimed) {
  Hold hold{.about = table_[head].description};
  if (!is_whole(table_[head])) return false;
  // The other half of a change of its note, which is as good.
  if (holds_.contains(hold.id())) return hold.about.owner == kNodeOwner;
  const auto give_up = [&] {
    for (const uint32_t taken : hold.records) claimed[taken] = false;
    return false;
  };
  const size_t words = hold.about.size + entries_for(table_[head].note_size);
  for (uint32_t number = head; hold.records.empty() || hold.entries.size() < words; number = table_[number].next) {
    if (number == 0 || number >= table_.count() || claimed[number] ||
        (number != head && table_[number].state != State::kFree)) {
      return give_up();
    }
    claimed[number] = true;
    hold.records.push_back(number);
    hold.entries.insert(hold.entries.end(), table_[number].entries.begin(), table_[number].entries.end());
  }
  hold.note.assign(reinterpret_cast<const char*>(hold.entries.data() + hold.about.size), table_[head].note_size);
  if (table_[head].seal != seal_of(hold.about, hold.note)) return give_up();
  hold.entries.resize(hold.about.size);

  for (size_t index = 0; index < hold.entries.size(); ++index) {
    Slot& slot = hold.entries[index];
    if (slot == kNoSlot) continue;
    const State state = slot < objects_.slot_count() ? objects_[slot].state : State::kFree;
    const bool may_write = hold.about.kind == (index != 0 ? HoldKind::kReservation : HoldKind::kCache);
    if (state == State::kFree || (state == State::kReserved && (!may_write || objects_.is_held(slot)))) {
      table_[hold.records[index / kEntries]].entries[index % kEntries] = slot = kNoSlot;
    } else {
      objects_.pin(slot);
      hold.bytes += size_of(slot);
    }
  }
  insert(std::move(hold));
  return true;
}

Hold& Holds::add(HoldRecord::Description about, std::vector<Slot> entries, std::string note) {
  PinnedEntries pinned(*this, std::move(entries));
  return add(about, pinned, std::move(note));
}

Hold& Holds::add(HoldRecord::Description about, PinnedEntries& entries, std::string note) {
  if (const auto owner = owners_.find(about.owner);
      owner != owners_.end() && owner->second.all() >= kHoldsPerOwnerMax) {
    if (about.owner == kNodeOwner)
      throw Error(KVS_LIMIT, "the node is at its limit of {} tickets and queues", kHoldsPerOwnerMax);
    throw Error(KVS_LIMIT, "the session is at its limit of {} leases, reservations, caches and tasks",
                kHoldsPerOwnerMax);
  }
  if (holds_.size() >= kHoldRecordsMax || entry_count_ + entries.size() > kEntriesMax) {
    throw Error(KVS_LIMIT, "the sidecar is at its limit of {} holds, or {} held entries", kHoldRecordsMax, kEntriesMax);
  }
  about.size = entries.size();
  Hold hold{.about = about, .note = std::move(note), .bytes = entries.bytes_};
  if (about.owner < kPeerOwner && about.kind != HoldKind::kTask) {
    hold.records = write(about, entries.slots_, hold.note);
    if (hold.records.empty())
      throw Error(KVS_LIMIT, "the table of holds, or the file system under it, is full; unlock something");
  }
  hold.entries = std::exchange(entries.slots_, {});
  return insert(std::move(hold));
}

bool Holds::annotate(Hold& hold, std::string note) {
  std::vector<uint32_t> records = write(hold.about, hold.entries, note);
  if (records.empty()) return false;
  for (const uint32_t number : std::exchange(hold.records, std::move(records))) table_.give(number);
  hold.note = std::move(note);
  return true;
}

std::vector<uint32_t> Holds::write(const HoldRecord::Description& about, std::span<const Slot> words,
                                   std::string_view note) {
  std::vector<Slot> with_note;
  if (!note.empty()) {
    with_note.resize(words.size() + entries_for(note.size()));
    note.copy(reinterpret_cast<char*>(std::copy(words.begin(), words.end(), with_note.data())), note.size());
    words = with_note;
  }
  std::vector<uint32_t> records;
  records.reserve(words.size() / kEntries + 1);
  for (size_t first = 0; first == 0 || first < words.size(); first += kEntries) {
    const uint32_t number = table_.take();
    if (number == 0) {
      for (const uint32_t taken : records) table_.give(taken);
      return {};
    }
    if (first != 0) table_[records.back()].next = number;
    records.push_back(number);
    std::copy_n(words.data() + first, std::min(kEntries, words.size() - first), table_[number].entries.begin());
  }
  HoldRecord& head = table_[records.front()];
  head.description = about;
  head.note_size = note.size();
  head.seal = seal_of(about, note);
  fault("hold.filled");
  publish(head.state, State::kLive);
  fault("hold.published");
  return records;
}

void Holds::set(Hold& hold, size_t index, Slot slot) {
  if (slot != kNoSlot) objects_.pin(slot);
  if (!hold.records.empty()) publish(table_[hold.records[index / kEntries]].entries[index % kEntries], slot);
  fault("hold.entry");
  hold.bytes += size_of(slot) - size_of(hold.entries[index]);
  if (const Slot old = std::exchange(hold.entries[index], slot)) objects_.unpin(old);
}

void Holds::release(Hold& hold) {
  before_release(hold.id());
  for (const uint32_t number : hold.records) table_.give(number);
  fault("hold.unpublished");
  if (hold.about.kind == HoldKind::kCache) caches_.erase(name_of(hold.entries.front()));
  count(hold, -1);
  unpin(std::move(holds_.extract(hold.id()).mapped().entries));
}

void Holds::unpin(std::vector<Slot> slots) {
  slots.size() > kEntriesPerSlice ? unpinning_.push_back(std::move(slots)) : unpin_now(slots);
}

void Holds::unpin_now(std::span<const Slot> slots) {
  for (const Slot slot : slots) {
    if (slot != kNoSlot) objects_.unpin(slot);
  }
}

bool Holds::unpin_slice() {
  if (unpinning_.empty()) return false;
  const auto rest = std::span(unpinning_.front()).subspan(unpinned_);
  unpin_now(rest.first(std::min(rest.size(), kEntriesPerSlice)));
  unpinned_ += kEntriesPerSlice;
  if (rest.size() <= kEntriesPerSlice) {
    unpinning_.pop_front();
    unpinned_ = 0;
  }
  return true;
}

Hold* Holds::find(HoldId id) {
  const auto found = holds_.find(id);
  return found != holds_.end() ? &found->second : nullptr;
}

Hold* Holds::find_cache(NamespaceId space, std::string_view name) {
  const auto found = caches_.find({namespace_slot(space), name});
  return found != caches_.end() ? find(found->second) : nullptr;
}

size_t Holds::count_caches(NamespaceId space) const {
  return std::distance(caches_.lower_bound({namespace_slot(space), ""}),
                       caches_.lower_bound({namespace_slot(space) + 1, ""}));
}

Hold* Holds::first_of(uint64_t owner) {
  const auto found = holds_.lower_bound({owner, 0});
  return found != holds_.end() && found->first.owner == owner ? &found->second : nullptr;
}

Hold& Holds::insert(Hold hold) {
  count(hold, 1);
  const HoldId id = hold.id();
  if (hold.about.kind == HoldKind::kCache) caches_.emplace(name_of(hold.entries.front()), id);
  return holds_.emplace(id, std::move(hold)).first->second;
}

void Holds::count(const Hold& hold, int64_t change) {
  static constexpr std::array kKinds{&Counts::leases, &Counts::reservations, &Counts::caches, &Counts::tasks,
                                     &Counts::others};
  const auto kind = kKinds.at(std::min(static_cast<size_t>(hold.about.kind), kKinds.size()) - 1);
  Counts& owned = owners_[hold.about.owner];
  owned.*kind += change;
  counts_.*kind += change;
  entry_count_ += change * hold.entries.size();
  if (owned.all() == 0) owners_.erase(hold.about.owner);
}

}  // namespace kvside

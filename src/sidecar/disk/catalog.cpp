#include "sidecar/disk/catalog.h"

#include "shm/hash.h"
#include "sidecar/loop/log.h"

namespace kvside::disk {

Catalog::Catalog(Namespaces& namespaces, uint64_t entries_max)
    : namespaces_(namespaces),
      entries_max_(entries_max),
      bucket_count_(std::bit_ceil(entries_max / 2 + 1)),
      buckets_(bucket_count_) {}

uint64_t Catalog::load(const SegmentFiles& folder) {
  uint64_t damaged = 0;
  const std::map<uint64_t, NamespaceId> ids = load_spaces(folder, damaged);
  folder.visit_segments([&](uint64_t number, const std::optional<Entries>& found, uint64_t payload_bytes) {
    newest_ = number - 1;
    add_segment();
    set_payload_bytes(number, payload_bytes);
    damaged += found ? found->damaged : 1;
    // Payload that no entry covers is from a removal or a write that a crash cut short. Padding is zeros already.
    uint64_t covered = 0;
    bool has_skipped = false;
    const auto cover = [&](uint64_t offset, uint64_t size) {
      if (offset > (has_skipped ? covered : in_blocks(covered))) deletions.payload[number][covered] = offset - covered;
      covered = std::max(covered, offset + size);
      has_skipped = false;
    };
    for (const EntryRecord& record : found ? std::span(found->records) : std::span<const EntryRecord>()) {
      const auto id = record.key_size != 0 ? ids.find(record.space) : ids.end();
      if (record.key_size != 0 && id == ids.end())
        deletions.entries[number].insert(segments_.at(number).entries.size());
      has_skipped |= id == ids.end();
      if (id != ids.end() && record.size != 0) cover(record.offset, record.size);
      append(number, id != ids.end() ? id->second : kNoNamespace, record);
    }
    cover(payload_bytes, 0);
    collect(number);
    while (entries_ > entries_max_) forget_if(segments_.begin()->first, [](const Entry& /*any*/) { return true; });
  });
  for (const auto& [number, id] : ids) {
    --spaces_.at(id).objects;
    collect(spaces_.find(id));
  }
  return damaged;
}

std::map<uint64_t, NamespaceId> Catalog::load_spaces(const SegmentFiles& folder, uint64_t& damaged) {
  std::map<uint64_t, NamespaceId> ids;
  folder.visit_spaces([&](uint64_t number, const std::optional<SpaceRecord>& record) {
    damaged += record ? 0 : 1;
    try {
      const NamespaceId id = record ? namespaces_.open(record->name(), record->layout()) : kNoNamespace;
      if (id != kNoNamespace && !spaces_.contains(id)) {
        // The extra object in the count keeps the namespace until every segment has been read.
        add_space(id, number)->second = {.number = number, .objects = 1, .saved_layout_size = record->layout_size};
        ids.emplace(number, id);
        namespaces_.usage(namespace_slot(id)).is_all_new = false;
      }
    } catch (const Error& error) {
      log(Level::kWarning, "dropped a namespace from the disk: {}", error.what());
    }
    if (!ids.contains(number)) deletions.spaces.insert(number);
  });
  return ids;
}

uint64_t Catalog::bucket_of(NamespaceId space, std::string_view key) const {
  return identity(space, key) & (bucket_count_ - 1);
}

Catalog::Entry* Catalog::find(NamespaceId space, std::string_view key) const {
  Entry* entry = buckets_[bucket_of(space, key)];
  while (entry != nullptr && (entry->space != space || entry->record.key() != key)) entry = entry->next;
  return entry;
}

Catalog::Entry* Catalog::at(uint64_t segment, uint32_t index) {
  const auto found = segments_.find(segment);
  if (found == segments_.end()) return nullptr;
  Entry& entry = found->second.entries.at(index);
  return entry.space != kNoNamespace ? &entry : nullptr;
}

uint64_t Catalog::objects_in(NamespaceId space) const {
  const auto found = spaces_.find(space);
  return found != spaces_.end() ? found->second.objects : 0;
}

// ---- Adding ----

uint64_t Catalog::add_segment() {
  segment_bytes_ += segments_[++newest_].bytes();
  return newest_;
}

Catalog::Spaces::iterator Catalog::add_space(NamespaceId id, uint64_t number) {
  ++namespaces_.usage(namespace_slot(id)).drives;
  return spaces_.emplace(id, Space{number}).first;
}

Catalog::Entry& Catalog::add(uint64_t segment, NamespaceId space, const ObjectRecord& object, uint64_t offset) {
  auto found = spaces_.find(space);
  if (found == spaces_.end()) found = add_space(space, random_id() % kNumberMax);
  EntryRecord record{.space = found->second.number,
                     .offset = offset,
                     .size = object.size,
                     .checksum = object.checksum,
                     .key_size = object.key_size};
  std::ranges::copy(object.key(), record.key_bytes.begin());
  set_payload_bytes(segment, offset + object.size);
  return append(segment, space, record);
}

void Catalog::set_payload_bytes(uint64_t number, uint64_t bytes) {
  Segment& segment = segments_.at(number);
  segment_bytes_ += in_blocks(bytes) - in_blocks(std::exchange(segment.payload_bytes, bytes));
}

Catalog::Entry& Catalog::append(uint64_t number, NamespaceId space, const EntryRecord& record) {
  Segment& segment = segments_.at(number);
  segment_bytes_ -= segment.bytes();
  segment.entries.push_back({record, space, number, static_cast<uint32_t>(segment.entries.size())});
  segment_bytes_ += segment.bytes();
  ++entries_;
  Entry& entry = segment.entries.back();
  if (space == kNoNamespace) return entry;

  ++objects_;
  segment.sole_space = segment.objects++ == 0 || segment.sole_space == space ? space : kNoNamespace;
  ++spaces_.at(space).objects;
  if (Entry* old = find(space, record.key())) forget(*old);
  entry.next = std::exchange(buckets_[bucket_of(space, record.key())], &entry);
  return entry;
}

// ---- Forgetting ----

void Catalog::forget(Entry& entry) {
  if (on_forget) on_forget(entry);
  Entry** link = &buckets_[bucket_of(entry.space, entry.record.key())];
  while (*link != &entry) link = &(*link)->next;
  *link = entry.next;

  const auto space = spaces_.find(std::exchange(entry.space, kNoNamespace));
  --space->second.objects;
  collect(space);
  --objects_;
  --segments_.at(entry.segment).objects;
  deletions.entries[entry.segment].insert(entry.index);
  if (entry.record.size != 0) deletions.payload[entry.segment][entry.record.offset] = entry.record.size;
  collect(entry.segment);
}

void Catalog::forget_if(uint64_t segment, const std::function<bool(const Entry&)>& goes) {
  const auto found = segments_.find(segment);
  if (found == segments_.end()) return;
  std::vector<Entry*> going;
  for (Entry& entry : found->second.entries) {
    if (entry.space != kNoNamespace && goes(entry)) going.push_back(&entry);
  }
  for (Entry* entry : going) forget(*entry);
}

void Catalog::disown(NamespaceId space) {
  if (const auto found = spaces_.find(space); found != spaces_.end()) deletions.spaces.insert(found->second.number);
}

void Catalog::collect(Spaces::iterator space) {
  if (space->second.objects != 0) return;
  const uint16_t record = namespace_slot(space->first);
  deletions.spaces.insert(space->second.number);
  spaces_.erase(space);
  --namespaces_.usage(record).drives;
  namespaces_.collect(record);
}

void Catalog::collect(uint64_t segment) {
  const auto found = segments_.find(segment);
  if (found->second.objects != 0) return;
  entries_ -= found->second.entries.size();
  segment_bytes_ -= found->second.bytes();
  segments_.erase(found);
  deletions.entries.erase(segment);
  deletions.payload.erase(segment);
  deletions.segments.insert(segment);
}

}  // namespace kvside::disk

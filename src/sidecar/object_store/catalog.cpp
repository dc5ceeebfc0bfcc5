#include "sidecar/object_store/catalog.h"

namespace kvside::object_store {
namespace {

// Smaller objects make longer chains.
constexpr uint64_t kBytesPerBucket = 16384;

}  // namespace

Catalog::Catalog(uint64_t capacity)
    : capacity_(capacity),
      bucket_count_(std::bit_ceil(std::clamp<uint64_t>(capacity / kBytesPerBucket, kPackObjectsMax, kObjectsMax / 2))),
      buckets_(bucket_count_) {}

const Catalog::Entry* Catalog::find(const NamespaceRecord& space, std::string_view key) const {
  const ObjectId id = id_of(tag_of(space.name()), key);
  const Entry* newest = nullptr;
  for (const Entry* entry = buckets_[id[0] & (bucket_count_ - 1)]; entry != nullptr; entry = entry->next) {
    if (entry->record.id != id) continue;
    const File& pack = *entry->pack;
    const bool agrees = pack.layout.empty() || space.layout().empty() || pack.layout == space.layout();
    const bool is_newer = newest == nullptr || pack.name.unix_ms > newest->pack->name.unix_ms;
    if (is_newer && agrees && pack.space == space.name() && !is_flushed(pack.name)) newest = entry;
  }
  return newest;
}

Catalog::File* Catalog::file(std::string_view name) {
  const auto found = files_.find(name);
  return found != files_.end() ? &found->second : nullptr;
}

Catalog::File& Catalog::add(const FileName& name) {
  const auto [place, is_new] = files_.try_emplace(name.text(), File{name});
  if (is_new) {
    count(totals_, name, 1);
    count(staying_, name, 1);
    if (name.kind != Kind::kKey) {
      KeyUse& use = keys_in_use_[name.key];
      use = {use.files + 1, std::min(use.first_unix_ms, name.unix_ms), std::max(use.last_unix_ms, name.unix_ms)};
    }
  }
  place->second.seen = listings;
  return place->second;
}

void Catalog::open(File& pack, const PackIndex& index) {
  if (pack.state == File::State::kOpen || pack.state == File::State::kDeleting) return;
  pack.state = File::State::kOpen;
  pack.space = index.space;
  pack.layout = index.layout;
  pack.entries.reserve(index.records.size());
  uint64_t offset = index_bytes(index.records.size());
  for (const IndexRecord& record : index.records) {
    Entry& entry = pack.entries.emplace_back(Entry{record, offset, &pack});
    entry.next = std::exchange(bucket_of(record.id), &entry);
    offset += stored_bytes(record.size, pack.name.key);
  }
  entries_ += pack.entries.size();
}

void Catalog::forget(Entry& entry) {
  if (std::exchange(entry.pack, nullptr) == nullptr) return;
  Entry** link = &bucket_of(entry.record.id);
  while (*link != &entry) link = &(*link)->next;
  *link = entry.next;
  --entries_;
}

void Catalog::set_deleting(File& file, bool is_deleting) {
  if (is_deleting == (file.state == File::State::kDeleting)) return;
  for (Entry& entry : file.entries) forget(entry);
  file.entries = std::vector<Entry>();
  file.state = is_deleting ? File::State::kDeleting : File::State::kListed;
  count(staying_, file.name, is_deleting ? -1 : 1);
}

Catalog::Files::iterator Catalog::erase(Files::iterator file) {
  const FileName& name = file->second.name;
  set_deleting(file->second, true);
  count(totals_, name, -1);
  if (name.kind != Kind::kKey && --keys_in_use_[name.key].files == 0) keys_in_use_.erase(name.key);
  return files_.erase(file);
}

void Catalog::erase(std::string_view name) {
  if (const auto found = files_.find(name); found != files_.end()) erase(found);
}

uint64_t Catalog::flushed_ms(uint64_t tag) const {
  const auto found = flushes.find(tag);
  return found != flushes.end() ? found->second : 0;
}

bool Catalog::fits(const Totals& totals) const {
  return totals.bytes <= capacity_ && totals.objects <= kObjectsMax && totals.files <= kFilesMax;
}

bool Catalog::is_about_to_go(const File& pack) const {
  if (fits({totals_.files / 3 * 4, totals_.objects / 3 * 4, totals_.bytes / 3 * 4})) return false;
  const uint64_t oldest = files_.begin()->second.name.unix_ms;
  const uint64_t newest = std::prev(files_.lower_bound(kPacksEnd))->second.name.unix_ms;
  // A writer's clock may have been far ahead.
  return pack.name.unix_ms - oldest < (std::clamp(unix_ms(), oldest, newest) - oldest) / 4;
}

}  // namespace kvside::object_store

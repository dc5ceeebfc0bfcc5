#include "sidecar/object_store/format.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "shm/hash.h"

namespace kvside::object_store {
namespace {

constexpr std::array<std::string_view, 3> kKindNames{"data", "flush", "key"};
constexpr std::string_view kDraftEnding = ".part";
// Far past any pack, and far from overflow in a sum.
constexpr uint64_t kFileBytesMax = uint64_t{1} << 33U;

}  // namespace

std::string FileName::before(uint64_t unix_ms) { return fmt::format("{}{}-{:012x}", kKindNames[0], kVersion, unix_ms); }

std::string FileName::text() const {
  return fmt::format("{}{}-{:012x}-{:016x}-{:016x}-{:x}-{:x}-{:x}-{:x}{}", kKindNames.at(static_cast<size_t>(kind)),
                     kVersion, unix_ms, random, tag, epoch, key, objects, bytes, is_draft ? kDraftEnding : "");
}

std::optional<FileName> FileName::parse(std::string_view text) {
  const auto* kind = std::ranges::find_if(kKindNames, [&](std::string_view name) { return text.starts_with(name); });
  if (kind == kKindNames.end()) return std::nullopt;
  FileName name{.kind = static_cast<Kind>(kind - kKindNames.begin()), .is_draft = text.ends_with(kDraftEnding)};
  const char* const end = text.data() + text.size();
  const char* next = std::find(text.data(), end, '-');
  for (uint64_t* field : {&name.unix_ms, &name.random, &name.tag, &name.epoch, &name.key, &name.objects, &name.bytes}) {
    if (next == end) return std::nullopt;
    next = std::from_chars(next + 1, end, *field, 16).ptr;
  }
  const bool is_within_limits = name.objects <= kPackObjectsMax && name.bytes <= kFileBytesMax;
  return is_within_limits && name.text() == text ? std::optional(name) : std::nullopt;
}

uint64_t tag_of(std::string_view space) { return hash_bytes(space, 0); }

ObjectId id_of(uint64_t tag, std::string_view key) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(key.data(), key.size(), tag);
  return {hash.low64, hash.high64};
}

std::string PackIndex::encode() const {
  IndexHeader header{.version = kVersion,
                     .name_size = static_cast<uint16_t>(space.size()),
                     .layout_size = static_cast<uint16_t>(layout.size())};
  std::ranges::copy(space, header.name_bytes.begin());
  std::ranges::copy(layout, header.layout_bytes.begin());
  return std::string(reinterpret_cast<const char*>(&header), sizeof header)
      .append(reinterpret_cast<const char*>(records.data()), records.size() * sizeof(IndexRecord));
}

std::optional<PackIndex> PackIndex::decode(std::string_view text, const FileName& name) {
  IndexHeader header{};
  if (name.objects == 0 || text.size() + kSealBytes != index_bytes(name.objects)) return std::nullopt;
  std::memcpy(&header, text.data(), sizeof header);
  if (header.version != kVersion || header.name_size > header.name_bytes.size() ||
      header.layout_size > header.layout_bytes.size()) {
    return std::nullopt;
  }
  PackIndex index{{header.name_bytes.data(), header.name_size},
                  {header.layout_bytes.data(), header.layout_size},
                  std::vector<IndexRecord>(name.objects)};
  std::memcpy(index.records.data(), text.data() + sizeof header, text.size() - sizeof header);
  uint64_t bytes = index_bytes(name.objects);
  for (const IndexRecord& record : index.records) {
    if (record.size > kObjectBytesMax) return std::nullopt;
    bytes += stored_bytes(record.size, name.key);
  }
  return bytes == name.bytes && tag_of(index.space) == name.tag ? std::optional(std::move(index)) : std::nullopt;
}

}  // namespace kvside::object_store

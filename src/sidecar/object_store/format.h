// The files of the object store. docs/format.md describes them, and the two change together.
//
// No file is ever changed. Its name says all that is needed to count it, order it and delete it, so a node that cannot
// read a file still keeps the store within its size.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shm/format.h"

namespace kvside::object_store {

constexpr uint32_t kVersion = 1;
// Few enough that the request loop can take in a pack, or drop one, in one turn.
constexpr uint32_t kPackObjectsMax = 4096;
constexpr uint64_t kObjectBytesMax = uint64_t{1} << 31U;
// A sealed text has a nonce before it and a tag after it. An encrypted object has a tag after it.
constexpr uint64_t kSealBytes = 40, kTagBytes = 16;

// The names sort in this order.
enum class Kind : uint8_t { kPack, kFlush, kKey };
// Sorts after the names of packs, and before those of the other kinds.
constexpr std::string_view kPacksEnd = "e";

struct FileName {
  // Nothing for a file of another program, or of another version.
  static std::optional<FileName> parse(std::string_view text);
  // Sorts before the name of each pack from that time on, and before the names of the other kinds.
  static std::string before(uint64_t unix_ms);
  [[nodiscard]] std::string text() const;

  Kind kind = Kind::kPack;
  bool is_draft = false;  // A shared folder has the file under this name while it is being written.
  uint64_t unix_ms = 0, random = 0;
  uint64_t tag = 0;    // Of the namespace, or of the cluster key that seals a data key.
  uint64_t epoch = 0;  // The time of the namespace's last cluster flush, as far as the writer knew.
  uint64_t key = 0;    // The id of the data key, or 0 if the cluster has no key.
  uint64_t objects = 0, bytes = 0;
};

using ObjectId = std::array<uint64_t, 2>;
uint64_t tag_of(std::string_view space);
ObjectId id_of(uint64_t tag, std::string_view key);

// A pack begins with a sealed index: this header, and a record for each object. The objects follow in that order.
struct IndexHeader {
  uint32_t version;
  uint16_t name_size;
  uint16_t layout_size;
  std::array<char, KVS_NAMESPACE_BYTES_MAX> name_bytes;
  std::array<char, KVS_LAYOUT_BYTES_MAX> layout_bytes;
};
struct IndexRecord {
  ObjectId id;
  uint32_t size;
  uint32_t checksum;
};
static_assert(sizeof(IndexHeader) == 2056 && sizeof(IndexRecord) == 24);

constexpr uint64_t index_bytes(uint64_t objects) {
  return sizeof(IndexHeader) + objects * sizeof(IndexRecord) + kSealBytes;
}
constexpr uint64_t stored_bytes(uint64_t size, uint64_t key) { return size + (key != 0 ? kTagBytes : 0); }

struct PackIndex {
  // Nothing unless the text describes just such a pack as the name does.
  static std::optional<PackIndex> decode(std::string_view text, const FileName& name);
  [[nodiscard]] std::string encode() const;

  std::string space, layout;
  std::vector<IndexRecord> records;
};

}  // namespace kvside::object_store

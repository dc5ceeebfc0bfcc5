// The files of the disk tier. docs/format.md describes them, and the two change together.
//
// The tier is a log of segments. Each is a file of payload and a file of entries, which say what lies where. Every
// record checks itself, and an entry has its payload's checksum, so files may be written in any order and torn
// anywhere.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shm/format.h"

namespace kvside::disk {

constexpr uint32_t kVersion = 1;
constexpr std::array<char, 8> kMagic{'k', 'v', 's', 'i', 'd', 'e', 'D', '\0'};

// Direct I/O moves whole blocks, and a file takes whole blocks.
constexpr uint64_t kBlockBytes = 4096;
constexpr uint64_t in_blocks(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

// Small enough that the request loop can drop a whole segment in one turn.
constexpr uint32_t kSegmentEntriesMax = 4096;
// Far past any object, and far from overflow.
constexpr uint64_t kOffsetMax = uint64_t{1} << 46U;

// The highest number of a file.
constexpr uint64_t kNumberMax = uint64_t{1} << 50U;
// Segments count up from 1. A drive, a segment's number and an entry's index fit one cursor.
constexpr uint64_t kSegmentNumberMax = uint64_t{1} << 45U;

// The same in every version.
struct FileHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t seal;    // Of number, with the version as the seed.
  uint64_t number;  // As in the file's name.
};

struct SpaceRecord {
  FileHeader header;
  uint64_t seal;  // Covers the fields below.
  uint16_t name_size;
  uint16_t layout_size;
  std::array<char, 28> spare;
  std::array<char, KVS_NAMESPACE_BYTES_MAX> name_bytes;
  std::array<char, KVS_LAYOUT_BYTES_MAX> layout_bytes;

  [[nodiscard]] std::string_view name() const { return {name_bytes.data(), name_size}; }
  [[nodiscard]] std::string_view layout() const { return {layout_bytes.data(), layout_size}; }
};

// A removal overwrites it with zeros. Unlike a tombstone, those cannot be lost to damage.
struct EntryRecord {
  uint64_t seal;    // Covers the fields below, and the record's place.
  uint64_t space;   // The number of its namespace's file.
  uint64_t offset;  // In the segment's payload.
  uint64_t size;
  uint32_t checksum;
  uint8_t key_size;
  std::array<char, 27> spare;
  std::array<char, KVS_KEY_BYTES_MAX> key_bytes;

  [[nodiscard]] std::string_view key() const { return {key_bytes.data(), key_size}; }
};

static_assert(sizeof(FileHeader) == 24 && sizeof(SpaceRecord) == 2112 && sizeof(EntryRecord) == 128);

// The header takes the room of one entry.
constexpr uint64_t entry_offset(uint64_t index) { return (index + 1) * sizeof(EntryRecord); }

// Nothing unless the bytes begin with a whole header of the file that has this number.
std::optional<uint32_t> version_of(std::string_view file, uint64_t number);

std::string encode_space(uint64_t number, std::string_view name, std::string_view layout);
std::optional<SpaceRecord> decode_space(std::string_view file, uint64_t number);

// The bytes from entry `first` on. From the first of all, they begin with the header.
std::string encode_entries(uint64_t segment, uint32_t first, std::vector<EntryRecord> entries);

struct Entries {
  std::vector<EntryRecord> records;  // A record that was erased or is damaged has no key.
  uint64_t damaged = 0;
};
// Nothing if the header is not whole. An entry that reaches past the payload's end is damaged.
std::optional<Entries> decode_entries(std::string_view file, uint64_t segment, uint64_t payload_bytes);

}  // namespace kvside::disk

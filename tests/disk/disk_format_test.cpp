// The disk tier's records, against damage of every kind.
#include <random>

#include "sidecar/disk/format.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

using disk::EntryRecord;

constexpr uint64_t kSegment = 7, kPayloadBytes = uint64_t{1} << 40U;

std::vector<EntryRecord> random_entries(std::mt19937_64& random, size_t count) {
  std::vector<EntryRecord> entries(count);
  for (EntryRecord& entry : entries) {
    entry = {.space = random(),
             .offset = random() % (kPayloadBytes / 2),
             .size = random() % (kPayloadBytes / 2),
             .checksum = static_cast<uint32_t>(random()),
             .key_size = static_cast<uint8_t>(1 + random() % KVS_KEY_BYTES_MAX)};
    std::generate_n(entry.key_bytes.begin(), entry.key_size, [&] { return static_cast<char>(random()); });
  }
  return entries;
}

auto fields_of(const EntryRecord& entry) {
  return std::tuple(entry.space, entry.offset, entry.size, entry.checksum, std::string(entry.key()));
}

void spoil(std::string& file, std::mt19937_64& random) {
  if (file.empty()) return;
  const size_t at = random() % file.size(), size = std::min<size_t>(1 + random() % 300, file.size() - at);
  const size_t entry = at - at % sizeof(EntryRecord);
  switch (random() % 5) {
    case 0:
      file[at] = static_cast<char>(file[at] ^ (1 << random() % 8));
      break;
    case 1:
      file.replace(at, size, size, '\0');
      break;
    case 2:
      file.replace(at, size, pattern(std::to_string(random()), size));
      break;
    case 3:
      file.resize(at);
      break;
    default:
      file.replace(
          entry, sizeof(EntryRecord),
          file.substr(random() % (entry / sizeof(EntryRecord) + 1) * sizeof(EntryRecord), sizeof(EntryRecord)));
  }
}

TEST(DiskFormat, AnEntryIsReadAsWrittenIfItsBytesAreIntactAndOtherwiseNotAtAll) {
  size_t kept = 0, lost = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937_64 random(seed);
    const std::vector<EntryRecord> entries = random_entries(random, 2 + random() % 20);
    const std::string whole = disk::encode_entries(kSegment, 0, {entries.front()}) +
                              disk::encode_entries(kSegment, 1, {entries.begin() + 1, entries.end()});
    std::string file = whole;
    for (uint64_t times = random() % 4; times != 0; --times) spoil(file, random);

    const auto found = disk::decode_entries(file, kSegment, kPayloadBytes);
    ASSERT_EQ(found.has_value(), file.starts_with(whole.substr(0, sizeof(disk::FileHeader))));
    for (size_t i = 0; found && i < entries.size(); ++i) {
      const size_t at = disk::entry_offset(i);
      const bool is_intact =
          at < file.size() && file.compare(at, sizeof(EntryRecord), whole, at, sizeof(EntryRecord)) == 0;
      const EntryRecord record = i < found->records.size() ? found->records[i] : EntryRecord{};
      ASSERT_EQ(fields_of(record), fields_of(is_intact ? entries[i] : EntryRecord{}));
      ++(is_intact ? kept : lost);
    }
  }
  EXPECT_GT(std::min(kept, lost), 1000);
}

TEST(DiskFormat, NoFlippedBitOfANamespacePasses) {
  const std::string whole = disk::encode_space(5, "model", "layout");
  EXPECT_EQ(disk::decode_space(whole, 5).value().name(), "model");
  EXPECT_EQ(disk::decode_space(whole, 5).value().layout(), "layout");
  EXPECT_FALSE(disk::decode_space(whole, 6));
  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string file = whole;
    file[bit / 8] = static_cast<char>(file[bit / 8] ^ (1 << bit % 8));
    ASSERT_FALSE(disk::decode_space(file, 5)) << bit;
    // Damage must never look like another version, which would stop the start.
    ASSERT_EQ(disk::version_of(file, 5).value_or(disk::kVersion), disk::kVersion) << bit;
    ASSERT_FALSE(disk::decode_space(whole.substr(0, bit / 8), 5));
  }
}

TEST(DiskFormat, ASealedEntryMustStillBeInRange) {
  const auto found = disk::decode_entries(disk::encode_entries(kSegment, 0,
                                                               {{.offset = 90, .size = 10, .key_size = 1},
                                                                {.offset = 90, .size = 11, .key_size = 1},
                                                                {.offset = 2, .size = UINT64_MAX, .key_size = 1},
                                                                {.offset = UINT64_MAX, .size = 2, .key_size = 1},
                                                                {.key_size = KVS_KEY_BYTES_MAX + 1},
                                                                {.key_size = 0}}),
                                          kSegment, 100);
  EXPECT_EQ(found.value().records.front().size, 10);
  EXPECT_EQ(found.value().damaged, 5);
}

}  // namespace
}  // namespace kvside::test

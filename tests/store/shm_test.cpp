// The allocator, the index and the checksum, each against a plain reference.
#include <fcntl.h>
#include <gtest/gtest.h>

#include <boost/crc.hpp>
#include <map>
#include <random>

#include "base/checksum.h"
#include "rig/process.h"
#include "shm/allocator.h"
#include "shm/hash.h"
#include "shm/index.h"

namespace kvside::test {
namespace {

struct Placed {
  Slot slot;
  uint64_t size;
};

// The allocator's ring holds exactly these extents, with one hole for each gap. Returns the largest gap.
uint64_t check_ring(const Allocator& allocator, const std::map<uint64_t, Placed>& extents, uint64_t capacity) {
  uint64_t end = 0;
  uint64_t free = 0;
  uint64_t largest = 0;
  Allocator::Block block = allocator.after(0);
  const auto pass_gap = [&](uint64_t next) {
    ASSERT_GE(next, end) << "two extents overlap, or one is past the end";
    if (next == end) return;
    EXPECT_TRUE(allocator.is_hole(block));
    EXPECT_EQ(allocator.size(block), next - end);
    free += next - end;
    largest = std::max(largest, next - end);
    block = allocator.after(block);
  };
  for (const auto& [offset, placed] : extents) {
    pass_gap(offset);
    EXPECT_EQ(block, placed.slot);
    block = allocator.after(block);
    end = offset + placed.size;
  }
  pass_gap(capacity);
  EXPECT_EQ(block, 0);
  EXPECT_EQ(allocator.free_bytes(), free);
  return largest;
}

TEST(Allocator, NeverOverlapsAndJoinsEveryHole) {
  constexpr Slot kSlots = 64;
  for (const uint64_t capacity : {uint64_t{64} * 1001, uint64_t{1} << 20U, uint64_t{32} << 40U}) {
    SCOPED_TRACE(capacity);
    std::mt19937_64 random(capacity);
    Allocator allocator(capacity, kSlots);
    std::map<uint64_t, Placed> extents;
    std::map<Slot, uint64_t> offsets;
    for (int step = 0; step < 5000 && !HasFailure(); ++step) {
      const uint64_t largest = check_ring(allocator, extents, capacity);
      const Slot slot = 1 + random() % (kSlots - 1);
      const uint64_t size = extent_bytes(random() % (capacity >> (2 + random() % 10)));
      if (const auto old = offsets.extract(slot)) {
        EXPECT_TRUE(allocator.is_hole(allocator.release(slot)));
        extents.erase(old.mapped());
      } else if (allocator.fits(size)) {
        offsets[slot] = allocator.allocate(slot, size);
        EXPECT_EQ(offsets[slot] % kExtentAlignment, 0);
        EXPECT_TRUE(extents.emplace(offsets[slot], Placed{slot, size}).second);
      } else {
        EXPECT_LT(largest, size + size / 16) << "it may overlook only holes of the size's own class";
      }
    }
    for (const auto& [slot, offset] : offsets) allocator.release(slot);
    EXPECT_EQ(check_ring(allocator, {}, capacity), capacity);
    EXPECT_TRUE(allocator.fits(capacity));
  }
}

TEST(Allocator, ClaimsOnlyFreeExtentsInsideTheArena) {
  Allocator allocator(1024, 8);
  EXPECT_TRUE(allocator.claim(1, 128, 128));
  EXPECT_FALSE(allocator.claim(2, 192, 128));
  EXPECT_FALSE(allocator.claim(2, 960, 128));
  EXPECT_FALSE(allocator.claim(2, UINT64_MAX - 63, 128));
  EXPECT_TRUE(allocator.claim(2, 896, 128));
  EXPECT_FALSE(allocator.claim(3, 1024, 64));
  EXPECT_EQ(check_ring(allocator, {{128, {1, 128}}, {896, {2, 128}}}, 1024), 640);
}

class IndexTest : public testing::Test {
 protected:
  static constexpr Slot kSlots = 20000;
  static constexpr std::array kSpaces{NamespaceId{0x1234001}, NamespaceId{0x5678002}};

  void insert(Slot slot, NamespaceId space, const std::string& key) {
    objects_[slot] = {.key_size = static_cast<uint8_t>(key.size()), .space = namespace_slot(space)};
    std::ranges::copy(key, objects_[slot].key_bytes.begin());
    ASSERT_TRUE(index_.back(slot + 1));
    index_.insert(slot, identity(space, key));
  }

  // What a client reads: nothing if it has to ask the sidecar.
  [[nodiscard]] std::optional<Slot> read(NamespaceId space, const std::string& key) const {
    const kvs_bytes bytes = as_bytes(key);
    Slot slot = kNoSlot;
    return reader_.find(space, {&bytes, 1}, true, &slot) ? std::optional(slot) : std::nullopt;
  }

  rig::Scratch scratch_;
  std::string path_ = scratch_ / "index";
  std::vector<ObjectRecord> objects_ = std::vector<ObjectRecord>(kSlots);
  Index index_{open_file(path_, O_RDWR | O_CREAT), objects_, 1, 1};
  IndexReader reader_{Mapping(open_file(path_, O_RDONLY), Access::kRead), objects_};
};

TEST_F(IndexTest, AgreesWithAMapWhileItGrows) {
  std::mt19937_64 random(1);
  std::map<std::pair<NamespaceId, std::string>, Slot> reference;
  std::vector<Slot> unused;
  for (Slot slot = kSlots; slot-- > 1;) unused.push_back(slot);
  for (int step = 0; step < 60000; ++step) {
    // Keys differ in their last byte, or only in how many NULs they end with.
    std::string key = std::to_string(random() % 1000);
    key.resize(std::array{4, 5, 32, 64}[random() % 4]);
    key.back() = static_cast<char>(random() % 2);
    const NamespaceId space = kSpaces[random() % 2];
    Slot& slot = reference[{space, key}];
    ASSERT_EQ(index_.find(space, key), slot) << "step " << step;
    ASSERT_EQ(read(space, key), slot) << "step " << step;
    if (slot == kNoSlot) {
      slot = unused.back();
      unused.pop_back();
      insert(slot, space, key);
    } else if (random() % 2 == 0) {
      index_.erase(slot);
      unused.push_back(std::exchange(slot, kNoSlot));
    }
  }
}

TEST_F(IndexTest, FindsAGroupOfAnySizeWithAMissAnywhere) {
  const rig::Words names = rig::numbered("key", IndexReader::kGroup);
  for (Slot slot = 1; slot <= names.size(); ++slot) insert(slot, kSpaces[0], names[slot - 1]);
  for (size_t size = 0; size <= names.size(); ++size) {
    for (size_t miss = 0; miss <= size; ++miss) {
      std::vector<kvs_bytes> keys = rig::views(names);
      keys.resize(size);
      if (miss < size) keys[miss] = as_bytes("absent");
      for (const bool each : {true, false}) {
        std::vector<Slot> slots(size, kSlots), expected(size);
        for (size_t i = 0; i < size; ++i) expected[i] = i < miss || (each && i > miss) ? i + 1 : kNoSlot;
        ASSERT_TRUE(reader_.find(kSpaces[0], keys, each, slots.data()));
        ASSERT_EQ(slots, expected) << "each: " << each;
      }
    }
  }
}

TEST_F(IndexTest, ComparesKeysWhoseHashesCollide) {
  std::map<uint32_t, std::string> seen;
  std::string key;
  for (size_t i = 0; seen.emplace(identity(kSpaces[0], key), key).second; ++i) key = fmt::format("{:032}", i);
  const std::string& twin = seen.at(identity(kSpaces[0], key));
  insert(1, kSpaces[0], key);
  EXPECT_EQ(read(kSpaces[0], twin), kNoSlot);
  insert(2, kSpaces[0], twin);
  EXPECT_EQ(read(kSpaces[0], key), 1);
  EXPECT_EQ(read(kSpaces[0], twin), 2);
}

// The writer has a process of its own, as the sidecar has, and its records are in shared memory too.
TEST(IndexUnderAWriter, AReaderNeverMissesAKeyThatStays) {
  constexpr Slot kStable = 16, kSlots = 1U << 16U;
  constexpr NamespaceId kSpace{0x1234001};
  const rig::Scratch scratch;
  const Fd records = open_file(scratch / "records", O_RDWR | O_CREAT);
  resize_file(records, kSlots * sizeof(ObjectRecord));
  rig::Process writer([&] {
    const Mapping mapping(records, Access::kWrite);
    const std::span objects(mapping.at<ObjectRecord>(0), kSlots);
    Index index(open_file(scratch / "index.new", O_RDWR | O_CREAT), objects, 1, 1);
    const auto insert = [&](Slot slot, uint64_t name) {
      objects[slot] = {.key_size = sizeof name, .space = namespace_slot(kSpace)};
      std::memcpy(objects[slot].key_bytes.data(), &name, sizeof name);
      index.insert(slot, identity(kSpace, objects[slot].key()));
    };
    if (!index.back(kSlots)) return 1;
    for (Slot slot = 1; slot <= kStable; ++slot) insert(slot, slot);
    std::filesystem::rename(scratch / "index.new", scratch / "index");
    if (!rig::eventually([&] { return std::filesystem::exists(scratch / "reading"); })) return 1;
    // One slot changes its key all the time, so a reader that follows it lands in another chain. The table grows too.
    for (uint64_t name = kSlots, next = kStable + 2; next < kSlots; ++name) {
      insert(kStable + 1, name);
      index.erase(kStable + 1);
      if (name % (1 + (1U << 24U) / (next * next)) != 0) continue;
      insert(next, next);
      ++next;
    }
    return 0;
  });
  ASSERT_TRUE(rig::eventually([&] { return std::filesystem::exists(scratch / "index"); }));
  const Mapping mapping(records, Access::kRead);
  const IndexReader reader(Mapping(open_file(scratch / "index", O_RDONLY), Access::kRead),
                           {mapping.at<const ObjectRecord>(0), kSlots});
  std::array<uint64_t, kStable + 1> names{};  // Name 0 is never stored.
  std::vector<kvs_bytes> keys;
  std::vector<Slot> expected;
  for (uint64_t& name : names) {
    expected.push_back(name = keys.size());
    keys.push_back({&name, sizeof name});
  }
  std::swap(keys[0], keys[kStable / 2]);
  std::swap(expected[0], expected[kStable / 2]);
  std::vector<Slot> prefix = expected;
  std::fill(std::ranges::find(prefix, kNoSlot), prefix.end(), kNoSlot);
  scratch.write("reading", "");
  std::vector<Slot> slots(keys.size());
  bool has_answer = false;
  for (bool is_last = false; !is_last;) {
    is_last = !writer.running();
    for (int i = 0; i < 1000; ++i) {
      const bool each = i % 2 == 0;
      has_answer = reader.find(kSpace, keys, each, slots.data());
      ASSERT_TRUE(!has_answer || slots == (each ? expected : prefix)) << testing::PrintToString(slots);
    }
  }
  EXPECT_TRUE(has_answer);
  EXPECT_EQ(writer.wait(), 0);
}

TEST_F(IndexTest, AReaderGivesUpOnAWriterThatDiedInAChange) {
  insert(1, kSpaces[0], "key");
  ASSERT_EQ(read(kSpaces[0], "key"), 1);
  constexpr uint64_t kSequenceOffset = 16;
  const Mapping raw(open_file(path_, O_RDWR), Access::kWrite);
  ++*raw.at<uint64_t>(kSequenceOffset);
  EXPECT_EQ(read(kSpaces[0], "key"), std::nullopt);
}

uint32_t reference_crc32c(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, UINT32_MAX, UINT32_MAX, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

TEST(Checksum, IsCrc32c) {
  EXPECT_EQ(kvs_checksum("123456789", 9), 0xe3069283);
  EXPECT_EQ(checksum("6789", 4, checksum("12345", 5)), 0xe3069283);
  EXPECT_EQ(kvs_checksum(nullptr, 0), 0);
}

TEST(Checksum, EveryCopyOfThisCpuTakesAnySizeAndAlignment) {
  std::mt19937_64 random(1);
  std::string source(70000, '\0');
  for (char& byte : source) byte = static_cast<char>(random());
  for (const size_t around : {64, 4096, 16384, 65536}) {
    for (size_t size = around - 64; size <= around + 64; size += 1 + random() % 3) {
      const std::string_view from = std::string_view(source).substr(random() % 64, size);
      const uint32_t expected = reference_crc32c(from);
      for (const LineCopy copy : line_copies()) {
        const size_t lead = random() % 128;
        const size_t first = random() % 2 == 0 ? 0 : random() % (size + 1);
        std::string to(lead + size + 64, '#');
        const uint32_t before = copy_and_checksum(&to[lead], from.data(), first, 0, copy);
        ASSERT_EQ(copy_and_checksum(&to[lead + first], from.data() + first, size - first, before, copy), expected);
        ASSERT_TRUE(to == std::string(lead, '#').append(from).append(64, '#')) << size << " bytes at " << lead;
      }
    }
  }
}

}  // namespace
}  // namespace kvside::test

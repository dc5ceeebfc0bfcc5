// Two payload engines in one process, and what they are made of.
#include <random>

#include "base/checksum.h"
#include "payload/landing.h"
#include "support/bare_engine.h"
#include "support/harness.h"

namespace kvside::test::engines {
namespace {

using payload::Range, payload::Transport;
using State = payload::Landed::State;

// Ranges of all sizes that do not overlap, in no order, with `bytes` in all. They need an arena of twice that.
std::vector<Range> scattered(uint64_t bytes, std::mt19937_64& random) {
  std::vector<Range> ranges;
  for (uint64_t done = 0; done < bytes; done += ranges.back().size)
    ranges.push_back({2 * done, std::min(bytes - done, random() % (uint64_t{1} << random() % 22))});
  std::ranges::shuffle(ranges, random);
  return ranges;
}

std::string gathered(const std::string& arena, const std::vector<Range>& ranges) {
  std::string bytes;
  for (const Range& range : ranges) bytes += arena.substr(range.offset, range.size);
  return bytes;
}

class Engines : public testing::TestWithParam<Transport> {
 protected:
  static constexpr size_t kBytes = 5 * kMiB;

  // The owner serves each ask from these ranges.
  payload::Landed read(const std::vector<Range>& from, const std::vector<Range>& into, bool checksums) {
    reader_.read(++transfers_, 1, door_, "request", into, {.checksums = checksums});
    return end_of_read(reader_, [&] {
      while (Fd caller = listener_.take()) owner_.adopt(std::move(caller));
      for (const payload::Asked& ask : owner_.take_news().asked) owner_.serve(ask, 1, transfers_, from);
    });
  }

  std::string source_ = pattern("source", 2 * kBytes), arena_ = std::string(2 * kBytes, '\0');
  Listener listener_;
  payload::Door door_{listener_.address(), {}, {"name", std::string(32, 's')}};
  payload::Engine owner_{engine_settings(source_, GetParam(), 3), {door_.secret}};
  payload::Engine reader_{engine_settings(arena_, GetParam(), 3), {door_.secret}};
  uint64_t transfers_ = 0;
};
INSTANTIATE_TEST_SUITE_P(Payload, Engines, testing::Values(Transport::kTcp, Transport::kCurve, Transport::kUcx),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(Engines, AnyRangesArriveWithTheirChecksumsAndNothingElseIsWritten) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    std::mt19937_64 random(seed);
    const uint64_t bytes = 1 + random() % (kBytes >> seed % 3 * 4);
    const std::vector<Range> from = scattered(bytes, random), into = scattered(bytes, random);
    std::ranges::fill(arena_, '\0');
    const bool has_checksums = seed % 2 == 0;
    const payload::Landed landed = read(from, into, has_checksums);
    ASSERT_EQ(landed.state, State::kDone) << seed;
    EXPECT_TRUE(gathered(arena_, into) == gathered(source_, from)) << seed;
    std::vector<uint32_t> checksums;
    for (const Range& range : into) {
      if (has_checksums) checksums.push_back(checksum(&arena_[range.offset], range.size));
      std::fill_n(&arena_[range.offset], range.size, '\0');
    }
    EXPECT_EQ(landed.checksums, checksums) << seed;
    EXPECT_EQ(arena_.find_first_not_of('\0'), std::string::npos) << seed;
  }
  EXPECT_EQ(reader_.transport(1), name_of(GetParam()));
}

TEST_P(Engines, AnOwnerThatServesAnotherSizeRefuses) {
  EXPECT_EQ(read({{0, 100}}, {{0, 99}}, true).state, State::kRefused);
  EXPECT_EQ(arena_.find_first_not_of('\0'), std::string::npos);
}

TEST_P(Engines, BothEndsMustHaveTheSecret) {
  for (const Secret& wrong : {Secret{"name", std::string(32, 'x')}, Secret{"other", door_.secret.bytes}}) {
    door_.secret = wrong;
    EXPECT_EQ(read({{0, 100}}, {{0, 100}}, true).state, State::kBroken);
    EXPECT_TRUE(contains(reader_.trouble(1), "127.0.0.1"));
  }
  EXPECT_EQ(arena_.find_first_not_of('\0'), std::string::npos);
}

TEST(Landing, FragmentsInAnyOrderGiveTheChecksumsOfWholeRangesInOrder) {
  constexpr size_t kBytes = 8 * kMiB;
  std::string arena = pattern("arena", 2 * kBytes);
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    const std::vector<Range> ranges = scattered(kBytes, random);
    payload::Landing landing(arena.data(), ranges, true);
    std::vector<payload::Fragment> fragments;
    while (landing.has_more()) fragments.push_back(landing.take());
    std::ranges::shuffle(fragments, random);
    for (const payload::Fragment fragment : fragments) {
      ASSERT_FALSE(landing.is_whole());
      payload::Landing::Sums sums;
      const uint64_t cut = random() % fragment.size;
      landing.sum({fragment.position, cut}, sums);
      landing.sum({fragment.position + cut, fragment.size - cut}, sums);
      landing.arrived(fragment, sums);
    }
    std::vector<uint32_t> expected;
    for (const Range& range : ranges) expected.push_back(checksum(&arena[range.offset], range.size));
    EXPECT_TRUE(landing.is_whole());
    EXPECT_EQ(landing.checksums, expected) << seed;
  }
}

TEST(Serves, TheRangesThatWaitForOneReaderAreBoundedInBytes) {
  constexpr size_t kFitting = 32;
  const std::vector<Range> ranges(payload::kRangeBytesPerReaderMax / kFitting / sizeof(Range), {0, 1});
  payload::Board board;
  payload::Serves serves(board);
  uint64_t numbers = 0;
  const auto is_taken = [&](uint64_t reader, uint64_t tag) {
    const payload::Asked ask{.number = ++numbers, .bytes = ranges.size()};
    serves.ask(ask);
    serves.start(ask, reader, tag, ranges);
    return serves.find(ask.number, {}) != nullptr;
  };
  for (uint64_t tag = 0; tag < kFitting; ++tag) ASSERT_TRUE(is_taken(1, tag));
  EXPECT_FALSE(is_taken(1, kFitting));
  EXPECT_TRUE(is_taken(2, kFitting));
  serves.stop(0);
  EXPECT_TRUE(is_taken(1, kFitting));
}

TEST(Tls, AStreamGoesOnThroughChangesOfItsKey) {
  Tls tls(100 * kKiB);
  const Secret secret{"name", std::string(32, 's')};
  tls.admit({secret});
  const Listener listener;
  Connection caller({std::nullopt, listener.address()}, {&tls, true}, secret);
  Fd accepted;
  ASSERT_TRUE(eventually([&] { return bool(accepted = listener.take()); }));
  Connection called(std::move(accepted), {&tls, true});
  ASSERT_TRUE(eventually([&] { return caller.open(), called.open() && caller.is_open(); }));

  const std::string sent = pattern("sent", 16 * kMiB);
  std::string received(sent.size(), '\0');
  Slices from, into;
  from.add(sent.data(), sent.size());
  into.add(received.data(), received.size());
  ASSERT_TRUE(eventually([&] {
    from.empty() ? (void)called.flush() : from.consume(called.send(from.rest()));
    into.consume(caller.receive(into.rest()));
    return into.empty();
  }));
  EXPECT_TRUE(received == sent);
}

TEST(Devices, TheGidIsTheRoutableOneOfTheNamedInterface) {
  const Scratch port;
  for (const char* folder : {"gids", "gid_attrs/ndevs", "gid_attrs/types"})
    std::filesystem::create_directories(port / folder);
  int index = 0;
  for (const char* interface : {"eth0", "eth0.100"}) {
    for (const char* address : {"fe80:0000:0000:0000:0000:00ff:fe00:0001", "fd00:0000:0000:0000:0000:0000:0000:0001",
                                "0000:0000:0000:0000:0000:ffff:0a00:0001"}) {
      for (const char* type : {"IB/RoCE v1", "RoCE v2"}) {
        const std::string name = std::to_string(index++);
        port.write("gids/" + name, address);
        port.write("gid_attrs/ndevs/" + name, interface);
        port.write("gid_attrs/types/" + name, type);
      }
    }
  }
  EXPECT_EQ(payload::gid_on(port / "", "eth0"), 5);
  EXPECT_EQ(payload::gid_on(port / "", "eth0.100"), 11);
  EXPECT_EQ(payload::gid_on(port / "", "eth1"), std::nullopt);
  port.write("gid_attrs/ndevs/11", "");
  EXPECT_EQ(payload::gid_on(port / "", "eth0.100"), 9);
}

}  // namespace
}  // namespace kvside::test::engines

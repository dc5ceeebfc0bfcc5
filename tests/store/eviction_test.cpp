// The eviction policy: its order, what it learns, and its hit ratio beside LRU and ARC.
#include <fstream>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "bench/baselines.h"
#include "bench/simulated_cache.h"
#include "shm/hash.h"
#include "support/bare_store.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

using bench::Requests, bench::SimulatedCache;
using Blocks = std::vector<uint32_t>;
constexpr EvictionPolicy kLearned = EvictionPolicy::kLearned, kLru = EvictionPolicy::kLru;

Blocks blocks_from(uint32_t first, uint32_t count) {
  Blocks blocks(count);
  std::iota(blocks.begin(), blocks.end(), first);
  return blocks;
}

// Asks for each block by itself.
size_t serve_each(SimulatedCache& cache, const Blocks& blocks) {
  size_t hits = 0;
  for (const uint32_t& block : blocks) hits += cache.serve({&block, 1});
  return hits;
}

size_t count_held(const SimulatedCache& cache, const Blocks& blocks) {
  return std::ranges::count_if(blocks, [&](uint32_t block) { return cache.holds(block); });
}

Requests requests_of(const std::string& workload, size_t count) {
  return Requests(kvctl::generate_workload(workload, count, 7));
}

class EitherPolicy : public testing::TestWithParam<EvictionPolicy> {};
INSTANTIATE_TEST_SUITE_P(Eviction, EitherPolicy, testing::Values(kLearned, kLru),
                         [](const auto& info) { return info.param == kLru ? "lru" : "learned"; });

TEST_P(EitherPolicy, NoBlockOutlivesItsParent) {
  SimulatedCache cache(500, GetParam());
  size_t served = 0;
  for (const Blocks& chain : requests_of("shift", 1200).chains) {
    cache.serve(chain);
    if (++served % 100 == 0) cache.restart();
    const std::span records = cache.records();
    ASSERT_TRUE(std::ranges::all_of(records, [&](const ObjectRecord& child) {
      const ObjectRecord& parent = records[child.parent];
      return child.state != State::kLive || child.parent == kNoSlot ||
             (parent.state == State::kLive && parent.serial == child.parent_serial);
    })) << served;
  }
}

TEST_P(EitherPolicy, AChainLongerThanTheCacheKeepsItsHead) {
  SimulatedCache cache(100, GetParam());
  for (const uint32_t length : {60, 120, 180}) cache.serve(blocks_from(0, length));
  EXPECT_EQ(cache.lock(blocks_from(0, 180)), 100);
}

TEST_P(EitherPolicy, TheOldestGoFirstWhereNothingComesBack) {
  SimulatedCache cache(200, GetParam());
  serve_each(cache, blocks_from(0, 5000));
  EXPECT_EQ(count_held(cache, blocks_from(4800, 200)), 200);
}

TEST_P(EitherPolicy, AUseSavesABlockAcrossARestart) {
  SimulatedCache cache(4, GetParam());
  serve_each(cache, {0, 1, 2, 3, 0});
  cache.restart();
  serve_each(cache, {4, 5});
  EXPECT_EQ(count_held(cache, {0, 3, 4, 5}), 4);
}

TEST_P(EitherPolicy, APinnedObjectIsPassedOverUntilItIsUnpinned) {
  std::vector<ObjectRecord> records(201, {.state = State::kLive, .parent_serial = 1});
  Eviction eviction(records, GetParam());
  for (Slot slot = 1; slot <= 200; ++slot) {
    eviction.tick();
    eviction.add(slot, {.identity = hash_value(slot, 0)});
    eviction.pin(slot);
  }
  EXPECT_EQ(eviction.victim(0), kNoSlot);
  for (const Slot slot : {200, 1, 77}) {
    eviction.unpin(slot);
    EXPECT_EQ(eviction.victim(0), slot);
    eviction.remove(slot, 0);
    EXPECT_EQ(eviction.victim(0), kNoSlot);
  }
}

TEST_P(EitherPolicy, AnyStoredHistoryIsSafe) {
  const Requests requests = requests_of("documents", 300);
  std::mt19937_64 random(1);
  const auto any = [&] { return std::array{uint64_t{0}, UINT64_MAX - random() % 8, random()}[random() % 3]; };
  SimulatedCache cache(300, GetParam());
  for (const uint64_t one_in : {1, 1, 10, 100}) {
    cache.serve_all(requests.chains);
    for (ObjectRecord& record : cache.records()) {
      if (random() % one_in == 0) record.use = {any(), any()};
    }
    cache.restart();
  }
  cache.serve_all(requests.chains);
  const Blocks whole_cache = blocks_from(1'000'000, 300);
  cache.store(whole_cache);
  EXPECT_EQ(cache.lock(whole_cache), 300);
}

TEST(Eviction, LruIsPlainLru) {
  SimulatedCache cache(50, kLru);
  std::list<uint32_t> reference;
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    const uint32_t block = random() % (1 + random() % 200);
    ASSERT_EQ(serve_each(cache, {block}), reference.remove(block)) << i;
    reference.push_back(block);
    if (reference.size() > 50) reference.pop_front();
  }
}

TEST(Eviction, WhatCameBackOutlastsAScan) {
  for (const EvictionPolicy policy : {kLearned, kLru}) {
    SimulatedCache cache(200, policy);
    const Blocks hot = blocks_from(0, 10);
    for (int i = 0; i < 4; ++i) serve_each(cache, hot);
    serve_each(cache, blocks_from(100, 400));
    EXPECT_EQ(count_held(cache, hot), policy == kLearned ? hot.size() : 0);
  }
}

// Every block is evicted before its second use, so only ghosts can teach this.
TEST(Eviction, ALoopLargerThanTheCacheHitsAndStillKeepsWhatWasJustStored) {
  SimulatedCache cache(640, kLearned);
  const Blocks loop = blocks_from(0, 1280);
  for (int lap = 0; lap < 4; ++lap) serve_each(cache, loop);
  EXPECT_GT(serve_each(cache, loop), 500);
  const Blocks newest = blocks_from(2000, 8);
  for (const uint32_t& block : newest) cache.store({&block, 1});
  EXPECT_EQ(count_held(cache, newest), newest.size());
}

TEST(Eviction, TimeFollowsTheArenaWhereTheTableIsFarLarger) {
  constexpr size_t kObjects = 128;
  BareStore store(kObjects * kMiB, 1'000'000);
  const NamespaceId space = store->namespaces.open("n", "");
  size_t hits = 0;
  for (int lap = 0; lap < 6; ++lap) {
    hits = 0;
    for (const std::string& key : numbered("k", 2 * kObjects)) {
      const Words keys{key};
      hits += count_hits(store->lock({1, 1}, {.spaces = {&space, 1}, .keys = views(keys)}, 0).entries, 1);
      store->release({1, 1});
      store.put(space, keys, kMiB);
    }
  }
  EXPECT_GT(hits, kObjects / 2);
}

TEST(Eviction, ARestartCostsFewHits) {
  const Requests requests = requests_of("documents", 4000);
  const std::span chains(requests.chains);
  const auto later_hits = [&](bool restarts) {
    SimulatedCache cache(2000, kLearned);
    cache.serve_all(chains.first(2000));
    if (restarts) cache.restart();
    return static_cast<double>(cache.serve_all(chains.subspan(2000)));
  };
  EXPECT_GT(later_hits(true), 0.97 * later_hits(false));
}

class EachWorkload : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Eviction, EachWorkload, testing::ValuesIn(kvctl::workload_names()),
                         [](const auto& info) { return info.param; });

TEST_P(EachWorkload, BeatsLruInASmallCacheAndIsNeverFarBehindLruOrArc) {
  const Requests requests = requests_of(GetParam(), 4000);
  for (const size_t capacity : {1000, 4000, 16000}) {
    SCOPED_TRACE(capacity);
    const auto hits = static_cast<double>(SimulatedCache(capacity, kLearned).serve_all(requests.chains));
    const auto lru_hits = static_cast<double>(SimulatedCache(capacity, kLru).serve_all(requests.chains));
    EXPECT_GE(hits, (capacity == 1000 ? 1.15 : 0.98) * lru_hits);
    EXPECT_GE(hits, 0.95 * static_cast<double>(bench::arc_hits(requests, capacity)));
    EXPECT_LE(hits, bench::belady_hits(requests, capacity));
  }
}

TEST(Eviction, KeepsUpWithLruWhereTheTrafficChangesFasterThanItCanBeLearned) {
  for (uint64_t seed = 1; seed <= 5; ++seed) {
    const Requests requests(kvctl::generate_workload("shift", 2000, seed));
    for (const size_t capacity : {1400, 2800}) {
      const auto lru_hits = static_cast<double>(SimulatedCache(capacity, kLru).serve_all(requests.chains));
      EXPECT_GE(SimulatedCache(capacity, kLearned).serve_all(requests.chains), 0.98 * lru_hits)
          << "seed " << seed << ", capacity " << capacity;
    }
  }
}

// Each has a long context and keeps to its own pace, so its last pause foretells the next.
std::vector<Blocks> agents_of_two_paces(uint64_t seed) {
  struct Agent {
    Blocks context;
    uint64_t pause;
  };
  std::mt19937_64 random(seed);
  uint32_t blocks = 0;
  const auto grow = [&](Blocks& context, uint32_t count) {
    while (count-- != 0) context.push_back(blocks++);
  };
  std::multimap<uint64_t, Agent> waiting;
  for (uint64_t i = 0; i < 24; ++i) waiting.emplace(i, Agent{{}, i < 4 ? 8U : 80U});
  std::vector<Blocks> chains;
  while (chains.size() < 2000) {
    auto turn = waiting.extract(waiting.begin());
    Agent& agent = turn.mapped();
    if (random() % 30 == 0) agent.context.clear();
    grow(agent.context, agent.context.empty() ? 80 : 1);
    chains.push_back(agent.context);
    turn.key() += agent.pause / 2 + random() % agent.pause;
    waiting.insert(std::move(turn));
  }
  return chains;
}

TEST(Eviction, KeepsTheBusyAgentsWhenAnIdleOneComesBack) {
  for (uint64_t seed = 1; seed <= 3; ++seed) {
    const std::vector<Blocks> chains = agents_of_two_paces(seed);
    const auto lru_hits = static_cast<double>(SimulatedCache(450, kLru).serve_all(chains));
    EXPECT_GT(SimulatedCache(450, kLearned).serve_all(chains), 1.2 * lru_hits) << seed;
  }
}

TEST(Kinds, AnyStoredNumberIsAKindAndThoseOfTheFirstReleaseKeepTheirMeaning) {
  for (unsigned number = 0; number <= UINT8_MAX; ++number) {
    const Kind kind = kinds::from_stored(number);
    EXPECT_LT(kinds::gap_of(kind), kinds::gaps_of(kinds::history_of(kind)));
    EXPECT_EQ(kinds::history_of(kind), number % 32);
    EXPECT_EQ(kinds::was_reused(kind), number % 32 >= 20);
    EXPECT_LT(kinds::after_reuse(kind, UINT32_MAX, 32), kinds::kCount);
  }
}

TEST(EpochClock, PassesWhatWasStoredEvenlyAndThenStands) {
  EpochClock clock;
  const auto epochs_in = [&](int requests) {
    int epochs = 0;
    while (requests-- != 0) epochs += clock.tick() ? 1 : 0;
    return epochs;
  };
  clock.owe(32.5);
  EXPECT_EQ(epochs_in(10), 1);
  EXPECT_EQ(epochs_in(100'000), 31);
}

TEST(Ghosts, GiveAWaitBackOnceAndAgedAndDropTheOldest) {
  Ghosts ghosts(0);
  EXPECT_EQ(ghosts.take(1, 0), std::nullopt);
  ghosts.fit(0);
  for (uint32_t id = 1; id <= 12; ++id) EXPECT_EQ(ghosts.put(id, {3, id}, 5), std::nullopt);
  EXPECT_EQ(ghosts.put(17, {kinds::kCount - 1, 0}, 6), (Wait{3, 13}));
  EXPECT_EQ(ghosts.take(12, 6), std::nullopt);
  EXPECT_EQ(ghosts.find(17, 6), (Wait{kinds::kCount - 1, 0}));
  EXPECT_EQ(ghosts.take(17, 106), (Wait{kinds::kCount - 1, 100}));
  EXPECT_EQ(ghosts.take(17, 106), std::nullopt);
}

TEST(ReuseModel, WorthIsHitsForTimeHeld) {
  // Half of kind 0 comes back at age 8, and none of kind 1.
  ReuseModel model;
  for (int epoch = 0; epoch < 400; ++epoch) {
    for (const Kind kind : {0, 1}) model.begin({kind, 0}, 10);
    model.next_request();
    if (epoch >= 8) model.hit({0, 8}, 5);
    model.next_epoch(1000);
  }
  EXPECT_NEAR(model.worth({0, 0}), 0.5 / 8, 0.03);
  EXPECT_GT(model.worth({0, 6}), model.worth({0, 0}));
  EXPECT_LT(model.worth({0, 64}), model.worth({0, 0}) / 20);
  EXPECT_LT(model.worth({1, 0}), model.worth({0, 0}) / 20);
}

TEST(ReuseModel, LeansOnRecencyOnlyWhileItIsBehindLru) {
  // Ten objects an epoch in a cache of 320: LRU holds what is younger than 32 epochs.
  ReuseModel model;
  const auto worth_after = [&](int epochs, std::optional<uint32_t> missed_age) {
    for (int epoch = 0; epoch < epochs; ++epoch) {
      model.begin({0, 0}, 10);
      if (missed_age) model.miss({0, *missed_age});
      model.next_epoch(320);
    }
    // Nothing is learned of an age beyond the horizon, so this is recency alone.
    return model.worth({0, ReuseModel::kHorizon});
  };
  const float at_first = worth_after(100, std::nullopt);
  EXPECT_EQ(worth_after(10, 40), at_first);
  EXPECT_GT(worth_after(10, 20), 100 * at_first);
  EXPECT_LT(worth_after(1000, std::nullopt), 1.01 * at_first);
}

TEST(Baselines, MatchTracesWorkedOutByHand) {
  // ARC keeps the block that came back through a scan. Only Belady's bound knows that 5 will too.
  const Requests requests(kvctl::Trace{{1}, {1}, {5}, {2}, {3}, {4}, {1}, {5}});
  EXPECT_EQ(SimulatedCache(2, kLru).serve_all(requests.chains), 1);
  EXPECT_EQ(bench::arc_hits(requests, 2), 2);
  EXPECT_EQ(bench::belady_hits(requests, 2), 3);
}

TEST(Curve, AgreesWithARealSidecarAndIsPlotted) {
  const Scratch scratch;
  const std::string trace =
      scratch.write("trace", run({program("kvctl"), "trace", "--requests", "2000", "--workload", "agents"}).out);
  const std::string plot = scratch / "curve.svg";
  const nlohmann::json curve =
      json_of(run({program("kvctl"), "--json", "replay", trace, "--curve", "--plot", plot})).at("curve");
  const auto point = std::ranges::find(curve, 500, [](const auto& row) { return int{row.at("capacity_blocks")}; });
  ASSERT_NE(point, curve.end());
  for (const char* policy : {"learned", "lru"}) {
    const Sidecar sidecar({"--size", "2000KiB", "--eviction", policy});
    const nlohmann::json real = json_of(kvctl(sidecar, {"--json", "replay", trace, "--block-size", "4KiB"}));
    EXPECT_NEAR(real.at("hit_ratio"), point->at(policy), 0.02) << policy;
  }
  EXPECT_GT(double{point->at("learned")}, double{point->at("lru")} + 0.05);
  std::ifstream svg(plot);
  EXPECT_TRUE(contains({std::istreambuf_iterator<char>(svg), {}}, "belady</text>"));
}

}  // namespace
}  // namespace kvside::test

// The planner of a fetch, against a reference that works key by key.
#include "sidecar/fetch/plan.h"

#include <gtest/gtest.h>

#include <random>

namespace kvside::test::planning {
namespace {

struct Case {
  size_t ranks, keys, first_key;
  bool each;
  std::vector<Slot> held;
  std::vector<std::map<uint32_t, uint64_t>> sizes;  // For each source, by entry.
  std::vector<Distance> distances;
};

Case random_case(uint64_t seed) {
  std::mt19937_64 random(seed);
  Case made{.ranks = 1 + random() % 3, .keys = random() % 12};
  made.first_key = random() % 4 == 0 ? random() % (made.keys + 1) : 0;
  made.each = random() % 2 == 0;
  for (size_t entry = 0; entry < made.keys * made.ranks; ++entry) made.held.push_back(random() % 4 == 0 ? 7 : kNoSlot);
  for (size_t sources = random() % 5; sources != 0; --sources) {
    made.distances.push_back(random() % 2 == 0 ? Distance::kPeer : static_cast<Distance>(random() % 3));
    auto& sizes = made.sizes.emplace_back();
    const uint64_t tenths = random() % 11;
    for (uint32_t entry = 0; entry < made.held.size(); ++entry) {
      if (random() % 10 < tenths) sizes[entry] = random() % 4;
    }
  }
  return made;
}

Plan reference_plan(const Case& given) {
  Plan plan;
  std::vector<uint64_t> load(given.sizes.size());
  for (size_t key = given.first_key; key < given.keys && (given.each || plan.is_complete); ++key) {
    std::vector<Plan::Read> reads;
    for (uint32_t entry = key * given.ranks; entry < (key + 1) * given.ranks; ++entry) {
      std::set<std::tuple<Distance, uint64_t, uint32_t>> holders;
      for (uint32_t source = 0; source < given.sizes.size(); ++source) {
        const Distance distance = given.distances[source];
        if (given.sizes[source].contains(entry))
          holders.emplace(distance, distance == Distance::kPeer ? load[source] : 0, source);
      }
      if (given.held[entry] != kNoSlot) continue;
      plan.is_complete = plan.is_complete && !holders.empty();
      if (holders.empty()) continue;
      reads.push_back({entry, std::get<2>(*holders.begin())});
      load[reads.back().offer] += given.sizes[reads.back().offer].at(entry);
    }
    if (given.each || plan.is_complete) plan.reads.insert(plan.reads.end(), reads.begin(), reads.end());
  }
  return plan;
}

TEST(FetchPlan, AgreesWithTheReference) {
  size_t complete = 0, cut_short = 0;
  for (uint64_t seed = 0; seed < 20'000; ++seed) {
    const Case given = random_case(seed);
    std::vector<std::vector<Extent>> extents(given.sizes.size());
    std::vector<Offer> offers;
    for (size_t source = 0; source < given.sizes.size(); ++source) {
      for (const auto& [entry, size] : given.sizes[source]) {
        extents[source].resize(entry);
        extents[source].push_back({.size = size, .flags = Extent::kPresent});
      }
      offers.push_back({extents[source], given.distances[source]});
    }
    const Plan plan = plan_reads(given.held, given.ranks, given.first_key, given.each, offers);
    const Plan expected = reference_plan(given);
    ASSERT_EQ(plan.is_complete, expected.is_complete) << "seed " << seed;
    ASSERT_TRUE(plan.reads == expected.reads) << "seed " << seed;
    if (!plan.reads.empty()) ++(plan.is_complete ? complete : cut_short);
  }
  EXPECT_GT(complete, 1000);
  EXPECT_GT(cut_short, 1000);
}

}  // namespace
}  // namespace kvside::test::planning

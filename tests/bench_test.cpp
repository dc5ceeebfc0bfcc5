// The shape of what the benchmarks print. Their figures are no test's business.
#include <nlohmann/json.hpp>

#include "harness.h"

namespace kvside::test {
namespace {

TEST(Bench, PrintsARowBesideItsFloor) {
  const Outcome outcome = run({program("kvctl"), "--json", "bench", "lock"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto rows = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(rows.size(), 1);
  EXPECT_GT(rows.at("lock").at("ours").get<double>(), 0);
  EXPECT_GT(rows.at("lock").at("floor").get<double>(), 0);
}

TEST(Bench, NamesAnUnknownRow) {
  const Outcome outcome = run({program("kvctl"), "bench", "lock", "lcok"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(contains(outcome.err, "no row 'lcok'"));
}

}  // namespace
}  // namespace kvside::test

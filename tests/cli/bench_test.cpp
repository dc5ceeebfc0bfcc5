// The shape of what the benchmarks print. Their figures are no test's business.
#include <nlohmann/json.hpp>

#include "support/harness.h"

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

TEST(Compare, MovesAndChecksBytesThroughKvsideAlone) {
#ifdef KVSIDE_SANITIZED
  GTEST_SKIP() << "Python cannot load a sanitized library";
#endif
  if (run({"unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"}).status != 0) {
    GTEST_SKIP() << "no user namespaces";
  }
  const Scratch scratch;
  const std::string build = std::filesystem::path(program("kvsided")).parent_path();
  const Outcome outcome = run({"env", "KVSIDE_BUILD_DIR=" + build, std::string(KVSIDE_SOURCE_DIR) + "/tools/compare",
                               "lookup-128", "put-2MiB", "pull-2MiB", "trace-hits", "--rivals=", "--rounds=1",
                               "--requests=50", "--scratch", scratch / ""});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  for (const char* row : {"| Lookup, 128 keys", "| Put, 2 MiB", "| Pull, 2 MiB", "| Trace, of all blocks"}) {
    EXPECT_TRUE(contains(outcome.out, row));
  }
}

}  // namespace
}  // namespace kvside::test

#include "support/harness.h"

namespace kvside::test {
namespace {

TEST(FuzzTest, EveryTargetTakesItsSeedsAsValid) {
  const Outcome seeds = run({program("fuzz/kvside-fuzz-seeds")});
  EXPECT_EQ(seeds.status, 0) << seeds.out << seeds.err;
}

}  // namespace
}  // namespace kvside::test

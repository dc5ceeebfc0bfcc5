// Two or three sidecars over real UCX, with nothing going wrong.
#include "harness.h"

namespace kvside::test {
namespace {

class PeerTest : public testing::Test {
 protected:
  Port near_port_, far_port_;
  Sidecar near_{peer_flags("16MiB", near_port_, {&far_port_})};
  Sidecar far_{peer_flags("16MiB", far_port_, {&near_port_})};
  Client here_{near_.dir()}, there_{far_.dir()};
};

TEST_F(PeerTest, PullsWhatIsMissingAndKeepsACopy) {
  const Words keys = numbered("k", 8);
  there_.store(keys, 300 * kKiB);
  here_.store(numbered("k", 3), 300 * kKiB);
  {
    const Lease lease = here_.lock(numbered("k", 10));
    EXPECT_TRUE(holds_patterns(lease, keys, 300 * kKiB));
    EXPECT_EQ(lease.result().peer_hits, 5);
  }
  EXPECT_EQ(here_.lookup(keys), 8);
  EXPECT_EQ(here_.stat("bytes_pulled"), 5 * (300 * kKiB));
  EXPECT_TRUE(settles(near_));
  EXPECT_TRUE(settles(far_));
}

}  // namespace
}  // namespace kvside::test

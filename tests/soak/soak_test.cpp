// A short run of tools/soak, and the proof that it can fail.
#include "support/harness.h"

namespace kvside::test {
namespace {

TEST(SoakTest, AShortRunFindsNothingWrong) {
  const Outcome soak =
      run({program("kvside-soak"), "--sidecar-kills=8", "--client-kills=80", "--tickets=0", "--seconds=200"});
  EXPECT_EQ(soak.status, 0) << soak.out << soak.err;
  EXPECT_TRUE(contains(soak.out, "(room to spare)"));
}

TEST(SoakTest, AShortRunFindsNothingWrongOnTheOtherTransports) {
  for (const char* transport : {"--transport=curve", "--transport=ucx"}) {
    const Outcome soak = run(
        {program("kvside-soak"), transport, "--sidecar-kills=4", "--client-kills=40", "--tickets=0", "--seconds=100"});
    EXPECT_EQ(soak.status, 0) << transport << soak.out << soak.err;
  }
}

TEST(SoakTest, AShortRunSurvivesDamagedDisksAndADamagedObjectStore) {
  const Outcome soak = run({program("kvside-soak"), "--disk", "--object-store", "--sidecar-kills=8",
                            "--client-kills=80", "--tickets=0", "--seconds=200"});
  EXPECT_EQ(soak.status, 0) << soak.out << soak.err;
}

TEST(SoakTest, AShortRunLosesNoTicket) {
  const Outcome soak =
      run({program("kvside-soak"), "--sidecar-kills=0", "--client-kills=0", "--tickets=3000", "--seconds=200"});
  EXPECT_EQ(soak.status, 0) << soak.out << soak.err;
  EXPECT_TRUE(contains(soak.out, "tickets: 3000\n"));
}

TEST(SoakTest, ReportsWrongBytesWithoutLeaseProtection) {
  const Outcome soak = run({program("kvside-soak"), "--unprotected", "--seconds=200"});
  EXPECT_EQ(soak.status, 1);
  EXPECT_TRUE(contains(soak.out, "FAILED: there were wrong bytes"));
}

}  // namespace
}  // namespace kvside::test

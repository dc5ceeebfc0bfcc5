// --size: as a share of the memory, larger than the memory, and smaller than before.
#include <random>

#include "support/harness.h"

namespace kvside::test {
namespace {

// The words that run kvsided where /sys/fs/cgroup has these files, for each version of cgroups.
Words under_cgroup(uint64_t limit, uint64_t used, uint64_t cached) {
  const std::string script = fmt::format(R"(mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
    echo {0} | tee memory.max >memory/memory.limit_in_bytes; echo {1} | tee memory.current >memory/memory.usage_in_bytes
    echo inactive_file {2} >memory.stat; echo total_inactive_file {2} >memory/memory.stat; exec "$@")",
                                         limit, used, cached);
  return {"unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", program("kvsided")};
}

TEST(Size, AShareIsOfTheLimitAndWhatCannotFitIsRefusedBeforeTheFill) {
  if (run({"unshare", "--map-root-user", "--mount", "true"}).status != 0) GTEST_SKIP() << "needs a mount namespace";
  Sidecar sidecar({"--size=25%"}, Sidecar::Start::kNow, under_cgroup(128 * kMiB, 120 * kMiB, 56 * kMiB));
  EXPECT_EQ(sidecar.stat("bytes_capacity"), 32 * kMiB);
  Client(sidecar.dir()).store({"k"}, kKiB);
  sidecar.stop();

  sidecar.flags = {"--size=75%"};
  sidecar.launch();
  ASSERT_FALSE(sidecar.await());
  for (const char* part : {"--size 96 MiB needs", "64 MiB available of 128 MiB", "resources.limits.memory"}) {
    EXPECT_TRUE(fails({sidecar.process().wait(), "", sidecar.process().err()}, 1, part));
  }
  sidecar.flags = {"--size=37.5 %"};
  sidecar.start();
  EXPECT_EQ(sidecar.stat("bytes_capacity"), 48 * kMiB);
  EXPECT_EQ(sidecar.stat("objects"), 1);

  for (const char* size : {"0%", "100%", "-5%", "nan%", "%", "5%%"}) {
    EXPECT_TRUE(
        fails(run({program("kvsided"), "--dir", sidecar.dir(), fmt::format("--size={}", size)}), 2, "no share"));
  }
}

class Shrink : public testing::Test {
 protected:
  static constexpr size_t kBlock = 60 * kKiB;  // One object lies across the new end.

  void restart_with(const char* size) {
    sidecar_.flags = {"--size", size};
    sidecar_.restart();
  }
  [[nodiscard]] uint64_t file_bytes() const { return std::filesystem::file_size(sidecar_.dir() + "/arena"); }

  Faults faults_;
  Sidecar sidecar_{{"--size", "2MiB"}, Sidecar::Start::kNow, faults_.command()};
  Client client_{sidecar_.dir()};
};

TEST_F(Shrink, KeepsTheHottestObjectsWhereverTheyLay) {
  const Words cold = numbered("cold", 15), hot = numbered("hot", 8), later = numbered("later", 9);
  for (const Words& keys : {cold, hot, later}) client_.store(keys, kBlock);
  for (const Words& keys : {later, hot}) EXPECT_EQ(client_.lock(keys).hits(), keys.size());
  ASSERT_TRUE(settles(sidecar_));

  restart_with("1MiB");
  EXPECT_EQ(file_bytes(), kMiB);
  EXPECT_EQ(client_.stat("objects"), kMiB / kBlock);
  for (const Words& keys : {later, hot}) EXPECT_TRUE(holds_patterns(client_.lock(keys), keys, kBlock));
  ASSERT_TRUE(settles(sidecar_));

  // What remains of a chain is its start.
  restart_with("256KiB");
  EXPECT_TRUE(holds_patterns(client_.lock(hot), numbered("hot", 4), kBlock));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Shrink, ALeaseAtTheEndKeepsItsBytesAndItsMemoryGoesWithIt) {
  const Words first = numbered("first", 24), held = numbered("held", 3);
  for (const Words& keys : {first, held}) client_.store(keys, kBlock);
  {
    const Lease lease = client_.lock(held);
    restart_with("1MiB");
    EXPECT_EQ(file_bytes(), 27 * kBlock);
    EXPECT_EQ(client_.stat("bytes_capacity"), kMiB + 3 * kBlock);
    churn(sidecar_, kBlock);
    sidecar_.restart();
    EXPECT_TRUE(holds_patterns(lease, held, kBlock));
    EXPECT_TRUE(holds_patterns(Client(sidecar_.dir()).lock(held), held, kBlock));
  }
  ASSERT_TRUE(eventually([&] { return file_bytes() == kMiB; }));
  EXPECT_EQ(client_.stat("bytes_capacity"), kMiB);
  EXPECT_TRUE(holds_patterns(client_.lock(held), held, kBlock));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Shrink, APinnedObjectMovesAndKeepsItsPin) {
  client_.store(numbered("first", 30), kBlock);
  client_.store({"pinned"}, kBlock);
  ASSERT_EQ(kvctl(sidecar_, {"pin", "pinned"}).status, 0);
  restart_with("1MiB");
  EXPECT_EQ(file_bytes(), kMiB);
  churn(sidecar_, kBlock);
  EXPECT_TRUE(holds_patterns(client_.lock({"pinned"}), {"pinned"}, kBlock));

  restart_with("4KiB");
  EXPECT_TRUE(eventually([&] { return file_bytes() == 4 * kKiB; }));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Shrink, AnyMixOfSizesStaysWholeThroughKillsInTheMiddle) {
  std::map<std::string, size_t> sizes;
  for (uint32_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    restart_with("2MiB");
    for (const std::string& key : numbered(fmt::format("{}/", seed), 60)) {
      client_.store({key}, sizes[key] = 1 + random() % (random() % 8 == 0 ? 300 * kKiB : 20 * kKiB));
    }
    const std::string last = fmt::format("{}/59", seed);
    const Lease lease = client_.lock(seed % 4 < 2 ? Words{last} : Words{"absent"});
    sidecar_.stop(SIGKILL);
    faults_.arm(seed % 2 == 0 ? "move.copied" : "shrink.recorded", Fault::kCrash, seed % 2 == 0 ? random() % 3 : 0);
    sidecar_.flags = {"--size", "700KiB"};
    sidecar_.launch();
    ASSERT_FALSE(sidecar_.await());
    sidecar_.start();

    size_t kept_bytes = 0;
    for (const auto& [key, size] : sizes) {
      const std::optional<std::string> bytes = client_.read(key);
      ASSERT_TRUE(!bytes || *bytes == pattern(key, size)) << key;
      kept_bytes += bytes ? size : 0;
    }
    EXPECT_GT(kept_bytes, 200 * kKiB);
    EXPECT_TRUE(lease.hits() == 0 || holds_patterns(lease, {last}, sizes[last]));
    EXPECT_EQ(client_.stat("damaged_records"), 0);
  }
  EXPECT_TRUE(settles(sidecar_));
}

}  // namespace
}  // namespace kvside::test

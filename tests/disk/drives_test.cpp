// The disk tier on several drives, and what a drive and a namespace may take of it.
#include <nlohmann/json.hpp>

#include "support/disk_node.h"

namespace kvside::test {
namespace {

class DrivesTest : public testing::Test {
 protected:
  // Starts with an empty arena, on the drives of these names.
  void start(const Words& drives, int signal_number = SIGTERM) {
    if (std::exchange(has_started_, true)) node_.stop(signal_number);
    std::filesystem::remove_all(node_.dir());
    node_.flags = {"--size", "1MiB", "--disk-size", "16MiB"};
    for (const std::string& drive : drives) node_.flags.insert(node_.flags.end(), {"--disk", scratch_ / drive});
    node_.start();
  }
  // Each key is a batch, so the drives get them in turn.
  void store(const Words& keys, size_t size = 8 * kKiB) const {
    const Client client(node_.dir());
    for (const std::string& key : keys) DiskNode::store(client, {key}, size);
  }
  [[nodiscard]] size_t hits() const { return Client(node_.dir()).lock(keys_, KVS_QUERY_EACH).hits(); }

  const Words keys_ = numbered("key", 30);
  Scratch scratch_;
  Sidecar node_{{}, Sidecar::Start::kLater};
  bool has_started_ = false;
};

TEST_F(DrivesTest, ShareTheObjectsAndServeThemInAnyOrder) {
  start({"a", "b", "c"});
  store(keys_);
  EXPECT_EQ(node_.stat("disk_bytes_capacity"), 48 * kMiB);
  start({"c", "a", "b", "new"});
  const Client client(node_.dir());
  EXPECT_EQ(client.list().size(), keys_.size());
  EXPECT_TRUE(holds_patterns(client.lock(keys_), keys_, 8 * kKiB));
  EXPECT_EQ(client.stat("disk_bytes_written"), 0);
}

TEST_F(DrivesTest, RemovalsReachEachAndOutlastAKill) {
  start({"a", "b", "c"});
  store(keys_);
  start({"a", "b", "c"});
  EXPECT_EQ(Client(node_.dir()).remove({keys_[0], keys_[1], keys_[2]}), 3);
  start({"a", "b", "c"}, SIGKILL);
  EXPECT_EQ(node_.stat("disk_objects"), 27);
  EXPECT_EQ(Client(node_.dir()).flush(), 27);
  start({"a", "b", "c"}, SIGKILL);
  EXPECT_EQ(hits(), 0);
}

TEST_F(DrivesTest, OneThatIsAwayCostsItsShareAndBringsNothingBack) {
  start({"a", "b", "c"});
  store(keys_);
  start({"a", "c"});
  EXPECT_EQ(hits(), 20);
  EXPECT_EQ(Client(node_.dir()).remove(keys_), 20);
  for (int life = 0; life < 2; ++life) {
    start({"a", "b", "c"}, SIGKILL);
    EXPECT_EQ(contains(node_.process().err(), "emptying"), life == 0);
    EXPECT_EQ(hits(), life * keys_.size());
    store(keys_);
  }
}

TEST_F(DrivesTest, OneThatServedAloneKeepsItsObjectsWhenOthersJoinIt) {
  start({"a"});
  store(keys_);
  for (int life = 0; life < 2; ++life) {
    start({"b", "a"}, life == 0 ? SIGTERM : SIGKILL);
    EXPECT_EQ(hits(), keys_.size());
  }
}

TEST_F(DrivesTest, OneThatWasAwayAndHasLostItsRosterBringsNothingBack) {
  start({"a", "b"});
  store(keys_);
  start({"a"});
  EXPECT_EQ(Client(node_.dir()).flush(), 15);
  ASSERT_TRUE(std::filesystem::remove(scratch_ / "b/kvside-disk/drives"));
  start({"a", "b"});
  EXPECT_EQ(hits(), 0);
}

TEST_F(DrivesTest, OneThatIsEmptiedUnderTheSidecarCostsItsShare) {
  start({"a", "b", "c"});
  store(keys_);
  start({"a", "b", "c"});
  std::filesystem::remove_all(scratch_ / "b");
  ASSERT_TRUE(eventually([&] { return contains(node_.process().err(), "starting again"); }));
  EXPECT_EQ(hits(), 20);
}

TEST_F(DrivesTest, AKeyOnTwoHasOneCopyOrNoneIfTheirBytesDiffer) {
  start({"a"});
  store({"same", "differs"});
  start({"b"});
  store({"same"});
  store({"differs"}, 100);
  start({"a", "b"});
  EXPECT_EQ(Client(node_.dir()).list(), Words{"same"});
  EXPECT_EQ(Client(node_.dir()).remove({"same"}), 1);
  start({"b"}, SIGKILL);
  EXPECT_EQ(node_.stat("disk_objects"), 0);
}

TEST_F(DrivesTest, OneThatHangsHoldsUpNoOther) {
  start({"a", "b"});
  store(keys_);
  start({"a", "b"});
  const Client client(node_.dir());
  {
    const Hang hang(disk_files(scratch_ / "b", ".data").at(0));
    EXPECT_EQ(client.lock(keys_, KVS_QUERY_EACH, 2500).result().shortfall, KVS_TIMEOUT);
    EXPECT_EQ(client.stat("bytes_retiring"), 15 * (8 * kKiB));
    const Lease lease = client.lock(keys_, KVS_QUERY_EACH);
    EXPECT_EQ(lease.result().shortfall, KVS_TIMEOUT);
    EXPECT_EQ(lease.hits(), 15);
  }
  EXPECT_TRUE(settles(node_));
}

TEST(Drives, OneThatFailsIsLeftOutAndRemovalsStillHold) {
  const Scratch good, bad;
  Words command{"unshare", "--map-root-user", "--mount", "sh", "-ec", R"(mount --bind "$0" "$0"; exec "$@")", bad / ""};
  if (Words probe = command; probe.emplace_back("true"), run(probe).status != 0) GTEST_SKIP() << "no user namespaces";
  command.push_back(program("kvsided"));
  const Words flags{"--size", "1MiB", "--disk", good / "", "--disk", bad / "", "--disk-size", "16MiB"};
  const Words keys = numbered("key", 10), kept(keys.begin() + 2, keys.end());
  {
    Sidecar node(flags, Sidecar::Start::kNow, command);
    const Client client(node.dir());
    for (const std::string& key : keys) DiskNode::store(client, {key}, 8 * kKiB);
    ASSERT_EQ(run({"nsenter", "--target", std::to_string(node.process().pid()), "--user", "--mount",
                   "--preserve-credentials", "mount", "-o", "remount,bind,ro", bad / ""})
                  .status,
              0);
    EXPECT_EQ(client.remove({keys[0], keys[1]}), 2);
    EXPECT_EQ(client.stat("disk_drives_lost"), 1);
    EXPECT_EQ(client.stat("disk_bytes_capacity"), 16 * kMiB);
    EXPECT_EQ(node.stop(), 0);
  }
  {
    command[5] = R"(mount --bind -o ro "$0" "$0"; exec "$@")";
    const Sidecar node(flags, Sidecar::Start::kNow, command);
    EXPECT_EQ(node.stat("disk_drives_lost"), 1);
    EXPECT_TRUE(contains(node.process().err(), "Read-only file system"));
  }
  const Sidecar node(flags);
  EXPECT_EQ(node.stat("disk_objects"), kept.size());
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(kept), kept, 8 * kKiB));
}

TEST(DiskBudget, AllIsWrittenWithinItAndNoRestartRenewsIt) {
  DiskNode node({"--size", "1MiB", "--disk-writes", "8MiB"});
  const auto store = [&](size_t count, size_t first) {
    const Client client(node.dir());
    for (const std::string& key : numbered("key", count, first)) DiskNode::store(client, {key}, 128 * kKiB);
  };
  store(48, 0);
  EXPECT_EQ(node.stat("disk_objects"), 48);
  EXPECT_EQ(node.stat("disk_writes_declined"), 0);
  node.reboot(SIGKILL);
  EXPECT_LE(node.stat("disk_bytes_budget"), 2 * kMiB + 128 * kKiB);
  store(100, 48);
  EXPECT_GT(node.stat("disk_objects"), 52);
  EXPECT_LE(node.stat("disk_objects"), 64);
  EXPECT_EQ(node.stat("disk_writes_declined") + node.stat("disk_objects"), 148);
}

TEST(DiskBudget, ItsLastGoesToWhatIsUsedAgain) {
  DiskNode node({"--size", "1MiB", "--disk-writes", "4MiB"});
  const Client client(node.dir());
  for (size_t first = 0; client.stat("disk_writes_declined") < 64; first += 4) {
    DiskNode::store(client, numbered("once", 4, first), 16 * kKiB);
  }
  const Words keys = numbered("again", 4);
  const uint64_t before = client.stat("disk_objects");
  DiskNode::store(client, keys, 16 * kKiB);
  ASSERT_EQ(client.stat("disk_objects"), before);
  ASSERT_EQ(client.lock(keys).hits(), keys.size());
  node.reboot();
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(keys), keys, 16 * kKiB));
}

TEST(DiskQuota, ANamespaceHasTheSameShareAsOfTheArenaAndPushesOutOnlyItsOwn) {
  DiskNode node({"--size", "1MiB"}, "8MiB");
  const Words quiet = numbered("quiet", 300), loud = numbered("loud", 1000);
  ASSERT_EQ(kvctl(node, {"--namespace", "loud", "quota", "256KiB"}).status, 0);
  DiskNode::store(Client(node.dir()), quiet, 16 * kKiB);
  // The segments that an earlier run has written count too.
  for (size_t first = 0; first < loud.size(); first += 500) {
    Client client(node.dir());
    check(client.use("loud"));
    for (size_t at = first; at < first + 500; at += 4)
      DiskNode::store(client, Words(&loud[at], &loud[at] + 4), 16 * kKiB);
    EXPECT_EQ(client.lookup(Words(&loud[first] + 420, &loud[first] + 500)), 80);
    EXPECT_LE(client.lookup(loud, KVS_QUERY_EACH), 2 * kMiB / (16 * kKiB));
    node.restart();
  }
  node.reboot();
  EXPECT_EQ(Client(node.dir()).lookup(quiet), quiet.size());
}

TEST(DiskQuota, ATinyOneIsNotRewrittenForEver) {
  DiskNode node({"--size", "64MiB"}, "128MiB");
  ASSERT_EQ(kvctl(node, {"quota", "44KiB"}).status, 0);
  const Client client(node.dir());
  for (const std::string& key : numbered("key", 10)) DiskNode::store(client, {key}, 4200);
  EXPECT_EQ(client.stat("disk_bytes_written"), 10 * 4200);
}

}  // namespace
}  // namespace kvside::test

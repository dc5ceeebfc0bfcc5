// The disk tier, on a disk that is damaged, hangs or is full.
#include <kvside_sharing.h>

#include <fstream>

#include "support/disk_node.h"

namespace kvside::test {
namespace {

TEST(DiskFault, ADamagedObjectEndsThePrefixAndCanBeStoredAgain) {
  DiskNode node;
  const Words keys = numbered("key", 4);
  DiskNode::store(Client(node.dir()), keys, 4 * kKiB);
  node.reboot();
  std::fstream(disk_files(node.disk(), ".data").at(0)).seekp(9 * kKiB).write("damage", 6);

  const Client client(node.dir());
  EXPECT_EQ(client.lock(keys).result().shortfall, KVS_CORRUPT);
  EXPECT_TRUE(holds_patterns(client.lock(keys), {keys[0], keys[1]}, 4 * kKiB));
  EXPECT_EQ(client.lookup(keys, KVS_QUERY_EACH), 3);
  EXPECT_EQ(client.stat("disk_damaged"), 1);
  client.store({keys[2]}, 4 * kKiB);
  EXPECT_TRUE(settles(node));
  node.reboot();
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(keys), keys, 4 * kKiB));
}

// Unlike the soak's, these keys get new bytes after each removal, so an object that came back would show.
TEST(DiskFault, RandomDamageAndKillsNeverBringOtherBytesOrUndoARemoval) {
  DiskNode node({"--size", "256KiB"}, "1MiB");
  const Words keys = numbered("key", 120);
  std::map<std::string, std::string> stored;
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  uint64_t disk_hits = 0, damaged = 0;
  for (int life = 0; life < 20; ++life) {
    const Client client(node.dir());
    for (int step = 0; step < 300; ++step) {
      const std::string& key = keys[random() % keys.size()];
      if (const uint64_t what = random() % 1000; what < 500) {
        const std::optional<std::string> bytes = client.read(key);
        ASSERT_TRUE(!bytes || (stored.contains(key) && *bytes == stored[key])) << key << " in life " << life;
      } else if (what < 900) {
        stored.try_emplace(key, pattern(std::to_string(random()), random() % 16'000));
        const kvs_status status = client.put({key}, {stored[key]});
        ASSERT_TRUE(status == KVS_OK || status == KVS_NO_ROOM);
      } else if (what < 980) {
        client.remove({key});
        stored.erase(key);
      } else if (what < 998) {
        damage_disk(node.disk(), random());
      } else {
        client.flush();
        stored.clear();
      }
    }
    disk_hits += client.stat("keys_from_disk");
    damaged += client.stat("disk_damaged");
    life % 3 == 0 ? node.restart() : node.reboot(life % 3 == 1 ? SIGKILL : SIGTERM);
  }
  EXPECT_GT(disk_hits, 100);
  EXPECT_GT(damaged, 0);
}

TEST(DiskFault, AHungWriteHoldsHalfTheArenaAndTheRestIsDropped) {
  DiskNode node;
  const Client client(node.dir());
  DiskNode::store(client, {"first"}, 8 * kKiB);
  const Words keys = numbered("key", 512);
  {
    const Hang hang(disk_files(node.disk(), ".data").at(0));
    // The write that hangs fails in the end, so it must have this key alone.
    client.store({keys[0]}, 8 * kKiB);
    ASSERT_TRUE(eventually([&] { return client.stat("disk_objects") == 2; }));
    for (const std::string& key : std::span(keys).subspan(1)) client.store({key}, 8 * kKiB);
    EXPECT_EQ(client.stat("bytes_held"), kMiB / 2);
    EXPECT_GE(client.lookup(keys, KVS_QUERY_RAM), 64);
    EXPECT_EQ(client.stat("disk_writes_dropped") + client.stat("disk_backlog"), keys.size());
    EXPECT_GE(client.stat("disk_writes_dropped"), 384);
    // It cannot promise that the object stays away.
    EXPECT_TRUE(eventually([&] {
      EXPECT_EQ(status_of([&] { Client(node.dir(), 200).remove({"first"}); }), KVS_TIMEOUT);
      return client.lookup({"first"}) == 0;
    }));
  }
  EXPECT_TRUE(settles(node));
  const uint64_t written = keys.size() - client.stat("disk_writes_dropped");
  node.reboot();
  EXPECT_EQ(node.stat("disk_objects"), written);
  const Words held(&keys[1], &keys[64]);
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(held), held, 8 * kKiB));
}

TEST(DiskFault, AHungWriteHoldsHalfAQuota) {
  const DiskNode node;
  const Client neighbour(node.dir());
  Client tenant(node.dir());
  check(tenant.use("tenant"));
  check(kvs_set_quota(tenant.get(), tenant.space(), kMiB / 4));
  DiskNode::store(tenant, {"first"}, 100);
  {
    const Hang hang(disk_files(node.disk(), ".data").at(0));
    for (const std::string& key : numbered("key", 100)) ASSERT_EQ(tenant.put({key}, {pattern(key, 8 * kKiB)}), KVS_OK);
    EXPECT_EQ(tenant.stat("bytes_held"), kMiB / 8);
    neighbour.store({"second"}, 8 * kKiB);
    EXPECT_EQ(tenant.stat("bytes_held"), kMiB / 8 + 8 * kKiB);
  }
  EXPECT_TRUE(settles(node));
}

TEST(DiskFault, ASecondSignalEndsAStopThatHangs) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), {"first"}, 100);
  const Hang hang(disk_files(node.disk(), ".data").at(0));
  Client(node.dir()).store({"second"}, 100);
  node.process().signal(SIGTERM);
  ASSERT_TRUE(eventually([&] { return bool(contains(node.process().err(), "finishing")); }));
  EXPECT_EQ(node.stop(SIGINT), 1);
  EXPECT_TRUE(contains(node.process().err(), "unwritten"));
}

TEST(DiskFault, AHungReadIsAMissAndIsThenSkipped) {
  const Port near_port, far_port;
  DiskNode far(peer_flags("1MiB", far_port, {}));
  const Words keys = numbered("key", 3);
  DiskNode::store(Client(far.dir()), keys, 100);
  far.reboot();
  const Sidecar near(
      {"--size=1MiB", "--listen", near_port.address(), "--peer", far_port.address(), "--peer-timeout=3"});
  const Client client(far.dir());
  client.store({"in RAM"}, 100);
  {
    const Hang hang(disk_files(far.disk(), ".data").at(0));
    // The peer is kept waiting for longer than its timeout, and still gets what RAM has.
    EXPECT_TRUE(holds_patterns(Client(near.dir()).lock({"in RAM", keys[0]}, 0, 10000), {"in RAM"}, 100));
    EXPECT_FALSE(contains(near.process().err(), "is away"));
    const auto is_skipped = [&] {
      const uint64_t held = client.stat("bytes_retiring");
      const Lease lease = client.lock({"in RAM", keys[1]}, 0, 400);
      EXPECT_EQ(lease.hits(), 1);
      EXPECT_EQ(lease.result().shortfall, KVS_TIMEOUT);
      return client.stat("bytes_retiring") == held;
    };
    EXPECT_TRUE(eventually(is_skipped));
  }
  EXPECT_TRUE(settles(far));
  EXPECT_EQ(client.read(keys[2]), pattern(keys[2], 100));
}

TEST(DiskFault, ASlowReadDoesNotUndoAReplacement) {
  DiskNode node({"--size", "1MiB", "--eviction", "lru"});
  // Each start begins a segment.
  for (const char* key : {"slow", "key"}) {
    DiskNode::store(Client(node.dir()), {key}, 100);
    node.reboot();
  }
  const Client client(node.dir());
  std::optional<Hang> hang(std::in_place, disk_files(node.disk(), ".data").at(0));
  const Lease lease = client.lock({"slow", "key"}, KVS_QUERY_EACH);
  ASSERT_TRUE(eventually([&] { return client.stat("disk_bytes_read") == 100; }));
  EXPECT_EQ(client.remove({"key"}), 1);
  const std::string replacement = pattern("other", 100);
  check(client.put({"key"}, {replacement}));
  DiskNode::store(client, numbered("filler", 20), 100'000);
  ASSERT_EQ(client.lookup({"key"}, KVS_QUERY_RAM), 0);
  hang.reset();
  EXPECT_EQ(lease.hits(), 0);
  EXPECT_EQ(client.read("key"), replacement);
}

TEST(DiskFault, AHungReadKeepsOnlyTheRoomThatItHasBegunToFill) {
  DiskNode node({"--size", "32MiB"}, "2GiB");
  const Words keys = numbered("key", 32);
  DiskNode::store(Client(node.dir()), keys, kMiB);
  node.reboot();
  const Client client(node.dir());
  {
    const Hang hang(disk_files(node.disk(), ".data").at(0));
    EXPECT_EQ(client.lock(keys, 0, 200).result().shortfall, KVS_TIMEOUT);
    EXPECT_LE(client.stat("bytes_held"), 8 * kMiB);
    EXPECT_EQ(client.put({"new"}, {"bytes"}), KVS_OK);
  }
  EXPECT_TRUE(settles(node));
  EXPECT_EQ(client.read(keys.back()), pattern(keys.back(), kMiB));
}

TEST(DiskFault, AFullFileSystemCostsOnlyObjects) {
  const Scratch scratch;
  Words command{
      "unshare",   "--map-root-user", "--mount", "sh", "-ec", R"(mount -t tmpfs -o size=4m tmpfs "$0"; exec "$@")",
      scratch / ""};
  if (Words probe = command; probe.emplace_back("true"), run(probe).status != 0) GTEST_SKIP() << "no user namespaces";
  command.push_back(program("kvsided"));
  const Sidecar node({"--size", "512KiB", "--disk", scratch / "", "--disk-size", "1GiB"}, Sidecar::Start::kNow,
                     command);
  EXPECT_TRUE(contains(node.process().err(), "has room for 3.9 MiB"));
  const Client client(node.dir());
  size_t stored = 0;
  const auto store = [&](size_t count) {
    for (const std::string& key : numbered("key", count, std::exchange(stored, stored + count))) {
      client.store({key}, 64 * kKiB);
      DiskNode::await_writes(client);
    }
  };
  store(20);
  // If the sidecar measures the file system before it writes again, it makes room in time.
  EXPECT_TRUE(eventually([&] {
    std::ofstream(fmt::format("/proc/{}/root{}", node.process().pid(), scratch / "other"), std::ios::app)
        << std::string(4 * kMiB, 'x');
    store(4);
    return client.stat("disk_writes_dropped") != 0;
  }));
  EXPECT_TRUE(contains(node.process().err(), "No space left"));
  EXPECT_EQ(client.remove({"key19"}), 1);
  EXPECT_EQ(client.read("key10"), pattern("key10", 64 * kKiB));

  // It goes on in the room that it has.
  const uint64_t written = client.stat("disk_bytes_written");
  EXPECT_TRUE(eventually([&] {
    store(1);
    return client.stat("disk_bytes_written") > written + 2 * kMiB;
  }));
  EXPECT_TRUE(settles(node));
}

}  // namespace
}  // namespace kvside::test

// The disk tier, on a disk that works.
#include <nlohmann/json.hpp>

#include "base/memory.h"
#include "shm/hash.h"
#include "sidecar/disk/format.h"
#include "support/disk_node.h"

namespace kvside::test {
namespace {

uint64_t bytes_on_disk(const DiskNode& node) {
  uint64_t bytes = 0;
  std::error_code gone;
  for (const auto& file : disk_files(node.disk())) {
    if (const uint64_t size = std::filesystem::file_size(file, gone); !gone) bytes += disk::in_blocks(size);
  }
  return bytes;
}

TEST(Disk, BringsBackWhatWasEvicted) {
  const DiskNode node;
  const Client client(node.dir());
  const Words chain = numbered("chain", 8);
  DiskNode::store(client, chain, 10'000);
  DiskNode::store(client, numbered("more", 200), 10'000);
  client.store({"in RAM"}, 10'000);
  for (int round = 0; client.lookup(chain, KVS_QUERY_EACH | KVS_QUERY_RAM) != 0; ++round) {
    DiskNode::store(client, numbered(fmt::format("round {} ", round), 50), 10'000);
  }
  EXPECT_EQ(client.lookup(chain), 8);
  EXPECT_EQ(client.lookup({chain[0], "nowhere", chain[1]}), 1);
  EXPECT_EQ(client.lookup({chain[0], "nowhere", chain[1]}, KVS_QUERY_EACH), 2);
  EXPECT_EQ(client.lock(chain, KVS_QUERY_RAM).hits(), 0);

  const Lease lease = client.lock(chain, KVS_QUERY_LOCAL);
  EXPECT_TRUE(holds_patterns(lease, chain, 10'000));
  EXPECT_EQ(lease.result().objects[7].flags, KVS_OBJECT_FROM_DISK);
  EXPECT_EQ(lease.result().peer_hits, 0);
  EXPECT_EQ(client.lock(chain).result().objects[7].flags, 0);
  EXPECT_EQ(client.stat("keys_from_disk"), 8);
  EXPECT_EQ(client.stat("disk_bytes_read"), 80'000);
  EXPECT_EQ(client.stat("keys_hit"), 16);
  EXPECT_EQ(client.stat("keys_pulled"), 0);
  DiskNode::await_writes(client);
  EXPECT_EQ(client.stat("disk_bytes_written"), client.stat("disk_objects") * 10'000);
  EXPECT_EQ(client.list().size(), client.stat("disk_objects"));
  EXPECT_EQ(client.stat("disk_bytes_used"), bytes_on_disk(node));
}

TEST(Disk, ACleanStopWritesEverySizeAndItsLayout) {
  DiskNode node({"--size", "32MiB"});
  const std::vector<size_t> sizes{0, 1, 4095, 4096, 0, 4097, kMiB + 3, 9 * kMiB + 5, 63};
  const Words keys = numbered(std::string(KVS_KEY_BYTES_MAX - 1, 'k'), sizes.size());
  {
    Client client(node.dir());
    check(client.use("model"));
    DiskNode::store(client, {"before the layout"}, 1);
    check(client.use("model", "fp16"));
    for (size_t i = 0; i < keys.size(); ++i) client.store({keys[i]}, sizes[i]);
  }
  node.reboot();
  Client client(node.dir());
  EXPECT_EQ(client.stat("objects"), 0);
  EXPECT_EQ(client.lookup(keys), 0);
  EXPECT_EQ(client.use("model", "fp8"), KVS_LAYOUT_MISMATCH);
  check(client.use("model", "fp16"));
  const Lease lease = client.lock(keys);
  for (size_t i = 0; i < keys.size(); ++i) EXPECT_TRUE(lease.bytes(i) == pattern(keys[i], sizes[i])) << sizes[i];
  EXPECT_EQ(kvctl(node, {"-n", "model", "get", "before the layout"}).out, pattern("before the layout", 1));
  EXPECT_EQ(client.stat("disk_damaged"), 0);
}

TEST(Disk, AStartWritesWhatOnlyRamHas) {
  DiskNode node;
  const Words keys = numbered("key", 200);
  DiskNode::store(Client(node.dir()), {keys[0]}, 1);
  ASSERT_EQ(node.stop(), 0);
  const Words with_disk = std::exchange(node.flags, {"--size", "1MiB"});
  node.start();
  Client(node.dir()).remove({keys[0]});
  Client(node.dir()).store(keys, 4 * kKiB);
  node.flags = with_disk;
  node.restart();
  node.reboot();
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(keys), keys, 4 * kKiB));
}

TEST(Disk, RemovalsReachItAndOutlastAKill) {
  DiskNode node;
  const Words keys = numbered("key", 10);
  const auto in = [&](const char* space) {
    Client client(node.dir());
    check(client.use(space));
    return client;
  };
  for (const char* space : {"kept", "flushed", "model/0", "model/1"}) DiskNode::store(in(space), keys, 5000);
  node.reboot();
  for (const char* space : {"kept", "flushed"}) {
    ASSERT_EQ(in(space).lock({keys[0], keys[1]}).hits(), 2);
    in(space).store({"new"}, 5000);
  }
  EXPECT_EQ(in("kept").remove({keys[0], keys[5], "nowhere"}), 2);
  EXPECT_EQ(in("flushed").flush(), 11);
  size_t cleared = 0;
  check(kvs_clear_model(in("kept").get(), "model", nullptr, &cleared));
  EXPECT_EQ(cleared, 20);

  for (int start = 0; start < 2; ++start) {
    EXPECT_EQ(in("kept").lock(keys, KVS_QUERY_EACH).hits(), 8);
    for (const char* space : {"flushed", "model/0", "model/1"}) EXPECT_EQ(in(space).list(), Words()) << space;
    node.reboot(SIGKILL);
  }
  in("kept").flush();
  EXPECT_EQ(disk_files(node.disk()).size(), 0);
  EXPECT_EQ(node.stat("disk_bytes_used"), 0);
}

TEST(Disk, ServesPeersAndSharesALockWithThem) {
  const Port near_port, far_port;
  DiskNode near(patient_peer_flags("1MiB", near_port, {&far_port})), far(patient_peer_flags("1MiB", far_port, {}));
  const Words keys = numbered("key", 6);
  DiskNode::store(Client(near.dir()), {keys[1], keys[4]}, 50'000);
  DiskNode::store(Client(far.dir()), {keys[0], keys[1], keys[3]}, 50'000);
  for (DiskNode* node : {&near, &far}) node->reboot();
  Client(near.dir()).store({keys[2]}, 50'000);
  Client(far.dir()).store({keys[5]}, 50'000);

  const Client client(near.dir());
  const Lease lease = client.lock(keys);
  EXPECT_TRUE(holds_patterns(lease, keys, 50'000));
  EXPECT_EQ(lease.result().peer_hits, 3);
  EXPECT_EQ(client.stat("keys_from_disk"), 2);
  EXPECT_EQ(far.stat("disk_bytes_read"), 2 * 50'000);
  EXPECT_TRUE(settles(far));
}

TEST(Disk, KeepsItsLimitAndWhatIsInUse) {
  DiskNode node({"--size", "256KiB", "--eviction", "lru"}, "2MiB");
  const Client client(node.dir());
  for (const char* key : {"never read", "always in RAM", "often read back"}) DiskNode::store(client, {key}, 8000);
  for (size_t round = 0; round < 24; ++round) {
    for (size_t part = 0; part < 5; ++part) {
      ASSERT_EQ(client.lock({"always in RAM"}, KVS_QUERY_RAM).hits(), 1);
      DiskNode::store(client, numbered("filler", 7, (round * 5 + part) * 7), 8000);
    }
    ASSERT_EQ(client.lock({"often read back"}).hits(), 1) << round;
    ASSERT_LE(bytes_on_disk(node), 2 * kMiB);
  }
  EXPECT_GT(bytes_on_disk(node), 2 * kMiB * 9 / 10);
  EXPECT_EQ(client.stat("keys_from_disk"), 24);
  EXPECT_EQ(client.stat("disk_writes_dropped"), 0);
  node.reboot();
  EXPECT_EQ(Client(node.dir()).lookup({"always in RAM", "often read back", "filler839", "never read"}), 3);

  node.flags.back() = "1MiB";
  node.reboot();
  EXPECT_TRUE(eventually([&] { return bytes_on_disk(node) <= kMiB; }));
  EXPECT_EQ(Client(node.dir()).read("filler839"), pattern("filler839", 8000));
}

TEST(Disk, TheRanksOfAPrefixTakeFewReads) {
  DiskNode node({"--size", "64MiB"}, "1GiB");
  constexpr size_t kRanks = 8;
  const Words keys = numbered("key", 512);
  const rig::Ranks client(node.dir(), kRanks);
  for (size_t rank = 0; rank < kRanks; ++rank) DiskNode::store(client[rank], keys, 4 * kKiB);
  node.reboot();
  const auto reads = [&] {
    return number_in(words_after(fmt::format("/proc/{}/io", node.process().pid()), "syscr:"), 0);
  };
  const uint64_t before = reads();
  EXPECT_EQ(rig::Ranks(node.dir(), kRanks).lock(rig::views(keys)).result().disk_hits, keys.size());
  EXPECT_GT(reads(), before);
  EXPECT_LT(reads() - before, kRanks * keys.size() / 8);
}

TEST(Disk, KvctlPinsAndSendsWhatOnlyTheDiskHas) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), {"pinned", "sent"}, 100);
  node.reboot();
  EXPECT_EQ(kvctl(node, {"pin", "pinned"}).status, 0);
  EXPECT_EQ(kvctl(node, {"queue", "create", "q"}).status, 0);
  EXPECT_EQ(kvctl(node, {"queue", "send", "q", "sent"}).status, 0);
  EXPECT_EQ(node.stat("objects"), 2);
}

TEST(Disk, TakesNothingFromAQuota) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), {"old"}, 100);
  node.reboot();
  ASSERT_EQ(kvctl(node, {"quota", "4KiB"}).status, 0);
  EXPECT_EQ(Client(node.dir()).put({"new"}, {"v"}), KVS_OK);
}

TEST(Disk, AReplayHitsFarMoreThanRamHolds) {
  const Scratch scratch;
  const std::string trace = scratch.write("trace", run({program("kvctl"), "trace", "--requests", "300"}).out);
  DiskNode node({"--size", "32MiB"});
  const Words replay{"--json", "--timeout", "60", "replay", trace, "--block-size", "4KiB"};
  const nlohmann::json first = json_of(kvctl(node, replay));
  node.flags[1] = "2MiB";
  node.reboot();
  const nlohmann::json second = json_of(kvctl(node, replay));
  EXPECT_EQ(second.at("hit_blocks"), second.at("blocks"));
  EXPECT_GE(second.at("disk_hit_blocks"), first.at("stored_blocks"));
  EXPECT_GT(node.stat("evictions"), node.stat("objects"));
  const uint64_t read = node.stat("disk_bytes_read");
  EXPECT_EQ(json_of(kvctl(node, {"--json", "verify"})).at("checked"), node.stat("objects"));
  EXPECT_EQ(node.stat("disk_bytes_read"), read);
}

TEST(Disk, IsPrivateToOneSidecar) {
  using std::filesystem::perms;
  DiskNode node;
  ASSERT_EQ(node.stop(), 0);
  std::filesystem::permissions(node.dir(), perms::owner_all | perms::group_all);
  for (const std::string& dir : {node.disk(), node.disk() + "/kvside-disk"})
    std::filesystem::permissions(dir, perms::all);
  node.start();
  DiskNode::store(Client(node.dir()), {"prompt"}, 100);
  EXPECT_EQ(std::filesystem::status(node.disk() + "/kvside-disk").permissions(), perms::owner_all);
  EXPECT_EQ(disk_files(node.disk()).size(), 3);
  for (const auto& file : disk_files(node.disk())) {
    EXPECT_EQ(std::filesystem::status(file).permissions(), perms::owner_read | perms::owner_write) << file;
  }

  Sidecar second(node.flags, Sidecar::Start::kLater);
  second.launch({"--lock-wait", "0", "--wipe"});
  EXPECT_EQ(second.process().wait(), 1);
  EXPECT_TRUE(contains(second.process().err(), "choose another --disk"));
  EXPECT_EQ(disk_files(node.disk()).size(), 3);
}

TEST(Disk, RefusesAnotherVersionUntilAWipe) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), {"key"}, 100);
  ASSERT_EQ(node.stop(), 0);
  const disk::FileHeader header{disk::kMagic, 2, static_cast<uint32_t>(hash_value(uint64_t{1}, 2)), 1};
  ASSERT_EQ(pwrite(open_file(disk_files(node.disk(), ".keys").at(0), O_WRONLY).get(), &header, sizeof header, 0),
            sizeof header);
  open_file(node.disk() + "/kvside-disk/notes.data", O_WRONLY | O_CREAT);
  node.launch();
  EXPECT_EQ(node.process().wait(), 1);
  EXPECT_TRUE(contains(node.process().err(), "format version 2, and this kvsided knows 1"));
  EXPECT_EQ(disk_files(node.disk()).size(), 4);
  node.start({"--wipe"});
  EXPECT_EQ(Client(node.dir()).lookup({"key"}), 0);
  EXPECT_EQ(disk_files(node.disk()).size(), 1);
}

TEST(Disk, NamesAWrongFlag) {
  const Scratch scratch;
  const auto start = [&](const Words& flags) {
    Words words{program("kvsided"), "--dir", scratch / "cache", "--size", "1MiB"};
    words.insert(words.end(), flags.begin(), flags.end());
    return run(words);
  };
  EXPECT_TRUE(fails(start({"--disk", scratch / "disk"}), 2, "--disk-size is needed"));
  EXPECT_TRUE(fails(start({"--disk-size", "1GiB"}), 2, "needs --disk DIR"));
  EXPECT_TRUE(fails(start({"--disk", scratch / "disk", "--disk-size", "1GB"}), 2, "is not a size"));
  EXPECT_TRUE(fails(start({"--disk", scratch / "disk", "--disk-size", "500"}), 2, "at least 1 MiB"));
  EXPECT_TRUE(fails(start({"--disk", scratch.write("file", ""), "--disk-size", "1g"}), 2, "cannot make the directory"));
  EXPECT_TRUE(fails(start({"--disk-writes", "1GiB"}), 2, "--disk-writes needs --disk DIR"));
  EXPECT_TRUE(fails(start({"--disk", scratch / "a", "--disk", scratch / "a/.", "--disk-size", "1g"}), 2, "twice"));
  EXPECT_FALSE(std::filesystem::exists(scratch / "cache"));
}

}  // namespace
}  // namespace kvside::test

// The object store, in a shared folder. tests/python/test_s3.py has what is particular to S3.
#include <kvside_sharing.h>

#include <fstream>

#include "support/shared_store.h"

namespace kvside::test {
namespace {

const Words kPrefix = numbered("key", 64);

TEST(ObjectStore, ANewNodeReadsWhatARemovedOneWrote) {
  const SharedStore store;
  store.fill(kPrefix, 64 * kKiB + 1);
  const StoreNode node(store);
  EXPECT_EQ(node.client.lookup(kPrefix), 0);
  EXPECT_EQ(node.client.lookup(kPrefix, KVS_QUERY_PEERS), kPrefix.size());
  EXPECT_EQ(node.client.lock(kPrefix, KVS_QUERY_LOCAL).hits(), 0);

  const uint64_t before = node.stat("object_store_requests");
  {
    const Lease lease = node.client.lock(kPrefix);
    EXPECT_TRUE(holds_patterns(lease, kPrefix, 64 * kKiB + 1));
    EXPECT_EQ(lease.result().objects[63].flags, KVS_OBJECT_FROM_OBJECT_STORE);
  }
  EXPECT_LT(node.stat("object_store_requests") - before, 8);
  EXPECT_EQ(node.stat("keys_from_object_store"), kPrefix.size());
  EXPECT_TRUE(settles(node));
  EXPECT_EQ(node.stat("object_store_bytes_written"), 0);
}

TEST(ObjectStore, RunningNodesShareALongShardedPrefixWithEmptyObjects) {
  const SharedStore store;
  const StoreNode writer(store, {"--size", "256MiB"}), reader(store, {"--size", "256MiB"});
  const Words keys = numbered("key", 5000);
  const rig::Ranks writing(writer.dir(), 2), reading(reader.dir(), 2);
  writing[0].store(keys, 100);
  writing[1].store(keys, 0);
  ASSERT_TRUE(eventually([&] { return reading.lock(views(keys)).hits() == keys.size(); }));
  EXPECT_TRUE(holds_patterns(reading[0].lock(keys), keys, 100));
  EXPECT_TRUE(holds_patterns(reading[1].lock(keys), keys, 0));
}

TEST(ObjectStore, MissesCostNoRequestsOfTheirOwn) {
  const SharedStore store;
  store.fill(kPrefix, kKiB);
  const StoreNode node(store);
  const uint64_t before = node.stat("object_store_requests"), began_ms = node.stat("uptime_ms");
  for (const std::string& key : numbered("absent", 500)) ASSERT_EQ(node.client.lock({key}).result().shortfall, KVS_OK);
  const uint64_t requests = node.stat("object_store_requests") - before;
  EXPECT_LE(requests, 1 + (node.stat("uptime_ms") - began_ms) / 1000);
}

TEST(ObjectStore, ComesAfterTheDiskAndThePeers) {
  const SharedStore store;
  store.fill(kPrefix, kKiB);
  const Port own, other;
  const Sidecar peer(patient_peer_flags("8MiB", other, {}));
  Client(peer.dir()).store({kPrefix.begin(), kPrefix.begin() + 40}, kKiB);
  DiskNode node(patient_peer_flags("8MiB", own, {&other}));
  Client(node.dir()).store({kPrefix.begin(), kPrefix.begin() + 10}, kKiB);
  node.flags = store.flags(node.flags);
  node.reboot();
  ASSERT_TRUE(SharedStore::is_up(node));
  const Client client(node.dir());
  const Lease lease = client.lock(kPrefix);
  EXPECT_TRUE(holds_patterns(lease, kPrefix, kKiB));
  EXPECT_EQ(lease.result().disk_hits, 10);
  EXPECT_EQ(lease.result().peer_hits, 30);
  EXPECT_EQ(node.stat("keys_from_object_store"), 24);
}

TEST(ObjectStore, StaysWithinItsSizeWhenItsWritersHaveGoneAndKeepsWhatIsInUse) {
  const SharedStore store("16MiB");
  store.fill({"old"}, kKiB);
  const std::string foreign = store.scratch.write("kvside-store/notes.txt", "not ours");
  const std::filesystem::path draft = store.files().at(0).native() + ".part";
  std::filesystem::copy(store.files().at(0), draft);
  for (size_t writer = 0; writer < 4; ++writer) {
    store.fill(numbered(fmt::format("of{}-", writer), 96), 64 * kKiB);
    EXPECT_LE(store.bytes(), 16 * kMiB);
  }
  EXPECT_GT(store.bytes(), 12 * kMiB);
  EXPECT_TRUE(std::filesystem::exists(foreign));
  EXPECT_FALSE(std::filesystem::exists(draft));

  const StoreNode node(store, {"--size", "4MiB"});
  EXPECT_EQ(node.client.read("old"), std::nullopt);
  EXPECT_EQ(node.client.lookup(numbered("of3-", 96), KVS_QUERY_PEERS), 96);
  for (const std::string& key : numbered("more", 640)) {
    ASSERT_EQ(node.client.read("of3-0"), pattern("of3-0", 64 * kKiB));
    node.client.store({key}, 128 * kKiB);
    ASSERT_TRUE(eventually([&] { return node.stat("object_store_backlog") < 3; }));
  }
  ASSERT_TRUE(SharedStore::has_written(node));
  EXPECT_LE(store.bytes(), 16 * kMiB);
  const StoreNode later(store);
  EXPECT_EQ(later.client.read("of3-1"), std::nullopt);
  EXPECT_EQ(later.client.read("of3-0"), pattern("of3-0", 64 * kKiB));
}

TEST(ObjectStore, ANodeWithASmallerSizeTrimsIt) {
  SharedStore store;
  store.fill(numbered("key", 400), 64 * kKiB, {"--size", "128MiB"});
  ASSERT_GT(store.bytes(), 24 * kMiB);
  store.size = "16MiB";
  const StoreNode node(store);
  EXPECT_TRUE(eventually([&] { return store.bytes() <= 16 * kMiB; }));
  EXPECT_EQ(node.client.read("key399"), pattern("key399", 64 * kKiB));
}

TEST(ObjectStore, WritesAfterAKillWhatOnlyTheArenaHad) {
  const SharedStore store;
  Sidecar node({"--size", "8MiB"});
  Client(node.dir()).store(kPrefix, kKiB);
  node.flags = store.flags();
  node.restart();
  ASSERT_TRUE(eventually([&] { return node.stat("object_store_objects") == kPrefix.size(); }));
  node.restart();
  ASSERT_TRUE(SharedStore::has_written(node));
  EXPECT_EQ(node.stat("object_store_bytes_written"), 0);
  EXPECT_TRUE(holds_patterns(StoreNode(store).client.lock(kPrefix), kPrefix, kKiB));
}

TEST(ObjectStore, KeepsLayoutsApartAndHasNothingThatExpiresAndTakesNewBytes) {
  const SharedStore store;
  {
    StoreNode node(store);
    node.client.store({"key"}, kKiB);
    check(node.client.use("shaped", "fp8"));
    node.client.store({"key"}, kKiB);
    check(node.client.use("expiring"));
    check(kvs_set_ttl(node.client.get(), node.client.space(), 3600));
    node.client.store({"key"}, kKiB);
    ASSERT_EQ(node.stop(), 0);
  }
  store.fill({"key"}, 2 * kKiB);
  StoreNode node(store), other(store);
  EXPECT_EQ(node.client.read("key"), pattern("key", 2 * kKiB));
  check(node.client.use("expiring"));
  EXPECT_EQ(node.client.read("key"), std::nullopt);
  check(node.client.use("shaped", "bf16"));
  EXPECT_EQ(node.client.read("key"), std::nullopt);
  check(other.client.use("shaped"));
  EXPECT_EQ(other.client.read("key"), pattern("key", kKiB));
  EXPECT_EQ(other.client.use("shaped", "bf16"), KVS_LAYOUT_MISMATCH);
}

TEST(ObjectStore, GetsNoPrivateKeyAndGivesNothingBackThatWasInvalidated) {
  const SharedStore store;
  const Words keys{"a", "b", "note" KVS_PRIVATE_KEY_ENDING};
  store.fill(keys, kKiB);
  const StoreNode node(store);
  EXPECT_EQ(node.client.lock(keys).hits(), 2);
  node.client.remove({"a"});
  check(kvs_invalidate(node.client.get(), node.client.space(), "chat", &views(keys)[1], 1, nullptr));
  EXPECT_EQ(node.client.lock(keys).hits(), 1);
}

TEST(ObjectStore, BadFlagsAreNamed) {
  const auto start = [](const Words& flags) {
    const Scratch scratch;
    Words words{"env", "-i", program("kvsided"), "--dir", scratch / "dir", "--size", "1MiB"};
    words.insert(words.end(), flags.begin(), flags.end());
    return run(words);
  };
  EXPECT_TRUE(fails(start({"--object-store", "file:///tmp"}), 2, "--object-store-size"));
  EXPECT_TRUE(fails(start({"--object-store", "file:///tmp", "--object-store-size", "1MiB"}), 2, "at least 16 MiB"));
  for (const auto& [url, cause] : {std::pair{"/mnt/shared", "s3://BUCKET/PREFIX or file:///FOLDER"},
                                   {"file://mnt", "three slashes"},
                                   {"s3://", "letters, digits"},
                                   {"s3://bucket/a b", "letters, digits"},
                                   {"s3://bucket/../other", "letters, digits"},
                                   {"s3://bucket", "finds no credentials"}}) {
    EXPECT_TRUE(fails(start({"--object-store", url, "--object-store-size", "1GiB"}), 2, cause));
  }
}

// ---- Faults ----

TEST(ObjectStoreFault, RandomDamageGivesMissesAndNoWrongByte) {
  const SharedStore store;
  size_t misses = 0, hits = 0;
  for (uint64_t seed = 0; seed < 6; ++seed) {
    const Words keys = numbered(fmt::format("{}-", seed), 64);
    store.fill(keys, 5000, {"--size", "2MiB"});
    for (uint64_t blow = 0; blow < 2; ++blow) damage_one_of(store.files(), 10 * seed + blow);
    const StoreNode node(store);
    // What fails its check only at the read.
    for (uint64_t blow = 2; blow < 5; ++blow) damage_one_of(store.files(), 10 * seed + blow);
    for (const std::string& key : keys) {
      const std::optional<std::string> bytes = node.client.read(key);
      ++(bytes ? hits : misses);
      if (!bytes) node.client.store({key}, 5000);
      ASSERT_EQ(bytes.value_or(pattern(key, 5000)), pattern(key, 5000));
    }
    EXPECT_TRUE(holds_patterns(node.client.lock(keys), keys, 5000));
  }
  EXPECT_GT(misses, 5);
  EXPECT_GT(hits, 100);
}

TEST(ObjectStoreFault, ADamagedObjectIsWrittenAgainOnceItIsStoredAgain) {
  const SharedStore store;
  store.fill(kPrefix, kKiB);
  std::fstream(store.files().at(0), std::ios::in | std::ios::out).seekp(-1, std::ios::end).put('!');
  StoreNode node(store);
  const kvs_lock_result result = node.client.lock(kPrefix).result();
  EXPECT_EQ(result.hits, 63);
  EXPECT_EQ(result.shortfall, KVS_CORRUPT);
  EXPECT_EQ(node.stat("object_store_damaged"), 1);
  node.client.store({kPrefix.back()}, kKiB);
  ASSERT_EQ(node.stop(), 0);
  EXPECT_TRUE(holds_patterns(StoreNode(store).client.lock(kPrefix), kPrefix, kKiB));
}

TEST(ObjectStoreFault, AHungReadHoldsNothingAndIsGivenUpBeforeTheLocksDeadline) {
  const SharedStore store;
  store.fill(kPrefix, kKiB);
  StoreNode node(store);
  {
    const Hang hang(store.files().at(0));
    EXPECT_EQ(node.client.lock(kPrefix, 0, 50).result().shortfall, KVS_TIMEOUT);
    EXPECT_TRUE(settles(node));
    EXPECT_EQ(node.client.lock(kPrefix, 0, 600'000).result().shortfall, KVS_PEER_FAILED);
    EXPECT_TRUE(contains(node.client.report("stats"), "no answer"));
    EXPECT_EQ(node.stop(), 0);
  }
  node.start();
  EXPECT_TRUE(eventually([&] { return node.client.lock(kPrefix).hits() == kPrefix.size(); }));
}

TEST(ObjectStoreFault, AFolderThatHasGoneKeepsNothingFromEvictionAndGetsTheBacklogLater) {
  const SharedStore store;
  const StoreNode node(store);
  std::filesystem::remove_all(store.scratch / "");
  node.client.store(kPrefix, 64 * kKiB);
  ASSERT_TRUE(eventually([&] { return node.stat("object_store_errors") != 0 && node.stat("bytes_held") == 0; }));
  EXPECT_TRUE(contains(node.process().err(), "No such file"));
  std::filesystem::create_directory(store.scratch / "");
  ASSERT_TRUE(SharedStore::has_written(node));
  EXPECT_TRUE(holds_patterns(StoreNode(store).client.lock(kPrefix), kPrefix, 64 * kKiB));
}

TEST(ObjectStoreFault, AFolderThatAnyoneCanWriteToIsNotUsedWithoutAKey) {
  const SharedStore store;
  store.fill(kPrefix, kKiB);
  EXPECT_EQ(std::filesystem::status(store.dir()).permissions(), std::filesystem::perms::owner_all);
  std::filesystem::permissions(store.dir(), std::filesystem::perms::all);
  const Sidecar node(store.flags());
  ASSERT_TRUE(eventually([&] { return report(node, "stats").at("object_store_state") == "away"; }));
  EXPECT_EQ(Client(node.dir()).lock(kPrefix).result().shortfall, KVS_TIMEOUT);
  EXPECT_TRUE(contains(node.process().err(), "can write to it"));
}

TEST(ObjectStoreFault, AStopBeforeTheIndexesAreReadSaysThatNothingWasUploaded) {
  const SharedStore store;
  Words flags = store.flags();
  std::ranges::replace(flags, "file://" + store.scratch / "", "file://" + store.scratch / "absent");
  Sidecar node(flags);
  Client(node.dir()).store(kPrefix, kKiB);
  EXPECT_EQ(node.stop(), 0);
  EXPECT_TRUE(contains(node.process().err(), "it may lack all 64 objects")) << node.process().err();
}

}  // namespace
}  // namespace kvside::test

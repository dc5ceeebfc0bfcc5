// What engines do to one sidecar, and what must come of it: identity, races between writers, and room.
#include <latch>
#include <thread>

#include "support/harness.h"

namespace kvside::test {
namespace {

class OneNode : public testing::Test {
 protected:
  static constexpr size_t kBlock = 64 * kKiB, kBlocks = 32;

  Sidecar sidecar_{{"--size", "2MiB"}};
  Client one_{sidecar_.dir()}, other_{sidecar_.dir()};
};

TEST_F(OneNode, AnotherDtypeOfTheSameSizeNeverHits) {
  check(other_.use("model", "fp16"));
  check(one_.use("model"));
  one_.flush();
  check(one_.use("model", "bf16"));
  one_.store({"k"}, kBlock);

  // The other's handle is older than the layout, so each call has to notice.
  const std::vector keys{as_bytes("k")};
  const kvs_query query = other_.query(keys);
  size_t hits = 0;
  kvs_id lease = 0;
  EXPECT_EQ(kvs_lookup(other_.get(), &query, &hits, nullptr), KVS_LAYOUT_MISMATCH);
  EXPECT_EQ(kvs_lock(other_.get(), &query, &lease), KVS_LAYOUT_MISMATCH);
  EXPECT_EQ(other_.put({"new"}, {"bytes"}), KVS_LAYOUT_MISMATCH);
  sidecar_.restart();
  EXPECT_EQ(other_.use("model", "fp16"), KVS_LAYOUT_MISMATCH);
  EXPECT_TRUE(contains(kvs_last_error(), R"("bf16", not "fp16")"));
  check(other_.use("model"));
  EXPECT_EQ(other_.read("k"), pattern("k", kBlock));
}

TEST_F(OneNode, AnotherTenantMissesByEveryPath) {
  check(one_.use("model salt=a"));
  check(other_.use("model salt=b"));
  one_.store({"k"}, kBlock);
  for (const uint32_t flags : {0U, KVS_QUERY_EACH}) {
    EXPECT_EQ(other_.lookup({"k"}, flags), 0);
    EXPECT_EQ(other_.lock({"k"}, flags).hits(), 0);
  }
  EXPECT_EQ(kvctl(sidecar_, {"-n", "model salt=b", "get", "k"}).status, 1);
  EXPECT_TRUE(other_.list().empty());
  EXPECT_EQ(other_.remove({"k"}), 0);
  EXPECT_EQ(other_.flush(), 0);
  check(other_.put({"k"}, {"its own"}));
  EXPECT_EQ(other_.read("k"), "its own");
  EXPECT_EQ(one_.read("k"), pattern("k", kBlock));
}

TEST_F(OneNode, AFlushTakesWhatIsLockedAndWhatIsHalfWritten) {
  one_.store({"locked"}, kBlock);
  Lease lease = one_.lock({"locked"});
  const rig::Reservation half = one_.reserve({"half"}, kBlock);
  EXPECT_EQ(other_.flush(), 1);
  EXPECT_EQ(one_.lookup({"locked", "half"}, KVS_QUERY_EACH), 0);
  EXPECT_EQ(one_.stat("bytes_retiring"), kBlock);

  churn(sidecar_, kBlock);
  EXPECT_EQ(kvs_commit(one_.get(), half.id, nullptr), KVS_STALE);
  EXPECT_EQ(one_.lookup({"locked", "half"}, KVS_QUERY_EACH), 0);
  check(other_.put({"locked"}, {"new weights"}));
  EXPECT_TRUE(holds_patterns(lease, {"locked"}, kBlock));
  check(lease.unlock());
  EXPECT_EQ(one_.read("locked"), "new weights");
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(OneNode, ALockForAllRanksHasOneLengthAndNoSurplus) {
  constexpr size_t kRanks = 4;
  const Words keys = numbered("k", 6);
  std::vector<Client> ranks;
  std::vector<kvs_namespace*> spaces;
  for (const std::string& name : numbered("rank", kRanks)) {
    Client& rank = ranks.emplace_back(sidecar_.dir());
    check(rank.use(name));
    rank.store(keys, kKiB * ranks.size());
    spaces.push_back(rank.space());
  }
  ASSERT_EQ(ranks[2].remove({"k3"}), 1);

  const std::vector names = views(keys);
  const kvs_query query{sizeof query, 0, spaces.data(), kRanks, names.data(), names.size()};
  kvs_id id = 0;
  check(kvs_lock(one_.get(), &query, &id));
  const Lease lease(one_.get(), id);
  EXPECT_EQ(lease.hits(), 3);
  ASSERT_EQ(lease.result().key_count, 3);
  for (size_t i = 0; i < 3 * kRanks; ++i) EXPECT_EQ(lease.bytes(i), pattern(keys[i / kRanks], kKiB * (i % kRanks + 1)));
  EXPECT_EQ(one_.stat("bytes_held"), 3 * kKiB * (1 + 2 + 3 + 4));
}

TEST_F(OneNode, OfTwoWritersOfOneKeyTheFirstToCommitWinsWhole) {
  const rig::Reservation first = one_.reserve({"k"}, kBlock);
  const rig::Reservation second = other_.reserve({"k"}, kBlock);
  pattern("first", kBlock).copy(static_cast<char*>(first.slots[0].data), kBlock);
  pattern("second", kBlock).copy(static_cast<char*>(second.slots[0].data), kBlock);
  kvs_status status = KVS_SYSTEM;
  EXPECT_EQ(kvs_commit(other_.get(), second.id, &status), KVS_OK);
  EXPECT_EQ(status, KVS_OK);
  EXPECT_EQ(kvs_commit(one_.get(), first.id, &status), KVS_OK);
  EXPECT_EQ(status, KVS_EXISTS);
  EXPECT_EQ(kvs_commit(other_.get(), second.id, &status), KVS_NOT_FOUND);
  EXPECT_EQ(one_.read("k"), pattern("second", kBlock));
  EXPECT_EQ(one_.stat("bytes_free"), (kBlocks - 1) * kBlock);
}

TEST_F(OneNode, AWriterThatStallsKeepsNobodyFromItsKey) {
  const rig::Reservation stalled = one_.reserve({"k"}, kBlock);
  other_.store({"k"}, kBlock);
  std::memset(stalled.slots[0].data, 'x', kBlock);
  EXPECT_EQ(other_.read("k"), pattern("k", kBlock));
  EXPECT_EQ(other_.stat("bytes_reserved"), kBlock);
}

TEST_F(OneNode, EightWritersOfOneKeyLeaveOneCopy) {
  constexpr size_t kWriters = 8;
  std::array<kvs_status, kWriters> statuses{};
  std::latch start(kWriters);
  std::vector<std::jthread> writers;
  for (size_t i = 0; i < kWriters; ++i) {
    writers.emplace_back([&, i, client = Client(sidecar_.dir())] {
      const std::string value = pattern(std::to_string(i), kBlock);
      const kvs_bytes key = as_bytes("k");
      const kvs_bytes bytes = as_bytes(value);
      const kvs_batch batch = client.batch({&key, 1});
      start.arrive_and_wait();
      EXPECT_EQ(kvs_put(client.get(), &batch, &bytes, &statuses[i]), KVS_OK);
    });
  }
  writers.clear();
  ASSERT_EQ(std::ranges::count(statuses, KVS_EXISTS), kWriters - 1);
  EXPECT_EQ(one_.read("k"), pattern(std::to_string(std::ranges::find(statuses, KVS_OK) - statuses.begin()), kBlock));
  EXPECT_EQ(one_.stat("bytes_free"), (kBlocks - 1) * kBlock);
}

TEST_F(OneNode, ASecondUnlockLeavesAnotherReadersLease) {
  one_.store({"k"}, kBlock);
  const Lease mine = one_.lock({"k"});
  const Lease theirs = other_.lock({"k"});
  EXPECT_EQ(kvs_unlock(one_.get(), mine.id()), KVS_OK);
  EXPECT_EQ(kvs_unlock(one_.get(), mine.id()), KVS_NOT_FOUND);
  churn(sidecar_, kBlock);
  EXPECT_TRUE(holds_patterns(theirs, {"k"}, kBlock));
  EXPECT_EQ(one_.lookup({"k"}), 1);
}

TEST_F(OneNode, WithAllLockedThereIsNoRoomUntilAnUnlock) {
  const Words keys = numbered("k", kBlocks);
  one_.store(keys, kBlock);
  Lease lease = one_.lock(keys);
  EXPECT_EQ(other_.put({"more"}, {"x"}), KVS_NO_ROOM);
  EXPECT_TRUE(contains(kvs_last_error(), "no room"));
  EXPECT_TRUE(holds_patterns(other_.lock(keys), keys, kBlock));
  EXPECT_EQ(other_.stat("reservations"), 0);
  check(lease.unlock());
  EXPECT_EQ(other_.put({"more"}, {"x"}), KVS_OK);
}

class OneLongChain : public OneNode {
 protected:
  // In batches of four. Returns the status of the last.
  kvs_status store_chain(size_t length) {
    kvs_status status = KVS_OK;
    for (size_t first = 0; first < length; first += 4) {
      const Words keys = numbered("k", std::min<size_t>(4, length - first), first);
      status = one_.put(keys, Words(keys.size(), pattern("", kBlock)), first == 0 ? "" : fmt::format("k{}", first - 1));
    }
    return status;
  }
};

TEST_F(OneLongChain, KeepsItsPrefixWhenItOverfillsTheArena) {
  EXPECT_EQ(store_chain(kBlocks + 3), KVS_NO_ROOM);
  EXPECT_EQ(one_.lookup(numbered("k", kBlocks + 3)), kBlocks);
}

TEST_F(OneLongChain, LosesItsTailToOtherObjects) {
  check(store_chain(kBlocks));
  other_.store(numbered("other", 5), kBlock);
  EXPECT_EQ(one_.lookup(numbered("k", kBlocks)), kBlocks - 5);
}

TEST_F(OneNode, CountsTenAskedAndThreeHit) {
  one_.store(numbered("k", 3), kBlock);
  EXPECT_TRUE(holds_patterns(one_.lock(numbered("k", 10)), numbered("k", 3), kBlock));
  EXPECT_EQ(one_.stat("keys_asked"), 10);
  EXPECT_EQ(one_.stat("keys_hit"), 3);
}

TEST(Room, RetriesOfAPutThatCannotFitLeaveTheCacheAlone) {
  const Sidecar sidecar({"--size", "4MiB"});
  const Client client(sidecar.dir());
  Words scattered;
  for (size_t first = 0; first < 1024; first += 64) {
    client.store(numbered("k", 64, first), 4 * kKiB);
    scattered.push_back(fmt::format("k{}", first));
  }
  const std::string large = pattern("large", 256 * kKiB);
  {
    const Lease held = client.lock(scattered, KVS_QUERY_EACH);
    for (int attempt = 0; attempt < 16; ++attempt) ASSERT_EQ(client.put({"large"}, {large}), KVS_NO_ROOM);
    EXPECT_GE(client.stat("objects"), 1024 - 64 - 16 - 16) << "its size, the slack, and one for each retry";
  }
  EXPECT_EQ(client.put({"large"}, {large}), KVS_OK);
}

TEST(Room, ALargeObjectAmongSmallOnesEvictsLittle) {
  constexpr size_t kSmall = 64 * kKiB, kCount = 4096;
  Sidecar sidecar({"--size", "256MiB"});
  const Client client(sidecar.dir());
  const auto fill = [&](const Words& keys) {
    for (const std::string& key : keys) client.store({key}, kSmall);
  };
  fill(numbered("k", kCount));
  // Reads in a scattered order, so that the next victims are far from each other.
  for (size_t first = 0; first < kCount; first += 64) {
    Words keys;
    for (size_t i = first; i < first + 64; ++i) keys.push_back(fmt::format("k{}", i * 2731 % kCount));
    ASSERT_EQ(client.lock(keys, KVS_QUERY_EACH).hits(), keys.size());
  }
  for (size_t first = 0; first < kCount / 4; first += 16) fill(numbered("new", 16, first));

  const uint64_t before = client.stat("bytes_evicted");
  client.store({"large"}, 32 * kMiB);
  EXPECT_LE(client.stat("bytes_evicted") - before, 37 * kMiB);
  EXPECT_GT(client.stat("bytes_moved"), 16 * kMiB);
  EXPECT_TRUE(holds_patterns(client.lock({"large"}), {"large"}, 32 * kMiB));

  // What has moved is whole, also after a restart.
  const uint64_t objects = client.stat("objects");
  sidecar.restart();
  uint64_t whole = 1;
  for (const Words& keys : {numbered("k", kCount), numbered("new", kCount / 4)}) {
    for (const std::string& key : keys) whole += holds_patterns(client.lock({key}), {key}, kSmall) ? 1 : 0;
  }
  EXPECT_EQ(whole, objects);
}

TEST(Read, CopiesOnSeveralThreadsSkipsMissesAndNamesABadObject) {
  constexpr size_t kSize = 3 * kMiB + 5;
  const Sidecar sidecar({"--size", "16MiB"});
  const Client client(sidecar.dir());
  client.store({"a", "c", "d"}, kSize);
  const Lease lease = client.lock({"a", "b", "c", "d"}, KVS_QUERY_EACH);
  std::vector<kvs_object> objects(lease.result().objects, lease.result().objects + 4);
  std::string all(3 * kSize + 2, '.');
  const std::array<void*, 4> targets{&all[1], nullptr, &all[1 + kSize], &all[1 + 2 * kSize]};
  check(kvs_read(client.get(), objects.data(), 4, targets.data()));
  EXPECT_TRUE(all == "." + pattern("a", kSize) + pattern("c", kSize) + pattern("d", kSize) + ".");

  objects[2].data = objects[3].data;
  EXPECT_EQ(kvs_read(client.get(), objects.data(), 4, targets.data()), KVS_CORRUPT);
  EXPECT_TRUE(contains(kvs_last_error(), "object 2"));
}

}  // namespace
}  // namespace kvside::test

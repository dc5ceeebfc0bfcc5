// What the next sidecar makes of a directory, and how live clients get on with it.
#include <future>

#include "shm/files.h"
#include "shm/format.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

class RestartTest : public testing::Test {
 protected:
  static constexpr size_t kBlock = 64 * kKiB;

  RestartTest() { client_.store(keys_, kBlock); }

  // Stops the sidecar, so that a test can change its records.
  Mapping stop_and_map() {
    sidecar_.stop(SIGKILL);
    return {open_file(sidecar_.dir() + "/records", O_RDWR), Access::kWrite};
  }

  // The start fails with one line, which names the cause and the remedy.
  void expect_refusal(const std::string& cause) {
    sidecar_.launch();
    ASSERT_FALSE(sidecar_.await());
    EXPECT_NE(sidecar_.process().wait(), 0);
    const std::string error = sidecar_.process().err();
    EXPECT_TRUE(contains(error, cause));
    EXPECT_TRUE(contains(error, "--wipe"));
    EXPECT_EQ(std::ranges::count(error, '\n'), 1) << error;
  }

  void expect_all_kept() { EXPECT_TRUE(holds_patterns(client_.lock(keys_), keys_, kBlock)); }

  void expect_wipe_helps() {
    sidecar_.start({"--wipe"});
    EXPECT_EQ(client_.lookup(keys_, KVS_QUERY_EACH), 0);
    client_.store({"new"}, kBlock);
    EXPECT_EQ(client_.stat("objects"), 1);
  }

  const Words keys_ = numbered("k", 8);
  Sidecar sidecar_{{"--size", "1MiB"}};
  Client client_{sidecar_.dir()};
};

TEST_F(RestartTest, APointerUnderALeaseOutlivesAKillAndChurn) {
  Lease lease = client_.lock(keys_);
  const std::string_view first = *lease.bytes(0);
  sidecar_.restart();
  churn(sidecar_, kBlock);
  EXPECT_TRUE(first == pattern("k0", kBlock));
  EXPECT_TRUE(holds_patterns(lease, keys_, kBlock));
  EXPECT_EQ(lease.unlock(), KVS_OK);
  expect_all_kept();
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(RestartTest, AReservationCarriesOn) {
  const rig::Reservation made = client_.reserve({"late"}, kBlock);
  pattern("late", kBlock).copy(static_cast<char*>(made.slots[0].data), kBlock);
  sidecar_.restart();
  churn(sidecar_, kBlock);
  EXPECT_EQ(client_.lookup({"late"}), 0);
  EXPECT_EQ(kvs_commit(client_.get(), made.id, nullptr), KVS_OK);
  EXPECT_EQ(client_.read("late"), pattern("late", kBlock));
}

TEST_F(RestartTest, ACleanStopKeepsTheCacheAndSaysHowToFreeIt) {
  EXPECT_EQ(sidecar_.stop(), 0);
  EXPECT_TRUE(contains(sidecar_.process().err(), "--free"));
  sidecar_.start();
  expect_all_kept();
  EXPECT_EQ(sidecar_.stop(SIGINT), 0);
  EXPECT_EQ(run({program("kvsided"), "--dir", sidecar_.dir(), "--free"}).status, 0);
  for (const auto& file : std::filesystem::directory_iterator(sidecar_.dir())) EXPECT_EQ(file.file_size(), 0) << file;
}

TEST_F(RestartTest, TailsStillGoFirst) {
  client_.store(numbered("k", 8, 8), kBlock, "k7");
  sidecar_.restart();
  client_.store(numbered("other", 3), kBlock);
  EXPECT_EQ(client_.lookup(numbered("k", 16)), 13);
}

TEST_F(RestartTest, CallsInBetweenWaitOrFailClearlyAtTheirDeadline) {
  const Client hasty(sidecar_.dir(), 1000);
  sidecar_.stop(SIGKILL);
  auto patient = std::async([&] { expect_all_kept(); });
  const Time start = Clock::now();
  EXPECT_EQ(hasty.put({"lost"}, {"x"}), KVS_TIMEOUT);
  EXPECT_GE(Clock::now() - start, Millis(1000));
  EXPECT_TRUE(contains(kvs_last_error(), sidecar_.dir()));
  EXPECT_TRUE(contains(kvs_last_error(), "check that kvsided runs"));
  sidecar_.start();
  patient.get();
  EXPECT_TRUE(eventually([&] { return kvs_ping(hasty.get()) == KVS_OK; }));
  EXPECT_EQ(client_.lookup({"lost"}), 0);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(RestartTest, ALargerSizeKeepsEverything) {
  const Lease lease = client_.lock({"k0"});
  sidecar_.flags = {"--size", "4MiB"};
  sidecar_.restart();
  client_.store({"large"}, 4 * kMiB - keys_.size() * kBlock);
  EXPECT_TRUE(holds_patterns(client_.lock({"large"}), {"large"}, 4 * kMiB - keys_.size() * kBlock));
  EXPECT_TRUE(holds_patterns(lease, {"k0"}, kBlock));
  expect_all_kept();
}

TEST_F(RestartTest, ALowerMaxObjectsIsReachedByEviction) {
  sidecar_.restart({"--max-objects", "3"});
  expect_all_kept();
  churn(sidecar_, kBlock);
  EXPECT_EQ(client_.stat("objects"), 3);
}

TEST_F(RestartTest, AnUnknownVersionIsRefused) {
  stop_and_map().at<RecordsHeader>(0)->version = 99;
  expect_refusal("format version 99, and this kvside reads version 1");
  expect_wipe_helps();
}

TEST_F(RestartTest, ADamagedHeaderIsRefused) {
  const Mapping records = stop_and_map();
  for (const size_t at :
       {offsetof(RecordsHeader, magic), offsetof(RecordsHeader, seal), offsetof(RecordsHeader, arena_id),
        offsetof(RecordsHeader, arena_units), offsetof(RecordsHeader, namespace_count),
        offsetof(RecordsHeader, hold_count), offsetof(RecordsHeader, object_count)}) {
    SCOPED_TRACE(at);
    records.data()[at] ^= 1;
    expect_refusal("header is damaged");
    records.data()[at] ^= 1;
  }
  records.data()[0] ^= 1;
  expect_wipe_helps();
}

TEST_F(RestartTest, AMissingArenaIsRefused) {
  sidecar_.stop();
  std::filesystem::remove(sidecar_.dir() + "/arena");
  expect_refusal("arena is missing");
  expect_wipe_helps();
}

TEST_F(RestartTest, DamagedObjectRecordsAreDroppedAndCounted) {
  const Mapping records = stop_and_map();
  const std::span objects(records.at<ObjectRecord>(kObjectsOffset), keys_.size() + 1);
  const auto record = [&](std::string_view key) { return std::ranges::find(objects, key, &ObjectRecord::key); };
  record("k1")->offset += kBlock;
  record("k2")->size -= 1;
  record("k3")->state = State{0x54};
  record("k4")->space += 1;
  record("k5")->key_bytes[1] = '9';
  sidecar_.start();
  EXPECT_TRUE(contains(sidecar_.process().err(), "dropped 5 damaged records"));
  EXPECT_EQ(client_.stat("damaged_records"), 5);
  EXPECT_EQ(client_.list(), (Words{"k0", "k6", "k7"}));
  EXPECT_TRUE(holds_patterns(client_.lock({"k0", "k6", "k7"}), {"k0", "k6", "k7"}, kBlock));
  EXPECT_TRUE(settles(sidecar_));
  sidecar_.restart();
  EXPECT_EQ(client_.stat("damaged_records"), 0);
}

TEST_F(RestartTest, ADamagedNamespaceTakesOnlyItsOwnObjects) {
  Client other(sidecar_.dir());
  check(other.use("other"));
  other.store({"a", "b"}, kBlock);
  const Mapping records = stop_and_map();
  const std::span spaces(records.at<NamespaceRecord>(kNamespacesOffset), 3);
  std::ranges::find(spaces, "other", &NamespaceRecord::name)->name_bytes[0] = 'O';
  sidecar_.start();
  EXPECT_EQ(client_.stat("damaged_records"), 3);
  EXPECT_EQ(other.lookup({"a", "b"}, KVS_QUERY_EACH), 0);
  expect_all_kept();
}

TEST_F(RestartTest, ADamagedHoldIsDroppedAndItsClientCarriesOn) {
  Lease lease = client_.lock(keys_);
  const Mapping records = stop_and_map();
  const std::span holds(records.at<HoldRecord>(kHoldsOffset), 3);
  std::ranges::find(holds, State::kLive, &HoldRecord::state)->description.size += 1;
  sidecar_.start();
  EXPECT_EQ(client_.stat("damaged_records"), 1);
  EXPECT_TRUE(settles(sidecar_));
  EXPECT_EQ(lease.unlock(), KVS_OK);
  expect_all_kept();
}

TEST_F(RestartTest, AWipeLeavesOldPointersInTheOldArena) {
  Lease lease = client_.lock(keys_);
  const rig::Reservation old = client_.reserve({"old"}, kBlock);
  sidecar_.restart({"--wipe"});
  EXPECT_EQ(client_.lookup(keys_), 0);
  const Words fresh = numbered("fresh", 16);
  client_.store(fresh, kBlock);

  std::memset(old.slots[0].data, 'x', kBlock);
  EXPECT_EQ(kvs_commit(client_.get(), old.id, nullptr), KVS_STALE);
  EXPECT_TRUE(holds_patterns(lease, keys_, kBlock));
  const Lease fresh_lease = client_.lock(fresh);
  EXPECT_EQ(lease.unlock(), KVS_OK);
  EXPECT_TRUE(holds_patterns(fresh_lease, fresh, kBlock));
  EXPECT_EQ(client_.stat("bytes_held"), kMiB);
}

TEST_F(RestartTest, AClientFollowsADirectoryThatWasRemovedAndMadeAgain) {
  sidecar_.stop();
  std::filesystem::remove_all(sidecar_.dir());
  sidecar_.start();
  EXPECT_TRUE(eventually([&] { return client_.lookup(keys_) == 0; }));
  client_.store({"new"}, kBlock);
  const Lease lease = client_.lock({"new"});
  EXPECT_EQ(client_.stat("leases"), 1);
}

TEST_F(RestartTest, ASecondSidecarOnTheDirectoryIsRefused) {
  for (const char* flag : {"--size=2MiB", "--free"}) {
    const Outcome second = run({program("kvsided"), "--dir", sidecar_.dir(), flag, "--wipe", "--lock-wait", "0.05"});
    EXPECT_EQ(second.status, 1);
    EXPECT_TRUE(contains(second.err, "another kvsided"));
  }
  EXPECT_EQ(sidecar_.stat("pid"), sidecar_.process().pid());
  expect_all_kept();
}

}  // namespace
}  // namespace kvside::test

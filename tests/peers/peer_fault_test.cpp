// Peers that freeze, die, restart and stop answering, at chosen points of a pull.
#include <sys/shm.h>

#include <future>
#include <nlohmann/json.hpp>

#include "payload/wire.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

// One fragment each, so a fault after n fragments comes after n objects.
constexpr size_t kBlock = payload::kFragmentBytes;

class PeerFaultTest : public testing::Test {
 protected:
  PeerFaultTest() {
    there_.store(keys_, kBlock);
    there_.store({"first"}, kKiB);
    EXPECT_TRUE(here_.read("first"));
    // If a test killed the near side before its unlock had left, that lease would last a minute.
    EXPECT_TRUE(settles(far_));
  }

  // For the tests that wait for the near side to give up on a peer. They must bear with it giving up too soon.
  void become_impatient() {
    near_.flags.back() = "0.3";
    near_.restart();
    there_.store({"second"}, kKiB);
    ASSERT_TRUE(pulls({"second"}, kKiB));
  }
  bool pulls(const Words& keys, size_t size) {
    return eventually([&] { return holds_patterns(here_.lock(keys), keys, size); });
  }
  std::string link_state() { return report(near_, "peers").at("peers").at(0).at("state"); }

  const Words keys_ = numbered("k", 8);
  Port near_port_, far_port_;
  Faults near_faults_, far_faults_;
  Sidecar far_{patient_peer_flags("8MiB", far_port_, {}), Sidecar::Start::kNow, far_faults_.command()};
  Sidecar near_{orderly_peer_flags("16MiB", near_port_, {&far_port_}), Sidecar::Start::kNow, near_faults_.command()};
  Client here_{near_.dir()}, there_{far_.dir()};
};

TEST_F(PeerFaultTest, ASourceKilledAfterThreeBlocksLeavesThreeWholeOnes) {
  far_faults_.arm("serve.fragment", Fault::kFail, 3, 5);
  {
    const Lease lease = here_.lock(keys_);
    kvs_lock_result result{.struct_size = sizeof result};
    ASSERT_EQ(kvs_result(here_.get(), lease.id(), 3, 20000, &result), KVS_RUNNING);
    far_.stop(SIGKILL);
    EXPECT_TRUE(holds_patterns(lease, numbered("k", 3), kBlock));
    EXPECT_EQ(lease.result().shortfall, KVS_PEER_FAILED);
  }
  EXPECT_EQ(here_.lookup(keys_, KVS_QUERY_EACH), 3);
  EXPECT_TRUE(settles(near_));
}

TEST_F(PeerFaultTest, ATransferThatResumesAfterItsTimeoutChangesNoObject) {
  far_faults_.arm("serve.fragment", Fault::kFreeze, 2);
  {
    const Lease lease = here_.lock(keys_, 0, 2000);
    ASSERT_TRUE(far_faults_.await("serve.fragment"));
    EXPECT_LE(lease.hits(), 2);
    EXPECT_EQ(lease.result().shortfall, KVS_TIMEOUT);
  }
  ASSERT_TRUE(settles(near_));
  check(kvs_flush(here_.get(), here_.space(), nullptr));
  const Words fresh = numbered("fresh", 32);
  here_.store(fresh, kBlock);
  const Lease all = here_.lock(fresh);

  far_.process().thaw();
  EXPECT_TRUE(settles(far_));
  EXPECT_TRUE(holds_patterns(all, fresh, kBlock));
  const std::array<size_t, 1> last{31};
  check(kvs_unlock_keys(here_.get(), all.id(), last.data(), 1));
  ASSERT_TRUE(pulls({"k7"}, kBlock));  // On the same connection, so behind all that was late.
  for (size_t i = 0; i < 31; ++i) EXPECT_TRUE(all.bytes(i) == pattern(fresh[i], kBlock)) << i;
}

TEST_F(PeerFaultTest, ALostFragmentNeverShiftsTheRest) {
  near_faults_.arm("read.fragment", Fault::kFail, 2);
  {
    const Lease lease = here_.lock(keys_);
    EXPECT_TRUE(holds_patterns(lease, numbered("k", 2), kBlock));
    EXPECT_NE(lease.result().shortfall, KVS_OK);
  }
  EXPECT_TRUE(pulls(keys_, kBlock));
  EXPECT_TRUE(settles(near_));
}

TEST_F(PeerFaultTest, AFlushEndsAPullInFlightAndSparesWhatIsHeld) {
  far_faults_.arm("serve.fragment", Fault::kFreeze);
  const Lease held = here_.lock({"first"});
  const rig::Reservation half = here_.reserve({"half"}, kKiB);
  {
    const Lease pulling = here_.lock(keys_);
    ASSERT_TRUE(far_faults_.await("serve.fragment"));
    far_.process().await_stop();
    check(kvs_flush(here_.get(), here_.space(), nullptr));
    far_.process().thaw();
    EXPECT_EQ(pulling.hits(), 0);
    EXPECT_EQ(pulling.result().shortfall, KVS_STALE);
  }
  EXPECT_EQ(kvs_commit(here_.get(), half.id, nullptr), KVS_STALE);
  EXPECT_EQ(here_.lookup({"first", "half", "k0", "k7"}, KVS_QUERY_EACH), 0);
  EXPECT_EQ(here_.stat("objects"), 0);
  EXPECT_TRUE(holds_patterns(held, {"first"}, kKiB));
}

TEST_F(PeerFaultTest, AnUnlockDuringAPullLeavesNothingOnEitherSide) {
  far_faults_.arm("serve.fragment", Fault::kFreeze, 1);
  Lease lease = here_.lock(keys_);
  ASSERT_TRUE(far_faults_.await("serve.fragment"));
  far_.process().await_stop();
  check(lease.unlock());
  EXPECT_TRUE(settles(near_));
  far_.process().thaw();
  EXPECT_TRUE(settles(far_));
  EXPECT_TRUE(holds_patterns(here_.lock(keys_), keys_, kBlock));
}

TEST_F(PeerFaultTest, ALockThatWaitedOnACancelledPullDoesItsOwn) {
  far_faults_.arm("serve.fragment", Fault::kFail, 0, 8);
  Lease first = here_.lock(keys_);
  ASSERT_TRUE(eventually([&] { return far_faults_.fired("serve.fragment") == 8; }));
  const Lease second = here_.lock(keys_);
  ASSERT_TRUE(eventually([&] { return there_.stat("leases") == 2; }));
  check(first.unlock());
  EXPECT_TRUE(holds_patterns(second, keys_, kBlock));
}

TEST_F(PeerFaultTest, APeerRestartedWithOtherContentsGivesThoseOrAMiss) {
  far_.restart({"--wipe"});
  const Client after(far_.dir());
  const std::string other = pattern("other", kBlock);
  check(after.put({"k5", "k0"}, {pattern("k5", kBlock), other}));
  EXPECT_TRUE(eventually([&] {
    const std::optional<std::string> bytes = here_.read("k0");
    EXPECT_TRUE(!bytes || bytes == other);
    return bytes.has_value();
  }));
  EXPECT_EQ(here_.read("k1"), std::nullopt);
  EXPECT_EQ(report(near_, "peers").at("peers").at(0).at("incarnation"), report(far_, "stats").at("incarnation"));
}

TEST_F(PeerFaultTest, APeerThatReportsAHitAndFallsSilentIsSkippedUntilItRecovers) {
  become_impatient();
  here_.store({"k0"}, kBlock);
  far_faults_.arm("serve.asked", Fault::kFreeze);
  ASSERT_TRUE(eventually([&] {
    const Lease lease = here_.lock(keys_);
    EXPECT_TRUE(holds_patterns(lease, {"k0"}, kBlock));
    EXPECT_NE(lease.result().shortfall, KVS_OK);
    return far_faults_.fired("serve.asked") != 0;
  }));
  ASSERT_EQ(link_state(), "silent");
  {
    const Lease skipping = here_.lock(keys_);
    kvs_lock_result result{.struct_size = sizeof result};
    EXPECT_EQ(kvs_result(here_.get(), skipping.id(), KVS_ALL, 0, &result), KVS_OK);
    EXPECT_EQ(result.hits, 1);
    EXPECT_EQ(result.shortfall, KVS_PEER_FAILED);
  }
  far_.process().thaw();
  EXPECT_TRUE(eventually([&] { return link_state() == "up"; }));
  EXPECT_TRUE(pulls(keys_, kBlock));
  EXPECT_TRUE(settles(near_));
  EXPECT_TRUE(settles(far_));
}

TEST_F(PeerFaultTest, LocalRequestsAreServedWhileALockWaitsOnAFrozenPeer) {
  far_.process().freeze();
  const Lease waiting = here_.lock(keys_);
  here_.store({"local"}, kKiB);
  EXPECT_TRUE(here_.read("local"));
  kvs_lock_result result{.struct_size = sizeof result};
  EXPECT_EQ(kvs_result(here_.get(), waiting.id(), KVS_ALL, 0, &result), KVS_RUNNING);
  far_.process().thaw();
  EXPECT_TRUE(holds_patterns(waiting, keys_, kBlock));
}

TEST_F(PeerFaultTest, TheLeaseOfADeadReaderExpires) {
  become_impatient();
  near_faults_.arm("pull.reserved", Fault::kFreeze);
  auto locking = std::async(std::launch::async, [&] { return here_.lock(keys_); });
  ASSERT_TRUE(near_faults_.await("pull.reserved"));
  near_.process().await_stop();
  EXPECT_TRUE(settles(far_));

  // The reader was only paused, and comes back to a lease that is gone and to space that holds other bytes.
  churn(far_, kBlock);
  near_.process().thaw();
  const Lease lease = locking.get();
  EXPECT_EQ(lease.hits(), 0);
  EXPECT_NE(lease.result().shortfall, KVS_OK);
}

TEST_F(PeerFaultTest, ARestartDuringAPullKeepsTheLeaseAndEndsItsTask) {
  far_faults_.arm("serve.fragment", Fault::kFail, 3, 5);
  {
    const Lease lease = here_.lock(keys_);
    kvs_lock_result result{.struct_size = sizeof result};
    ASSERT_EQ(kvs_result(here_.get(), lease.id(), 3, 20000, &result), KVS_RUNNING);
    near_.stop(SIGKILL);
    EXPECT_EQ(lease.result().shortfall, KVS_STALE);
    near_.start();
    churn(near_, kBlock);
    EXPECT_TRUE(holds_patterns(lease, numbered("k", 3), kBlock));
  }
  EXPECT_TRUE(settles(near_));
}

TEST_F(PeerFaultTest, ASmallPullComesWithTheReplyToItsLock) {
  if (rig::rdma_device() != nullptr) GTEST_SKIP() << "with RDMA, no payload goes over TCP";
  far_faults_.arm("serve.asked", Fault::kFail, 0, INT64_MAX);
  const Words small = numbered("small", 4), large = numbered("large", 4);
  there_.store(small, 32 * kKiB);
  there_.store(large, 33 * kKiB);
  flip_bit(there_, "small3");
  EXPECT_TRUE(holds_patterns(here_.lock(small), numbered("small", 3), 32 * kKiB));
  EXPECT_EQ(here_.stat("corrupt_pulls"), 1);
  EXPECT_EQ(far_faults_.fired("serve.asked"), 0);
  EXPECT_EQ(here_.lock(large).hits(), 0);
  EXPECT_EQ(far_faults_.fired("serve.asked"), 1);
}

TEST_F(PeerFaultTest, APeerCannotChangeTheCacheAndMustShareAVersion) {
  Wire peer("tcp://" + far_port_.address());
  for (const std::string_view verb : {"reserve", "commit", "remove", "flush", "report"}) {
    const Reply reply = peer.ask({.verb = verb, .id = 1, .session = 7, .namespaces = {as_bytes("default")}});
    EXPECT_EQ(reply.status, KVS_INVALID) << verb;
  }
  EXPECT_EQ(there_.lookup(keys_), 8);

  const Reply refusal = peer.ask({.verb = "hello", .version = 9, .oldest_version = 8});
  EXPECT_EQ(refusal.status, KVS_VERSION_MISMATCH);
  EXPECT_TRUE(contains(std::string(refusal.error), "8"));
  EXPECT_TRUE(contains(std::string(refusal.error), "1"));
  EXPECT_EQ(peer.ask({.verb = "hello", .version = 9, .oldest_version = 1, .transport = "tcp"}).version,
            kProtocolVersion);
  EXPECT_TRUE(
      contains(std::string(peer.ask({.verb = "hello", .version = 1}).error), "cannot exchange bytes with 0.1.0"));
}

TEST(PeerRegistration, LocalClientsAreServedWhileUcxRegistersTheArena) {
  const Port near_port, far_port;
  Faults faults;
  faults.arm("card.register", Fault::kHang, 0, 2);
  const auto with_ucx = [](Words flags) {
    if (rig::rdma_device() == nullptr) flags.emplace_back("--transport=ucx");
    return flags;
  };
  const Sidecar far(with_ucx(patient_peer_flags("4MiB", far_port, {})), Sidecar::Start::kNow, faults.command());
  const Sidecar near(with_ucx(patient_peer_flags("4MiB", near_port, {&far_port})), Sidecar::Start::kNow,
                     faults.command());
  const Client here(near.dir()), there(far.dir());
  there.store({"k"}, kMiB);
  EXPECT_TRUE(there.read("k"));
  const Lease lease = here.lock({"k"});
  ASSERT_TRUE(eventually([&] { return here.stat("bytes_reserved") != 0 && faults.fired("card.register") == 2; }));
  faults.disarm("card.register");
  EXPECT_TRUE(holds_patterns(lease, {"k"}, kMiB));
  EXPECT_EQ(report(near, "peers").at("peers").at(0).at("bytes_pulled_rdma"), kMiB);
}

// Does what a sender does that is killed in mid-message: it takes a place in each of the process's queues for UCX's
// shared memory, and never fills it. A queue is a small segment that begins with the count of its places taken.
size_t jam_ucx_queues(pid_t pid) {
  size_t jammed = 0;
  shmid_ds about{};
  for (int index = shmctl(0, SHM_INFO, &about); index >= 0; --index) {
    const int id = shmctl(index, SHM_STAT, &about);
    if (id < 0 || about.shm_cpid != pid || about.shm_segsz > 64 * kKiB) continue;
    void* queue = shmat(id, nullptr, 0);
    if (reinterpret_cast<intptr_t>(queue) == -1) continue;
    ++*static_cast<std::atomic<uint64_t>*>(queue);
    shmdt(queue);
    ++jammed;
  }
  return jammed;
}

TEST(UcxOverSharedMemory, PullsResumeAfterAKilledSenderHasJammedTheQueuesOfEitherEnd) {
  const Port near_port, far_port;
  const auto with_ucx = [](Words flags) {
    flags.insert(flags.end(), {"--transport", "ucx", "--peer-timeout", "0.3"});
    return flags;
  };
  const Sidecar far(with_ucx(rig::peer_flags("4MiB", far_port, {}))),
      near(with_ucx(rig::peer_flags("4MiB", near_port, {&far_port})));
  const Client here(near.dir()), there(far.dir());
  const auto pulls = [&](const std::string& key) {
    there.store({key}, 64 * kKiB);
    return eventually([&] { return here.read(key) == pattern(key, 64 * kKiB); });
  };
  ASSERT_TRUE(pulls("first"));
  for (const Sidecar* victim : {&far, &near}) {
    ASSERT_NE(jam_ucx_queues(victim->process().pid()), 0);
    EXPECT_TRUE(pulls(std::to_string(victim->process().pid()))) << near.process().err();
  }
}

TEST(PeerSources, APrefixThatTwoPeersHoldComesFromBoth) {
  const std::array<Port, 3> ports;
  const Sidecar first(patient_peer_flags("16MiB", ports[0], {})), second(patient_peer_flags("16MiB", ports[1], {}));
  const Sidecar reader(patient_peer_flags("16MiB", ports[2], {ports.data(), &ports[1]}));
  const Client client(reader.dir());
  const Words keys = numbered("k", 8);
  for (const Sidecar* owner : {&first, &second}) Client(owner->dir()).store(keys, 2 * kMiB);
  ASSERT_EQ(kvctl(reader, {"link", ports[0].address(), ports[1].address()}).status, 0);
  EXPECT_TRUE(eventually([&] {
    client.flush();
    const uint64_t before = first.stat("bytes_served");
    EXPECT_TRUE(holds_patterns(client.lock(keys), keys, 2 * kMiB));
    return first.stat("bytes_served") - before == 8 * kMiB;
  }));
}

}  // namespace
}  // namespace kvside::test

// Clients that pause, fork, exit and are killed.
#include <sys/wait.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "support/harness.h"

namespace kvside::test {
namespace {

// Waits until the child has called raise(SIGSTOP).
testing::AssertionResult pauses(const Process& child) {
  siginfo_t info{};
  waitid(P_PID, child.pid(), &info, WSTOPPED | WEXITED | WNOWAIT);
  if (info.si_code == CLD_STOPPED) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it ended: " << child.err();
}

// These tests keep no client open while they fork, since a sanitizer's locks do not survive a fork among threads.
class SessionTest : public testing::Test {
 protected:
  static constexpr size_t kBlock = 64 * kKiB;

  SessionTest() { Client(sidecar_.dir()).store({"k"}, kBlock); }

  // A child's body. It pauses while it holds "k", and succeeds if the bytes are the same afterwards.
  static int pause_with(const Lease& lease) {
    (void)raise(SIGSTOP);
    return holds_patterns(lease, {"k"}, kBlock) ? 0 : 1;
  }
  Process start_reader() {
    return Process([&] { return pause_with(Client(sidecar_.dir()).lock({"k"})); });
  }

  Sidecar sidecar_{{"--size", "1MiB"}};
};

TEST_F(SessionTest, APausedReaderKeepsItsBytesThroughChurnAndARestart) {
  Process reader = start_reader();
  ASSERT_TRUE(pauses(reader));
  EXPECT_EQ(Client(sidecar_.dir()).remove({"k"}), 1);
  churn(sidecar_, kBlock);
  sidecar_.restart();
  churn(sidecar_, kBlock);
  reader.thaw();
  EXPECT_EQ(reader.wait(), 0);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(SessionTest, AHolderIsNamedWhileItLivesAndHoldsNothingAfterwards) {
  for (const int ending : {SIGCONT, SIGKILL}) {
    Process holder([&]() -> int {
      const Client client(sidecar_.dir());
      _exit(pause_with(client.lock({"k"})));
    });
    ASSERT_TRUE(pauses(holder));
    const std::string table = kvctl(sidecar_, {"leases"}).out;
    EXPECT_TRUE(contains(table, program_invocation_short_name));
    EXPECT_TRUE(contains(table, std::to_string(holder.pid())));
    holder.stop(ending);
    EXPECT_TRUE(settles(sidecar_));
    EXPECT_EQ(report(sidecar_, "sessions")["sessions"].size(), 1) << "only the one that asks";
  }
}

// A report looks for the dead by itself, so this test asks for none.
TEST_F(SessionTest, TheSpaceOfKilledWritersComesBackUnasked) {
  constexpr size_t kSize = 600 * kKiB;
  for (int round = 0; round < 4; ++round) {
    const Process writer([&] {
      const Client client(sidecar_.dir());
      rig::Reservation made;
      if (!eventually([&] { return (made = client.reserve({"half"}, kSize)).status == KVS_OK; })) return 1;
      std::memset(made.slots[0].data, 'x', kSize / 2);
      return raise(SIGSTOP);
    });
    ASSERT_TRUE(pauses(writer));
    EXPECT_EQ(Client(sidecar_.dir()).lock({"half"}).hits(), 0);
  }
  const Client client(sidecar_.dir());
  EXPECT_TRUE(eventually([&] { return client.put({"half"}, {pattern("half", kMiB)}) == KVS_OK; }));
  EXPECT_TRUE(holds_patterns(client.lock({"half"}), {"half"}, kMiB));
}

TEST_F(SessionTest, AClientThatDiesWhileNoSidecarRunsHoldsNothingAtTheNextStart) {
  Process reader = start_reader();
  ASSERT_TRUE(pauses(reader));
  sidecar_.stop(SIGKILL);
  reader.stop(SIGKILL);
  sidecar_.start();
  EXPECT_EQ(sidecar_.stat("leases"), 0);
}

TEST_F(SessionTest, DeathIsSeenAcrossAPidNamespace) {
  Words words{"unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "env"};
  if (const Outcome probe = run(words); probe.status != 0) GTEST_SKIP() << probe.err;
  words.insert(words.end(), {program("kvctl"), "--dir", sidecar_.dir(), "lock", "k", "--", "sleep", "600"});
  Process holder(words);
  ASSERT_TRUE(eventually([&] { return sidecar_.stat("leases") == 1; })) << holder.err();
  churn(sidecar_, kBlock);
  // Out here that number belongs to a process that never ends.
  EXPECT_EQ(report(sidecar_, "leases")["leases"].at(0).at("pid"), 1);
  holder.stop(SIGKILL);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(SessionTest, AForkedChildInheritsNoLeaseAndCanConnectAnew) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer allows no new thread after a fork among threads";
#endif
  Process parent([&] {
    const Client client(sidecar_.dir());
    const Lease lease = client.lock({"k"});
    void* const page = const_cast<char*>(lease.bytes(0)->data());
    if (fork() != 0) return pause();

    const bool is_mapped = msync(page, 1, MS_ASYNC) == 0;
    dprintf(STDOUT_FILENO, "mapped %d, %s, %s;", static_cast<int>(is_mapped), kvs_status_name(kvs_ping(client.get())),
            kvs_status_name(kvs_unlock(client.get(), lease.id())));
    kvs_close(client.get());
    const Client fresh(sidecar_.dir());
    dprintf(STDOUT_FILENO, " %s;", fresh.stat("leases") == 1 ? "held" : "lost");
    const bool is_freed = eventually([&] { return fresh.stat("leases") == 0; });
    dprintf(STDOUT_FILENO, " %s.", is_freed && fresh.read("k") == pattern("k", kBlock) ? "freed" : "leaked");
    _exit(0);
  });
  ASSERT_TRUE(eventually([&] { return std::ranges::count(parent.out(), ';') == 2; })) << parent.err();
  parent.stop(SIGKILL);
  EXPECT_TRUE(eventually([&] { return parent.out().ends_with('.'); }));
  EXPECT_EQ(parent.out(), "mapped 0, forked, forked; held; freed.");
}

TEST_F(SessionTest, AJoinedLeaseOutlivesTheProcessThatLocked) {
  Process first([&] {
    const Client client(sidecar_.dir());
    const Lease lease = client.lock({"k"});
    kvs_lease_token token{};
    check(kvs_share(client.get(), lease.id(), &token));
    return write(STDOUT_FILENO, &token, sizeof token) > 0 ? pause_with(lease) : 1;
  });
  ASSERT_TRUE(pauses(first));
  kvs_lease_token token{};
  first.out().copy(reinterpret_cast<char*>(&token), sizeof token);
  const Client second(sidecar_.dir());
  kvs_id id = 0;
  check(kvs_join(second.get(), token, &id));
  Lease joined(second.get(), id);

  first.stop(SIGKILL);
  EXPECT_EQ(second.stat("leases"), 1);
  EXPECT_EQ(kvs_join(second.get(), token, &id), KVS_NOT_FOUND);
  churn(sidecar_, kBlock);
  EXPECT_TRUE(holds_patterns(joined, {"k"}, kBlock));
  check(joined.unlock());
  EXPECT_TRUE(settles(sidecar_));
}

// A sidecar that did all of such work in one turn could never be caught in the middle of it, however often we tried.
TEST_F(SessionTest, OthersAreServedWhileADeadClientsLocksAreReleased) {
  constexpr size_t kLeases = 200;
  EXPECT_TRUE(eventually([&] {
    Process holder([&] {
      const Client client(sidecar_.dir());
      const std::vector keys(4096, as_bytes("k"));
      const kvs_query query = client.query(keys);
      for (size_t i = 0, id = 0; i < kLeases; ++i) check(kvs_lock(client.get(), &query, &id));
      return raise(SIGSTOP);
    });
    EXPECT_TRUE(pauses(holder));
    const Client other(sidecar_.dir());
    holder.stop(SIGKILL);
    const uint64_t left = other.stat("leases");
    EXPECT_TRUE(settles(sidecar_));
    return left != 0 && left < kLeases;
  }));
}

TEST(Flush, OthersAreServedWhileItRuns) {
  const Words keys = numbered("k", 50000);
  const Sidecar sidecar({"--size", "4MiB", "--max-objects", "65536"});
  const Client client(sidecar.dir());
  EXPECT_TRUE(eventually([&] {
    client.store(keys, 0);
    const std::jthread flusher([&] { EXPECT_EQ(client.flush(), keys.size()); });
    uint64_t left = 0;
    do {
      left = client.stat("objects");
    } while (left == keys.size());
    return left != 0;
  }));
  EXPECT_EQ(client.stat("bytes_free"), 4 * kMiB);
}

// The context switches of each thread, and the processor time of all, in case one spins.
std::string activity_of(pid_t pid) {
  clockid_t clock{};
  timespec used{};
  EXPECT_EQ(clock_getcpuclockid(pid, &clock) + clock_gettime(clock, &used), 0);
  std::string activity = fmt::format("{}.{}", used.tv_sec, used.tv_nsec);
  for (const auto& thread : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", pid))) {
    std::ifstream status(thread.path() / "status");
    for (std::string line; std::getline(status, line);) {
      if (line.find("ctxt_switches") != std::string::npos) activity += line;
    }
  }
  return activity;
}

TEST_F(SessionTest, AnIdleSidecarAndItsClientUseNoProcessor) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer has a thread that wakes by itself";
#endif
  const Process idler([&] {
    const Client client(sidecar_.dir());
    const Lease lease = client.lock({"k"});
    check(kvs_unlock_async(client.get(), lease.id()));
    dprintf(STDOUT_FILENO, "idle");
    return pause();
  });
  ASSERT_TRUE(eventually([&] { return idler.out() == "idle"; }));
  const auto activity = [&] { return activity_of(sidecar_.process().pid()) + activity_of(idler.pid()); };
  EXPECT_TRUE(eventually([&] {
    const std::string before = activity();
    std::this_thread::sleep_for(Millis(500));  // Several times the longest timer.
    return activity() == before;
  }));
  EXPECT_EQ(sidecar_.stat("sessions"), 2);
}

}  // namespace
}  // namespace kvside::test

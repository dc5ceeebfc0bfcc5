// kvctl doctor, on real sidecars, and in mount namespaces that stand for machines with something wrong.
#include <nlohmann/json.hpp>

#include "support/harness.h"

namespace kvside::test {
namespace {

// The check gave this verdict, and `part` is in what it saw or in its remedy, which all that is amiss must have.
testing::AssertionResult finds(const Outcome& outcome, const std::string& name, const std::string& verdict,
                               const std::string& part) {
  const nlohmann::json all = nlohmann::json::parse(outcome.out, nullptr, false);
  for (const nlohmann::json& row : all.is_object() ? all.at("checks") : nlohmann::json::array()) {
    const bool is_amiss = verdict == "warning" || verdict == "problem";
    if (row.at("check") == name && row.at("verdict") == verdict &&
        row.at("remedy").get<std::string>().empty() != is_amiss && (verdict != "problem" || outcome.status == 1)) {
      return contains(row.dump(), part);
    }
  }
  return testing::AssertionFailure() << outcome.status << outcome.out << outcome.err;
}

class DoctorOfAMachine : public testing::Test {
 protected:
  void SetUp() override {
    if (run({"unshare", "--map-root-user", "--mount", "true"}).status != 0) GTEST_SKIP() << "needs a mount namespace";
  }

  // Runs `script` first, in an empty /sys and /dev, where `cache` is a tmpfs of 64 MiB.
  static Outcome doctor(const std::string& script, const char* size = "32MiB") {
    const char* machine = R"(mount -t tmpfs none /sys; mount -t tmpfs none /dev
      cd /dev; mkdir cache; mount -t tmpfs -o size=64m,mode=700 none cache
      put() { mkdir -p "${1%/*}"; echo "$2" >"$1"; }
      card() {
        put /sys/class/infiniband_verbs/uverbs0/ibdev mlx5_0
        put /sys/class/infiniband/mlx5_0/node_type '1: CA'
        put /sys/class/infiniband/mlx5_0/ports/1/state "$1"
      }
    )";
    return run({"unshare", "--map-root-user", "--mount", "sh", "-ec",
                machine + script + "\nexec $as \"$1\" --dir cache --json doctor --size $2", "sh", program("kvctl"),
                size});
  }
};

TEST_F(DoctorOfAMachine, ComparesTheTmpfsAndTheCgroupWithTheArena) {
  const Outcome well = doctor("");
  EXPECT_EQ(well.status, 0) << well.out;
  EXPECT_TRUE(finds(well, "sidecar", "skipped", "yet"));
  EXPECT_TRUE(finds(well, "shared memory", "ok", "64 MiB free of 64 MiB"));
  EXPECT_TRUE(finds(doctor("", "65MiB"), "shared memory", "problem", "--shm-size"));
  EXPECT_TRUE(finds(doctor("", "63MiB"), "shared memory", "warning", "records"));
  EXPECT_TRUE(finds(doctor("mount -t ramfs none cache"), "shared memory", "warning", "not on tmpfs"));

  const auto limited = [&](const std::string& limit) {
    return doctor("put /sys/fs/cgroup/memory.max " + limit + "; put /sys/fs/cgroup/memory/memory.limit_in_bytes " +
                  limit);
  };
  EXPECT_TRUE(finds(limited("16777216"), "memory limit", "problem", "cgroup allows 16 MiB"));
  EXPECT_TRUE(finds(limited("41943040"), "memory limit", "warning", "allow 97 MiB"));
  EXPECT_TRUE(finds(limited("max"), "memory limit", "ok", "no cgroup limit"));
}

TEST_F(DoctorOfAMachine, SeesWhoMayWriteAndWhatTheKernelLacks) {
  EXPECT_TRUE(finds(doctor("chmod 777 cache"), "permissions", "problem", "chmod o-w"));
  EXPECT_TRUE(finds(doctor("mount -t tmpfs -o ro,mode=700 none cache"), "permissions", "problem",
                    "mount the volume for writing"));
  EXPECT_TRUE(finds(doctor("chmod 500 cache; as='setpriv --bounding-set -all'"), "permissions", "problem", "--group"));
  EXPECT_TRUE(
      finds(doctor("put ./old 5.10.0-9; mount --bind old /proc/sys/kernel/osrelease"), "kernel", "problem", "5.14"));
  EXPECT_TRUE(finds(doctor("put /sys/kernel/mm/transparent_hugepage/shmem_enabled 'never [deny]'"), "huge pages",
                    "warning", "--hugetlbfs"));
}

TEST_F(DoctorOfAMachine, SaysWhatKeepsRdmaFromWorking) {
  EXPECT_TRUE(finds(doctor(""), "rdma", "skipped", "no RDMA port"));
  EXPECT_TRUE(finds(doctor("card '1: DOWN'"), "rdma", "warning", "mlx5_0:1 is not active"));
  EXPECT_TRUE(finds(doctor("card '4: ACTIVE'"), "rdma", "warning", "--device /dev/infiniband"));
  const Outcome usable = doctor("card '4: ACTIVE'; put /dev/infiniband/uverbs0 ''; ulimit -l 64");
  EXPECT_TRUE(finds(usable, "rdma", "ok", "it can use mlx5_0:1"));
  EXPECT_TRUE(finds(usable, "locked memory", "problem", "limit is 64 KiB, and RDMA needs 288 MiB"));
}

TEST(Doctor, MovesBytesToAndFromEachPeerAndChangesNoCache) {
  const Port own, up, away;
  const Sidecar peer(patient_peer_flags("4MiB", up, {}));
  Words flags = patient_peer_flags("4MiB", own, {&own, &up, &away});
  flags.emplace_back("--small-pages");
  Sidecar sidecar(flags);
  Client(peer.dir()).store({"key"}, 4 * kKiB);
  ASSERT_TRUE(Client(sidecar.dir()).read("key"));

  const Outcome outcome = kvctl(sidecar, {"--json", "doctor"});
  EXPECT_TRUE(finds(outcome, "versions", "ok", KVSIDE_VERSION));
  EXPECT_TRUE(finds(outcome, "peer " + own.address(), "ok", "this sidecar"));
  for (const char* part : {"runs " KVSIDE_VERSION "; from it, ", "iB/s over tcp on 127.0.0.1; to it, "})
    EXPECT_TRUE(finds(outcome, "peer " + up.address(), "ok", part));
  EXPECT_EQ(Client(peer.dir()).list(), Words{"key"});
  EXPECT_TRUE(finds(outcome, "peer " + away.address(), "problem", "is away"));
  EXPECT_TRUE(finds(outcome, "room", "ok", "of 4 MiB"));

  const Sidecar late(patient_peer_flags("4MiB", away, {}));
  EXPECT_EQ(kvctl(sidecar, {"doctor"}).status, 0);
  const Client holder(sidecar.dir());
  ASSERT_EQ(holder.reserve({"all"}, 4 * kMiB).status, KVS_OK);
  EXPECT_TRUE(finds(kvctl(sidecar, {"--json", "doctor"}), "room", "warning", "kvctl top"));
  sidecar.stop();
  EXPECT_TRUE(finds(kvctl(sidecar, {"--json", "--timeout", "0.1", "doctor"}), "sidecar", "problem", "kvsided"));
}

TEST(Doctor, SeesADrainAndADirectoryThatIsAway) {
  const Port nobody;
  const Sidecar sidecar({"--size", "1MiB", "--listen", "127.0.0.1:0", "--directory", "redis://" + nobody.address()});
  kvctl(sidecar, {"drain"});
  const Outcome outcome = kvctl(sidecar, {"--json", "doctor"});
  EXPECT_TRUE(finds(outcome, "drain", "warning", "kvctl resume"));
  EXPECT_TRUE(finds(outcome, "directory", "problem", "it is away"));
}

TEST(Top, ShowsTheFillTheHoldersAndRatesOverEachInterval) {
  const Sidecar sidecar({"--size", "1MiB"});
  const Client client(sidecar.dir());
  const Words keys = numbered("key", 4);
  client.store({"key0", "key1", "key2"}, 128 * kKiB);
  const Lease lease = client.lock(keys);
  ASSERT_EQ(kvctl(sidecar, {"queue", "create", "decode"}).status, 0);
  ASSERT_EQ(kvctl(sidecar, {"queue", "send", "decode", "key0"}).status, 0);

  std::istringstream lines(kvctl(sidecar, {"--json", "top", "--count", "2", "--interval", "0.1"}).out);
  nlohmann::json first, second;
  lines >> first >> second;
  EXPECT_EQ(first.at("hit_ratio"), 0.75);
  EXPECT_NEAR(first.at("bytes_stored_per_s").get<double>() * first.at("seconds").get<double>(), 384 * kKiB, 100);
  EXPECT_EQ(second.at("bytes_stored_per_s"), 0);
  EXPECT_EQ(second.at("bytes_used"), 384 * kKiB);
  ASSERT_EQ(second.at("holders").size(), 1);
  EXPECT_EQ(second["holders"][0].at("pid"), getpid());
  EXPECT_EQ(second["holders"][0].at("bytes_held"), 384 * kKiB);
  EXPECT_EQ(second["queues"][0].at("waiting"), 1);

  const std::string command = fmt::format("'{}' --dir '{}' top --count 1", program("kvctl"), sidecar.dir());
  const std::string screen = run({"script", "--quiet", "--command", command, "/dev/null"}).out;
  for (const char* part : {"[###############  ", "37%, 384 KiB of 1 MiB", "75.0%", "holders:", "decode"}) {
    EXPECT_TRUE(contains(screen, part));
  }
  EXPECT_TRUE(fails(kvctl(sidecar, {"top", "--interval", "0"}), 2, "--interval"));
}

}  // namespace
}  // namespace kvside::test

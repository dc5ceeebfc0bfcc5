// A sidecar that runs out of descriptors, log space, shared memory or namespaces, or whose files are removed.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <fstream>

#include "support/disk_node.h"

namespace kvside::test::shortage {
namespace {

// Connections that say nothing.
std::vector<Fd> idle_callers(size_t count, const void* address, socklen_t size) {
  std::vector<Fd> callers;
  const auto* generic = static_cast<const sockaddr*>(address);
  while (callers.size() < count) {
    if (connect(callers.emplace_back(socket(generic->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0)).get(), generic, size) !=
        0)
      throw_errno("cannot connect");
  }
  return callers;
}

class FewDescriptors : public testing::Test {
 protected:
  [[nodiscard]] bool turns_callers_away() const {
    return eventually([&] { return contains(sidecar_.process().err(), "turned a caller away"); });
  }

  Port port_;
  Sidecar sidecar_{
      peer_flags("1MiB", port_, {}), Sidecar::Start::kNow, {"prlimit", "--nofile=256:256", program("kvsided")}};
};

TEST_F(FewDescriptors, LocalCallersPastTheLimitAreTurnedAwayAndTheRestGoOn) {
  const Client early(sidecar_.dir());
  sockaddr_un address{.sun_family = AF_UNIX};
  (sidecar_.dir() + "/control.sock").copy(address.sun_path, sizeof address.sun_path - 1);
  {
    const std::vector<Fd> callers = idle_callers(300, &address, sizeof address);
    ASSERT_TRUE(turns_callers_away());
    early.store({"k"}, kKiB);
  }
  EXPECT_EQ(Client(sidecar_.dir()).lookup({"k"}), 1);
}

TEST_F(FewDescriptors, CallersFromTheNetworkLeaveRoomForLocalOnes) {
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(std::stoi(port_.address().substr(port_.address().rfind(':') + 1))),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const std::vector<Fd> callers = idle_callers(300, &address, sizeof address);
  ASSERT_TRUE(turns_callers_away());
  Client(sidecar_.dir()).store({"k"}, kKiB);
}

TEST(Shortage, ALogThatNobodyReadsDropsLinesAndCountsThem) {
  const Scratch scratch;
  const std::string pipe = scratch / "log";
  ASSERT_EQ(mkfifo(pipe.c_str(), S_IRWXU), 0);
  const Fd log(open(pipe.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  const Process sidecar({"sh", "-c", R"(exec "$@" 2>"$0")", pipe, program("kvsided"), "--size=1m", "--log-level=debug",
                         "--dir", scratch / "cache"});
  const Client client(scratch / "cache");
  while (write(log.get(), "\n", 1) == 1) continue;
  Wire wire("ipc://" + scratch / "cache/control.sock");
  wire.ask({.verb = "dropped"});
  EXPECT_EQ(client.stat("log_lines_dropped"), 1);
  std::string text(kMiB, '\0');
  ASSERT_GT(read(log.get(), text.data(), text.size()), 0);
  wire.ask({.verb = "written"});
  text.resize(std::max<ssize_t>(read(log.get(), text.data(), text.size()), 0));
  EXPECT_TRUE(contains(text, "written"));
}

TEST(Shortage, ATmpfsThatFillsUpLaterCostsNoCapacity) {
  const Scratch scratch;
  Words command{"unshare",    "--map-root-user",
                "--mount",    "sh",
                "-ec",        R"(mount -t tmpfs -o size=24m tmpfs "$0"; exec "$@")",
                scratch / "", "true"};
  if (const Outcome probe = run(command); probe.status != 0) GTEST_SKIP() << probe.err;
  command.back() = program("kvsided");
  command.insert(command.end(), {"--size", "16MiB", "--dir", scratch / "cache"});
  const Process sidecar(command);
  ASSERT_TRUE(eventually([&] { return contains(sidecar.err(), "ready in"); }));
  const std::string inside = fmt::format("/proc/{}/root{}", sidecar.pid(), scratch / "");
  ASSERT_FALSE(std::ofstream(inside + "neighbour") << std::string(24 * kMiB, 'x'));
  const Client client(inside + "cache");
  const Words keys = numbered("k", 4096);
  client.store(keys, 4 * kKiB);
  EXPECT_TRUE(holds_patterns(client.lock(keys), keys, 4 * kKiB));
}

TEST(Shortage, IdleNamespacesMakeWayOnTheDiskToo) {
  const DiskNode node({"--size", "32MiB"});
  Client client(node.dir());
  const auto has = [&](const std::string& space) { return client.use(space) == KVS_OK && client.read("k"); };
  for (const char* space : {"idle", "busy", "pinned"}) {
    check(client.use(space));
    DiskNode::store(client, {"k"}, 1);
  }
  ASSERT_EQ(kvctl(node, {"-n", "pinned", "pin", "k"}).status, 0);
  for (size_t number = 0; number < 4400; ++number) {
    check(client.use(std::to_string(number)));
    client.store({"k"}, 1);
    if (number % 64 != 0) continue;
    DiskNode::await_writes(client);
    ASSERT_TRUE(has("busy"));
  }
  EXPECT_TRUE(has("pinned") && has("4399"));
  EXPECT_FALSE(has("idle"));
}

class RemovedFile : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Each, RemovedFile,
                         testing::Values("arena", "records", "lock", "index", "control.sock", "events.sock"));

TEST_P(RemovedFile, TheSidecarStartsAgainAndALeaseKeepsItsBytes) {
  const Sidecar sidecar({"--size", "1MiB"});
  const Client early(sidecar.dir());
  early.store({"held"}, 64 * kKiB);
  const Lease lease = early.lock({"held"});
  std::filesystem::remove(sidecar.dir() + "/" + GetParam());
  ASSERT_TRUE(eventually([&] {
    const std::string log = sidecar.process().err();
    return log.find("ready in", log.find("was removed or replaced")) != std::string::npos;
  }));
  const bool is_cache = std::ranges::count(Words{"arena", "records", "lock"}, GetParam()) != 0;
  EXPECT_EQ(Client(sidecar.dir()).lookup({"held"}), is_cache ? 0 : 1);
  churn(sidecar, 64 * kKiB);
  early.store({"later"}, kKiB);
  EXPECT_TRUE(holds_patterns(lease, {"held"}, 64 * kKiB));
}

TEST(Shortage, ARemovedDiskFolderIsMadeAndFilledAgain) {
  DiskNode node;
  const Client client(node.dir());
  DiskNode::store(client, {"k"}, kKiB);
  std::filesystem::remove_all(node.disk());
  ASSERT_TRUE(eventually([&] { return !disk_files(node.disk(), ".keys").empty(); }));
  node.reboot();
  EXPECT_EQ(Client(node.dir()).read("k"), pattern("k", kKiB));
}

TEST(Shortage, WithItsWholeDirectoryGoneTheSidecarExitsWithTheCause) {
  const Sidecar sidecar({"--size", "1MiB"});
  std::filesystem::remove_all(sidecar.dir());
  EXPECT_EQ(sidecar.process().wait(), 1);
  EXPECT_TRUE(contains(sidecar.process().err(), "was removed"));
}

}  // namespace
}  // namespace kvside::test::shortage

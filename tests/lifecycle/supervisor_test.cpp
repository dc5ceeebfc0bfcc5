// kvsided --supervise, and what a sidecar tells systemd, with a socket of the test's in systemd's place.
#include <poll.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <fstream>

#include "support/harness.h"

namespace kvside::test {
namespace {

class Systemd : public testing::Test {
 protected:
  Systemd() {
    sockaddr_un address{.sun_family = AF_UNIX};
    path_.copy(address.sun_path, sizeof address.sun_path - 1);
    if (bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) throw_errno("cannot bind");
  }

  [[nodiscard]] Sidecar sidecar_with(const std::string& variable) const {
    return Sidecar({"--size=1m"}, Sidecar::Start::kLater,
                   {"env", "NOTIFY_SOCKET=" + path_, variable, program("kvsided")});
  }
  // "" if none comes.
  [[nodiscard]] std::string next_message(int wait_ms = 30'000) const {
    pollfd readable{socket_.get(), POLLIN};
    std::array<char, 256> text{};
    if (poll(&readable, 1, wait_ms) == 1) recv(socket_.get(), text.data(), text.size() - 1, 0);
    return text.data();
  }

  Scratch scratch_;
  const std::string path_ = scratch_ / "notify";
  Fd socket_{socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
};

TEST_F(Systemd, HearsOfAStartThatServesAndOfItsEnd) {
  Sidecar sidecar = sidecar_with("NO_WATCHDOG=1");
  sidecar.launch({"--numa-nodes=none"});
  ASSERT_FALSE(sidecar.await());
  EXPECT_EQ(next_message(0), "");

  sidecar.launch();
  ASSERT_EQ(next_message(), "READY=1");
  EXPECT_TRUE(std::filesystem::is_socket(sidecar.dir() + "/control.sock"));
  EXPECT_EQ(sidecar.stat("objects"), 0);
  EXPECT_EQ(sidecar.stop(), 0);
  EXPECT_EQ(next_message(), "STOPPING=1");
}

TEST_F(Systemd, ItsWatchdogIsFedByAnIdleLoopAndNotByAStuckOne) {
  Sidecar sidecar = sidecar_with("WATCHDOG_USEC=60000");
  sidecar.launch();
  ASSERT_EQ(next_message(), "READY=1");
  for (int i = 0; i < 3; ++i) ASSERT_EQ(next_message(), "WATCHDOG=1");

  // This stops the loop's thread, and no other.
  const pid_t loop = sidecar.process().pid();
  if (ptrace(PTRACE_SEIZE, loop, nullptr, nullptr) != 0) GTEST_SKIP() << "needs ptrace";
  ASSERT_EQ(ptrace(PTRACE_INTERRUPT, loop, nullptr, nullptr), 0);
  ASSERT_EQ(waitpid(loop, nullptr, 0), loop);
  while (!next_message(0).empty()) continue;
  EXPECT_EQ(next_message(200), "");
  ASSERT_EQ(ptrace(PTRACE_DETACH, loop, nullptr, nullptr), 0);
  EXPECT_EQ(next_message(), "WATCHDOG=1");
}

class Supervise : public testing::Test {
 protected:
  // Waits until the supervisor's log has the text this often.
  [[nodiscard]] static bool logs(const Sidecar& sidecar, const std::string& text, size_t times = 1) {
    return eventually([&] {
      const std::string log = sidecar.process().err();
      size_t count = 0;
      for (size_t at = 0; (at = log.find(text, at)) != std::string::npos; ++at) ++count;
      return count >= times;
    });
  }
  static pid_t child_of(pid_t parent) {
    pid_t child = 0;
    std::ifstream(fmt::format("/proc/{0}/task/{0}/children", parent)) >> child;
    if (child <= 0) throw std::runtime_error("the process has no child");
    return child;
  }

  Scratch scratch_;
};

TEST_F(Supervise, StartsAgainAtOnceAfterEachCrashAndWipesOnlyOnce) {
  Sidecar sidecar({"--size=1m", "--supervise", "--wipe"});
  const Client client(sidecar.dir());
  client.store({"k"}, kKiB);
  const Lease lease = client.lock({"k"});
  for (size_t kills = 1; kills <= 3; ++kills) {
    kill(child_of(sidecar.process().pid()), SIGKILL);
    ASSERT_TRUE(logs(sidecar, "was ended by SIGKILL: starting it again in 0 ms", kills));
    EXPECT_EQ(client.stat("leases"), 1);
    EXPECT_TRUE(holds_patterns(client.lock({"k"}), {"k"}, kKiB));
  }
  EXPECT_EQ(sidecar.stop(), 0);
  EXPECT_TRUE(contains(sidecar.process().err(), "stopped; the cache still holds"));
}

TEST_F(Supervise, OutlastsAWrongSettingUntilItIsMended) {
  Sidecar sidecar({"--supervise", "--config", scratch_.write("toml", "sise = '1m'")}, Sidecar::Start::kLater);
  sidecar.launch();
  ASSERT_TRUE(logs(sidecar, "the nearest is size (trying again in", 2));
  scratch_.write("toml", "size = '1m'\ngroup = 'no such'");
  ASSERT_TRUE(logs(sidecar, "there is no group"));
  scratch_.write("toml", "size = '1m'");
  EXPECT_TRUE(sidecar.await());

  Process misspelt({"env", "KVSIDE_SUPERVISE=true", program("kvsided"), "--sise=1m"});
  ASSERT_TRUE(eventually([&] { return contains(misspelt.err(), "is no flag"); }));
  EXPECT_EQ(misspelt.stop(SIGTERM), 0);
}

TEST_F(Supervise, WaitsForAPortThatIsStillTaken) {
  const Port port;
  Sidecar other({"--size=1m", "--listen", port.address()});
  Sidecar sidecar({"--size=1m", "--supervise", "--listen", port.address()}, Sidecar::Start::kLater);
  sidecar.launch();
  ASSERT_TRUE(logs(sidecar, port.address(), 2));
  other.stop();
  EXPECT_TRUE(sidecar.await());
}

TEST_F(Supervise, AsPid1ItWaitsForAnAddressAndPassesSignalsOn) {
  const Words isolated{"unshare", "--map-root-user", "--net", "--mount-proc", "--pid", "--kill-child"};
  const auto with = [](Words words, const Words& more) {
    return words.insert(words.end(), more.begin(), more.end()), words;
  };
  if (run(with(isolated, {"true"})).status != 0) GTEST_SKIP() << "needs namespaces";
  // The shell's own child gives the network its address, once the test says so, and is then an orphan of PID 1.
  const char* script = R"(PATH=$PATH:/usr/sbin:/sbin; mount -t sysfs sysfs /sys; mkfifo "$0"; ip link set lo up
    (read -r _ <"$0"; ip address add 192.0.2.1/32 dev lo) & exec "$@")";
  Sidecar sidecar(
      {"--size=1m", "--supervise", "--listen=192.0.2.1:7070", "--cluster-key", rig::keygen(scratch_ / "key")},
      Sidecar::Start::kLater, with(isolated, {"sh", "-c", script, scratch_ / "go", program("kvsided")}));
  sidecar.launch();
  ASSERT_TRUE(logs(sidecar, "starting it again in", 2));
  std::ofstream(scratch_ / "go") << '\n';
  ASSERT_TRUE(sidecar.await());

  const pid_t first = child_of(sidecar.process().pid());
  std::filesystem::remove(scratch_ / "key");
  kill(first, SIGHUP);
  EXPECT_TRUE(logs(sidecar, scratch_ / "key"));
  const std::string children = fmt::format("/proc/{0}/task/{0}/children", first);
  EXPECT_TRUE(eventually([&] { return std::ranges::count(run({"cat", children}).out, ' ') == 1; })) << "a zombie";
  kill(first, SIGTERM);
  EXPECT_EQ(sidecar.process().wait(), 0);
  EXPECT_TRUE(contains(sidecar.process().err(), "stopped; the cache still holds"));
}

TEST_F(Supervise, EndsASidecarWhoseLoopIsStuck) {
  const Sidecar sidecar({"--size=1m", "--supervise"}, Sidecar::Start::kNow,
                        {"env", "WATCHDOG_USEC=900000", program("kvsided")});
  kill(child_of(sidecar.process().pid()), SIGSTOP);
  ASSERT_TRUE(logs(sidecar, "request loop is stuck"));
  EXPECT_EQ(sidecar.stat("objects"), 0);
}

TEST_F(Supervise, TheSidecarEndsWithItsSupervisor) {
  Sidecar sidecar({"--size=1m", "--supervise"});
  sidecar.stop(SIGKILL);
  EXPECT_TRUE(logs(sidecar, "stopped; the cache still holds"));
}

}  // namespace
}  // namespace kvside::test

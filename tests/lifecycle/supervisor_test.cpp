// What a sidecar tells systemd, with a socket of the test's in systemd's place.
#include <poll.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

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

}  // namespace
}  // namespace kvside::test

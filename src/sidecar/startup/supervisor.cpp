#include "sidecar/startup/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <boost/interprocess/anonymous_shared_memory.hpp>
#include <csignal>
#include <cstring>

namespace kvside {
namespace {

constexpr Millis kDelayLeast{100}, kDelayMost{5000};
constexpr unsigned kImmediateRestartsPerMinute = 20;
constexpr int kExitSignalled = 128;

class Supervisor {
 public:
  Supervisor() {
    sigemptyset(&signals_);
    for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGCHLD}) sigaddset(&signals_, number);
    // The kernel drops a signal to PID 1 that has no handler, but keeps one that is blocked.
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    (void)std::signal(SIGCHLD, SIG_DFL);
    (void)std::signal(SIGPIPE, SIG_IGN);
  }

  // Returns the child's exit status, as a shell gives it.
  int run_child(const std::function<int(Pulse*)>& body) {
    pulse_.has_served = pulse_.is_serving = false;
    const pid_t parent = getpid(), child = fork();
    if (child < 0) throw_errno("cannot start the sidecar's process");
    if (child == 0) {
      // A terminal's Ctrl-C would otherwise arrive twice, and a second signal gives up the disk's last writes.
      setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      std::exit(getppid() == parent ? body(&pulse_) : 0);  // NOLINT(concurrency-mt-unsafe)
    }
    return await(child);
  }

  void pause(Millis delay) {
    for (const Time end = Clock::now() + delay; !is_stopping && next_signal(end) != 0;) continue;
  }

  [[nodiscard]] bool has_served() const { return pulse_.has_served; }
  bool is_stopping = false;

 private:
  // 0 at the deadline.
  int next_signal(Time deadline) {
    int number = 0;
    do {
      const int wait_ms = timeout_until(deadline);
      const timespec wait{wait_ms / 1000, wait_ms % 1000 * 1'000'000L};
      number = sigtimedwait(&signals_, nullptr, &wait);
    } while (number < 0 && errno == EINTR);
    is_stopping |= number == SIGTERM || number == SIGINT;
    return std::max(number, 0);
  }

  int await(pid_t child) {
    // It counts its own looks and not the time, so a container that was frozen as a whole keeps its sidecar.
    for (Time next_look = Clock::now() + pulse_.period;;) {
      const int number = next_signal(next_look);
      if (number == 0) {
        next_look = Clock::now() + pulse_.period;
        if (!pulse_.is_serving || ++pulse_.missed <= kBeatsPerWatchdog) continue;
        log(Level::kError, "the sidecar's request loop is stuck: ending the process");
        kill(child, SIGKILL);
      } else if (number != SIGCHLD) {
        kill(child, number);
      }
      // PID 1 also inherits the orphans of others.
      int status = 0;
      for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended == child) return WIFEXITED(status) ? WEXITSTATUS(status) : kExitSignalled + WTERMSIG(status);
      }
    }
  }

  sigset_t signals_{};
  boost::interprocess::mapped_region shared_ = boost::interprocess::anonymous_shared_memory(sizeof(Pulse));
  Pulse& pulse_ = *new (shared_.get_address()) Pulse;
};

std::string describe_end(int status) {
  if (status <= kExitSignalled) return fmt::format("ended with the status {}", status);
  return fmt::format("was ended by SIG{}", sigabbrev_np(status - kExitSignalled));
}

}  // namespace

int supervise(std::optional<Config> config, const std::function<std::optional<Config>()>& read,
              const std::function<int(const Config&, Pulse*)>& run) {
  Supervisor supervisor;
  Ration immediate_restarts;
  bool has_wiped = false;
  for (Millis delay{0}; !supervisor.is_stopping; supervisor.pause(delay)) {
    delay = std::clamp(2 * delay, kDelayLeast, kDelayMost);
    try {
      if (!config) config = read();
      if (!config) return 0;
      if (has_wiped) config->wipe = false;
      const int status = supervisor.run_child([&](Pulse* pulse) { return run(*config, pulse); });
      if (supervisor.is_stopping) return status;
      has_wiped |= supervisor.has_served();
      if (supervisor.has_served() && immediate_restarts.take(kImmediateRestartsPerMinute) != 0) delay = Millis::zero();
      if (status == kExitWrongUse) config.reset();
      log(Level::kError, "the sidecar {}: starting it again in {} ms", describe_end(status), delay.count());
    } catch (const Error& error) {
      log_failure(fmt::format("{} (trying again in {} ms)", error.what(), delay.count()));
    }
  }
  return 0;
}

}  // namespace kvside

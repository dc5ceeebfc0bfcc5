// ZeroMQ accepts every caller on a thread of its own, with no limit and no hook, and aborts when its local socket finds
// no descriptor. So kvsided defines accept() itself, and the libraries' calls come here.
#include "sidecar/loop/descriptors.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <map>
#include <mutex>
#include <thread>

#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// For the sidecar's own files and links.
constexpr rlim_t kShareKept = 8;
// Callers from the network have shown no key yet. Each also takes some tens of KiB.
constexpr rlim_t kShareForNetwork = 2, kNetworkDescriptorsMax = 16384;

// The kernel gives the lowest number that is free, so a number says how many descriptors are in use at least.
rlim_t local_numbers_end = RLIM_INFINITY, network_numbers_end = RLIM_INFINITY;

bool is_within_budget(int connection) {
  int family = AF_INET;
  socklen_t size = sizeof family;
  getsockopt(connection, SOL_SOCKET, SO_DOMAIN, &family, &size);
  return static_cast<rlim_t>(connection) < (family == AF_UNIX ? local_numbers_end : network_numbers_end);
}

std::mutex screens_mutex;
std::map<int, std::function<Fd(Fd)>> screens;

int screened(int listener, int connection) {
  const std::lock_guard lock(screens_mutex);
  const auto screen = screens.find(listener);
  if (connection < 0 || screen == screens.end()) return connection;
  connection = screen->second(Fd(connection)).release();
  errno = EAGAIN;
  return connection;
}

int accept_within_budget(int listener, sockaddr* address, socklen_t* size, int flags) {
  const auto connection = static_cast<int>(syscall(SYS_accept4, listener, address, size, flags));
  if (connection >= 0 ? is_within_budget(connection) : errno != EMFILE && errno != ENOMEM && errno != ENOBUFS) {
    return screened(listener, connection);
  }
  // A caller that could not even be accepted keeps the listener readable.
  connection >= 0 ? (void)close(connection) : std::this_thread::sleep_for(Millis(1));
  log(Level::kWarning, "turned a caller away, since too many connections are open; ulimit -n sets their number");
  errno = EAGAIN;
  return -1;
}

}  // namespace

void screen_callers(int listener, std::function<Fd(Fd caller)> screen) {
  const std::lock_guard lock(screens_mutex);
  screens.erase(listener);
  if (screen) screens[listener] = std::move(screen);
}

// Each client takes a few, and the usual soft limit is only 1,024.
void budget_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  const rlim_t most = setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
  local_numbers_end = most - most / kShareKept;
  network_numbers_end = std::min(most / kShareForNetwork, kNetworkDescriptorsMax);
}

}  // namespace kvside

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
int accept4(int listener, sockaddr* address, socklen_t* size, int flags) {
  return kvside::accept_within_budget(listener, address, size, flags);
}

int accept(int listener, sockaddr* address, socklen_t* size) { return accept4(listener, address, size, 0); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

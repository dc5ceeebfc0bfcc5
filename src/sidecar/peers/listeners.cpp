#include "sidecar/peers/listeners.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "net/socket_user.h"
#include "sidecar/loop/bind_port.h"
#include "sidecar/loop/descriptors.h"

namespace kvside {
namespace {

constexpr unsigned kStreamsPerTurn = 16;
// The kernel hands a caller over only once its first byte has come, or after this long.
constexpr int kFirstByteSeconds = 10;

Fd listen_on(const SocketAddress& address) {
  Fd listener = bind_port(address);
  if (setsockopt(listener.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &kFirstByteSeconds, sizeof kFirstByteSeconds) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    throw_errno("cannot listen on {}", Address{address.host(), address.port()}.text());
  }
  return listener;
}

}  // namespace

std::vector<SocketAddress> Listeners::Plan::further(const payload::Devices& devices, uint16_t own_port) const {
  std::vector<SocketAddress> all;
  if (stream_port != 0) all.push_back(address.with_port(stream_port));
  for (const OwnAddress& own : devices.addresses) {
    if (!address.is_wildcard() && own.address.host() != address.host())
      all.push_back(own.address.with_port(stream_port != 0 ? stream_port : own_port));
  }
  return all;
}

Listeners::Listeners(const Plan& plan, payload::Engine& engine, Reactor& reactor)
    : is_for_own_user_(plan.is_for_own_user),
      engine_(engine),
      reactor_(reactor),
      shared_(listen_on(plan.address)),
      address_(SocketAddress::of_socket(shared_.get())) {
  if (is_for_own_user_ && is_own_socket(address_) != true) {
    throw Error(KVS_SYSTEM,
                "this kernel does not tell which user calls a port (it lacks tcp_diag), so give --cluster-key FILE, or "
                "--insecure to serve every user");
  }
  for (const SocketAddress& address : plan.further(engine.settings().devices, address_.port()))
    further_.push_back(listen_on(address));
  for (const Fd& listener : further_)
    reactor_.watch(listener.get(), [this, fd = listener.get()] { return accept_streams(fd); });
}

Listeners::~Listeners() {
  screen_callers(handed_over_, nullptr);
  for (const Fd& listener : further_) reactor_.forget(listener.get());
}

Prepare Listeners::hand_over(Prepare prepare) {
  return [this, prepare = std::move(prepare)](zmq::socket_t& socket) {
    if (prepare) prepare(socket);
    // ZeroMQ closes its copy.
    handed_over_ = fcntl(shared_.get(), F_DUPFD_CLOEXEC, 0);
    if (handed_over_ < 0) throw_errno("cannot copy a descriptor");
    socket.set(zmq::sockopt::use_fd, handed_over_);
    screen_callers(handed_over_, [this](Fd caller) {
      if (!admits(caller)) return Fd();
      char first = 0;
      recv(caller.get(), &first, 1, MSG_PEEK | MSG_DONTWAIT);
      if (first != kStreamPreamble.front()) return caller;
      serve_stream(std::move(caller));
      return Fd();
    });
  };
}

bool Listeners::admits(const Fd& caller) const {
  if (!is_for_own_user_) return true;
  try {
    const std::optional<bool> is_own =
        is_own_socket(SocketAddress::of_peer(caller.get()), SocketAddress::of_socket(caller.get()));
    if (is_own == false) {
      log(Level::kWarning, "refused a caller of another user; with no --cluster-key, only --insecure serves those");
    }
    return is_own == true;
  } catch (const Error& error) {
    log(Level::kDebug, "refused a caller: {}", error.what());
    return false;
  }
}

void Listeners::serve_stream(Fd caller) {
  try {
    if (fcntl(caller.get(), F_SETFL, O_NONBLOCK) != 0) throw_errno("cannot set up a socket");
    engine_.adopt(std::move(caller));
  } catch (const Error& error) {
    log(Level::kWarning, "turned a stream away: {}", error.what());
  }
}

bool Listeners::accept_streams(int listener) {
  for (unsigned count = 0; count < kStreamsPerTurn; ++count) {
    Fd caller(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller) return false;
    if (admits(caller)) serve_stream(std::move(caller));
  }
  return true;
}

}  // namespace kvside

#pragma once

#include <thread>

#include "net/address.h"
#include "sidecar/loop/config.h"

namespace kvside {

// A TCP socket that is bound there and does not listen yet.
inline Fd bind_port(const SocketAddress& address) {
  // A dying predecessor may close its port a moment after its lock.
  constexpr Millis kWait{500}, kInterval{10};
  Fd bound(socket(address.get()->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  for (const Time deadline = Clock::now() + kWait; bind(bound.get(), address.get(), address.size()) != 0;) {
    if (Clock::now() >= deadline) throw_errno("cannot listen on {}", Address{address.host(), address.port()}.text());
    std::this_thread::sleep_for(kInterval);
  }
  return bound;
}

}  // namespace kvside

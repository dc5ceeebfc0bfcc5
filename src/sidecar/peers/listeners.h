// The ports that peers call. Requests and streams share that of --listen, and a caller's first byte tells them apart.
#pragma once

#include "payload/engine.h"
#include "protocol/dialer.h"
#include "sidecar/loop/reactor.h"

namespace kvside {

class Listeners {
 public:
  struct Plan {
    // Those that take streams alone: on the other interfaces of --devices, or at --ucx-port.
    [[nodiscard]] std::vector<SocketAddress> further(const payload::Devices& devices, uint16_t own_port) const;

    SocketAddress address;
    uint16_t stream_port = 0;  // 0 for that of `address`.
    bool is_for_own_user = false;
  };

  Listeners(const Plan& plan, payload::Engine& engine, Reactor& reactor);
  Listeners(const Listeners&) = delete;
  Listeners& operator=(const Listeners&) = delete;
  ~Listeners();

  // With the port that was picked.
  [[nodiscard]] const SocketAddress& address() const { return address_; }
  // Gives the port of --listen to one ZeroMQ socket, which then binds and gets only the callers that are its own.
  Prepare hand_over(Prepare prepare);

 private:
  [[nodiscard]] bool admits(const Fd& caller) const;
  void serve_stream(Fd caller);
  bool accept_streams(int listener);

  bool is_for_own_user_;
  payload::Engine& engine_;
  Reactor& reactor_;
  Fd shared_;
  SocketAddress address_;
  int handed_over_ = -1;
  std::vector<Fd> further_;
};

}  // namespace kvside

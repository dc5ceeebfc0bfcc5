// A payload engine in the test's own process, with a port on loopback.
#pragma once

#include <netinet/in.h>

#include "payload/engine.h"
#include "rig/sidecar.h"

namespace kvside::test {

inline payload::Settings engine_settings(std::span<char> arena, payload::Transport transport, size_t streams = 1) {
  payload::Devices devices{transport};
  if (transport == payload::Transport::kUcx) devices.cards = {{.is_rdma = false}};
  if (transport == payload::Transport::kRdma) devices.cards = {{std::string(rig::rdma_device()) + ":1"}};
  return {.arena = arena, .devices = devices, .streams = streams, .stall = Millis(20000)};
}

class Listener {
 public:
  Listener() {
    const SocketAddress any("127.0.0.1", 0);
    if (bind(socket_.get(), any.get(), any.size()) != 0 || listen(socket_.get(), 64) != 0) throw_errno("no listener");
  }
  [[nodiscard]] SocketAddress address() const { return SocketAddress::of_socket(socket_.get()); }
  // Does not wait.
  [[nodiscard]] Fd take() const { return Fd(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)); }

 private:
  Fd socket_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
};

// Waits for the end of an engine's one read, and gathers its checksums.
inline payload::Landed end_of_read(
    payload::Engine& engine, const std::function<void()>& meanwhile = [] {}) {
  payload::Landed all;
  const bool has_ended = rig::eventually([&] {
    meanwhile();
    for (const payload::Landed& news : engine.take_news().landed) {
      all.checksums.insert(all.checksums.end(), news.checksums.begin(), news.checksums.end());
      all.state = news.state;
    }
    return all.state != payload::Landed::State::kRunning;
  });
  if (!has_ended) throw Error(KVS_TIMEOUT, "a read did not end");
  return all;
}

}  // namespace kvside::test

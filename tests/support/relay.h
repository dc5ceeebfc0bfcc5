// A port on loopback that passes its connections on to another, and keeps a copy of every byte.
#pragma once

#include <poll.h>

#include <thread>

#include "sidecar/loop/config.h"
#include "support/harness.h"

namespace kvside::test {

class Relay {
 public:
  explicit Relay(const std::string& target) : target_(place_of(target)) {
    const SocketAddress own = place_of(address());
    const int on = 1;
    setsockopt(listener_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener_.get(), own.get(), own.size()) != 0 || listen(listener_.get(), 16) != 0) throw_errno("no relay");
    thread_ = std::jthread([this] { run(); });
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() { stop_.raise(); }

  [[nodiscard]] const std::string& address() const { return port_.address(); }
  // Stops it. Each direction of each connection is in one piece.
  std::string capture() {
    stop_.raise();
    thread_.join();
    std::string all;
    for (const End& end : ends_) all += end.received;
    return all;
  }

 private:
  // Ends 2n and 2n + 1 are a pair.
  struct End {
    Fd socket;
    std::string received;
  };

  static SocketAddress place_of(const std::string& text) { return {"127.0.0.1", Address::parse(text).port}; }
  static Fd new_socket() { return Fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

  void run() {
    while (true) {
      std::vector<pollfd> fds{{stop_.fd(), POLLIN}, {listener_.get(), POLLIN}};
      for (const End& end : ends_) fds.push_back({end.socket.get(), POLLIN});
      poll(fds.data(), fds.size(), -1);
      if (fds[0].revents != 0) return;
      for (size_t end = 0; end < ends_.size(); ++end) {
        if (fds[end + 2].revents != 0) pass_on(ends_[end], ends_[end ^ 1U]);
      }
      if (fds[1].revents == 0) continue;
      ends_.push_back({Fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC))});
      ends_.push_back({new_socket()});
      (void)connect(ends_.back().socket.get(), target_.get(), target_.size());
    }
  }

  static void pass_on(End& from, End& to) {
    std::array<char, 65536> bytes{};
    const ssize_t size = read(from.socket.get(), bytes.data(), bytes.size());
    if (size > 0) from.received.append(bytes.data(), size);
    if (size > 0 && send(to.socket.get(), bytes.data(), size, MSG_NOSIGNAL) == size) return;
    for (End* end : {&from, &to}) end->socket = Fd();
  }

  SocketAddress target_;
  Port port_;
  Fd listener_ = new_socket();
  Signal stop_;
  std::vector<End> ends_;
  std::jthread thread_;
};

}  // namespace kvside::test

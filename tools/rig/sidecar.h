// A real kvsided in a directory of its own.
#pragma once

#include <memory>

#include "rig/process.h"

namespace kvside::rig {

// A port on loopback that nobody else gets while this lives, but that a sidecar can listen on, again and again.
class Port {
 public:
  Port();
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  Fd socket_;
  std::string address_;
};

// Null but under tools/test-rdma. There, a sidecar that listens and has chosen no transport demands RDMA on this.
const char* rdma_device();

class Sidecar {
 public:
  enum class Start { kNow, kLater };

  // `command` is what comes before the flags: the program, perhaps after a wrapper that execs it.
  explicit Sidecar(Words sidecar_flags, Start when = Start::kNow, Words command = {program("kvsided")});
  ~Sidecar();

  // If this is set and says yes, a sidecar that goes leaves the end of its log on standard error.
  static inline bool (*has_gone_wrong)() = nullptr;

  // For every sidecar that listens and has chosen no transport.
  static inline Words transport_flags;

  [[nodiscard]] std::string dir() const { return scratch_ / "kvside"; }
  [[nodiscard]] Process& process() const { return *process_; }

  // Starts it and does not wait.
  void launch(const Words& more_flags = {});
  // Waits until it answers, and returns false if it exits instead.
  [[nodiscard]] bool await();
  // Both of those. Throws, with its log, if it exits.
  void start(const Words& more_flags = {});
  int stop(int signal_number = SIGTERM) { return process_->stop(signal_number); }
  // kill -9, then start().
  void restart(const Words& more_flags = {});

  // A number from its `stats` report.
  [[nodiscard]] uint64_t stat(const std::string& name) const;

  Words flags;  // For the next start.

 private:
  Words command_;
  Scratch scratch_;
  std::unique_ptr<Process> process_;
};

// Makes a cluster key with kvctl, and returns the path.
std::string keygen(const std::string& path);

// Flags that make a sidecar listen on `own` and pull from each of `peers`.
Words peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers);

}  // namespace kvside::rig

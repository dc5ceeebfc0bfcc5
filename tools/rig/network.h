// Hosts on networks of their own, for tests and benchmarks. They need root, and touch no network of this machine.
#pragma once

#include "rig/process.h"

namespace kvside::rig {

// A network namespace, with its loopback interface up.
class Host {
 public:
  Host();
  [[nodiscard]] static bool is_possible() { return run({"unshare", "--net", "true"}).status == 0; }

  // Runs shell commands there, and returns their output. Throws if one fails.
  std::string shell(const std::string& commands) const;  // NOLINT(modernize-use-nodiscard)
  // What runs a program there.
  [[nodiscard]] Words command(const std::string& program) const { return {"nsenter", "--net=" + path(), program}; }
  // Opens a socket or a device there.
  [[nodiscard]] Fd open(const std::function<int()>& call) const;
  // A cable from an interface here to one there. Both are up.
  void wire(const std::string& interface, const Host& other, const std::string& others) const;
  [[nodiscard]] uint64_t bytes_received(const std::string& interface) const;

 private:
  [[nodiscard]] std::string path() const { return fmt::format("/proc/{}/ns/net", holder_.pid()); }

  Process holder_{Words{"unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec sleep infinity"}};
};

}  // namespace kvside::rig

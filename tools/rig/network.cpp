#include "rig/network.h"

#include <fcntl.h>
#include <sched.h>

#include <future>

namespace kvside::rig {

Host::Host() {
  if (!eventually([&] { return !holder_.out().empty() || !holder_.running(); }) || !holder_.running()) {
    throw Error(KVS_SYSTEM, "cannot make a network namespace, which needs root: {}", holder_.err());
  }
}

std::string Host::shell(const std::string& commands) const {
  Words words = command("sh");
  words.insert(words.end(), {"-ec", "PATH=$PATH:/usr/sbin:/sbin; " + commands});
  const Outcome outcome = run(words);
  if (outcome.status != 0) throw Error(KVS_SYSTEM, "{}: {}", commands, outcome.err);
  return outcome.out;
}

Fd Host::open(const std::function<int()>& call) const {
  const auto there = [&] {
    const Fd network(::open(path().c_str(), O_RDONLY | O_CLOEXEC));
    Fd opened(setns(network.get(), CLONE_NEWNET) == 0 ? call() : -1);
    if (!opened) throw_errno("cannot open a descriptor in a network namespace");
    return opened;
  };
  return std::async(std::launch::async, there).get();
}

void Host::wire(const std::string& interface, const Host& other, const std::string& others) const {
  shell(fmt::format("ip link add name {0} type veth peer name {1} netns {2}; ip link set {0} up", interface, others,
                    other.holder_.pid()));
  other.shell("ip link set " + others + " up");
}

uint64_t Host::bytes_received(const std::string& interface) const {
  const std::string table = shell("cat /proc/net/dev");
  return std::stoull(table.substr(table.find(" " + interface + ":") + interface.size() + 2));
}

}  // namespace kvside::rig

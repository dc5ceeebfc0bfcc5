// A real directory: Debian's Redis, or the server that $KVSIDE_TEST_SERVER names.
#pragma once

#include <deque>

#include "support/harness.h"

namespace kvside::test {

inline std::string port_of(const Port& port) { return port.address().substr(port.address().find(':') + 1); }

class Shard {
 public:
  explicit Shard(Words more = {}) : flags(std::move(more)) {
    // The package of tools has the server too, under the name of a tool, and starts no service.
    const char* given = std::getenv("KVSIDE_TEST_SERVER");  // NOLINT(concurrency-mt-unsafe)
    std::filesystem::create_symlink(given != nullptr ? given : "/usr/bin/redis-check-rdb", scratch / "server");
  }

  void start() {
    Words words{scratch / "server", "--bind", "127.0.0.1", "--port", port_of(port), "--dir",
                scratch / "",       "--save", ""};
    words.insert(words.end(), flags.begin(), flags.end());
    process = std::make_unique<Process>(words);
    const auto is_ready = [&] { return process->out().find("Ready to accept") != std::string::npos; };
    if (!eventually([&] { return is_ready() || !process->running(); }) || !is_ready()) {
      throw Error(KVS_SYSTEM, "the server did not start: {}{}", process->out(), process->err());
    }
  }
  std::string call(Words words) const {  // NOLINT(modernize-use-nodiscard)
    words.insert(words.begin(), {"redis-cli", "-p", port_of(port)});
    return run(words).out;
  }
  [[nodiscard]] double info(const std::string& name) const {
    const std::string all = call({"info", "all"});
    return std::stod(all.substr(all.find("\n" + name + ":") + name.size() + 2));
  }

  Port port, bus;
  Scratch scratch;
  Words flags;
  std::unique_ptr<Process> process;
};

// With more than one shard it is in cluster mode.
class DirectoryServer {
 public:
  explicit DirectoryServer(size_t count = 1) {
    constexpr size_t kSlots = 16384;
    for (size_t index = 0; index < count; ++index) {
      Shard& shard = shards.emplace_back();
      if (count > 1) shard.flags = {"--cluster-enabled", "yes", "--cluster-port", port_of(shard.bus)};
      shard.start();
      if (count == 1) return;
      shard.call({"cluster", "set-config-epoch", std::to_string(index + 1)});
      shard.call({"cluster", "addslotsrange", std::to_string(kSlots * index / count),
                  std::to_string(kSlots * (index + 1) / count - 1)});
      for (const Shard& other : shards)
        shard.call({"cluster", "meet", "127.0.0.1", port_of(other.port), port_of(other.bus)});
    }
    await();
  }

  [[nodiscard]] std::string url() const { return "redis://" + shards.front().port.address(); }
  void kill() {
    for (Shard& shard : shards) shard.process->stop(SIGKILL);
  }
  // Those that were killed come back empty.
  void revive() {
    for (Shard& shard : shards) {
      if (!shard.process->running()) shard.start();
    }
    await();
  }
  // Beside what is no hint: a mark for each part, and three keys for the members.
  [[nodiscard]] int64_t hints() const {
    int64_t keys = 0;
    for (const Shard& shard : shards) keys += std::stoll(shard.call({"dbsize"}));
    return keys - 256 - 3;
  }

  std::deque<Shard> shards;

 private:
  void await() const {
    for (const Shard& shard : shards) {
      if (shards.size() > 1 && !eventually([&] {
            return shard.call({"cluster", "info"}).starts_with("cluster_state:ok");
          })) {
        throw Error(KVS_SYSTEM, "the shards form no cluster: {}", shard.process->out());
      }
    }
  }
};

}  // namespace kvside::test

// What the environment and the kernel's files say about this machine.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace kvside {

// An empty `given` selects $KVSIDE_DIR, which may be empty too.
inline std::string named_dir(const std::string& given) {
  const char* dir = given.empty() ? std::getenv("KVSIDE_DIR") : given.c_str();  // NOLINT(concurrency-mt-unsafe)
  return dir != nullptr ? dir : "";
}

inline std::filesystem::path sidecar_dir(const std::string& given) {
  const std::string dir = named_dir(given);
  return std::filesystem::absolute(dir.empty() ? "/dev/shm/kvside" : dir);
}

constexpr std::string_view kVariablePrefix = "KVSIDE_";

// The variables that have this prefix and a value.
inline std::map<std::string, std::string> own_variables() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry, name = text.substr(0, text.find('='));
    if (name.starts_with(kVariablePrefix) && text.size() > name.size() + 1) {
      variables.emplace(name, text.substr(name.size() + 1));
    }
  }
  return variables;
}

// These two are empty for what is not there.
inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& directory) {
  std::error_code missing;
  std::vector<std::filesystem::path> entries(std::filesystem::directory_iterator(directory, missing), {});
  std::ranges::sort(entries);
  return entries;
}

inline std::string first_line(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

struct RdmaPort {
  [[nodiscard]] bool is_usable() const { return is_adapter && is_open && is_active; }

  std::string device, name;  // Such as "mlx5_0" and "mlx5_0:1".
  std::set<std::string> interfaces;
  // InfiniBand and RoCE cards are channel adapters. UCX has no reliable connections on the others, such as iWARP.
  bool is_adapter;
  // To this process. A container sees its host's ports in /sys, but may lack them in /dev.
  bool is_open;
  bool is_active;
};

inline std::set<std::string> interfaces_of(const std::filesystem::path& device, const std::filesystem::path& port) {
  std::set<std::string> names;
  // RoCE names them in its table of addresses. IP over InfiniBand only shares the card, and counts its ports from 0.
  for (const auto& address : entries_of(port / "gid_attrs/ndevs")) names.insert(first_line(address));
  for (const auto& interface : entries_of(device / "device/net")) {
    if (std::to_string(std::stoi(port.filename()) - 1) == first_line(interface / "dev_port")) {
      names.insert(interface.filename());
    }
  }
  return names;
}

inline std::vector<RdmaPort> rdma_ports() {
  std::vector<RdmaPort> ports;
  for (const auto& verbs : entries_of("/sys/class/infiniband_verbs")) {
    const std::string name = first_line(verbs / "ibdev");
    const auto device = std::filesystem::path("/sys/class/infiniband") / name;
    for (const auto& port : entries_of(device / "ports")) {
      ports.push_back({.device = name,
                       .name = name + ":" + port.filename().native(),
                       .interfaces = interfaces_of(device, port),
                       .is_adapter = first_line(device / "node_type").ends_with(": CA"),
                       .is_open = access(("/dev/infiniband" / verbs.filename()).c_str(), R_OK | W_OK) == 0,
                       .is_active = first_line(port / "state").ends_with(": ACTIVE")});
    }
  }
  return ports;
}

// The kernel counts the arena once for each card that registers it, and UCX registers its queues and buffers as well.
constexpr uint64_t locked_bytes_for(uint64_t arena_bytes, size_t cards) {
  return (arena_bytes + (uint64_t{256} << 20U)) * cards;
}
constexpr const char* kLockedMemoryRemedy =
    "raise it (ulimit -l unlimited, LimitMEMLOCK=infinity, docker run --ulimit memlock=-1), grant CAP_IPC_LOCK, or use "
    "--transport tcp";

}  // namespace kvside

// How much memory the machine has, and how much its cgroups let a process take.
#pragma once

#include <iterator>
#include <sstream>

#include "base/host.h"
#include "base/size.h"

namespace kvside {

// In the sidecar's directory, for an object's record and its place in the index.
constexpr uint64_t kMetadataBytesPerObject = 144;
constexpr const char* kMemoryLimitNames = "resources.limits.memory, docker run --memory, MemoryMax";

// The words after `key`, on the first line of the file that starts with it.
inline std::vector<std::string> words_after(const std::filesystem::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream rest(line.substr(std::min(key.size(), line.size())));
    if (line.starts_with(key)) return {std::istream_iterator<std::string>(rest), {}};
  }
  return {};
}

// "max", "unlimited" and a missing word give `otherwise`.
inline uint64_t number_in(const std::vector<std::string>& words, size_t index, uint64_t otherwise = UINT64_MAX) {
  return index < words.size() ? parse_size(words[index]).value_or(otherwise) : otherwise;
}

// In bytes, from a file such as /proc/meminfo.
inline uint64_t kib_after(const std::filesystem::path& file, std::string_view key) {
  return number_in(words_after(file, key), 0, 0) * 1024;
}

struct MemoryBudget {
  uint64_t limit = UINT64_MAX;
  uint64_t available = UINT64_MAX;  // Free, or taken by file caches that the kernel can drop.
};

inline MemoryBudget machine_memory() {
  const char* const file = "/proc/meminfo";
  return {kib_after(file, "MemTotal:"), kib_after(file, "MemAvailable:") + kib_after(file, "SwapFree:")};
}

// The least of the process's own cgroup and those above, in version 1 or 2. In a container, the top one is the
// container's.
inline MemoryBudget cgroup_memory(const std::filesystem::path& process = "/proc/self") {
  MemoryBudget least;
  std::ifstream lines(process / "cgroup");
  for (std::string id, controllers, group;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group);) {
    if (!controllers.empty() && controllers != "memory") continue;
    const bool is_v1 = !controllers.empty();
    for (std::filesystem::path path = group;; path = path.parent_path()) {
      const auto folder = std::filesystem::path("/sys/fs/cgroup") / controllers / path.relative_path();
      const auto read = [&](const char* file, uint64_t otherwise, const std::string& key = "") {
        return number_in(words_after(folder / file, key), 0, otherwise);
      };
      const uint64_t limit =
          std::min(read(is_v1 ? "memory.limit_in_bytes" : "memory.max", UINT64_MAX), read("memory.high", UINT64_MAX));
      uint64_t used = read(is_v1 ? "memory.usage_in_bytes" : "memory.current", 0);
      for (const std::string cache : {"active_file ", "inactive_file "}) {
        used -= std::min(used, read("memory.stat", 0, is_v1 ? "total_" + cache : cache));
      }
      least = {std::min(least.limit, limit), std::min(least.available, limit - std::min(limit, used))};
      if (!path.has_relative_path()) break;
    }
  }
  return least;
}

}  // namespace kvside

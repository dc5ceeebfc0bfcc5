#pragma once

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <string>

#include "base/posix.h"

namespace kvside {

enum class Level { kDebug, kInfo, kWarning, kError };
constexpr std::array<std::string_view, 4> kLevelNames{"debug", "info", "warning", "error"};
// Letter case does not count. Throws KVS_INVALID.
Level parse_level(std::string_view text);

// The least level that is written. It may change at any time.
inline std::atomic<Level> log_level = Level::kInfo;
inline std::atomic<uint64_t> log_lines_dropped = 0;

// Lines go to standard error, and so do UCX's warnings.
void start_log(bool as_json);
// Lines with the same `kind` share a rate limit.
void write_log(Level level, const void* kind, std::string line);
// The last words of a sidecar that cannot start or go on.
void log_failure(const std::string& cause);

// Pass other people's text as {:?}, so that it stays on its line.
template <class... Args>
void log(Level level, fmt::format_string<Args...> format, Args&&... args) {
  if (level < log_level) return;
  write_log(level, fmt::string_view(format).data(), fmt::format(format, std::forward<Args>(args)...));
}

// Limits the lines that are logged in a minute.
class Ration {
 public:
  // Returns how many lines were left, including this one.
  unsigned take(unsigned most);

 private:
  unsigned left_ = 0;
  Time period_end_;
};

// Counts what others can cause at will, and logs only so much of it that they cannot fill the disk.
class Tally {
 public:
  void note(const std::string& warning, uint64_t times = 1);
  [[nodiscard]] uint64_t count() const { return count_; }

 private:
  uint64_t count_ = 0;
  Ration ration_;
};

}  // namespace kvside

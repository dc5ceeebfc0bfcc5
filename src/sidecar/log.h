#pragma once

#include <fmt/format.h>

#include <string>

namespace kvside {

enum class Level { kDebug, kInfo, kWarning, kError };

// Lines go to standard error.
void start_log(Level least);
void write_log(Level level, const std::string& line);

// Pass other people's text as {:?}, so that it stays on its line.
template <class... Args>
void log(Level level, fmt::format_string<Args...> format, Args&&... args) {
  write_log(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kvside

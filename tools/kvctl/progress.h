#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace kvctl {

// A bar on standard error, if that is a terminal. It shows only once the work has proved long, and erases itself.
class Progress {
 public:
  Progress(std::string label, uint64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(uint64_t amount);

 private:
  std::string label_;
  uint64_t total_;
  uint64_t done_ = 0;
  bool enabled_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace kvctl

#include "kvctl/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

namespace kvctl {
namespace {

constexpr std::chrono::milliseconds kDrawEvery{200};
constexpr uint64_t kBarWidth = 30;

}  // namespace

Progress::Progress(std::string label, uint64_t total)
    : label_(std::move(label)),
      total_(total),
      enabled_(total > 0 && isatty(STDERR_FILENO) == 1),
      next_draw_(std::chrono::steady_clock::now() + kDrawEvery) {}

Progress::~Progress() {
  if (drawn_) std::cerr << "\r\033[K";
}

void Progress::advance(uint64_t amount) {
  done_ = std::min(total_, done_ + amount);
  if (!enabled_) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_) return;
  next_draw_ = now + kDrawEvery;
  drawn_ = true;
  const std::string bar(done_ * kBarWidth / total_, '#');
  std::cerr << fmt::format("\r{} [{:<{}}] {:3}%", label_, bar, kBarWidth, done_ * 100 / total_);
}

}  // namespace kvctl

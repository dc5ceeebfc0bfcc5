#include "sidecar/loop/workers.h"

namespace kvside {
namespace {

// A buffer of huge pages reaches the device in few segments.
constexpr size_t kHugePageBytes = size_t{2} << 20U, kBufferBytes = 2 * kHugePageBytes;

}  // namespace

Workers::Workers(size_t threads, const Signal& news, Buffers buffers)
    : news_(news), buffers_(buffers == Buffers::kNone ? 0 : threads * kBufferBytes + kHugePageBytes) {
  for (size_t i = 0; i < threads; ++i) {
    std::span<char> buffer;
    if (buffers == Buffers::kForDirectIo) {
      buffer = {&buffers_[-reinterpret_cast<uintptr_t>(&buffers_[0]) % kHugePageBytes + i * kBufferBytes],
                kBufferBytes};
      madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
      madvise(buffer.data(), buffer.size(), MADV_DONTDUMP);
    }
    threads_.emplace_back([this, buffer](const std::stop_token& stop) { run(stop, buffer); });
  }
}

void Workers::post(uint64_t tag, Work work, Time now) {
  if (unfinished_++ == 0) progress_ = now;
  {
    const std::scoped_lock guard(mutex_);
    queue_.emplace_back(tag, std::move(work));
  }
  has_work_.notify_one();
}

size_t Workers::cancel(uint64_t tag) {
  const std::scoped_lock guard(mutex_);
  const size_t dropped = std::erase_if(queue_, [&](const auto& queued) { return queued.first == tag; });
  unfinished_ -= dropped;
  return dropped;
}

void Workers::finish(Time now) {
  std::unique_lock guard(mutex_);
  const std::vector<std::function<void()>> done = std::exchange(done_, {});
  guard.unlock();
  for (const std::function<void()>& next : done) {
    --unfinished_;
    progress_ = now;
    next();
  }
}

void Workers::run(const std::stop_token& stop, std::span<char> buffer) {
  std::unique_lock guard(mutex_);
  while (has_work_.wait(guard, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    const Work work = std::move(queue_.front().second);
    queue_.pop_front();
    guard.unlock();
    std::function<void()> next = work(buffer);
    guard.lock();
    done_.push_back(std::move(next));
    news_.raise();
  }
}

Background::Background(Reactor& reactor) : reactor_(reactor) {
  reactor.watch(news_.fd(), [this] {
    news_.clear();
    worker_.finish(Clock::now());
    return false;
  });
}

void Background::post(std::function<std::function<void()>()> work) {
  worker_.post(
      0, [work = std::move(work)](std::span<char> /*none*/) { return work(); }, Clock::now());
}

}  // namespace kvside

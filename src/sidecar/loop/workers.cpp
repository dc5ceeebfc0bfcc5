#include "sidecar/loop/workers.h"

namespace kvside {
namespace {

// A buffer of huge pages reaches the device in few segments.
constexpr size_t kHugePageBytes = size_t{2} << 20U, kBufferBytes = 2 * kHugePageBytes;

}  // namespace

Workers::Workers(size_t threads, const Signal& news, Buffers buffers)
    : buffers_(buffers == Buffers::kNone ? 0 : threads * kBufferBytes + kHugePageBytes) {
  for (size_t i = 0; i < threads; ++i) {
    std::span<char> buffer;
    if (buffers == Buffers::kForDirectIo) {
      buffer = {&buffers_[-reinterpret_cast<uintptr_t>(&buffers_[0]) % kHugePageBytes + i * kBufferBytes],
                kBufferBytes};
      madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
      madvise(buffer.data(), buffer.size(), MADV_DONTDUMP);
    }
    threads_.emplace_back(
        [queues = queues_, &news, buffer](const std::stop_token& stop) { run(stop, *queues, news, buffer); });
  }
}

void Workers::post(uint64_t tag, Work work, Time now) {
  if (unfinished_++ == 0) progress_ = now;
  {
    const std::scoped_lock guard(queues_->mutex);
    queues_->waiting.emplace_back(tag, std::move(work));
  }
  queues_->has_work.notify_one();
}

size_t Workers::cancel(uint64_t tag) {
  const std::scoped_lock guard(queues_->mutex);
  const size_t dropped = std::erase_if(queues_->waiting, [&](const auto& queued) { return queued.first == tag; });
  unfinished_ -= dropped;
  return dropped;
}

void Workers::finish(Time now) {
  std::unique_lock guard(queues_->mutex);
  const std::vector<std::function<void()>> done = std::exchange(queues_->done, {});
  guard.unlock();
  unfinished_ -= done.size();
  if (!done.empty()) progress_ = now;
  for (const std::function<void()>& next : done) next();
}

// Under the mutex, so that no thread raises the signal afterwards.
void Workers::abandon() {
  const std::scoped_lock guard(queues_->mutex);
  for (std::jthread& thread : threads_) {
    thread.request_stop();
    thread.detach();
  }
}

void Workers::run(const std::stop_token& stop, Queues& queues, const Signal& news, std::span<char> buffer) {
  std::unique_lock guard(queues.mutex);
  while (queues.has_work.wait(guard, stop, [&] { return !queues.waiting.empty(); }) && !stop.stop_requested()) {
    const Work work = std::move(queues.waiting.front().second);
    queues.waiting.pop_front();
    guard.unlock();
    std::function<void()> next = work(buffer);
    guard.lock();
    queues.done.push_back(std::move(next));
    if (!stop.stop_requested()) news.raise();
  }
}

Background::Background(Reactor& reactor, AtEnd at_end, size_t threads)
    : reactor_(reactor), at_end_(at_end), workers_(threads, news_, Workers::Buffers::kNone) {
  reactor.watch(news_.fd(), [this] {
    news_.clear();
    workers_.finish(Clock::now());
    return false;
  });
}

Background::~Background() {
  reactor_.forget(news_.fd());
  if (at_end_ == AtEnd::kAbandon) workers_.abandon();
}

void Background::post(std::function<std::function<void()>()> work) {
  workers_.post(
      0, [work = std::move(work)](std::span<char> /*none*/) { return work(); }, Clock::now());
}

}  // namespace kvside

#include "payload/serves.h"

namespace kvside::payload {
namespace {

// Of all readers together. Streamed layers wait here until they are ready.
constexpr size_t kUnansweredMax = 8 * kServesPerReaderMax;

}  // namespace

void Serves::charge(Entry& entry, Usage* usage, size_t bytes) {
  if (entry.usage != nullptr) *entry.usage = {entry.usage->serves - 1, entry.usage->bytes - entry.bytes};
  if (usage != nullptr) *usage = {usage->serves + 1, usage->bytes + bytes};
  entry.usage = usage;
  entry.bytes = bytes;
}

void Serves::ask(Asked asked) {
  {
    const std::lock_guard lock(mutex_);
    const size_t bytes = asked.read_request.size();
    if (unanswered_.serves >= kUnansweredMax || unanswered_.bytes + bytes > kRangeBytesPerReaderMax) return;
    const auto [entry, is_new] = entries_.try_emplace(asked.number);
    if (!is_new) return;
    charge(entry->second, &unanswered_, bytes);
  }
  board_.post([&](News& news) { news.asked.push_back(std::move(asked)); });
}

std::shared_ptr<const Serve> Serves::find(uint64_t number, Waker waker) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  if (entry.serve->state == Serve::State::kAsked && std::ranges::count(entry.wakers, waker) == 0)
    entry.wakers.push_back(waker);
  return entry.serve;
}

void Serves::start(const Asked& asked, uint64_t reader, uint64_t tag, std::vector<Range> ranges) {
  Spread spread(std::move(ranges));
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(asked.number);
  if (found == entries_.end() || found->second.serve->state != Serve::State::kAsked) return;
  Entry& entry = found->second;
  Usage& usage = by_reader_[entry.reader = reader];
  charge(entry, &usage, spread.memory_bytes());
  if (usage.serves > kServesPerReaderMax || usage.bytes > kRangeBytesPerReaderMax || spread.size() != asked.bytes) {
    return erase(asked.number);
  }
  by_tag_.emplace(entry.tag = tag, asked.number);
  entry.serve->spread = std::move(spread);
  entry.serve->state = Serve::State::kReady;
  const std::vector<Waker> wakers = std::exchange(entry.wakers, {});
  lock.unlock();
  for (const Waker& wake : wakers) wake();
}

void Serves::end(uint64_t number) {
  const std::lock_guard lock(mutex_);
  erase(number);
}

void Serves::stop(uint64_t tag) {
  const std::lock_guard lock(mutex_);
  for (auto next = by_tag_.lower_bound({tag, 0}); next != by_tag_.end() && next->first == tag;) erase((next++)->second);
}

void Serves::erase(uint64_t number) {
  const auto erased = entries_.extract(number);
  if (!erased) return;
  Entry& entry = erased.mapped();
  const Usage* usage = entry.usage;
  charge(entry, nullptr, 0);
  if (usage != &unanswered_ && usage->serves == 0) by_reader_.erase(entry.reader);
  by_tag_.erase({entry.tag, number});
  entry.serve->state = Serve::State::kOver;
  for (const Waker& wake : entry.wakers) wake();
}

}  // namespace kvside::payload

#pragma once

#include "payload/shared.h"
#include "payload/spread.h"

namespace kvside::payload {

// What one reader can make an owner keep: a streamed transfer has a read for each layer, and each has a list of ranges.
constexpr size_t kServesPerReaderMax = 16384, kRangeBytesPerReaderMax = size_t{256} << 20U;

// The owner's side of one read.
struct Serve {
  enum class State { kAsked, kReady, kOver };

  std::atomic<State> state = State::kAsked;
  Spread spread;  // Set before kReady.
};

// The reads that peers have asked for, by number. Any thread may call.
class Serves {
 public:
  explicit Serves(Board& board) : board_(board) {}

  // A reader asks on each stream that it uses, and the engine's user hears only the first.
  void ask(Asked asked);
  // Null if there is no such read. If the user has yet to answer, `waker` is called when that changes.
  std::shared_ptr<const Serve> find(uint64_t number, Waker waker);

  void start(const Asked& asked, uint64_t reader, uint64_t tag, std::vector<Range> ranges);
  void end(uint64_t number);
  void stop(uint64_t tag);

 private:
  struct Usage {
    size_t serves = 0, bytes = 0;
  };
  struct Entry {
    std::shared_ptr<Serve> serve = std::make_shared<Serve>();
    std::vector<Waker> wakers;
    Usage* usage = nullptr;
    size_t bytes = 0;
    uint64_t reader = 0, tag = 0;
  };

  static void charge(Entry& entry, Usage* usage, size_t bytes);
  void erase(uint64_t number);

  Board& board_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Entry> entries_;
  std::set<std::pair<uint64_t, uint64_t>> by_tag_;
  std::unordered_map<uint64_t, Usage> by_reader_;
  Usage unanswered_;
};

}  // namespace kvside::payload

#include "baselines.h"

#include <algorithm>
#include <array>
#include <limits>
#include <list>
#include <set>
#include <unordered_map>

namespace kvside::bench {
namespace {

class Arc {
 public:
  Arc(size_t distinct_blocks, size_t capacity) : capacity_(capacity), entries_(distinct_blocks) {}

  [[nodiscard]] bool holds(uint32_t block) const {
    return entries_[block].list == kRecent || entries_[block].list == kFrequent;
  }

  void access(uint32_t block) {
    const List list = entries_[block].list;
    if (list == kRecentGhosts) {
      recent_target_ = std::min(capacity_, recent_target_ + std::max<size_t>(size(kFrequentGhosts) / size(list), 1));
    } else if (list == kFrequentGhosts) {
      recent_target_ -= std::min(recent_target_, std::max<size_t>(size(kRecentGhosts) / size(list), 1));
    } else if (list == kNone) {
      forget_one();
    }
    if (!holds(block) && size(kRecent) + size(kFrequent) == capacity_) replace(list == kFrequentGhosts);
    move(block, list == kNone ? kRecent : kFrequent);
  }

 private:
  enum List : uint8_t { kRecent, kFrequent, kRecentGhosts, kFrequentGhosts, kNone };
  struct Entry {
    List list = kNone;
    std::list<uint32_t>::iterator position;
  };

  [[nodiscard]] size_t size(List list) const { return lists_[list].size(); }

  void move(uint32_t block, List to) {
    Entry& entry = entries_[block];
    if (entry.list != kNone) lists_[entry.list].erase(entry.position);
    if (to != kNone) entry.position = lists_[to].insert(lists_[to].end(), block);
    entry.list = to;
  }

  void forget_one() {
    const size_t seen_once = size(kRecent) + size(kRecentGhosts);
    if (seen_once == capacity_) {
      move(lists_[size(kRecentGhosts) != 0 ? kRecentGhosts : kRecent].front(), kNone);
    } else if (seen_once + size(kFrequent) + size(kFrequentGhosts) == 2 * capacity_) {
      move(lists_[kFrequentGhosts].front(), kNone);
    }
  }

  void replace(bool for_frequent_ghost) {
    const bool over_target = size(kRecent) > recent_target_ || (for_frequent_ghost && size(kRecent) == recent_target_);
    if (size(kFrequent) == 0 || (size(kRecent) != 0 && over_target)) {
      move(lists_[kRecent].front(), kRecentGhosts);
    } else {
      move(lists_[kFrequent].front(), kFrequentGhosts);
    }
  }

  size_t capacity_;
  size_t recent_target_ = 0;
  std::vector<Entry> entries_;
  std::array<std::list<uint32_t>, kNone> lists_;  // Each oldest first.
};

}  // namespace

Requests::Requests(const kvctl::Trace& trace) {
  std::unordered_map<uint64_t, uint32_t> numbers;
  for (const auto& ids : trace) {
    std::vector<uint32_t>& chain = chains.emplace_back();
    for (const uint64_t id : ids) chain.push_back(numbers.try_emplace(id, numbers.size()).first->second);
    blocks += ids.size();
    routes.push_back(routes.size());
  }
  distinct_blocks = numbers.size();
}

size_t arc_hits(const Requests& requests, size_t capacity_blocks) {
  Arc arc(requests.distinct_blocks, capacity_blocks);
  size_t hits = 0;
  for (const auto& chain : requests.chains) {
    hits += std::ranges::find_if_not(chain, [&](uint32_t block) { return arc.holds(block); }) - chain.begin();
    for (const uint32_t block : chain) arc.access(block);
  }
  return hits;
}

// Time is a block's position in the whole trace. A tail comes after its parent there, so it goes first.
size_t belady_hits(const Requests& requests, size_t capacity_blocks) {
  constexpr size_t kNever = std::numeric_limits<size_t>::max();
  std::vector<size_t> next_use(requests.blocks, kNever);
  std::vector<size_t> previous_use(requests.distinct_blocks, kNever);
  size_t now = 0;
  for (const auto& chain : requests.chains) {
    for (const uint32_t block : chain) {
      if (previous_use[block] != kNever) next_use[previous_use[block]] = now;
      previous_use[block] = now++;
    }
  }

  std::set<size_t> cached;  // The next use of each cached block.
  size_t hits = 0;
  now = 0;
  for (const auto& chain : requests.chains) {
    for (const size_t end = now + chain.size(); now < end; ++now) {
      hits += cached.erase(now);
      if (next_use[now] != kNever) cached.insert(next_use[now]);
    }
    while (cached.size() > capacity_blocks) cached.erase(std::prev(cached.end()));
  }
  return hits;
}

}  // namespace kvside::bench

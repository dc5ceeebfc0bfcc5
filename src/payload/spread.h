#pragma once

#include <algorithm>

#include "payload/transfer.h"

namespace kvside::payload {

// Some of a read's bytes.
struct Fragment {
  uint64_t position, size;
};

// Where the bytes of a read lie in an arena.
class Spread {
 public:
  // What a fragment has of one range.
  struct Part {
    size_t range;
    uint64_t offset, size;
    bool is_first, is_last;  // Of its range.
  };

  Spread() = default;
  explicit Spread(std::vector<Range> ranges) : ends_(std::move(ranges)) {
    for (Range& range : ends_) range.size = size_ += range.size;
  }

  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] size_t ranges() const { return ends_.size(); }
  [[nodiscard]] size_t memory_bytes() const { return ends_.capacity() * sizeof(Range); }
  [[nodiscard]] uint64_t end_of(size_t range) const { return ends_[range].size; }
  [[nodiscard]] bool has(Fragment fragment) const {
    return fragment.position <= size_ && fragment.size <= size_ - fragment.position;
  }

  // Needs has(fragment). No part is empty.
  template <class Visit>
  void for_each(Fragment fragment, const Visit& visit) const {
    const uint64_t end = fragment.position + fragment.size;
    size_t range = std::ranges::upper_bound(ends_, fragment.position, {}, &Range::size) - ends_.begin();
    for (uint64_t at = fragment.position; at < end; ++range) {
      const uint64_t start = range == 0 ? 0 : end_of(range - 1), stop = std::min(end, end_of(range));
      if (stop != at)
        visit(Part{range, ends_[range].offset + at - start, stop - at, at == start, stop == end_of(range)});
      at = stop;
    }
  }

 private:
  std::vector<Range> ends_;  // In place of its size, each has the position at which it ends.
  uint64_t size_ = 0;
};

}  // namespace kvside::payload

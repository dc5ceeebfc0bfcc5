#pragma once

#include <span>
#include <utility>

#include "base/checksum.h"
#include "ucx/wire.h"

namespace kvside::ucx {

// Writes one transfer's stream into its ranges. Whatever the sender claims, it writes nowhere else.
class Landing {
 public:
  Landing(std::span<char> arena, uint64_t transfer, std::vector<Range> ranges)
      : arena_(arena), ranges_(std::move(ranges)), news{.transfer = transfer} {
    take(0, {});
  }

  void take(uint64_t position, std::string_view bytes) {
    if (news.state != Landed::State::kRunning) return;
    if (position != position_) {
      news.state = position == FragmentHeader::kRefused ? Landed::State::kRefused : Landed::State::kBroken;
      return;
    }
    position_ += bytes.size();
    for (; next_ < ranges_.size(); ++next_, filled_ = 0) {
      const Range& range = ranges_[next_];
      const size_t size = std::min<uint64_t>(bytes.size(), range.size - filled_);
      checksum_ = copy_and_checksum(arena_.data() + range.offset + filled_, bytes.data(), size, checksum_);
      bytes.remove_prefix(size);
      filled_ += size;
      if (filled_ < range.size) return;
      news.checksums.push_back(std::exchange(checksum_, 0));
    }
    news.state = Landed::State::kDone;
  }

 private:
  std::span<char> arena_;
  std::vector<Range> ranges_;
  uint64_t position_ = 0;
  size_t next_ = 0;
  uint64_t filled_ = 0;
  uint32_t checksum_ = 0;

 public:
  Landed news;  // What has not been reported yet.
};

}  // namespace kvside::ucx

#include "ucx/landing.h"

#include <algorithm>
#include <utility>

#include "base/checksum.h"

namespace kvside::ucx {

Landing::Landing(std::span<char> arena, uint64_t transfer, std::vector<Range> ranges, bool has_checksums)
    : news{.transfer = transfer},
      arena_(arena),
      ranges_(std::move(ranges)),
      size_(total_bytes(ranges_)),
      has_checksums_(has_checksums) {
  if (has_checksums) advance(nullptr, 0);
}

void Landing::end(Landed::State state) {
  if (is_running()) news.state = state;
}

void Landing::take(uint64_t position, std::string_view bytes, std::optional<uint32_t> owners_checksum) {
  if (position == FragmentHeader::kRefused) return end(Landed::State::kRefused);
  if (position != position_ || bytes.size() > size_ - position_) return end(Landed::State::kBroken);
  if (bytes.empty() && !has_checksums_) {
    if (position_ != size_) return end(Landed::State::kBroken);
    return end(owners_checksum.value_or(checksum_) == checksum_ ? Landed::State::kDone : Landed::State::kCorrupt);
  }
  if (planned_ != 0) return end(Landed::State::kBroken);
  if (is_running()) advance(bytes.data(), bytes.size());
}

std::vector<Get> Landing::plan(uint64_t position, std::string_view places) {
  if (position != planned_ || position_ > planned_ || places.size() % sizeof(Range) != 0) end(Landed::State::kBroken);
  std::vector<Get> gets;
  for (; is_running() && !places.empty(); places.remove_prefix(sizeof(Range))) {
    Range place{};
    std::memcpy(&place, places.data(), sizeof place);
    if (place.size > std::min(kFragmentBytes, size_ - planned_)) end(Landed::State::kBroken);
    for (const size_t first = gets.size(); is_running() && place.size != 0;) {
      while (next_planned_.within == ranges_[next_planned_.range].size) next_planned_ = {next_planned_.range + 1};
      const Range& range = ranges_[next_planned_.range];
      const Get get{place.offset, range.offset + next_planned_.within,
                    std::min(place.size, range.size - next_planned_.within)};
      if (gets.size() != first && gets.back().to + gets.back().size == get.to) {
        gets.back().size += get.size;
      } else {
        gets.push_back(get);
      }
      place = {place.offset + get.size, place.size - get.size};
      next_planned_.within += get.size;
      planned_ += get.size;
    }
  }
  if (!is_running()) gets.clear();
  return gets;
}

void Landing::arrived(uint64_t size) {
  if (is_running()) advance(nullptr, size);
}

void Landing::advance(const char* bytes, uint64_t size) {
  position_ += size;
  const bool checks_whole_fragment = !has_checksums_ && bytes != nullptr;
  if (checks_whole_fragment) checksum_ = checksum(bytes, size, checksum_);
  for (uint64_t done = 0; next_.range < ranges_.size(); next_ = {next_.range + 1}) {
    const Range& range = ranges_[next_.range];
    char* const to = arena_.data() + range.offset + next_.within;
    const size_t part = std::min(size - done, range.size - next_.within);
    if (checks_whole_fragment) {
      copy_unfinished(to, bytes + done, part);
    } else {
      checksum_ =
          bytes != nullptr ? copy_and_checksum(to, bytes + done, part, checksum_) : checksum(to, part, checksum_);
    }
    done += part;
    next_.within += part;
    if (next_.within < range.size) break;
    if (has_checksums_) news.checksums.push_back(std::exchange(checksum_, 0));
  }
  finish_copies();
  if (has_checksums_ && next_.range == ranges_.size()) end(Landed::State::kDone);
}

}  // namespace kvside::ucx

#include "payload/landing.h"

#include <bit>
#include <cstring>

#include "base/checksum.h"

namespace kvside::payload {

Landing::Landing(char* arena, std::vector<Range> ranges, bool has_checksums)
    : arena_(arena), spread_(std::move(ranges)), has_checksums_(has_checksums) {
  if (has_checksums) pass_empty_ranges();
}

Slices Landing::slices_of(Fragment fragment) const {
  Slices slices;
  spread_.for_each(fragment, [&](const Spread::Part& part) { slices.add(arena_ + part.offset, part.size); });
  return slices;
}

std::vector<ucx::Get> Landing::plan(Fragment fragment, std::string_view places) const {
  Slices into = slices_of(fragment);
  std::vector<ucx::Get> gets;
  Range place{};
  while (!into.empty() && (place.size != 0 || places.size() >= sizeof place)) {
    if (place.size == 0) {
      std::memcpy(&place, places.data(), sizeof place);
      places.remove_prefix(sizeof place);
      continue;
    }
    const iovec to = into.rest().front();
    const uint64_t size = std::min<uint64_t>(place.size, to.iov_len);
    gets.push_back({place.offset, static_cast<char*>(to.iov_base), size});
    into.consume(size);
    place = {place.offset + size, place.size - size};
  }
  if (!into.empty() || place.size != 0 || !places.empty())
    throw Error(KVS_INVALID, "its places do not fit the fragment");
  return gets;
}

void Landing::sum(Fragment bytes, Sums& sums) const {
  spread_.for_each(bytes, [&](const Spread::Part& part) {
    if (sums.empty() || (has_checksums_ && part.is_first)) sums.push_back(0);
    sums.back() = checksum(arena_ + part.offset, part.size, sums.back());
  });
}

Fragment Landing::take() {
  if (!returned_.empty()) {
    const auto first = returned_.extract(returned_.begin());
    return {first.key(), first.mapped()};
  }
  constexpr uint64_t kFragmentsLeast = 8;
  const uint64_t most =
      std::clamp<uint64_t>(std::bit_floor(size() / kFragmentsLeast), kFragmentBytes, kFragmentBytesMax);
  const Fragment next{taken_, std::min(most, size() - taken_)};
  taken_ += next.size;
  return next;
}

void Landing::arrived(Fragment fragment, Sums sums) {
  if (!has_checksums_) return (void)(whole_ += fragment.size);
  early_[fragment.position] = {fragment.size, std::move(sums)};
  while (const auto next = early_.extract(whole_)) {
    auto part_sum = next.mapped().second.begin();
    spread_.for_each({whole_, next.mapped().first}, [&](const Spread::Part& part) {
      checksum_ = part.is_first ? *part_sum : join_checksums(checksum_, *part_sum, part.size);
      ++part_sum;
      whole_ += part.size;
      if (!part.is_last) return;
      checksums.push_back(checksum_);
      ++next_range_;
      pass_empty_ranges();
    });
  }
}

void Landing::pass_empty_ranges() {
  for (; next_range_ < spread_.ranges() && spread_.end_of(next_range_) == whole_; ++next_range_) checksums.push_back(0);
}

}  // namespace kvside::payload

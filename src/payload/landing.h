#pragma once

#include <map>

#include "payload/spread.h"
#include "payload/wire.h"

namespace kvside::payload {

// One read's fragments, which arrive in any order. Whatever the owner claims, nothing lands outside the ranges.
//
// The const calls are safe on any thread, for fragments that take() gave.
class Landing {
 public:
  // A checksum for each range that a fragment touches or, without `has_checksums`, one for the fragment.
  using Sums = std::vector<uint32_t>;

  Landing(char* arena, std::vector<Range> ranges, bool has_checksums);

  [[nodiscard]] uint64_t size() const { return spread_.size(); }
  [[nodiscard]] Slices slices_of(Fragment fragment) const;
  // The reads that bring the fragment from these places of the owner's arena. Throws if their size is another.
  [[nodiscard]] std::vector<ucx::Get> plan(Fragment fragment, std::string_view places) const;
  // Adds the next bytes of a fragment, which are now in place.
  void sum(Fragment bytes, Sums& sums) const;

  // The next fragment to get.
  [[nodiscard]] bool has_more() const { return !returned_.empty() || taken_ < size(); }
  Fragment take();
  void give_back(Fragment fragment) { returned_.emplace(fragment.position, fragment.size); }
  void arrived(Fragment fragment, Sums sums);
  [[nodiscard]] bool is_whole() const { return whole_ == size(); }

  std::vector<uint32_t> checksums;  // Those of the next whole ranges, until they are reported.

 private:
  void pass_empty_ranges();

  char* arena_;
  Spread spread_;
  bool has_checksums_;
  uint64_t taken_ = 0, whole_ = 0;
  std::map<uint64_t, uint64_t> returned_;
  std::map<uint64_t, std::pair<uint64_t, Sums>> early_;  // These have arrived before an earlier fragment.
  size_t next_range_ = 0;
  uint32_t checksum_ = 0;  // Of that range, so far.
};

}  // namespace kvside::payload

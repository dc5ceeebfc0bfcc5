// The classes of objects that are expected to behave alike. A kind is a history and a gap.
//
// The numbers are stored in UseHistory::traits. Release 0.1.0 wrote histories alone, which are the kinds of gap 0.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kvside {

using Kind = uint8_t;

namespace kinds {

// The history of a new object is the binary logarithm of how many came with it, or kLastOfBatch; plus kContinuing if
// it continues a prefix that has come back just once, as a conversation does, and not one that many share.
constexpr Kind kLastOfBatch = 7, kContinuing = 8, kPulled = 16, kSpilled = 17, kSpare = 18;
// From here the histories count reuses: first one by one, then in doublings.
constexpr Kind kReusedOnce = 20, kReusedOften = kReusedOnce + 3;
constexpr Kind kHistories = 32;
// A gap is how long the prefix had been idle before its last use, in powers of four epochs.
constexpr Kind kGaps = 5;
constexpr Kind kCount = kHistories * kGaps;

constexpr Kind of(Kind history, unsigned gap) { return gap * kHistories + history; }
constexpr unsigned gap_of(Kind kind) { return kind / kHistories; }
constexpr Kind history_of(Kind kind) { return kind % kHistories; }
constexpr bool was_reused(Kind kind) { return history_of(kind) >= kReusedOnce; }
constexpr bool is_continuing(Kind kind) { return history_of(kind) >= kContinuing && history_of(kind) < kPulled; }
// The other histories have no last use to go by, and so only gap 0.
constexpr unsigned gaps_of(Kind history) { return was_reused(history) || is_continuing(history) ? kGaps : 1; }

// Any number that a record holds stands for some kind.
constexpr Kind from_stored(uint8_t number) {
  return gap_of(number) < gaps_of(history_of(number)) ? number : history_of(number);
}

// Doublings are counted by chance (Morris, 1978). `luck` is at least n with a chance of 1 in 2^n.
constexpr Kind after_reuse(Kind kind, uint32_t idle_epochs, unsigned luck) {
  const Kind before = history_of(kind);
  const bool counts = before + 1 < kHistories && before < kReusedOften + luck;
  const Kind history = was_reused(kind) ? before + (counts ? 1 : 0) : kReusedOnce;
  const unsigned gap = std::min<unsigned>((std::bit_width(idle_epochs) + 1) / 2, kGaps - 1);
  return of(history, gap);
}

// Of an object that was never seen, and that comes with `unseen` like it.
constexpr Kind of_new(Kind parent, uint32_t unseen, bool ends_batch) {
  const Kind size = ends_batch ? kLastOfBatch : std::min<Kind>(std::bit_width(unseen / 2), kLastOfBatch - 1);
  const bool continues = history_of(parent) == kReusedOnce || is_continuing(parent);
  return continues ? of(kContinuing + size, gap_of(parent)) : size;
}

}  // namespace kinds
}  // namespace kvside

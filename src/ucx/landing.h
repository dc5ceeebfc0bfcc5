#pragma once

#include <span>

#include "ucx/wire.h"

namespace kvside::ucx {

// One RDMA read. The offsets are in the owner's arena and in ours.
struct Get {
  uint64_t from, to, size;
};

// Puts one transfer's stream into its ranges. Whatever the owner claims, nothing is written anywhere else.
class Landing {
 public:
  Landing(std::span<char> arena, uint64_t transfer, std::vector<Range> ranges, bool has_checksums);

  // Takes a fragment. A confirmation comes with the owner's checksum.
  void take(uint64_t position, std::string_view bytes, std::optional<uint32_t> owners_checksum = std::nullopt);

  // Takes the data of a places message, and returns the reads that would bring that part of the stream.
  std::vector<Get> plan(uint64_t position, std::string_view places);
  // The next of those is over.
  void arrived(uint64_t size);
  [[nodiscard]] bool awaits_confirmation() const { return is_running() && position_ == size_; }

  [[nodiscard]] bool is_running() const { return news.state == Landed::State::kRunning; }
  // Does nothing if it has ended.
  void end(Landed::State state);

  Landed news;                // What has not been reported yet.
  size_t gets_in_flight = 0;  // While a read is in flight, a card may write to the ranges.

 private:
  struct Cursor {
    size_t range = 0;
    uint64_t within = 0;
  };

  // `bytes` is null if they are in place.
  void advance(const char* bytes, uint64_t size);

  std::span<char> arena_;
  std::vector<Range> ranges_;
  uint64_t size_;
  bool has_checksums_;
  uint64_t position_ = 0, planned_ = 0;
  Cursor next_, next_planned_;
  uint32_t checksum_ = 0;  // Covers the current range so far, or without has_checksums_ the stream.
};

}  // namespace kvside::ucx

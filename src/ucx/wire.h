// The two active messages of a transfer, and what the transfer engine tells its user.
//
// The reader sends an ask, whose data is a ticket that only the engine's user understands. The owner answers with
// the bytes of all the ranges as one stream, cut into fragments. No address ever crosses the network.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvside::ucx {

constexpr unsigned kAskMessage = 1, kFragmentMessage = 2;
constexpr size_t kFragmentBytes = size_t{512} << 10U;
constexpr size_t kTicketBytesMax = size_t{2} << 20U;

struct AskHeader {
  uint64_t transfer;
};

struct FragmentHeader {
  static constexpr uint64_t kRefused = UINT64_MAX;

  uint64_t transfer;
  uint64_t position;  // In the stream, or kRefused.
};

// A header may grow at its end.
template <class Header>
std::optional<Header> read_header(std::string_view bytes) {
  Header header{};
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

struct Range {
  uint64_t offset, size;  // In the arena.
};

// A peer wants to read.
struct Asked {
  uint64_t channel, transfer;
  std::string ticket;
};

// More of a read has come.
struct Landed {
  // After any but kRunning, nothing more is written for this transfer.
  enum class State { kRunning, kDone, kRefused, kBroken };

  uint64_t transfer = 0;
  std::vector<uint32_t> checksums;  // Of the next ranges, which are now whole.
  State state = State::kRunning;
};

}  // namespace kvside::ucx

// The active messages of a transfer, which never go over RDMA, and what the transfer engine tells its user.
//
// The reader sends an ask, with a read request that only the engine's user understands. The owner turns that request
// into ranges, whose bytes form one stream. The owner sends the stream in fragments. But if the reader has the owner's
// RDMA key, the owner sends the places in its arena where the stream lies, and the reader gets those by RDMA.
//
// What a reader sends while it is still connecting can arrive in any order. So a reader's message may rely on an
// earlier message only if that one has been answered, and every ask shows the secret.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvside::ucx {

constexpr unsigned kAskMessage = 1, kFragmentMessage = 2;
constexpr unsigned kGreetingMessage = 3, kKeyMessage = 4, kPlacesMessage = 5, kFinishedMessage = 6;
constexpr size_t kFragmentBytes = size_t{512} << 10U;
constexpr size_t kReadRequestBytesMax = size_t{2} << 20U;

// The data is the secret, if there is one, and then the read request.
struct AskHeader {
  static constexpr uint64_t kConfirm = 1, kOneSided = 2;

  uint64_t transfer;
  uint64_t bytes;  // The length of the stream that the reader has room for.
  uint64_t flags;
  uint64_t secret_bytes;
};

struct FragmentHeader {
  static constexpr uint64_t kRefused = UINT64_MAX;

  uint64_t transfer;
  uint64_t position;  // In the stream, or kRefused.
};

// A fragment with no data, at the stream's end: the owner's ranges stood until the last byte had left.
struct ConfirmationHeader {
  FragmentHeader fragment;
  uint64_t checksum;  // The CRC32C of the whole stream, as the owner read it. The protocol lets an owner leave it out.
};

// A reader with RDMA sends this first. The data is the secret, if there is one. The owner answers with its key.
struct GreetingHeader {
  uint64_t flags;  // None is defined.
};

// The data is the address of the owner's RDMA worker and then the arena's packed rkey, or nothing if it has no RDMA.
struct KeyHeader {
  uint64_t arena_address;
  uint64_t worker_address_bytes;
};

// The data is ranges of the owner's arena.
struct PlacesHeader {
  uint64_t transfer;
  uint64_t position;  // In the stream.
  uint64_t queue;     // Places with the same number are to be read in the order in which they came.
};

// The reader has got all the places, and wants the confirmation.
struct FinishedHeader {
  uint64_t transfer;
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

inline uint64_t total_bytes(std::span<const Range> ranges) {
  uint64_t bytes = 0;
  for (const Range& range : ranges) bytes += range.size;
  return bytes;
}

struct ReadOptions {
  // Whether to report the checksum of each range. If not, a read reports only its end, and is done only when the owner
  // has confirmed it with the checksum of the whole stream.
  bool checksums = true;
  // The owner may take any time over the first byte.
  bool may_wait = false;
};

// A peer wants to read.
struct Asked {
  uint64_t channel, transfer;
  std::string read_request;
  uint64_t bytes = 0;  // To serve any other number is to refuse.
  bool wants_confirmation = false, is_one_sided = false;
};

// More of a read has come.
struct Landed {
  // After any state but kRunning, nothing more is written for this transfer.
  enum class State { kRunning, kDone, kRefused, kBroken, kCorrupt };

  uint64_t transfer = 0;
  std::vector<uint32_t> checksums;  // The checksums of the next ranges, which are now whole.
  State state = State::kRunning;
};

}  // namespace kvside::ucx

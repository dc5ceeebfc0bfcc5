// What a reader names when it asks for bytes: its lease at the owner, and entries of that lease or, if
// that is a side of a transfer, layers.
#pragma once

#include <cstring>
#include <optional>
#include <string>

#include "sidecar/store/holds.h"

namespace kvside {

// Objects up to this size in all come with the reply to a lock, which saves a round trip. The request loops copy them.
constexpr uint64_t kReplyDataBytesMax = uint64_t{128} << 10U;

// What the two sides of a transfer agree on. With no cache on either, there is one layer of one tensor.
struct Cut {
  uint32_t layers = 1, tensors = 1;
};

struct ReadRequest {
  HoldId lease{};
  std::vector<uint32_t> entries;
  Cut cut;

  [[nodiscard]] std::string pack() const {
    return std::string(reinterpret_cast<const char*>(&lease), sizeof lease)
        .append(reinterpret_cast<const char*>(&cut), sizeof cut)
        .append(reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(uint32_t));
  }

  static std::optional<ReadRequest> unpack(std::string_view bytes) {
    constexpr size_t kHead = sizeof lease + sizeof cut;
    if (bytes.size() <= kHead || bytes.size() % sizeof(uint32_t) != 0) return std::nullopt;
    ReadRequest read_request{.entries = std::vector<uint32_t>((bytes.size() - kHead) / sizeof(uint32_t))};
    std::memcpy(&read_request.lease, bytes.data(), sizeof lease);
    std::memcpy(&read_request.cut, bytes.data() + sizeof lease, sizeof cut);
    std::memcpy(read_request.entries.data(), bytes.data() + kHead, bytes.size() - kHead);
    return read_request;
  }
};

}  // namespace kvside

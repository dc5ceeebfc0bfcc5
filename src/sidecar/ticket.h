// What a reader names when it asks for bytes: its lease at the owner, and entries of that lease.
#pragma once

#include <cstring>
#include <optional>
#include <string>

#include "sidecar/holds.h"

namespace kvside {

struct Ticket {
  HoldId lease{};
  std::vector<uint32_t> entries;

  [[nodiscard]] std::string pack() const {
    return std::string(reinterpret_cast<const char*>(&lease), sizeof lease)
        .append(reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(uint32_t));
  }

  static std::optional<Ticket> unpack(std::string_view bytes) {
    if (bytes.size() <= sizeof lease || bytes.size() % sizeof(uint32_t) != 0) return std::nullopt;
    Ticket ticket{.entries = std::vector<uint32_t>((bytes.size() - sizeof lease) / sizeof(uint32_t))};
    std::memcpy(&ticket.lease, bytes.data(), sizeof lease);
    std::memcpy(ticket.entries.data(), bytes.data() + sizeof lease, bytes.size() - sizeof lease);
    return ticket;
  }
};

}  // namespace kvside

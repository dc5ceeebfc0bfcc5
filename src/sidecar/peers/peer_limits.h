// Bounds what one peer holds on this node at a time, so that it cannot crowd out the clients or the other peers.
#pragma once

#include <memory>
#include <unordered_map>

#include "sidecar/loop/log.h"
#include "sidecar/store/holds.h"

namespace kvside {

// A lease here is what a peer has locked, opened or is pushing. Its owner is the peer.
class PeerLimits {
 public:
  PeerLimits(const Objects& objects, uint64_t bytes_max) : objects_(objects), bytes_max_(bytes_max) {}

  // Throws KVS_LIMIT if the peer has too many.
  void open(HoldId lease, bool is_push);
  // Returns how many of the leading objects fit. One that the peer has pinned already costs nothing.
  size_t pin(HoldId lease, std::span<const Slot> slots);
  // Charges an object that the peer pushes, and returns whether it fits. In a lease that is no peer's, every object
  // fits.
  bool reserve(HoldId lease, uint64_t size);
  void close(HoldId lease);
  // Counts a request whose answer is put off, for as long as the result is kept. Throws KVS_LIMIT.
  [[nodiscard]] std::shared_ptr<void> wait(uint64_t peer);

  // What a peer is told when nothing fits.
  [[nodiscard]] Error past_bytes() const;
  [[nodiscard]] uint64_t bytes_max() const { return bytes_max_; }

  Tally refusals;

 private:
  struct Charge {
    bool is_push = false;
    std::vector<Slot> pinned;
    uint64_t bytes_reserved = 0;
  };
  struct Pin {
    uint64_t leases, bytes;
  };
  struct Account {
    std::unordered_map<uint64_t, Charge> leases;
    std::unordered_map<Slot, Pin> pins;
    size_t pushes = 0;
    uint64_t bytes = 0;
  };

  bool take(uint64_t owner, Account& account, uint64_t bytes);
  void note(uint64_t owner, const Error& cause);
  [[noreturn]] void refuse(uint64_t owner, size_t limit, std::string_view of);

  const Objects& objects_;
  uint64_t bytes_max_;
  std::unordered_map<uint64_t, Account> accounts_;
  std::unordered_map<uint64_t, size_t> waits_;  // By peer.
};

}  // namespace kvside

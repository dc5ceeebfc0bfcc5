// Hands the prefixes that are most worth keeping to peers, by pushes, before this node goes.
#pragma once

#include <unordered_set>

#include "sidecar/cluster/peer_server.h"

namespace kvside {

class Drain final : public Task {
 public:
  struct Handed {
    uint64_t objects = 0, bytes = 0;
  };

  Drain(uint64_t id, Hold& hold, Peers& peers, Store& store, Jobs& jobs, std::vector<Address> heirs, uint64_t bytes_max,
        Time deadline, std::shared_ptr<Handed> handed)
      : Task(id, hold, 1, deadline),
        peers_(peers),
        store_(store),
        jobs_(jobs),
        heirs_(std::move(heirs)),
        bytes_max_(bytes_max),
        handed_(std::move(handed)) {}

  void start(Time now) { tick(now); }
  void tick(Time now) override;

 private:
  struct Candidate {
    std::pair<bool, uint64_t> heat;  // Whether the object was ever hit, and its last use.
    Slot slot = kNoSlot;
    uint32_t serial = 0;
  };
  struct Flight {
    HoldId hold;
    std::shared_ptr<const Outcome> outcome;
    Candidate tip;
    Address heir;
  };

  void scan();
  void keep_hottest(size_t count);
  void pick_tips();
  [[nodiscard]] bool is_there(Slot slot, uint32_t serial) const;
  // The chain that ends at `tip`. It starts at the root, or after the last object that is left out.
  [[nodiscard]] std::vector<Slot> chain_to(Slot tip, const std::vector<bool>& is_left_out) const;
  void push(const Candidate& tip, Time now);
  void land(const Flight& flight);
  void disinherit(const Address& heir, const Candidate& tip, std::string_view cause);
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return "peers to take the rest"; }

  Peers& peers_;
  Store& store_;
  Jobs& jobs_;
  std::vector<Address> heirs_;
  uint64_t bytes_max_;
  std::shared_ptr<Handed> handed_;

  Slot next_slot_ = 1;                 // kNoSlot after the scan.
  std::vector<Candidate> candidates_;  // After the scan, the ends of chains, with the hottest last.
  std::vector<Flight> flights_;
  std::unordered_set<uint64_t> counted_;
  std::string last_cause_ = "this node has no peer";
  size_t next_heir_ = 0;
};

}  // namespace kvside

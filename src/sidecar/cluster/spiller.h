// Makes one pool of the nodes' memory. A node hands its next victims to peers with more room or colder objects, takes
// theirs in turn, and learns which of its own objects have a copy elsewhere. store/front.h has the rules.
#pragma once

#include <list>

#include "sidecar/cluster/peer_server.h"
#include "sidecar/cluster/survey.h"
#include "sidecar/store/front.h"

namespace kvside {

class Spiller final : Observer {
 public:
  // The nodes that this node's locks can find an object on.
  struct Pool {
    std::function<std::vector<Address>()> members;  // Without those that drain.
    std::function<bool(uint64_t incarnation)> has;
  };

  // Adds the verbs `spill` and `copied` to the server for peers.
  Spiller(const Config& config, Peers& peers, Reactor& reactor, Store& store, Jobs& jobs, Pool pool);

  // Call after every turn. Does a bounded amount of work, and returns when more is due.
  Time tick(Time now);
  // The answer to the survey `room`, as JSON.
  std::string room(const Request& request);
  [[nodiscard]] uint64_t bytes_spilled() const { return bytes_spilled_; }

 private:
  struct Victim {
    Slot slot;
    uint32_t serial;
    uint64_t last_use;
  };
  // A run goes to one peer, a piece at a time.
  struct Flight {
    Address peer;
    std::vector<Victim> victims;  // Parents first.
    size_t next = 0, end = 0;     // The piece.
    uint64_t bytes_left = 0, bytes_pinned = 0;
    HoldId hold{};
    std::shared_ptr<const Outcome> outcome;  // Null between pieces.
  };

  void stored(Slot slot, const Arrival& arrival) override;
  void removed(Slot /*slot*/, Departure /*why*/) override {}
  void flushed(const NamespaceRecord& /*space*/) override {}

  [[nodiscard]] Front::Space space() const;
  [[nodiscard]] bool may_spill(Slot slot) const;
  [[nodiscard]] bool takes_from(std::string_view role) const;
  void take(const Request& request, const Caller& caller);
  void note_copies(const Request& request);

  void ask_for_room(Time now);
  void hear(std::span<const Survey::Row> rows);
  bool start_run();
  [[nodiscard]] bool is_unchanged(const Victim& victim) const;
  // These two return whether the flight goes on.
  bool send_piece(Flight& flight, Time now);
  bool land(Flight& flight, Time now);
  void give_up(const Flight& flight);

  Peers& peers_;
  Store& store_;
  Jobs& jobs_;
  Eviction& eviction_;
  Pool pool_;
  uint64_t bytes_per_second_;
  Front front_;

  // What this node's clients have stored or pulled: in this turn, since the front was last at rest, and since the peers
  // were last asked.
  uint64_t bytes_new_ = 0, burst_bytes_ = 0, bytes_since_asked_ = 0;
  uint64_t batch_bytes_ = 0;  // The largest of this turn.
  bool is_due_ = false, is_asking_ = false;
  std::vector<Address> partners_;
  std::vector<Room> rooms_;              // One for each partner.
  std::map<std::string, Time> resting_;  // Peers that failed, and when to try them again.
  std::list<Flight> flights_;
  Time clock_ = Clock::now(), next_send_;
  uint64_t bytes_spilled_ = 0;
};

}  // namespace kvside

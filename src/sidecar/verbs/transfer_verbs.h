// The verbs that start and follow tasks. What this node can check is checked first, so a refusal leaves no task.
#pragma once

#include "sidecar/transfers/copier.h"
#include "sidecar/verbs/verbs.h"

namespace kvside {

class TransferVerbs {
 public:
  // Adds the verbs to the node's server.
  TransferVerbs(const NodeParts& node, Reactor& reactor, std::span<char> arena);

 private:
  void transfer(HoldId id, const Request& request, Time now);
  void receive(HoldId id, const Request& request, Time now);
  Sliced push(Caller caller);
  void link(HoldId id, const Request& request, Time now);
  void unlink(HoldId id, const Request& request, Time now);

  void reply(HoldId task, const Caller& caller);
  // Throws without --listen.
  Peers& peers() { return need_peers(peers_); }
  void copy(HoldId id, const Side& from, const Side& to, Time now, Time deadline);
  void push_side(HoldId id, const Side& from, const Side& to, const Request& request, Time now);
  std::vector<Address> addresses_of(const Request& request);

  Store& store_;
  Jobs& jobs_;
  Sessions& sessions_;
  Verifier& verifier_;
  Peers* peers_;
  Copier copier_;
};

}  // namespace kvside

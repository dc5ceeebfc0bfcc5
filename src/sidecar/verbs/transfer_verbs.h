// Turns a client's request into a task. What this node can check is checked first, so a refusal leaves no task.
#pragma once

#include "sidecar/cluster/peer_server.h"
#include "sidecar/transfers/copier.h"

namespace kvside {

class TransferVerbs {
 public:
  TransferVerbs(Reactor& reactor, std::span<char> arena, Store& store, Jobs& jobs, Verifier& verifier, Peers* peers);

  void transfer(HoldId id, const Request& request, Time now);
  void receive(HoldId id, const Request& request, Time now);
  void push(HoldId id, const Request& request, Time now);
  void link(HoldId id, const Request& request, Time now);
  void unlink(HoldId id, const Request& request, Time now);
  void ready(HoldId task, uint64_t layers);

  // Throws without --listen.
  Peers& peers() { return need_peers(peers_); }

 private:
  void copy(HoldId id, const Side& from, const Side& to, Time now, Time deadline);
  void push_side(HoldId id, const Side& from, const Side& to, const Request& request, Time now);
  std::vector<Address> addresses_of(const Request& request);

  Store& store_;
  Jobs& jobs_;
  Verifier& verifier_;
  Peers* peers_;
  Copier copier_;
};

// Checks a request for a cache.
kvs_cache_layout cache_layout(const Request& request);

}  // namespace kvside

// The receiver's part of a push. Peers never write here: a push asks this node to pull, so only this node decides
// where bytes land, and knows when they have.
#pragma once

#include "sidecar/transfers/peer_leases.h"
#include "sidecar/transfers/receive.h"

namespace kvside {

class PushHandler {
 public:
  // Adds the verbs `push` and `progress` to the server for peers.
  PushHandler(PeerContext& shared, Links& links, PeerLeases& peer_leases, const Role& role, RequestServer& server);

  // Grants the caller a lease on the objects that its request names, and pulls those that are not here from the caller.
  // `ticket` and `idle_us` are as in FetchSources.
  Hold& pull_objects(const Caller& caller, uint64_t ticket, Time now, std::optional<uint64_t> idle_us = {});
  void push(const Request& request, const Caller& caller, Time now, std::optional<uint64_t> idle_us = {});

  Receive::Open receives;
  // The link to the sidecar that sent this request.
  LinkRef link_back(const Caller& caller, Time now);

 private:
  void progress(const Request& request, const Caller& caller, Time now);
  void take_part(const Caller& caller, Time now);
  void answer(const Caller& caller, HoldId id);

  PeerContext& shared_;
  Store& store_;
  Jobs& jobs_;
  Links& links_;
  PeerLeases& peer_leases_;
};

// Where the peer that sent the request listens.
Address address_of(const Caller& caller);

}  // namespace kvside

// The receiver's part of a push. Peers never write here: a push asks this node to pull, so only this node decides
// where bytes land, and knows when they have.
#pragma once

#include "sidecar/fetch/fetch.h"
#include "sidecar/transfers/peer_leases.h"
#include "sidecar/transfers/receive.h"

namespace kvside {

class PushHandler {
 public:
  PushHandler(Fetch::Shared& shared, Jobs& jobs, Links& links, PeerLeases& peer_leases, RequestServer& router)
      : shared_(shared), store_(shared.store), jobs_(jobs), links_(links), peer_leases_(peer_leases), router_(router) {}

  void push(const Request& request, const Caller& caller, Time now);
  void progress(const Request& request, const Caller& caller, Time now);
  // These two are for the peer whose request is being handled.
  [[nodiscard]] Address address_of(const Request& request) const;
  std::shared_ptr<Link> link_back(const Request& request, Time now);

  Receive::Open receives;

 private:
  void take_objects(const Request& request, Time now);
  void take_part(const Request& request, Time now);
  void answer(const Caller& caller, HoldId id);

  Fetch::Shared& shared_;
  Store& store_;
  Jobs& jobs_;
  Links& links_;
  PeerLeases& peer_leases_;
  RequestServer& router_;
};

}  // namespace kvside

// The forwarder to a queue at a peer. It keeps one `follow` waiting there as a long poll, and at most one `forward` or
// `recall`.
#pragma once

#include "sidecar/cluster/peer_server.h"
#include "sidecar/handoff/forwarder.h"

namespace kvside {

class RemoteForwarder final : public Forwarder {
 public:
  RemoteForwarder(Queues& queues, const std::string& place, Peers* peers);

  Time step(Time now) override;
  void ask_anew() override;
  bool link_changed(const Link& link, Time now) override;
  bool replied(const Link& link, const Reply& reply, Time now) override;

 private:
  bool connect(Time now);
  void take(const Reply& reply, Time now);
  void forward(Ticket& ticket, Time now);
  // Throws if it cannot be sent.
  uint64_t send(Request request, Time now);
  void fail(kvs_status why, std::string_view cause, Time now);

  Peers* peers_;
  std::string address_, name_;
  LinkRef link_;                           // Set only while the link is needed, so that an unlink can drain.
  uint64_t follow_id_ = 0, offer_id_ = 0;  // The requests that have no reply yet.
  size_t recalls_sent_ = 0;
  uint64_t lease_id_ = 0;  // At the peer, while it pulls. The offer is then sent again, to wait for more.
  Time retry_at_;
};

}  // namespace kvside

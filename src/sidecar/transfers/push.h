// The sender's task of a push. It asks the peer to pull, keeps what that reads in place, and waits for the outcome.
#pragma once

#include "sidecar/loop/task.h"
#include "sidecar/peers/link.h"
#include "sidecar/transfers/peer_leases.h"

namespace kvside {

class Push final : public Task {
 public:
  // `ask` is the encoded `push` request, but for its id. With no `source` it names objects, which `hold` has locked.
  Push(uint64_t id, Hold& hold, PeerLeases& peer_leases, LinkRef link, std::string ask, std::optional<Selection> source,
       size_t items, Time deadline);

  void start(Time now);
  [[nodiscard]] std::string_view kind() const override { return "push"; }
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;
  void verified(bool is_good, Time now) override;
  void ready(uint64_t layers) override;

 private:
  void send(Request request, Time now);
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return "peer " + link_->address().text(); }

  PeerLeases& peer_leases_;
  LinkRef link_;
  std::string ask_;
  std::optional<Selection> source_;  // Until the link is up.
  bool has_source_, is_streamed_ = false, is_verified_ = false, was_sent_ = false;
  uint64_t layers_ready_ = 0;
};

}  // namespace kvside

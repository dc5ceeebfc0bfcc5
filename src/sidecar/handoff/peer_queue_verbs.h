// The verbs by which a peer feeds a queue here. A ticket enters only once its objects are here too, by the same fetch
// as serves a lock.
#pragma once

#include "sidecar/handoff/queue_manager.h"

namespace kvside {

class PeerQueueVerbs {
 public:
  // Adds the verbs to the server for peers.
  PeerQueueVerbs(QueueManager& manager, Peers& peers, uint64_t arena_bytes);

 private:
  [[nodiscard]] bool is_draining() const { return peers_.role.is_draining; }
  Queue& queue_of(const Caller& caller);
  void follow(const Request& request, const Caller& caller);
  void recall(const Request& request, const Caller& caller);
  void forward(const Request& request, const Caller& caller);
  // Throws KVS_INVALID if this node could never hold the ticket.
  void check_fits(const Request& request, const TicketInfo& info) const;
  // Returns false if the ticket is new, has not expired, and there is room for it.
  bool answer_early(const Queue& queue, const TicketInfo& info, bool has_expired, const Caller& caller);
  void finish(HoldId lease, const Request& request, const Caller& caller);

  QueueManager& manager_;
  Store& store_;
  Jobs& jobs_;
  Peers& peers_;
  uint64_t arena_bytes_;
};

}  // namespace kvside

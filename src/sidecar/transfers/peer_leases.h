// What peers may hold on this node for a while, and read: objects that they have locked, and sides of transfers.
//
// No kernel reports a remote death, so these leases expire. That is safe, since a reader of locked objects checks them
// against the checksums in the lock's reply, and a reader of a side against those that the engine took while the lease
// stood.
#pragma once

#include "sidecar/fetch/context.h"
#include "sidecar/peers/links.h"
#include "sidecar/peers/role.h"
#include "sidecar/transfers/selection.h"

namespace kvside {

class PeerLeases {
 public:
  // Adds the verbs `lock`, `open`, `verify`, `renew` and `unlock` to the server for peers.
  PeerLeases(PeerContext& context, const Links& links, const Role& role, Reactor& reactor, RequestServer& server);

  void serve(payload::Asked ask);

  // Starts the lease that the request numbers. When that ends, so do the hold and the job that have its id.
  HoldId grant(const Request& request, bool is_push, Time now);
  // Starts the lease for a push of objects, with a hold on those of the first slice that are here already.
  Hold& grant(const Request& request, const Query& pushed, Time now);
  // Returns the lease that the request targets.
  HoldId renew(const Request& request, Time now);
  void end(HoldId id);

  // The source of one of this node's pushes. Asks for layers that are not ready wait here.
  void offer(uint64_t push, uint64_t reader, Selection source, uint64_t layers_ready);
  void ready(uint64_t push, uint64_t layers);
  void withdraw(uint64_t push) { end({own_, push}); }

  void end_expired(Time now);
  [[nodiscard]] Verifier& verifier() const { return fetches_.verifier; }
  [[nodiscard]] uint64_t bytes_served() const { return bytes_served_; }

 private:
  struct Export {
    Time expiry;
    uint64_t reader = 0;
    bool was_read = false;
    std::optional<Selection> side;
    uint64_t layers_ready = KVS_LAYERS_MAX;
    std::vector<payload::Asked> waiting;
    std::optional<Caller> opened_by;  // An open side counts against its connection.
  };

  void lock(const Request& request, const Caller& caller, Time now);
  Reply lock_ticket(const Request& request, Time now);
  // Gives the reply the extents and the times to live of these objects. They last until the next call.
  void describe(std::span<const Slot> slots, Reply& reply);
  // Gives the reply the bytes of its extents too, if they are few enough. They last until the next call.
  void attach_data(const Request& request, Reply& reply);
  void count_served(uint64_t reader, uint64_t bytes, bool is_one_sided);
  // An `open` is answered once the source's objects have been checked.
  void open(const Request& request, const Caller& caller, Time now);
  HoldId start_open(const Request& request, Time now);
  // Charges the objects to the lease's peer. If they do not all fit, it ends the lease and throws KVS_LIMIT.
  void charge(HoldId lease, std::span<const Slot> slots);
  // Charges as many leading keys as fit, and returns their number. If none fits, it ends the lease and throws
  // KVS_LIMIT.
  size_t charge_leading(HoldId lease, std::span<const Slot> slots, size_t ranks);
  // ranges_of() throws unless all that the read request names is inside the lease.
  std::vector<payload::Range> ranges_of(HoldId lease, const ReadRequest& read_request);
  static std::vector<payload::Range> ranges_of(const Selection& side, const ReadRequest& read_request);

  Fetches& fetches_;
  Store& store_;
  payload::Engine& engine_;
  Jobs& jobs_;
  const Links& links_;
  PeerLimits& peer_limits_;
  const FlushOrders& orders_;
  uint64_t own_;
  std::map<HoldId, Export> leases_;
  std::vector<Extent> extents_;
  std::vector<uint32_t> ttls_;
  std::string data_;
  Timer expiry_;
  uint64_t bytes_served_ = 0;
};

// How long the peer that sent this wants its lease to last.
Millis lease_life(const Request& request);
// A lease lasts three of the peer's timeouts, and the peer must get an answer well within one timeout.
inline Millis answer_within(const Request& request) { return lease_life(request) / 6; }

}  // namespace kvside

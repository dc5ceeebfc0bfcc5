// What --listen adds to a sidecar: the server for peers, the links to them, and the engine that moves the payload.
#pragma once

#include "sidecar/cluster/valkey.h"
#include "sidecar/peers/auth.h"
#include "sidecar/peers/listeners.h"
#include "sidecar/transfers/push_handler.h"

namespace kvside {

class Peers {
 public:
  // Where to listen and for whom, checked before the arena is filled.
  struct Place {
    explicit Place(const Config& config);
    // Throws if a port is taken, so that such a start neither wipes nor grows the cache.
    void check_port() const;

    Listeners::Plan ports;
    payload::Devices devices;
    std::optional<ValkeyServer> directory;
  };

  Peers(const Config& config, const Place& place, const ClusterKeys& keys, zmq::context_t& sockets, Reactor& reactor,
        const Records& records, std::span<char> arena, int arena_file, Fetches& fetches, FlushOrders& flush_orders);

  // Only for a node that has started with keys.
  void set_keys(const ClusterKeys& keys, Time now);
  void set_role(std::string_view name, Time now);

  [[nodiscard]] const std::string& address() const { return role.address; }

  uint16_t stream_port;            // 0 for that of --listen.
  std::unique_ptr<PeerAuth> auth;  // Null if there is no key. It outlives the sockets of its context.
  Role role;
  PeerLimits limits;
  FlushOrders& orders;
  payload::Engine engine;
  Listeners listeners;
  PeerContext context;
  Links links;
  RequestServer server;
  PeerLeases leases;
  PushHandler pushes;

 private:
  // Null in a cluster with no key. Throws KVS_DENIED if the caller's key has been withdrawn.
  const PeerAuth::Pass* authenticate(const Caller& caller) const;
  void greet(const Request& hello, const Caller& caller);
  bool take_news();
};

inline Peers& need_peers(Peers* peers) {
  if (peers == nullptr) throw Error(KVS_INVALID, "this sidecar cannot have peers; start it with --listen HOST:PORT");
  return *peers;
}

}  // namespace kvside

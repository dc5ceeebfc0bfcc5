// All that a sidecar with --listen adds: the links, the transfer engine, and the service for other peers.
#pragma once

#include "sidecar/cluster/valkey.h"
#include "sidecar/transfers/push_handler.h"

namespace kvside {

class Cluster;

class Peers {
 public:
  // Where to listen and for whom, checked before the arena is filled.
  struct Place {
    explicit Place(const Config& config);
    // Throws if a port is taken, so that such a start neither wipes nor grows the cache.
    void check_port() const;

    ucx::SocketAddress address;  // With UCX's port.
    uint16_t port;
    ucx::Devices devices;
    ClusterKeys keys;
    std::optional<ValkeyServer> directory;
  };

  Peers(const Config& config, const Place& place, zmq::context_t& context, Reactor& reactor, const Records& records,
        std::span<char> arena, Fetches& fetches, Jobs& jobs, Removals& removals);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  // Starts to pull what the lease lacks, unless no peer is there to ask. Returns whether it did.
  bool fetch(Hold& lease, const Query& query, Millis timeout, Time now);
  // Call after every turn of the reactor, and again by next_check().
  void tick(Time now);
  [[nodiscard]] Time next_check() const;

  // Reads --cluster-key again. If that fails, it logs why and keeps the keys that it has.
  void reload_keys(Time now);

  void set_role(std::string_view role, Time now);
  [[nodiscard]] std::string_view role() const { return router_.role; }
  // These three throw KVS_DENIED.
  void check_takes_work() const;
  void check_may_send() const;
  void check_may_receive() const;

  [[nodiscard]] Cluster& cluster() const { return *cluster_; }
  FlushOrders& orders() { return orders_; }
  Links& links() { return links_; }
  PeerLeases& peer_leases() { return peer_leases_; }
  PushHandler& push_handler() { return push_handler_; }
  RequestServer& router() { return router_; }
  Receive::Open& receives() { return push_handler_.receives; }
  Fetch::Shared& shared() { return shared_; }

  [[nodiscard]] const Links& links() const { return links_; }
  [[nodiscard]] uint64_t bytes_served() const { return peer_leases_.bytes_served(); }
  [[nodiscard]] std::string address() const { return endpoint_.substr(std::string_view("tcp://").size()); }
  [[nodiscard]] uint16_t ucx_port() const { return engine_.port(); }
  [[nodiscard]] bool is_tunnelled() const { return ucx_port() == 0; }
  [[nodiscard]] const std::string& devices() const { return devices_; }
  [[nodiscard]] const ucx::Engine& engine() const { return engine_; }
  [[nodiscard]] std::string fingerprints() const { return auth_ ? auth_->fingerprints() : ""; }
  [[nodiscard]] uint64_t auth_refusals() const { return auth_ ? auth_->refusals.count() : 0; }
  [[nodiscard]] uint64_t limit_refusals() const { return peer_limits_.refusals.count(); }

  // Returns whether the request was one for a queue.
  std::function<bool(const Request&, const Caller&)> on_request;

 private:
  ucx::Engine make_engine(const Config& config, const Place& place, std::span<char> arena);
  void handle(const Request& request, const Caller& caller);
  bool take_news();

  Jobs& jobs_;
  std::string devices_, key_file_;
  std::string endpoint_;            // Once it is bound, with the port that was picked.
  std::unique_ptr<PeerAuth> auth_;  // Null if there is no key. It outlives the sockets of its context.
  PeerLimits peer_limits_;
  FlushOrders orders_;
  ucx::Engine engine_;
  Fetch::Shared shared_;
  Links links_;
  PeerLeases peer_leases_;
  RequestServer router_;
  PushHandler push_handler_;
  std::unique_ptr<Cluster> cluster_;
};

inline Peers& need_peers(Peers* peers) {
  if (peers == nullptr) throw Error(KVS_INVALID, "this sidecar cannot have peers; start it with --listen HOST:PORT");
  return *peers;
}

}  // namespace kvside

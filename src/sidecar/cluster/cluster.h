// A node's part in a cluster: it discovers the other nodes, surveys them, spills to them, and drains before it leaves.
#pragma once

#include "sidecar/cluster/cluster_index.h"
#include "sidecar/cluster/dns_discovery.h"
#include "sidecar/cluster/drain.h"
#include "sidecar/cluster/spiller.h"

namespace kvside {

class Cluster {
 public:
  Cluster(const Config& config, const Peers::Place& place, Peers& peers, Reactor& reactor, Store& store, Jobs& jobs);

  // survey(), drain() and resume() are clients' verbs. The first two answer later.
  void survey(const Request& request, const Caller& caller);
  void drain(const Request& request, const Caller& caller);
  void resume(const Caller& caller);
  void set_role(std::string_view name, Time now);
  // Adds the peers that a client's lock asks. A peer that is away sets `shortfall`.
  void add_sources(FetchSources& sources, kvs_status& shortfall, Time now);

  std::optional<ClusterIndex> directory;
  Spiller spiller;
  std::function<std::string()> own_stats;

 private:
  // This node's part of a survey. The reply has JSON. At the deadline it has KVS_RUNNING, and the request can be
  // repeated.
  void answer(const Request& request, Time deadline, const Removals::Done& done);
  void probe(const LinkRef& link, Time deadline, const Removals::Done& done);
  // Tells the directory of the node's role, and whether it drains.
  void describe();
  [[nodiscard]] std::vector<Address> others(bool with_draining) const;
  [[nodiscard]] bool is_asked_by_locks(uint64_t incarnation) const;

  Peers& peers_;
  Store& store_;
  Jobs& jobs_;
  DnsDiscovery dns_discovery_;
  uint64_t arena_bytes_;
  HoldId drain_{};
  size_t probes_ = 0;
};

}  // namespace kvside

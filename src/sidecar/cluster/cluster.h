// What a node does as one of many: it finds the others, answers for all of them, and takes its leave.
#pragma once

#include "sidecar/cluster/cluster_index.h"
#include "sidecar/cluster/dns_discovery.h"
#include "sidecar/cluster/drain.h"

namespace kvside {

class Cluster {
 public:
  Cluster(const Config& config, const Peers::Place& place, Peers& peers, Reactor& reactor, Store& store, Jobs& jobs);

  // These three are clients' verbs, and may answer later.
  void survey(const Request& request, RequestServer& router, const Caller& caller);
  void drain(const Request& request, RequestServer& router, const Caller& caller);
  void resume();
  // This node's part of a survey. The reply has JSON, or KVS_RUNNING at the deadline, and then the request can be
  // repeated.
  void answer(const Request& request, Time deadline, const Removals::Done& done);
  // Call when the node's role has changed.
  void describe();

  [[nodiscard]] bool is_draining() const { return is_draining_; }

  std::optional<ClusterIndex> directory;
  std::function<std::string()> own_stats;
  std::function<void()> on_drain_or_resume;

 private:
  [[nodiscard]] std::vector<Address> others(bool with_draining) const;
  [[nodiscard]] NamespaceId space_of(const Request& request) const;

  Peers& peers_;
  Store& store_;
  Jobs& jobs_;
  DnsDiscovery dns_discovery_;
  uint64_t arena_bytes_;
  bool is_draining_ = false;
  HoldId drain_{};
};

}  // namespace kvside

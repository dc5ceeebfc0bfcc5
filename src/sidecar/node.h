// A whole sidecar around a store. This is the one place that constructs the parts and connects them.
#pragma once

#include "sidecar/clients/event_stream.h"
#include "sidecar/handoff/peer_queue_verbs.h"
#include "sidecar/handoff/ticket_verbs.h"
#include "sidecar/startup/cache_dir.h"
#include "sidecar/startup/model_file.h"
#include "sidecar/verbs/transfer_verbs.h"

namespace kvside {

// Each member uses only those before it. To run the node, turn its reactor.
class Node {
 public:
  struct Endpoints {
    std::string requests, events;
  };

  // `place` is null without --listen, `folders` without --disk, and `bucket` without --object-store.
  Node(const Config& config, ClusterKeys cluster_keys, const Peers::Place* place, CacheDir& directory, Store& cache,
       disk::Folders* folders, const object_store::Place* bucket, zmq::context_t& context, const Endpoints& endpoints);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  // Jobs refer to the later members, so they go first.
  ~Node() { jobs.clear(); }

  // Reads --cluster-key again. If that fails, it logs why and keeps the keys that it has.
  void reload_keys(Time now);

  Store& store;
  ClusterKeys keys;
  FlushLog flushes_at_start;
  Reactor reactor;
  Jobs jobs{reactor, store.holds};
  Verifier verifier;
  std::unique_ptr<disk::Tier> tier;
  Removals removals;
  FlushOrders orders;
  std::unique_ptr<object_store::Tier> object_store;
  Fetches fetches{store, jobs, tier.get(), object_store.get(), verifier};
  std::unique_ptr<Peers> peers;
  std::unique_ptr<Cluster> cluster;
  Sessions sessions;
  RequestServer server;
  EventStream events;
  QueueManager manager;

 private:
  // The work that follows from the state of the store, after every turn.
  Time upkeep(Time now);

  std::string key_file_;
  Retentions retentions_{store};
  ModelFile model_file_;
  LockCounters counters_;
  NodeParts parts_;
  QueueVerbs queue_verbs_{manager, store, jobs, sessions};
  std::optional<PeerQueueVerbs> peer_queue_verbs_;
  TransferVerbs transfer_verbs_;
  Timer liveness_{reactor.timers, [this](Time /*now*/) { sessions.check_holders(); }};
};

}  // namespace kvside

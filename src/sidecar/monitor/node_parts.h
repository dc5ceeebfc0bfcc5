// The parts of a node, as the reports and the clients' verbs see them. node.h owns them.
#pragma once

#include "sidecar/clients/sessions.h"
#include "sidecar/cluster/cluster.h"
#include "sidecar/handoff/queue_manager.h"
#include "sidecar/store/retentions.h"

namespace kvside {

struct LockCounters {
  uint64_t keys_asked = 0, keys_hit = 0, bytes_hit = 0;
  uint64_t no_room = 0;
};

struct NodeParts {
  const Records& records;
  const Reactor& reactor;
  Store& store;
  Retentions& retentions;
  const ClusterKeys& keys;
  Jobs& jobs;
  Fetches& fetches;
  Removals& removals;
  Sessions& sessions;
  RequestServer& server;  // For local clients.
  QueueManager& manager;
  LockCounters& counters;
  Peers* peers = nullptr;  // Null without --listen, and so is the cluster.
  Cluster* cluster = nullptr;
  Time started;
};

}  // namespace kvside

// What the operator is told, as JSON.
#pragma once

#include "sidecar/clients/sessions.h"
#include "sidecar/handoff/queue_manager.h"

namespace kvside {

struct LockCounters {
  uint64_t keys_asked = 0, keys_hit = 0, bytes_hit = 0;
  uint64_t no_room = 0;
  Latencies verbs;
};

struct Subjects {
  const Records& records;
  const Store& store;
  const Fetches& fetches;
  const Sessions& sessions;
  const RequestServer& router;
  const LockCounters& counters;
  const Jobs& jobs;
  const QueueManager& manager;
  const Peers* peers;
  Clock::duration uptime;
};

// Throws KVS_INVALID for an unknown topic.
std::string make_report(std::string_view topic, const Subjects& subjects);

}  // namespace kvside

// What the operator is told of queues.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "sidecar/handoff/queue_manager.h"

namespace kvside {

nlohmann::ordered_json list_queues(const QueueManager& manager);
nlohmann::ordered_json list_groups(const QueueManager& manager);
nlohmann::ordered_json list_routes(const QueueManager& manager);
nlohmann::ordered_json list_grants(const QueueManager& manager);
nlohmann::ordered_json list_timings(const QueueManager& manager);

}  // namespace kvside

// What the operator is told, as JSON.
#pragma once

#include "sidecar/monitor/node_parts.h"

namespace kvside {

// Throws KVS_INVALID for an unknown topic.
std::string make_report(std::string_view topic, const NodeParts& node);

}  // namespace kvside

// The one table of a node's counters: each field of the `stats` report, where its value comes from, and its metric.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace kvside {

struct NodeParts;

// The metric of one field of a report. A name that ends in "_total" is a counter, and any other a gauge. A field that
// ends in "_ms" becomes seconds. Fields that share a name differ in a label, and only the first has the help.
struct Series {
  std::string_view field, name;
  const char* help = "";
  const char *label = nullptr, *label_value = nullptr;
};

nlohmann::ordered_json stats_of(const NodeParts& node);
// Those of the fields that have a metric, and "keys_hit_in_memory", which the metrics work out for themselves.
std::vector<Series> stats_series();

// JSON readers round numbers this large.
std::string hex_id(uint64_t id);

}  // namespace kvside

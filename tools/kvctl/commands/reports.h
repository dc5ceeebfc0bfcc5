// The sidecar's reports, for the commands that read their fields.
#pragma once

#include <nlohmann/json.hpp>

#include "kvctl/connection.h"
#include "kvctl/output.h"

namespace kvctl {

using Json = nlohmann::ordered_json;

inline Json report_of(const Connection& connection, const char* topic) { return Json::parse(connection.report(topic)); }

// Leaves out lists. Text arrives already escaped for a terminal.
Record to_record(const Json& object);

}  // namespace kvctl

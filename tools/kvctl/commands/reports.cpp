// The commands that ask the sidecar about itself. They print whatever fields it sends, so a newer one needs no change.
#include "kvctl/commands/reports.h"

#include <iostream>

#include "base/error.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {

Record to_record(const Json& object) {
  Record record;
  for (const auto& [name, value] : object.items()) {
    if (value.is_number_unsigned()) {
      record.push_back({name, value.get<uint64_t>()});
    } else if (value.is_number_float()) {
      record.push_back({name, value.get<double>()});
    } else if (!value.is_array()) {
      record.push_back({name, value.is_string() ? value.get<std::string>() : value.dump()});
    }
  }
  return record;
}

int run_ping(const Arguments& arguments) {
  try {
    check(kvs_ping(Connection(arguments.endpoint).client()));
  } catch (const kvside::Error& error) {
    // A sidecar with no room for another session has answered too.
    if (error.status() != KVS_LIMIT) throw;
  }
  confirm(arguments.style, {{"ready", true}}, "the sidecar is ready");
  return kExitDone;
}

// "queue ls" lists the queues, and "queue grants" the grants.
int run_report(const Arguments& arguments) {
  if (arguments.cluster) return run_cluster_stats(arguments);
  const std::string& command = arguments.command;
  const size_t blank = command.find(' ');
  return print_report(arguments, command.ends_with(" ls") ? command.substr(0, blank) + "s" : command.substr(blank + 1));
}

int print_report(const Arguments& arguments, const std::string& topic) {
  const Json report = report_of(Connection(arguments.endpoint), topic.c_str());
  if (arguments.style == Style::kJson) {
    std::cout << report << '\n';
  } else if (topic == "stats") {
    print_record(arguments.style, to_record(report));
  } else {
    const Json& rows = report.at(topic);
    print_table(arguments.style, topic, rows.size(), [&](size_t row) {
      Record record = to_record(rows[row]);
      std::erase_if(record, [](const Field& field) { return field.name.ends_with("_hex"); });
      return record;
    });
    if (report.value("truncated", false)) print_error("there are more " + topic + " than the sidecar lists");
  }
  return kExitDone;
}

int run_log_level(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  if (!arguments.operands.empty()) check(kvs_set_log_level(connection.client(), arguments.operands[0].c_str()));
  return print_setting(arguments, "log_level", report_of(connection, "stats").at("log_level"));
}

int print_setting(const Arguments& arguments, std::string name, const std::string& value) {
  const Record record{{name, value}};
  std::ranges::replace(name, '_', ' ');
  if (arguments.operands.empty() && arguments.style != Style::kJson) {
    std::cout << value << '\n';
  } else {
    confirm(arguments.style, record, fmt::format("the {} is {}", name, value));
  }
  return kExitDone;
}

uint64_t stat_of(const Connection& connection, const char* name) { return report_of(connection, "stats").at(name); }

std::string role_of(const Connection& connection) {
  std::string role = report_of(connection, "stats").at("role");
  if (role.empty()) throw kvside::Error(KVS_INVALID, "a sidecar has a role only with --listen HOST:PORT");
  return role;
}

std::vector<std::string> peers_with(const Connection& connection, const char* column, const char* value) {
  const Json report = report_of(connection, "peers");
  std::vector<std::string> addresses;
  for (const Json& row : report.at("peers")) {
    if (row.at(column) == value) addresses.push_back(row.at("address"));
  }
  return addresses;
}

std::vector<std::string> namespace_names(const Connection& connection) {
  const Json report = report_of(connection, "namespaces");
  if (report.value("truncated", false)) {
    throw kvside::Error(KVS_NO_ROOM, "there are more namespaces than the sidecar lists; name each with -n");
  }
  std::vector<std::string> names;
  for (const Json& row : report.at("namespaces")) names.push_back(decode_hex(row.at("name_hex").get<std::string>()));
  return names;
}

}  // namespace kvctl

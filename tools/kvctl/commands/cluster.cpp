// The commands that concern the whole cluster.
#include <kvside_cluster.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/error.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

using Nodes = nlohmann::ordered_json;

Nodes ask_nodes(const std::function<kvs_status(char**)>& call) {
  char* json = nullptr;
  check(call(&json));
  const std::unique_ptr<char, void (*)(void*)> owner(json, kvs_free);
  return Nodes::parse(json).at("nodes");
}

// With `columns` from the object `part` of each node, or from the node itself.
void print_nodes(Style style, const Nodes& nodes, const char* part, const std::vector<std::string>& columns) {
  if (style == Style::kJson) {
    std::cout << Nodes{{"nodes", nodes}} << '\n';
    return;
  }
  print_table(style, "nodes", nodes.size(), [&](size_t row) {
    const Nodes& node = nodes[row];
    Record record{{"address", node.value("address", "")}, {"status", node.value("status", "")}};
    const Nodes values = part != nullptr ? node.value(part, Nodes()) : node;
    for (const std::string& column : columns) {
      const Nodes value = values.contains(column) ? values[column] : Nodes("-");
      if (value.is_number_unsigned()) {
        record.push_back({column, value.get<uint64_t>()});
      } else {
        record.push_back({column, kvside::printable(value.is_string() ? value.get<std::string>() : value.dump())});
      }
    }
    return record;
  });
}

// Says what went wrong with the first node that failed.
bool has_failures(const Nodes& nodes) {
  const auto has_failed = [](const Nodes& node) { return node.at("status") != "ok"; };
  const auto first = std::find_if(nodes.begin(), nodes.end(), has_failed);
  if (first == nodes.end()) return false;
  std::cout.flush();
  print_error(fmt::format("{} of {} failed; {}: {}", std::count_if(first, nodes.end(), has_failed),
                          count_of(nodes.size(), "node"), first->value("address", ""), first->value("error", "")));
  return true;
}

Nodes ask_where(const Connection& connection, std::span<const kvs_bytes> keys) {
  return ask_nodes([&](char** json) {
    return kvs_cluster_where(connection.client(), connection.space(), keys.data(), keys.size(), 0, json);
  });
}

std::vector<std::string> holders_in(const Nodes& nodes, size_t key) {
  std::vector<std::string> addresses;
  for (const Nodes& node : nodes) {
    const auto* found = node.contains("found") ? node["found"].get_ptr<const std::string*>() : nullptr;
    if (found != nullptr && key < found->size() && (*found)[key] == '1') addresses.push_back(node.at("address"));
  }
  return addresses;
}

}  // namespace

std::vector<std::string> holders_of(const Connection& connection, kvs_bytes key) {
  return holders_in(ask_where(connection, {&key, 1}), 0);
}

int run_where(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  Nodes nodes = ask_where(Connection(arguments.endpoint), as_bytes(keys));
  Nodes objects = Nodes::array();
  std::vector<Record> rows;
  bool has_miss = false;
  for (size_t key = 0; key < keys.size(); ++key) {
    const std::vector<std::string> holders = holders_in(nodes, key);
    has_miss |= holders.empty();
    objects.push_back({{"key", show_key(keys[key])}, {"addresses", holders}});
    for (const std::string& address : holders) rows.push_back({{"key", show_key(keys[key])}, {"address", address}});
  }
  for (Nodes& node : nodes) node.erase("found");
  if (arguments.style == Style::kJson) {
    std::cout << Nodes{{"objects", objects}, {"nodes", nodes}} << '\n';
  } else {
    print_table(arguments.style, "objects", rows.size(), [&](size_t row) { return rows[row]; });
  }
  if (has_failures(nodes)) return kExitRefused;
  return has_miss ? kExitMiss : kExitDone;
}

int run_cluster_stats(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  const Nodes nodes = ask_nodes([&](char** json) { return kvs_cluster_stats(connection.client(), 0, json); });
  print_nodes(arguments.style, nodes, "stats",
              {"role", "draining", "objects", "bytes_used", "bytes_capacity", "keys_asked", "keys_hit", "bytes_pulled",
               "bytes_served"});
  return has_failures(nodes) ? kExitRefused : kExitDone;
}

int run_cluster_flush(const Arguments& arguments) {
  if (arguments.key_file.empty()) {
    throw kvside::Error(KVS_INVALID,
                        "no peer may flush another, so this needs --key FILE: an operator's key from kvctl keygen, "
                        "whose id each kvsided has as --operator");
  }
  const Connection connection(arguments.endpoint);
  const Nodes nodes = ask_nodes([&](char** json) {
    return kvs_cluster_flush(connection.client(), connection.space(), arguments.key_file.c_str(), 0, json);
  });
  print_nodes(arguments.style, nodes, nullptr, {"removed"});
  return has_failures(nodes) ? kExitRefused : kExitDone;
}

int run_prefetch(const Arguments& arguments) {
  const auto names = parse_keys(arguments.operands);
  const std::vector<kvs_bytes> keys = as_bytes(names);
  const Connection connection(arguments.endpoint);
  if (arguments.no_wait) {
    kvs_namespace* const space = connection.space();
    const kvs_query query{sizeof query, 0, &space, 1, keys.data(), keys.size(), arguments.pull_timeout_ms()};
    check(kvs_prefetch(connection.client(), &query));
    confirm(arguments.style, {{"keys", keys.size()}}, "the pull has started");
    return kExitDone;
  }
  const Lease lease(connection, keys, 0, arguments.pull_timeout_ms());
  const kvs_lock_result result = lease.wait();
  confirm(
      arguments.style,
      {{"keys", keys.size()}, {"hits", result.hits}, {"peer_hits", result.peer_hits}, {"disk_hits", result.disk_hits}},
      fmt::format("{} of {} here, {} of them pulled", result.hits, count_of(keys.size(), "key"), result.peer_hits));
  if (result.hits == keys.size()) return kExitDone;
  const bool is_miss = result.shortfall == KVS_OK;
  print_error(fmt::format("{} did not come: {}", show_key(names[result.hits]),
                          is_miss ? "no node has it" : kvs_status_name(result.shortfall)));
  return is_miss ? kExitMiss : kExitRefused;
}

int run_drain(const Arguments& arguments) {
  uint64_t objects = 0, bytes = 0;
  const Connection connection(arguments.endpoint);
  const kvs_status status =
      kvs_drain(connection.client(), arguments.drain_bytes, arguments.endpoint.timeout_ms, &objects, &bytes);
  const std::string cause = kvs_last_error();
  if (status == KVS_INVALID) check(status);
  confirm(arguments.style, {{"objects", objects}, {"bytes_handed", bytes}},
          fmt::format("peers took {}, {}", count_of(objects, "object"), kvside::format_size(bytes)));
  if (status != KVS_OK) throw kvside::Error(status, "{}", cause);
  return kExitDone;
}

int run_resume(const Arguments& arguments) {
  check(kvs_resume(Connection(arguments.endpoint).client()));
  confirm(arguments.style, {{"draining", false}}, "the node takes work");
  return kExitDone;
}

}  // namespace kvctl

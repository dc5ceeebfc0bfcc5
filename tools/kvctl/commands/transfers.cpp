// The commands that name peers: links, roles, pushes, and ranged reads.
#include <iostream>

#include "base/bytes.h"
#include "base/error.h"
#include "base/posix.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

using kvside::Error;

// Memory for a peer's bytes that never becomes an object. It ends with the session.
struct Scratch {
  Scratch(const Connection& connection, uint64_t size) {
    const kvs_cache_layout layout{sizeof layout, 0, 1, 1, 1, size};
    const std::string name = fmt::format("kvctl-{:x}", kvside::random_id());
    check(kvs_create_cache(connection.client(), connection.space(), name.c_str(), &layout, &data, &id));
  }

  void* data = nullptr;
  kvs_id id = 0;
};

// Tries the peers in turn, and returns KVS_OK, KVS_NOT_FOUND, or the last other failure.
kvs_status read_from_any(const Arguments& arguments, const Connection& connection, std::span<const std::string> peers,
                         kvs_bytes key, kvs_slice range, kvs_id into) {
  const uint32_t block = 0;
  const kvs_side to{.struct_size = sizeof to, .id = into, .blocks = &block, .block_count = 1};
  const kvs_transfer_options options{.struct_size = sizeof options, .timeout_ms = arguments.pull_timeout_ms()};
  kvs_status failure = KVS_NOT_FOUND;
  for (const std::string& peer : peers) {
    const kvs_side from{.struct_size = sizeof from,
                        .peer = peer.c_str(),
                        .space = connection.space(),
                        .keys = &key,
                        .key_count = 1,
                        .slices = &range,
                        .slice_count = 1};
    kvs_id task = 0;
    const kvs_status started = kvs_transfer(connection.client(), &from, &to, &options, &task);
    const Outcome outcome = started == KVS_OK ? connection.finish(task) : Outcome{started, kvs_last_error()};
    if (outcome.status == KVS_OK) return KVS_OK;
    // A link to the node itself shows only once it has been tried.
    const bool is_self =
        outcome.status == KVS_INVALID && std::ranges::count(peers_with(connection, "state", "self"), peer) != 0;
    if (outcome.status == KVS_NOT_FOUND || is_self) continue;
    constexpr std::array kFaultsOfOnePeer{KVS_PEER_FAILED, KVS_TIMEOUT, KVS_DENIED, KVS_CORRUPT, KVS_STALE};
    if (std::ranges::count(kFaultsOfOnePeer, outcome.status) == 0) {
      throw Error(outcome.status, "{}", outcome.cause);
    }
    failure = outcome.status;
  }
  return failure;
}

}  // namespace

int report_each(const Arguments& arguments, std::string_view table, const std::string& column,
                const std::vector<std::string>& items, const Outcome& outcome) {
  if (outcome.status == KVS_INVALID) throw Error(KVS_INVALID, "{}", outcome.cause);
  print_table(arguments.style, table, items.size(), [&](size_t row) -> Record {
    return {{column, items[row]}, {"status", std::string(kvs_status_name(outcome.statuses[row]))}};
  });
  if (outcome.status == KVS_OK) return kExitDone;
  std::cout.flush();
  print_error(outcome.cause);
  return kExitRefused;
}

int run_link(const Arguments& arguments) {
  std::vector<const char*> peers;
  for (const std::string& peer : arguments.operands) peers.push_back(peer.c_str());
  const Connection connection(arguments.endpoint);
  Outcome outcome{.statuses = std::vector<kvs_status>(peers.size())};
  outcome.status = arguments.command == "link"
                       ? kvs_link(connection.client(), peers.data(), peers.size(), 0, outcome.statuses.data())
                       : kvs_unlink(connection.client(), peers.data(), peers.size(),
                                    arguments.force ? KVS_UNLINK_FORCE : 0, 0, outcome.statuses.data());
  outcome.cause = kvs_last_error();
  std::vector<std::string> shown;
  std::ranges::transform(arguments.operands, std::back_inserter(shown), kvside::printable);
  return report_each(arguments, "peers", "address", shown, outcome);
}

int run_role(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  if (!arguments.operands.empty()) check(kvs_set_role(connection.client(), arguments.operands[0].c_str()));
  return print_setting(arguments, "role", role_of(connection));
}

int run_push(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const Connection connection(arguments.endpoint);
  const ReadBack held(connection, as_bytes(keys));
  const Outcome outcome = connection.push(as_bytes(keys), arguments.to, arguments.pull_timeout_ms());
  std::vector<std::string> shown;
  std::ranges::transform(keys, std::back_inserter(shown), show_key);
  const int status = report_each(arguments, "objects", "key", shown, outcome);
  return outcome.status == KVS_NOT_FOUND ? kExitMiss : status;
}

kvs_status print_remote_range(const Arguments& arguments, const Connection& connection, kvs_bytes key,
                              kvs_slice range) {
  const std::vector<std::string> peers = stat_of(connection, "directory_members") != 0
                                             ? holders_of(connection, key)
                                             : peers_with(connection, "use", "locks");
  if (peers.empty()) return KVS_NOT_FOUND;
  // Nothing is evicted for a range that nobody has.
  if (range.size > stat_of(connection, "bytes_free")) {
    const kvs_slice last{.offset = range.offset + range.size - 1, .size = 1};
    const kvs_status probe = read_from_any(arguments, connection, peers, key, last, Scratch(connection, 1).id);
    if (probe != KVS_OK) return probe;
  }
  const Scratch scratch(connection, range.size);
  const kvs_status status = read_from_any(arguments, connection, peers, key, range, scratch.id);
  if (status != KVS_OK) return status;
  std::cout.write(static_cast<const char*>(scratch.data), static_cast<std::streamsize>(range.size));
  return KVS_OK;
}

}  // namespace kvctl

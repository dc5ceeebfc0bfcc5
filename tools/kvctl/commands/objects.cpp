// The commands that read, list and remove objects.
#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

int report_miss(const std::string& key, kvs_status shortfall) {
  const std::string name = show_key(key);
  if (shortfall == KVS_NO_ROOM) {
    throw kvside::Error(KVS_NO_ROOM, "no room to pull {} from the disk or a peer; see kvctl stats and kvctl leases",
                        name);
  }
  print_error(shortfall == KVS_OK
                  ? fmt::format("miss: {} is not cached", name)
                  : fmt::format("miss: {} is not in the arena, and neither the disk nor a peer gave it ({})", name,
                                kvs_status_name(shortfall)));
  return kExitMiss;
}

int confirm_removal(Style style, uint64_t removed) {
  confirm(style, {{"removed", removed}}, "removed " + count_of(removed, "object"));
  return kExitDone;
}

}  // namespace

int run_get(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const Connection connection(arguments.endpoint);
  const Lease lease(connection, as_bytes(keys), arguments.range ? KVS_QUERY_LOCAL : 0, arguments.pull_timeout_ms());
  const kvs_lock_result result = lease.wait();
  if (result.hits == 0 && arguments.range) {
    const kvs_status status = print_remote_range(arguments, connection, as_bytes(keys)[0], *arguments.range);
    return status == KVS_OK ? kExitDone : report_miss(keys[0], status == KVS_NOT_FOUND ? KVS_OK : status);
  }
  if (result.hits == 0) return report_miss(keys[0], result.shortfall);

  const kvs_object& object = result.objects[0];
  const kvs_slice range = arguments.range.value_or(kvs_slice{.size = object.size});
  if (range.offset + range.size > object.size) {
    throw kvside::Error(KVS_INVALID, "{} bytes from offset {} are past the end of {}, which has {}", range.size,
                        range.offset, show_key(keys[0]), object.size);
  }
  if (kvs_verify(connection.client(), &object, 1, nullptr) != KVS_OK) {
    print_error(fmt::format("{} is corrupt: it fails its checksum, so this node drops its copy", show_key(keys[0])));
    return kExitMiss;
  }
  std::cout.write(static_cast<const char*>(object.data) + range.offset, static_cast<std::streamsize>(range.size));
  return kExitDone;
}

int run_lookup(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const size_t hits = Connection(arguments.endpoint).lookup(as_bytes(keys));
  if (arguments.style == Style::kJson) {
    print_record(arguments.style, {{"keys", keys.size()}, {"hits", hits}});
  } else {
    std::cout << hits << '\n';
  }
  return kExitDone;
}

int run_ls(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  std::vector<ObjectInfo> objects = connection.list(arguments.pinned);
  const bool has_disk = stat_of(connection, "disk_objects") != 0;
  std::ranges::sort(objects, {}, &ObjectInfo::key);
  print_table(arguments.style, "objects", objects.size(), [&](size_t row) -> Record {
    const ObjectInfo& object = objects[row];
    const kvs_bytes key{object.key.data(), object.key.size()};
    const bool is_in_arena = !has_disk || connection.lookup({&key, 1}, KVS_QUERY_RAM) == 1;
    return {{"key", show_key(object.key)},
            {"size", object.size},
            {"checksum", fmt::format("{:08x}", object.checksum)},
            {"tier", std::string(is_in_arena ? "memory" : "disk")}};
  });
  return kExitDone;
}

int run_rm(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  return confirm_removal(arguments.style, Connection(arguments.endpoint).remove(as_bytes(keys)));
}

int run_flush(const Arguments& arguments) {
  if (arguments.cluster) return run_cluster_flush(arguments);
  const Connection connection(arguments.endpoint);
  size_t removed = 0;
  check(kvs_flush(connection.client(), connection.space(), &removed));
  return confirm_removal(arguments.style, removed);
}

}  // namespace kvctl

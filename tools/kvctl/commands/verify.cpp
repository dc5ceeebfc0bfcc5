// Checks objects against their checksums. It is background work: the reading happens here rather than in the
// sidecar, at the lowest priority, and under leases too small to get in the way of eviction.
#include <sys/resource.h>

#include "base/error.h"
#include "kvctl/commands.h"
#include "kvctl/progress.h"

namespace kvctl {
namespace {

constexpr size_t kBatchKeysMax = 64;
constexpr uint64_t kBatchBytesMax = uint64_t{4} << 20U;
constexpr int kLowestPriority = 19;

struct Tally {
  uint64_t checked = 0;
  uint64_t bytes_checked = 0;
  uint64_t dropped = 0;
};

void verify_batch(const Connection& connection, std::span<const kvs_bytes> keys, Tally& tally) {
  const Lease lease(connection, keys, KVS_QUERY_EACH | KVS_QUERY_RAM | KVS_QUERY_PEEK, 0);
  const kvs_lock_result result = lease.wait();
  for (size_t i = 0; i < keys.size(); ++i) {
    const kvs_object& object = result.objects[i];
    if (object.data == nullptr) continue;  // Gone since it was listed, or only on disk, where each read checks it.
    ++tally.checked;
    tally.bytes_checked += object.size;
    if (kvs_verify(connection.client(), &object, 1, nullptr) == KVS_CORRUPT) ++tally.dropped;
  }
}

void verify_namespace(const Connection& connection, Tally& tally) {
  const std::vector<ObjectInfo> objects = connection.list();
  Progress progress("verify", objects.size());
  for (auto next = objects.begin(); next != objects.end();) {
    std::vector<kvs_bytes> keys;
    for (uint64_t bytes = 0; next != objects.end() && keys.size() < kBatchKeysMax && bytes < kBatchBytesMax; ++next) {
      keys.push_back({next->key.data(), next->key.size()});
      bytes += next->size;
    }
    verify_batch(connection, keys, tally);
    progress.advance(keys.size());
  }
}

}  // namespace

int run_verify(const Arguments& arguments) {
  Connection connection(arguments.endpoint);
  setpriority(PRIO_PROCESS, 0, kLowestPriority);

  Tally tally;
  const auto names = arguments.namespace_given ? std::vector{arguments.endpoint.space} : namespace_names(connection);
  for (const std::string& name : names) {
    connection.use_namespace(name);
    verify_namespace(connection, tally);
  }

  print_record(arguments.style,
               {{"checked", tally.checked}, {"bytes_checked", tally.bytes_checked}, {"dropped", tally.dropped}});
  if (tally.dropped == 0) return kExitDone;
  print_error(fmt::format("dropped {}: some client wrote outside its reservation, or the memory is faulty",
                          count_of(tally.dropped, "corrupt object")));
  return kExitMiss;
}

}  // namespace kvctl

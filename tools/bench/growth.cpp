// The rows that show what a million objects cost.
#include <sys/stat.h>

#include <fstream>

#include "bench/chains.h"

namespace kvside::bench {
namespace {

constexpr size_t kFewObjects = 100'000, kManyObjects = 1'000'000;

// All the sidecar's private memory, and the pages of every file in its directory but the arena.
double resident_metadata(const rig::Sidecar& sidecar) {
  size_t private_kib = 0;
  std::ifstream status(fmt::format("/proc/{}/status", sidecar.process().pid()));
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  if (!(status >> private_kib)) throw Error(KVS_SYSTEM, "cannot read the sidecar's resident memory from /proc");
  size_t bytes = private_kib * kKiB;
  for (const auto& file : std::filesystem::directory_iterator(sidecar.dir())) {
    struct stat about {};
    if (file.path().filename() != "arena" && stat(file.path().c_str(), &about) == 0)
      bytes += about.st_blocks * S_BLKSIZE;
  }
  return static_cast<double>(bytes) / static_cast<double>(sidecar.stat("objects"));
}

// From the kill until a client that stayed attached holds a chain again.
std::vector<double> time_restart(Stocked& node) {
  const Chain chain(node.newest(), kChainKeys);
  std::optional<rig::Lease> lease;
  return {1e3 * seconds_of([&] {
            node.sidecar.stop(SIGKILL);
            node.sidecar.launch();
            lease.emplace(chain.lock(node.client));
          })};
}

Figures compare_sizes(const std::string& verb, Stocked& many, Stocked& few, double (Stocked::*call)()) {
  const auto figure = [&](const char* share) {
    return Figure{.name = fmt::format("scale_{}_{}", verb, share), .unit = "µs", .floor_is = "100,000 objects"};
  };
  return alternate(
      {figure("p50"), figure("p99")}, [&] { return latencies([&] { return (many.*call)(); }); },
      [&] { return latencies([&] { return (few.*call)(); }); });
}

}  // namespace

Figures measure_restart() {
  Stocked many(kManyObjects);
  Stocked tiny(kChainKeys);
  // Eviction remembers keys too, so the memory is read when the arena has turned over.
  for (size_t chain = 0; chain < 3 * many.chains(); ++chain) many.time_put();
  const double turned_over = resident_metadata(many.sidecar);
  Figures figures = alternate(
      {{.name = "restart", .unit = "ms", .floor_is = "128 objects"}}, [&] { return time_restart(many); },
      [&] { return time_restart(tiny); });
  if (many.client.stat("objects") < kManyObjects) throw Error(KVS_CORRUPT, "the restarts lost objects");
  figures.push_back({"metadata", "B/object", std::max(turned_over, resident_metadata(many.sidecar)),
                     KVS_DERIVED_KEY_BYTES, "the key itself"});
  return figures;
}

Figures measure_scale() {
  Stocked many(kManyObjects);
  Stocked few(kFewObjects);
  Figures figures = compare_sizes("lock", many, few, &Stocked::time_lock);
  for (Figure& figure : compare_sizes("put", many, few, &Stocked::time_put)) figures.push_back(std::move(figure));
  if (many.client.stat("evictions") == 0) throw Error(KVS_SYSTEM, "the puts evicted nothing");
  return figures;
}

}  // namespace kvside::bench

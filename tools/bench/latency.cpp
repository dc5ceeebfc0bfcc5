// The rows that time single calls beside a bare round trip.
#include <future>
#include <thread>

#include "bench/floors.h"

namespace kvside::bench {
namespace {

constexpr size_t kResidentObjects = 100'000;
constexpr size_t kLoadBatches = 4, kLoadBytes = kLoadBatches * kBatchBytes;

Figures beside_round_trip(Figures figures, BareRoundTrip& bare, const std::function<double()>& call) {
  return alternate(
      std::move(figures), [&] { return latencies(call); }, [&] { return latencies([&] { return bare.time(); }); });
}

Figures measure_verb(const char* name, double (Stocked::*call)()) {
  BareRoundTrip bare;
  Stocked node(kResidentObjects);
  return beside_round_trip({{.name = name, .unit = "µs", .floor_is = "a bare round trip"}}, bare,
                           [&] { return (node.*call)(); });
}

void use_load_namespace(rig::Client& client) { rig::check(client.use("load")); }

// Pulls the same objects again and again, and returns the GB/s.
double pull_until(const std::stop_token& stop, const rig::Sidecar& puller) {
  rig::Client client(puller.dir());
  use_load_namespace(client);
  size_t batches = 0;
  const double seconds = seconds_of([&] {
    for (; !stop.stop_requested(); ++batches) {
      if (batches % kLoadBatches == 0) rig::check(kvs_flush(client.get(), client.space(), nullptr));
      (void)Chain(batches % kLoadBatches, kBatchObjects).lock(client);
    }
  });
  return static_cast<double>(batches * kBatchBytes) / seconds / 1e9;
}

}  // namespace

Figures measure_lock() { return measure_verb("lock", &Stocked::time_lock); }
Figures measure_lookup() { return measure_verb("lookup", &Stocked::time_lookup); }

Figures measure_loaded() {
  BareRoundTrip bare;
  const rig::Port own_port;
  const rig::Port peer_port;
  Stocked node(kResidentObjects, kLoadBytes, {"--listen", own_port.address()});
  const rig::Sidecar puller(rig::peer_flags(std::to_string(kLoadBytes), peer_port, {&own_port}));
  rig::Client writer(node.sidecar.dir());
  use_load_namespace(writer);
  const std::string bytes = rig::pattern("load", kBatchBytes);
  for (size_t batch = 0; batch < kLoadBatches; ++batch)
    Chain(batch, kBatchObjects).put(writer, bytes.data(), kLargeBytes);

  std::packaged_task<double(std::stop_token)> load(
      [&](const std::stop_token& stop) { return pull_until(stop, puller); });
  std::future<double> rate = load.get_future();
  std::jthread loader(std::move(load));
  Figures figures =
      beside_round_trip({{.name = "loaded_lock_p50", .unit = "µs"}, {.name = "loaded_lock_p99", .unit = "µs"}}, bare,
                        [&] { return node.time_lock(); });
  loader.request_stop();
  const std::string floor_is = fmt::format("a bare round trip, under the same pull of {:.1f} GB/s", rate.get());
  for (Figure& figure : figures) figure.floor_is = floor_is;
  return figures;
}

}  // namespace kvside::bench

// The rows that move bytes. A round takes the next quarter of 1 GiB, so that no cache of the CPU holds its bytes.
#include <cstring>

#include "bench/floors.h"

namespace kvside::bench {
namespace {

constexpr size_t kVolume = kGiB, kRoundBytes = kVolume / 4;

// Gives the offset of each round in turn.
struct Walk {
  size_t next() { return rounds++ * kRoundBytes % kVolume; }
  size_t rounds = 0;
};

std::vector<double> round_rate(double seconds) { return {kRoundBytes / seconds / 1e9}; }

// Returns the seconds that `move` took for the batches of a round. It gets each one's keys and offset.
template <class Move>
double time_batches(size_t offset, const Move& move) {
  double seconds = 0;
  for (size_t at = offset; at < offset + kRoundBytes; at += kBatchBytes) {
    const Chain batch(at, kBatchObjects);
    seconds += seconds_of([&] { move(batch, at); });
  }
  return seconds;
}

double put_round(const rig::Client& client, const Buffer& source, size_t offset) {
  return time_batches(offset,
                      [&](const Chain& batch, size_t at) { batch.put(client, source.data() + at, kLargeBytes); });
}

void compare_round(const rig::Client& client, const Buffer& source, size_t offset) {
  time_batches(offset, [&](const Chain& batch, size_t at) {
    const rig::Lease lease = batch.lock(client);
    for (size_t i = 0; i < kBatchObjects; ++i) {
      if (lease.bytes(i) != std::string_view(source.data() + at + i * kLargeBytes, kLargeBytes)) {
        throw Error(KVS_CORRUPT, "an object came back with wrong bytes");
      }
    }
  });
}

// Each pass over the volume starts with an empty arena.
size_t next_round(Walk& walk, const rig::Client& client) {
  const size_t offset = walk.next();
  if (offset == 0) rig::check(kvs_flush(client.get(), client.space(), nullptr));
  return offset;
}

}  // namespace

Figures measure_put() {
  const Buffer source(kVolume);
  const Buffer target(kVolume);
  source.fill();
  const rig::Sidecar sidecar({"--size", std::to_string(kVolume)});
  const rig::Client client(sidecar.dir());
  Walk ours;
  Walk floor{.rounds = 2};
  return alternate(
      {{.name = "put", .unit = "GB/s", .floor_is = "memcpy"}},
      [&] {
        const size_t offset = next_round(ours, client);
        const double seconds = put_round(client, source, offset);
        compare_round(client, source, offset);
        return round_rate(seconds);
      },
      [&] {
        return round_rate(time_batches(floor.next(), [&](const Chain& /*batch*/, size_t first) {
          for (size_t at = first; at < first + kBatchBytes; at += kLargeBytes) {
            std::memcpy(target.data() + at, source.data() + at, kLargeBytes);
          }
        }));
      });
}

Figures measure_pull() {
  const Buffer source(kVolume);
  const Buffer target(kVolume);
  source.fill();
  const std::unique_ptr<RawUcx> raw = RawUcx::best(source, target, kRoundBytes);

  const rig::Port far_port;
  const rig::Port near_port;
  const rig::Sidecar far(rig::peer_flags(std::to_string(kVolume), far_port, {}));
  const rig::Sidecar near(rig::peer_flags(std::to_string(kVolume), near_port, {&far_port}));
  const rig::Client writer(far.dir());
  const rig::Client reader(near.dir());
  for (size_t offset = 0; offset < kVolume; offset += kRoundBytes) put_round(writer, source, offset);

  Walk ours;
  Walk floor{.rounds = 2};
  return alternate(
      {{.name = "pull", .unit = "GB/s", .floor_is = fmt::format("raw UCX: {}", raw->name())}},
      [&] {
        const size_t offset = next_round(ours, reader);
        const double seconds = time_batches(offset, [&](const Chain& batch, size_t /*at*/) {
          if (batch.lock(reader).result().peer_hits != kBatchObjects) throw Error(KVS_EXISTS, "a pull hit locally");
        });
        compare_round(reader, source, offset);
        return round_rate(seconds);
      },
      [&] { return round_rate(raw->time(floor.next(), kRoundBytes)); });
}

}  // namespace kvside::bench

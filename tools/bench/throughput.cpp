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

std::vector<double> rate_and_cpu(Cost cost) {
  return {kRoundBytes / cost.seconds / 1e9, cost.cpu_seconds / (kRoundBytes / 1e9)};
}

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

// Two sidecars, of which one has the volume and the other pulls it.
class Puller {
 public:
  Puller(const Buffer& source, const rig::Words& more_flags)
      : source_(source),
        far_(rig::peer_flags(std::to_string(kVolume), far_port_, {}), rig::Sidecar::Start::kLater),
        near_(rig::peer_flags(std::to_string(kVolume), near_port_, {&far_port_}), rig::Sidecar::Start::kLater) {
    far_.start(more_flags);
    near_.start(more_flags);
    const rig::Client writer(far_.dir());
    for (size_t offset = 0; offset < kVolume; offset += kRoundBytes) put_round(writer, source, offset);
    reader_ = std::make_unique<rig::Client>(near_.dir());
  }

  std::vector<double> round() {
    const size_t offset = next_round(walk_, *reader_);
    const Cost cost = cost_of({near_.process().pid(), far_.process().pid()}, [&] {
      time_batches(offset, [&](const Chain& batch, size_t /*at*/) {
        if (batch.lock(*reader_).result().peer_hits != kBatchObjects) throw Error(KVS_EXISTS, "a pull hit locally");
      });
    });
    compare_round(*reader_, source_, offset);
    return rate_and_cpu(cost);
  }

 private:
  const Buffer& source_;
  rig::Port far_port_, near_port_;
  rig::Sidecar far_, near_;
  std::unique_ptr<rig::Client> reader_;
  Walk walk_;
};

Figures measure_against_a_stream(const std::string& name, bool encrypts) {
  const Buffer source(kVolume);
  const Buffer target(kVolume);
  source.fill();
  const rig::Scratch scratch;
  Puller ours(source,
              {"--cluster-key", rig::keygen(scratch / "cluster.key"), "--transport", encrypts ? "auto" : "tcp"});
  BareStream bare(source, target, encrypts);
  Walk floor{.rounds = 2};
  const std::string floor_is = encrypts ? "a bare TLS stream" : "a bare sendfile stream";
  return alternate(
      {{.name = name, .unit = "GB/s", .floor_is = floor_is},
       {.name = name + "_cpu", .unit = "CPU s/GB", .floor_is = floor_is}},
      [&] { return ours.round(); }, [&] { return rate_and_cpu(bare.move(floor.next(), kRoundBytes)); });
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

Figures measure_pull() { return measure_against_a_stream("pull", false); }
Figures measure_encrypted() { return measure_against_a_stream("encrypted", true); }

}  // namespace kvside::bench

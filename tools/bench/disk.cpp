// Large reads from the disk tier, beside fio on the very same files.
#include <nlohmann/json.hpp>

#include "bench/chains.h"

namespace kvside::bench {
namespace {

namespace fs = std::filesystem;

// A round reads all of it. The arena holds two batches, so every object comes from the disk each time.
constexpr size_t kDiskVolume = 8 * kBatchBytes;

// In $TMPDIR, since /tmp is often no disk.
class DiskScratch {
 public:
  DiskScratch() {
    const char* dir = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe)
    path = fmt::format("{}/kvside-bench-XXXXXX", dir != nullptr ? dir : "/var/tmp");
    if (mkdtemp(path.data()) == nullptr) throw_errno("cannot make {:?}", path);
  }
  DiskScratch(const DiskScratch&) = delete;
  DiskScratch& operator=(const DiskScratch&) = delete;
  ~DiskScratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  std::string path;
};

// It has as many bytes in flight as one lock asks for, and huge pages as the arena has: small ones can cut it to a
// third.
double fio_rate(const std::string& dir) {
  std::string files;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    if (file.path().extension() == ".data") files += file.path().filename().string() + ":";
  }
  const rig::Outcome fio =
      rig::run({"env", "--chdir", dir + "/kvside-disk", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "fio", "--name=floor",
                "--readonly", "--rw=read", "--direct=1", "--ioengine=libaio", fmt::format("--bs={}", kLargeBytes),
                fmt::format("--iodepth={}", kBatchObjects), "--file_service_type=sequential", "--filename=" + files,
                "--output-format=json"});
  if (fio.status != 0) throw Error(KVS_SYSTEM, "fio failed: {}", fio.err);
  return nlohmann::json::parse(fio.out).at("jobs").at(0).at("read").at("bw_bytes").get<double>() / 1e9;
}

// Each rank stores its own objects of a batch, and one lock takes those of all ranks.
Figures measure_reads(const char* name, size_t ranks, size_t object_bytes) {
  if (rig::run({"env", "fio", "--version"}).status != 0) throw Error(KVS_INVALID, "the row disk needs fio; install it");
  const DiskScratch dir;
  const rig::Sidecar sidecar({"--size", std::to_string(2 * kBatchBytes), "--eviction", "lru", "--disk", dir.path,
                              "--disk-size", std::to_string(32 * kDiskVolume)});
  const rig::Ranks client(sidecar.dir(), ranks);
  const Buffer source(kDiskVolume);
  source.fill();
  const size_t rank_bytes = kBatchBytes / ranks, keys = rank_bytes / object_bytes;
  for (size_t at = 0; at < kDiskVolume; at += kBatchBytes) {
    for (size_t rank = 0; rank < ranks; ++rank) {
      Chain(at, keys).put(client[rank], source.data() + at + rank * rank_bytes, object_bytes);
    }
    if (!rig::eventually([&] { return sidecar.stat("disk_backlog") == 0; })) throw Error(KVS_TIMEOUT, "the disk hangs");
  }
  const auto read_all = [&] {
    double seconds = 0;
    for (size_t at = 0; at < kDiskVolume; at += kBatchBytes) {
      const Chain batch(at, keys);
      std::optional<rig::Lease> lease;
      size_t hits = 0;  // To ask for them is to wait for the reads.
      seconds += seconds_of([&] { hits = lease.emplace(client.lock(batch.keys())).hits(); });
      if (hits != keys) throw Error(KVS_NOT_FOUND, "only {} of {} stored keys hit", hits, keys);
      for (size_t i = 0; i < keys * ranks; ++i) {
        const char* const stored = source.data() + at + i % ranks * rank_bytes + i / ranks * object_bytes;
        if (lease->result().objects[i].flags != KVS_OBJECT_FROM_DISK) throw Error(KVS_EXISTS, "a read hit in RAM");
        if (lease->bytes(i) != std::string_view(stored, object_bytes)) {
          throw Error(KVS_CORRUPT, "an object came back with wrong bytes");
        }
      }
    }
    return std::vector{kDiskVolume / seconds / 1e9};
  };
  return alternate({{.name = name, .unit = "GB/s", .floor_is = "fio: direct reads of the same files"}}, read_all,
                   [&] { return std::vector{fio_rate(dir.path)}; });
}

}  // namespace

Figures measure_disk() { return measure_reads("disk", 1, kLargeBytes); }
Figures measure_disk_ranks() { return measure_reads("disk_ranks", 8, 64 * kKiB); }

}  // namespace kvside::bench

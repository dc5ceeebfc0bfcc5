// The checks of the machine, which need no sidecar.
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <boost/algorithm/string.hpp>

#include "base/memory.h"
#include "base/posix.h"
#include "kvctl/doctor/doctor.h"

namespace kvctl {
namespace {

namespace fs = std::filesystem;
using kvside::first_line, kvside::format_size, kvside::kib_after, kvside::words_after;
using Verdict = Finding::Verdict;

constexpr uint64_t kHugePage = 2U << 20U, kHugeSamples = 64;
// All that the sidecar needs beside the arena and its metadata.
constexpr uint64_t kSidecarBytes = 64U << 20U;

std::pair<int, int> kernel_version() {
  std::pair<int, int> version;
  char dot = 0;
  std::istringstream(first_line("/proc/sys/kernel/osrelease")) >> version.first >> dot >> version.second;
  return version;
}

// Where a sidecar would start to make it.
fs::path nearest_existing(fs::path path) {
  for (std::error_code ignored; !fs::exists(path, ignored) && path != path.parent_path();) path = path.parent_path();
  return path;
}

std::string whose(const Patient& patient) {
  return patient.process == "/proc/self" ? "this process's" : "the sidecar's";
}

// Maps pieces from all over the arena, as a client would, and returns how many came as one huge page.
uint64_t count_huge_pages(const kvside::Fd& arena, uint64_t pages, uint64_t samples) {
  const auto mapped = [] { return kib_after("/proc/self/smaps_rollup", "ShmemPmdMapped:"); };
  const uint64_t before = mapped();
  kvside::LazyArray<char> window((samples + 1) * kHugePage);
  char* const first = &window[-reinterpret_cast<uintptr_t>(&window[0]) % kHugePage];
  for (uint64_t sample = 0; sample < samples; ++sample) {
    const auto offset = static_cast<off_t>(sample * pages / samples * kHugePage);
    void* page = mmap(first + sample * kHugePage, kHugePage, PROT_READ, MAP_SHARED | MAP_FIXED, arena.get(), offset);
    if (page != MAP_FAILED) madvise(page, 1, MADV_POPULATE_READ);
  }
  return (mapped() - before) / kHugePage;
}

// Those that the sidecar has chosen, or could.
std::vector<kvside::RdmaPort> ports_for(const Patient& patient) {
  std::vector<kvside::RdmaPort> ports = kvside::rdma_ports();
  std::erase_if(ports, [&](const kvside::RdmaPort& port) {
    return !port.is_usable() || (patient.is_running && !boost::contains(patient.devices + ",", "," + port.name + ","));
  });
  return ports;
}

}  // namespace

Finding check_kernel(const Patient& /*patient*/) {
  const std::string seen = "Linux " + first_line("/proc/sys/kernel/osrelease");
  if (kernel_version() >= std::pair(5, 14)) return {Verdict::kOk, seen};
  return {Verdict::kProblem, seen, "the arena needs Linux 5.14 or later; upgrade the host"};
}

Finding check_permissions(const Patient& patient) {
  const fs::path dir = nearest_existing(patient.dir);
  std::vector<fs::path> paths{dir};
  for (const char* name : {"control.sock", "lock", "arena"}) paths.push_back(patient.dir / name);
  for (const fs::path& path : paths) {
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) continue;
    const std::string about = fmt::format("{:?} has the owner {}, the group {} and the mode {:o}", path.native(),
                                          status.st_uid, status.st_gid, status.st_mode & ALLPERMS);
    if (path == dir && !S_ISDIR(status.st_mode)) {
      return {Verdict::kProblem, fmt::format("{:?} is not a directory", path.native()), "choose another --dir"};
    }
    if (eaccess(path.c_str(), R_OK | W_OK | (path == dir ? X_OK : 0)) != 0) {
      return {Verdict::kProblem, fmt::format("user {} cannot write it: {}", geteuid(), about),
              errno == EROFS ? "mount the volume for writing"
                             : "run as its owner, or start kvsided with --group and a group that this user is in"};
    }
    if (path == patient.dir && (status.st_mode & S_IWOTH) != 0) {
      return {Verdict::kProblem, "every user can write it: " + about,
              "chmod o-w it, or give --dir a directory inside it"};
    }
  }
  return {Verdict::kOk, fmt::format("user {} can write {:?}", geteuid(), dir.native())};
}

Finding check_shared_memory(const Patient& patient) {
  const fs::path dir = nearest_existing(patient.dir);
  struct statfs system {};
  if (statfs(dir.c_str(), &system) != 0) return {Verdict::kSkipped, "its file system cannot be looked at"};
  if (system.f_type != TMPFS_MAGIC) {
    return {Verdict::kWarning, fmt::format("{:?} is not on tmpfs, so the cache is written to disk", dir.native()),
            "put --dir in /dev/shm; in Kubernetes, use an emptyDir with medium: Memory"};
  }
  if (system.f_blocks == 0) return {Verdict::kOk, "the tmpfs has no size limit"};
  const uint64_t available = system.f_bavail * system.f_bsize;
  const std::string seen =
      fmt::format("the tmpfs has {} free of {}", format_size(available), format_size(system.f_blocks * system.f_bsize));
  const char* remedy =
      "lower --size, or enlarge it: docker run --shm-size, the emptyDir's sizeLimit, or mount -o remount,size=...";
  std::error_code missing;
  const uint64_t present = fs::file_size(patient.dir / "arena", missing);
  const uint64_t needed = patient.size - std::min(patient.size, missing ? 0 : present);
  if (needed > available) {
    return {Verdict::kProblem, fmt::format("{}, and the arena needs {} more", seen, format_size(needed)), remedy};
  }
  if (const uint64_t tables = patient.more_objects * kvside::kMetadataBytesPerObject; needed + tables > available) {
    return {Verdict::kWarning,
            fmt::format("{}; the records of small objects may need {} beside the arena", seen, format_size(tables)),
            remedy};
  }
  return {Verdict::kOk, seen};
}

Finding check_memory_limit(const Patient& patient) {
  const uint64_t machine = kvside::machine_memory().limit, group = kvside::cgroup_memory(patient.process).limit;
  const uint64_t limit = std::min(machine, group), wanted = patient.size + patient.size / 32 + kSidecarBytes;
  const std::string seen = group < machine
                               ? fmt::format("{} cgroup allows {}", whose(patient), format_size(group))
                               : fmt::format("no cgroup limit is below the machine's {}", format_size(machine));
  if (patient.size == 0 || limit >= wanted) return {Verdict::kOk, seen};
  return {limit > patient.size ? Verdict::kWarning : Verdict::kProblem,
          fmt::format("{}, and an arena of {} counts against that", seen, format_size(patient.size)),
          group < machine ? fmt::format("lower --size, or allow {}: {}", format_size(wanted), kvside::kMemoryLimitNames)
                          : "lower --size"};
}

Finding check_huge_pages(const Patient& patient) {
  const std::string policy = first_line("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
  const char* obstacle = nullptr;
  if (policy.empty() || kernel_version() < std::pair(6, 1)) {
    obstacle = "use --hugetlbfs DIR, or Linux 6.1 or later with transparent huge pages";
  } else if (boost::contains(policy, "[deny]")) {
    obstacle = "write never or advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled, or use --hugetlbfs DIR";
  }
  const kvside::Fd arena(open((patient.dir / "arena").c_str(), O_RDONLY | O_CLOEXEC));
  struct statfs system {};
  if (!patient.is_running || fstatfs(arena.get(), &system) != 0) {
    if (obstacle == nullptr) return {Verdict::kOk, "the kernel can give an arena huge pages"};
    return {Verdict::kWarning, "the kernel gives an arena no huge pages, which slows every copy", obstacle};
  }
  if (system.f_type == HUGETLBFS_MAGIC) return {Verdict::kOk, "the arena is on hugetlbfs"};
  const uint64_t pages = fs::file_size(patient.dir / "arena") / kHugePage, samples = std::min(pages, kHugeSamples);
  if (samples == 0) return {Verdict::kSkipped, "the arena is smaller than a huge page"};
  const uint64_t huge = count_huge_pages(arena, pages, samples);
  const std::string seen = fmt::format("{} of {} samples of the arena are in huge pages", huge, samples);
  if (huge * 10 >= samples * 9) return {Verdict::kOk, seen};
  return {Verdict::kWarning, seen + ", and small ones slow every copy",
          obstacle != nullptr
              ? obstacle
              : "start with --wipe and without --small-pages, on a tmpfs, before memory is fragmented; or "
                "use --hugetlbfs DIR"};
}

Finding check_rdma(const Patient& patient) {
  const std::vector<kvside::RdmaPort> all = kvside::rdma_ports();
  if (all.empty()) return {Verdict::kSkipped, "this host has no RDMA port, so peers use TCP"};
  if (!patient.wants_rdma) return {Verdict::kSkipped, "this sidecar has no peers, or encrypts their bytes"};
  std::vector<std::string> names;
  for (const kvside::RdmaPort& port : ports_for(patient)) names.push_back(port.name);
  if (!names.empty()) {
    return {Verdict::kOk, fmt::format("{} {}", patient.is_running ? "it uses" : "it can use", fmt::join(names, ", "))};
  }
  // The port that is closest to working.
  const kvside::RdmaPort& port = *std::ranges::max_element(
      all, {}, [](const kvside::RdmaPort& each) { return std::tuple(each.is_adapter, each.is_active, each.is_open); });
  if (!port.is_adapter) return {Verdict::kSkipped, port.name + " is neither InfiniBand nor RoCE, so peers use TCP"};
  if (!port.is_active) {
    return {Verdict::kWarning, port.name + " is not active",
            "check its cable and interface with rdma link, and on InfiniBand that a subnet manager runs"};
  }
  if (!port.is_open) {
    return {Verdict::kWarning, port.name + " is active, but its device in /dev/infiniband cannot be opened",
            "give the container the device: docker run --device /dev/infiniband, or an RDMA device plugin's resource"};
  }
  return {Verdict::kWarning, port.name + " is active, but the sidecar does not use it",
          fmt::format("start kvsided with --devices {} and --transport rdma", port.name)};
}

Finding check_locked_memory(const Patient& patient) {
  std::set<std::string> cards;
  for (const kvside::RdmaPort& port : ports_for(patient)) cards.insert(port.device);
  if (cards.empty()) return {Verdict::kSkipped, "only RDMA locks memory"};
  // The sidecar raises its soft limit to the hard one. A capability counts only in the first user namespace.
  const uint64_t limit = kvside::number_in(words_after(patient.process / "limits", "Max locked memory"), 1);
  const std::vector<std::string> capabilities = words_after(patient.process / "status", "CapEff:");
  const bool is_exempt = !capabilities.empty() &&
                         (std::stoull(capabilities[0], nullptr, 16) >> CAP_IPC_LOCK & 1U) != 0 &&
                         first_line(patient.process / "uid_map").ends_with(" 4294967295");
  if (limit == UINT64_MAX || is_exempt) return {Verdict::kOk, whose(patient) + " locked memory has no limit"};
  const uint64_t needed = kvside::locked_bytes_for(patient.size, cards.size());
  const std::string seen =
      fmt::format("{} limit is {}, and RDMA needs {}", whose(patient), format_size(limit), format_size(needed));
  return limit >= needed ? Finding{Verdict::kOk, seen} : Finding{Verdict::kProblem, seen, kvside::kLockedMemoryRemedy};
}

}  // namespace kvctl

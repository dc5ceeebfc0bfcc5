#include "sidecar/startup/cache_dir.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/vfs.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "shm/hash.h"
#include "sidecar/startup/numa.h"
#include "sidecar/startup/permissions.h"

namespace kvside {
namespace {

namespace fs = std::filesystem;

// What the records and the index of a small cache take. Their tables grow later, while there is room.
constexpr uint64_t kMetadataBytesLeast = 256U << 10U;
constexpr uint64_t kFillPieceBytes = 16U << 20U, kFillRoundBytes = 1U << 30U;
constexpr size_t kFillThreadsMax = 16;
constexpr std::string_view kHugeFilePrefix = "kvside-arena-", kRemovedNames = "removed-names";
constexpr std::string_view kRemovedNamesHeader = "kvside-removed-names 1";
// The least that the sidecar needs beside the arena and its metadata.
constexpr uint64_t kProcessBytes = 16U << 20U;
// A small page takes one entry of a page table.
constexpr uint64_t kBytesPerPageTableByte = 512;

fs::path unfinished(const fs::path& path) { return path.string() + ".new"; }

Fd create_file(const fs::path& path) {
  fs::remove(path);
  return open_file(path, O_RDWR | O_CREAT | O_EXCL);
}

uint64_t this_boot() { return hash_bytes(first_line("/proc/sys/kernel/random/boot_id"), 0); }

bool has_magic(const fs::path& records) {
  return first_line(records).starts_with({kRecordsMagic.data(), kRecordsMagic.size()});
}

// A file that cannot be read, or is of another version, may have named any namespace.
void take_removed_names(const fs::path& path, RunsRecord& runs) {
  if (!fs::exists(path)) return;
  std::ifstream file(path);
  std::string header;
  if (!std::getline(file, header) || header != kRemovedNamesHeader ||
      !file.read(reinterpret_cast<char*>(runs.removed_names.data()), sizeof runs.removed_names)) {
    runs.removed_names.fill(UINT64_MAX);
  }
  fs::remove(path);
}

}  // namespace

CacheDir::CacheDir(const Config& config, std::function<void()> check_stop)
    : config_(config), check_stop_(std::move(check_stop)), paths_(config.dir) {
  refuse_planted(paths_);
  // A start replaces these files, and a sidecar makes its lock before any of them.
  for (const fs::path& path : {paths_.records, paths_.arena, paths_.index}) {
    if (fs::exists(path) && !fs::exists(paths_.lock) && !has_magic(paths_.records)) {
      throw Error(KVS_INVALID, "{:?} is not kvsided's; move it, or choose another --dir", path.native());
    }
  }
  for (const Time deadline = Clock::now() + config.lock_wait; !try_lock();) {
    check_stop_();
    if (Clock::now() >= deadline) {
      throw Error(KVS_EXISTS, "another kvsided is using {:?}; stop it, or choose another --dir", paths_.dir.native());
    }
    std::this_thread::sleep_for(Millis(2));
  }
}

CacheDir::~CacheDir() {
  std::error_code ignored;
  if (!made_lock_ || (records_ && fs::exists(paths_.arena, ignored))) return;
  fs::remove(paths_.lock, ignored);
  if (made_dir_) fs::remove(paths_.dir, ignored);
}

// Opens the file anew each time, since a predecessor that failed to start may have removed it.
bool CacheDir::try_lock() {
  made_dir_ = make_private_directory(paths_);
  try {
    refuse_planted(paths_);
    share_directory(paths_, config_.group);
  } catch (const Error&) {
    if (made_dir_) fs::remove(paths_.dir);
    throw;
  }
  made_lock_ = !fs::exists(paths_.lock);
  lock_ = open_file(paths_.lock, O_RDWR | O_CREAT);
  struct stat status {};
  return try_lock_byte(lock_, kSidecarByte) && fstat(lock_.get(), &status) == 0 && status.st_nlink != 0;
}

// The kernel writes such files back in any order, so after a loss of power a record may name bytes that it never had,
// or an object that was removed.
bool CacheDir::is_from_earlier_boot() const {
  const Fd file = open_file(paths_.records, O_RDONLY);
  struct statfs system {};
  struct stat status {};
  struct sysinfo host {};
  if (fstatfs(file.get(), &system) != 0 || fstat(file.get(), &status) != 0 || sysinfo(&host) != 0) {
    throw_errno("cannot look at {:?}", paths_.records.native());
  }
  if (system.f_type == TMPFS_MAGIC) return false;
  // The format lets the field be 0. Every start writes the file, so its time tells too.
  const uint64_t boot = Records::runs_of(file).boot;
  return boot != 0 ? boot != this_boot() : status.st_mtime < time(nullptr) - host.uptime;
}

bool CacheDir::open() {
  if (!config_.wipe && fs::exists(paths_.records)) {
    if (!is_from_earlier_boot()) {
      adopt();
      return false;
    }
    log(Level::kWarning, "{:?} is not on tmpfs, and its cache is from before the last boot: starting empty",
        paths_.dir.native());
  }
  discard();
  try {
    create();
    adopt();
  } catch (...) {
    discard();
    throw;
  }
  return true;
}

void CacheDir::create() {
  if (!config_.hugetlbfs.empty()) {
    fs::create_symlink(fs::absolute(config_.hugetlbfs) / fmt::format("{}{:x}", kHugeFilePrefix, random_id()),
                       paths_.arena);
  }
  grow_arena(open_file(paths_.arena, O_RDWR | O_CREAT), 0);
  share_as_directory(paths_, paths_.arena);
  Records::format(create_file(unfinished(paths_.records)), random_id(), config_.size);
  fs::rename(unfinished(paths_.records), paths_.records);
  fault("start.created");
}

void CacheDir::adopt() {
  Fd records = open_file(paths_.records, O_RDWR);
  Records::Summary found{};
  try {
    found = Records::inspect(records);
    if (!fs::exists(paths_.arena) || fs::file_size(paths_.arena) < found.arena_bytes) {
      throw Error(KVS_CORRUPT, "its arena is missing or cut short");
    }
  } catch (const Error& error) {
    throw Error(error.status(), "cannot adopt the cache in {:?}: {}; --wipe discards it", paths_.dir.native(),
                error.what());
  }
  if (arena_.data() == nullptr) {
    grow_arena(open_file(paths_.arena, O_RDWR), found.arena_bytes);
    // Only transfers touch the arena from this process, and the first hit should not wait for them.
    if (config_.listen) {
      prefaulter_ = std::jthread([this](const std::stop_token& stop) {
        for (uint64_t at = 0; at < config_.size && !stop.stop_requested(); at += kFillPieceBytes) {
          arena_.prefault(at, kFillPieceBytes);
        }
      });
    }
  }
  records_ = std::make_unique<Records>(std::move(records), config_.size, config_.max_objects, random_id());
  RunsRecord& runs = records_->runs();
  publish(runs.boot, this_boot());
  take_removed_names(paths_.dir / kRemovedNames, runs);
  fault("start.adopted");
  fs::remove(paths_.index);
  index_ = std::make_unique<Index>(create_file(unfinished(paths_.index)), records_->objects.all(),
                                   records_->objects.count(), records_->incarnation());
  if (!records_->reserve() || !index_->back(records_->objects.all().size())) {
    log(Level::kWarning,
        "the file system of {:?} has no room for the records of --max-objects {}, so the arena may hold fewer; enlarge "
        "it",
        paths_.dir.native(), config_.max_objects);
  }
}

void CacheDir::publish_index() const {
  fault("start.indexed");
  fs::rename(unfinished(paths_.index), paths_.index);
}

void CacheDir::discard() const {
  RunsRecord runs{};
  if (fs::exists(paths_.records)) {
    const Fd records = open_file(paths_.records, O_RDWR);
    runs = Records::runs_of(records);
    Records::disown(records);
  }
  fs::remove(paths_.records);
  // A disk that has not heard of these removals outlasts the cache, and so must they.
  if (runs.removed_names != RunsRecord().removed_names) {
    (std::ofstream(paths_.dir / kRemovedNames) << kRemovedNamesHeader << '\n')
        .write(reinterpret_cast<const char*>(runs.removed_names.data()), sizeof runs.removed_names);
  }
  if (fs::is_symlink(paths_.arena)) {
    const fs::path target = fs::read_symlink(paths_.arena);
    if (target.filename().native().starts_with(kHugeFilePrefix)) fs::remove(target);
  }
  for (const fs::path& path : {paths_.arena, paths_.index, paths_.socket, paths_.events, paths_.model,
                               unfinished(paths_.records), unfinished(paths_.index)}) {
    fs::remove(path);
  }
}

// Past a cgroup's limit, the kernel would end the sidecar in the middle of the fill, with no word.
void CacheDir::check_memory(uint64_t growth) const {
  const uint64_t needed = growth + growth / kBytesPerPageTableByte + kProcessBytes +
                          std::min<uint64_t>(config_.max_objects * kMetadataBytesPerObject, growth);
  const MemoryBudget machine = machine_memory(), group = cgroup_memory();
  const bool is_limited = group.available < machine.available;
  const MemoryBudget& budget = is_limited ? group : machine;
  if (needed <= budget.available) return;
  throw Error(KVS_NO_ROOM, "--size {} needs {} more memory, but {} has {} available of {}; lower --size{}",
              format_size(config_.size), format_size(needed), is_limited ? "this process's cgroup" : "the machine",
              format_size(budget.available), format_size(budget.limit),
              is_limited ? fmt::format(", or raise the limit ({})", kMemoryLimitNames) : "");
}

// Maps the arena, and gives it every page past the first `filled` bytes.
void CacheDir::grow_arena(const Fd& file, uint64_t filled) {
  struct statfs system {};
  if (fstatfs(file.get(), &system) != 0) throw_errno("cannot ask for the free space of {:?}", paths_.dir.native());
  const auto in_pages = [&](uint64_t bytes) { return (bytes + system.f_bsize - 1) / system.f_bsize * system.f_bsize; };
  // A shrink, or a start that was killed, leaves pages past those that the records know of.
  if (file_size(file) > in_pages(filled)) resize_file(file, in_pages(filled));
  if (fstatfs(file.get(), &system) != 0) throw_errno("cannot ask for the free space of {:?}", paths_.dir.native());

  const bool is_huge = system.f_type == HUGETLBFS_MAGIC;
  const uint64_t length = in_pages(std::max(config_.size, filled)), growth = length - in_pages(filled);
  const uint64_t needed = growth + (filled == 0 && !is_huge ? kMetadataBytesLeast : 0);
  const uint64_t available = system.f_bavail * system.f_bsize;
  if (system.f_blocks != 0 && needed > available) {
    throw Error(KVS_NO_ROOM,
                "--size {} needs {} more, but the file system of {:?} has {} free of {}; lower --size, or enlarge "
                "it (docker run --shm-size, or mount -o remount,size=...)",
                format_size(config_.size), format_size(needed), paths_.dir.native(), format_size(available),
                format_size(system.f_blocks * system.f_bsize));
  }
  if (!is_huge && system.f_type != TMPFS_MAGIC) {
    log(Level::kWarning,
        "{:?} is not on tmpfs, so the cache is written to disk, which is slow; a reboot still empties it",
        paths_.dir.native());
  }
  if (system.f_type == TMPFS_MAGIC && growth != 0) check_memory(growth);

  resize_file(file, length);
  try {
    arena_ = Mapping(file, Access::kWrite);
    arena_file_ = Fd(is_huge ? -1 : fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
    zones_ = plan_zones(config_.numa_nodes, config_.size, kFillPieceBytes);
    fill(in_pages(filled));
  } catch (const Error& error) {
    resize_file(file, in_pages(filled));
    throw Error(error.status(), "{}{}", error.what(), is_huge ? "; is vm.nr_hugepages large enough?" : "");
  }
  fault("start.filled");
}

// Unlike fallocate(), which locks the file, page faults run in parallel.
void CacheDir::fill(uint64_t from) const {
  Time next_log = Clock::now() + std::chrono::seconds(2);
  if (from == arena_.size()) return;
  const Pages pages = config_.small_pages ? Pages::kSmall : Pages::kHuge;
  for (uint64_t round = from - from % kFillPieceBytes; round < arena_.size(); round += kFillRoundBytes) {
    check_stop_();
    if (Clock::now() >= next_log) {
      log(Level::kInfo, "filling the arena: {} of {}", format_size(round), format_size(arena_.size()));
      next_log = Clock::now() + std::chrono::seconds(2);
    }
    const uint64_t end = std::min(round + kFillRoundBytes, arena_.size());
    std::atomic<int> failure = 0;
    parallel_for((end - round + kFillPieceBytes - 1) / kFillPieceBytes, kFillThreadsMax, [&](size_t piece) {
      const uint64_t at = round + piece * kFillPieceBytes;
      const uint64_t size = std::min(kFillPieceBytes, end - at);
      const Placement placement(zones_, at, {arena_.data() + at, size});
      if (!arena_.populate(at, size, pages)) failure = errno;
    });
    if (failure == EINVAL) throw Error(KVS_SYSTEM, "cannot fill the arena: that needs Linux 5.14 or later");
    if (failure != 0) {
      throw Error(KVS_NO_ROOM, "memory ran out after {} of --size {}; lower --size", format_size(round),
                  format_size(config_.size));
    }
  }
}

}  // namespace kvside

#include "shm/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>

#include "base/host.h"

namespace kvside {
namespace {

// What Boost.Interprocess asks of a thing to map. Its own file_mapping would leak a descriptor across exec.
struct Mappable {
  [[nodiscard]] boost::interprocess::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
  int fd;
};

constexpr uint64_t kHugePageBytes = uint64_t{2} << 20U;
constexpr int kMadviseCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1.

uint64_t page_bytes() { return boost::interprocess::mapped_region::get_page_size(); }

struct stat status_of(const Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot read a file's size");
  return status;
}

// Address space for a file, where its huge pages can be mapped whole. The kernel's own choice is not aligned.
char* reserve_addresses(uint64_t bytes, uint64_t alignment) {
  bytes += -bytes % page_bytes();
  void* start = mmap(nullptr, bytes + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw_errno("cannot map {} bytes of shared memory", bytes);
  const uint64_t skipped = -reinterpret_cast<uintptr_t>(start) % alignment;
  char* aligned = static_cast<char*>(start) + skipped;
  if (skipped != 0) munmap(start, skipped);
  munmap(aligned + bytes, alignment - skipped);
  return aligned;
}

struct flock one_byte(short type, uint64_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(byte), .l_len = 1};
}

}  // namespace

Paths::Paths(const std::string& directory)
    : dir(sidecar_dir(directory)),
      arena(dir / "arena"),
      records(dir / "records"),
      index(dir / "index"),
      lock(dir / "lock"),
      socket(dir / "control.sock"),
      events(dir / "events.sock"),
      model(dir / "reuse-model"),
      is_default(named_dir(directory).empty()) {
  if (socket.native().size() >= sizeof sockaddr_un::sun_path) {
    throw Error(KVS_INVALID,
                "the socket path {:?} is longer than the {} bytes that Linux allows; use a shorter directory",
                socket.native(), sizeof sockaddr_un::sun_path - 1);
  }
}

Fd open_file(const std::filesystem::path& path, int flags) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (!file) throw_errno("cannot open {:?}", path.native());
  return file;
}

uint64_t file_size(const Fd& file) { return status_of(file).st_size; }

void resize_file(const Fd& file, uint64_t size) {
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) throw_errno("cannot size a file to {} bytes", size);
}

bool back_file(const Fd& file, uint64_t offset, uint64_t size) {
  return size == 0 ||
         TEMP_FAILURE_RETRY(fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size))) == 0;
}

Mapping::Mapping(const Fd& file, Access access) {
  namespace ipc = boost::interprocess;
  const struct stat status = status_of(file);
  const uint64_t bytes = status.st_size;
  char* address = reserve_addresses(bytes, std::max<uint64_t>(kHugePageBytes, status.st_blksize));
  try {
    region_ = ipc::mapped_region(Mappable{file.get()}, access == Access::kWrite ? ipc::read_write : ipc::read_only, 0,
                                 bytes, address, MAP_FIXED);
  } catch (const ipc::interprocess_exception& error) {
    munmap(address, bytes);
    throw Error(KVS_SYSTEM, "cannot map {} bytes of shared memory: {}", bytes, error.what());
  }
  madvise(data(), size(), MADV_DONTDUMP);
  madvise(data(), size(), MADV_DONTFORK);
}

void Mapping::prefault(uint64_t offset, uint64_t size) const {
  const uint64_t start = offset - offset % page_bytes();
  madvise(data() + start, std::min(offset + size, this->size()) - start, MADV_POPULATE_READ);
}

bool Mapping::populate(uint64_t offset, uint64_t size, Pages pages) const {
  // A collapse works on any tmpfs, however it is mounted. It needs one page to exist, and takes the NUMA node of that
  // one, so the page differs from one to the next: otherwise an interleave would put them all on the same node.
  for (uint64_t at = offset + -offset % kHugePageBytes; pages == Pages::kHuge && at + kHugePageBytes <= offset + size;
       at += kHugePageBytes) {
    const uint64_t seed = at / kHugePageBytes * page_bytes() % kHugePageBytes;
    if (madvise(data() + at + seed, page_bytes(), MADV_POPULATE_WRITE) != 0) return false;
    if (madvise(data() + at, kHugePageBytes, kMadviseCollapse) != 0 && errno != EAGAIN) break;
  }
  return madvise(data() + offset, size, MADV_POPULATE_WRITE) == 0;
}

bool try_lock_byte(const Fd& file, uint64_t byte) {
  struct flock lock = one_byte(byte == kSidecarByte ? F_WRLCK : F_RDLCK, byte);
  if (fcntl(file.get(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) throw_errno("cannot take a file lock");
  return false;
}

bool is_byte_locked(const Fd& file, uint64_t byte) {
  struct flock lock = one_byte(F_WRLCK, byte);
  // If the kernel does not say, the safe answer is "alive".
  return fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace kvside

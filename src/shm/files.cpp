#include "shm/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cstdlib>

namespace kvside {
namespace {

// What Boost.Interprocess asks of a thing to map. Its own file_mapping would leak a descriptor across exec.
struct Mappable {
  [[nodiscard]] boost::interprocess::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
  int fd;
};

struct flock one_byte(short type, uint64_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(byte), .l_len = 1};
}

std::filesystem::path choose_directory(const std::string& given) {
  if (!given.empty()) return given;
  const char* variable = std::getenv("KVSIDE_DIR");  // NOLINT(concurrency-mt-unsafe)
  return variable != nullptr && *variable != '\0' ? variable : "/dev/shm/kvside";
}

}  // namespace

Paths::Paths(const std::string& directory)
    : dir(std::filesystem::absolute(choose_directory(directory))),
      arena(dir / "arena"),
      records(dir / "records"),
      index(dir / "index"),
      lock(dir / "lock"),
      socket(dir / "control.sock") {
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

uint64_t file_size(const Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot read a file's size");
  return status.st_size;
}

void resize_file(const Fd& file, uint64_t size) {
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) throw_errno("cannot size a file to {} bytes", size);
}

bool back_file(const Fd& file, uint64_t offset, uint64_t size) {
  return size == 0 ||
         TEMP_FAILURE_RETRY(fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size))) == 0;
}

Mapping::Mapping(const Fd& file, Access access) {
  namespace ipc = boost::interprocess;
  const uint64_t bytes = file_size(file);
  try {
    region_ =
        ipc::mapped_region(Mappable{file.get()}, access == Access::kWrite ? ipc::read_write : ipc::read_only, 0, bytes);
  } catch (const ipc::interprocess_exception& error) {
    throw Error(KVS_SYSTEM, "cannot map {} bytes of shared memory: {}", bytes, error.what());
  }
  madvise(data(), size(), MADV_DONTDUMP);
  madvise(data(), size(), MADV_DONTFORK);
}

void Mapping::prefault(uint64_t offset, uint64_t size) const {
  const uint64_t start = offset - offset % boost::interprocess::mapped_region::get_page_size();
  madvise(data() + start, std::min(offset + size, this->size()) - start, MADV_POPULATE_READ);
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

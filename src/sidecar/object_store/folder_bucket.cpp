// The object store in a folder that all nodes have mounted.
#include <fcntl.h>
#include <sys/stat.h>

#include <fmt/format.h>
#include <filesystem>

#include "sidecar/object_store/bucket.h"

namespace kvside::object_store {
namespace {

// It stays in the CPU's cache between the kernel's copy and ours.
constexpr size_t kChunkBytes = size_t{256} << 10U;

class FolderBucket final : public Bucket {
 public:
  FolderBucket(std::filesystem::path dir, bool is_encrypted) : dir_(std::move(dir)), is_encrypted_(is_encrypted) {}

  void list(const std::string& after, const std::function<void(std::string_view)>& visit, Tether& tether) override {
    ++requests;
    prepare();
    for (const auto& file : std::filesystem::directory_iterator(dir_)) {
      if (const std::string name = file.path().filename(); name > after) tether.advance([&] { visit(name); });
    }
  }

  void get(const std::string& name, uint64_t offset, uint64_t size, const Sink& sink, Tether& tether) override {
    ++requests;
    const Fd file(open((dir_ / name).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
    if (!file) fail_to_read();
    const auto buffer = std::make_unique_for_overwrite<char[]>(kChunkBytes);  // NOLINT(modernize-avoid-c-arrays)
    for (const uint64_t end = offset + size; offset < end;) {
      const ssize_t got =
          pread(file.get(), buffer.get(), std::min(kChunkBytes, end - offset), static_cast<off_t>(offset));
      if (got < 0) fail_to_read();
      if (got == 0) throw Error(KVS_CORRUPT, "the file is cut short");
      tether.advance([&] { sink({buffer.get(), static_cast<size_t>(got)}); });
      offset += got;
    }
  }

  void put(const std::string& name, const Body& body, Tether& tether) override {
    ++requests;
    const std::filesystem::path draft = dir_ / (name + ".part");
    Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!file) throw_errno("cannot write");
    try {
      write_all(file, body, tether);
      // The files are to outlive this node. A network file system may also report a full disk only now.
      if (fdatasync(file.get()) != 0 || rename(draft.c_str(), (dir_ / name).c_str()) != 0) throw_errno("cannot write");
    } catch (...) {
      unlink(draft.c_str());
      throw;
    }
  }

  void remove(const std::string& name, Tether& /*tether*/) override {
    ++requests;
    if (unlink((dir_ / name).c_str()) != 0 && errno != ENOENT && errno != ESTALE) throw_errno("cannot delete");
  }

 private:
  // NFS says ESTALE of a file that another node has deleted.
  [[noreturn]] static void fail_to_read() {
    if (errno == ENOENT || errno == ESTALE) throw Error(KVS_NOT_FOUND, "the file has gone");
    if (errno == EACCES) throw Error(KVS_DENIED, "cannot read a file of another user");
    throw_errno("cannot read");
  }

  // The parent is not made, since it may be a mount that is missing.
  void prepare() const {
    struct stat about {};
    if ((mkdir(dir_.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(dir_.c_str(), &about) != 0)
      throw_errno("cannot make {:?}", dir_.native());
    if (!is_encrypted_ && (about.st_uid != geteuid() || (about.st_mode & S_IWOTH) != 0)) {
      throw Error(KVS_SYSTEM, "another user owns {:?} or can write to it; mend that, or give --cluster-key",
                  dir_.native());
    }
  }

  static void write_all(const Fd& file, const Body& body, Tether& tether) {
    const Stream stream = body.open();
    std::vector<char> buffer(std::min(kChunkBytes, body.size));
    for (uint64_t left = body.size; left != 0;) {
      std::span<char> chunk(buffer.data(), std::min(buffer.size(), left));
      tether.advance([&] { stream(chunk); });
      for (left -= chunk.size(); !chunk.empty();) {
        const ssize_t written = write(file.get(), chunk.data(), chunk.size());
        if (written < 0) throw_errno("cannot write");
        chunk = chunk.subspan(written);
      }
    }
  }

  std::filesystem::path dir_;
  bool is_encrypted_;
};

}  // namespace

std::shared_ptr<Bucket> folder_bucket(std::string_view place, bool is_encrypted) {
  if (!place.starts_with('/'))
    throw Error(KVS_INVALID, "--object-store takes a whole path, with three slashes: file:///mnt/shared");
  return std::make_shared<FolderBucket>(std::filesystem::path(place) / "kvside-store", is_encrypted);
}

}  // namespace kvside::object_store

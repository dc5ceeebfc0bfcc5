// A sidecar with a disk tier, and ways to do that harm.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <random>

#include "shm/files.h"
#include "support/harness.h"

namespace kvside::test {

// They may come and go meanwhile.
inline std::vector<std::filesystem::path> files_in(const std::filesystem::path& dir, std::string_view ending = "") {
  std::vector<std::filesystem::path> files;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(dir, ignored)) {
    if (file.path().native().ends_with(ending)) files.push_back(file);
  }
  std::ranges::sort(files);
  return files;
}

// The files of the tier in `dir` whose names end so, in order.
inline std::vector<std::filesystem::path> disk_files(const std::string& dir, std::string_view ending = "") {
  return files_in(dir + "/kvside-disk", ending);
}

// Flips a bit of one file, overwrites a stretch of it, cuts it short or deletes it. Returns whether there was one.
inline bool damage_one_of(const std::vector<std::filesystem::path>& files, uint64_t seed) {
  std::mt19937_64 random(seed);
  if (files.empty()) return false;
  const std::filesystem::path& path = files[random() % files.size()];
  const Fd file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  const Fd other(open(files[random() % files.size()].c_str(), O_RDONLY | O_CLOEXEC));
  const uint64_t size = file ? file_size(file) : 0;
  if (size == 0) return false;
  const auto at = static_cast<off_t>(random() % size);
  std::string bytes(1 + random() % 8192, '\0');
  switch (random() % 8) {
    case 0:
      return unlink(path.c_str()) == 0;
    case 1:
      return ftruncate(file.get(), at) == 0;
    case 2:
      break;
    case 3:
      bytes = pattern(std::to_string(seed), bytes.size());
      break;
    case 4:  // A write that went to the wrong file.
      bytes.resize(std::max<ssize_t>(0, pread(other.get(), bytes.data(), bytes.size(), at)));
      break;
    default:
      bytes.resize(std::max<ssize_t>(0, pread(file.get(), bytes.data(), 1, at)));
      for (char& byte : bytes) byte = static_cast<char>(byte ^ (1 << random() % 8));
  }
  return pwrite(file.get(), bytes.data(), bytes.size(), at) > 0;
}

inline bool damage_disk(const std::string& dir, uint64_t seed) { return damage_one_of(disk_files(dir), seed); }

// While this lives the file is a named pipe, so whoever opens it hangs as on a dead disk.
class Hang {
 public:
  explicit Hang(std::filesystem::path path) : path_(std::move(path)) {
    std::filesystem::rename(path_, aside_);
    if (mkfifo(path_.c_str(), S_IRWXU) != 0) throw_errno("cannot make a pipe");
  }
  Hang(const Hang&) = delete;
  Hang& operator=(const Hang&) = delete;
  ~Hang() {
    const Fd both_ends(open(path_.c_str(), O_RDWR));
    (void)rename(aside_.c_str(), path_.c_str());
  }

 private:
  std::filesystem::path path_, aside_ = path_.string() + ".aside";
};

class DiskNode : private Scratch, public Sidecar {
 public:
  explicit DiskNode(Words sidecar_flags = {"--size", "1MiB"}, const std::string& disk_size = "64MiB",
                    Start when = Start::kNow, Words command = {program("kvsided")})
      : Sidecar(std::move(sidecar_flags), Start::kLater, std::move(command)) {
    flags.insert(flags.end(), {"--disk", disk(), "--disk-size", disk_size});
    if (when == Start::kNow) start();
  }

  [[nodiscard]] std::string disk() const { return *this / "disk"; }

  // Stores pattern(key, size) under each key, in short chains, and slowly enough that no write is dropped.
  static void store(const Client& client, const Words& keys, size_t size) {
    const size_t batch = std::max<size_t>(1, client.stat("bytes_capacity") / 4 / std::max(size, 4 * kKiB));
    for (size_t first = 0; first < keys.size(); first += batch) {
      client.store(Words(keys.data() + first, keys.data() + std::min(keys.size(), first + batch)), size);
      await_writes(client);
    }
  }
  static void await_writes(const Client& client) {
    if (!eventually([&] { return client.stat("disk_backlog") == 0; })) throw Error(KVS_TIMEOUT, "the writes never end");
  }

  // As a reboot does, which takes shared memory with it.
  void reboot(int signal_number = SIGTERM) {
    const int status = stop(signal_number);
    if (signal_number == SIGTERM && status != 0) throw Error(KVS_SYSTEM, "the stop failed: {}", process().err());
    std::filesystem::remove_all(dir());
    start();
  }
};

}  // namespace kvside::test

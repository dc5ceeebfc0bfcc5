// The files of a sidecar's directory, their mappings, and the locks that say who is alive.
#pragma once

#include <boost/interprocess/mapped_region.hpp>
#include <cstdint>
#include <filesystem>
#include <string>

#include "base/posix.h"

namespace kvside {

struct Paths {
  // `directory` is as sidecar_dir() takes it.
  explicit Paths(const std::string& directory);

  [[nodiscard]] std::string endpoint() const { return "ipc://" + socket.string(); }
  [[nodiscard]] std::string events_endpoint() const { return "ipc://" + events.string(); }

  std::filesystem::path dir, arena, records, index, lock, socket, events, model;
  bool is_default;  // Nobody has named the directory.
};

Fd open_file(const std::filesystem::path& path, int flags);
uint64_t file_size(const Fd& file);
void resize_file(const Fd& file, uint64_t size);
// Gives part of a sparse file its pages, so that touching them cannot raise SIGBUS. False if there is no memory.
[[nodiscard]] bool back_file(const Fd& file, uint64_t offset, uint64_t size);

enum class Access { kRead, kWrite };
enum class Pages { kHuge, kSmall };

// A whole file, shared. It is left out of core dumps and of forked children.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Fd& file, Access access);

  [[nodiscard]] char* data() const { return static_cast<char*>(region_.get_address()); }
  [[nodiscard]] uint64_t size() const { return region_.get_size(); }
  template <class T>
  [[nodiscard]] T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(data() + offset);
  }
  // Maps pages that exist, at a fifth of the cost of touching them.
  void prefault(uint64_t offset, uint64_t size) const;
  // Makes the pages that do not exist; huge ones only where the kernel has some. If that fails, errno says why.
  [[nodiscard]] bool populate(uint64_t offset, uint64_t size, Pages pages) const;

 private:
  boost::interprocess::mapped_region region_;
};

// A lock on one byte of the `lock` file. The kernel drops it with the last copy of the descriptor.
constexpr uint64_t kSidecarByte = 0;
[[nodiscard]] bool try_lock_byte(const Fd& file, uint64_t byte);
[[nodiscard]] bool is_byte_locked(const Fd& file, uint64_t byte);

}  // namespace kvside

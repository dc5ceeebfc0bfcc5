// Takes over a sidecar's directory: adopts the cache that it holds, or makes a new one.
//
// `records` appears by a rename, after every page of the arena exists, and is the first to go. So a directory with
// that file holds a whole cache, and one without holds only leftovers.
#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "shm/index.h"
#include "shm/records.h"
#include "sidecar/loop/config.h"
#include "sidecar/store/store.h"

namespace kvside {

class CacheDir {
 public:
  // Takes the sidecar's lock. `check_stop` is called during long work, and may throw.
  CacheDir(const Config& config, std::function<void()> check_stop);
  CacheDir(const CacheDir&) = delete;
  CacheDir& operator=(const CacheDir&) = delete;
  // If no cache came of it, takes back the lock file and the directory that it made.
  ~CacheDir();

  // Returns whether the cache is new. A new one that cannot be made leaves nothing behind.
  bool open();
  // Lets clients see the index, once the store has filled it.
  void publish_index() const;
  // Removes the cache. Its memory is free once no client maps it.
  void discard() const;

  [[nodiscard]] const Paths& paths() const { return paths_; }
  [[nodiscard]] const Fd& lock_file() const { return lock_; }
  [[nodiscard]] std::span<char> arena() const { return {arena_.data(), records_->arena_bytes()}; }
  // For sendfile(). There is none on hugetlbfs, which lacks that call.
  [[nodiscard]] const Fd& arena_file() const { return arena_file_; }
  [[nodiscard]] const Zones& zones() const { return zones_; }
  Records& records() { return *records_; }
  Index& index() { return *index_; }

 private:
  bool try_lock();
  [[nodiscard]] bool is_from_earlier_boot() const;
  void create();
  void adopt();
  void check_memory(uint64_t growth) const;
  void grow_arena(const Fd& file, uint64_t filled);
  void fill(uint64_t from) const;

  const Config& config_;
  std::function<void()> check_stop_;
  Paths paths_;
  bool made_dir_ = false, made_lock_ = false;
  Fd lock_, arena_file_;
  Mapping arena_;
  Zones zones_;
  std::unique_ptr<Records> records_;
  std::unique_ptr<Index> index_;
  std::jthread prefaulter_;
};

}  // namespace kvside

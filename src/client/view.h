// What a client maps of a sidecar's directory.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "protocol/messages.h"
#include "shm/index.h"

namespace kvside {

// One arena at one size. Leases and reservations share it, so their pointers outlive a wipe or a change of size.
class Arena {
 public:
  // `flags` are those of kvs_options.
  Arena(const Fd& file, uint64_t id, uint64_t size, uint32_t flags);

  [[nodiscard]] uint64_t id() const { return id_; }
  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] kvs_mapping mapping() const {
    return {for_reading_.mapping.data(), for_writing_.mapping.data(), size_};
  }

  [[nodiscard]] char* device_view() const { return for_devices_.data(); }

  // These throw if the extent is not inside the arena.
  [[nodiscard]] const char* readable(const Extent& extent) const;
  [[nodiscard]] char* writable(const Extent& extent) const;

 private:
  // A mapping, and which pieces of it have been pre-faulted.
  class Window {
   public:
    Window(const Fd& file, Access access);
    void prefault(uint64_t offset, uint64_t size) const;

    Mapping mapping;

   private:
    mutable std::vector<std::atomic<bool>> prefaulted_;
  };

  void check(const Extent& extent) const;

  uint64_t id_;
  uint64_t size_;
  bool is_sparse_;
  Window for_reading_;
  Window for_writing_;
  Mapping for_devices_;
};

// The arena and the index of one incarnation of the sidecar.
class View {
 public:
  // Null if the files are no longer those of the sidecar that sent `reply`. Shares the arena of `previous` if it can.
  static std::shared_ptr<const View> open(const Paths& paths, const Reply& reply, const View* previous, uint32_t flags);

  // kvs_lookup() from shared memory. Has no answer if the sidecar has restarted, a namespace is not live, or the
  // index was busy for too long.
  [[nodiscard]] std::optional<size_t> lookup(std::span<const NamespaceId> spaces, Keys keys, bool each,
                                             uint8_t* found) const;
  [[nodiscard]] bool has_disk() const { return index_ && index_->has_disk(); }

  uint64_t incarnation = 0;
  uint64_t shrinks = 0;
  std::shared_ptr<const Arena> arena;

 private:
  [[nodiscard]] bool is_current(std::span<const NamespaceId> spaces) const;
  [[nodiscard]] bool was_removed() const;

  Fd records_file_;
  mutable std::atomic<Time> known_to_exist_until_;
  Mapping records_;
  std::optional<IndexReader> index_;
};

}  // namespace kvside

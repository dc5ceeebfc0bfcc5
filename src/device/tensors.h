#pragma once

#include <mutex>

#include "base/error.h"
#include "device/copier.h"

namespace kvside::device {

// Throws, with libkvside's message, unless the status is KVS_OK.
inline void must(kvs_status status) {
  if (status != KVS_OK) throw Error(status, "{}", kvs_last_error());
}

inline uint64_t offset_in(const void* mapping, const void* data) {
  return static_cast<const char*>(data) - static_cast<const char*>(mapping);
}

// A mapping that the copier can reach. The window closes before the mapping can go.
struct Arena {
  std::unique_ptr<const kvs_mapping, void (*)(const kvs_mapping*)> mapping{nullptr, kvs_release_mapping};
  std::shared_ptr<const Window> window;
};

// An engine's tensors, and the way between them and a client's arena.
class Tensors {
 public:
  Tensors(kvs_client* arena_client, const kvs_device_options& options);

  // That of a lease or reservation, or for 0 the client's newest. The newest stays open, so it is registered only once.
  std::shared_ptr<const Arena> arena_of(kvs_id id);
  // Throws unless there is such a group.
  [[nodiscard]] const Geometry::Group& group(uint32_t index) const;
  void check_block(uint32_t group_index, uint32_t block) const;

  kvs_client* const client;
  const Geometry geometry;
  const std::unique_ptr<Copier> copier;
  const size_t check_threads;

 private:
  std::mutex mutex_;
  std::shared_ptr<const Arena> newest_arena_;
};

}  // namespace kvside::device

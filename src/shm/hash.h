#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstdint>
#include <string_view>

#include "shm/format.h"

namespace kvside {

inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

// Names an object in tables. The namespace's id is random, so nobody can prepare keys that collide.
inline uint64_t identity(NamespaceId space, std::string_view key) {
  return hash_bytes(key, static_cast<uint64_t>(space));
}

template <class T>
uint64_t hash_value(const T& value, uint64_t seed) {
  static_assert(std::has_unique_object_representations_v<T>);
  return hash_bytes({reinterpret_cast<const char*>(&value), sizeof value}, seed);
}

}  // namespace kvside

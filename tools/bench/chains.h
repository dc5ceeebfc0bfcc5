// The work that the rows give a sidecar: numbered chains of 32-byte keys, and their bytes.
#pragma once

#include <array>
#include <random>

#include "bench/rows.h"
#include "rig/client.h"
#include "rig/sidecar.h"
#include "shm/files.h"

namespace kvside::bench {

constexpr size_t kChainKeys = 128;
// No lock or lookup touches the payload, so the smallest keeps the arena small.
constexpr size_t kSmallBytes = 64;
constexpr size_t kLargeBytes = 2 * kMiB, kBatchObjects = 32, kBatchBytes = kBatchObjects * kLargeBytes;

// The keys follow from the number. They are fresh in the CPU's cache, as an engine's are when it has derived them.
class Chain {
 public:
  Chain(uint64_t number, size_t length);
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain() = default;

  [[nodiscard]] Keys keys() const { return keys_; }

  // Stores consecutive objects of this size, one for each key.
  void put(const rig::Client& client, const char* bytes, size_t object_bytes) const;
  // These two throw unless every key hits.
  void lookup(const rig::Client& client) const;
  [[nodiscard]] rig::Lease lock(const rig::Client& client) const;

 private:
  std::vector<std::array<uint64_t, KVS_DERIVED_KEY_BYTES / sizeof(uint64_t)>> words_;
  std::vector<kvs_bytes> keys_;
};

// A sidecar that holds at least `objects` small objects, in chains of kChainKeys.
class Stocked {
 public:
  // With no spare bytes it is full, so that every put evicts.
  explicit Stocked(size_t objects, size_t spare_bytes = 0, const rig::Words& flags = {});

  // These return the seconds of one call. The first two take the chains in a shuffled order; the unlock is not timed.
  double time_lookup();
  double time_lock();
  double time_put();

  [[nodiscard]] size_t chains() const { return order_.size(); }
  [[nodiscard]] uint64_t newest() const { return stored_ - 1; }

  rig::Sidecar sidecar;
  rig::Client client{sidecar.dir()};

 private:
  std::vector<uint64_t> order_;
  size_t asked_ = 0;
  uint64_t stored_ = 0;
};

// Touched memory, which forked children share. It has the same kind of pages as an arena.
class Buffer {
 public:
  explicit Buffer(size_t bytes);

  [[nodiscard]] char* data() const { return mapping_.data(); }
  [[nodiscard]] size_t size() const { return mapping_.size(); }
  [[nodiscard]] int file() const { return file_.get(); }
  // Gives every word another value.
  void fill() const;

 private:
  Fd file_{memfd_create("buffer", MFD_CLOEXEC)};
  Mapping mapping_;
};

}  // namespace kvside::bench

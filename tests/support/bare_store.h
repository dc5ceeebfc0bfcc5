// A store on real files, with no sidecar around it and with no arena under it unless the test has one.
#pragma once

#include <fcntl.h>

#include "rig/client.h"
#include "sidecar/store/store.h"

namespace kvside::test {

using rig::status_of;

class BareStore {
 public:
  BareStore(uint64_t arena_bytes, uint32_t max_objects, EvictionPolicy policy = EvictionPolicy::kLearned,
            std::span<char> arena = {})
      : max_objects_(max_objects), policy_(policy) {
    Records::format(open_file(scratch_ / "records", O_RDWR | O_CREAT), 1, arena_bytes);
    restart(arena_bytes, arena);
  }

  // Forgets all but the records, as a kill does.
  void restart(uint64_t arena_bytes, std::span<char> arena = {}, const Zones& zones = {}) {
    store_.reset();
    index_.reset();
    records_.emplace(open_file(scratch_ / "records", O_RDWR), arena_bytes, max_objects_, 1);
    index_.emplace(open_file(scratch_ / "index", O_RDWR | O_CREAT | O_TRUNC), records_->objects.all(),
                   records_->objects.count(), 1);
    store_.emplace(*records_, *index_, policy_, arena, zones);
  }

  Store* operator->() { return &*store_; }
  Records& records() { return *records_; }

  // The keys are unrelated.
  Hold& reserve(HoldId id, NamespaceId space, const rig::Words& keys, uint64_t size) {
    return store_->reserve(id, {space, rig::views(keys), std::vector(keys.size(), size), "", true}, 0);
  }
  void put(NamespaceId space, const rig::Words& keys, uint64_t size) {
    store_->commit(reserve({1, UINT64_MAX}, space, keys, size).id(), std::vector<uint64_t>(keys.size()));
    while (store_->holds.unpin_slice()) continue;
  }

 private:
  rig::Scratch scratch_;
  uint32_t max_objects_;
  EvictionPolicy policy_;
  std::optional<Records> records_;
  std::optional<Index> index_;
  std::optional<Store> store_;
};

}  // namespace kvside::test

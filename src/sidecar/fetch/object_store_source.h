#pragma once

#include "sidecar/fetch/source.h"

namespace kvside {

// The object store. Its catalog is in memory, so it makes its offer at once.
class ObjectStoreSource final : public Source {
 public:
  explicit ObjectStoreSource(Wanted& wanted) : wanted_(wanted), tier_(*wanted.goal.fetches.object_store) {}

  [[nodiscard]] Distance distance() const override { return Distance::kObjectStore; }
  void ask(std::span<const uint32_t> /*keys*/, Time now) override { refresh(now); }
  void refresh(Time now) override;
  void read(uint64_t transfer, std::span<const Target> targets, Time now) override;
  std::vector<size_t> cancel(uint64_t transfer) override;

 private:
  Wanted& wanted_;
  object_store::Tier& tier_;
  std::vector<const object_store::Catalog::Entry*> entries_;  // They hold for the turn of refresh().
};

}  // namespace kvside

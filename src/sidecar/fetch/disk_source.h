#pragma once

#include "sidecar/fetch/source.h"

namespace kvside {

// This node's disk tier. Its catalog is in memory, so it makes its offer at once.
class DiskSource final : public Source {
 public:
  explicit DiskSource(Wanted& wanted) : wanted_(wanted), tier_(*wanted.goal.fetches.disk) {}

  [[nodiscard]] Distance distance() const override { return Distance::kDisk; }
  void ask(std::span<const uint32_t> /*keys*/, Time now) override { refresh(now); }
  void refresh(Time now) override;
  void read(uint64_t transfer, std::span<const Target> targets, Time now) override;
  std::vector<size_t> cancel(uint64_t transfer) override { return tier_.cancel(transfer); }
  [[nodiscard]] bool is_current(uint32_t entry) const override;

 private:
  Wanted& wanted_;
  disk::Tier& tier_;
};

}  // namespace kvside

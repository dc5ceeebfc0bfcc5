// The file `flushes`, which the sidecar's directory and each drive of the disk tier have. docs/format.md describes it.
#pragma once

#include <map>
#include <vector>

#include "protocol/order.h"
#include "sidecar/integrity/sealed_file.h"

namespace kvside {

struct FlushLog {
  static constexpr SealedFile kFile{"flushes", 1};
  static constexpr size_t kOrdersMax = 1024;

  static FlushLog read(const std::filesystem::path& dir, bool wipe);
  [[nodiscard]] std::string encode() const;

  // Of the namespace's last order, or 0.
  [[nodiscard]] uint64_t issued_ms(std::string_view space) const;
  // False for an order that is no later than the namespace's last, or too old to be kept.
  [[nodiscard]] bool is_news(std::string_view space, const Order& order) const;
  // At the limit, the oldest order goes.
  void add(std::string_view space, const Order& order);

  std::map<std::string, Order, std::less<>> orders;  // By namespace.
  std::vector<std::string> disks;                    // Each --disk of the last run that had one.
};

}  // namespace kvside

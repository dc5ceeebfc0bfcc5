// The file `flushes`, which the sidecar's directory and the disk tier each have. docs/format.md describes it.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "protocol/order.h"

namespace kvside {

struct FlushLog {
  static constexpr const char* kName = "flushes";
  static constexpr uint32_t kVersion = 1;
  static constexpr size_t kOrdersMax = 1024;
  enum class Sync { kNo, kYes };

  // A file that is missing or damaged has nothing. Throws KVS_VERSION_MISMATCH for another version, unless `wipe` is
  // set.
  static FlushLog read(const std::filesystem::path& dir, bool wipe);
  // Replaces the file whole. Throws std::system_error.
  static void write(const std::filesystem::path& dir, std::string_view bytes, Sync sync);
  [[nodiscard]] std::string encode() const;

  // Of the namespace's last order, or 0.
  [[nodiscard]] uint64_t issued_ms(std::string_view space) const;
  // False for an order that is no later than the namespace's last, or too old to be kept.
  [[nodiscard]] bool is_news(std::string_view space, const Order& order) const;
  // At the limit, the oldest order goes.
  void add(std::string_view space, const Order& order);

  std::map<std::string, Order, std::less<>> orders;  // By namespace.
  std::string disk;                                  // The --disk of the last run that had one.
};

}  // namespace kvside

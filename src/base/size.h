// Byte counts as people type and read them.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace kvside {

// Reads "4096", "64KiB", "8GiB", "8Gi" or "8g", in any letter case. Every unit is a power of 1,024; "8GB" is refused,
// since it could mean either that or a power of 1,000.
inline std::optional<uint64_t> parse_size(std::string_view text) {
  uint64_t count = 0;
  const char* const end = text.data() + text.size();
  const auto [digits_end, error] = std::from_chars(text.data(), end, count);
  if (error != std::errc()) return std::nullopt;

  std::string unit(digits_end, end);
  if (unit.size() > 1 && unit.front() == ' ') unit.erase(0, 1);
  std::transform(unit.begin(), unit.end(), unit.begin(), [](unsigned char c) { return std::tolower(c); });
  if (unit.empty() || unit == "b") return count;

  const size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string_view ending = std::string_view(unit).substr(1);
  if (power == std::string_view::npos || !(ending.empty() || ending == "i" || ending == "ib")) return std::nullopt;
  const size_t shift = 10 * (power + 1);
  if (count > std::numeric_limits<uint64_t>::max() >> shift) return std::nullopt;
  return count << shift;
}

// Writes "512 B", "64 KiB" or "1.5 GiB". A decimal appears unless the size is a whole number of its unit.
inline std::string format_size(uint64_t bytes) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
  size_t power = 0;
  while (power + 1 < kUnits.size() && bytes >> (10 * (power + 1)) != 0) ++power;
  const uint64_t unit = uint64_t{1} << (10 * power);
  if (bytes % unit == 0) return std::to_string(bytes / unit) + kUnits[power];
  const uint64_t tenths = bytes / unit * 10 + (bytes % unit * 10 + unit / 2) / unit;
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10) + kUnits[power];
}

}  // namespace kvside

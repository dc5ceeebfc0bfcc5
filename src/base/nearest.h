#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kvside {

// The share of letters that the two do not have in common, in order. Unlike a count of replacements, this does not
// favour short names: "listen-address" is nearest to "listen".
inline double distance_between(std::string_view word, std::string_view name) {
  word = word.substr(0, 64);
  std::vector<size_t> row(name.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : word) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], letter == name[i - 1] ? diagonal : 1 + std::min(row[i], row[i - 1]));
    }
  }
  return static_cast<double>(row.back()) / static_cast<double>(word.size() + name.size());
}

// The one of `known` that somebody who typed `word` most likely meant. `known` is not empty.
inline std::string nearest(std::string_view word, const std::vector<std::string>& known) {
  return *std::ranges::min_element(known, {}, [&](const std::string& name) { return distance_between(word, name); });
}

}  // namespace kvside

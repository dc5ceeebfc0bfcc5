// The fuzz targets, and what they share. tools/fuzz runs them under libFuzzer, and a test runs their seeds.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace kvside::fuzz {

struct Target {
  std::string_view name;
  // Returns whether the input was taken as valid throughout. Every seed must be, so that seeds keep reaching deep.
  bool (*run)(std::string_view input);
  std::vector<std::string> (*seeds)();
};

extern const Target kRequests, kReplies, kPeerRequests, kPeerReplies, kStreamOwner, kStreamReader, kRecords, kTraces;
inline constexpr std::array kTargets{&kRequests,    &kReplies,      &kPeerRequests, &kPeerReplies,
                                     &kStreamOwner, &kStreamReader, &kRecords,      &kTraces};

// Aborts unless the promise holds.
void require(bool holds, std::string_view promise);

// An input of several messages has a separator between them, which no mutation has to keep in step with a length.
std::string join(const std::vector<std::string>& parts);
std::vector<std::string_view> split(std::string_view input);

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace kvside::fuzz

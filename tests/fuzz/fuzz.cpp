// libFuzzer's entry points. One program holds every target: kvside-fuzz --target=NAME CORPUS [LIBFUZZER FLAGS].
#include "fuzz.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>

namespace kvside::fuzz {
namespace {

// msgpack never uses this byte.
constexpr std::string_view kSeparator = "\xc1\xc1\xc1";
constexpr size_t kPartsMax = 24;

const Target* chosen = nullptr;

}  // namespace

void require(bool holds, std::string_view promise) {
  if (holds) return;
  fmt::print(stderr, "broken promise: {}\n", promise);
  std::abort();
}

std::string join(const std::vector<std::string>& parts) { return fmt::to_string(fmt::join(parts, kSeparator)); }

std::vector<std::string_view> split(std::string_view input) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; end != std::string_view::npos && parts.size() < kPartsMax;) {
    end = input.find(kSeparator);
    parts.push_back(input.substr(0, end));
    input.remove_prefix(std::min(input.size(), parts.back().size() + kSeparator.size()));
  }
  return parts;
}

// Picks the target, and adds its seeds to the corpus. libFuzzer itself ignores flags with two dashes.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {  // NOLINT(readability-identifier-naming)
  const std::span arguments(*argv, *argc);
  for (const Target* target : kTargets) {
    if (arguments.size() > 2 && arguments[1] == fmt::format("--target={}", target->name)) chosen = target;
  }
  if (chosen == nullptr) {
    for (const Target* target : kTargets) fmt::print("{}\n", target->name);
    std::exit(arguments.size() == 1 ? 0 : 2);  // NOLINT(concurrency-mt-unsafe)
  }
  if (const std::filesystem::path corpus = arguments[2]; std::filesystem::is_directory(corpus)) {
    size_t number = 0;
    for (const std::string& seed : chosen->seeds()) std::ofstream(corpus / fmt::format("seed-{}", number++)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {  // NOLINT(readability-identifier-naming)
  chosen->run({data, size});
  return 0;
}

}  // namespace kvside::fuzz

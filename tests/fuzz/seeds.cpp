// Runs every seed with no libFuzzer, whole and cut short, so that any build shows whether the targets still work.
#include <fmt/format.h>

#include "fuzz.h"

int main() try {
  using namespace kvside::fuzz;  // NOLINT(google-build-using-namespace)
  for (const Target* target : kTargets) {
    size_t count = 0;
    for (const std::string& seed : target->seeds()) {
      require(target->run(seed), fmt::format("seed {} of {} is valid", count++, target->name));
      require(!target->run(seed.substr(0, 7)), fmt::format("{} refuses an input that is cut short", target->name));
    }
    require(count != 0, "every target has a seed");
    fmt::print("{}: {} seeds\n", target->name, count);
  }
  return 0;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

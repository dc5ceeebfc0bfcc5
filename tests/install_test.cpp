// What `meson install` gives a user who has no checkout.
#include <sstream>

#include "harness.h"

namespace kvside::test {
namespace {

TEST(Install, TheExampleBuildsWithPkgConfigAloneAndTheLibraryIsThin) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitized library needs more than its pkg-config file names";
#endif
  const Scratch root;
  const std::string build = std::filesystem::path(program("kvsided")).parent_path();
  const auto shell = [&](const std::string& script) {
    const Outcome outcome = run({"sh", "-ec", "cd \"$1\"; " + script, "sh", root / "", build, KVSIDE_SOURCE_DIR});
    EXPECT_EQ(outcome.status, 0) << script << "\n" << outcome.out << outcome.err;
    return outcome.out;
  };
  shell(R"(meson install -C "$2" --no-rebuild --destdir "$PWD")");
  shell(R"sh(export PKG_CONFIG_LIBDIR=$(dirname "$(find "$PWD" -name kvside.pc)")
    prefix=$PWD$(pkg-config --variable=prefix kvside)
    ln -s "$prefix/bin" bin
    cc -std=c99 -pedantic -Wall -Wextra -Werror "$3/examples/prefix_cache.c" -o example \
      $(pkg-config --define-variable=prefix="$prefix" --cflags --libs kvside))sh");

  const Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kNow, {root / "bin/kvsided"});
  EXPECT_EQ(run({root / "example", sidecar.dir()}).out,
            "64 tokens: 0 chunks cached, 4 computed\n"
            "128 tokens: 4 chunks cached, 4 computed\n"
            "128 tokens: 2 chunks cached, 6 computed\n");
  EXPECT_EQ(run({root / "bin/kvctl", "--dir", sidecar.dir(), "ping"}).status, 0);

  const std::string library = " \"$(find . -name libkvside.so.0)\"";
  const std::string symbols = shell("nm --dynamic --defined-only --just-symbols" + library);
  EXPECT_TRUE(contains(symbols, "kvs_lock"));
  std::istringstream lines(symbols);
  for (std::string symbol; lines >> symbol;) EXPECT_TRUE(symbol.starts_with("kvs_")) << symbol;
  const std::string needed = shell("ldd" + library);
  EXPECT_TRUE(contains(needed, "libzmq"));
  for (const char* heavy : {"libuc", "libboost"}) EXPECT_FALSE(contains(needed, heavy)) << needed;
}

}  // namespace
}  // namespace kvside::test

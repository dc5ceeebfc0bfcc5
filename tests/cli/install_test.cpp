// What `meson install` gives a user who has no checkout.
#include <sstream>

#include "support/harness.h"

namespace kvside::test {
namespace {

TEST(Install, TheExamplesBuildWithPkgConfigAloneAndTheLibraryIsThin) {
#ifdef KVSIDE_SANITIZED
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
    for name in prefix_cache prefill_decode; do
      cc -std=c99 -pedantic -Wall -Wextra -Werror "$3/examples/$name.c" -o $name \
        $(pkg-config --define-variable=prefix="$prefix" --cflags --libs kvside)
    done
    echo 'int main(void) { return kvs_device_has_cuda(); }' >has_cuda.c
    cc -std=c99 -pedantic -Wall -Wextra -Werror -include kvside_device.h has_cuda.c -o has_cuda \
      $(pkg-config --define-variable=prefix="$prefix" --cflags --libs kvside-device))sh");
  EXPECT_EQ(shell("find . -path '*/share/*' -name '*kvctl*' -size +0 -printf '%f\\n' | LC_ALL=C sort"),
            "_kvctl\nkvctl.1\nkvctl.bash\nkvctl.fish\n");
  EXPECT_EQ(run({root / "has_cuda"}).status, KVSIDE_CUDA);

  const Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kNow, {root / "bin/kvsided"});
  EXPECT_EQ(run({root / "prefix_cache", sidecar.dir()}).out,
            "64 tokens: 0 chunks cached, 4 computed\n"
            "128 tokens: 4 chunks cached, 4 computed\n"
            "128 tokens: 2 chunks cached, 6 computed\n");
  EXPECT_EQ(run({root / "bin/kvctl", "--dir", sidecar.dir(), "ping"}).status, 0);

  const Port prefill_port, decode_port;
  Sidecar prefill(patient_peer_flags("16MiB", prefill_port, {}), Sidecar::Start::kLater);
  Sidecar decode(patient_peer_flags("16MiB", decode_port, {}), Sidecar::Start::kLater);
  prefill.start({"--role", "prefill"});
  decode.start({"--role", "decode"});
  EXPECT_TRUE(contains(shell(fmt::format("(./prefill_decode decode {} | ./prefill_decode prefill {} {}) 2>&1",
                                         decode.dir(), prefill.dir(), decode_port.address())),
                       "decode has layer 7\n"));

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

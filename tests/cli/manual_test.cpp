// The man pages and the shell completion, which follow from the command lines.
#include <regex>

#include "support/harness.h"

namespace kvside::test {
namespace {

// What bash offers, with the script loaded, for the last of these words.
std::string offered(const std::string& name, const Words& typed) {
  Words words{"bash", "-c", R"sh(eval "$("$1" --generate bash)"
    compopt() { echo -n "<$2>"; }
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
    "$(complete -p "${1##*/}" | cut -d ' ' -f 3)" "$1"
    echo -n "${COMPREPLY[*]}")sh",
              "bash", program(name)};
  words.insert(words.end(), typed.begin(), typed.end());
  return run(words).out;
}

TEST(Manual, CompletesCommandsOptionsAndValues) {
  EXPECT_EQ(offered("kvctl", {"re"}), "retain release resume replay");
  EXPECT_EQ(offered("kvctl", {"-n", "queue", "queue", "gr"}), "grant grants");
  EXPECT_EQ(offered("kvctl", {"--json", "get", "key", "--r"}), "--range");
  EXPECT_EQ(offered("kvctl", {"role", ""}), "prefill decode both");
  EXPECT_EQ(offered("kvctl", {"put", ""}), "");
  EXPECT_EQ(offered("kvctl", {"put", "key", ""}), "<default>");
  EXPECT_EQ(offered("kvctl", {"trace", "--workload", "s"}), "scans shift");
  EXPECT_EQ(offered("kvctl", {"no", "such", ""}), "");
  EXPECT_EQ(offered("kvsided", {"--size", "1m", "--evi"}), "--eviction");
  EXPECT_EQ(offered("kvsided", {"--eviction", "=", "l"}), "learned lru");
  EXPECT_EQ(offered("kvsided", {"--wipe", "--dir", ""}), "<dirnames>");
}

TEST(Manual, ThePagesHaveAllThatHelpHas) {
  const auto page_of = [](const char* name) {
    return std::regex_replace(run({program(name), "--generate", "man"}).out, std::regex(R"(\\-)"), "-");
  };
  const std::regex flag_or_command(R"(\n  (?:-\w,)?([-\w]+) )");
  for (const Words& words : {Words{"kvsided"}, {"kvctl"}, {"kvctl", "replay"}, {"kvctl", "queue"}}) {
    Words help = words;
    help[0] = program(words[0]);
    help.emplace_back("--help");
    const std::string text = run(help).out, page = page_of(words[0].c_str());
    size_t count = 0;
    for (std::sregex_iterator found(text.begin(), text.end(), flag_or_command), end; found != end; ++found, ++count) {
      EXPECT_TRUE(contains(page, found->str(1)));
    }
    EXPECT_GT(count, 5);
  }
  EXPECT_TRUE(contains(page_of("kvctl"), ".SS \"kvctl queue send [OPTIONS] NAME KEY...\"\n"));
}

}  // namespace
}  // namespace kvside::test

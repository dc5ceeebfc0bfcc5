// The sidecar's log: its format, its level and its rate.
#include <nlohmann/json.hpp>

#include "support/harness.h"

namespace kvside::test {
namespace {

// Throws unless each line is one JSON object.
std::vector<nlohmann::json> entries_of(const std::string& log) {
  std::vector<nlohmann::json> entries;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) entries.push_back(nlohmann::json::parse(line));
  return entries;
}

TEST(Log, EachLineIsJsonOnRequestAndTheLevelChangesAtRunTime) {
  const Sidecar sidecar({"--size", "1MiB", "--log-format", "json"});
  Wire wire(sidecar);
  wire.ask({.verb = "unseen"});
  EXPECT_EQ(kvctl(sidecar, {"log-level"}).out, "info\n");
  EXPECT_EQ(json_of(kvctl(sidecar, {"--json", "log-level", "DEBUG"})).at("log_level"), "debug");
  wire.ask({.verb = "a\"}\n{\xff"});
  const nlohmann::json last = entries_of(sidecar.process().err()).back();
  EXPECT_EQ(last.at("level"), "debug");
  EXPECT_EQ(last.at("message"), R"(refused a request: there is no verb "a\"}\n{\xff")");
  EXPECT_TRUE(last.at("time").get<std::string>().ends_with('Z'));

  EXPECT_TRUE(fails(kvctl(sidecar, {"log-level", "loud"}), 2, "debug, info, warning or error"));
  ASSERT_EQ(kvctl(sidecar, {"log-level", "error"}).status, 0);
  wire.ask({.verb = "unseen"});
  EXPECT_FALSE(contains(sidecar.process().err(), "unseen"));

  const Outcome second =
      run({program("kvsided"), "--dir", sidecar.dir(), "--size=1m", "--lock-wait=0", "--log-format=json"});
  EXPECT_EQ(second.status, 1);
  EXPECT_EQ(entries_of(second.err).at(0).at("level"), "error");
}

TEST(Log, UcxWritesToItToo) {
  const Sidecar sidecar({"--size", "1MiB", "--log-format", "json", "--transport=ucx", "--listen", "127.0.0.1:0"},
                        Sidecar::Start::kNow, {"env", "UCX_NO_SUCH_SETTING=1", program("kvsided")});
  EXPECT_TRUE(contains(nlohmann::json(entries_of(sidecar.process().err())).dump(), "UCX_NO_SUCH_SETTING"));
  EXPECT_EQ(sidecar.process().out(), "");
}

TEST(Log, AFloodOfOneMessageIsCutAndCountedAndHidesNoOther) {
  Sidecar sidecar({"--size", "1MiB", "--log-level", "debug"});
  Wire wire(sidecar);
  for (int i = 0; i < 250; ++i) wire.ask({.verb = "wrong" + std::to_string(i)});
  EXPECT_EQ(sidecar.stat("log_lines_dropped"), 150);
  sidecar.stop();
  const std::string log = sidecar.process().err();
  EXPECT_TRUE(contains(log, "\"wrong99\" (for up to a minute, more like this are dropped)\n"));
  EXPECT_FALSE(contains(log, "wrong100"));
  EXPECT_TRUE(contains(log, " info stopped"));
}

}  // namespace
}  // namespace kvside::test

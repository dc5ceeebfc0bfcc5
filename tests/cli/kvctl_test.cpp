// The command-line contract, as a script sees it.
#include <kvside_sharing.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/harness.h"

namespace kvside::test {
namespace {

class Kvctl : public testing::Test {
 protected:
  [[nodiscard]] Outcome ctl(const Words& arguments, std::string_view input = "") const {
    return kvctl(sidecar_, arguments, input);
  }

  Sidecar sidecar_{{"--size", "1MiB"}};
  Scratch scratch_;
};

TEST_F(Kvctl, ReportsAtTheLimitOfNamespacesAndDoesNotVerifyOnlySome) {
  const Sidecar sidecar({"--size", "1MiB", "--max-objects", "16384"});
  Client client(sidecar.dir());
  const std::string long_name(1000, 'n');
  for (size_t i = 0; client.use(long_name + std::to_string(i)) == KVS_OK; ++i) {
    client.store({"k"}, 1);
    const kvs_bytes key = as_bytes("k");
    check(kvs_pin(client.get(), client.space(), &key, 1, nullptr));
  }
  EXPECT_TRUE(fails(kvctl(sidecar, {"ls"}), 3, "another namespace"));
  // Under a sanitizer, a report of this size takes seconds.
  const auto patiently = [&](const char* command) { return kvctl(sidecar, {"--timeout", "60", command}); };
  for (const char* command : {"ping", "stats", "namespaces"}) EXPECT_EQ(patiently(command).status, 0) << command;
  EXPECT_TRUE(fails(patiently("verify"), 3, "-n"));
}

TEST_F(Kvctl, StoresAFileAndKeepsItsFirstBytes) {
  const std::string bytes = pattern("file", 100'001);
  EXPECT_EQ(ctl({"put", "k", scratch_.write("file", bytes)}).status, 0);
  EXPECT_EQ(json_of(ctl({"--json", "put", "k", "-"}, "other")).at("stored"), false);
  EXPECT_TRUE(ctl({"get", "k"}).out == bytes);
  EXPECT_TRUE(ctl({"get", "hex:6B"}).out == bytes);
  EXPECT_TRUE(fails(ctl({"-n", "other", "get", "k"}), 1, "k"));

  EXPECT_EQ(ctl({"put", "empty", "-"}).status, 0);
  const Outcome empty = ctl({"get", "empty"});
  EXPECT_EQ(empty.status, 0);
  EXPECT_EQ(empty.out, "");
}

TEST_F(Kvctl, CountsListsRemovesAndFlushes) {
  Client(sidecar_.dir()).store({"a", "b", "\x1b[2J\n"}, 100);
  EXPECT_EQ(ctl({"lookup", "a", "b", "c", "a"}).out, "2\n");
  EXPECT_EQ(json_of(ctl({"--json", "lookup", "c"})).at("hits"), 0);
  EXPECT_TRUE(contains(ctl({"ls"}).out, "hex:1b5b324a0a\t100"));
  EXPECT_EQ(json_of(ctl({"--json", "rm", "a", "c"})).at("removed"), 1);
  EXPECT_EQ(json_of(ctl({"--json", "ls"})).at("objects").size(), 2);
  EXPECT_EQ(json_of(ctl({"--json", "flush"})).at("removed"), 2);
  const nlohmann::json stats = json_of(ctl({"--json", "stats"}));
  for (const char* zero :
       {"objects", "bytes_used", "bytes_reserved", "bytes_retiring", "leases", "evictions", "bytes_pulled"}) {
    EXPECT_EQ(stats.at(zero), 0) << zero;
  }
  EXPECT_EQ(stats.at("bytes_free"), kMiB);
}

TEST_F(Kvctl, LockHoldsThePrefixWhileItsCommandRuns) {
  Client(sidecar_.dir()).store({"a", "b"}, 100);
  const Outcome outcome =
      ctl({"lock", "a", "b", "c", "--", "sh", "-c", R"("$@" --json stats; exit $((KVCTL_HITS + 5)))", "sh",
           program("kvctl"), "--dir", sidecar_.dir()});
  EXPECT_EQ(outcome.status, 7);
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("bytes_held"), 256);
  EXPECT_TRUE(fails(ctl({"lock", "a", "--", scratch_ / "nothing"}), 2, "cannot run"));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Kvctl, WrongUseIsOneLineAndStatusTwo) {
  EXPECT_TRUE(fails(ctl({"get", std::string(65, 'k')}), 2, "64"));
  EXPECT_TRUE(fails(ctl({"get", "hex:abc"}), 2, "hex"));
  EXPECT_TRUE(fails(ctl({"-n", std::string(1025, 'n'), "ls"}), 2, "1024"));
  EXPECT_TRUE(fails(ctl({"put", "k", scratch_ / "no\nfile"}), 2, "No such file"));
  EXPECT_TRUE(fails(ctl({"gte", "k"}), 2, "gte"));
  EXPECT_TRUE(fails(ctl({"replay", "-", "--block-size", "4GB"}), 2, "4GB"));
  for (const char* part : {"Objects:\n  ping ", "Handoff:\n  queue ", "Examples"}) {
    EXPECT_TRUE(contains(ctl({"--help"}).out, part));
  }
}

TEST_F(Kvctl, ARefusalOrNoAnswerIsStatusThree) {
  EXPECT_TRUE(fails(ctl({"put", "k", "-"}, std::string(kMiB + 1, 'x')), 3, "no room"));
  sidecar_.stop();
  EXPECT_TRUE(fails(ctl({"ping", "--wait", "0.1"}), 3, "kvsided"));
  sidecar_.launch();
  EXPECT_EQ(ctl({"ping", "--wait", "60"}).status, 0);
}

TEST_F(Kvctl, GetAndVerifyDropWhatFailsItsChecksum) {
  const Client client(sidecar_.dir());
  client.store({"first", "second"}, kKiB, "", KVS_BATCH_UNCHAINED);
  EXPECT_EQ(json_of(ctl({"--json", "verify"})).at("checked"), 2);
  std::fstream(sidecar_.dir() + "/arena").write("damage", 6);
  EXPECT_TRUE(fails(ctl({"get", "first"}), 1, "checksum"));
  EXPECT_EQ(client.list(), Words{"second"});
  client.store({"third"}, kKiB);
  flip_bit(client, "third");
  EXPECT_TRUE(fails(ctl({"verify"}), 1, "dropped 1"));
  EXPECT_EQ(client.list(), Words{"second"});
}

}  // namespace
}  // namespace kvside::test

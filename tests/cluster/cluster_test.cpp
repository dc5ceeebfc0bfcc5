// Names that stand for many peers, and the verbs for a whole cluster.
#include <kvside_cluster.h>

#include <fstream>

#include "protocol/order.h"
#include "support/directory_server.h"
#include "support/queue_rows.h"

namespace kvside::test::cluster {
namespace {

constexpr size_t kBlock = 4096;

TEST(ClusterNameTest, ANameIsFollowedAsItChangesAndANodeKnowsItselfInIt) {
  const Scratch scratch;
  const Port port;
  const auto at = [&](int host) { return fmt::format("127.0.0.{}:{}", host, port_of(port)); };
  // The file keeps its length, so that no lookup finds it empty and goes on to a name server.
  const auto name_them = [&](const Words& hosts) {
    std::string lines;
    for (const std::string& host : hosts) lines += fmt::format("127.0.0.{} pods.test\n", host);
    std::fstream(scratch / "hosts") << fmt::format("{:<99}\n", lines);
  };
  Words command{"unshare",
                "--map-root-user",
                "--mount",
                "sh",
                "-ec",
                R"(mount --bind "$0" /etc/hosts; exec "$@")",
                scratch.write("hosts", ""),
                "env"};
  if (const Outcome probe = run(command); probe.status != 0) GTEST_SKIP() << probe.err;
  command.push_back(program("kvsided"));
  name_them({"2"});
  const Sidecar own(
      {"--size", "1MiB", "--listen", at(2), "--peer", "pods.test:" + port_of(port), "--peer-timeout", "0.2"},
      Sidecar::Start::kNow, command);
  const Sidecar third({"--size", "1MiB", "--listen", at(3)}), fourth({"--size", "1MiB", "--listen", at(4)});
  Client(third.dir()).store({"three"}, kBlock);
  Client(fourth.dir()).store({"four"}, kBlock);
  const Client client(own.dir());
  const auto comes_to_list = [&](const std::map<std::string, std::string>& wanted) {
    return eventually([&] {
      std::map<std::string, std::string> states;
      const nlohmann::json peers = nlohmann::json::parse(client.report("peers")).at("peers");
      for (const auto& row : peers) states[row.at("address")] = row.at("state");
      return states == wanted;
    });
  };
  name_them({"2", "3"});
  ASSERT_TRUE(comes_to_list({{at(2), "self"}, {at(3), "up"}})) << client.report("peers");
  EXPECT_TRUE(eventually([&] { return client.read("three").has_value(); }));
  EXPECT_FALSE(client.read("four"));
  name_them({"4", "2"});
  ASSERT_TRUE(comes_to_list({{at(2), "self"}, {at(4), "up"}})) << client.report("peers");
  EXPECT_TRUE(eventually([&] { return client.read("four").has_value(); }));
}

// Three nodes, which know each other from a list or from a directory.
class ClusterTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    const std::string id = json_of(run({program("kvctl"), "--json", "keygen", key_})).at("id");
    for (const Port& port : ports_) {
      Words flags = server_ ? Words{"--size",      "1MiB",         "--listen",       port.address(),
                                    "--directory", server_->url(), "--peer-timeout", "2"}
                            : patient_peer_flags("1MiB", port, {ports_.data(), &ports_[1], &ports_[2]});
      flags.insert(flags.end(), {"--operator", id});
      clients_.emplace_back(nodes_.emplace_back(flags).dir());
    }
    for (const Client& client : clients_)
      ASSERT_TRUE(!server_ || eventually([&] { return client.stat("directory_members") == 3; }));
  }

  // By the number of the node.
  [[nodiscard]] Words column(const Outcome& outcome, const char* pointer) const {
    Words values(ports_.size());
    const nlohmann::json nodes = nlohmann::json::parse(outcome.out).at("nodes");
    for (const auto& node : nodes) {
      const size_t number =
          std::ranges::find(ports_, node.at("address").get<std::string>(), &Port::address) - ports_.begin();
      values.at(number) += node.value(nlohmann::json::json_pointer(pointer), nlohmann::json()).dump();
    }
    return values;
  }

  Scratch scratch_;
  std::string key_ = scratch_ / "key";
  std::unique_ptr<DirectoryServer> server_ = GetParam() ? std::make_unique<DirectoryServer>() : nullptr;
  std::array<Port, 3> ports_;
  std::deque<Sidecar> nodes_;
  std::deque<Client> clients_;
};

TEST_P(ClusterTest, WhereAndStatsAskEveryNodeAndGiveAStatusForEach) {
  clients_[1].store({"a", "b"}, kBlock);
  clients_[2].store({"b"}, kBlock);
  EXPECT_EQ(kvctl(nodes_[0], {"where", "a"}).out, "a\t" + ports_[1].address() + "\n");
  const Outcome where = kvctl(nodes_[2], {"--json", "where", "b", "none"});
  EXPECT_EQ(where.status, 1);
  EXPECT_EQ(nlohmann::json::parse(where.out).at("objects"),
            (nlohmann::json{{{"key", "b"}, {"addresses", Words{ports_[2].address(), ports_[1].address()}}},
                            {{"key", "none"}, {"addresses", Words{}}}}));
  EXPECT_EQ(kvctl(nodes_[0], {"get", "a", "--range", "8:16"}).out, pattern("a", kBlock).substr(8, 16));
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"get", "a", "--range", "4090:16"}), 2, "4096"));
  EXPECT_EQ(column(kvctl(nodes_[0], {"--json", "stats", "--cluster"}), "/stats/objects"), (Words{"0", "2", "1"}));

  nodes_[2].stop(SIGKILL);
  const Outcome stats = kvctl(nodes_[0], {"--json", "stats", "--cluster"});
  EXPECT_TRUE(fails(stats, 3, "1 of 3 nodes failed; " + ports_[2].address()));
  EXPECT_EQ(column(stats, "/stats/objects"), (Words{"0", "2", "null"}));
  nodes_[1].process().freeze();
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"--timeout", "1", "stats", "--cluster"}), 3, "2 of 3 nodes failed"));
}

TEST_P(ClusterTest, OnlyAnOperatorFlushesOtherNodesAndEachOrderWorksOnce) {
  for (const Client& client : clients_) client.store({"a", "b"}, kBlock);
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"flush", "--cluster"}), 2, "--key FILE"));
  const std::string other = scratch_.write("other", std::string(64, '7'));
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"flush", "--cluster", "--key", other}), 3, "3 of 3 nodes failed"));

  Wire peer("tcp://" + ports_[1].address());
  std::string key;
  std::ifstream(key_) >> key;
  const auto order = [&](const char* space, uint64_t issued) {
    return std::string(Order(boost::algorithm::unhex(key), space, issued).packed());
  };
  const auto ask = [&](const std::string& packed) {
    return peer
        .ask({.verb = "survey", .session = 9, .namespaces = {as_bytes("default")}, .topic = "flush", .order = packed})
        .status;
  };
  for (const std::string& bad : {std::string(), order("another", unix_ms()), order("default", unix_ms() - 3'600'000),
                                 order("default", unix_ms() + 3'600'000)}) {
    EXPECT_EQ(ask(bad), KVS_DENIED);
  }
  const std::string good = order("default", unix_ms());
  for (const size_t left : {0, 1}) {
    EXPECT_EQ(ask(good), KVS_OK);
    EXPECT_EQ(clients_[1].list().size(), left);
    clients_[1].store({"c"}, kBlock);
  }
  EXPECT_EQ(column(kvctl(nodes_[0], {"--json", "flush", "--cluster", "--key", key_}), "/removed"),
            (Words{"2", "1", "2"}));
  for (const Client& client : clients_) EXPECT_EQ(client.list(), Words());
}

TEST_P(ClusterTest, APrefetchOutlivesItsClientAndHoldsNothing) {
  const Words keys = numbered("k", 3);
  clients_[1].store(keys, kBlock);
  ASSERT_TRUE(!server_ || eventually([&] { return server_->hints() == 3; }));
  EXPECT_EQ(kvctl(nodes_[0], {"prefetch", "--no-wait", "k0", "k1"}).status, 0);
  EXPECT_TRUE(eventually([&] { return clients_[0].lookup(keys) == 2; }));
  EXPECT_TRUE(settles(nodes_[0]));
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"prefetch", "k0", "k1", "k2", "k3"}), 1, "k3 did not come"));
  EXPECT_TRUE(holds_patterns(clients_[0].lock(keys, KVS_QUERY_LOCAL), keys, kBlock));
}

TEST_P(ClusterTest, ADrainingNodeGivesItsHottestPrefixesAwayAndTakesNoWork) {
  const Words hot = numbered("hot", 4), warm = numbered("warm", 4);
  const Queue queue(clients_[0], "in", {}), feeder(clients_[1], "out", {});
  clients_[0].store(hot, kBlock);
  EXPECT_EQ(clients_[0].lock(hot).hits(), 4);
  clients_[0].store(numbered("cold", 4), kBlock);
  clients_[0].store(warm, kBlock);
  // Nodes of one role take each other's cache, although no transfer enters a prefill node.
  for (const Client& client : clients_) check(kvs_set_role(client.get(), "prefill"));
  nodes_[2].stop(SIGKILL);
  EXPECT_EQ(json_of(kvctl(nodes_[0], {"--json", "drain", "--size", std::to_string(6 * kBlock)})).at("objects"), 6);
  EXPECT_EQ(clients_[1].list(), (Words{"hot0", "hot1", "hot2", "hot3", "warm0", "warm1"}));
  EXPECT_TRUE(holds_patterns(clients_[1].lock(hot, KVS_QUERY_LOCAL), hot, kBlock));
  EXPECT_TRUE(settles(nodes_[0]));

  for (const size_t node : {0, 1}) check(kvs_set_role(clients_[node].get(), "both"));
  clients_[1].store({"new"}, kBlock);
  EXPECT_TRUE(refuses([&] { clients_[0].store({"new"}, kBlock); }, KVS_DENIED, "is draining"));
  EXPECT_TRUE(refuses([&] { queue.send({.header = "h"}); }, KVS_DENIED, "is draining"));
  EXPECT_TRUE(refuses([&] { feeder.bind(ports_[0].address() + "/in"); }, KVS_DENIED, "is draining"));
  EXPECT_TRUE(fails(kvctl(nodes_[1], {"push", "new", "--to", ports_[0].address()}), 3, "is draining"));
  EXPECT_FALSE(clients_[0].read("new"));
  EXPECT_TRUE(eventually([&] { return holds_patterns(clients_[1].lock(warm), warm, kBlock); }));

  nodes_[1].stop(SIGKILL);
  EXPECT_TRUE(fails(kvctl(nodes_[0], {"drain"}), 3, "no peer takes more"));
  EXPECT_EQ(kvctl(nodes_[0], {"resume"}).status, 0);
  clients_[0].store({"new"}, kBlock);
}
INSTANTIATE_TEST_SUITE_P(Found, ClusterTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "ByDirectory" : "ByList"; });

}  // namespace
}  // namespace kvside::test::cluster

// Sidecars that know only a directory. tools/test-cluster runs these on a longer trace, and on Valkey.
#include <future>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "kvctl/replay/trace_file.h"
#include "support/directory_server.h"
#include "support/queue_rows.h"

namespace kvside::test::directory {
namespace {

constexpr size_t kBlock = 1024;

struct Node {
  explicit Node(const std::string& url, const Words& more = {"--size", "4MiB", "--peer-timeout", "1"})
      : sidecar({"--listen", port.address(), "--directory", url}, Sidecar::Start::kLater) {
    sidecar.flags.insert(sidecar.flags.end(), more.begin(), more.end());
    sidecar.start();
    client.emplace(sidecar.dir());
  }
  [[nodiscard]] nlohmann::json stats() const { return nlohmann::json::parse(client->report("stats")); }
  // It knows so many members, and has told the directory all that it holds.
  [[nodiscard]] bool settles_among(size_t members) const {
    return eventually(
        [&] {
          const nlohmann::json now = stats();
          return now.at("directory_state") == "up" && now.at("directory_members") == members &&
                 now.at("directory_backlog") == 0;
        },
        std::chrono::minutes(1));
  }
  [[nodiscard]] bool comes_to_pull(const Words& keys) const {
    return eventually([&] { return holds_patterns(client->lock(keys), keys, kBlock); });
  }

  Port port;
  Sidecar sidecar;
  std::optional<Client> client;
};

// Nodes with room for a whole trace.
class Fleet {
 public:
  Fleet(const DirectoryServer& server, size_t count) {
    const char* given = std::getenv("KVSIDE_TEST_TRACE");  // NOLINT(concurrency-mt-unsafe)
    trace_ =
        given != nullptr ? given : scratch_.write("trace", run({program("kvctl"), "trace", "--requests", "600"}).out);
    size_t blocks = 0;
    std::set<uint64_t> distinct;
    for (const auto& request : kvctl::read_trace(trace_)) {
      blocks += request.size();
      distinct.insert(request.begin(), request.end());
    }
    possible_hits = blocks - distinct.size();
    objects = distinct.size();
    const size_t room = 2 * blocks / count;
    while (nodes.size() < count) {
      nodes.emplace_back(server.url(), Words{"--size", std::to_string(room * kBlock), "--max-objects",
                                             std::to_string(room), "--peer-timeout", "3"});
    }
  }

  [[nodiscard]] bool settles() const {
    return std::ranges::all_of(nodes, [&](const Node& node) { return node.settles_among(nodes.size()); });
  }
  [[nodiscard]] nlohmann::json replay(const char* space, size_t first_node = 0) const {
    Words words{program("kvctl"),      "--json", "-n", space, "--timeout", "60", "replay", trace_, "--block-size",
                std::to_string(kBlock)};
    for (size_t index = 0; index < nodes.size(); ++index)
      words.insert(words.end(), {"--node", nodes[(first_node + index) % nodes.size()].sidecar.dir()});
    return json_of(run(words));
  }
  [[nodiscard]] uint64_t total(const char* counter) const {
    uint64_t sum = 0;
    for (const Node& node : nodes) sum += node.client->stat(counter);
    return sum;
  }

  std::deque<Node> nodes;
  size_t possible_hits, objects;

 private:
  Scratch scratch_;
  std::string trace_;
};

class DirectoryReplayTest : public testing::TestWithParam<size_t> {
 protected:
  DirectoryServer server_{GetParam()};
};

TEST_P(DirectoryReplayTest, SixteenNodesGetNearlyEveryHitAndOutliveTheDirectory) {
  const Fleet fleet(server_, 16);
  ASSERT_TRUE(fleet.settles());
  const auto used = [&](const char* what) {
    double sum = 0;
    for (const Shard& shard : server_.shards) sum += shard.info(what);
    return sum;
  };
  const double bytes_before = used("used_memory");
  const nlohmann::json whole = fleet.replay("whole");
  EXPECT_GE(whole.at("hit_blocks"), 0.98 * fleet.possible_hits);
  EXPECT_EQ(whole.at("corrupt_blocks"), 0);
  ASSERT_TRUE(fleet.settles());
  EXPECT_EQ(server_.hints(), fleet.objects);
  fmt::print(
      "{} of {} possible hits; {} hints for {} copies, at {:.0f} bytes each; {} commands in {:.1f} CPU seconds\n",
      whole.at("hit_blocks").dump(), fleet.possible_hits, fleet.objects, fleet.total("objects"),
      (used("used_memory") - bytes_before) / fleet.objects, used("total_commands_processed"),
      used("used_cpu_user") + used("used_cpu_sys"));

  for (const Node& node : fleet.nodes) ASSERT_EQ(kvctl(node.sidecar, {"-n", "whole", "flush"}).status, 0);
  EXPECT_TRUE(eventually([&] { return server_.hints() == 0; }));
  auto running = std::async(std::launch::async, [&] { return fleet.replay("torn"); });
  ASSERT_TRUE(eventually([&] { return fleet.total("objects") > fleet.objects / 8; }, std::chrono::minutes(2)));
  server_.kill();
  EXPECT_LT(fleet.total("objects"), fleet.objects) << "the replay must still be running";
  EXPECT_EQ(running.get().at("corrupt_blocks"), 0);

  fleet.nodes[3].client->store({"kept"}, kBlock);
  server_.revive();
  ASSERT_TRUE(eventually([&] { return server_.hints() == fleet.objects + 1; }, std::chrono::minutes(1)))
      << server_.hints();
  ASSERT_TRUE(fleet.settles());
  for (const Node& node : fleet.nodes) EXPECT_TRUE(holds_patterns(node.client->lock({"kept"}), {"kept"}, kBlock));
}
INSTANTIATE_TEST_SUITE_P(Shards, DirectoryReplayTest, testing::Values(1, 3), testing::PrintToStringParamName());

TEST(DirectoryTest, AMissAsksNoMorePeersAmong32NodesThanAmong4) {
  for (const size_t count : {4, 32}) {
    const DirectoryServer server;
    const Fleet fleet(server, count);
    ASSERT_TRUE(fleet.settles());
    EXPECT_GE(fleet.replay("default").at("hit_blocks"), 0.98 * fleet.possible_hits);
    const uint64_t asked = fleet.total("peers_asked"), misses = fleet.total("directory_searches"),
                   found = fleet.total("directory_finds");
    fmt::print("{} nodes: {} peers asked for {} misses, of which peers could serve {}\n", count, asked, misses, found);
    EXPECT_GE(asked, found);
    EXPECT_LE(asked, 1.05 * found);
  }
}

TEST(DirectoryTest, ALongPrefixComesFromTwoOfItsHolders) {
  const DirectoryServer server;
  const Words flags{"--size", "20MiB", "--peer-timeout", "3"}, keys = numbered("k", 128);
  const Node first(server.url(), flags), second(server.url(), flags), reader(server.url(), flags);
  for (const Node* holder : {&first, &second}) holder->client->store(keys, 128 * kKiB);
  for (const Node* node : {&first, &second, &reader}) ASSERT_TRUE(node->settles_among(3));
  EXPECT_TRUE(eventually([&] {
    reader.client->flush();
    const uint64_t before = first.client->stat("bytes_served");
    return holds_patterns(reader.client->lock(keys), keys, 128 * kKiB) &&
           first.client->stat("bytes_served") - before == 8 * kMiB;
  }));
}

TEST(DirectoryTest, WhatOnlyADiskHoldsIsFoundToo) {
  const DirectoryServer server;
  const Scratch disk;
  Node holder(server.url(), {"--size", "4MiB", "--peer-timeout", "3", "--disk", disk / "d", "--disk-size", "4MiB"});
  const Node reader(server.url(), {"--size", "4MiB", "--peer-timeout", "3"});
  const Words keys = numbered("k", 3);
  holder.client->store(keys, kBlock);
  holder.client.reset();
  ASSERT_EQ(holder.sidecar.stop(), 0);
  std::filesystem::remove_all(holder.sidecar.dir());
  server.shards.front().call({"flushall"});
  holder.sidecar.start();
  holder.client.emplace(holder.sidecar.dir());
  ASSERT_TRUE(eventually([&] { return server.hints() == 3; }));
  ASSERT_TRUE(reader.settles_among(2));
  EXPECT_NE(kvctl(reader.sidecar, {"where", "k2"}).out.find(holder.port.address()), std::string::npos);

  holder.client->remove({"k2"});
  EXPECT_TRUE(eventually([&] { return server.hints() == 2; }));
  EXPECT_TRUE(reader.comes_to_pull({"k0", "k1"}));
}

TEST(DirectoryTest, AHotPrefixSpreadsOverItsReplicasAndIdleLinksClose) {
  const DirectoryServer server;
  const Node first(server.url()), second(server.url());
  const Node reader(server.url(), {"--size", "4MiB", "--peer-timeout", "0.05"});
  const Words keys = numbered("k", 3);
  for (const Node* node : {&first, &second}) node->client->store(keys, kBlock);
  ASSERT_TRUE(first.settles_among(3) && second.settles_among(3));
  EXPECT_TRUE(eventually([&] {
    const uint64_t asked = reader.client->stat("peers_asked");
    (void)reader.client->lock(keys).hits();
    reader.client->flush();
    return reader.client->stat("peers_asked") == asked + 1 &&
           first.client->stat("bytes_served") >= 5 * keys.size() * kBlock &&
           second.client->stat("bytes_served") >= 5 * keys.size() * kBlock;
  }));
  EXPECT_EQ(row_of(*reader.client, "peers", "address", first.port.address()).at("use"), "demand");
  EXPECT_TRUE(eventually([&] { return report(reader.sidecar, "peers").at("peers").empty(); }));
}

TEST(DirectoryTest, ADeadHolderCostsNoHitWhileAnotherLivesAndItsHintsGo) {
  const DirectoryServer server;
  Node doomed(server.url(), {"--size", "4MiB", "--peer-timeout", "0.3"});
  const Node spare(server.url()), reader(server.url(), {"--size", "4MiB", "--peer-timeout", "3"});
  const Words keys = numbered("k", 4), shared = numbered("k", 3);
  doomed.client->store(keys, kBlock);
  spare.client->store(shared, kBlock);
  ASSERT_TRUE(doomed.settles_among(3) && spare.settles_among(3) && reader.settles_among(3));
  ASSERT_TRUE(eventually([&] { return server.hints() == 4; }));
  EXPECT_EQ(reader.client->lookup(keys, KVS_QUERY_PEERS), keys.size());
  doomed.sidecar.stop(SIGKILL);
  EXPECT_EQ(reader.client->lookup(keys, KVS_QUERY_PEERS), shared.size());
  EXPECT_TRUE(holds_patterns(reader.client->lock(keys), shared, kBlock));

  ASSERT_TRUE(reader.settles_among(2));
  EXPECT_EQ(reader.client->lock(keys).result().shortfall, KVS_OK);
  EXPECT_TRUE(eventually([&] { return server.hints() == 3; }));
  doomed.sidecar.start();
  EXPECT_TRUE(reader.comes_to_pull(keys));
  EXPECT_EQ(doomed.sidecar.stop(), 0);
  EXPECT_EQ(server.shards[0].call({"hlen", "kvside1:{00}:nodes"}), "2\n");
}

// A heartbeat that waited in a broken network can arrive after its sender has given up on the reply.
TEST(DirectoryTest, ANodeThatRejoinedWithoutHearingSoSendsItsHintsAgain) {
  const DirectoryServer server;
  const Shard& shard = server.shards[0];
  Node holder(server.url(), {"--size", "4MiB", "--peer-timeout", "0.2"});
  ASSERT_TRUE(holder.settles_among(1));
  Words late_heartbeat{"hset", "kvside1:{00}:nodes"};
  std::istringstream entry(shard.call({"hgetall", late_heartbeat[1]}));
  for (std::string line; std::getline(entry, line);) late_heartbeat.push_back(line);
  const Node reader(server.url());
  holder.client->store({"k"}, kBlock);
  ASSERT_TRUE(eventually([&] { return server.hints() == 1; }));
  holder.sidecar.process().freeze();
  ASSERT_TRUE(eventually([&] { return reader.client->lock({"k"}).hits() == 0 && server.hints() == 0; }));
  ASSERT_EQ(shard.call(late_heartbeat), "1\n");
  holder.sidecar.process().thaw();
  EXPECT_TRUE(reader.comes_to_pull({"k"}));
}

TEST(DirectoryTest, AFrozenDirectoryStopsNeitherLocalServiceNorKnownPeers) {
  DirectoryServer server;
  Node holder(server.url());
  const Node reader(server.url());
  ASSERT_TRUE(holder.settles_among(2) && reader.settles_among(2));
  server.shards[0].process->freeze();
  const Words keys = numbered("k", 3);
  holder.client->store(keys, kBlock);
  EXPECT_TRUE(holds_patterns(holder.client->lock(keys), keys, kBlock));
  EXPECT_TRUE(holds_patterns(reader.client->lock(keys), keys, kBlock));
  ASSERT_TRUE(eventually([&] { return reader.stats().at("directory_state") == "away"; }));
  EXPECT_TRUE(contains(reader.stats().at("directory_trouble"), "did not answer in time"));
  EXPECT_EQ(holder.sidecar.stop(), 0);
  server.shards[0].process->thaw();
  EXPECT_TRUE(eventually([&] { return server.hints() == 3; }));
}

TEST(DirectoryTest, AServerThatHasBecomeAReplicaIsDialledAnewButNotInAStorm) {
  const DirectoryServer server;
  const Shard& shard = server.shards[0];
  const Port primary;
  const Node node(server.url());
  ASSERT_TRUE(node.settles_among(1));
  ASSERT_EQ(shard.call({"replicaof", "127.0.0.1", port_of(primary)}), "OK\n");
  const auto began = std::chrono::steady_clock::now();
  const uint64_t before = shard.info("total_connections_received");
  uint64_t polls = 0, dials = 0;
  EXPECT_TRUE(eventually([&] {
    for (const std::string& key : numbered("k", 20, 20 * polls)) node.client->store({key}, 1);
    dials = shard.info("total_connections_received") - before - ++polls;
    return dials >= 10;
  }));
  EXPECT_LE(dials, 3 + (std::chrono::steady_clock::now() - began) / std::chrono::milliseconds(100));
  EXPECT_TRUE(eventually([&] { return contains(node.stats().at("directory_trouble"), "READONLY"); }));
  ASSERT_EQ(shard.call({"replicaof", "no", "one"}), "OK\n");
  EXPECT_TRUE(node.settles_among(1));
}

// The reader has lost its copies, and gets them again from a peer that a search has named.
bool finds_by_search(const Node& reader, const Words& keys) {
  return eventually([&] {
    reader.client->flush();
    const uint64_t finds = reader.client->stat("directory_finds");
    return holds_patterns(reader.client->lock(keys), keys, kBlock) && reader.client->stat("directory_finds") > finds;
  });
}

bool comes_to_be_away(const Node& node) {
  return eventually([&] { return node.stats().at("directory_state") == "away"; });
}

TEST(DirectoryTest, AServerThatRefusesWritesStillServesSearches) {
  const Port primary;
  for (const Words& refusal :
       {Words{"replicaof", "127.0.0.1", port_of(primary)}, {"config", "set", "maxmemory", "1"}}) {
    SCOPED_TRACE(refusal.front());
    const DirectoryServer server;
    const Node holder(server.url());
    const Words keys = numbered("k", 3);
    holder.client->store(keys, kBlock);
    ASSERT_TRUE(eventually([&] { return server.hints() == 3; }));
    ASSERT_EQ(server.shards[0].call(refusal), "OK\n");
    const Node reader(server.url());
    ASSERT_TRUE(eventually([&] { return contains(reader.sidecar.process().err(), "the directory is away"); }));
    EXPECT_TRUE(finds_by_search(reader, keys));
  }
}

// The bad shard is the one that --directory names, and it has the list of members too.
TEST(DirectoryTest, TheOtherShardsServeSearchesWhileOneIsDeadOrFrozen) {
  for (const int signal_number : {SIGKILL, SIGSTOP}) {
    SCOPED_TRACE(signal_number);
    DirectoryServer server(3);
    for (const Shard& shard : server.shards) shard.call({"config", "set", "cluster-require-full-coverage", "no"});
    const Node holder(server.url()), reader(server.url());
    const Words keys = numbered("k", 64);
    holder.client->store(keys, kBlock);
    ASSERT_TRUE(holder.settles_among(2) && reader.settles_among(2));
    ASSERT_TRUE(eventually([&] { return server.hints() == 64; }));
    Process& bad = *server.shards[0].process;
    signal_number == SIGKILL ? (void)bad.stop(SIGKILL) : bad.freeze();
    ASSERT_TRUE(comes_to_be_away(reader));
    EXPECT_TRUE(finds_by_search(reader, keys));
  }
}

TEST(DirectoryTest, NodesLeaveAShardThatWasTakenOutOfTheCluster) {
  const DirectoryServer server(3);
  const Node holder(server.url()), reader(server.url());
  const Words keys = numbered("k", 64);
  holder.client->store(keys, kBlock);
  ASSERT_TRUE(finds_by_search(reader, keys));

  // It keeps running, and serves no slot.
  const Shard &removed = server.shards[0], &heir = server.shards[1];
  const std::string id = removed.call({"cluster", "myid"}).substr(0, 40);
  ASSERT_TRUE(eventually([&] {
    removed.call({"flushall"});
    return removed.call({"cluster", "reset", "hard"}) == "OK\n";
  }));
  for (const Shard* shard : {&heir, &server.shards[2]}) ASSERT_EQ(shard->call({"cluster", "forget", id}), "OK\n");
  ASSERT_EQ(heir.call({"cluster", "addslotsrange", "0", "5460"}), "OK\n");
  reader.client->flush();
  EXPECT_TRUE(eventually([&] { return server.hints() == 64; })) << server.hints();
  EXPECT_TRUE(holder.settles_among(2) && reader.settles_among(2));
  EXPECT_TRUE(finds_by_search(reader, keys));
}

TEST(DirectoryTest, NodesRefillOneEmptiedShardAndFollowASlotThatMoves) {
  const DirectoryServer server(3);
  const Node holder(server.url(), {"--size", "4MiB", "--max-objects", "30000"}), reader(server.url());
  holder.client->store(numbered("small", 20000), 1);
  const auto is_full = [&] { return server.hints() == 20000; };
  ASSERT_TRUE(eventually(is_full));
  for (const Shard& shard : server.shards) {
    ASSERT_EQ(shard.call({"flushall"}), "OK\n");
    EXPECT_TRUE(eventually(is_full)) << server.hints();
  }

  // While a slot moves, its new keys are made at the shard that it moves to.
  const Shard &from = server.shards[0], &to = server.shards[1];
  const auto line = [](const std::string& text) { return text.substr(0, text.find('\n')); };
  const std::string key = line(from.call({"keys", "*mark"})), slot = line(from.call({"cluster", "keyslot", key}));
  ASSERT_EQ(to.call({"cluster", "setslot", slot, "importing", line(from.call({"cluster", "myid"}))}), "OK\n");
  ASSERT_EQ(from.call({"cluster", "setslot", slot, "migrating", line(to.call({"cluster", "myid"}))}), "OK\n");
  holder.client->store(numbered("late", 5000), 1);
  EXPECT_TRUE(eventually([&] { return server.hints() == 25000; })) << server.hints();
  EXPECT_NE(to.call({"cluster", "countkeysinslot", slot}), "0\n");
}

TEST(DirectoryTest, TlsAndThePasswordAreCheckedAndThePasswordIsNeverShown) {
  Shard shard;
  for (const std::string name : {"right", "wrong"}) {
    ASSERT_EQ(run({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=" + name, "-addext",
                   "subjectAltName=DNS:localhost", "-keyout", shard.scratch / (name + ".key"), "-out",
                   shard.scratch / (name + ".pem")})
                  .status,
              0);
  }
  shard.flags = {"--tls-port",         port_of(shard.bus),
                 "--tls-auth-clients", "no",
                 "--requirepass",      "s3cret/@",
                 "--tls-cert-file",    shard.scratch / "right.pem",
                 "--tls-key-file",     shard.scratch / "right.key"};
  shard.start();
  const auto node_at = [&](const std::string& start, const char* ca) {
    return std::make_unique<Node>(start + ":" + port_of(shard.bus) + "/2",
                                  Words{"--size", "1MiB", "--directory-ca", shard.scratch / ca});
  };
  const auto holder = node_at("rediss://:s3cret%2F%40@localhost", "right.pem"),
             reader = node_at("rediss://default:s3cret%2F%40@localhost", "right.pem");
  holder->client->store({"k"}, kBlock);
  EXPECT_TRUE(reader->comes_to_pull({"k"}));
  EXPECT_TRUE(contains(shard.call({"-a", "s3cret/@", "info", "keyspace"}), "db2:"));

  for (const auto& [start, ca, cause] : {std::tuple("rediss://:s3cret@localhost", "right.pem", "WRONGPASS"),
                                         std::tuple("rediss://:s3cret%2F%40@localhost", "wrong.pem", "self-signed"),
                                         std::tuple("rediss://:s3cret%2F%40@127.0.0.1", "right.pem", "mismatch")}) {
    const auto node = node_at(start, ca);
    EXPECT_TRUE(eventually([&, cause = cause] { return contains(node->sidecar.process().err(), cause); }))
        << node->sidecar.process().err();
    EXPECT_FALSE(contains(node->sidecar.process().err() + node->client->report("stats"), "s3cret"));
  }
}

TEST(DirectoryTest, WrongSettingsAreRefusedByName) {
  const Scratch scratch;
  const auto start = [&](Words words) {
    words.insert(words.begin(), {program("kvsided"), "--dir", scratch / "dir", "--size", "1MiB"});
    return run(words);
  };
  for (const char* url :
       {"127.0.0.1:1", "http://127.0.0.1:1", "redis://", "redis://:s3cret/@127.0.0.1:1", "redis://127.0.0.1:1/x"}) {
    const Outcome outcome = start({"--listen", "127.0.0.1:0", "--directory", url});
    EXPECT_TRUE(fails(outcome, 2, "--directory is not redis")) << url;
    EXPECT_FALSE(contains(outcome.err, "s3cret"));
  }
  EXPECT_TRUE(fails(start({"--directory", "redis://127.0.0.1:1"}), 2, "needs --listen"));
  EXPECT_TRUE(
      fails(start({"--listen", "0.0.0.0:0", "--devices", "lo", "--directory", "redis://127.0.0.1:1"}), 2, "wildcard"));
  EXPECT_TRUE(fails(
      start({"--listen", "127.0.0.1:0", "--directory", "rediss://127.0.0.1:1", "--directory-ca", scratch / "none"}), 2,
      "PEM"));
}

// ---- Across a network ----

void shell(const std::string& script) {
  const Outcome outcome = run({"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + script});
  if (outcome.status != 0) throw Error(KVS_SYSTEM, "{}: {}", script, outcome.err);
}

// In a network namespace of its own, on the bridge of this thread's.
struct Host {
  Host(int number, const Words& flags)
      : port(fmt::format("port{}", number)),
        address(fmt::format("192.0.2.{}:7070", number)),
        sidecar(flags, Sidecar::Start::kLater,
                {"unshare", "--net", "--mount", "sh", "-ec", R"(PATH=$PATH:/usr/sbin:/sbin
                  mount -t sysfs sysfs /sys
                  echo isolated
                  until ip address add $0/24 dev eth0 2>/dev/null; do sleep 0.01; done
                  for link in lo eth0; do ip link set $link up; done
                  until ip -brief link show eth0 | grep -q ' UP '; do sleep 0.01; done
                  exec "$@")",
                 fmt::format("192.0.2.{}", number), program("kvsided")}) {
    sidecar.launch({"--listen", address});
    (void)eventually([&] { return !sidecar.process().out().empty(); });
    shell(fmt::format("ip link add {0} type veth peer name eth0 netns {1}; ip link set {0} master br0 up", port,
                      sidecar.process().pid()));
    if (!sidecar.await()) throw Error(KVS_SYSTEM, "{}", sidecar.process().err());
    client.emplace(sidecar.dir());
  }

  std::string port, address;
  Sidecar sidecar;
  std::optional<Client> client;
};

void cut_and_heal() {
  shell(
      "ip link set lo up; ip link add br0 type bridge; ip address add 192.0.2.254/24 dev br0; ip link set br0 address "
      "02:00:00:00:00:01 up");
  Shard shard({"--bind", "192.0.2.254", "--protected-mode", "no"});
  shard.start();
  ASSERT_EQ(run({program("kvctl"), "keygen", shard.scratch / "key"}).status, 0);
  const Words flags{"--size",         "8MiB",
                    "--peer-timeout", "0.3",
                    "--cluster-key",  shard.scratch / "key",
                    "--directory",    "redis://192.0.2.254:" + port_of(shard.port)};
  const Host near(1, flags), far(2, flags);
  const auto pulls = [](const Host& host, const Words& keys) {
    return eventually([&] { return holds_patterns(host.client->lock(keys), keys, 64 * kKiB); });
  };
  const Queue out(*far.client, "out", {}), in(*near.client, "in", {});
  ASSERT_TRUE(eventually([&] { return status_of([&] { out.bind(near.address + "/in"); }) == KVS_OK; }));

  // First only the nodes lose each other, and then one loses the directory too. Packets vanish without a word.
  for (const auto& [name, cut, heal] :
       {std::tuple("apart", "for p in port1 port2; do bridge link set dev $p isolated on; done",
                   "bridge link set dev port2 isolated off"),
        std::tuple("alone", "ip link set port2 nomaster", "ip link set port2 master br0")}) {
    SCOPED_TRACE(name);
    const Words before = numbered(name, 4), during = numbered(name, 4, 10), shared = numbered(name, 4, 20);
    far.client->store(before, 64 * kKiB);
    far.client->store(shared, 64 * kKiB);
    ASSERT_TRUE(pulls(near, shared));
    shell(cut);
    far.client->store(during, 64 * kKiB);
    const uint64_t ticket = out.send({.keys = during});
    for (const Host* host : {&near, &far}) EXPECT_TRUE(holds_patterns(host->client->lock(shared), shared, 64 * kKiB));
    EXPECT_EQ(near.client->lock(before, 0, 600'000).hits(), 0);
    EXPECT_TRUE(eventually(
        [&, name = name] { return near.client->stat("directory_members") == (std::string(name) == "alone" ? 1 : 2); }));
    EXPECT_EQ(near.client->lock(before, 0, 600'000).hits(), 0);

    shell(heal);
    EXPECT_TRUE(pulls(near, before));
    const Delivery delivery = in.take();
    EXPECT_TRUE(holds_patterns(delivery.objects, during, 64 * kKiB));
    delivery.ack();
    EXPECT_EQ(out.outcome(ticket), KVS_TICKET_ACKNOWLEDGED);
    near.client->store(numbered(name, 4, 30), 64 * kKiB);
    EXPECT_TRUE(pulls(far, numbered(name, 4, 30)));
  }
  for (const Host* host : {&near, &far}) EXPECT_TRUE(settles(host->sidecar));
}

TEST(DirectoryTest, APartitionAndItsHealingLoseNothingAndHangNothing) {
  // A network namespace belongs to a thread, and to the processes that it starts.
  std::async(std::launch::async, [] {
    if (unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "needs network namespaces of its own";
    cut_and_heal();
  }).get();
}

}  // namespace
}  // namespace kvside::test::directory

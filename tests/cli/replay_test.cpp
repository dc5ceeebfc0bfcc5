// kvctl replay, on traces as people save them, across real sidecars.
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "kvctl/replay/trace_file.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

class Replay : public testing::Test {
 protected:
  [[nodiscard]] std::string generate(const char* workload) const {
    return scratch_.write(workload, run({program("kvctl"), "trace", "--requests", "300", "--workload", workload}).out);
  }

  static Outcome replay(const std::string& trace, const std::vector<const Sidecar*>& nodes) {
    Words words{program("kvctl"), "--json", "--timeout", "60", "replay", trace, "--block-size", "4KiB"};
    for (const Sidecar* node : nodes) words.insert(words.end(), {"--node", node->dir()});
    return run(words);
  }

  Scratch scratch_;
  Port port_a_, port_b_;
};

TEST_F(Replay, TwoPeersWithRoomHitEveryBlockThatCameBefore) {
  const std::string trace = generate("chat");
  size_t blocks = 0;
  std::set<uint64_t> distinct;
  for (const auto& request : kvctl::read_trace(trace)) {
    blocks += request.size();
    distinct.insert(request.begin(), request.end());
  }
  const Sidecar a(patient_peer_flags("32MiB", port_a_, {&port_b_}));
  const Sidecar b(patient_peer_flags("32MiB", port_b_, {&port_a_}));
  const nlohmann::json result = json_of(replay(trace, {&a, &b}));
  EXPECT_EQ(result.at("blocks"), blocks);
  EXPECT_EQ(result.at("hit_blocks"), blocks - distinct.size());
  EXPECT_GT(result.at("peer_hit_blocks"), 0);
  EXPECT_EQ(result.at("corrupt_blocks"), 0);
  EXPECT_EQ(json_of(replay(trace, {&b, &a})).at("hit_blocks"), blocks);
}

TEST_F(Replay, FourAtOnceUnderEvictionFindNoCorruptBlockAndLeakNoByte) {
  const Sidecar a(patient_peer_flags("2MiB", port_a_, {&port_b_}));
  const Sidecar b(patient_peer_flags("2MiB", port_b_, {&port_a_}));
  std::vector<std::future<Outcome>> replays;
  const std::string trace = generate("agents");
  for (const Sidecar* first : {&a, &b, &a, &b}) {
    replays.push_back(std::async(std::launch::async, replay, trace, std::vector{first, first == &a ? &b : &a}));
  }
  double hit_ratio = 0;
  for (std::future<Outcome>& outcome : replays) {
    const nlohmann::json result = json_of(outcome.get());
    hit_ratio += result.at("hit_ratio").get<double>() / 4;
    EXPECT_EQ(result.at("corrupt_blocks"), 0);
  }
  EXPECT_GE(hit_ratio, 0.3);
  for (const Sidecar* node : {&a, &b}) {
    EXPECT_GT(node->stat("evictions"), 2 * node->stat("objects"));
    EXPECT_TRUE(settles(*node));
    const Client client(node->dir());
    client.flush();
    EXPECT_EQ(client.reserve({"whole"}, 2 * kMiB).status, KVS_OK);
  }
}

TEST_F(Replay, CountsABlockWithWrongBytes) {
  const Sidecar node({"--size", "1MiB"});
  const std::string trace = scratch_.write("trace", R"({"hash_ids": [1, 2]})");
  EXPECT_EQ(replay(trace, {&node}).status, 0);
  std::fstream(node.dir() + "/arena").write("damage", 6);
  const Outcome outcome = replay(trace, {&node});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("corrupt_blocks"), 1);
}

TEST_F(Replay, TakesATraceAsEditorsSaveIt) {
  const Sidecar node({"--size", "1MiB"});
  for (const char* text :
       {"{\"hash_ids\":[1,2]}\n{\"hash_ids\":[1,2,3]}\n",  //
        "{\"hash_ids\":[1,2]}\r\n{\"hash_ids\":[1,2,3]}\r\n", "\n{\"hash_ids\":[1,2]}\n \t\r\n\n{\"hash_ids\":[1,2,3]}",
        "\xEF\xBB\xBF{\"hash_ids\":[1,2]}\n{\"hash_ids\":[1,2,3]}\n",
        "{\"at\":0.5,\"hash_ids\":[1,2]}\n{\"hash_ids\":[1,2,3],\"more\":{\"hash_ids\":[9]}}\n"}) {
    const nlohmann::json result = json_of(replay(scratch_.write("trace", text), {&node}));
    EXPECT_EQ(result.at("requests"), 2) << text;
    EXPECT_EQ(result.at("blocks"), 5) << text;
    EXPECT_EQ(result.at("hit_blocks"), 2) << text;
    Client(node.dir()).flush();
  }
}

TEST_F(Replay, ReadsGzipAndNamesItsDamage) {
  const Sidecar node({"--size", "1MiB"});
  const std::string zipped = run({"gzip"}, "{\"hash_ids\":[1,2]}\n{\"hash_ids\":[1,2,3]}\n").out;
  EXPECT_TRUE(fails(replay(scratch_.write("trace", zipped.substr(0, zipped.size() - 6)), {&node}), 2, "cut short"));
  std::string damaged = zipped;
  damaged[damaged.size() - 6] ^= 1;
  EXPECT_TRUE(fails(replay(scratch_.write("trace", damaged), {&node}), 2, "damaged"));
  EXPECT_EQ(json_of(replay(scratch_.write("trace", zipped), {&node})).at("recomputed_blocks"), 3);
}

TEST_F(Replay, KeepsASessionOnOneNode) {
  const Sidecar a({"--size", "1MiB"}), b({"--size", "1MiB"});
  const auto by_session = [&](const std::string& text) {
    return run({program("kvctl"), "--json", "replay", scratch_.write("trace", text), "--block-size", "4KiB", "--route",
                "session", "--node", a.dir(), "--node", b.dir()});
  };
  EXPECT_TRUE(fails(by_session(R"({"hash_ids":[1]})"), 2, "line 1: --route session needs"));
  const Outcome outcome = by_session(R"({"session":"x","hash_ids":[1]}
                                        {"session":"x","hash_ids":[1,2]}
                                        {"session":4,"hash_ids":[3]})");
  EXPECT_EQ(json_of(outcome).at("hit_blocks"), 1);
  EXPECT_EQ(a.stat("objects"), 2);
  EXPECT_EQ(b.stat("objects"), 1);
}

TEST_F(Replay, TheCurveOfSeveralNodesSharesTheCapacityAmongThem) {
  const std::string trace = generate("agents");
  const auto curve = [&](const char* nodes) {
    return run({program("kvctl"), "--json", "replay", trace, "--curve", "--nodes", nodes});
  };
  const nlohmann::json one = json_of(curve("1")).at("curve"), eight = json_of(curve("8")).at("curve");
  const nlohmann::json &alone = one.rbegin()[2], &shared = eight.rbegin()[2];
  EXPECT_LT(shared.at("lru"), alone.at("lru"));
  EXPECT_EQ(shared.at("belady"), alone.at("belady"));
  EXPECT_TRUE(fails(curve("0"), 2, "--nodes"));
}

TEST_F(Replay, NamesABrokenLineAndStoresNothing) {
  const Sidecar node({"--size", "1MiB"});
  for (const char* broken : {R"({"hash_ids":[1,)", R"({"hash_ids":[-1]})", R"({"hash_ids":"1"})", "{}", "[1]"}) {
    const std::string trace = scratch_.write("trace", "{\"hash_ids\":[1]}\r\n\r\n" + std::string(broken));
    EXPECT_TRUE(fails(replay(trace, {&node}), 2, "line 3:"));
  }
  EXPECT_EQ(node.stat("objects"), 0);
}

}  // namespace
}  // namespace kvside::test

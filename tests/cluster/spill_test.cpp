// One pool of memory: victims spill to peers, and spare copies go first.
#include <kvside_cluster.h>
#include <kvside_sharing.h>

#include <future>

#include "bench/simulated_cluster.h"
#include "support/directory_server.h"

namespace kvside::test::spill {
namespace {

constexpr size_t kBlock = 4 * kKiB, kBlocksInArena = 256, kChain = 8;

Words chain(size_t number) { return numbered(fmt::format("chain{}.", number), kChain); }

// Two nodes of 1 MiB, which know each other from a list or from a directory.
class Pool : public testing::TestWithParam<bool> {
 protected:
  void start(const Words& busy_flags = {}, const Words& idle_flags = {}) {
    for (const Port& port : ports_) {
      Words flags = server_ ? Words{"--size",      "1MiB",         "--listen",       port.address(),
                                    "--directory", server_->url(), "--peer-timeout", "2"}
                            : patient_peer_flags("1MiB", port, {ports_.data(), &ports_[1]});
      const Words& more = nodes_.empty() ? busy_flags : idle_flags;
      flags.insert(flags.end(), more.begin(), more.end());
      clients_.emplace_back(nodes_.emplace_back(flags).dir());
    }
    // A node ignores the word of a peer that it does not yet know as a member of its pool.
    for (const size_t node : {0, 1}) {
      ASSERT_TRUE(eventually([&] {
        return server_ ? clients_[node].stat("directory_members") == 2
                       : kvctl(nodes_[node], {"link", ports_[1 - node].address()}).status == 0;
      }));
    }
  }
  Client& busy() { return clients_[0]; }
  Client& idle() { return clients_[1]; }

  // Stores chains on the busy node, each once there is room that holds no last copy.
  void fill_while_spilling(size_t chains) {
    for (size_t number = 0; number < chains; ++number) {
      ASSERT_TRUE(eventually([&] {
        return busy().stat("bytes_free") + busy().stat("bytes_spare") >= kChain * kBlock &&
               busy().stat("bytes_held") == 0;
      })) << number;
      busy().store(chain(number), kBlock);
    }
  }
  // Each chain is followed by a round trip to the idle node, which comes after any spill that the chain caused.
  void overfill() {
    for (size_t number = 0; number < 2 * kBlocksInArena / kChain; ++number) {
      busy().store(chain(number), kBlock);
      EXPECT_EQ(kvctl(nodes_[0], {"where", "none"}).status, 1);
    }
    EXPECT_GE(busy().stat("evictions"), kBlocksInArena);
  }
  void expect_no_spill() {
    overfill();
    EXPECT_EQ(busy().stat("bytes_spilled"), 0);
    EXPECT_EQ(idle().stat("objects"), 0);
  }

  std::unique_ptr<DirectoryServer> server_ = GetParam() ? std::make_unique<DirectoryServer>() : nullptr;
  std::array<Port, 2> ports_;
  std::deque<Sidecar> nodes_;
  std::deque<Client> clients_;
};
INSTANTIATE_TEST_SUITE_P(Spill, Pool, testing::Bool(),
                         [](const auto& info) { return info.param ? "directory" : "list"; });

TEST_P(Pool, ABusyNodeHitsMoreThanItsOwnArenaHolds) {
  constexpr size_t kChains = 3 * kBlocksInArena / kChain / 2;
  start();
  fill_while_spilling(kChains);
  EXPECT_GE(busy().stat("evictions"), kBlocksInArena / 2);
  EXPECT_GE(busy().stat("bytes_spilled"), kBlocksInArena / 2 * kBlock);
  EXPECT_EQ(idle().stat("bytes_spilled"), 0);
  for (size_t number = 0; number < kChains; ++number) {
    const Words keys = chain(number);
    EXPECT_EQ(std::max(busy().lookup(keys), idle().lookup(keys)), kChain) << number;
  }
  const Words first = chain(0);
  EXPECT_EQ(busy().lookup(first), 0);
  EXPECT_TRUE(eventually([&] { return holds_patterns(busy().lock(first), first, kBlock); }));
  for (const Sidecar& node : nodes_) EXPECT_TRUE(settles(node));
}

TEST_P(Pool, ACopyThatAPeerPulledGoesBeforeOlderLastCopies) {
  start();
  const Words old = chain(0), shared = chain(1);
  idle().store(old, kBlock);
  idle().store(shared, kBlock);
  ASSERT_TRUE(eventually([&] { return busy().lock(shared).hits() == kChain; }));
  ASSERT_TRUE(eventually([&] { return idle().stat("bytes_spare") == kChain * kBlock; }));
  EXPECT_EQ(busy().stat("bytes_spare"), 0);
  idle().store(numbered("new", kBlocksInArena - kChain), kBlock);
  EXPECT_EQ(idle().lookup(old), kChain);
  EXPECT_EQ(idle().lookup(shared, KVS_QUERY_EACH), 0);
}

// The rules below do not depend on how the nodes find each other.
class PoolRules : public Pool {};
INSTANTIATE_TEST_SUITE_P(Spill, PoolRules, testing::Values(false));

TEST_P(PoolRules, AUseMakesASpareCopyCountAgain) {
  start();
  const Words shared = chain(0);
  idle().store(shared, kBlock);
  ASSERT_TRUE(eventually([&] { return busy().lock(shared).hits() == kChain; }));
  ASSERT_TRUE(eventually([&] { return idle().stat("bytes_spare") != 0; }));
  EXPECT_EQ(idle().lock(shared).hits(), kChain);
  EXPECT_EQ(idle().stat("bytes_spare"), 0);
}

TEST_P(PoolRules, OnlyWhatThePeerHasBecomesSpare) {
  start();
  const Words all = chain(0);
  idle().store(all, kBlock);
  ASSERT_TRUE(eventually([&] { return busy().lock({all[1], all[5], all[7]}).hits() == 3; }));
  ASSERT_TRUE(eventually([&] { return idle().stat("bytes_spare") == 3 * kBlock; }));
  idle().store(numbered("new", kBlocksInArena - kChain + 3), kBlock);
  EXPECT_EQ(idle().lookup({all[0], all[2], all[3], all[4], all[6]}), 5);
}

TEST_P(PoolRules, TwoNodesThatPullFromEachOtherNeverBothGiveUpWhatTheyShare) {
  start();
  for (size_t round = 0; round < 20; ++round) {
    const auto prompt = [&](size_t node) {
      Words keys = chain(round);
      keys.push_back(fmt::format("tail{}.{}", round, node));
      return keys;
    };
    for (const size_t node : {0, 1}) clients_[node].store(prompt(node), kBlock);
    const auto prefetch = [&](size_t node) {
      const Words keys = prompt(1 - node);
      const std::vector<kvs_bytes> key_views = views(keys);
      const kvs_query query = clients_[node].query(key_views);
      check(kvs_prefetch(clients_[node].get(), &query));
    };
    auto other = std::async(std::launch::async, prefetch, 1);
    prefetch(0);
    other.get();
    for (const Sidecar& node : nodes_) ASSERT_TRUE(settles(node));
    for (const Sidecar& node : nodes_) kvctl(node, {"where", "none"});
    EXPECT_LT(std::min(busy().stat("bytes_spare"), idle().stat("bytes_spare")), 2 * kBlock) << round;
    for (const Client& client : clients_) client.flush();
  }
}

TEST_P(PoolRules, AGuestStaysWithinItsQuota) {
  start();
  check(kvs_set_quota(idle().get(), idle().space(), 2 * kChain * kBlock));
  fill_while_spilling(kBlocksInArena / kChain + 2);
  overfill();
  EXPECT_EQ(idle().stat("objects"), 2 * kChain);
  EXPECT_EQ(idle().stat("evictions"), 0);
}

TEST_P(PoolRules, NoPutWaitsForAFrozenPeer) {
  start();
  fill_while_spilling(kBlocksInArena / kChain + 1);
  nodes_[1].process().freeze();
  const Client impatient(nodes_[0].dir(), 4000);
  for (size_t number = 100; number < 200; ++number) impatient.store(chain(number), kBlock);
  EXPECT_LE(impatient.stat("bytes_held"), kBlocksInArena / 8 * kBlock);
  nodes_[1].process().thaw();
  EXPECT_TRUE(settles(nodes_[0]));
}

TEST_P(PoolRules, NothingSpillsToANodeThatIsInNoPool) {
  start({}, {"--spill-rate", "0"});
  expect_no_spill();
}

TEST_P(PoolRules, NothingSpillsToAnotherRole) {
  start({"--role", "prefill"}, {"--role", "decode"});
  expect_no_spill();
}

TEST_P(Pool, NothingSpillsToANodeThatDrains) {
  start();
  ASSERT_EQ(kvctl(nodes_[1], {"drain"}).status, 0);
  expect_no_spill();
}

TEST_P(PoolRules, NothingSpillsThatHasATimeToLive) {
  start();
  check(kvs_set_ttl(busy().get(), busy().space(), 3600));
  expect_no_spill();
}

TEST_P(PoolRules, AVictimTooLargeToSpillHoldsUpNoOther) {
  start();
  busy().store({"large"}, kBlocksInArena / 4 * kBlock);
  EXPECT_TRUE(eventually([&, number = 0]() mutable {
    busy().store(chain(number++), kBlock);
    return busy().stat("bytes_spilled") != 0;
  }));
  EXPECT_EQ(idle().lookup({"large"}), 0);
}

TEST_P(PoolRules, SpillsKeepToTheirRate) {
  constexpr double kRate = 16 * kKiB;
  start({"--spill-rate", "16KiB"});
  const Time began = Clock::now();
  overfill();
  const auto spilled = static_cast<double>(busy().stat("bytes_spilled"));
  EXPECT_GT(spilled, 0);
  EXPECT_LE(spilled, kRate * std::chrono::duration<double>(Clock::now() - began).count() + 2 * kBlock);
}

TEST(SpillVerbs, RefuseWhatIsMalformed) {
  const Port port;
  const Sidecar node({"--size", "1MiB", "--listen", port.address()});
  Wire wire("tcp://" + port.address());
  const std::vector space{as_bytes("default")};
  EXPECT_TRUE(contains(std::string(wire.ask({.verb = "spill", .namespaces = space}).error), "one size"));
  const std::vector keys(4097, as_bytes("k"));
  EXPECT_TRUE(contains(std::string(wire.ask({.verb = "copied", .namespaces = space, .keys = keys}).error), "at most"));
  EXPECT_EQ(wire.ask({.verb = "spill", .namespaces = space, .sizes = {1}, .role = "decode"}).status, KVS_DENIED);
}

TEST(SimulatedCluster, IdleNodesTakeOverWhatBusyOnesWouldLose) {
  const bench::Requests requests(kvctl::generate_workload("chat", 3000, 7));
  const auto hits = [&](size_t nodes, bool spills, size_t busy_nodes) {
    return bench::SimulatedCluster(nodes, 16000 / nodes, EvictionPolicy::kLearned, spills)
        .serve_all(requests, busy_nodes)
        .hits;
  };
  const size_t alone = hits(1, false, 1), apart = hits(4, false, 2), pooled = hits(4, true, 2);
  EXPECT_GT(pooled, apart + (alone - apart) / 2) << alone << " " << apart;
}

}  // namespace
}  // namespace kvside::test::spill

// A lock whose source fails goes on with the others.
#include <fstream>

#include "support/disk_node.h"
#include "support/queue_rows.h"

namespace kvside::test::failover {
namespace {

constexpr size_t kBlock = 512 * kKiB;
const Words kKeys = numbered("k", 12);

bool links_are_up(const Client& client, const std::vector<const Port*>& peers) {
  return eventually([&] {
    return std::ranges::all_of(peers, [&](const Port* peer) {
      return row_of(client, "peers", "address", peer->address()).at("state") == "up";
    });
  });
}

// Two replicas of a prefix. The second answers no lock until the first has begun to serve, so the first is chosen.
class PeerReplicas : public testing::TestWithParam<uint32_t> {
 protected:
  PeerReplicas() {
    for (const Sidecar* replica : {&first_, &second_}) Client(replica->dir()).store(kKeys, kBlock);
    EXPECT_TRUE(links_are_up(client_, {ports_.data(), &ports_[1]}));
  }

  // Runs `meanwhile` when three objects have been served.
  void expect_whole(const std::function<void()>& meanwhile) {
    faults_.arm("serve.fragment", Fault::kHang, 3);
    second_.process().freeze();
    const Lease lease = client_.lock(kKeys, GetParam(), 60'000);
    ASSERT_TRUE(faults_.await("serve.fragment"));
    second_.process().thaw();
    meanwhile();
    EXPECT_TRUE(holds_patterns(lease, kKeys, kBlock));
    EXPECT_EQ(lease.result().shortfall, KVS_OK);
    EXPECT_EQ(lease.result().peer_hits, kKeys.size());
    EXPECT_EQ(client_.stat("keys_pulled"), kKeys.size());
    // What had arrived was kept.
    EXPECT_LE(client_.stat("bytes_pulled"), (kKeys.size() + 1) * kBlock);
  }
  [[nodiscard]] Words reader_flags() const {
    Words flags = orderly_peer_flags("8MiB", ports_[2], {ports_.data(), &ports_[1]});
    flags.back() = "3";
    return flags;
  }

  std::array<Port, 3> ports_;
  Faults faults_;
  Sidecar first_{patient_peer_flags("8MiB", ports_[0], {}), Sidecar::Start::kNow, faults_.command()};
  Sidecar second_{patient_peer_flags("8MiB", ports_[1], {})};
  Sidecar reader_{reader_flags()};
  Client client_{reader_.dir()};
};
INSTANTIATE_TEST_SUITE_P(Lock, PeerReplicas, testing::Values(0, KVS_QUERY_EACH),
                         [](const auto& info) { return info.param != 0 ? "Each" : "Prefix"; });

TEST_P(PeerReplicas, OneDies) {
  expect_whole([&] { first_.stop(SIGKILL); });
  EXPECT_TRUE(settles(reader_));
  EXPECT_TRUE(settles(second_));
}

TEST_P(PeerReplicas, OneStalls) {
  expect_whole([] {});
}

TEST_P(PeerReplicas, OneHasADamagedCopy) {
  flip_bit(Client(first_.dir()), "k5");
  expect_whole([&] { faults_.disarm("serve.fragment"); });
  EXPECT_EQ(client_.stat("corrupt_pulls"), 1);
  EXPECT_TRUE(settles(first_));
}

TEST(Failover, APeerMakesUpForADamagedDisk) {
  const Port near_port, far_port;
  const Sidecar far(patient_peer_flags("8MiB", far_port, {}));
  DiskNode near(patient_peer_flags("8MiB", near_port, {&far_port}));
  Client(far.dir()).store(kKeys, kBlock);
  DiskNode::store(Client(near.dir()), kKeys, kBlock);
  near.reboot();
  std::fstream(disk_files(near.disk(), ".data").at(0)).seekp(kBlock).write("damage", 6);
  const Client client(near.dir());
  const Lease lease = client.lock(kKeys);
  EXPECT_TRUE(holds_patterns(lease, kKeys, kBlock));
  EXPECT_EQ(lease.result().peer_hits, 1);
  EXPECT_EQ(lease.result().disk_hits, kKeys.size() - 1);
}

TEST(Failover, APrefixOnAPeersDiskComesWholeThroughItsSmallArena) {
  const Port near_port, far_port;
  DiskNode far(patient_peer_flags("2MiB", far_port, {}));
  DiskNode::store(Client(far.dir()), kKeys, kBlock);
  far.reboot();
  const Sidecar near(patient_peer_flags("8MiB", near_port, {&far_port}));
  const Client client(near.dir());
  EXPECT_TRUE(holds_patterns(client.lock(kKeys), kKeys, kBlock));
  EXPECT_TRUE(settles(far));
}

TEST(Failover, EachObjectComesFromAPeersDiskAlsoBeforeOnesInItsArena) {
  const Port near_port, far_port;
  DiskNode far(patient_peer_flags("2MiB", far_port, {}));
  DiskNode::store(Client(far.dir()), kKeys, kBlock);
  far.reboot();
  const Client owner(far.dir());
  const Lease last = owner.lock({kKeys.back()});
  ASSERT_EQ(last.hits(), 1);
  const Sidecar near(patient_peer_flags("8MiB", near_port, {&far_port}));
  const Client client(near.dir());
  EXPECT_TRUE(holds_patterns(client.lock(kKeys, KVS_QUERY_EACH), kKeys, kBlock));
}

TEST(Failover, AnyKeyThatADeadPeerMayHaveIsAShortfallAndIsCounted) {
  // On a busy machine a refusal can be so slow that it counts as a timeout.
  const auto blames_a_peer = [](kvs_status status) { return status == KVS_PEER_FAILED || status == KVS_TIMEOUT; };
  const Port near_port, far_port, dead_port;
  const Sidecar far(patient_peer_flags("8MiB", far_port, {}));
  Sidecar near(patient_peer_flags("8MiB", near_port, {&far_port, &dead_port}));
  Client(far.dir()).store(Words(kKeys.begin() + 1, kKeys.end()), kBlock);
  const Client client(near.dir());
  const kvs_lock_result result = client.lock(kKeys, KVS_QUERY_EACH).result();
  EXPECT_EQ(result.hits, kKeys.size() - 1);
  EXPECT_PRED1(blames_a_peer, result.shortfall);

  // With every peer away, a lock starts no fetch.
  near.flags = patient_peer_flags("8MiB", near_port, {&dead_port});
  near.restart();
  for (int locks = 1; locks <= 3; ++locks) {
    EXPECT_PRED1(blames_a_peer, client.lock(kKeys).result().shortfall);
    EXPECT_EQ(client.stat("shortfalls"), locks);
  }
}

TEST(Failover, ALinkComesUpWhenItsPeerStartsLater) {
  const Port early_port, late_port;
  const Sidecar early(patient_peer_flags("1MiB", early_port, {&late_port}));
  const Client client(early.dir());
  ASSERT_TRUE(eventually([&] { return contains(early.process().err(), "is away"); }));
  const Sidecar late(patient_peer_flags("1MiB", late_port, {&early_port}));
  EXPECT_TRUE(links_are_up(client, {&late_port}));
}

}  // namespace
}  // namespace kvside::test::failover

// A lookup that asks peers finds what a lock could pull, and moves nothing.
#include "support/disk_node.h"

namespace kvside::test::peer_lookup {
namespace {

constexpr size_t kBlock = 1024;

TEST(PeerLookup, CountsWhatTheArenaAndAllPeersHaveBetweenThemAndPullsNothing) {
  const std::array<Port, 3> ports;
  const Sidecar left(patient_peer_flags("4MiB", ports[0], {}));
  DiskNode right(patient_peer_flags("4MiB", ports[1], {}));
  const Sidecar near(patient_peer_flags("4MiB", ports[2], {ports.data(), &ports[1]}));
  const Client client(near.dir());
  const Words keys = numbered("k", 6);
  Client(left.dir()).store({keys[0], keys[3]}, kBlock);
  Client(right.dir()).store({keys[2], keys[5]}, kBlock);
  client.store({keys[1]}, kBlock);
  ASSERT_EQ(right.stop(), 0);
  std::filesystem::remove_all(right.dir());
  right.start();

  EXPECT_TRUE(eventually([&] { return client.lookup(keys, KVS_QUERY_PEERS | KVS_QUERY_PEEK) == 4; }));
  EXPECT_EQ(client.lookup(keys, KVS_QUERY_PEERS | KVS_QUERY_PEEK | KVS_QUERY_EACH), 5);
  for (const uint32_t flags : {0U, KVS_QUERY_PEERS | KVS_QUERY_LOCAL, KVS_QUERY_PEERS | KVS_QUERY_RAM})
    EXPECT_EQ(client.lookup(keys, flags | KVS_QUERY_EACH), 1);
  EXPECT_EQ(client.stat("objects") + right.stat("objects"), 1);

  EXPECT_EQ(client.stat("keys_asked"), 0);
  EXPECT_EQ(client.lookup(keys, KVS_QUERY_PEERS), 4);
  EXPECT_EQ(client.lock({keys.begin(), keys.begin() + 4}).hits(), 4);
  EXPECT_EQ(client.stat("keys_asked"), keys.size());
}

TEST(PeerLookup, ASilentPeerCostsItsTimeoutAndCountsAsAShortfall) {
  const std::array<Port, 3> ports;
  Sidecar silent(patient_peer_flags("4MiB", ports[0], {}));
  const Sidecar far(patient_peer_flags("4MiB", ports[1], {}));
  const Sidecar near(patient_peer_flags("4MiB", ports[2], {ports.data(), &ports[1]}));
  const Client client(near.dir());
  const Words keys = numbered("k", 2);
  Client(far.dir()).store({keys[0]}, kBlock);
  Client(silent.dir()).store({keys[1]}, kBlock);
  ASSERT_EQ(client.lookup(keys, KVS_QUERY_PEERS), 2);
  silent.process().freeze();
  EXPECT_EQ(client.lookup({keys[0]}, KVS_QUERY_PEERS), 1);
  EXPECT_EQ(client.stat("shortfalls"), 0);

  const auto borrowed = views(keys);
  const kvs_query query = client.query(borrowed, KVS_QUERY_PEERS, 500);
  size_t hits = 0;
  check(kvs_lookup(client.get(), &query, &hits, nullptr));
  EXPECT_LT(hits, 2);
  EXPECT_EQ(client.stat("shortfalls"), 1);
  silent.process().thaw();
}

}  // namespace
}  // namespace kvside::test::peer_lookup

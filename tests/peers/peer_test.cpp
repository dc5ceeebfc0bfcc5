// Two or three sidecars over real UCX, with nothing going wrong.
#include <poll.h>
#include <sched.h>

#include <future>
#include <nlohmann/json.hpp>
#include <random>

#include "support/harness.h"

namespace kvside::test {
namespace {

class PeerTest : public testing::Test {
 protected:
  // The first call of near_ came before far_ listened.
  void SetUp() override {
    ASSERT_TRUE(eventually([&] { return kvctl(near_, {"link", far_port_.address()}).status == 0; }));
  }

  Port near_port_, far_port_;
  Sidecar near_{patient_peer_flags("16MiB", near_port_, {&far_port_})};
  Sidecar far_{patient_peer_flags("16MiB", far_port_, {&near_port_})};
  Client here_{near_.dir()}, there_{far_.dir()};
};

TEST_F(PeerTest, PullsWhatIsMissingAndKeepsACopy) {
  const Words keys = numbered("k", 8);
  there_.store(keys, 300 * kKiB);
  here_.store(numbered("k", 3), 300 * kKiB);
  {
    const Lease lease = here_.lock(numbered("k", 10));
    EXPECT_TRUE(holds_patterns(lease, keys, 300 * kKiB));
    EXPECT_EQ(lease.result().peer_hits, 5);
    EXPECT_EQ(lease.result().shortfall, KVS_OK);
    EXPECT_EQ(lease.result().objects[2].flags, 0);
    EXPECT_EQ(lease.result().objects[3].flags, KVS_OBJECT_PULLED);
  }
  EXPECT_EQ(here_.lookup(keys), 8);
  EXPECT_EQ(here_.stat("bytes_pulled"), 5 * (300 * kKiB));
  EXPECT_EQ(there_.stat("bytes_served"), 5 * (300 * kKiB));
  EXPECT_EQ(here_.stat("keys_asked"), 10);
  EXPECT_EQ(here_.stat("keys_hit"), 8);
  EXPECT_EQ(here_.stat("keys_pulled"), 5);
  EXPECT_TRUE(settles(near_));
  EXPECT_TRUE(settles(far_));
}

TEST_F(PeerTest, ObjectsOfAnyMixOfSizesArriveWhole) {
  std::mt19937 random(1);
  for (const std::string& round : numbered("round", 12)) {
    const Words keys = numbered(round + "-", 1 + random() % 24);
    Words values;
    for (const std::string& key : keys) values.push_back(pattern(key, random() % (size_t{1} << random() % 21)));
    check(there_.put(keys, values));
    const Lease lease = here_.lock(keys);
    ASSERT_EQ(lease.hits(), keys.size()) << round;
    for (size_t i = 0; i < keys.size(); ++i) EXPECT_TRUE(lease.bytes(i) == values[i]) << keys[i];
  }
  check(there_.put({"empty"}, {""}));
  EXPECT_EQ(here_.read("empty"), "");
  EXPECT_TRUE(settles(far_));
}

TEST_F(PeerTest, FillsAGapAndStopsAtWhatNobodyHas) {
  here_.store({"k0", "k2", "k5"}, kKiB, "", KVS_BATCH_UNCHAINED);
  there_.store({"k1", "k3", "k6"}, kKiB, "", KVS_BATCH_UNCHAINED);
  const Words keys = numbered("k", 7);
  const Lease prefix = here_.lock(keys);
  EXPECT_TRUE(holds_patterns(prefix, numbered("k", 4), kKiB));
  EXPECT_EQ(here_.stat("bytes_pulled"), 2 * kKiB);
  EXPECT_EQ(here_.stat("bytes_held"), 4 * kKiB);

  const Lease each = here_.lock(keys, KVS_QUERY_EACH);
  EXPECT_EQ(each.hits(), 6);
  EXPECT_EQ(each.bytes(4), std::nullopt);
  EXPECT_EQ(each.bytes(6), pattern("k6", kKiB));
}

TEST_F(PeerTest, LookupsAndLocalLocksAskNoPeer) {
  there_.store({"k"}, kKiB);
  EXPECT_EQ(here_.lookup({"k"}), 0);
  EXPECT_EQ(here_.lock({"k"}, KVS_QUERY_LOCAL).hits(), 0);
  EXPECT_EQ(here_.lock({"k"}).hits(), 1);
}

TEST_F(PeerTest, AnotherLayoutOfTheSameSizeNeverHits) {
  check(there_.use("model", "bf16"));
  there_.store({"k"}, kKiB);
  check(here_.use("model", "fp16"));
  const Lease lease = here_.lock({"k"});
  EXPECT_EQ(lease.hits(), 0);
  EXPECT_EQ(lease.result().shortfall, KVS_LAYOUT_MISMATCH);
  EXPECT_EQ(here_.stat("bytes_pulled"), 0);
}

TEST_F(PeerTest, ACopyKeepsItsLayoutThoughItsReaderGaveNone) {
  check(there_.use("model", "bf16"));
  there_.store({"k"}, kKiB);
  check(here_.use("model"));
  EXPECT_EQ(here_.read("k"), pattern("k", kKiB));
  EXPECT_EQ(here_.use("model", "fp16"), KVS_LAYOUT_MISMATCH);
}

TEST_F(PeerTest, AnotherTenantMisses) {
  check(there_.use("model/tenant-a"));
  there_.store({"k"}, kKiB);
  check(here_.use("model/tenant-b"));
  EXPECT_EQ(here_.lock({"k"}).hits(), 0);
  EXPECT_EQ(here_.lock({"k"}, KVS_QUERY_EACH).hits(), 0);
  check(here_.use("model/tenant-a"));
  EXPECT_EQ(here_.lock({"k"}).hits(), 1);
}

TEST_F(PeerTest, RanksGetOneLengthAndNoSurplusIsPulled) {
  const Words keys = numbered("k", 6);
  std::vector<Client> ranks;
  std::vector<kvs_namespace*> spaces;
  for (const std::string& name : numbered("rank", 4)) {
    check(there_.use(name));
    there_.store(name == "rank2" ? numbered("k", 4) : keys, kKiB);
    check(ranks.emplace_back(near_.dir()).use(name));
    spaces.push_back(ranks.back().space());
  }
  ranks[1].store(keys, kKiB);

  const auto borrowed = views(keys);
  kvs_query query = here_.query(borrowed);
  query.spaces = spaces.data();
  query.space_count = spaces.size();
  kvs_id id = 0;
  check(kvs_lock(here_.get(), &query, &id));
  const Lease lease(here_.get(), id);
  EXPECT_EQ(lease.hits(), 4);
  for (size_t entry = 0; entry < 16; ++entry) EXPECT_EQ(lease.bytes(entry), pattern(keys[entry / 4], kKiB));
  EXPECT_EQ(here_.stat("bytes_pulled"), 12 * kKiB);
  EXPECT_EQ(here_.stat("bytes_held"), 16 * kKiB);
}

TEST_F(PeerTest, APullIntoAHeldArenaFindsNoRoomUntilTheUnlock) {
  there_.store({"remote"}, kMiB);
  const Words all = numbered("local", 16);
  here_.store(all, kMiB);
  Lease held = here_.lock(all);
  {
    const Lease refused = here_.lock({"remote"});
    EXPECT_EQ(refused.hits(), 0);
    EXPECT_EQ(refused.result().shortfall, KVS_NO_ROOM);
  }
  EXPECT_TRUE(holds_patterns(held, all, kMiB));
  check(held.unlock());
  EXPECT_EQ(here_.read("remote"), pattern("remote", kMiB));
  EXPECT_TRUE(settles(far_));
}

TEST_F(PeerTest, EightClientsThatMissAtOnceShareOneTransfer) {
  const Words keys = numbered("k", 4);
  there_.store(keys, kMiB);
  std::vector<Client> clients;
  std::vector<Lease> leases;
  for (int i = 0; i < 8; ++i) clients.emplace_back(near_.dir());
  far_.process().freeze();
  for (const Client& client : clients) leases.push_back(client.lock(keys));
  far_.process().thaw();
  for (const Lease& lease : leases) EXPECT_TRUE(holds_patterns(lease, keys, kMiB));
  EXPECT_EQ(here_.stat("objects"), 4);
  EXPECT_EQ(there_.stat("bytes_served"), 4 * kMiB);
}

TEST_F(PeerTest, BothDirectionsAtOnceUnderEviction) {
  const auto traffic = [](const Client& writer, const Client& reader, const std::string& name) {
    for (const std::string& chain : numbered(name, 40)) {
      const Words keys = numbered(chain + "-", 4);
      writer.store(keys, 200 * kKiB);
      const Lease kept = writer.lock(keys);
      EXPECT_TRUE(holds_patterns(reader.lock(keys), Words(keys.begin(), keys.begin() + kept.hits()), 200 * kKiB));
    }
  };
  auto back = std::async(std::launch::async, [&] { traffic(here_, there_, "back"); });
  traffic(there_, here_, "forth");
  back.get();
  EXPECT_GT(here_.stat("evictions"), 0);
  EXPECT_TRUE(settles(near_));
  EXPECT_TRUE(settles(far_));
}

TEST_F(PeerTest, AnObjectThatFailsItsChecksumEndsThePrefix) {
  const Words keys = numbered("k", 4);
  there_.store(numbered("k", 2), 8 * kKiB);
  const rig::Reservation late = there_.reserve({"k2", "k3"}, 8 * kKiB);
  check(kvs_commit(there_.get(), late.id, nullptr));
  ++*static_cast<char*>(late.slots[0].data);  // A writer that goes on after its commit, as the rules forbid.
  {
    const Lease lease = here_.lock(keys);
    EXPECT_TRUE(holds_patterns(lease, numbered("k", 2), 8 * kKiB));
    EXPECT_EQ(lease.result().shortfall, KVS_CORRUPT);
  }
  EXPECT_EQ(here_.lookup({"k2"}), 0);
  EXPECT_EQ(here_.stat("corrupt_pulls"), 1);
  EXPECT_TRUE(settles(near_));
}

TEST_F(PeerTest, TheDescriptorWakesAnEventLoopWhenAPullEnds) {
  there_.store({"k"}, kMiB);
  pollfd event{.events = POLLIN};
  check(kvs_event_fd(here_.get(), &event.fd));
  far_.process().freeze();
  const Lease lease = here_.lock({"k"});
  kvs_lock_result result{.struct_size = sizeof result};
  EXPECT_EQ(kvs_result(here_.get(), lease.id(), KVS_ALL, 0, &result), KVS_RUNNING);
  EXPECT_EQ(poll(&event, 1, 0), 0);
  far_.process().thaw();
  ASSERT_EQ(poll(&event, 1, 30000), 1);
  EXPECT_EQ(kvs_result(here_.get(), lease.id(), KVS_ALL, 0, &result), KVS_OK);
  EXPECT_EQ(result.hits, 1);
  EXPECT_EQ(poll(&event, 1, 0), 0);
}

TEST(PeersTest, APeerMayStartLaterAndBeGivenByName) {
  const Port near_port, far_port;
  const std::string far_name = "localhost" + far_port.address().substr(far_port.address().find(':'));
  Words flags = patient_peer_flags("1MiB", near_port, {});
  flags.insert(flags.end(), {"--peer", far_name});
  const Sidecar near(flags);
  const Client here(near.dir());
  // On a busy machine a refusal can be so slow that it counts as a timeout.
  EXPECT_TRUE(eventually([&] { return here.lock({"k"}).result().shortfall == KVS_PEER_FAILED; }));

  const Sidecar far(patient_peer_flags("1MiB", far_port, {}));
  Client(far.dir()).store({"k"}, kKiB);
  EXPECT_TRUE(eventually([&] { return here.read("k") == pattern("k", kKiB); }));
}

TEST(PeersTest, OneListServesEveryNodeAndAPullUsesSeveralLinks) {
  const std::array<Port, 3> ports;
  const std::vector<const Port*> all{&ports.at(0), &ports.at(1), &ports.at(2)};
  const Sidecar left(patient_peer_flags("8MiB", ports[0], all)), right(patient_peer_flags("8MiB", ports[1], all));
  const Sidecar reader(patient_peer_flags("8MiB", ports[2], all));
  Client(left.dir()).store({"k0", "k2"}, kMiB);
  Client(right.dir()).store({"k1", "k3"}, kMiB);
  const Client client(reader.dir());
  const Lease lease = client.lock(numbered("k", 5));
  EXPECT_TRUE(holds_patterns(lease, numbered("k", 4), kMiB));
  EXPECT_EQ(lease.result().shortfall, KVS_OK);
  const nlohmann::json links = report(reader, "peers").at("peers");
  EXPECT_EQ(links[0].at("bytes_pulled"), 2 * kMiB);
  EXPECT_EQ(links[1].at("bytes_pulled"), 2 * kMiB);
  EXPECT_EQ(links[2].at("state"), "self");
}

TEST(PeersTest, ALockIsNeverForwarded) {
  const Port first_port, middle_port, last_port;
  const Sidecar last(patient_peer_flags("1MiB", last_port, {}));
  const Sidecar middle(patient_peer_flags("1MiB", middle_port, {&last_port}));
  const Sidecar first(patient_peer_flags("1MiB", first_port, {&middle_port}));
  Client(last.dir()).store({"k"}, kKiB);
  EXPECT_EQ(Client(first.dir()).read("k"), std::nullopt);
  EXPECT_TRUE(Client(middle.dir()).read("k"));
  EXPECT_TRUE(Client(first.dir()).read("k"));
}

// Two sidecars, the second a peer of the first, that it reaches at `dialed`. Returns what a lock there comes to.
kvs_status pull_between(const std::string& near_host, const std::string& far_host, const std::string& dialed) {
  const Sidecar far({"--size", "1MiB", "--listen", far_host + ":0", "--devices", "lo", "--insecure"});
  const std::string listening = report(far, "stats").at("listen");
  Sidecar near({"--size", "1MiB", "--listen", near_host + ":0", "--insecure", "--peer-timeout", "20", "--peer",
                dialed + listening.substr(listening.rfind(':'))});
  const Client there(far.dir()), here(near.dir());
  there.store({"k"}, 300 * kKiB);
  const Lease lease = here.lock({"k"});
  EXPECT_EQ(lease.result().shortfall == KVS_OK, bool(holds_patterns(lease, {"k"}, 300 * kKiB)));
  EXPECT_EQ(kvs_ping(there.get()), KVS_OK);
  return lease.result().shortfall;
}

TEST(PeersTest, AnyLoopbackAddressServes) {
  EXPECT_EQ(pull_between("localhost", "localhost", "localhost"), KVS_OK);
  EXPECT_EQ(pull_between("127.0.0.3", "127.0.0.2", "127.0.0.2"), KVS_OK);
}

TEST(PeersTest, WildcardsAndIpv6ServeAndTheFamiliesMix) {
  // A network namespace belongs to a thread, and to the processes that it starts.
  std::async(std::launch::async, [] {
    if (unshare(CLONE_NEWNET) != 0 ||
        run({"sh", "-c", "ip link set lo up && ip address add fd00::1/64 dev lo nodad"}).status != 0) {
      GTEST_SKIP() << "needs a network namespace of its own, with IPv6";
    }
    EXPECT_EQ(pull_between("127.0.0.1", "0.0.0.0", "127.0.0.1"), KVS_OK);
    EXPECT_EQ(pull_between("[fd00::1]", "[fd00::1]", "[fd00::1]"), KVS_OK);
    EXPECT_EQ(pull_between("127.0.0.1", "[fd00::1]", "[fd00::1]"), KVS_OK);
    EXPECT_EQ(pull_between("127.0.0.1", "[::]", "127.0.0.1"), KVS_OK);
  }).get();
}

}  // namespace
}  // namespace kvside::test

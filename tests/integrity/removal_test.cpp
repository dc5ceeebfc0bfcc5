// What was removed stays so: against readers, nodes that missed it, crashes, and disks that were away.
#include <kvside_sharing.h>

#include <deque>
#include <fstream>
#include <thread>

#include "protocol/order.h"
#include "rig/transfer.h"
#include "support/disk_node.h"
#include "support/queue_rows.h"

namespace kvside::test::removal {
namespace {

constexpr size_t kBlock = 5000;
const Words kKeys = numbered("k", 8);

Words joined(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void link(const Client& client, const Port& peer) {
  check(kvs_link(client.get(), std::array{peer.address().c_str()}.data(), 1, 0, nullptr));
}

size_t hits(const Sidecar& node, const Words& keys = kKeys) {
  return Client(node.dir()).lock(keys, KVS_QUERY_EACH).hits();
}

// Whether the start or the end of the object is still in some file.
bool is_in_files(const DiskNode& node, const std::string& key) {
  const std::string bytes = pattern(key, kBlock);
  return std::ranges::any_of(disk_files(node.disk()), [&](const auto& path) {
    std::stringstream file;
    file << std::ifstream(path).rdbuf();
    return contains(file.str(), bytes.substr(0, 16)) || contains(file.str(), bytes.substr(kBlock - 16));
  });
}

class ClusterFlush : public testing::Test {
 protected:
  [[nodiscard]] Words flags(size_t own, const std::vector<size_t>& peers) const {
    std::vector<const Port*> ports;
    for (const size_t peer : peers) ports.push_back(&ports_.at(peer));
    return joined(patient_peer_flags("1MiB", ports_.at(own), ports), {"--operator", operator_});
  }
  [[nodiscard]] Outcome flush(const Sidecar& through) const {
    return kvctl(through, {"--json", "--timeout", "30", "flush", "--cluster", "--key", key_});
  }
  [[nodiscard]] std::string secret() const {
    std::string key;
    std::ifstream(key_) >> key;
    return boost::algorithm::unhex(key);
  }

  Scratch scratch_;
  std::string key_ = scratch_ / "key";
  std::string operator_ = json_of(run({program("kvctl"), "--json", "keygen", key_})).at("id");
  std::array<Port, 3> ports_;
};

TEST_F(ClusterFlush, ReadersBringNothingBack) {
  std::deque<Sidecar> nodes;
  std::deque<Client> clients;
  for (size_t node = 0; node < 3; ++node) clients.emplace_back(nodes.emplace_back(flags(node, {0, 1, 2})).dir());
  std::vector<std::jthread> readers;
  for (const Client& client : clients) {
    readers.emplace_back([&client](const std::stop_token& stop) {
      while (!stop.stop_requested()) (void)client.lock(kKeys).hits();
    });
  }
  for (size_t round = 0; round < 30; ++round) {
    clients[0].store(kKeys, kBlock);
    for (const Client& client : clients) ASSERT_TRUE(eventually([&] { return client.lookup(kKeys) == kKeys.size(); }));
    ASSERT_EQ(flush(nodes[round % 3]).status, 0);
    for (const Client& client : clients) ASSERT_EQ(client.lock(kKeys, KVS_QUERY_EACH).hits(), 0) << round;
  }
}

TEST_F(ClusterFlush, ANodeThatMissedItObeysWhenItIsAskedAndThenSharesAgain) {
  Sidecar flushed(flags(0, {}));
  const Sidecar missed(flags(1, {}));
  Client(missed.dir()).store(kKeys, kBlock);
  ASSERT_EQ(flush(flushed).status, 0);
  flushed.restart({"--peer", ports_[1].address()});
  EXPECT_EQ(hits(flushed), 0);
  EXPECT_EQ(Client(missed.dir()).list(), Words());
  Client(missed.dir()).store(kKeys, kBlock);
  EXPECT_EQ(hits(flushed), kKeys.size());
}

TEST_F(ClusterFlush, ANodeThatComesBackObeysAsSoonAsItsLinkIsUp) {
  const Sidecar flushed(flags(0, {1}));
  DiskNode away(flags(1, {0}));
  DiskNode::store(Client(away.dir()), kKeys, kBlock);
  away.stop();
  EXPECT_TRUE(fails(flush(flushed), 3, "1 of 2 nodes failed"));
  away.start();
  EXPECT_TRUE(eventually([&] { return Client(away.dir()).list().empty(); }));
  EXPECT_TRUE(eventually([&] { return !is_in_files(away, "k0"); }));
}

TEST_F(ClusterFlush, NothingComesFromANodeThatCannotObey) {
  const Sidecar flushed(flags(0, {})), deaf(patient_peer_flags("1MiB", ports_[1], {}));
  const Client client(flushed.dir());
  Client other(deaf.dir());
  other.store(kKeys, kBlock);
  ASSERT_EQ(flush(flushed).status, 0);
  link(client, ports_[1]);
  EXPECT_EQ(hits(flushed), 0);
  EXPECT_EQ(kvctl(flushed, {"get", "k0", "--range", "0:8"}).status, 1);
  EXPECT_NE(kvctl(deaf, {"push", "k0", "--to", ports_[0].address()}).status, 0);
  const rig::Reservation room = client.reserve({"copy"}, kBlock);
  const rig::Task receive = rig::Task::receive(client, "r", {.id = room.id});
  EXPECT_EQ(rig::Task::transfer(other, {.keys = {"k0"}}, {.peer = ports_[0].address(), .receive = "r"}).status(),
            KVS_STALE);
  EXPECT_EQ(client.list(), Words());
  EXPECT_EQ(other.list(), kKeys);
  EXPECT_TRUE(contains(deaf.process().err(), "not started with --operator"));

  check(other.use("another"));
  other.store({"k"}, kBlock);
  EXPECT_EQ(kvctl(flushed, {"-n", "another", "get", "k"}).out, pattern("k", kBlock));
}

TEST_F(ClusterFlush, ANewNodeHitsWhatWasStoredSinceWithItsFirstLock) {
  const Sidecar old(flags(0, {})), fresh(flags(1, {}));
  const Client client(fresh.dir());
  link(client, ports_[0]);
  ASSERT_EQ(flush(old).status, 0);
  Client(old.dir()).store(kKeys, kBlock);
  EXPECT_TRUE(holds_patterns(client.lock(kKeys), kKeys, kBlock));
}

TEST_F(ClusterFlush, AnOrderFromLongBeforeANodeStartedSparesOnlyWhatItsOwnClientsMade) {
  const Sidecar node(flags(0, {}));
  Sidecar missed(flags(1, {}));
  Client client(node.dir()), other(missed.dir());
  check(other.use("pulled"));
  other.store(kKeys, kBlock);
  missed.restart();
  Wire peer("tcp://" + ports_[0].address());
  for (const char* space : {"own", "pulled"}) {
    check(client.use(space));
    link(client, ports_[1]);
    if (client.lock(kKeys).hits() == 0) client.store(kKeys, kBlock);
    const Order order(secret(), space, unix_ms() - 3'600'000);
    peer.ask({.verb = "ping", .session = 9, .namespaces = {as_bytes(space)}, .orders = {as_bytes(order.packed())}});
    EXPECT_EQ(client.lock(kKeys).hits(), space == std::string_view("own") ? kKeys.size() : 0) << space;
  }
}

TEST_F(ClusterFlush, ANewNodeKeepsItsPagedCachePublished) {
  const Sidecar old(flags(0, {})), fresh(flags(1, {}));
  ASSERT_EQ(flush(old).status, 0);
  const Client reader(old.dir()), owner(fresh.dir());
  const rig::Cache source(owner, "pages", {1, 1, 1, kBlock}), target(reader, "pages", source.layout);
  rig::Task::transfer(reader, {.peer = ports_[1].address(), .cache = "pages", .blocks = {0}},
                      {.id = target.id, .blocks = {0}})
      .succeed();
}

TEST_F(ClusterFlush, APeerCannotForgeAnOrder) {
  const Sidecar node(flags(0, {}));
  Client(node.dir()).store(kKeys, kBlock);
  const std::string key = secret();
  Wire peer("tcp://" + ports_[0].address());
  for (const Order& order : {Order(std::string(32, '7'), "default", unix_ms()), Order(key, "another", unix_ms()),
                             Order(key, "default", unix_ms() + 3'600'000)}) {
    peer.ask({.verb = "ping", .session = 9, .namespaces = {as_bytes("default")}, .orders = {as_bytes(order.packed())}});
  }
  EXPECT_EQ(hits(node), kKeys.size());
}

TEST_F(ClusterFlush, ItDropsTheTicketsThatHoldItsObjects) {
  const Sidecar node(flags(0, {}));
  const Client client(node.dir());
  client.store(kKeys, kBlock);
  const Queue queue(client, "q", {});
  const uint64_t ticket = queue.send({.keys = kKeys});
  ASSERT_EQ(flush(node).status, 0);
  EXPECT_EQ(queue.outcome(ticket), KVS_TICKET_DROPPED);
}

TEST_F(ClusterFlush, ItHoldsOnTheDiskThroughACrashAndARebootButKeepsLaterObjects) {
  const Sidecar first(flags(0, {1})), missed(flags(2, {}));
  DiskNode node(flags(1, {}));
  Client(missed.dir()).store(kKeys, kBlock);
  DiskNode::store(Client(node.dir()), kKeys, kBlock);
  node.reboot();
  EXPECT_EQ(json_of(flush(first)).at("nodes").at(1).at("removed"), kKeys.size());
  node.reboot(SIGKILL);
  EXPECT_FALSE(is_in_files(node, "k0"));
  DiskNode::store(Client(node.dir()), {"later"}, kBlock);
  node.reboot();
  link(Client(node.dir()), ports_[2]);
  EXPECT_EQ(hits(node), 0);
  EXPECT_EQ(hits(node, {"later"}), 1);
}

TEST_F(ClusterFlush, ACrashHalfWayNeverPassesOldObjectsOffAsNew) {
  for (const char* point : {"order.flushed", "order.logged"}) {
    SCOPED_TRACE(point);
    Faults faults;
    const Sidecar first(flags(0, {1}));
    DiskNode node(flags(1, {}), "64MiB", Sidecar::Start::kNow, faults.command());
    DiskNode::store(Client(node.dir()), kKeys, kBlock);
    faults.arm(point, Fault::kCrash);
    EXPECT_EQ(flush(first).status, 3);
    node.restart();
    link(Client(first.dir()), ports_[1]);
    EXPECT_EQ(hits(first), 0);
    EXPECT_EQ(hits(node), 0);
  }
}

TEST_F(ClusterFlush, ADamagedLogIsNoReasonNotToStart) {
  Sidecar node(flags(0, {}));
  ASSERT_EQ(flush(node).status, 0);
  std::fstream(node.dir() + "/flushes").seekp(15).put('7');
  node.restart();
  EXPECT_TRUE(contains(node.process().err(), "flushes\" is damaged"));
}

// A run with a disk, a run without, and then the disk again.
class AbsentDisk : public testing::TestWithParam<bool> {
 protected:
  AbsentDisk() {
    Client client(node_.dir());
    for (const char* space : {"model/0", "kept"}) {
      check(client.use(space));
      DiskNode::store(client, {space}, kBlock);
    }
  }

  // Either the disk is out of reach meanwhile, or a reboot follows: each leaves one way for the removal to hold.
  void run_without_disk(const Words& more_flags, const Words& command) {
    const bool is_unmounted = GetParam();
    node_.stop();
    const Words with_disk = std::exchange(node_.flags, {"--size", "1MiB"});
    if (is_unmounted) {
      std::filesystem::rename(node_.disk(), node_.disk() + ".away");
      std::filesystem::remove_all(node_.dir());
    }
    node_.start(more_flags);
    ASSERT_EQ(kvctl(node_, command).status, 0);
    node_.stop(SIGKILL);
    if (is_unmounted) {
      ASSERT_EQ(run({program("kvsided"), "--dir", node_.dir(), "--free"}).status, 0);
      std::filesystem::rename(node_.disk() + ".away", node_.disk());
    } else {
      std::filesystem::remove_all(node_.dir());
    }
    node_.flags = with_disk;
    node_.start();
  }
  [[nodiscard]] bool has(const char* space) const { return kvctl(node_, {"-n", space, "get", space}).status == 0; }
  void expect_only_the_model_gone() {
    EXPECT_FALSE(has("model/0"));
    EXPECT_TRUE(has("kept"));
    EXPECT_TRUE(eventually([&] { return !is_in_files(node_, "model/0"); }));
    // The note has been used up.
    Client client(node_.dir());
    check(client.use("model/0"));
    DiskNode::store(client, {"model/0"}, kBlock);
    churn(node_, 64 * kKiB);
    node_.restart();
    EXPECT_TRUE(has("model/0"));
  }

  DiskNode node_;
};
INSTANTIATE_TEST_SUITE_P(Then, AbsentDisk, testing::Bool(),
                         [](const auto& info) { return info.param ? "Mounted" : "Rebooted"; });

TEST_P(AbsentDisk, KeepsAllIfNothingWasRemoved) {
  run_without_disk({}, {"ping"});
  EXPECT_TRUE(has("model/0") && has("kept"));
}

TEST_P(AbsentDisk, LosesWhatWasFlushed) {
  run_without_disk({}, {"-n", "model/0", "flush"});
  expect_only_the_model_gone();
}

TEST_P(AbsentDisk, LosesWhatWasRemoved) {
  run_without_disk({}, {"-n", "model/0", "rm", "model/0"});
  expect_only_the_model_gone();
}

TEST_P(AbsentDisk, LosesWhatWasCleared) {
  run_without_disk({}, {"clear", "model"});
  expect_only_the_model_gone();
}

TEST_P(AbsentDisk, LosesAllToAWipe) {
  run_without_disk({"--wipe"}, {"ping"});
  EXPECT_FALSE(has("model/0") || has("kept"));
  EXPECT_TRUE(eventually([&] { return !is_in_files(node_, "kept"); }));
}

TEST(Erasure, ARemovalTakesItsPayloadOutOfTheFilesAndLeavesItsNeighbours) {
  DiskNode node;
  Client client(node.dir());
  DiskNode::store(client, kKeys, kBlock);
  check(client.use("flushed"));
  DiskNode::store(client, {"other"}, kBlock);
  ASSERT_TRUE(is_in_files(node, "k1") && is_in_files(node, "other"));
  client.flush();
  check(client.use("default"));
  client.remove({"k1", "k2", "k7"});
  for (const char* key : {"k1", "k2", "k7", "other"}) EXPECT_FALSE(is_in_files(node, key)) << key;
  node.reboot();
  const Words left{"k0", "k3", "k4", "k5", "k6"};
  EXPECT_TRUE(holds_patterns(Client(node.dir()).lock(left), left, kBlock));
}

TEST(Erasure, AStartErasesPayloadThatHasNoEntry) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), kKeys, kBlock);
  node.stop();
  std::ofstream(disk_files(node.disk(), ".data").at(0), std::ios::app) << pattern("torn", kBlock);
  std::fstream(disk_files(node.disk(), ".keys").at(0)).seekp(3 * 128).write(std::string(128, '\0').data(), 128);
  ASSERT_TRUE(is_in_files(node, "torn") && is_in_files(node, "k2"));
  std::filesystem::remove_all(node.dir());
  node.start();
  EXPECT_TRUE(eventually([&] { return !is_in_files(node, "torn") && !is_in_files(node, "k2"); }));
  EXPECT_EQ(hits(node), kKeys.size() - 1);
}

class TravellingTtl : public testing::Test {
 protected:
  TravellingTtl() {
    check(kvs_set_ttl(owner_client_.get(), owner_client_.space(), kTtlSeconds));
    owner_client_.store(kKeys, kBlock);
    EXPECT_EQ(client_.lock(kKeys).hits(), kKeys.size());
  }

  static constexpr uint32_t kTtlSeconds = 3;
  std::array<Port, 3> ports_;
  Sidecar owner_{patient_peer_flags("1MiB", ports_[0], {})};
  DiskNode reader_{patient_peer_flags("1MiB", ports_[1], {ports_.data()})};
  Sidecar last_{patient_peer_flags("1MiB", ports_[2], {&ports_[1]})};
  Client owner_client_{owner_.dir()}, client_{reader_.dir()};
};

TEST_F(TravellingTtl, ACopyOfACopyExpiresAndTheNodesOwnObjectsStay) {
  const Client last(last_.dir());
  EXPECT_EQ(last.lock(kKeys).hits(), kKeys.size());
  DiskNode::store(client_, {"own"}, kBlock);
  EXPECT_EQ(client_.stat("disk_objects"), 1);
  reader_.restart();
  EXPECT_TRUE(eventually([&] { return client_.list() == Words{"own"} && last.list().empty(); }));
  EXPECT_EQ(last.stat("expirations"), kKeys.size());
}

TEST_F(TravellingTtl, UseAndAPinKeepACopy) {
  ASSERT_EQ(kvctl(reader_, {"pin", "k1"}).status, 0);
  EXPECT_TRUE(eventually([&] {
    return client_.lock({"k0"}, KVS_QUERY_LOCAL).hits() == 1 && client_.list() == Words{"k0", "k1"};
  }));
  ASSERT_EQ(kvctl(reader_, {"unpin", "k1"}).status, 0);
  EXPECT_TRUE(eventually([&] { return client_.list().empty(); }));
}

}  // namespace
}  // namespace kvside::test::removal

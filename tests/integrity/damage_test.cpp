// Bits that flip in an arena or on the way: whoever copies them notices, and only the bad copy goes.
#include <fstream>

#include "support/disk_node.h"
#include "support/queue_rows.h"
#include "support/transfer_pair.h"

namespace kvside::test::damage {
namespace {

constexpr size_t kBlock = 64 * kKiB;

kvs_status read_first(const Client& client, const Lease& lease) {
  std::string copy(lease.result().objects[0].size, '\0');
  void* const target = copy.data();
  return kvs_read(client.get(), lease.result().objects, 1, &target);
}

TEST(Damage, AReadDropsTheObjectAndTheNextPutMendsIt) {
  const Sidecar sidecar({"--size", "1MiB"});
  const Client client(sidecar.dir());
  const Words keys = numbered("k", 3);
  client.store(keys, kBlock);
  flip_bit(client, "k1");
  {
    const Lease lease = client.lock(keys);
    std::array<kvs_status, 3> statuses{};
    EXPECT_EQ(kvs_verify(client.get(), lease.result().objects, 3, statuses.data()), KVS_CORRUPT);
    EXPECT_EQ(statuses, (std::array{KVS_OK, KVS_CORRUPT, KVS_OK}));
    EXPECT_EQ(client.list(), (Words{"k0", "k2"}));
    client.store(keys, kBlock);
    // A second finder of the old copy does not cost the new one.
    EXPECT_EQ(kvs_verify(client.get(), lease.result().objects, 3, nullptr), KVS_CORRUPT);
  }
  EXPECT_TRUE(holds_patterns(client.lock(keys), keys, kBlock));
  EXPECT_EQ(client.stat("corrupt_objects"), 1);
  EXPECT_TRUE(contains(sidecar.process().err(), R"(dropped the object "k1" of "default")"));
  EXPECT_TRUE(settles(sidecar));
}

TEST(Damage, AFalseReportDropsNothing) {
  const Sidecar sidecar({"--size", "1MiB"});
  const Client client(sidecar.dir());
  client.store({"k"}, kBlock);
  const Lease lease = client.lock({"k"});
  kvs_object object = lease.result().objects[0];
  ++object.checksum;
  EXPECT_EQ(kvs_verify(client.get(), &object, 1, nullptr), KVS_CORRUPT);
  EXPECT_EQ(client.list(), Words{"k"});
  EXPECT_EQ(client.stat("corrupt_objects"), 0);
}

TEST(Damage, TheDisksCopyTakesThePlaceOfTheArenas) {
  const DiskNode node;
  const Client client(node.dir());
  DiskNode::store(client, {"k"}, kBlock);
  flip_bit(client, "k");
  EXPECT_EQ(read_first(client, client.lock({"k"})), KVS_CORRUPT);
  const Lease lease = client.lock({"k"});
  EXPECT_TRUE(holds_patterns(lease, {"k"}, kBlock));
  EXPECT_EQ(lease.result().disk_hits, 1);
}

TEST(Damage, TheDisksWriterKeepsNoDamagedObject) {
  DiskNode node({"--size", "1MiB"}, "64MiB", Sidecar::Start::kLater);
  const Words with_disk = std::exchange(node.flags, {"--size", "1MiB"});
  node.start();
  const Client client(node.dir());
  client.store({"good", "bad"}, kBlock);
  flip_bit(client, "bad");
  node.flags = with_disk;
  node.restart();
  EXPECT_TRUE(eventually([&] { return client.stat("corrupt_objects") == 1; }));
  EXPECT_EQ(client.list(), Words{"good"});
}

TEST(Damage, ATicketWithADamagedHeaderBecomesAnException) {
  const Port port, far_port;
  const Sidecar sidecar(patient_peer_flags("1MiB", port, {})), far(patient_peer_flags("1MiB", far_port, {}));
  const Client client(sidecar.dir()), far_client(far.dir());
  const Queue end(far_client, "end", {});
  for (const bool is_routed : {false, true}) {
    const Queue queue(client, is_routed ? "routed" : "here", {});
    const uint64_t id = queue.send({.header = "the first in an empty arena"});
    queue.send({.header = "whole"});
    std::fstream(sidecar.dir() + "/arena").put('T');
    if (is_routed) queue.bind(far_port.address() + "/end");
    EXPECT_EQ(drain(is_routed ? end : queue, 1), Words{"whole"});
    EXPECT_EQ(queue.outcome(id), KVS_TICKET_EXCEPTION);
    {
      const Delivery exception = Queue(client, queue.name() + KVS_EXCEPTIONS_SUFFIX).take();
      EXPECT_EQ(exception.header.size, 0);
      EXPECT_TRUE(contains(exception.cause, "header fails its checksum"));
      exception.ack();
    }
    ASSERT_TRUE(settles(sidecar));
  }
}

// The name lets tools/test-rdma run these too.
class TransferDamage : public TransferPair {
 protected:
  // One bit of an object of `there_` is wrong, far from the bytes that kSlice selects.
  TransferDamage() {
    there_.client.store({"k"}, kBlock);
    flip_bit(there_.client, "k");
  }

  void expect_dropped_there() const {
    EXPECT_TRUE(eventually([&] { return there_.client.stat("corrupt_objects") == 1; }));
    EXPECT_EQ(there_.client.list(), Words());
    EXPECT_TRUE(settles(there_.sidecar));
  }

  static constexpr kvs_slice kSlice{.size = 100};
};

TEST_F(TransferDamage, APullTellsTheOwnerWhichThenTakesAGoodCopy) {
  check(kvs_link(here_.client.get(), std::array{there_.address().c_str()}.data(), 1, 0, nullptr));
  check(kvs_link(there_.client.get(), std::array{here_.address().c_str()}.data(), 1, 0, nullptr));
  EXPECT_EQ(here_.client.lock({"k"}).result().shortfall, KVS_CORRUPT);
  expect_dropped_there();
  here_.client.store({"k"}, kBlock);
  EXPECT_TRUE(holds_patterns(there_.client.lock({"k"}), {"k"}, kBlock));
}

TEST_F(TransferDamage, APushOfTheObjectStoresNothing) {
  const Words keys{"k"};
  EXPECT_EQ(Task::push(there_.client, there_.client.query(views(keys)), here_.address()).status(), KVS_CORRUPT);
  EXPECT_EQ(here_.client.list(), Words());
  expect_dropped_there();
}

TEST_F(TransferDamage, ARangedReadChecksTheWholeObject) {
  const rig::Reservation room = here_.client.reserve({"copy"}, kSlice.size);
  const Part from{.peer = there_.address(), .keys = {"k"}, .slices = {kSlice}};
  EXPECT_TRUE(is_refused([&] { return Task::transfer(here_.client, from, {.id = room.id}); }, KVS_CORRUPT,
                         "fails its checksum"));
  expect_dropped_there();
}

TEST_F(TransferDamage, ALocalCopyWritesNothing) {
  {
    const Cache cache(there_.client, "pages", {1, 1, 1, kBlock});
    cache.fill("before");
    EXPECT_EQ(Task::transfer(there_.client, {.keys = {"k"}}, {.id = cache.id, .blocks = {0}}).status(), KVS_CORRUPT);
    EXPECT_TRUE(cache.bytes() == pattern("before", kBlock));
  }
  expect_dropped_there();
}

TEST_F(TransferDamage, APushIntoAReceiveNeverStarts) {
  const rig::Reservation room = here_.client.reserve({"copy"}, kBlock);
  const Task receive = Task::receive(here_.client, "r", {.id = room.id});
  const Part to{.peer = here_.address(), .receive = "r"};
  EXPECT_EQ(Task::transfer(there_.client, {.keys = {"k"}}, to).status(), KVS_CORRUPT);
  expect_dropped_there();
  there_.client.store({"k"}, kBlock);
  Task::transfer(there_.client, {.keys = {"k"}}, to).succeed();
  receive.succeed();
  EXPECT_TRUE(std::string_view(static_cast<const char*>(room.slots[0].data), kBlock) == pattern("k", kBlock));
}

TEST_F(TransferDamage, PagesThatChangeOnTheWayFailThePullAndTheReceive) {
  const Cache source(there_.client, "pages", {1, 1, 1, kBlock}), target(here_.client, "pages", source.layout);
  source.fill("pages");
  const Part into{.id = target.id, .blocks = {0}};
  // The owner has taken its checksum when it gets to that point, and sends the bytes afterwards.
  const auto flip_on_the_way = [&] {
    EXPECT_TRUE(there_.faults.await("serve.fragment"));
    source.data[7] ^= 1;
    there_.faults.disarm("serve.fragment");
  };
  const Part from{.peer = there_.address(), .cache = "pages", .blocks = {0}};
  there_.faults.arm("serve.fragment", Fault::kHang);
  const Task pull = Task::transfer(here_.client, from, into);
  flip_on_the_way();
  EXPECT_EQ(pull.statuses(), std::vector{KVS_CORRUPT});

  there_.faults.arm("serve.fragment", Fault::kHang);
  const Task receive = Task::receive(here_.client, "r", into);
  const Task push =
      Task::transfer(there_.client, {.id = source.id, .blocks = {0}}, {.peer = here_.address(), .receive = "r"});
  flip_on_the_way();
  EXPECT_EQ(receive.status(), KVS_CORRUPT);
  EXPECT_EQ(push.status(), KVS_CORRUPT);
  EXPECT_EQ(here_.client.stat("corrupt_pulls"), 2);
  Task::transfer(here_.client, from, into).succeed();
}

TEST(Damage, ACheckThatOutlastsThePeerTimeoutDoesNotFailTheTransfer) {
  const Port near_port, far_port;
  Faults faults;
  Words flags = peer_flags("1MiB", near_port, {});
  flags.insert(flags.end(), {"--peer-timeout", "2"});
  const Sidecar near(flags), far(peer_flags("1MiB", far_port, {}), Sidecar::Start::kNow, faults.command());
  const Client client(near.dir());
  Client(far.dir()).store({"k"}, kBlock);
  const rig::Reservation room = client.reserve({"copy"}, kBlock);
  faults.arm("verify.slice", Fault::kHang);
  faults.arm("peer.open", Fault::kFail, 0, INT64_MAX);
  const Task pull = Task::transfer(client, {.peer = far_port.address(), .keys = {"k"}}, {.id = room.id});
  ASSERT_TRUE(eventually([&] { return faults.fired("peer.open") > 3; }));
  faults.disarm("verify.slice");
  pull.succeed();
}

}  // namespace
}  // namespace kvside::test::damage

// Links, roles, pushes of objects and ranged reads, mostly as an operator meets them in kvctl.
#include <nlohmann/json.hpp>

#include "sidecar/loop/config.h"
#include "sidecar/peers/read_request.h"
#include "support/bare_engine.h"
#include "support/transfer_pair.h"

namespace kvside::test {
namespace {

class TransferLinkTest : public TransferPair {
 protected:
  TransferLinkTest() { there_.client.store({"k", "l"}, 5000); }

  [[nodiscard]] Outcome ctl(const Words& arguments) const { return kvctl(here_.sidecar, arguments); }
  [[nodiscard]] nlohmann::json peers() const { return report(here_.sidecar, "peers").at("peers"); }
  void link() const { ASSERT_EQ(ctl({"link", there_.address()}).status, 0); }
};

TEST_F(TransferLinkTest, LinkReportsEachAddressAndKeepsTheLiveOne) {
  const Port dead;
  const Outcome linked = ctl({"link", dead.address(), there_.address()});
  EXPECT_EQ(linked.status, 3);
  EXPECT_EQ(linked.out, dead.address() + "\tpeer failed\n" + there_.address() + "\tok\n");
  EXPECT_TRUE(contains(linked.err, dead.address()));
  EXPECT_EQ(here_.client.read("k"), pattern("k", 5000));
  ASSERT_TRUE(eventually([&] { return peers().size() == 1; })) << peers();
  const nlohmann::json row = peers().at(0);
  EXPECT_EQ(row.at("state"), "up");
  EXPECT_EQ(row.at("role"), "both");
  EXPECT_EQ(row.at("incarnation"), report(there_.sidecar, "stats").at("incarnation"));
  EXPECT_EQ(row.at("bytes_pulled"), 5000);

  EXPECT_EQ(json_of(ctl({"--json", "unlink", there_.address()})).at("peers").at(0).at("status"), "ok");
  EXPECT_TRUE(peers().empty());
  EXPECT_FALSE(here_.client.read("l"));
  EXPECT_EQ(ctl({"unlink", there_.address()}).out, there_.address() + "\tnot found\n");
  link();
  EXPECT_TRUE(here_.client.read("l"));
}

TEST_F(TransferLinkTest, LinkRefusesBadInputAndGivesUpOnASilentPeer) {
  EXPECT_TRUE(fails(ctl({"link", there_.address(), "127.0.0.1"}), 2, "127.0.0.1"));
  Words many(KVS_LINKS_MAX + 2, there_.address());
  many[0] = "link";
  EXPECT_TRUE(contains(ctl(many).err, "limit of 512 links"));
  EXPECT_TRUE(fails(kvctl(Sidecar({"--size", "1MiB"}), {"link", there_.address()}), 2, "--listen"));

  there_.sidecar.process().freeze();
  const char* const address = there_.address().c_str();
  kvs_status status = KVS_OK;
  EXPECT_EQ(kvs_link(here_.client.get(), &address, 1, 50, &status), KVS_TIMEOUT);
  EXPECT_EQ(status, KVS_TIMEOUT);
  EXPECT_TRUE(eventually([&] { return peers().empty(); }));
}

TEST_F(TransferLinkTest, UnlinkDrainsUnlessItIsForced) {
  const Cache near(here_.client, "pool", {2, 1, 1, 100}), far(there_.client, "pool", near.layout);
  const char* const address = there_.address().c_str();
  for (const bool force : {false, true}) {
    const std::string name = force ? "forced" : "drained";
    const Task in = Task::receive(there_.client, name, {.id = far.id, .blocks = {0}});
    const Task out = Task::transfer(here_.client, {.id = near.id, .blocks = {0}}, {.peer = address, .receive = name},
                                    KVS_TRANSFER_STREAMED);
    out.ready(1);
    ASSERT_EQ(in.wait(1).final_count, 1);
    EXPECT_EQ(kvs_unlink(here_.client.get(), &address, 1, 0, 20, nullptr), KVS_TIMEOUT);
    EXPECT_EQ(peers().at(0).at("use"), "draining");
    if (force) {
      EXPECT_EQ(ctl({"unlink", "--force", address}).status, 0);
    }
    out.ready(2);
    EXPECT_EQ(out.status(), force ? KVS_PEER_FAILED : KVS_OK);
    EXPECT_EQ(in.status(), force ? KVS_PEER_FAILED : KVS_OK);
    EXPECT_TRUE(eventually([&] { return peers().empty(); }));
  }
}

TEST_F(TransferLinkTest, UnlinkingOneNameOfAPeerSparesTheOther) {
  const Cache near(here_.client, "pool", {2, 1, 1, 100}), far(there_.client, "pool", near.layout);
  // The same address, as inet_aton() also reads it.
  const std::string alias = "127.1" + there_.address().substr(there_.address().find(':'));
  ASSERT_EQ(ctl({"link", there_.address(), alias}).status, 0);
  const Task in = Task::receive(here_.client, "request", {.id = near.id, .blocks = {0}});
  const Task out = Task::transfer(there_.client, {.id = far.id, .blocks = {0}},
                                  {.peer = here_.address(), .receive = "request"}, KVS_TRANSFER_STREAMED);
  out.ready(1);
  ASSERT_EQ(in.wait(1).final_count, 1);
  EXPECT_EQ(ctl({"unlink", "--force", alias}).status, 0);
  out.ready(2);
  EXPECT_EQ(in.status(), KVS_OK);
}

TEST_F(TransferLinkTest, PushStoresAtThePeerAndReportsEachKey) {
  const Outcome pushed = kvctl(there_.sidecar, {"push", "k", "missing", "l", "--to", here_.address()});
  EXPECT_EQ(pushed.status, 1) << pushed.err;
  EXPECT_EQ(pushed.out, "k\tok\nmissing\tnot found\nl\tok\n");
  EXPECT_TRUE(holds_patterns(here_.client.lock({"k", "l"}, KVS_QUERY_LOCAL), {"k", "l"}, 5000));
  EXPECT_EQ(kvctl(there_.sidecar, {"push", "k", "--to", here_.address()}).status, 0);
  EXPECT_EQ(here_.sidecar.stat("bytes_pulled"), 10000);

  const Port dead;
  EXPECT_EQ(ctl({"push", "k", "--to", dead.address()}).status, 3);
  EXPECT_TRUE(fails(ctl({"push", "k"}), 2, "--to"));
  there_.client.store({"large"}, 5 * kMiB);
  {
    const Cache full(here_.client, "full", {1, 1, 4, kMiB});
    EXPECT_EQ(kvctl(there_.sidecar, {"push", "large", "--to", here_.address()}).out, "large\tno room\n");
  }
  EXPECT_TRUE(settles(here_.sidecar));
  EXPECT_TRUE(settles(there_.sidecar));
}

TEST_F(TransferLinkTest, GetMovesOnlyItsRangeAndRefusesOnePastTheEnd) {
  link();
  here_.client.store({"own"}, 5000);
  for (const char* key : {"k", "own"}) {
    EXPECT_EQ(ctl({"get", key, "--range", "4900:100"}).out, pattern(key, 5000).substr(4900));
    for (const char* range : {"4900:101", "5000:1", "0:8MiB", "1:1PiB"}) {
      EXPECT_TRUE(fails(ctl({"get", key, "--range", range}), 2, "past the end")) << range;
    }
  }
  EXPECT_EQ(here_.sidecar.stat("bytes_pulled"), 100);
  EXPECT_EQ(here_.client.list(), Words{"own"});
  EXPECT_TRUE(fails(ctl({"get", "missing", "--range", "0:1"}), 1, "miss"));
  for (const char* range : {"5", "5:0", ":5", "-1:5", "1:2:3"}) {
    EXPECT_TRUE(fails(ctl({"get", "k", std::string("--range=") + range}), 2, "OFFSET:LENGTH")) << range;
  }
  EXPECT_TRUE(settles(here_.sidecar));
}

TEST_F(TransferLinkTest, RolesAreSwitchedLiveAndEnforcedAtBothEnds) {
  link();
  const Cache near(here_.client, "pool", {1, 1, 1, 5000});
  const Words key{"k"};
  const std::vector<kvs_bytes> names = views(key);
  const auto pull = [&] {
    return Task::transfer(here_.client, {.peer = there_.address(), .keys = key}, {.id = near.id, .blocks = {0}});
  };
  const auto push = [&] { return Task::push(there_.client, there_.client.query(names), here_.address()); };
  for (const auto& [node, role] : {std::pair(&here_, "prefill"), std::pair(&there_, "decode")}) {
    EXPECT_EQ(kvctl(node->sidecar, {"role", role}).status, 0);
    EXPECT_EQ(kvctl(node->sidecar, {"role"}).out, role + std::string("\n"));
    EXPECT_TRUE(is_refused(pull, KVS_DENIED, role));
    EXPECT_TRUE(is_refused(push, KVS_DENIED, role));
    check(kvs_set_role(node->client.get(), "both"));
  }
  check(kvs_set_role(here_.client.get(), "decode"));
  check(kvs_set_role(there_.client.get(), "Prefill"));
  pull().succeed();
  push().succeed();
  EXPECT_EQ(peers().at(0).at("role"), "prefill");
  EXPECT_TRUE(fails(ctl({"role", "encode"}), 2, "prefill, decode or both"));
}

TEST_F(TransferLinkTest, APeerGetsNoByteOutsideItsLease) {
  const Cache far(there_.client, "pool", {4, 1, 2, 64});
  far.fill("far");
  constexpr uint64_t kPeer = 77, kOpened = 1, kLocked = 2;
  Wire wire("tcp://" + there_.address());
  const std::string side =
      encode(Side{.space = "default", .cache = "pool", .blocks = {1}, .first_layer = 1, .layer_count = 2});
  ASSERT_EQ(wire.ask({.verb = "open", .id = kOpened, .session = kPeer, .timeout_ms = 60000, .source = side}).layers, 2);
  ASSERT_EQ(wire.ask({.verb = "lock",
                      .id = kLocked,
                      .session = kPeer,
                      .namespaces = {as_bytes("default")},
                      .keys = {as_bytes("k")}})
                .count,
            1);

  const payload::Door door{{"127.0.0.1", Address::parse(there_.address()).port}};
  std::string arena(8 * kKiB, '\0');
  payload::Engine engine(
      engine_settings(arena, rig::rdma_device() != nullptr ? payload::Transport::kRdma : payload::Transport::kTcp));
  uint64_t transfers = 0;
  const auto read = [&](const ReadRequest& voucher, uint64_t size) {
    std::ranges::fill(arena, '\0');
    engine.read(++transfers, 1, door, voucher.pack(), {{0, size}}, {.checksums = false});
    end_of_read(engine);
    return arena.substr(0, arena.find_last_not_of('\0') + 1);
  };
  EXPECT_EQ(read({{kPeer, kOpened}, {1}, {2, 1}}, 64), far.page(2, 0, 1));
  EXPECT_EQ(read({{kPeer, kOpened}, {2}, {2, 1}}, 64), "");
  EXPECT_EQ(read({{kPeer, kOpened}, {2}, {3, 1}}, 64), "");
  EXPECT_EQ(read({{kPeer, kOpened}, {0}, {2, 2}}, 128), "");
  EXPECT_EQ(read({{kPeer, kLocked}, {1}}, 5000), "");
  EXPECT_EQ(read({{kPeer + 1, kOpened}, {1}, {2, 1}}, 64), "");
  wire.ask({.verb = "unlock", .session = kPeer, .target = kOpened});
  EXPECT_EQ(read({{kPeer, kOpened}, {1}, {2, 1}}, 64), "");
  EXPECT_EQ(there_.sidecar.stat("bytes_served"), 64);
}

}  // namespace
}  // namespace kvside::test

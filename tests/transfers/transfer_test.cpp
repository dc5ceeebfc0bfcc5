// Caches, transfers and tasks: what they do, what they refuse, and what a death or a freeze does to them.
#include <poll.h>

#include <nlohmann/json.hpp>

#include "support/transfer_pair.h"

namespace kvside::test {
namespace {

using Statuses = std::vector<kvs_status>;

class TransferTest : public TransferPair {
 protected:
  // A layer of four blocks has several fragments, and is a step of its own.
  static constexpr Layout kLayout{4, 2, 6, 80 * kKiB};

  TransferTest() {
    far_.fill("far");
    near_.fill("near");
  }

  [[nodiscard]] Part far_part() const { return {.peer = there_.address(), .cache = "pool", .blocks = from_}; }
  [[nodiscard]] Part near_part() const { return {.id = near_.id, .blocks = to_}; }
  [[nodiscard]] Task pull(uint64_t timeout_ms = 0) const {
    return Task::transfer(here_.client, far_part(), near_part(), 0, timeout_ms);
  }
  [[nodiscard]] Task receive() const { return Task::receive(here_.client, "request", near_part()); }
  [[nodiscard]] Task push(uint32_t flags = 0, Part to = {}) const {
    to.peer = here_.address();
    to.receive = "request";
    return Task::transfer(there_.client, {.id = far_.id, .blocks = from_}, to, flags);
  }
  [[nodiscard]] bool has_layer(size_t layer) const { return same_pages(far_, from_, near_, to_, layer); }
  [[nodiscard]] bool is_untouched() const { return near_.bytes() == pattern("near", kLayout.bytes()); }

  const Blocks from_{5, 0, 1, 3}, to_{1, 2, 4, 0};
  Cache far_{there_.client, "pool", kLayout}, near_{here_.client, "pool", kLayout};
};

TEST_F(TransferTest, ALayerLeavesWhenItIsReadyAndNotBefore) {
  const Task in = receive(), out = push(KVS_TRANSFER_STREAMED);
  for (size_t layer = 0; layer < kLayout.layers; ++layer) {
    EXPECT_EQ(in.wait(0).final_count, layer);
    // Had it left early, it would have other bytes.
    const std::string computed = pattern(std::to_string(layer), kLayout.offset(1, 0, 0));
    computed.copy(far_.data + kLayout.offset(layer, 0, 0), computed.size());
    out.ready(layer + 1);
    EXPECT_EQ(in.wait(layer + 1).statuses[layer], KVS_OK);
    EXPECT_TRUE(has_layer(layer));
  }
  EXPECT_EQ(out.statuses(), Statuses(4, KVS_OK));
  EXPECT_EQ(kvs_ready(here_.client.get(), 999, 1), KVS_NOT_FOUND);
}

TEST_F(TransferTest, TwoShardsFillOneReceiveAndNoByteComesTwice) {
  const uint64_t half = kLayout.block_bytes / 2;
  const auto push_half = [&](uint64_t offset) {
    return Task::transfer(there_.client, {.id = far_.id, .blocks = from_, .slices = {{offset, half}}},
                          {.peer = here_.address(), .receive = "request", .slices = {{offset, half}}});
  };
  const Task in = receive();
  push_half(half).succeed();
  EXPECT_EQ(in.wait(0).final_count, 0);
  EXPECT_TRUE(is_refused([&] { return push_half(1); }, KVS_EXISTS, "an earlier push"));
  push_half(0).succeed();
  in.succeed();
  for (size_t layer = 0; layer < kLayout.layers; ++layer) EXPECT_TRUE(has_layer(layer));
}

TEST_F(TransferTest, APushTakesTheSlicesOfTheIndicesThatItNames) {
  const Task in =
      Task::receive(here_.client, "request", {.id = near_.id, .blocks = {4, 1}, .slices = {{0, 64}, {64, 64}}});
  for (const uint32_t block : {1, 4}) {
    Task::transfer(there_.client, {.id = far_.id, .blocks = {block}, .slices = {{0, 64}}},
                   {.peer = here_.address(), .receive = "request", .blocks = {block}})
        .succeed();
  }
  in.succeed();
  EXPECT_EQ(near_.page(3, 1, 1).substr(64, 64), far_.page(3, 1, 1).substr(0, 64));
}

TEST_F(TransferTest, AReceiveOutlivesAFlushAndKeepsItsLayout) {
  check(here_.client.use("default", "bf16"));
  here_.client.flush();
  const Task in = receive();
  Client other(there_.sidecar.dir());
  check(other.use("default", "fp8"));
  const Part from{.cache = "pool", .blocks = from_}, to{.peer = here_.address(), .receive = "request"};
  EXPECT_TRUE(
      is_refused([&] { return Task::transfer(other, from, to); }, KVS_LAYOUT_MISMATCH, "\"bf16\", not \"fp8\""));
  push().succeed();
  in.succeed();
}

TEST_F(TransferTest, APushLandsOnlyWhereAReceiveIsOpen) {
  EXPECT_TRUE(is_refused([&] { return push(); }, KVS_NOT_FOUND, "no receive \"request\" is open"));
  {
    const Task in = receive();
    EXPECT_TRUE(is_refused([&] { return receive(); }, KVS_EXISTS, "open already"));
    EXPECT_TRUE(is_refused([&] { return push(0, {.blocks = {1, 2, 3, 0}}); }, KVS_INVALID, "index 3, at position 2"));
    EXPECT_TRUE(is_refused([&] { return push(0, {.first_layer = 4}); }, KVS_INVALID, "layers 0 to 3"));
    there_.client.store({"large"}, kMiB);
    const Part runs{.keys = {"large"}, .slices = {{0, 1, KVS_RANGES_MAX + 1, 2}}};
    EXPECT_TRUE(
        is_refused([&] { return Task::transfer(there_.client, runs, {.peer = here_.address(), .receive = "request"}); },
                   KVS_LIMIT, "262145 ranges"));
    EXPECT_EQ(in.wait(0).status, KVS_RUNNING);
  }
  EXPECT_TRUE(is_refused([&] { return push(); }, KVS_NOT_FOUND, "no receive"));
  EXPECT_TRUE(is_untouched());
}

TEST_F(TransferTest, EverythingIsCheckedBeforeAByteMoves) {
  const auto refuses = [&](const std::function<void(Part&, Part&)>& spoil, kvs_status status, const char* cause) {
    Part from = far_part(), to = near_part();
    spoil(from, to);
    EXPECT_TRUE(is_refused([&] { return Task::transfer(here_.client, from, to); }, status, cause));
  };
  refuses([](Part& from, Part&) { from.blocks[3] = 6; }, KVS_INVALID,
          "block 6, at position 3, and its cache has blocks 0 to 5");
  refuses([](Part&, Part& to) { to.blocks[1] = 70; }, KVS_INVALID, "the destination names block 70");
  refuses([](Part&, Part& to) { to.blocks[3] = 2; }, KVS_INVALID, "index 2 twice");
  refuses([](Part&, Part& to) { to.blocks.pop_back(); }, KVS_INVALID, "4 pieces and the destination 3");
  refuses([](Part&, Part& to) { to.blocks.clear(); }, KVS_INVALID, "needs a list of blocks");
  refuses([](Part&, Part& to) { to.blocks.resize(KVS_KEYS_MAX + 1); }, KVS_LIMIT, "65537 pieces");
  refuses([](Part& from, Part&) { from.layer_count = 5; }, KVS_INVALID, "layer 4, and its cache has layers 0 to 3");
  refuses([](Part& from, Part&) { from.first_layer = 1; }, KVS_LAYOUT_MISMATCH, "3 layers of 2 tensors");
  refuses([](Part& from, Part&) { from.slices = {{1, 81920}}; }, KVS_INVALID, "past the end of its 81920 bytes");
  refuses([](Part& from, Part&) { from.slices = {{0, 2, UINT64_MAX, UINT64_MAX}}; }, KVS_INVALID, "past the end");
  refuses([](Part& from, Part&) { from.slices = {{0, 100}}; }, KVS_INVALID, "100 bytes in each tensor at the source");
  refuses([](Part& from, Part&) { from.slices.resize(2); }, KVS_INVALID, "2 slices for 4 pieces");
  refuses([](Part& from, Part&) { from.cache = "other"; }, KVS_NOT_FOUND, "no cache \"other\"");
  refuses([](Part& from, Part&) { from.keys = {"k"}; }, KVS_INVALID, "exactly one of");
  refuses([](Part& from, Part&) { from.peer = "nowhere"; }, KVS_INVALID, "nowhere");
  refuses([](Part& from, Part&) { from.peer.clear(); }, KVS_INVALID, "bytes in common");
  refuses([](Part&, Part& to) { to.id = 12345; }, KVS_NOT_FOUND, "12345");
  EXPECT_TRUE(is_untouched());
  EXPECT_EQ(there_.sidecar.stat("bytes_served"), 0);
}

TEST_F(TransferTest, ACacheHasOneOwnerAndIsNeverEvicted) {
  const auto create = [&](const char* name, Layout layout) {
    return status_of([&] { Cache(here_.client, name, layout); });
  };
  EXPECT_EQ(create("pool", {1, 1, 1, 1}), KVS_EXISTS);
  EXPECT_EQ(create("large", {1, 1, 5, kMiB}), KVS_NO_ROOM);
  EXPECT_EQ(create("vast", {KVS_LAYERS_MAX, KVS_TENSORS_MAX, UINT32_MAX, uint64_t{1} << 44U}), KVS_NO_ROOM);
  EXPECT_EQ(create("empty", {1, 1, 0, 1}), KVS_INVALID);
  churn(here_.sidecar, 100 * kKiB);
  here_.sidecar.restart();
  churn(here_.sidecar, 100 * kKiB);
  EXPECT_TRUE(is_untouched());
  EXPECT_EQ(json_of(kvctl(here_.sidecar, {"--json", "caches"})).at("caches").at(0).at("block_bytes"),
            kLayout.block_bytes);
  Task::transfer(there_.client, {.peer = here_.address(), .cache = "pool", .blocks = to_},
                 {.id = far_.id, .blocks = from_})
      .succeed();
  EXPECT_TRUE(has_layer(3));

  Process engine([&] {
    const Client client(here_.sidecar.dir());
    const Cache own(client, "engine", {1, 1, 1, 1});
    return pause();
  });
  ASSERT_TRUE(eventually([&] { return here_.sidecar.stat("caches") == 2; }));
  engine.stop(SIGKILL);
  EXPECT_EQ(create("engine", {1, 1, 1, 1}), KVS_OK);
}

TEST_F(TransferTest, RangedReadsHaveAStatusEachAndMoveOnlyTheirRanges) {
  there_.client.store({"a", "c"}, 1000);
  const rig::Reservation slots = here_.client.reserve({"x", "y", "z"}, 10);
  const Task task = Task::transfer(
      here_.client, {.peer = there_.address(), .keys = {"a", "b", "c"}, .slices = {{5, 10}, {0, 10}, {990}}},
      {.id = slots.id});
  EXPECT_EQ(task.statuses(), (Statuses{KVS_OK, KVS_NOT_FOUND, KVS_OK}));
  EXPECT_EQ(there_.sidecar.stat("bytes_served"), 20);
  check(kvs_commit(here_.client.get(), slots.id, nullptr));
  EXPECT_EQ(here_.client.read("x"), pattern("a", 1000).substr(5, 10));
  EXPECT_EQ(here_.client.read("z"), pattern("c", 1000).substr(990));
}

TEST_F(TransferTest, AGatherBecomesAnObjectButNotWhileItIsWritten) {
  there_.client.store({"a", "b"}, 300);
  const rig::Reservation early = here_.client.reserve({"early"}, 600), slot = here_.client.reserve({"ab"}, 600);
  const Task open = Task::receive(here_.client, "early", {.id = early.id});
  EXPECT_EQ(kvs_commit(here_.client.get(), early.id, nullptr), KVS_INVALID);
  EXPECT_FALSE(here_.client.read("early"));

  const Task in = Task::receive(here_.client, "ab", {.id = slot.id});
  const Words keys{"b", "a"};
  const std::vector<kvs_bytes> names = views(keys);
  const kvs_side from{.struct_size = sizeof from, .space = there_.client.space(), .keys = names.data(), .key_count = 2};
  const kvs_side to{.struct_size = sizeof to, .peer = here_.address().c_str(), .space = from.space, .receive = "ab"};
  EXPECT_EQ(kvs_transfer(there_.client.get(), &from, &to, nullptr, nullptr), KVS_OK) << kvs_last_error();
  in.succeed();
  check(kvs_commit(here_.client.get(), slot.id, nullptr));
  EXPECT_EQ(here_.client.read("ab"), pattern("b", 300) + pattern("a", 300));
  EXPECT_EQ(kvs_transfer(there_.client.get(), &from, &to, nullptr, nullptr), KVS_NOT_FOUND);
  EXPECT_TRUE(contains(kvs_last_error(), "no receive"));
}

TEST_F(TransferTest, TasksCanBePolledAwaitedAndCancelled) {
  kvs_client* const client = here_.client.get();
  const Task idle = Task::receive(here_.client, "idle", {.id = near_.id, .blocks = {3}});
  const Task late = Task::receive(here_.client, "late", {.id = near_.id, .blocks = {5}}, 1);
  EXPECT_TRUE(contains(late.wait().cause, "waiting for a push to \"late\""));
  pollfd event{.events = POLLIN};
  check(kvs_event_fd(client, &event.fd));
  EXPECT_EQ(poll(&event, 1, 0), 0);

  const Task busy = pull();
  const std::array ids{idle.id(), busy.id(), late.id()};
  Statuses statuses(3);
  EXPECT_EQ(kvs_wait(client, ids.data(), 2, 1, UINT32_MAX, nullptr), KVS_OK);
  EXPECT_EQ(kvs_wait(client, ids.data(), 3, KVS_ALL, 0, statuses.data()), KVS_RUNNING);
  EXPECT_EQ(statuses, (Statuses{KVS_RUNNING, KVS_OK, KVS_TIMEOUT}));
  std::array<kvs_id, 3> changed{};
  size_t count = 0;
  check(kvs_changed(client, changed.data(), changed.size(), &count));
  EXPECT_EQ(poll(&event, 1, 0), 1);
  EXPECT_EQ(changed, (std::array<kvs_id, 3>{busy.id()}));

  check(kvs_cancel(client, idle.id()));
  EXPECT_EQ(kvs_wait(client, ids.data(), 3, KVS_ALL, UINT32_MAX, nullptr), KVS_OK);
  EXPECT_EQ(kvs_finish(client, idle.id()), KVS_CANCELLED);
  EXPECT_EQ(kvs_finish(client, idle.id()), KVS_NOT_FOUND);
}

TEST_F(TransferTest, APeerKilledInMidStreamLeavesTheLayersThatCame) {
  const Task in = receive(), out = push(KVS_TRANSFER_STREAMED);
  out.ready(2);
  ASSERT_EQ(in.wait(2).final_count, 2);
  there_.sidecar.stop(SIGKILL);
  EXPECT_EQ(in.statuses(), (Statuses{KVS_OK, KVS_OK, KVS_PEER_FAILED, KVS_PEER_FAILED}));
  EXPECT_TRUE(has_layer(0) && has_layer(1));
  EXPECT_EQ(out.status(), KVS_STALE);

  there_.sidecar.start();
  EXPECT_TRUE(eventually([&] { return pull().status() == KVS_OK; }));
  EXPECT_TRUE(has_layer(3));
}

TEST_F(TransferTest, APeerKilledInMidPullFailsTheRest) {
  there_.faults.arm("serve.asked", Fault::kCrash, 2);
  const Statuses statuses = pull().statuses();
  EXPECT_GE(std::ranges::count(statuses, KVS_PEER_FAILED), 2);
  for (size_t layer = 0; layer < statuses.size(); ++layer) EXPECT_TRUE(statuses[layer] != KVS_OK || has_layer(layer));
  there_.sidecar.restart();
}

TEST_F(TransferTest, AReceiverKilledInMidPushIsNoSuccess) {
  here_.faults.arm("transfer.landed", Fault::kCrash, 1);
  const Task in = receive();
  EXPECT_EQ(push().status(), KVS_PEER_FAILED);
  EXPECT_EQ(in.status(), KVS_STALE);
  here_.sidecar.restart();
}

TEST_F(TransferTest, ASenderThatGivesUpFailsTheReceive) {
  const Task in = receive();
  {
    const Task out = push(KVS_TRANSFER_STREAMED);
    out.ready(1);
    ASSERT_EQ(in.wait(1).final_count, 1);
  }
  EXPECT_EQ(in.statuses(), (Statuses{KVS_OK, KVS_PEER_FAILED, KVS_PEER_FAILED, KVS_PEER_FAILED}));
}

TEST_F(TransferTest, NoByteLandsAfterATaskHasEnded) {
  pull().succeed();
  there_.faults.arm("serve.asked", Fault::kFreeze, 1);
  const Task task = pull();
  ASSERT_TRUE(there_.faults.await("serve.asked"));
  there_.sidecar.process().await_stop();
  EXPECT_EQ(kvs_finish(here_.client.get(), task.id()), KVS_CANCELLED);
  near_.fill("near");
  there_.sidecar.process().thaw();
  // This pull comes behind whatever the peer still had to send.
  const Cache other(here_.client, "other", {4, 2, 1, kLayout.block_bytes});
  EXPECT_TRUE(eventually([&] {
    const Part block{.peer = there_.address(), .cache = "pool", .blocks = {0}};
    return status_of([&] { Task::transfer(here_.client, block, {.id = other.id, .blocks = {0}}).succeed(); }) == KVS_OK;
  }));
  EXPECT_TRUE(is_untouched());
}

TEST_F(TransferTest, ATaskRunsForAsLongAsAStoppedSidecarCouldStartIt) {
  const Client hasty(here_.sidecar.dir(), 1500);
  const Cache own(hasty, "own", kLayout);
  here_.sidecar.process().freeze();
  const Task task = Task::transfer(hasty, far_part(), {.id = own.id, .blocks = to_});
  EXPECT_EQ(kvs_finish(hasty.get(), task.id()), KVS_RUNNING);
  here_.sidecar.process().thaw();
  EXPECT_TRUE(task.status() == KVS_TIMEOUT || task.status() == KVS_OK) << task.wait().cause;
  EXPECT_TRUE(eventually([&] { return here_.sidecar.stat("tasks") == 0; }));
}

}  // namespace
}  // namespace kvside::test

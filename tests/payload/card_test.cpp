// UCX's cards and workers in one process, over shared memory.
#include "ucx/card.h"

#include <future>

#include "support/harness.h"

namespace kvside::test::cards {
namespace {

struct Side {
  explicit Side(std::string bytes, Millis stall = Millis(60'000))
      : arena(std::move(bytes)), card({.is_rdma = false}, stall) {
    card.start(arena, [](const std::string& error) { EXPECT_EQ(error, ""); });
  }

  uint64_t connect_to(Side& owner) {
    const std::shared_ptr<const ucx::Key> key = owner.card.lend_key();
    ucx::Join join;
    const uint64_t rail = card.connect(*key, join);
    owner.card.accept(key, join);
    return rail;
  }

  // Reads the whole of the other arena.
  bool read(uint64_t rail) {
    std::promise<bool> has_worked;
    card.read(rail, {{0, arena.data(), arena.size()}}, [&](bool result) { has_worked.set_value(result); });
    return has_worked.get_future().get();
  }

  std::string arena;
  ucx::Card card;
};

TEST(UcxCard, OutlivesAPeerThatLeavesBeforeEitherEndHasConnected) {
  Side stays(pattern("stays", 64 * kKiB)), comes(std::string(64 * kKiB, '\0'));
  auto leaves = std::make_unique<Side>(pattern("leaves", 64 * kKiB));
  ASSERT_TRUE(eventually([&] { return stays.card.is_ready() && comes.card.is_ready() && leaves->card.is_ready(); }));
  const std::shared_ptr<const ucx::Key> key = stays.card.lend_key(), stale_key = leaves->card.lend_key();
  ucx::Join join;
  leaves->card.connect(*key, join);
  leaves.reset();

  stays.card.accept(key, join);
  EXPECT_FALSE(stays.read(stays.card.connect(*stale_key, join)));

  ASSERT_TRUE(comes.read(comes.connect_to(stays)));
  EXPECT_TRUE(comes.arena == pattern("stays", 64 * kKiB));
}

TEST(UcxCard, AClosedRailEndsItsReadsThoughTheOwnersQueueStaysFull) {
  const std::string bytes = pattern("owner", 64 * kKiB);
  std::atomic<bool> has_stopped = false, may_go_on = false, has_failed = false;
  Side stops(bytes), serves(bytes), reader(std::string(bytes.size(), '\0'), Millis(100));
  ASSERT_TRUE(eventually([&] { return stops.card.is_ready() && serves.card.is_ready() && reader.card.is_ready(); }));
  uint64_t rail = 0;
  ASSERT_TRUE(eventually([&] { return reader.read(rail = reader.connect_to(stops)); }));

  // This holds up the card's thread, since a probe of no rail fails at once.
  stops.card.probe(0, [&](bool /*has_worked*/) {
    has_stopped = true;
    may_go_on.wait(false);
  });
  EXPECT_TRUE(eventually([&] { return has_stopped.load(); }));
  std::vector<ucx::Get> gets;
  for (uint64_t offset = 0; offset < bytes.size(); offset += 128) gets.push_back({offset, &reader.arena[offset], 128});
  reader.card.read(rail, gets, [&](bool has_worked) { has_failed = !has_worked; });
  // A card has issued a read by the time that it has ended two later ones in turn.
  for (int turn = 0; turn < 2; ++turn) EXPECT_FALSE(reader.read(0));
  reader.card.close(rail);
  EXPECT_TRUE(eventually([&] { return has_failed.load(); }));

  may_go_on = true;
  may_go_on.notify_one();
  std::ranges::fill(reader.arena, '\0');
  EXPECT_TRUE(eventually([&] { return reader.read(reader.connect_to(serves)); }));
  EXPECT_TRUE(reader.arena == bytes);
}

TEST(UcxWorker, IsNotJammedWhileItsBacklogMoves) {
  std::string arena(64 * kKiB, 'x');
  ucx::Context context({.is_rdma = false}, Millis(1000)), other({.is_rdma = false}, Millis(1000));
  other.register_arena(arena);
  ucx::Worker reader(context), owner(other);
  reader.connect(1, {reinterpret_cast<uintptr_t>(arena.data()), owner.address(), other.packed_rkey()});
  owner.connect(1, {.worker_address = reader.address()});
  char byte = 0;
  std::deque<ucx::Operation> gets;
  const auto get = [&] { gets.push_back(reader.get(1, 0, &byte, 1)); };
  const auto ends = [&](size_t index) {
    return eventually([&] { return owner.progress(), reader.progress(), gets.at(index).status() == UCS_OK; });
  };
  get();
  ASSERT_TRUE(ends(0));

  while (gets.size() < 512) get();
  for (int turn = 0; turn < 2000; ++turn) ASSERT_FALSE(reader.arm());
  EXPECT_TRUE(reader.is_jammed(Millis(0)));
  ASSERT_TRUE(ends(1));
  EXPECT_FALSE(reader.arm());
  EXPECT_FALSE(reader.is_jammed(Millis(0)));
  EXPECT_TRUE(ends(gets.size() - 1));
}

}  // namespace
}  // namespace kvside::test::cards

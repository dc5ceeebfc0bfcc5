// UCX's cards in one process, over shared memory.
#include "ucx/card.h"

#include <future>

#include "support/harness.h"

namespace kvside::test::cards {
namespace {

struct Side {
  explicit Side(std::string bytes) : arena(std::move(bytes)) {
    card.start(arena, [](const std::string& error) { EXPECT_EQ(error, ""); });
  }

  // Reads the whole of the other arena.
  bool read(uint64_t rail) {
    std::promise<bool> has_worked;
    card.read(rail, {{0, arena.data(), arena.size()}}, [&](bool result) { has_worked.set_value(result); });
    return has_worked.get_future().get();
  }

  std::string arena;
  ucx::Card card{{.is_rdma = false}, Millis(60'000)};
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

  const uint64_t rail = comes.card.connect(*key, join);
  stays.card.accept(key, join);
  ASSERT_TRUE(comes.read(rail));
  EXPECT_TRUE(comes.arena == pattern("stays", 64 * kKiB));
}

}  // namespace
}  // namespace kvside::test::cards

// What stays where sizes are mixed, and where a chain is longer than its room.
#include <kvside_sharing.h>

#include <deque>

#include "support/bare_store.h"
#include "support/disk_node.h"

namespace kvside::test::placement {
namespace {

// Three models share 64 GiB, with no memory under it. Each turn of a conversation locks its prefix, and adds 400 MiB.
class MixedModels {
 public:
  static constexpr uint64_t kArena = uint64_t{64} << 30U, kTurnBytes = 400 * kMiB;
  static constexpr size_t kModels = 3;
  using Sizes = std::array<uint64_t, kModels>;

  explicit MixedModels(const Sizes& sizes) : sizes_(sizes) {}

  // Holds a tenth of the arena for good, as stretches of 64 MiB at random places.
  void hold_a_tenth() {
    const NamespaceId space = store_->namespaces.open("held", "");
    const Words keys = numbered("k", kArena / (64 * kMiB));
    store_.put(space, keys, 64 * kMiB);
    Words held;
    std::ranges::sample(keys, std::back_inserter(held), static_cast<int>(keys.size() / 10), random_);
    store_->lock({2, 1}, {.spaces = {&space, 1}, .keys = views(held), .each = true}, 0);
  }

  std::array<double, kModels> hit_ratios(size_t turns) {
    std::array<double, kModels> hit{}, asked{};
    std::array<std::vector<size_t>, kModels> lengths;  // In turns, of each conversation.
    for (size_t turn = 0; turn < turns; ++turn) {
      const size_t model = turn % kModels;
      std::vector<size_t>& all = lengths[model];
      size_t number = all.size() - std::min<size_t>(all.size(), random_() % 40);
      if (number == all.size() || all[number] == 3) number = all.size(), all.push_back(0);
      const size_t each = kTurnBytes / sizes_[model];
      asked[model] += static_cast<double>(all[number] * each);
      hit[model] += static_cast<double>(serve(model, numbered(fmt::format("{}.", number), ++all[number] * each)));
    }
    std::ranges::transform(hit, asked, hit.begin(), std::divides());
    return hit;
  }

  size_t refused = 0;

 private:
  size_t serve(size_t model, const Words& keys) {
    const NamespaceId space = store_->namespaces.open(std::to_string(model), "");
    const std::vector<kvs_bytes> all = views(keys);
    const std::vector<Slot>& entries = store_->lock({1, 1}, {.spaces = {&space, 1}, .keys = all}, 0).entries;
    const size_t hits = std::ranges::find(entries, kNoSlot) - entries.begin(), rest = keys.size() - hits;
    const std::string parent = hits != 0 ? keys[hits - 1] : "";
    store_->reserve({1, 2}, {space, std::span(all).last(rest), std::vector(rest, sizes_[model]), parent}, 0);
    refused += std::ranges::count(store_->commit({1, 2}, std::vector<uint64_t>(rest)), KVS_NO_ROOM);
    store_->release({1, 1});
    while (store_->holds.unpin_slice()) continue;
    return hits;
  }

  Sizes sizes_;
  BareStore store_{kArena, 1U << 21U, EvictionPolicy::kLru};
  std::mt19937_64 random_{1};
};

TEST(Placement, ModelsOfAnySizesHitAsWithEqualOnesThoughATenthIsHeld) {
  MixedModels equal({20 * kMiB, 20 * kMiB, 20 * kMiB}), mixed({40 * kKiB, 20 * kMiB, 400 * kMiB});
  equal.hold_a_tenth();
  mixed.hold_a_tenth();
  const auto wanted = equal.hit_ratios(600), got = mixed.hit_ratios(600);
  for (size_t model = 0; model < MixedModels::kModels; ++model) {
    EXPECT_LT(wanted[model], 0.95);
    EXPECT_GE(got[model], 0.95 * wanted[model]) << model;
  }
  EXPECT_EQ(mixed.refused, 0);
}

constexpr size_t kBlock = 8 * kKiB, kFits = 128, kBatch = 8;

// Saves the prompt as a chunked prefill does, once for each rank, and returns how much of it the worst rank then hits.
size_t hits_after_saving(const std::deque<Client>& ranks, size_t blocks, bool awaits_disk = false) {
  const Words keys = numbered("block", blocks);
  for (size_t first = 0; first < blocks; first += kBatch) {
    const Words batch(keys.data() + first, keys.data() + first + kBatch);
    Words values;
    for (const std::string& key : batch) values.push_back(pattern(key, kBlock));
    for (const Client& rank : ranks) {
      const kvs_status status = rank.put(batch, values, first != 0 ? keys[first - 1] : "");
      EXPECT_TRUE(status == KVS_OK || status == KVS_NO_ROOM) << status;
      if (awaits_disk) DiskNode::await_writes(rank);
    }
  }
  size_t hits = blocks;
  for (const Client& rank : ranks) hits = std::min(hits, rank.lookup(keys));
  return hits;
}

std::deque<Client> ranks_on(const Sidecar& sidecar, size_t count) {
  std::deque<Client> ranks;
  for (size_t rank = 0; rank < count; ++rank) check(ranks.emplace_back(sidecar.dir()).use(fmt::format("rank{}", rank)));
  return ranks;
}

// As an engine does before it computes, which tells the sidecar that these are the ranks of one model.
void lock_together(const Sidecar& sidecar, const Words& ranks) {
  const Client client(sidecar.dir());
  std::vector<kvs_namespace*> spaces(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank)
    check(kvs_open_namespace(client.get(), ranks[rank].c_str(), nullptr, &spaces[rank]));
  const std::array keys{as_bytes("block0")};
  kvs_query query = client.query(keys);
  query.spaces = spaces.data();
  query.space_count = spaces.size();
  kvs_id lease = 0;
  check(kvs_lock(client.get(), &query, &lease));
  for (kvs_namespace* space : spaces) kvs_close_namespace(space);
}

TEST(Placement, ATenantAtItsQuotaDoesNotCutAnotherModelsPrompt) {
  const Sidecar sidecar({"--size", "1MiB", "--eviction", "lru"});
  churn(sidecar, kBlock);
  const std::deque<Client> models = ranks_on(sidecar, 2);
  check(kvs_set_quota(models[0].get(), models[0].space(), 2 * kBatch * kBlock));
  hits_after_saving(models, 80);
  EXPECT_EQ(models[1].lookup(numbered("block", 80)), 80);
}

TEST(Placement, AnOrphanGoesFirstUntilItsChainIsWholeAgain) {
  for (const bool is_mended : {false, true}) {
    const Sidecar sidecar({"--size", "1MiB", "--eviction", "lru"});
    const Client client(sidecar.dir());
    const Words start = numbered("block", 8), rest = numbered("block", 8, 8), all = numbered("block", 16);
    client.store(start, kBlock);
    client.store(numbered("filler", kFits), kBlock);
    client.remove(client.list());
    client.store(numbered("cold", kFits - 16), kBlock);
    client.store(rest, kBlock, start.back());
    client.store(is_mended ? all : numbered("other", 8), kBlock);
    client.store(numbered("new", 8), kBlock);
    EXPECT_EQ(client.lookup(rest, KVS_QUERY_EACH), is_mended ? 8 : 0);
  }
}

class LongChain : public testing::TestWithParam<size_t> {};
INSTANTIATE_TEST_SUITE_P(Placement, LongChain, testing::Values(160, 384));

TEST_P(LongChain, KeepsWhatTheArenaHoldsOfItsStart) {
  for (const size_t count : {1, 2}) {
    const Sidecar sidecar({"--size", "1MiB"});
    lock_together(sidecar, numbered("rank", count));
    EXPECT_GE(hits_after_saving(ranks_on(sidecar, count), GetParam()), kFits / count - 2 * kBatch) << count;
  }
}

// Thousands of keys are lost between two batches of one rank, and none of them may hide where that rank was cut.
TEST(Placement, EightRanksKeepTheStartOfALongPromptThatTheySaveInLargeBatches) {
  constexpr size_t kRanks = 8, kChunk = 512, kChunksFit = 12, kChunks = 4 * kChunksFit;
  const Words keys = numbered("block", kChunks * kChunk);
  const std::vector<kvs_bytes> all = views(keys);
  std::mt19937_64 random(1);
  for (size_t round = 0; round < 6; ++round) {
    BareStore store(kRanks * kChunk * kChunksFit * kBlock + random() % (kRanks * kChunk) * kBlock, 1U << 16U);
    std::vector<NamespaceId> spaces;
    for (const std::string& rank : numbered("rank", kRanks)) {
      spaces.push_back(store->namespaces.open(rank, ""));
      store->namespaces.usage(namespace_slot(spaces.back())).first_rank = spaces.front();
    }
    // The ranks save in any order, and one may be up to `lead` chunks ahead of another.
    const size_t lead = 1 + round % 3;
    for (std::array<size_t, kRanks> saved{}; std::ranges::min(saved) < kChunks;) {
      const size_t rank = random() % kRanks;
      if (saved[rank] == std::min(kChunks, std::ranges::min(saved) + lead)) continue;
      const size_t first = saved[rank]++ * kChunk;
      const std::string parent = first != 0 ? keys[first - 1] : "";
      store->reserve({1, 1}, {spaces[rank], std::span(all).subspan(first, kChunk), std::vector(kChunk, kBlock), parent},
                     0);
      store->commit({1, 1}, std::vector<uint64_t>(kChunk));
      while (store->holds.unpin_slice()) continue;
    }
    EXPECT_GE(count_hits(store->find({.spaces = spaces, .keys = all}), kRanks), (kChunksFit - 1 - lead) * kChunk)
        << round;
  }
}

TEST_P(LongChain, KeepsWhatTheQuotaHoldsOfItsStart) {
  const Sidecar sidecar({"--size", "4MiB"});
  const std::deque<Client> ranks = ranks_on(sidecar, 1);
  check(kvs_set_quota(ranks[0].get(), ranks[0].space(), kFits * kBlock));
  EXPECT_GE(hits_after_saving(ranks, GetParam()), kFits - kBatch);
}

TEST_P(LongChain, KeepsItsStartInMemoryAndAllOfItWithADisk) {
  const DiskNode node;
  const std::deque<Client> ranks = ranks_on(node, 1);
  EXPECT_GE(hits_after_saving(ranks, GetParam(), true), kFits - 2 * kBatch);
  for (const std::string& key : numbered("block", GetParam()))
    ASSERT_EQ(ranks[0].read(key), pattern(key, kBlock)) << key;
}

TEST(Zones, TwoWritersGetRoomOnTheirOwnNodesAlsoInAFullArena) {
  constexpr uint64_t kObject = 4096, kObjects = 8192, kBytes = kObjects * kObject;
  BareStore store(kBytes, 2 * kObjects);
  store.restart(kBytes, {}, {{3, 5}, kBytes / 2});
  const std::array spaces{store->namespaces.open("a", ""), store->namespaces.open("b", "")};
  std::mt19937_64 random(1);
  uint64_t stored = 0, near = 0;
  const auto put = [&](size_t writer, uint64_t numa_node) {
    const rig::Words keys = rig::numbered(std::to_string(random()), 1 + random() % 32);
    store->place_near(spaces.at(writer), numa_node);
    store.put(spaces.at(writer), keys, kObject);
    for (const std::string& key : keys)
      near += store->objects[store->find(spaces.at(writer), key)].offset / (kBytes / 2) == writer ? 1 : 0;
    stored += keys.size();
  };
  for (size_t turn = 0; turn < 360; ++turn) put(turn % 2, turn % 2 == 0 ? 3 : 5);
  EXPECT_EQ(near, stored);
  while (stored < 10 * kObjects) {
    const size_t writer = random() % 2;
    put(writer, writer == 0 ? 3 : 5);
  }
  EXPECT_GT(near, stored * 8 / 10);
  EXPECT_LE(store->objects.bytes_free(), kBytes / 64 + kObject);

  // One writer alone gets the whole arena, and so does one object.
  store->objects.flush(spaces[1]);
  while (store->objects.sweep()) continue;
  while (stored < 12 * kObjects) put(0, 3);
  EXPECT_LE(store->objects.bytes_free(), kBytes / 64 + kObject);
  store.put(spaces[0], {"whole"}, kBytes);
  EXPECT_NE(store->find(spaces[0], "whole"), kNoSlot);
}

}  // namespace
}  // namespace kvside::test::placement

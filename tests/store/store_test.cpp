// The store's bounds: on its tables, on what a put evicts, and on the work of one turn.
#include <gtest/gtest.h>

#include "support/bare_store.h"

namespace kvside::test {
namespace {

using rig::numbered;

TEST(Store, AFlushMissesAtOnceAndRemovesAFewObjectsATurn) {
  constexpr size_t kObjects = 1U << 17U, kBatch = 4096;
  BareStore store(kObjects * 64, kObjects);
  const NamespaceId space = store->namespaces.open("big", "");
  for (size_t first = 0; first < kObjects; first += kBatch) store.put(space, numbered("k", kBatch, first), 64);
  store->objects.flush(space);
  EXPECT_EQ(store->find(store->namespaces.open("big", ""), "k0"), kNoSlot);
  for (uint64_t left = kObjects; left != 0; left = store->objects.totals().objects) {
    ASSERT_EQ(store->objects.totals().objects, left);
    const bool has_more = store->objects.sweep();
    ASSERT_LE(left - store->objects.totals().objects, 256);
    ASSERT_EQ(has_more, store->objects.totals().objects != 0);
  }
  EXPECT_EQ(store->objects.bytes_free(), kObjects * 64);
}

TEST(Store, FindsAHoleThatASmallerOneOfItsClassHides) {
  constexpr uint64_t kLarge = 4096 + 128, kSmall = 4096;
  BareStore store(kLarge + 64 + kSmall, 8);
  const NamespaceId space = store->namespaces.open("n", "");
  store.reserve({1, 1}, space, {"large"}, kLarge);
  store.reserve({1, 2}, space, {"between"}, 64);
  store.reserve({1, 3}, space, {"small"}, kSmall);
  store->release({1, 1});
  store->release({1, 3});
  EXPECT_NE(store.reserve({1, 4}, space, {"again"}, kLarge).entries.back(), kNoSlot);
}

TEST(Store, ReachingMaxObjectsEvicts) {
  BareStore store(1U << 20U, 10);
  const NamespaceId space = store->namespaces.open("n", "");
  for (const std::string& key : numbered("k", 30)) store.put(space, {key}, 1);
  EXPECT_EQ(store->objects.totals().objects, 10);
  EXPECT_EQ(store->objects.totals().evictions, 20);
  EXPECT_NE(store->find(space, "k29"), kNoSlot);
}

TEST(Store, BoundsTheHoldsOfOneSession) {
  BareStore store(4096, 8);
  const NamespaceId space = store->namespaces.open("n", "");
  const Query nothing{{&space, 1}};
  for (uint64_t id = 1; id <= kHoldsPerOwnerMax; ++id) store->lock({1, id}, nothing, 0);
  const HoldId more{1, kHoldsPerOwnerMax + 1};
  EXPECT_EQ(status_of([&] { store->lock(more, nothing, 0); }), KVS_LIMIT);
  EXPECT_EQ(status_of([&] { store.reserve(more, space, {"k"}, 64); }), KVS_LIMIT);
  EXPECT_EQ(store->objects.bytes_free(), 4096);
  EXPECT_EQ(status_of([&] { store->lock({2, 1}, nothing, 0); }), KVS_OK);
  store->release({1, 1});
  EXPECT_EQ(status_of([&] { store->lock(more, nothing, 0); }), KVS_OK);
}

TEST(Store, BoundsTheEntriesOfAllHolds) {
  BareStore store(4096, 8);
  const std::vector spaces(KVS_OBJECTS_MAX / KVS_KEYS_MAX, store->namespaces.open("n", ""));
  const std::vector keys(KVS_KEYS_MAX, as_bytes("k"));
  const auto lock = [&](uint64_t id) { return status_of([&] { store->lock({1, id}, {spaces, keys}, 0); }); };
  constexpr uint64_t kFitting = (kHoldRecordsMax - 1) / (KVS_OBJECTS_MAX / HoldRecord::kEntries + 1);
  for (uint64_t id = 1; id <= kFitting; ++id) ASSERT_EQ(lock(id), KVS_OK);
  EXPECT_EQ(lock(kFitting + 1), KVS_LIMIT);
  store->release({1, 1});
  EXPECT_EQ(lock(kFitting + 1), KVS_OK);
}

TEST(Store, BoundsTheNamespacesThatHoldObjects) {
  BareStore store(kNamespacesMax * 64, kNamespacesMax);
  const auto fill = [&](const std::string& name) {
    return status_of([&] { store.put(store->namespaces.open(name, ""), {"k"}, 64); });
  };
  // Those that were only opened give way.
  for (const std::string& name : numbered("empty", kNamespacesMax + 10)) store->namespaces.open(name, "");
  for (const std::string& name : numbered("full", kNamespacesMax - 1)) ASSERT_EQ(fill(name), KVS_OK);
  EXPECT_EQ(fill("one more"), KVS_LIMIT);
  store->objects.flush(store->namespaces.open("full0", ""));
  while (store->objects.sweep()) ASSERT_EQ(store->objects.totals().evictions, 0);
  EXPECT_EQ(fill("one more"), KVS_OK);
}

}  // namespace
}  // namespace kvside::test

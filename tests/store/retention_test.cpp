// Retain, release and invalidate, on a real sidecar.
#include <kvside_sharing.h>

#include <nlohmann/json.hpp>

#include "support/disk_node.h"

namespace kvside::test {
namespace {

constexpr size_t kTurnBytes = 16 * kKiB;
const Words kChat = numbered("chat", 8);

kvs_status retain(const Client& client, const std::string& name, const Words& keys, uint32_t seconds = 3600,
                  size_t* retained = nullptr) {
  return kvs_retain(client.get(), client.space(), name.c_str(), views(keys).data(), keys.size(), seconds, retained);
}

size_t release(const Client& client, const char* name, const Words& keys = {}) {
  size_t released = 0;
  check(kvs_release(client.get(), client.space(), name, views(keys).data(), keys.size(), &released));
  return released;
}

class Retention : public testing::Test {
 protected:
  Sidecar node_{{"--size", "1MiB"}};
  Client client_{node_.dir()};
};

TEST_F(Retention, OutlastsOtherTrafficUntilItsTimeIsUp) {
  client_.store({"chat0", "chat1"}, kTurnBytes);
  size_t retained = 0;
  ASSERT_EQ(retain(client_, "long", kChat, 3600, &retained), KVS_OK);
  EXPECT_EQ(retained, 2);
  ASSERT_EQ(retain(client_, "long", {}, 1), KVS_OK);
  ASSERT_EQ(retain(client_, "short", {"brief", "chat0"}, 1), KVS_OK);
  client_.store(kChat, kTurnBytes);
  client_.store({"brief"}, kTurnBytes);
  ASSERT_TRUE(eventually([&] { return node_.stat("retentions") == 1; }));
  for (int arenas = 0; arenas < 5; ++arenas) churn(node_, kTurnBytes);
  EXPECT_EQ(client_.list(), kChat);
  EXPECT_EQ(node_.stat("bytes_retained"), kChat.size() * kTurnBytes);
  EXPECT_EQ(release(client_, "long"), kChat.size());
  EXPECT_EQ(release(client_, "long"), 0);
  EXPECT_TRUE(settles(node_));
}

TEST_F(Retention, WhatIsReleasedGoesFirstButForWhatOthersBuildOnOrKeep) {
  const Words older = numbered("older", 32);
  client_.store(older, kTurnBytes);
  client_.store({"system"}, kTurnBytes);
  client_.store({"another"}, kTurnBytes, "system");
  client_.store(kChat, kTurnBytes, "system");
  client_.store({"unretained", "end"}, kTurnBytes);
  Words all = kChat;
  all.insert(all.begin(), "system");
  check(retain(client_, "chat", all));
  check(retain(client_, "friend", {"chat0"}));
  for (int hits = 0; hits < 3; ++hits) ASSERT_EQ(client_.lock(all).hits(), all.size());
  release(client_, "chat", {"unretained", "end"});
  // 20 places are free.
  client_.store(numbered("new", 20 + 7 + 2), kTurnBytes);
  EXPECT_EQ(client_.lookup(all, KVS_QUERY_EACH), 2);
  EXPECT_EQ(client_.lookup({"system", "chat0", "another"}), 3);
  EXPECT_EQ(client_.lookup({"unretained", "end"}, KVS_QUERY_EACH), 0);
  EXPECT_EQ(client_.lookup(older), older.size());
}

TEST_F(Retention, IsBoundedForEachNamespaceAndForTheNode) {
  const Words keys = numbered("key", 20);
  for (const auto& [space, wanted] : {std::pair{"a", 16}, {"b", 16}, {"c", 0}}) {
    check(client_.use(space));
    client_.store(keys, kTurnBytes);
    size_t retained = 0;
    EXPECT_EQ(retain(client_, "greedy", keys, 3600, &retained), KVS_LIMIT);
    EXPECT_EQ(retained, wanted);
  }
  EXPECT_EQ(node_.stat("retention_refusals"), 28);

  check(client_.use("names"));
  for (const std::string& name : numbered("name", KVS_RETENTIONS_MAX)) ASSERT_EQ(retain(client_, name, {"k"}), KVS_OK);
  EXPECT_EQ(retain(client_, "one more", {"k"}), KVS_LIMIT);
  EXPECT_EQ(retain(client_, "", {"k"}), KVS_INVALID);
  EXPECT_EQ(retain(client_, std::string(257, 'n'), {"k"}), KVS_LIMIT);
  EXPECT_EQ(retain(client_, "name0", {"k"}, 0), KVS_INVALID);
  EXPECT_EQ(retain(client_, "name0", {"k"}, KVS_RETAIN_SECONDS_MAX + 1), KVS_LIMIT);
}

TEST_F(Retention, MovesAsideForALargeObject) {
  const Words keys = numbered("key", 64);
  client_.store(keys, kTurnBytes, "", KVS_BATCH_UNCHAINED);
  Words spread;
  for (size_t key = 0; key < keys.size(); key += 4) spread.push_back(keys[key]);
  check(retain(client_, "spread", spread));
  client_.store({"large"}, 700 * kKiB);
  EXPECT_TRUE(holds_patterns(client_.lock(spread), spread, kTurnBytes));
  EXPECT_EQ(release(client_, "spread"), spread.size());
  EXPECT_TRUE(settles(node_));
}

TEST_F(Retention, KeepsNothingThatIsRemovedOrFlushed) {
  client_.store(kChat, kTurnBytes);
  check(retain(client_, "chat", kChat));
  client_.remove({"chat7"});
  EXPECT_EQ(node_.stat("bytes_free"), kMiB - 7 * kTurnBytes);
  client_.store({"chat7"}, kTurnBytes);
  EXPECT_EQ(node_.stat("bytes_retained"), 8 * kTurnBytes);
  client_.flush();
  EXPECT_TRUE(settles(node_));
  EXPECT_EQ(node_.stat("bytes_free"), kMiB);
  EXPECT_EQ(node_.stat("retentions"), 0);
}

TEST(RetentionAtSize, TakesManySlices) {
  const Sidecar node({"--size", "1GiB"});
  const Client client(node.dir());
  const Words keys = numbered("key", 20'000);
  client.store(keys, 64);
  for (const char* name : {"first", "second"}) check(retain(client, name, keys));
  EXPECT_EQ(release(client, "first"), keys.size());
  EXPECT_EQ(node.stat("bytes_retained"), 64 * keys.size());
  size_t removed = 0;
  check(kvs_invalidate(client.get(), client.space(), "second", nullptr, 0, &removed));
  EXPECT_EQ(removed, keys.size());
  EXPECT_TRUE(settles(node));
}

TEST(RetentionCommands, InvalidateCoversTheDisk) {
  DiskNode node;
  DiskNode::store(Client(node.dir()), {"a", "b", "c", "d"}, kKiB);
  node.reboot();
  EXPECT_EQ(json_of(kvctl(node, {"--json", "retain", "chat", "a", "b", "--seconds", "600"})).at("retained"), 0);
  EXPECT_EQ(kvctl(node, {"get", "a"}).status, 0);
  EXPECT_EQ(report(node, "namespaces").at("namespaces").at(0).at("bytes_retained"), kKiB);
  EXPECT_EQ(json_of(kvctl(node, {"--json", "invalidate", "chat", "c"})).at("removed"), 3);
  EXPECT_EQ(json_of(kvctl(node, {"--json", "release", "chat"})).at("released"), 0);
  EXPECT_EQ(Client(node.dir()).list(), Words{"d"});
  EXPECT_TRUE(fails(kvctl(node, {"retain", "chat", "a", "--seconds", "0"}), 2, "--seconds"));
}

}  // namespace
}  // namespace kvside::test

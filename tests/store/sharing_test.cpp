// Quotas, times to live, priorities and pins: in the store, and through a real sidecar.
#include <kvside_sharing.h>

#include <nlohmann/json.hpp>
#include <random>

#include "support/bare_store.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

class SharedStore : public testing::Test {
 protected:
  static constexpr uint64_t kUnit = 4096, kUnits = 256, kStartMs = 1'000'000;

  NamespaceId open(const std::string& name) { return store_->namespaces.open(name, ""); }
  void put(const std::string& name, size_t count, uint64_t size = kUnit) {
    for (size_t i = 0; i < count; ++i) store_.put(open(name), {std::to_string(++last_key_)}, size);
  }
  uint64_t count(const std::string& name) { return store_->namespaces.usage(namespace_slot(open(name))).objects; }
  void set_quota(const std::string& name, uint64_t units) {
    store_->objects.set_term(name, Term::kQuotaUnits, units * kUnit / kExtentAlignment);
  }
  void set_priority(const std::string& name, Priority priority) {
    store_->objects.set_term(name, Term::kPriority, static_cast<uint64_t>(priority));
  }
  uint64_t settle(uint64_t now_ms = kStartMs) {
    uint64_t due_ms = now_ms;
    while (due_ms == now_ms) due_ms = store_->objects.enforce(now_ms);
    return due_ms;
  }

  BareStore store_{kUnits * kUnit, kUnits};
  size_t last_key_ = 0;
};

TEST_F(SharedStore, ATenantTakesNothingOfANeighbourWhateverItsSizesAndWhereverTheyLie) {
  std::mt19937_64 random(1);
  set_quota("tenant", kUnits / 4);
  for (size_t i = 0; i < kUnits / 4; ++i) {
    put("neighbour", 3);
    put("tenant", 1);
  }
  for (size_t i = 0; i < 5000; ++i) put("tenant", 1, random() % (size_t{2} << random() % 16));
  put("tenant", 1000, 1);
  EXPECT_EQ(count("neighbour"), kUnits / 4 * 3);
  EXPECT_EQ(count("tenant"), kUnits / 4);
}

TEST_F(SharedStore, ATenantBelowItsQuotaGetsRoomFromANeighbourThatFillsTheArena) {
  put("neighbour", kUnits);
  set_quota("tenant", kUnits / 4);
  store_.put(open("tenant"), numbered("k", kUnits), kUnit);
  EXPECT_EQ(count("tenant"), kUnits / 4);
  EXPECT_EQ(count("neighbour"), kUnits / 4 * 3);
}

TEST_F(SharedStore, ALowerQuotaIsReachedAFewObjectsATurn) {
  put("neighbour", 10);
  put("tenant", kUnits - 10);
  set_quota("tenant", 5);
  EXPECT_EQ(store_->objects.enforce(kStartMs), kStartMs);
  EXPECT_GT(count("tenant"), 100);
  EXPECT_EQ(settle(), UINT64_MAX);
  EXPECT_EQ(count("tenant"), 5);
  EXPECT_EQ(count("neighbour"), 10);
}

TEST_F(SharedStore, TheChainOfAnIdleNamespaceGoesWhicheverHasTheTerms) {
  set_quota("tenant", kUnits);
  for (const auto& [idle, busy] : {std::pair{"tenant", "neighbour"}, {"neighbour", "tenant"}}) {
    const Words chain = numbered("link", kUnits * 3 / 4);
    const std::vector sizes(chain.size(), kUnit);
    store_->commit(store_->reserve({1, 1}, {open(idle), views(chain), sizes}, 0).id(), sizes);
    ASSERT_GE(count(idle), chain.size());
    put(busy, 20 * kUnits);
    EXPECT_LT(count(idle), kUnits / 4) << idle;
  }
}

TEST_F(SharedStore, OfTwoNamespacesWithLikeTrafficTheWeightierGetsMoreRoom) {
  store_->objects.set_term("costly", Term::kWeightPercent, 400);
  store_.restart(kUnits * kUnit);
  std::mt19937_64 random(1);
  for (size_t i = 0; i < 3000; ++i) {
    for (const char* name : {"costly", "cheap"}) {
      const NamespaceId space = open(name);
      const Words keys{std::to_string(random() % (2 + random() % (2 * kUnits)))};
      store_->lock({1, 1}, {.spaces = {&space, 1}, .keys = views(keys)}, 0);
      store_->release({1, 1});
      store_.put(space, keys, kUnit);
    }
  }
  EXPECT_GT(count("costly"), 2 * count("cheap"));
  EXPECT_GT(count("cheap"), 0);
}

TEST_F(SharedStore, AWeightThatWasNeverWrittenOrIsDamagedIsNone) {
  set_quota("tenant", kUnits);
  for (const uint64_t stored : {uint64_t{0}, uint64_t{400}, pack_count(KVS_WEIGHT_PERCENT_MAX + 1)}) {
    store_.records().tenants[1].weight = stored;
    store_.restart(kUnits * kUnit);
    const Tenant& tenant = store_->namespaces.tenants[1];
    EXPECT_EQ(tenant.weight_percent(), 100);
    EXPECT_EQ(tenant.quota_bytes(), kUnits * kUnit);
  }
}

TEST_F(SharedStore, TheLowestPriorityGoesFirstHoweverOld) {
  for (const char* name : {"high", "normal", "low"}) put(name, 80);
  set_priority("high", Priority::kHigh);
  set_priority("low", Priority::kLow);
  settle();
  put("low", 1000);
  EXPECT_EQ(count("high") + count("normal"), 160);
  store_.restart(kUnits * kUnit);
  put("normal", 96);
  EXPECT_EQ(count("low"), 0);
  EXPECT_EQ(count("normal"), 176);
  put("normal", 1000);
  EXPECT_EQ(count("high"), 80);
  set_priority("high", Priority::kNormal);
  settle();
  put("normal", 5000);
  EXPECT_LT(count("high"), 80);
}

TEST_F(SharedStore, AnObjectExpiresAfterItsLastUseAlsoAcrossARestartAndAClockThatIsSetBack) {
  store_->objects.set_term("n", Term::kTtlSeconds, 10);
  store_.put(open("n"), {"idle", "used", "peeked"}, 1);
  EXPECT_EQ(settle(kStartMs - 500), kStartMs + 10'000);
  for (const std::string key : {"used", "peeked"}) {
    const NamespaceId space = open("n");
    store_->release(store_->lock({1, 1}, {{&space, 1}, views({key}), false, key == "peeked"}, 0).id());
  }
  settle(kStartMs + 5000);
  store_.restart(kUnits * kUnit);
  settle(kStartMs + 9999);
  EXPECT_EQ(count("n"), 3);
  EXPECT_EQ(settle(kStartMs + 10'000), kStartMs + 15'000);
  EXPECT_EQ(count("n"), 1);
  EXPECT_EQ(settle(5000), 15'000);
  EXPECT_EQ(settle(15'000), UINT64_MAX);
  EXPECT_EQ(count("n"), 0);
}

TEST_F(SharedStore, ManyTenantsShareTheArenaAndTheirNumberIsBounded) {
  const Words names = numbered("tenant", KVS_TENANTS_MAX);
  for (const std::string& name : names) set_quota(name, 8);
  for (const std::string& name : names) {
    put(name, 4);
    ASSERT_GT(count(name), 0);
  }
  EXPECT_EQ(status_of([&] { set_quota("one more", 1); }), KVS_LIMIT);
  set_quota(names.back(), 0);
  settle();
  const uint64_t left = count(names.back());
  set_quota("one more", 1);
  store_.put(open("one more"), {"too large"}, 2 * kUnit);
  EXPECT_EQ(count("one more"), 0);
  EXPECT_EQ(count(names.back()), left);
}

TEST_F(SharedStore, ATenantRecordWithAFlippedBitIsDropped) {
  set_quota("n", 1);
  store_.records().tenants[1].terms[0] ^= 1U << 20U;
  store_.restart(kUnits * kUnit);
  EXPECT_EQ(store_.records().damaged, 1);
  put("n", 2);
  EXPECT_EQ(count("n"), 2);
}

class Sharing : public testing::Test {
 protected:
  Outcome as_tenant(Words words) {
    words.insert(words.begin(), {"--json", "-n", "tenant"});
    return kvctl(sidecar_, words);
  }
  nlohmann::json row() {
    const nlohmann::json rows = report(sidecar_, "namespaces").at("namespaces");
    for (const auto& each : rows) {
      if (each.at("name") == "tenant") return each;
    }
    return nullptr;
  }
  void SetUp() override { check(tenant_.use("tenant")); }

  Sidecar sidecar_{{"--size", "4MiB"}};
  Client neighbour_{sidecar_.dir()}, tenant_{sidecar_.dir()};
};

TEST_F(Sharing, ATenantThatWritesTenArenasUnderAQuotaOfAQuarterEvictsNothingOfANeighbours) {
  const Words theirs = numbered("theirs", 48);
  neighbour_.store(theirs, 64 * kKiB);
  json_of(as_tenant({"quota", "1MiB"}));
  std::mt19937_64 random(1);
  for (size_t written = 0, turn = 0; written < 40 * kMiB; ++turn) {
    const size_t size = 1 + random() % (128 * kKiB);
    tenant_.store(numbered("mine", 2, 2 * turn), size);
    written += 2 * size;
    if (turn == 100) sidecar_.restart();
    if (turn == 200) tenant_.flush();
  }
  EXPECT_TRUE(holds_patterns(neighbour_.lock(theirs), theirs, 64 * kKiB));
  EXPECT_GT(row().at("bytes_used"), kMiB / 2);
  EXPECT_LE(row().at("bytes_used"), kMiB);
}

TEST_F(Sharing, ATenantWhoseOwnAreHeldGetsNoRoomEvenAfterAFlush) {
  check(kvs_set_quota(tenant_.get(), tenant_.space(), kMiB));
  tenant_.store({"held"}, kMiB);
  Lease lease = tenant_.lock({"held"});
  tenant_.flush();
  EXPECT_EQ(tenant_.put({"more"}, {"v"}), KVS_NO_ROOM);
  EXPECT_TRUE(contains(kvs_last_error(), "quota"));
  check(lease.unlock());
  EXPECT_EQ(tenant_.put({"more"}, {"v"}), KVS_OK);
}

TEST_F(Sharing, TermsAndPinsOutliveAKillAndAreReported) {
  tenant_.store({"prompt", "pinned", "other"}, 64 * kKiB);
  EXPECT_EQ(json_of(as_tenant({"pin", "prompt", "pinned"})).at("pinned"), 2);
  for (const Words& words : {Words{"quota", "2m"}, {"ttl", "1"}, {"priority", "low"}, {"weight", "350"}})
    json_of(as_tenant(words));
  sidecar_.restart();
  // A lookup is no request, so the sidecar's own timer has to do this.
  EXPECT_TRUE(eventually([&] { return tenant_.lookup({"other"}) == 0; }));
  churn(sidecar_, 64 * kKiB);
  EXPECT_EQ(tenant_.list(), (Words{"pinned", "prompt"}));
  const nlohmann::json shown = row();
  EXPECT_EQ(shown.at("bytes_quota"), 2 * kMiB);
  EXPECT_EQ(shown.at("ttl_ms"), 1000);
  EXPECT_EQ(shown.at("priority"), "low");
  EXPECT_EQ(shown.at("weight_percent"), 350);
  EXPECT_EQ(shown.at("bytes_pinned"), 128 * kKiB);

  json_of(as_tenant({"ttl", "none"}));
  EXPECT_EQ(json_of(as_tenant({"unpin", "pinned", "other"})).at("unpinned"), 1);
  const nlohmann::json pins = json_of(as_tenant({"ls", "--pinned"})).at("objects");
  ASSERT_EQ(pins.size(), 1);
  EXPECT_EQ(pins[0].at("key"), "prompt");
  tenant_.flush();
  EXPECT_EQ(sidecar_.stat("bytes_pinned"), 0);
  EXPECT_EQ(row().at("priority"), "low");
  for (const Words& words : {Words{"quota", "none"}, {"priority", "normal"}, {"weight", "100"}})
    json_of(as_tenant(words));
  EXPECT_TRUE(row().is_null());
}

TEST_F(Sharing, WrongUseIsRefusedByName) {
  for (const char* size : {"0", "8GB", "", "33TiB"}) EXPECT_TRUE(fails(as_tenant({"quota", size}), 2, "takes a size"));
  for (const char* time : {"0", "1.5", "1h", "", "4294967296"}) {
    EXPECT_TRUE(fails(as_tenant({"ttl", time}), 2, "whole seconds"));
  }
  EXPECT_TRUE(fails(as_tenant({"priority", "urgent"}), 2, "low, normal or high"));
  for (const char* weight : {"0", "1.5", "", "1000001"})
    EXPECT_TRUE(fails(as_tenant({"weight", weight}), 2, "percentage"));
  EXPECT_EQ(kvs_set_weight(tenant_.get(), tenant_.space(), UINT32_MAX), KVS_LIMIT);
  EXPECT_EQ(kvs_set_quota(tenant_.get(), tenant_.space(), UINT64_MAX), KVS_LIMIT);
  EXPECT_EQ(Wire(sidecar_).ask({.verb = "quota", .value = 1}).status, KVS_INVALID);
  EXPECT_TRUE(row().is_null());

  tenant_.store({"a", "b", "c"}, kMiB / 2);
  EXPECT_TRUE(fails(as_tenant({"pin", "a", "b", "c"}), 3, "past the limit"));
  EXPECT_EQ(sidecar_.stat("bytes_pinned"), 0);
  EXPECT_TRUE(fails(as_tenant({"pin", "a", "a", "b", "absent"}), 1, "this node holds only 3 of 4"));
  EXPECT_EQ(sidecar_.stat("bytes_pinned"), kMiB);
}

}  // namespace
}  // namespace kvside::test

// Optional puts, which a full sidecar may decline, and the file that keeps what the policy has learned.
#include <fstream>
#include <nlohmann/json.hpp>

#include "sidecar/startup/model_file.h"
#include "support/bare_store.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

// A store that is full of objects which have just been hit several times, so any new one is worth less.
class HotStore : public testing::Test {
 protected:
  static constexpr size_t kObjects = 16;

  explicit HotStore(EvictionPolicy policy = EvictionPolicy::kLearned) : store_(kObjects * kKiB, 1000, policy) {
    store_->objects.may_decline = true;
  }

  void heat(size_t objects = kObjects) {
    const Words keys = numbered("hot", objects);
    store_.put(space_, keys, kKiB);
    for (int i = 0; i < 4; ++i) {
      store_->lock({1, 1}, {.spaces = {&space_, 1}, .keys = views(keys), .each = true}, 0);
      store_->release({1, 1});
    }
  }

  std::vector<uint64_t> offer(NamespaceId space, const Words& keys, std::string_view parent = "", size_t size = kKiB) {
    store_->reserve({1, 2}, {space, views(keys), std::vector<uint64_t>(keys.size(), size), parent, false, true}, 0);
    return store_->commit({1, 2}, std::vector<uint64_t>(keys.size()));
  }

  using Statuses = std::vector<uint64_t>;
  BareStore store_;
  NamespaceId space_ = store_->namespaces.open("n", "");
};

TEST_F(HotStore, TakesWhatHasRoomAndDeclinesTheRest) {
  heat(kObjects - 2);
  EXPECT_EQ(offer(space_, {"a", "b", "c", "hot0", "d"}),
            (Statuses{KVS_OK, KVS_OK, KVS_DECLINED, KVS_OK, KVS_DECLINED}));
  EXPECT_EQ(store_->objects.totals().objects_declined, 2);
  EXPECT_EQ(store_->objects.totals().evictions, 0);
}

TEST_F(HotStore, SaysThatWhatCouldNeverFitHasNoRoom) {
  heat();
  EXPECT_EQ(offer(space_, {"a"}, "", kMiB), Statuses{KVS_NO_ROOM});
}

TEST_F(HotStore, DeclinesTheChildOfWhatItDeclinedThoughAVictimIsAtHand) {
  heat();
  ASSERT_EQ(offer(space_, {"a"}), Statuses{KVS_DECLINED});
  store_.put(space_, {"cold"}, kKiB);
  store_.put(space_, {"colder"}, kKiB);
  EXPECT_EQ(offer(space_, {"b"}, "a"), Statuses{KVS_DECLINED});
  EXPECT_EQ(offer(space_, {"c"}, "never offered"), Statuses{KVS_OK});
}

TEST_F(HotStore, DeclinesNothingForTheSakeOfAnOrphan) {
  heat();
  store_->objects.eviction().condemn(store_->find(space_, "hot0"));
  EXPECT_EQ(offer(space_, {"a"}), Statuses{KVS_OK});
}

TEST_F(HotStore, TakesWhatKeepsComingBack) {
  heat();
  int offers = 1;
  while (offers < 20 && offer(space_, {"a"}) != Statuses{KVS_OK}) ++offers;
  EXPECT_GT(offers, 1);
  EXPECT_LT(offers, 20);
}

TEST_F(HotStore, DeclinesNothingForTheSakeOfALowerPriority) {
  store_->objects.set_term("urgent", Term::kPriority, static_cast<uint64_t>(Priority::kHigh));
  heat();
  EXPECT_EQ(offer(store_->namespaces.open("urgent", ""), {"a"}), Statuses{KVS_OK});
}

TEST_F(HotStore, TakesWhatSavesEnoughMoreForEachByte) {
  store_->objects.set_term("costly", Term::kWeightPercent, 10'000);
  heat();
  EXPECT_EQ(offer(store_->namespaces.open("costly", ""), {"a"}), Statuses{KVS_OK});
}

TEST_F(HotStore, DeclinesNothingForTheSakeOfWhatWasFlushed) {
  heat();
  store_->objects.flush(space_);
  EXPECT_EQ(offer(store_->namespaces.open("other", ""), {"a"}), Statuses{KVS_OK});
}

TEST_F(HotStore, WeighsAPutAtItsQuotaAgainstItsOwnObjects) {
  store_->objects.set_term("n", Term::kQuotaUnits, 4 * kKiB / kExtentAlignment);
  store_.put(store_->namespaces.open("other", ""), {"cold"}, kKiB);
  heat(4);
  EXPECT_EQ(offer(space_, {"a"}), Statuses{KVS_DECLINED});
}

class HotLruStore : public HotStore {
 protected:
  HotLruStore() : HotStore(EvictionPolicy::kLru) {}
};

TEST_F(HotLruStore, DeclinesNothing) {
  heat();
  EXPECT_EQ(offer(space_, {"a"}), Statuses{KVS_OK});
}

// Puts one new key into a sidecar of 64 KiB that is full of objects in use. Returns the key's status.
kvs_status put_beside_hot_objects(const Sidecar& sidecar, uint32_t flags) {
  const Client client(sidecar.dir());
  const Words hot = numbered("hot", 16), keys{"new"}, values{pattern("new", 4 * kKiB)};
  client.store(hot, 4 * kKiB);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(client.lock(hot).hits(), hot.size());
  const std::vector<kvs_bytes> key_views = views(keys);
  const kvs_batch batch = client.batch(key_views, "", flags);
  kvs_status status = KVS_SYSTEM;
  EXPECT_EQ(kvs_put(client.get(), &batch, views(values).data(), &status), KVS_OK);
  EXPECT_EQ(client.lookup(keys), status == KVS_OK ? 1 : 0);
  return status;
}

TEST(OptionalPut, IsDeclinedAsNoErrorAndOnlyIfItSaysSo) {
  const Sidecar sidecar({"--size", "64KiB"});
  EXPECT_EQ(put_beside_hot_objects(sidecar, KVS_BATCH_OPTIONAL), KVS_DECLINED);
  EXPECT_EQ(put_beside_hot_objects(sidecar, 0), KVS_OK);
  EXPECT_EQ(sidecar.stat("objects_declined"), 1);
  EXPECT_EQ(sidecar.stat("no_room"), 0);
  EXPECT_TRUE(settles(sidecar));
}

TEST(OptionalPut, IsStoredOnANodeWithADiskOrPeers) {
  const Scratch scratch;
  const Sidecar with_disk({"--size", "64KiB", "--disk", scratch / "disk", "--disk-size", "256MiB"});
  EXPECT_EQ(put_beside_hot_objects(with_disk, KVS_BATCH_OPTIONAL), KVS_OK);
  const Port port;
  const Sidecar with_peers(peer_flags("64KiB", port, {}));
  EXPECT_EQ(put_beside_hot_objects(with_peers, KVS_BATCH_OPTIONAL), KVS_OK);
}

// Half of kind 0 comes back at age 8.
void teach(ReuseModel& model) {
  for (int epoch = 0; epoch < 100; ++epoch) {
    model.begin({0, 0}, 10);
    model.next_request();
    if (epoch >= 8) model.hit({0, 8}, 5);
    model.next_epoch(1000);
  }
}

class ModelFileTest : public testing::Test {
 protected:
  ModelFileTest() {
    const ModelFile file(path_, 1, taught_);
    teach(taught_);
  }

  [[nodiscard]] float worth_after_restart(uint64_t arena_id = 1) const {
    ReuseModel model;
    const ModelFile file(path_, arena_id, model);
    return model.worth({0, 0});
  }

  Scratch scratch_;
  std::filesystem::path path_ = scratch_ / "reuse-model";
  ReuseModel taught_;
  float untaught_ = ReuseModel().worth({0, 0});
};

TEST_F(ModelFileTest, KeepsWhatWasLearnedForTheSameArena) {
  EXPECT_GT(taught_.worth({0, 0}), 100 * untaught_);
  EXPECT_NEAR(worth_after_restart(), taught_.worth({0, 0}), 0.002);
  EXPECT_EQ(worth_after_restart(2), untaught_);
}

TEST_F(ModelFileTest, IsIgnoredIfDamagedCutShortOrNoFile) {
  const auto flip = [&](int offset) {
    std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 1));
  };
  for (const int offset : {0, 8, 12, 16, 24, 46111}) {
    flip(offset);
    EXPECT_EQ(worth_after_restart(), untaught_) << offset;
    flip(offset);
  }
  ASSERT_NE(worth_after_restart(), untaught_);
  std::filesystem::resize_file(path_, 46111);
  EXPECT_EQ(worth_after_restart(), untaught_);
  std::filesystem::remove(path_);
  EXPECT_EQ(worth_after_restart(), untaught_);
  std::filesystem::create_directory(path_);
  ReuseModel model;
  const ModelFile file(path_, 1, model);
  teach(model);
}

TEST_F(ModelFileTest, HoldsNothingThatNoModelCouldHaveLearned) {
  for (const float value : {-1.0F, std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    ReuseModel::Evidence evidence = taught_.evidence();
    evidence.waited.back().back() = value;
    EXPECT_FALSE(ReuseModel().resume(evidence));
  }
}

TEST(ModelFileOfASidecar, IsThereAfterAKillAndGoesWithTheCache) {
  const Scratch scratch;
  const std::string trace =
      scratch.write("trace", run({program("kvctl"), "trace", "--requests", "600", "--workload", "agents"}).out);
  Sidecar sidecar({"--size", "2000KiB"});
  EXPECT_GT(json_of(kvctl(sidecar, {"--json", "replay", trace, "--block-size", "4KiB"})).at("declined_blocks"), 0);
  sidecar.restart();
  const std::filesystem::path path = sidecar.dir() + "/reuse-model";
  ReuseModel model;
  const ModelFile file(path, Records::inspect(open_file(sidecar.dir() + "/records", O_RDONLY)).arena_id, model);
  EXPECT_EQ(model.fits(), 1);
  sidecar.restart({"--wipe"});
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace kvside::test

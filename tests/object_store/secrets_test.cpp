// What the object store must not give away: to whoever lacks the key, and after a cluster flush.
#include "base/checksum.h"
#include "sidecar/object_store/keyring.h"
#include "support/keyed_node.h"
#include "support/shared_store.h"

namespace kvside::test {
namespace {

const Words kSecrets = numbered("secret", 8);

std::string contents_of(const std::filesystem::path& file) {
  return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

class ObjectStoreKey : public testing::Test {
 protected:
  Words with(const std::string& keys) {
    return {"--size", "8MiB", "--cluster-key", scratch_.write(std::to_string(++files_), keys)};
  }
  size_t hits(const std::string& keys, const Words& objects) {
    const StoreNode node(store_, keys.empty() ? Words{"--size", "8MiB"} : with(keys));
    const Lease lease = node.client.lock(objects);
    EXPECT_TRUE(holds_patterns(lease, {objects.data(), objects.data() + lease.hits()}, 1000));
    return lease.hits();
  }

  SharedStore store_;
  Scratch scratch_;
  size_t files_ = 0;
  const std::string old_ = new_key_line(), new_ = new_key_line();
};

TEST_F(ObjectStoreKey, HidesTheBytesAndKeepsOtherClustersApart) {
  store_.fill(kSecrets, 1000, with(old_));
  const std::string stored = contents_of(store_.files().at(0));
  EXPECT_FALSE(contains(stored, pattern("secret0", 16)));
  store_.fill({"planted"}, 1000);
  EXPECT_TRUE(contains(contents_of(store_.files().at(1)), pattern("planted", 16)));
  EXPECT_EQ(hits("", kSecrets), 0);
  EXPECT_EQ(hits(new_, kSecrets), 0);
  EXPECT_EQ(hits(old_, {"planted"}), 0);
  EXPECT_EQ(hits(old_, kSecrets), kSecrets.size());
}

TEST_F(ObjectStoreKey, FindsAChangeThatLeavesTheChecksumAlone) {
  store_.fill(kSecrets, 1000, with(old_));
  // CRC32C's own polynomial.
  const std::string change = "\xf1\x76\xec\x05\x01";
  ASSERT_EQ(checksum(change.data(), 5), checksum(std::string(5, '\0').data(), 5));
  std::string stored = contents_of(store_.files().at(0));
  for (size_t i = 0; i < change.size(); ++i) stored[stored.size() - 500 + i] ^= change[i];
  std::ofstream(store_.files().at(0)) << stored;
  EXPECT_EQ(hits(old_, kSecrets), kSecrets.size() - 1);
}

TEST_F(ObjectStoreKey, StaysReadableThroughRotationsByRestartsAndShutsTheOldKeyOut) {
  const std::string third = new_key_line();
  const Words steps{old_, old_ + new_, new_ + old_, new_, new_ + third, third + new_, third};
  for (size_t step = 0; step < steps.size(); ++step) {
    store_.fill(numbered("step", 1, step), 1000, with(steps[step]));
    if (step != 0) {
      EXPECT_EQ(hits(steps[step - 1], numbered("step", step)), step) << step;
    }
    EXPECT_EQ(hits(steps[step], numbered("step", step + 1)), step + 1) << step;
  }
  EXPECT_EQ(hits(old_, numbered("step", steps.size())), 3);
  EXPECT_EQ(hits(new_, numbered("step", steps.size())), 6);
}

TEST_F(ObjectStoreKey, ANodeThatLagsInARotationGivesTheOldKeyNothingNew) {
  store_.fill(kSecrets, 1000, with(old_));
  store_.fill({"later"}, 1000, with(new_));
  store_.fill({"lagging"}, 1000, with(old_ + new_));
  EXPECT_EQ(hits(old_, {"lagging"}), 1);
  EXPECT_EQ(hits(old_, {"later"}), 0);
}

TEST_F(ObjectStoreKey, StaysReadableWhenARunningNodeDropsALeakedKeyAtOnce) {
  store_.fill(kSecrets, 1000, with(old_));
  const Words flags = with(old_);
  StoreNode node(store_, flags);
  std::ofstream(flags.back()) << new_;
  node.process().signal(SIGHUP);
  ASSERT_TRUE(eventually([&] { return !store_.files("key").empty(); }));
  node.client.store({"later"}, 1000);
  ASSERT_EQ(node.stop(), 0);
  EXPECT_EQ(hits(new_, kSecrets), kSecrets.size());
  EXPECT_EQ(hits(new_, {"later"}), 1);
  EXPECT_EQ(hits(old_, {"later"}), 0);
}

// tests/object_store/version-1 was written by a sidecar with no key, and by one that went from the first of these keys
// to the second and obeyed a flush.
TEST_F(ObjectStoreKey, OpensTheFilesOfVersion1) {
  std::filesystem::copy(KVSIDE_SOURCE_DIR "/tests/object_store/version-1", store_.dir());
  std::filesystem::permissions(store_.dir(), std::filesystem::perms::owner_all);
  const auto read = [&](const Words& flags, const std::string& space) {
    StoreNode node(store_, flags);
    check(node.client.use(space));
    return node.client.read("key");
  };
  EXPECT_EQ(read({"--size", "1MiB"}, "plain"), "in the clear");
  EXPECT_EQ(read(with(std::string(64, '2')), "encrypted"), "under the first key");
  EXPECT_EQ(read(with(std::string(64, '2')), "flushed"), std::nullopt);
  EXPECT_EQ(store_.files("flush").size(), 1);
}

TEST(ObjectStoreFormat, ANameOrAnIndexThatIsChangedIsRefusedOrStillAddsUp) {
  using namespace object_store;  // NOLINT(google-build-using-namespace)
  const PackIndex index{"space", "layout", {{{1, 2}, 10, 7}, {{3, 4}, 0, 0}}};
  const FileName name{.unix_ms = 5, .random = 6, .tag = tag_of("space"), .objects = 2, .bytes = index_bytes(2) + 10};
  ASSERT_TRUE(PackIndex::decode(index.encode(), FileName::parse(name.text()).value_or(FileName())));
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  size_t refused = 0;
  for (size_t round = 0; round < 20'000; ++round) {
    std::string text = name.text(), bytes = index.encode();
    text[random() % text.size()] = "0123456789abcdef-./"[random() % 19];
    text.resize(text.size() - (round % 4 == 0 ? random() % text.size() : 0));
    bytes[round % 2 == 0 ? random() % 16 : bytes.size() - 1 - random() % 48] = static_cast<char>(random());
    const std::optional<FileName> parsed = FileName::parse(text);
    const std::optional<PackIndex> decoded = parsed ? PackIndex::decode(bytes, *parsed) : std::nullopt;
    refused += decoded ? 0 : 1;
    if (!parsed || !decoded) continue;
    ASSERT_EQ(parsed->text(), text);
    ASSERT_EQ(index_bytes(2) + stored_bytes(decoded->records.at(0).size, parsed->key) +
                  stored_bytes(decoded->records.at(1).size, parsed->key),
              parsed->bytes);
  }
  EXPECT_GT(refused, 5000);
  EXPECT_LT(refused, 19'000);
}

class ObjectStoreFlush : public testing::Test {
 protected:
  [[nodiscard]] Words obedient() const { return {"--size", "8MiB", "--listen", "127.0.0.1:0", "--operator", id_}; }
  [[nodiscard]] Outcome flush(const Sidecar& through) const {
    return kvctl(through, {"--timeout", "30", "flush", "--cluster", "--key", scratch_ / "key"});
  }

  SharedStore store_;
  Scratch scratch_;
  std::string id_ = json_of(run({program("kvctl"), "--json", "keygen", scratch_ / "key"})).at("id");
};

TEST_F(ObjectStoreFlush, DeletesTheNamespaceAloneAndALocalFlushDoesNot) {
  StoreNode node(store_, obedient());
  store_.fill(kSecrets, 1000);
  check(node.client.use("other"));
  node.client.store(kSecrets, 1000);
  ASSERT_TRUE(SharedStore::has_written(node));
  node.client.flush();
  ASSERT_EQ(store_.files().size(), 2);

  ASSERT_EQ(flush(node).status, 0);
  EXPECT_EQ(store_.files().size(), 1);
  EXPECT_TRUE(holds_patterns(node.client.lock(kSecrets), kSecrets, 1000));
  EXPECT_EQ(Client(node.dir()).lock(kSecrets).hits(), 0);
  ASSERT_EQ(flush(node).status, 0);
  EXPECT_TRUE(
      eventually([&] { return Client(node.dir()).lock(kSecrets).hits() == 0 && store_.files("flush").size() == 1; }));

  store_.fill({"since"}, 1000, obedient());
  EXPECT_EQ(StoreNode(store_).client.read("since"), pattern("since", 1000));
}

TEST_F(ObjectStoreFlush, ANodeThatWasAwayBringsNothingBack) {
  Sidecar away(obedient()), deaf({"--size", "8MiB"});
  for (const Sidecar* each : {&away, &deaf}) Client(each->dir()).store(kSecrets, 1000);
  store_.fill(kSecrets, 1000);
  const std::filesystem::path pack = store_.files().at(0);
  std::filesystem::copy(pack, scratch_ / "pack");
  ASSERT_EQ(flush(StoreNode(store_, obedient())).status, 0);
  // As an upload that had been on its way.
  std::filesystem::copy(scratch_ / "pack", pack);

  for (Sidecar* each : {&away, &deaf}) {
    each->flags = store_.flags(each->flags);
    each->restart();
    ASSERT_TRUE(SharedStore::has_written(*each));
  }
  EXPECT_EQ(Client(away.dir()).lock(kSecrets).hits(), 0);
  EXPECT_EQ(Client(deaf.dir()).lock(kSecrets).hits(), kSecrets.size());
  EXPECT_TRUE(contains(deaf.process().err(), "not started with --operator"));
  ASSERT_EQ(deaf.stop(), 0);
  EXPECT_TRUE(eventually([&] { return store_.files().empty(); }));
}

TEST_F(ObjectStoreFlush, SaysSoIfTheStoreIsAwayAndCatchesUpLater) {
  store_.fill(kSecrets, 1000);
  const StoreNode node(store_, obedient());
  const std::filesystem::path root = store_.dir().parent_path(), aside = scratch_ / "aside";
  std::filesystem::rename(root, aside);
  const Outcome outcome = flush(node);
  EXPECT_EQ(outcome.status, 3);
  EXPECT_TRUE(contains(outcome.out + outcome.err, "the object store keeps them"));
  std::filesystem::rename(aside, root);
  EXPECT_EQ(node.client.lock(kSecrets).hits(), 0);
  EXPECT_TRUE(eventually([&] { return store_.files().empty() && store_.files("flush").size() == 1; }));
}

}  // namespace
}  // namespace kvside::test

// Loads and saves with real sidecars: the CPU path, and each way to copy on a simulated CUDA runtime.
#include <numeric>
#include <random>

#include "payload/wire.h"
#include "support/paged_engine.h"

namespace kvside::test::paged {
namespace {

class DeviceTest : public testing::TestWithParam<uint32_t> {
 protected:
  Sidecar sidecar_{{"--size", "32MiB"}};
  Client client_{sidecar_.dir()};
};

const auto kPaths = testing::ValuesIn(
    KVSIDE_CUDA ? Blocks{0, KVS_DEVICE_CUDA | KVS_DEVICE_COPY_ENGINE, KVS_DEVICE_CUDA | KVS_DEVICE_COPY_KERNEL}
                : Blocks{0});
const auto kPathName = [](const auto& path) {
  return std::array{"Cpu", "SimulatedEngine", "SimulatedKernel"}.at(path.index);
};
INSTANTIATE_TEST_SUITE_P(Paths, DeviceTest, kPaths, kPathName);

TEST_P(DeviceTest, AnObjectHoldsARunOfBlocksAndALoadPicksSome) {
  const Engine source(client_, GetParam(), kTwoLayers), target(client_, GetParam(), kTwoLayers);
  const Words keys{"long", "short"};
  const auto borrowed = views(keys);
  const kvs_batch batch = client_.batch(borrowed);
  const Blocks lengths{3, 1}, from{5, 0, 2, 7}, to{KVS_NO_BLOCK, 4, 1, 6};
  kvs_copy* copy = nullptr;
  ASSERT_EQ(kvs_save_runs(source.device, &batch, 0, lengths.data(), from.data(), source.stream, &copy), KVS_OK);
  ASSERT_EQ(committed({copy, kvs_copy_close}, 2), Statuses(2, KVS_OK));
  EXPECT_TRUE(client_.read("long") == source.block(5) + source.block(0) + source.block(2));

  std::string expected = target.memory;
  for (size_t i = 1; i < to.size(); ++i) expected = target.with(expected, source.block(from[i]), to[i], 0);
  const Placements placements{{.key = 0}, {.key = 1}};
  const auto load = [&](const Blocks& runs) {
    EXPECT_EQ(kvs_load_runs(target.device, target.lock(keys), placements.data(), 2, runs.data(), to.data(),
                            target.stream, &copy),
              KVS_OK);
    return ended({copy, kvs_copy_close}, 2);
  };
  EXPECT_EQ(load({2, 2}), Statuses(2, KVS_LAYOUT_MISMATCH));
  EXPECT_EQ(load(lengths), Statuses(2, KVS_OK));
  EXPECT_TRUE(target.memory == expected);
  EXPECT_TRUE(refuses(kvs_save_runs(source.device, &batch, 0, lengths.data(), to.data(), source.stream, &copy),
                      KVS_INVALID, "is past the"));
}

TEST_P(DeviceTest, AnyGeometrySavesAndLoadsExactlyItsPages) {
  for (uint32_t seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    const std::array<size_t, 7> sizes{1, 48, 1000, 4096, 4112, 9001, 260 * kKiB};
    std::vector<Page> pages;
    for (uint32_t i = 0, layer = 0; i < 5; ++i, layer += random() % 2) {
      pages.push_back({sizes[random() % sizes.size()], layer, i < 2 ? i : uint32_t(random() % 2), random() % 3 * 8});
    }
    const Engine source(client_, GetParam(), pages), target(client_, GetParam(), pages);
    Blocks from(kEngineBlocks);
    std::iota(from.begin(), from.end(), 0);
    Blocks to = from;
    Words all_keys;
    Placements placements;
    std::string expected = target.memory;
    for (uint32_t group = 0; group < 2; ++group) {
      std::ranges::shuffle(from, random);
      std::ranges::shuffle(to, random);
      const Words keys = numbered(fmt::format("{}/{}/", seed, group), 1 + random() % 5);
      ASSERT_EQ(committed(source.save(keys, from, group), keys.size()), Statuses(keys.size(), KVS_OK));
      for (size_t i = 0; i < keys.size(); ++i) {
        ASSERT_TRUE(client_.read(keys[i]) == source.block(from[i], group));
        placements.push_back({uint32_t(all_keys.size()), 0, group, to[i]});
        all_keys.push_back(keys[i]);
        expected = target.with(expected, source.block(from[i], group), to[i], group);
      }
    }
    std::ranges::shuffle(placements, random);
    ASSERT_EQ(ended(target.load(target.lock(all_keys), placements), all_keys.size()),
              Statuses(all_keys.size(), KVS_OK));
    ASSERT_TRUE(target.memory == expected);
  }
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, ObjectsMayLieAcrossThePiecesOfARegistration) {
  const std::vector<Page> pages{{700 * kKiB, 0}, {900 * kKiB + 1, 1}};
  const Engine source(client_, GetParam(), pages), target(client_, GetParam(), pages);
  const Words keys = numbered("k", kEngineBlocks);
  ASSERT_EQ(committed(source.save(keys, {0, 1, 2, 3, 4, 5, 6, 7}), keys.size()), Statuses(keys.size(), KVS_OK));
  ASSERT_EQ(ended(target.load(keys), keys.size()), Statuses(keys.size(), KVS_OK));
  EXPECT_TRUE(target.memory == source.memory);
}

TEST_P(DeviceTest, ADamagedObjectFailsItsBlockAloneAndIsStoredAnew) {
  // The lane checks a small load itself, and threads check a large one.
  for (const size_t page_bytes : {4 * kKiB, kMiB}) {
    const Engine engine(client_, GetParam(), {{page_bytes, 0}, {page_bytes, 1}});
    const Words keys = numbered(std::to_string(page_bytes), 3);
    client_.store(keys, engine.object_bytes());
    flip_bit(client_, keys[1]);
    EXPECT_EQ(ended(engine.load(keys), 3), (Statuses{KVS_OK, KVS_CORRUPT, KVS_OK}));
    EXPECT_TRUE(engine.block(2) == pattern(keys[2], engine.object_bytes()));
    EXPECT_EQ(client_.lookup(keys, KVS_QUERY_EACH), 2);
    client_.store(keys, engine.object_bytes());
    EXPECT_EQ(ended(engine.load(keys), 3), Statuses(3, KVS_OK));
    EXPECT_TRUE(engine.block(1) == pattern(keys[1], engine.object_bytes()));
  }
  EXPECT_EQ(client_.stat("corrupt_objects"), 2);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, AWorkerLoadsItsRankOfAJoinedLease) {
  const Engine engine(client_, GetParam(), kTwoLayers);
  std::array<Client, 2> ranks{Client(sidecar_.dir()), Client(sidecar_.dir())};
  for (size_t rank = 0; rank < 2; ++rank) {
    const std::string name = std::to_string(rank);
    check(ranks[rank].use(name));
    check(ranks[rank].put({"a", "b"}, {pattern("a" + name, 8 * kKiB), pattern("b" + name, 8 * kKiB)}));
  }
  const std::array spaces{ranks[0].space(), ranks[1].space()};
  const std::array keys{as_bytes("a"), as_bytes("b")};
  const kvs_query query{sizeof query, 0, spaces.data(), 2, keys.data(), 2};
  kvs_id scheduled = 0, joined = 0;
  kvs_lease_token token{};
  check(kvs_lock(ranks[0].get(), &query, &scheduled));
  check(kvs_share(ranks[0].get(), scheduled, &token));
  check(kvs_join(client_.get(), token, &joined));
  check(kvs_unlock(ranks[0].get(), scheduled));

  EXPECT_EQ(ended(engine.load(joined, {{0, 1, 0, 5}, {1, 1, 0, 2}}), 2), Statuses(2, KVS_OK));
  EXPECT_TRUE(engine.block(5) == pattern("a1", 8 * kKiB) && engine.block(2) == pattern("b1", 8 * kKiB));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, ALoadNamesTheBlocksThatFailedAndLeavesThemAlone) {
  const Engine engine(client_, GetParam(), kTwoLayers);
  client_.store({"good"}, 8 * kKiB);
  client_.store({"short"}, 8 * kKiB - 1);
  const std::string expected = engine.with(engine.memory, pattern("good", 8 * kKiB), 2, 0);
  EXPECT_EQ(ended(engine.load({"short", "absent", "good"}, KVS_QUERY_EACH), 3),
            (Statuses{KVS_LAYOUT_MISMATCH, KVS_NOT_FOUND, KVS_OK}));
  EXPECT_TRUE(contains(kvs_device_last_error(), "8191 bytes"));
  EXPECT_EQ(ended(engine.load({"absent", "good"}), 2), Statuses(2, KVS_NOT_FOUND));
  EXPECT_TRUE(engine.memory == expected);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, ASaveStoresNothingUntilItsCommitAndSkipsWhatExists) {
  Engine engine(client_, GetParam(), kTwoLayers);
  client_.store({"old"}, 8 * kKiB);
  const CopyHandle kept = engine.save({"old", "new"}, {0, 1}), dropped = engine.save({"dropped"}, {2});
  ASSERT_EQ(kvs_copy_wait_layer(dropped.get(), 1, engine.stream, kLongMs), KVS_OK);
  EXPECT_EQ(sidecar_.stat("reservations"), 2);
  EXPECT_EQ(client_.list(), Words{"old"});
  EXPECT_EQ(kvs_copy_wait(kept.get(), 0, nullptr), KVS_RUNNING);

  check(kvs_copy_cancel(dropped.get()));
  EXPECT_TRUE(refuses(kvs_copy_commit(dropped.get()), KVS_INVALID, "cancelled"));
  EXPECT_EQ(ended(dropped, 1), Statuses{KVS_CANCELLED});
  const std::string saved = engine.block(1);
  std::ranges::fill(engine.memory, 0);
  check(kvs_copy_commit(kept.get()));
  check(kvs_copy_cancel(kept.get()));
  EXPECT_EQ(ended(kept, 2), (Statuses{KVS_EXISTS, KVS_OK}));
  EXPECT_EQ(client_.list(), (Words{"new", "old"}));
  EXPECT_TRUE(client_.read("new") == saved && client_.read("old") == pattern("old", 8 * kKiB));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, ASaveStoresWhatFits) {
  const Engine engine(client_, GetParam(), kTwoLayers);
  client_.store({"large"}, client_.stat("bytes_capacity") - 12 * kKiB);
  const Lease large = client_.lock({"large"});
  EXPECT_EQ(committed(engine.save({"a", "b"}, {0, 1}), 2), (Statuses{KVS_OK, KVS_NO_ROOM}));
  const Lease first = client_.lock({"a"});
  EXPECT_EQ(committed(engine.save({"a", "b"}, {0, 1}), 2), (Statuses{KVS_EXISTS, KVS_NO_ROOM}));
}

TEST_P(DeviceTest, SavesFailTogetherWhileTheSidecarIsDownAndWorkOnItsNewArena) {
  const Client impatient(sidecar_.dir(), 300);
  const Engine engine(impatient, GetParam(), kTwoLayers);
  client_.store({"before"}, 8 * kKiB);
  kvs_id old_lease = 0;
  ASSERT_TRUE(eventually([&] { return status_of([&] { old_lease = engine.lock({"before"}); }) == KVS_OK; }));
  sidecar_.stop(SIGKILL);
  std::vector<CopyHandle> saves;
  for (const std::string& key : numbered("lost", 200)) saves.push_back(engine.save({key}, {0}));
  EXPECT_EQ(committed(saves.back(), 1), Statuses{KVS_TIMEOUT});
  EXPECT_TRUE(contains(kvs_device_last_error(), "the save before"));

  sidecar_.start({"--wipe"});
  ASSERT_TRUE(eventually([&] { return committed(engine.save({"after"}, {3}), 1)[0] != KVS_TIMEOUT; }));
  EXPECT_TRUE(client_.read("after") == engine.block(3));
  EXPECT_EQ(ended(engine.load(old_lease, {{.block = 7}}), 1), Statuses{KVS_OK});
  EXPECT_TRUE(engine.block(7) == pattern("before", 8 * kKiB));
}

TEST_P(DeviceTest, SavesThatHoldReservationsWhenTheSidecarDiesWaitForOneTimeoutInAll) {
  constexpr size_t kSaves = 200;
  const Client impatient(sidecar_.dir(), 2000);
  const Engine engine(impatient, GetParam(), kTwoLayers);
  std::vector<CopyHandle> saves;
  for (const std::string& key : numbered("k", kSaves)) saves.push_back(engine.save({key}, {0}));
  ASSERT_EQ(kvs_copy_wait_layer(saves.back().get(), 1, engine.stream, kLongMs), KVS_OK);
  sidecar_.stop(SIGKILL);
  for (size_t i = 0; i < kSaves; ++i) check((i % 2 == 0 ? kvs_copy_cancel : kvs_copy_commit)(saves[i].get()));
  for (size_t i = kSaves; i-- != 0;) ASSERT_EQ(ended(saves[i], 1), Statuses{i % 2 == 0 ? KVS_CANCELLED : KVS_TIMEOUT});
  sidecar_.start();
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, ClosingADeviceEndsItsCopiesAndKeepsCommittedSaves) {
  Engine engine(client_, GetParam(), kTwoLayers);
  const CopyHandle kept = engine.save({"kept"}, {0}), undecided = engine.save({"undecided"}, {1});
  check(kvs_copy_commit(kept.get()));
  kvs_device_close(std::exchange(engine.device, nullptr));
  EXPECT_EQ(kvs_copy_wait(kept.get(), 0, nullptr), KVS_OK);
  EXPECT_EQ(kvs_copy_wait(undecided.get(), 0, nullptr), KVS_CANCELLED);
  EXPECT_EQ(client_.list(), Words{"kept"});
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(DeviceTest, BadCallsNameTheirCause) {
  const Engine engine(client_, GetParam(), kTwoLayers);
  const Lease lease = client_.lock({"a"});
  kvs_copy* copy = nullptr;
  const auto load = [&](kvs_id id, kvs_placement one) { return kvs_load(engine.device, id, &one, 1, nullptr, &copy); };
  EXPECT_TRUE(refuses(load(lease.id() + 1, {}), KVS_NOT_FOUND, "no lease"));
  EXPECT_TRUE(refuses(load(lease.id(), {.rank = 1}), KVS_INVALID, "rank 1"));
  EXPECT_TRUE(refuses(load(lease.id(), {.group = 1}), KVS_INVALID, "group 1"));
  EXPECT_TRUE(refuses(load(lease.id(), {.block = kEngineBlocks}), KVS_INVALID, "block 8"));
  EXPECT_EQ(lease.hits(), 0) << "a load that was refused leaves the lease to its caller";

  const auto save = [&](const std::string& key, uint32_t block) {
    const std::array keys{as_bytes(key)};
    const kvs_batch batch = client_.batch(keys);
    return kvs_save(engine.device, &batch, 0, &block, nullptr, &copy);
  };
  EXPECT_TRUE(refuses(save("", 0), KVS_INVALID, "empty"));
  EXPECT_TRUE(refuses(save(std::string(65, 'k'), 0), KVS_LIMIT, "64 bytes"));
  EXPECT_TRUE(refuses(save("k", kEngineBlocks), KVS_INVALID, "block 8"));
  const CopyHandle running = engine.load({"a"});
  EXPECT_TRUE(refuses(kvs_copy_commit(running.get()), KVS_INVALID, "a load"));
  EXPECT_TRUE(refuses(kvs_copy_wait_layer(running.get(), 2, nullptr, 0), KVS_INVALID, "layer 2"));
  ended(running, 1);
  EXPECT_EQ(Process([&] { return kvs_copy_wait(running.get(), kLongMs, nullptr); }).wait(), KVS_FORKED);

  std::array<char, 64> bytes{};
  const auto open = [&](std::vector<kvs_tensor> tensors) {
    const kvs_device_options options{sizeof options, GetParam(), tensors.data(), tensors.size()};
    kvs_device* device = nullptr;
    return kvs_device_open(client_.get(), &options, &device);
  };
  EXPECT_TRUE(refuses(open({}), KVS_INVALID, "at least one tensor"));
  EXPECT_TRUE(refuses(open({{nullptr, 8, 8, 1}}), KVS_INVALID, "NULL or empty"));
  EXPECT_TRUE(refuses(open({{bytes.data(), 4, 8, 2}}), KVS_INVALID, "overlap"));
  EXPECT_TRUE(refuses(open({{bytes.data(), 8, 8, 2, 1}}), KVS_INVALID, "layer 1"));
  EXPECT_TRUE(refuses(open({{bytes.data(), 8, 8, 2, 0}, {bytes.data(), 8, 8, 2, 2}}), KVS_INVALID, "layer 2"));
  EXPECT_TRUE(refuses(open({{bytes.data(), 8, 8, 2, 0, 1}}), KVS_INVALID, "group 1"));
  if (GetParam() != 0) {
    EXPECT_TRUE(refuses(open({{bytes.data(), 8, 8, 2}}), KVS_SYSTEM, "not in the memory of GPU 0"));
  }
}

class DevicePullTest : public testing::TestWithParam<uint32_t> {
 protected:
  // One fragment each, so a fault after n fragments comes after n objects.
  static constexpr size_t kObject = payload::kFragmentBytes;

  DevicePullTest() {
    there_.store(keys_, kObject);
    there_.store({"first"}, kObject);
    EXPECT_TRUE(here_.read("first"));
  }

  // Starts a load whose pull stalls after three objects, and checks that those are in their blocks already.
  CopyHandle load_three_of_six() {
    const kvs_id lease = engine_.lock(keys_);
    kvs_lock_result result{.struct_size = sizeof result};
    EXPECT_EQ(kvs_result(here_.get(), lease, 3, kLongMs, &result), KVS_RUNNING);
    Placements placements;
    for (uint32_t key = 0; key < keys_.size(); ++key) placements.push_back({.key = key, .block = key});
    CopyHandle load = engine_.load(lease, placements);
    // Loads take turns, so a later one ends only after this one has copied what it can.
    EXPECT_EQ(ended(engine_.load(engine_.lock({"first"}), {{.block = 7}}), 1), Statuses{KVS_OK});
    EXPECT_EQ(blocks_loaded(), 3);
    EXPECT_EQ(kvs_copy_wait_layer(load.get(), 0, engine_.stream, 0), KVS_RUNNING);
    return load;
  }
  size_t blocks_loaded() {
    size_t count = 0;
    for (uint32_t i = 0; i < keys_.size(); ++i) count += engine_.block(i) == pattern(keys_[i], kObject) ? 1 : 0;
    return count;
  }

  const Words keys_ = numbered("k", 6);
  Port near_port_, far_port_;
  Faults faults_;
  Sidecar far_{patient_peer_flags("8MiB", far_port_, {}), Sidecar::Start::kNow, faults_.command()};
  Sidecar near_{orderly_peer_flags("8MiB", near_port_, {&far_port_})};
  Client here_{near_.dir()}, there_{far_.dir()};
  Engine engine_{here_, GetParam(), {{kObject / 2, 0}, {kObject / 2, 1}}};
};

INSTANTIATE_TEST_SUITE_P(Paths, DevicePullTest, kPaths, kPathName);

TEST_P(DevicePullTest, ALoadFollowsItsPullToTheEnd) {
  here_.store(numbered("k", 3), kObject);
  far_.process().freeze();
  const CopyHandle load = load_three_of_six();
  far_.process().thaw();
  EXPECT_EQ(ended(load, 6), Statuses(6, KVS_OK));
  EXPECT_EQ(blocks_loaded(), 6);
  EXPECT_TRUE(settles(near_));
}

TEST_P(DevicePullTest, APeerThatDiesFailsTheBlocksThatHadNotArrived) {
  faults_.arm("serve.fragment", Fault::kFail, 3, 3);
  const CopyHandle load = load_three_of_six();
  far_.stop(SIGKILL);
  EXPECT_EQ(kvs_copy_wait_layer(load.get(), 1, engine_.stream, kLongMs), KVS_OK);
  EXPECT_EQ(ended(load, 6), (Statuses{KVS_OK, KVS_OK, KVS_OK, KVS_PEER_FAILED, KVS_PEER_FAILED, KVS_PEER_FAILED}));
  EXPECT_TRUE(settles(near_));
}

TEST_P(DevicePullTest, ACancelEndsThePull) {
  faults_.arm("serve.fragment", Fault::kFail, 3, 3);
  const CopyHandle load = load_three_of_six();
  check(kvs_copy_cancel(load.get()));
  EXPECT_EQ(ended(load, 6), (Statuses{KVS_OK, KVS_OK, KVS_OK, KVS_CANCELLED, KVS_CANCELLED, KVS_CANCELLED}));
  EXPECT_TRUE(settles(near_));
}

}  // namespace
}  // namespace kvside::test::paged

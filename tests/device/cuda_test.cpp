// What only the CUDA path has, on a simulated runtime: streams, the choice of a way to copy, and the registration.
#include "support/paged_engine.h"

#if KVSIDE_CUDA
namespace kvside::test::paged {
namespace {

class DeviceStreamTest : public testing::Test {
 protected:
  Sidecar sidecar_{{"--size", "4MiB"}};
  Client client_{sidecar_.dir()};
  Engine engine_{client_, KVS_DEVICE_CUDA | KVS_DEVICE_COPY_KERNEL, kTwoLayers};
};

TEST_F(DeviceStreamTest, TheEngineWaitsForOneLayerAndTheLeaseForAll) {
  client_.store({"a"}, 8 * kKiB);
  const std::string object = pattern("a", 8 * kKiB), before = engine_.block(0);
  void* const compute = cuda::new_stream();
  cuda::pause(engine_.stream, true);
  const CopyHandle load = engine_.load({"a"});
  ASSERT_EQ(kvs_copy_wait_layer(load.get(), 0, compute, kLongMs), KVS_OK);
  cuda::synchronize(compute);
  EXPECT_TRUE(engine_.block(0) == object.substr(0, 4 * kKiB) + before.substr(4 * kKiB));

  check(kvs_copy_cancel(load.get()));
  EXPECT_EQ(kvs_copy_wait(load.get(), 50, nullptr), KVS_RUNNING);
  EXPECT_EQ(client_.stat("leases"), 1);
  cuda::pause(engine_.stream, false);
  EXPECT_EQ(ended(load, 1), Statuses{KVS_OK});
  EXPECT_TRUE(engine_.block(0) == object);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(DeviceStreamTest, ACommitWaitsForTheStream) {
  cuda::pause(engine_.stream, true);
  const CopyHandle save = engine_.save({"a"}, {4});
  check(kvs_copy_commit(save.get()));
  ASSERT_EQ(kvs_copy_wait_layer(save.get(), 1, cuda::new_stream(), kLongMs), KVS_OK);
  EXPECT_EQ(kvs_copy_wait(save.get(), 50, nullptr), KVS_RUNNING);
  EXPECT_EQ(client_.lookup({"a"}), 0);
  cuda::pause(engine_.stream, false);
  EXPECT_EQ(ended(save, 1), Statuses{KVS_OK});
  EXPECT_TRUE(client_.read("a") == engine_.block(4));
}

TEST_F(DeviceStreamTest, ALaunchThatFailsFailsEveryBlockAndLeavesNothingQueued) {
  client_.store({"a", "b"}, 8 * kKiB);
  const size_t resources = cuda::counts().resources;
  cuda::fail_launch_after(1);
  EXPECT_EQ(ended(engine_.load({"a", "b"}), 2), Statuses(2, KVS_SYSTEM));
  EXPECT_TRUE(contains(kvs_device_last_error(), "CUDA cannot launch a kernel"));
  const std::string after = engine_.memory;
  cuda::synchronize(engine_.stream);
  EXPECT_TRUE(engine_.memory == after);

  cuda::fail_launch_after(1);
  EXPECT_EQ(committed(engine_.save({"c"}, {0}), 1), Statuses{KVS_SYSTEM});
  EXPECT_EQ(client_.lookup({"c"}), 0);
  EXPECT_EQ(cuda::counts().resources, resources);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(DeviceStreamTest, OnlyALoadOfSmallPagesTakesAKernel) {
  for (const size_t page_bytes : {4 * kKiB, 64 * kKiB}) {
    Engine engine(client_, KVS_DEVICE_CUDA, {{page_bytes, 0}, {page_bytes, 0}});
    engine.stream = nullptr;  // The default stream takes no batch.
    const Words keys = numbered(std::to_string(page_bytes), 1);
    const cuda::Counts before = cuda::counts();
    EXPECT_EQ(committed(engine.save(keys, {3}), 1), Statuses{KVS_OK});
    EXPECT_EQ(cuda::counts().launches, before.launches);
    EXPECT_EQ(ended(engine.load(keys), 1), Statuses{KVS_OK});
    EXPECT_EQ(cuda::counts().launches - before.launches, page_bytes == 4 * kKiB ? 1 : 0);
    EXPECT_TRUE(engine.block(0) == engine.block(3));
  }
}

TEST_F(DeviceStreamTest, TheCopyEngineTakesInterleavedPagesAsOneRange) {
  std::string memory(4 * kKiB * 3 * 2, 'm');
  cuda::set_gpu_memory(memory);
  std::vector<kvs_tensor> tensors;
  for (size_t i = 0; i < 3; ++i) tensors.push_back({&memory[i * 4 * kKiB], 12 * kKiB, 4 * kKiB, 2});
  const kvs_device_options options{sizeof options, KVS_DEVICE_CUDA | KVS_DEVICE_COPY_ENGINE, tensors.data(), 3};
  kvs_device_close(engine_.device);
  ASSERT_EQ(kvs_device_open(client_.get(), &options, &engine_.device), KVS_OK);
  client_.store({"a", "b"}, 12 * kKiB);
  const size_t before = cuda::counts().engine_ranges;
  EXPECT_EQ(ended(engine_.load({"a", "b"}), 2), Statuses(2, KVS_OK));
  EXPECT_EQ(cuda::counts().engine_ranges - before, 2);
  EXPECT_TRUE(memory == pattern("a", 12 * kKiB) + pattern("b", 12 * kKiB));
  kvs_device_close(std::exchange(engine_.device, nullptr));
}

class RegistrationTest : public testing::Test {
 protected:
  static constexpr size_t kPiece = 2 * kMiB, kArena = 8 * kPiece;

  static bool registers(const Engine& engine, size_t bytes, kvs_status status) {
    return eventually([&] {
      size_t ready = 0;
      return kvs_device_ready(engine.device, &ready, nullptr) == status && ready == bytes;
    });
  }
  void restart_with(const char* size) {
    sidecar_.flags = {"--size", size};
    sidecar_.restart();
  }

  Sidecar sidecar_{{"--size", "16MiB"}};
  Client client_{sidecar_.dir()};
  const size_t before_ = cuda::counts().registrations;
};

TEST_F(RegistrationTest, ADeviceOpensAtOnceAndACopyWaitsOnlyForItsOwnObjects) {
  cuda::pause_registration_after(1);
  const Engine engine(client_, KVS_DEVICE_CUDA, kTwoLayers);
  EXPECT_TRUE(registers(engine, kPiece, KVS_RUNNING));
  EXPECT_EQ(committed(engine.save({"early"}, {5}), 1), Statuses{KVS_OK});

  client_.store({"filler"}, 2 * kPiece);
  client_.store({"late"}, 8 * kKiB);
  const CopyHandle load = engine.load({"late"}), cancelled = engine.save({"cancelled"}, {1});
  EXPECT_EQ(kvs_copy_wait_layer(load.get(), 0, nullptr, 50), KVS_RUNNING);
  check(kvs_copy_cancel(cancelled.get()));
  EXPECT_EQ(ended(cancelled, 1), Statuses{KVS_CANCELLED});
  cuda::pause_registration_after(-1);
  EXPECT_EQ(ended(load, 1), Statuses{KVS_OK});
  EXPECT_TRUE(engine.block(0) == pattern("late", 8 * kKiB));
  EXPECT_TRUE(registers(engine, kArena, KVS_OK));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(RegistrationTest, NoObjectOrSlotLiesInARegisteredRange) {
  const Engine engine(client_, KVS_DEVICE_CUDA, kTwoLayers);
  ASSERT_TRUE(registers(engine, kArena, KVS_OK));
  const kvs_mapping* mapping = nullptr;
  check(kvs_hold_mapping(client_.get(), 0, &mapping));
  EXPECT_TRUE(cuda::is_registered(kvs_device_view(mapping)));
  EXPECT_FALSE(cuda::is_registered(mapping->readable) || cuda::is_registered(mapping->writable));
  kvs_release_mapping(mapping);
}

TEST_F(RegistrationTest, AFailureNamesItsCauseAndIsFinalForThatArena) {
  cuda::fail_registration_after(2);
  const Engine engine(client_, KVS_DEVICE_CUDA, kTwoLayers);
  EXPECT_TRUE(registers(engine, 0, KVS_SYSTEM));
  EXPECT_TRUE(contains(kvs_device_last_error(), "register the arena: a simulated error, after 4 MiB of 16 MiB"));
  EXPECT_EQ(committed(engine.save({"a"}, {0}), 1), Statuses{KVS_SYSTEM});
  EXPECT_EQ(cuda::counts().registrations - before_, 3);
  EXPECT_TRUE(settles(sidecar_));

  restart_with("4MiB");
  EXPECT_EQ(committed(engine.save({"a"}, {0}), 1), Statuses{KVS_OK});
}

TEST_F(RegistrationTest, EachMappingIsRegisteredOnceAndNoLongerThanItIsUsed) {
  Engine engine(client_, KVS_DEVICE_CUDA, kTwoLayers);
  EXPECT_EQ(committed(Engine(client_, KVS_DEVICE_CUDA, kTwoLayers).save({}, {}), 0), Statuses{});
  EXPECT_EQ(committed(engine.save({"a"}, {0}), 1), Statuses{KVS_OK});
  EXPECT_TRUE(registers(engine, kArena, KVS_OK));
  EXPECT_EQ(cuda::counts().registrations - before_, 8);

  const kvs_id old_lease = engine.lock({"a"});
  restart_with("32MiB");
  EXPECT_EQ(committed(engine.save({"b"}, {1}), 1), Statuses{KVS_OK});
  EXPECT_TRUE(registers(engine, 2 * kArena, KVS_OK));
  EXPECT_EQ(cuda::counts().registered_bytes, 2 * kArena);
  // A lease on the old mapping costs the new one nothing.
  EXPECT_EQ(ended(engine.load(old_lease, {{.block = 7}}), 1), Statuses{KVS_OK});
  EXPECT_TRUE(engine.block(7) == engine.block(0));
  EXPECT_EQ(cuda::counts().registered_bytes, 2 * kArena);
  kvs_device_close(std::exchange(engine.device, nullptr));
  EXPECT_EQ(cuda::counts().registered_bytes + cuda::counts().resources, 0);
}

TEST_F(RegistrationTest, AnArenaThatShrankAndGrewBackUnseenIsRegisteredAnew) {
  const Engine engine(client_, KVS_DEVICE_CUDA, kTwoLayers);
  EXPECT_TRUE(registers(engine, kArena, KVS_OK));
  for (const auto& [sizes, pieces] : {std::pair{Words{"16MiB"}, 8}, {Words{"4MiB", "16MiB"}, 16}}) {
    for (const std::string& size : sizes) restart_with(size.c_str());
    check(kvs_ping(client_.get()));
    EXPECT_TRUE(registers(engine, kArena, KVS_OK));
    EXPECT_EQ(cuda::counts().registrations - before_, pieces);
  }
}

}  // namespace
}  // namespace kvside::test::paged
#endif

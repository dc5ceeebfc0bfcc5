// An engine's paged tensors and its device, for the tests of libkvside-device.
#pragma once

#include <kvside_device.h>

#include "support/harness.h"
#include "support/simulated_cuda.h"

namespace kvside::test::paged {

using Blocks = std::vector<uint32_t>;
using Placements = std::vector<kvs_placement>;
using Statuses = std::vector<kvs_status>;
using CopyHandle = std::unique_ptr<kvs_copy, void (*)(kvs_copy*)>;

constexpr uint32_t kEngineBlocks = 8;
constexpr uint32_t kLongMs = 30000;

struct Page {
  size_t bytes;
  uint32_t layer, group = 0;
  size_t gap = 0;
};

// Paged tensors of random bytes, and a device over them.
class Engine {
 public:
  Engine(const Client& client, uint32_t flags, const std::vector<Page>& pages) : client_(client) {
    size_t size = 0;
    for (const Page& page : pages) size += (page.bytes + page.gap) * kEngineBlocks;
    memory = pattern(std::to_string(random_id()), size);
    char* next = memory.data();
    for (const Page& page : pages) {
      tensors_.push_back({next, page.bytes + page.gap, page.bytes, kEngineBlocks, page.layer, page.group});
      next += (page.bytes + page.gap) * kEngineBlocks;
    }
#if KVSIDE_CUDA
    cuda::set_gpu_memory(memory);
    stream = cuda::new_stream();
#endif
    const kvs_device_options options{sizeof options, flags, tensors_.data(), tensors_.size()};
    EXPECT_EQ(kvs_device_open(client.get(), &options, &device), KVS_OK) << kvs_device_last_error();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { kvs_device_close(device); }

  [[nodiscard]] size_t object_bytes(uint32_t group = 0) const { return kvs_device_object_bytes(device, group); }
  [[nodiscard]] std::string block(uint32_t number, uint32_t group = 0) const {
    std::string object;
    for (const kvs_tensor& tensor : tensors_) {
      if (tensor.group == group) object += memory.substr(offset(tensor, number), tensor.page_bytes);
    }
    return object;
  }
  // What `before` would be with this object in a block.
  [[nodiscard]] std::string with(std::string before, std::string_view object, uint32_t number, uint32_t group) const {
    for (const kvs_tensor& tensor : tensors_) {
      if (tensor.group != group) continue;
      object.copy(&before[offset(tensor, number)], tensor.page_bytes);
      object.remove_prefix(tensor.page_bytes);
    }
    return before;
  }

  [[nodiscard]] CopyHandle load(kvs_id lease, const Placements& placements) const {
    kvs_copy* copy = nullptr;
    EXPECT_EQ(kvs_load(device, lease, placements.data(), placements.size(), stream, &copy), KVS_OK);
    return {copy, kvs_copy_close};
  }
  // Key i goes to block i.
  [[nodiscard]] CopyHandle load(const Words& keys, uint32_t flags = 0) const {
    Placements placements;
    for (uint32_t key = 0; key < keys.size(); ++key) placements.push_back({.key = key, .block = key});
    return load(lock(keys, flags), placements);
  }
  [[nodiscard]] kvs_id lock(const Words& keys, uint32_t flags = 0) const {
    const std::vector<kvs_bytes> bytes = views(keys);
    const kvs_query query = client_.query(bytes, flags);
    kvs_id lease = 0;
    check(kvs_lock(client_.get(), &query, &lease));
    return lease;
  }
  [[nodiscard]] CopyHandle save(const Words& keys, const Blocks& blocks, uint32_t group = 0) const {
    const std::vector<kvs_bytes> bytes = views(keys);
    const kvs_batch batch = client_.batch(bytes);
    kvs_copy* copy = nullptr;
    EXPECT_EQ(kvs_save(device, &batch, group, blocks.data(), stream, &copy), KVS_OK);
    return {copy, kvs_copy_close};
  }

  std::string memory;
  kvs_device* device = nullptr;
  void* stream = nullptr;

 private:
  [[nodiscard]] size_t offset(const kvs_tensor& tensor, uint32_t number) const {
    return static_cast<const char*>(tensor.data) - memory.data() + number * tensor.stride_bytes;
  }

  const Client& client_;
  std::vector<kvs_tensor> tensors_;
};

inline Statuses ended(const CopyHandle& copy, size_t blocks) {
  Statuses statuses(blocks, KVS_RUNNING);
  const kvs_status first = kvs_copy_wait(copy.get(), kLongMs, statuses.data());
  const auto failed = std::ranges::find_if(statuses, [](kvs_status one) { return one != KVS_OK && one != KVS_EXISTS; });
  EXPECT_EQ(first, failed != statuses.end() ? *failed : KVS_OK);
  return statuses;
}

inline Statuses committed(const CopyHandle& copy, size_t blocks) {
  EXPECT_EQ(kvs_copy_commit(copy.get()), KVS_OK);
  return ended(copy, blocks);
}

inline testing::AssertionResult refuses(kvs_status status, kvs_status expected, const std::string& cause) {
  if (status != expected) return testing::AssertionFailure() << "the status is " << kvs_status_name(status);
  return contains(kvs_device_last_error(), cause);
}

inline const std::vector<Page> kTwoLayers{{4 * kKiB, 0}, {4 * kKiB, 1}};

}  // namespace kvside::test::paged

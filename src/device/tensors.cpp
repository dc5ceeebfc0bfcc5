#include "device/tensors.h"

#include <set>

#include "base/entry.h"

namespace kvside::device {
namespace {

constexpr size_t kHostThreadsDefault = 4;
// One core checks 8 to 17 GB/s, and a GPU's link copies about 50.
constexpr size_t kCheckThreadsDefault = 8;

std::span<const kvs_tensor> checked_tensors(const kvs_device_options& options) {
  const std::span tensors = need(options.tensors, options.tensor_count, "tensors");
  std::set<uint32_t> groups;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const kvs_tensor& tensor = tensors[i];
    const bool is_gap = tensor.data == nullptr && tensor.block_count == 0;
    if (tensor.page_bytes == 0 || (!is_gap && (tensor.data == nullptr || tensor.block_count == 0))) {
      throw Error(KVS_INVALID, "tensor {} is NULL or empty", i);
    }
    if (!is_gap && tensor.stride_bytes < tensor.page_bytes) {
      throw Error(KVS_INVALID, "the pages of tensor {} overlap: they have {} bytes, at a stride of {}", i,
                  tensor.page_bytes, tensor.stride_bytes);
    }
    if (i == 0 ? tensor.layer != 0 : tensor.layer - tensors[i - 1].layer > 1) {
      throw Error(KVS_INVALID, "tensor {} is of layer {}, but layers go up from 0 one at a time", i, tensor.layer);
    }
    groups.insert(tensor.group);
  }
  if (std::ranges::none_of(tensors, &kvs_tensor::data)) throw Error(KVS_INVALID, "a device needs at least one tensor");
  if (*groups.rbegin() != groups.size() - 1) {
    throw Error(KVS_INVALID, "there is a group {}, but not every group before it", *groups.rbegin());
  }
  return tensors;
}

std::unique_ptr<Copier> make_copier(const Geometry& geometry, const kvs_device_options& options) {
  if ((options.flags & KVS_DEVICE_COPY_ENGINE) != 0 && (options.flags & KVS_DEVICE_COPY_KERNEL) != 0) {
    throw Error(KVS_INVALID, "a device copies with the copy engine or with a kernel, not with both");
  }
  if ((options.flags & KVS_DEVICE_CUDA) == 0) {
    return make_host_copier(geometry, options.copy_threads != 0 ? options.copy_threads : kHostThreadsDefault);
  }
#if KVSIDE_CUDA
  return make_cuda_copier(geometry, static_cast<int>(options.cuda_device), options.flags);
#else
  throw Error(
      KVS_INVALID,
      "this kvside was built without CUDA; install the wheel of tools/wheel, or build where nvcc is on the PATH");
#endif
}

}  // namespace

Tensors::Tensors(kvs_client* arena_client, const kvs_device_options& options)
    : client(arena_client),
      geometry(checked_tensors(options)),
      copier(make_copier(geometry, options)),
      check_threads(options.copy_threads != 0 ? options.copy_threads : kCheckThreadsDefault) {
  if (const int node = copier->numa_node(); node >= 0) must(kvs_set_numa_node(client, node));
  arena_of(0);
}

std::shared_ptr<const Arena> Tensors::arena_of(kvs_id id) {
  const auto hold = [&](kvs_id holder) {
    auto arena = std::make_shared<Arena>();
    const kvs_mapping* mapping = nullptr;
    must(kvs_hold_mapping(client, holder, &mapping));
    arena->mapping.reset(mapping);
    return arena;
  };
  const std::scoped_lock guard(mutex_);
  const std::shared_ptr<Arena> arena = hold(id);
  if (newest_arena_ != nullptr && newest_arena_->mapping->writable == arena->mapping->writable) return newest_arena_;
  const bool is_newest = id == 0 || hold(0)->mapping->writable == arena->mapping->writable;
  arena->window = copier->open(*arena->mapping, is_newest ? std::move(newest_arena_) : nullptr);
  if (is_newest) newest_arena_ = arena;
  return arena;
}

const Geometry::Group& Tensors::group(uint32_t index) const {
  if (index >= geometry.groups.size()) {
    throw Error(KVS_INVALID, "group {} is past the device's {}", index, geometry.groups.size());
  }
  return geometry.groups[index];
}

void Tensors::check_block(uint32_t group_index, uint32_t block) const {
  if (const uint32_t count = group(group_index).block_count; block >= count) {
    throw Error(KVS_INVALID, "block {} is past the {} of group {}", block, count, group_index);
  }
}

}  // namespace kvside::device

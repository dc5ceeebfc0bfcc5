// The C entry points of libkvside-device.
#include <future>

#include "base/entry.h"
#include "device/lane.h"
#include "device/load.h"
#include "device/save.h"

using namespace kvside;          // NOLINT(google-build-using-namespace)
using namespace kvside::device;  // NOLINT(google-build-using-namespace)

// Saves have a lane of their own because they wait for the sidecar, and loads never do.
struct kvs_device {
  pid_t process = getpid();
  std::unique_ptr<Tensors> tensors;
  Time last_save_timeout;
  std::mutex saving;
  std::weak_ptr<const Save> last_save;
  std::shared_ptr<Lane> loads = std::make_shared<Lane>("kvside-load");
  std::shared_ptr<Lane> saves = std::make_shared<Lane>("kvside-save");
};

struct kvs_copy {
  pid_t process;
  std::shared_ptr<Lane> lane;
  std::shared_ptr<Copy> copy;
};

namespace {

// A forked child has none of the threads, so it can neither use a handle nor close it.
template <class Handle>
bool is_ours(const Handle* handle) {
  return handle != nullptr && handle->process == getpid();
}

template <class Handle>
Handle& ours(Handle* handle, std::string_view name) {
  if (!is_ours(&need(handle, name))) throw Error(KVS_FORKED, "{} belongs to the parent of this process", name);
  return *handle;
}

// See Copier.
template <class Body>
void on_another_thread(const Body& body) {
  std::async(std::launch::async, body).get();
}

kvs_copy* start(const std::shared_ptr<Lane>& lane, const std::shared_ptr<Copy>& copy) {
  auto handle = std::make_unique<kvs_copy>(kvs_copy{getpid(), lane, copy});
  lane->add(copy);
  return handle.release();
}

template <class Wait>
kvs_status waited(kvs_copy* copy, const Wait& wait) {
  bool is_over = false;
  const kvs_status status = guarded([&] { is_over = wait(*ours(copy, "the copy").copy); });
  return status != KVS_OK || is_over ? status : KVS_RUNNING;
}

}  // namespace

const char* kvs_device_last_error() { return last_error.data(); }

int kvs_device_has_cuda() { return KVSIDE_CUDA; }

kvs_status kvs_device_open(kvs_client* client, const kvs_device_options* options, kvs_device** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    need_known(options, KVS_DEVICE_CUDA | KVS_DEVICE_COPY_ENGINE | KVS_DEVICE_COPY_KERNEL, "the options");
    auto device = std::make_unique<kvs_device>();
    on_another_thread([&] { device->tensors = std::make_unique<Tensors>(client, *options); });
    *out = device.release();
  });
}

void kvs_device_close(kvs_device* device) {
  if (!is_ours(device)) return;
  device->loads->stop();
  device->saves->stop();
  guarded([&] { on_another_thread([&] { device->tensors.reset(); }); });
  delete device;
}

kvs_status kvs_device_ready(kvs_device* device, size_t* ready_bytes, size_t* arena_bytes) {
  size_t ready = 0, all = 0;
  const kvs_status status = guarded([&] {
    const std::shared_ptr<const Arena> arena = ours(device, "the device").tensors->arena_of(0);
    all = arena->mapping->size;
    ready = std::min(all, arena->window->ready_bytes());
  });
  if (ready_bytes != nullptr) *ready_bytes = ready;
  if (arena_bytes != nullptr) *arena_bytes = all;
  return status != KVS_OK || ready == all ? status : KVS_RUNNING;
}

size_t kvs_device_object_bytes(const kvs_device* device, uint32_t group) {
  size_t bytes = 0;
  guarded([&] { bytes = need(device, "the device").tensors->group(group).object_bytes; });
  return bytes;
}

kvs_status kvs_load(kvs_device* device, kvs_id lease, const kvs_placement* placements, size_t count, void* stream,
                    kvs_copy** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    Tensors& tensors = *ours(device, "the device").tensors;
    std::vector<uint32_t> blocks;
    for (const kvs_placement& placement : need(placements, count, "placements")) {
      tensors.check_block(placement.group, placement.block);
      blocks.push_back(placement.block);
    }
    *out = start(device->loads, std::make_shared<Load>(tensors, lease, std::span(placements, count),
                                                       Runs(count, nullptr, blocks.data()), stream));
  });
}

kvs_status kvs_load_runs(kvs_device* device, kvs_id lease, const kvs_placement* placements, size_t count,
                         const uint32_t* lengths, const uint32_t* blocks, void* stream, kvs_copy** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    Tensors& tensors = *ours(device, "the device").tensors;
    *out = start(device->loads, std::make_shared<Load>(tensors, lease, need(placements, count, "placements"),
                                                       Runs(count, lengths, blocks), stream));
  });
}

kvs_status kvs_save(kvs_device* device, const kvs_batch* batch, uint32_t group, const uint32_t* blocks, void* stream,
                    kvs_copy** out) {
  return kvs_save_runs(device, batch, group, nullptr, blocks, stream, out);
}

kvs_status kvs_save_runs(kvs_device* device, const kvs_batch* batch, uint32_t group, const uint32_t* lengths,
                         const uint32_t* blocks, void* stream, kvs_copy** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    Tensors& tensors = *ours(device, "the device").tensors;
    const std::scoped_lock guard(device->saving);
    const auto save =
        std::make_shared<Save>(tensors, need_known(batch, KVS_BATCH_UNCHAINED | KVS_BATCH_OPTIONAL, "the batch"), group,
                               lengths, blocks, stream, device->last_save_timeout, device->last_save);
    device->last_save = save;
    *out = start(device->saves, save);
  });
}

kvs_status kvs_copy_commit(kvs_copy* copy) {
  return guarded([&] {
    ours(copy, "the copy").copy->commit();
    copy->lane->wake();
  });
}

kvs_status kvs_copy_cancel(kvs_copy* copy) {
  return guarded([&] {
    ours(copy, "the copy").copy->cancel();
    copy->lane->wake();
  });
}

kvs_status kvs_copy_wait_layer(kvs_copy* copy, uint32_t layer, void* stream, uint32_t wait_ms) {
  return waited(copy, [&](Copy& running) { return running.wait_layer(layer, stream, Millis(wait_ms)); });
}

kvs_status kvs_copy_wait(kvs_copy* copy, uint32_t wait_ms, kvs_status* statuses) {
  return waited(copy, [&](Copy& running) { return running.wait(Millis(wait_ms), statuses); });
}

void kvs_copy_close(kvs_copy* copy) {
  if (!is_ours(copy)) return;
  kvs_copy_cancel(copy);
  copy->copy->wait_for_end();
  delete copy;
}

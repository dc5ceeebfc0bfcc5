// The calls of kvside_device.h. Only those that wait release the GIL, so no call can meet a device that is closing.
#include "device.h"

#include <kvside_device.h>

#include <array>
#include <numeric>

#include "owners.h"

namespace kvside::python::device {
namespace {

void check(kvs_status status) {
  if (status != KVS_OK) fail(status, kvs_device_last_error());
}

// Each of these keeps alive what the library's threads use.
struct Device {
  static constexpr const char* kName = "kvside.device";
  ~Device() { close(); }
  void close() {
    kvs_device* const closing = std::exchange(device, nullptr);
    if (closing == nullptr) return;
    without_gil([&] { return kvs_device_close(closing), 0; });
    session.reset();
    tensors.reset();
  }

  std::shared_ptr<Session> session;
  Ref tensors;
  kvs_device* device = nullptr;
};

struct Copy {
  static constexpr const char* kName = "kvside.copy";
  ~Copy() {
    if (kvs_copy_wait(copy, 0, nullptr) != KVS_RUNNING) {
      kvs_copy_close(copy);
    } else {
      without_gil([&] { return kvs_copy_close(copy), 0; });
    }
  }

  size_t blocks = 0;
  Ref space;
  kvs_copy* copy = nullptr;
};

template <class T>
T& in(PyObject* handle) {
  return *static_cast<T*>(need(PyCapsule_GetPointer(handle, T::kName)));
}

template <class T>
Ref new_handle() {
  auto state = std::make_unique<T>();
  Ref handle(need(PyCapsule_New(state.get(), T::kName, [](PyObject* self) { delete &in<T>(self); })));
  (void)state.release();  // NOLINT(bugprone-unused-return-value)
  return handle;
}

kvs_device* open_in(PyObject* handle) {
  if (in<Device>(handle).device == nullptr) fail("ClosedError", "the device is closed");
  return in<Device>(handle).device;
}

void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)

// None stands for one block a key.
std::vector<uint32_t> lengths_of(PyObject* given, size_t keys, size_t blocks) {
  std::vector<uint32_t> lengths = given == Py_None ? std::vector<uint32_t>(keys, 1) : Array<uint32_t>(given);
  if (lengths.size() != keys)
    fail(KVS_INVALID, std::to_string(lengths.size()) + " lengths for " + std::to_string(keys) + " keys");
  if (std::accumulate(lengths.begin(), lengths.end(), size_t{0}) != blocks)
    fail(KVS_INVALID, std::to_string(blocks) + " blocks for " + std::to_string(keys) + " keys");
  return lengths;
}

// Each row has the fields of a kvs_tensor.
Ref open(const Client& client, const Items& rows, PyObject* owners, uint32_t flags, uint32_t gpu, uint32_t threads) {
  std::vector<kvs_tensor> tensors;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Items row(rows[i]);
    tensors.push_back({to_pointer(convert<uintptr_t>(row[0])), convert<size_t>(row[1]), convert<size_t>(row[2]),
                       convert<uint32_t>(row[3]), convert<uint32_t>(row[4]), convert<uint32_t>(row[5])});
  }
  const kvs_device_options options{sizeof options, flags, tensors.data(), tensors.size(), gpu, threads};
  Ref handle = new_handle<Device>();
  auto& state = in<Device>(handle.get());
  state.session = client.session();
  state.tensors.reset(Py_NewRef(owners));
  check(without_gil([&] { return kvs_device_open(client, &options, &state.device); }));
  return handle;
}

void close(PyObject* device) { in<Device>(device).close(); }

// The bytes that are registered, and those of the arena.
Ref ready(PyObject* device) {
  size_t registered = 0, all = 0;
  if (const kvs_status status = kvs_device_ready(open_in(device), &registered, &all); status != KVS_RUNNING)
    check(status);
  return build("nn", static_cast<Py_ssize_t>(registered), static_cast<Py_ssize_t>(all));
}

size_t object_bytes(PyObject* device, uint32_t group) {
  const size_t bytes = kvs_device_object_bytes(open_in(device), group);
  if (bytes == 0) check(KVS_INVALID);
  return bytes;
}

Ref load(PyObject* device, PyObject* lease, const Items& parts, uintptr_t stream) {
  std::vector<kvs_placement> placements;
  std::vector<uint32_t> all_lengths, all_blocks;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Items part(parts[i]);
    const Array<uint32_t> keys(part[0]), blocks(part[1]);
    const auto rank = convert<uint32_t>(part[2]), group = convert<uint32_t>(part[3]);
    const std::vector<uint32_t> lengths = lengths_of(part[4], keys.size(), blocks.size());
    for (const uint32_t key : keys) placements.push_back({key, rank, group, KVS_NO_BLOCK});
    all_lengths.insert(all_lengths.end(), lengths.begin(), lengths.end());
    all_blocks.insert(all_blocks.end(), blocks.begin(), blocks.end());
  }
  Ref handle = new_handle<Copy>();
  auto& state = in<Copy>(handle.get());
  state.blocks = placements.size();
  kvs_device* const open = open_in(device);
  const Held held(lease);
  if (held.client.session() != in<Device>(device).session) fail(KVS_INVALID, "the lease is another client's; join it");
  if (!held.hold->viewed_keys.empty()) fail("ViewError", "a load ends its lease, and a view of this one is alive");
  check(kvs_load_runs(open, held.hold->id, placements.data(), placements.size(), all_lengths.data(), all_blocks.data(),
                      to_pointer(stream), &state.copy));
  Held::take(lease);
  return handle;
}

Ref save(PyObject* device, PyObject* space, const Keys& keys, kvs_bytes parent, uint32_t flags, uint32_t group,
         const Array<uint32_t>& blocks, PyObject* given_lengths, uintptr_t stream) {
  const std::vector<uint32_t> lengths = lengths_of(given_lengths, keys.size(), blocks.size());
  const kvs_batch batch{sizeof batch, flags, convert<kvs_namespace*>(space), keys.data(), keys.size(), parent};
  Ref handle = new_handle<Copy>();
  auto& state = in<Copy>(handle.get());
  state.blocks = keys.size();
  state.space.reset(Py_NewRef(space));
  check(kvs_save_runs(open_in(device), &batch, group, lengths.data(), blocks.data(), to_pointer(stream), &state.copy));
  return handle;
}

template <kvs_status (*kDecide)(kvs_copy*)>
void decide(PyObject* copy) {
  check(kDecide(in<Copy>(copy).copy));
}

// Whoever gives up the GIL may wait milliseconds to get it back, so a wait that is over at once does not.
template <class Wait>
kvs_status patiently(uint32_t wait_ms, const Wait& wait) {
  const kvs_status status = wait(0);
  return status == KVS_RUNNING && wait_ms != 0 ? without_gil([&] { return wait(wait_ms); }) : status;
}

bool wait_layer(PyObject* handle, uint32_t layer, uintptr_t stream, uint32_t wait_ms) {
  kvs_copy* const copy = in<Copy>(handle).copy;
  const kvs_status status =
      patiently(wait_ms, [&](uint32_t ms) { return kvs_copy_wait_layer(copy, layer, to_pointer(stream), ms); });
  if (status != KVS_RUNNING) check(status);
  return status == KVS_OK;
}

// Gives None while it runs, and then the statuses and the cause of the first failure.
Ref wait(PyObject* handle, uint32_t wait_ms) {
  const auto& state = in<Copy>(handle);
  std::vector<kvs_status> statuses(state.blocks);
  const kvs_status status =
      patiently(wait_ms, [&](uint32_t ms) { return kvs_copy_wait(state.copy, ms, statuses.data()); });
  if (status == KVS_RUNNING) return build("");
  if (status == KVS_FORKED) check(status);
  const std::string codes(statuses.begin(), statuses.end());
  return build("Ny", PyBytes_FromStringAndSize(codes.data(), codes.size()),
               status == KVS_OK ? "" : kvs_device_last_error());
}

std::array functions{
    def<kvs_device_has_cuda>("device_has_cuda"),
    def<open>("device_open"),
    def<close>("device_close"),
    def<ready>("device_ready"),
    def<object_bytes>("device_object_bytes"),
    def<load>("device_load"),
    def<save>("device_save"),
    def<decide<kvs_copy_commit>>("copy_commit"),
    def<decide<kvs_copy_cancel>>("copy_cancel"),
    def<wait_layer>("copy_wait_layer"),
    def<wait>("copy_wait"),
    PyMethodDef{},
};

}  // namespace
}  // namespace kvside::python::device

void kvside::python::add_device_functions(PyObject* module) {
  if (PyModule_AddFunctions(module, device::functions.data()) != 0) throw Raised();
}

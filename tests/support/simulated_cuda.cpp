#include "support/simulated_cuda.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "device/kernel.h"

struct CUstream_st {
  std::deque<std::function<void()>> work;
  size_t queued = 0;
  bool is_paused = false;

  void add(std::function<void()> step) {
    work.push_back(std::move(step));
    ++queued;
  }
  [[nodiscard]] bool has_passed(size_t position) const { return queued - work.size() >= position; }
  void run_to(size_t position) {
    for (; !has_passed(position); work.pop_front()) work.front()();
  }
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  size_t position = 0;
};

struct CUmemPoolHandle_st {};

namespace {

struct Simulation {
  std::mutex mutex;
  std::list<CUstream_st> streams{1};
  std::span<const char> gpu_memory;
  std::map<const char*, size_t> allocations;
  // The GPU has an address of its own for each registered range, which ends with the registration.
  std::map<void*, std::span<char>> aliases;
  kvside::test::cuda::Counts counts;
  int launches_left = -1;

  CUstream_st& stream(void* handle) {
    return handle == nullptr || handle == cudaStreamPerThread ? streams.front() : *static_cast<CUstream_st*>(handle);
  }
} simulation;

template <class Body>
cudaError_t locked(const Body& body) {
  const std::scoped_lock guard(simulation.mutex);
  body();
  return cudaSuccess;
}

cudaError_t count_resource(int change) {
  return locked([&] { simulation.counts.resources += change; });
}

}  // namespace

namespace kvside::test::cuda {

void* new_stream() {
  const std::scoped_lock guard(simulation.mutex);
  return &simulation.streams.emplace_back();
}
void pause(void* stream, bool is_paused) {
  locked([&] { simulation.stream(stream).is_paused = is_paused; });
}
void synchronize(void* stream) { cudaStreamSynchronize(static_cast<cudaStream_t>(stream)); }
void set_gpu_memory(std::span<const char> memory) {
  locked([&] { simulation.gpu_memory = memory; });
}
void fail_launch_after(int launches) {
  locked([&] { simulation.launches_left = launches; });
}
Counts counts() {
  const std::scoped_lock guard(simulation.mutex);
  simulation.counts.registered = simulation.aliases.size();
  return simulation.counts;
}

}  // namespace kvside::test::cuda

int kvside::device::launch_kernel(const Job& job, Direction direction, void* stream) {
  const std::scoped_lock guard(simulation.mutex);
  if (simulation.launches_left-- == 0) return cudaErrorLaunchFailure;
  simulation.stream(stream).add([=] {
    for (uint32_t thread = 0; thread < kKernelThreads; ++thread) run_kernel_thread(job, direction, thread);
  });
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "a simulated error"; }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return locked([&] {
    const auto has_it = [&](const char* data, size_t size) { return ptr >= data && ptr < data + size; };
    bool is_inside = has_it(simulation.gpu_memory.data(), simulation.gpu_memory.size());
    for (const auto& [data, size] : simulation.allocations) is_inside |= has_it(data, size);
    *attributes = {.type = is_inside ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  const std::scoped_lock guard(simulation.mutex);
  if (simulation.aliases.contains(ptr)) return cudaErrorHostMemoryAlreadyRegistered;
  void* const alias = mremap(ptr, 0, size, MREMAP_MAYMOVE);
  if (alias == MAP_FAILED) return cudaErrorInvalidValue;
  simulation.aliases[ptr] = {static_cast<char*>(alias), size};
  ++simulation.counts.registrations;
  return cudaSuccess;
}
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  return locked([&] { *device = simulation.aliases.at(host).data(); });
}
cudaError_t cudaHostUnregister(void* ptr) {
  return locked([&] {
    const std::span<char> alias = simulation.aliases.at(ptr);
    if (msync(ptr, alias.size(), MS_ASYNC) != 0) std::abort();  // It was unmapped while it was registered.
    munmap(alias.data(), alias.size());
    simulation.aliases.erase(ptr);
  });
}

cudaError_t cudaMalloc(void** ptr, size_t size) {
  *ptr = std::malloc(size);
  locked([&] { simulation.allocations[static_cast<char*>(*ptr)] = size; });
  return count_resource(1);
}
cudaError_t cudaFree(void* ptr) {
  locked([&] { simulation.allocations.erase(static_cast<char*>(ptr)); });
  std::free(ptr);
  return count_resource(-1);
}
cudaError_t cudaMallocFromPoolAsync(void** ptr, size_t size, cudaMemPool_t /*pool*/, cudaStream_t /*stream*/) {
  *ptr = std::malloc(size);
  return count_resource(1);
}
cudaError_t cudaFreeAsync(void* ptr, cudaStream_t stream) {
  // The step owns the memory, so it is freed even if the stream never runs again.
  locked([&] { simulation.stream(stream).add([owner = std::shared_ptr<void>(ptr, std::free)] {}); });
  return count_resource(-1);
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  *pool = new CUmemPoolHandle_st;
  return count_resource(1);
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*name*/, void* /*value*/) {
  return cudaSuccess;
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  delete pool;
  return count_resource(-1);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return locked([&] { simulation.stream(stream).add([=] { std::memcpy(dst, src, count); }); });
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = static_cast<cudaStream_t>(kvside::test::cuda::new_stream());
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return locked([&] { simulation.stream(stream).run_to(simulation.stream(stream).queued); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return locked([&] {
    if (event->stream == nullptr || event->stream == &simulation.stream(stream)) return;
    simulation.stream(stream).add([recorded = *event] { recorded.stream->run_to(recorded.position); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return count_resource(1);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return locked([&] { *event = {&simulation.stream(stream), simulation.stream(stream).queued}; });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock guard(simulation.mutex);
  if (event->stream == nullptr) return cudaSuccess;
  if (!event->stream->is_paused) event->stream->run_to(event->position);
  return event->stream->has_passed(event->position) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return count_resource(-1);
}

#include "support/simulated_cuda.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <condition_variable>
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
  std::map<const char*, size_t, std::greater<>> registered;
  std::condition_variable resumed;
  kvside::test::cuda::Counts counts;
  int launches_left = -1, pieces_to_pause = -1, pieces_to_failure = -1;

  // The bytes from this address to the end of its registration.
  [[nodiscard]] size_t registered_from(const void* address) const {
    const auto* const at = static_cast<const char*>(address);
    const auto found = registered.lower_bound(at);
    return found != registered.end() && at < found->first + found->second ? found->first + found->second - at : 0;
  }
  [[nodiscard]] bool is_registered(const char* data, size_t size) const {
    size_t done = 0;
    while (done < size && registered_from(data + done) != 0) done += registered_from(data + done);
    return done >= size;
  }

  CUstream_st& stream(void* handle) {
    return handle == nullptr || handle == cudaStreamPerThread ? streams.front() : *static_cast<CUstream_st*>(handle);
  }
} simulation;

thread_local bool has_chosen_gpu = false;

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
void pause_registration_after(int pieces) {
  locked([&] { simulation.pieces_to_pause = pieces; });
  simulation.resumed.notify_all();
}
void fail_registration_after(int pieces) {
  locked([&] { simulation.pieces_to_failure = pieces; });
}
bool is_registered(const void* address) {
  const std::scoped_lock guard(simulation.mutex);
  return simulation.registered_from(address) != 0;
}
Counts counts() {
  const std::scoped_lock guard(simulation.mutex);
  return simulation.counts;
}

}  // namespace kvside::test::cuda

int kvside::device::launch_kernel(const Job& job, Direction direction, void* stream) {
  const std::scoped_lock guard(simulation.mutex);
  if (simulation.launches_left-- == 0) return cudaErrorLaunchFailure;
  ++simulation.counts.launches;
  simulation.stream(stream).add([=] {
    for (uint64_t page = 0; job.move_count != 0 && page < tile_count(job, job.page_bytes_max); ++page) {
      const Tile tile = tile_at(job, direction, job.page_bytes_max, page);
      if (!simulation.is_registered(direction == Direction::kScatter ? tile.from : tile.to, tile.bytes)) std::abort();
    }
    for (uint32_t thread = 0; thread < kKernelThreads; ++thread) run_kernel_thread(job, direction, thread);
  });
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "a simulated error"; }
cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int /*device*/) {
  pciBusId[std::string_view("FFFF:FF:FF.0").copy(pciBusId, len - 1)] = '\0';
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  has_chosen_gpu = true;
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}
// The real one would make a context on GPU 0, whichever GPU the engine has.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return has_chosen_gpu ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return locked([&] {
    const auto has_it = [&](const char* data, size_t size) { return ptr >= data && ptr < data + size; };
    bool is_inside = has_it(simulation.gpu_memory.data(), simulation.gpu_memory.size());
    for (const auto& [data, size] : simulation.allocations) is_inside |= has_it(data, size);
    *attributes = {.type = is_inside ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  constexpr size_t kRefusedBytes = size_t{512} << 30U;
  std::unique_lock guard(simulation.mutex);
  simulation.resumed.wait(guard, [] { return simulation.pieces_to_pause != 0; });
  --simulation.pieces_to_pause;
  ++simulation.counts.registrations;
  const auto* const data = static_cast<char*>(ptr);
  const auto before_end = simulation.registered.upper_bound(data + size);
  if (before_end != simulation.registered.end() && before_end->first + before_end->second > data) {
    return cudaErrorHostMemoryAlreadyRegistered;
  }
  if (size >= kRefusedBytes || simulation.pieces_to_failure-- == 0) return cudaErrorMemoryAllocation;
  simulation.registered[data] = size;
  simulation.counts.registered_bytes += size;
  return cudaSuccess;
}
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  return locked([&] { *device = simulation.registered_from(host) != 0 ? host : nullptr; });
}
cudaError_t cudaHostUnregister(void* ptr) {
  return locked([&] {
    const size_t size = simulation.registered.at(static_cast<char*>(ptr));
    if (msync(ptr, size, MS_ASYNC) != 0) std::abort();  // It was unmapped while it was registered.
    simulation.registered.erase(static_cast<char*>(ptr));
    simulation.counts.registered_bytes -= size;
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

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  const std::scoped_lock guard(simulation.mutex);
  // A range may not leave the registration in which it begins.
  const size_t registered = std::max(simulation.registered_from(dst), simulation.registered_from(src));
  if ((registered != 0 || kind == cudaMemcpyDefault) && registered < count) return cudaErrorInvalidValue;
  simulation.counts.engine_ranges += registered != 0 ? 1 : 0;
  simulation.stream(stream).add([=] { std::memcpy(dst, src, count); });
  return cudaSuccess;
}
#if CUDART_VERSION >= 13000
cudaError_t cudaMemcpyBatchAsync(void* const* dsts, const void* const* srcs, const size_t* sizes, size_t count,
                                 cudaMemcpyAttributes* /*attributes*/, size_t* /*firsts*/, size_t /*attribute_count*/,
                                 cudaStream_t stream) {
  cudaError_t error = count == 0 || stream == nullptr ? cudaErrorInvalidValue : cudaSuccess;
  for (size_t i = 0; i < count && error == cudaSuccess; ++i) {
    error = cudaMemcpyAsync(dsts[i], srcs[i], sizes[i], cudaMemcpyDefault, stream);
  }
  return error;
}
#endif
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

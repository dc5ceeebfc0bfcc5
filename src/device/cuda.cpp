// The CUDA path: the copy engine, and kernels that read and write the registered arena across the bus.
#include <array>
#include <cctype>
#include <fstream>
#include <utility>

#include "device/cuda_calls.h"
#include "device/kernel.h"
#include "device/registration.h"

namespace kvside::device {
namespace {

// docs/device.md has the measurements behind this.
constexpr uint64_t kEngineLoadsFromPageBytes = uint64_t{64} << 10U;
// A range takes up to 2 microseconds, and the engine's own calls to CUDA may have to wait for a batch.
constexpr size_t kRangesPerBatch = 256;

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(kDestroy), kDestroy>>;

// Ranges for the copy engine, which takes many in one call.
class Batch {
 public:
  explicit Batch(cudaStream_t stream) : stream_(stream) {}

  void add(const Tile& range, bool may_merge) {
    if (may_merge && !sizes_.empty() && static_cast<char*>(targets_.back()) + sizes_.back() == range.to &&
        static_cast<const char*>(sources_.back()) + sizes_.back() == range.from) {
      sizes_.back() += range.bytes;
      return;
    }
    if (sizes_.size() == kRangesPerBatch) submit();
    targets_.push_back(range.to);
    sources_.push_back(range.from);
    sizes_.push_back(range.bytes);
  }

  void submit() {
    if (!submit_at_once()) {
      for (size_t i = 0; i < sizes_.size(); ++i) {
        expect(cudaMemcpyAsync(targets_[i], sources_[i], sizes_[i], cudaMemcpyDefault, stream_), "start a copy");
      }
    }
    targets_.clear();
    sources_.clear();
    sizes_.clear();
  }

 private:
  // The default stream takes no batch, and nor does an older CUDA.
  bool submit_at_once() {
#if CUDART_VERSION >= 13000
    if (sizes_.empty() || stream_ == nullptr || stream_ == cudaStreamLegacy) return false;
    cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                    .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    size_t first = 0;
    expect(cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(), &attributes, &first, 1,
                                stream_),
           "start a copy");
    return true;
#else
    return false;
#endif
  }

  cudaStream_t stream_;
  std::vector<void*> targets_;
  std::vector<const void*> sources_;
  std::vector<size_t> sizes_;
};

class CudaQueue final : public Queue {
 public:
  CudaQueue(const Geometry& geometry, uint32_t flags, const Plane* planes, cudaMemPool_t pool, cudaStream_t stream)
      : Queue(geometry), flags_(flags), gpu_planes_(planes), pool_(pool), stream_(stream) {
    for (size_t layer = 0; layer < geometry.layers.size(); ++layer) {
      cudaEvent_t event = nullptr;
      expect(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      layer_ends_.emplace_back(event);
    }
  }
  ~CudaQueue() override {
    if (!is_known_idle_) cudaStreamSynchronize(stream_);
    if (gpu_moves_ != nullptr) cudaFreeAsync(gpu_moves_, stream_);
  }

  bool is_idle() override {
    if (is_known_idle_) return true;
    const cudaError_t state = cudaEventQuery(layer_ends_.back().get());
    if (state != cudaErrorNotReady) expect(state, "finish a copy");
    return is_known_idle_ = state == cudaSuccess;
  }

  void hold_back(void* stream, uint32_t layer) override {
    expect(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), layer_ends_[layer].get(), 0), "wait for a layer");
  }

 private:
  void begin() override {
    is_known_idle_ = false;
    if (gpu_moves_ != nullptr) expect(cudaFreeAsync(std::exchange(gpu_moves_, nullptr), stream_), "free a list");
  }

  void run(const Job& job, Direction direction, const Window& window) override {
    const bool suits_kernel = direction == Direction::kScatter && job.page_bytes_max < kEngineLoadsFromPageBytes;
    if ((flags_ & KVS_DEVICE_COPY_KERNEL) != 0 || ((flags_ & KVS_DEVICE_COPY_ENGINE) == 0 && suits_kernel)) {
      run_kernel(job, direction);
    } else {
      run_engine(job, direction, dynamic_cast<const Registration&>(window));
    }
  }

  void run_kernel(Job job, Direction direction) {
    if (gpu_moves_ == nullptr) {
      const size_t bytes = all_moves().size_bytes();
      expect(cudaMallocFromPoolAsync(&gpu_moves_, bytes, pool_, stream_), "allocate a list of blocks");
      expect(cudaMemcpyAsync(gpu_moves_, all_moves().data(), bytes, cudaMemcpyHostToDevice, stream_),
             "send a list of blocks");
    }
    job.planes = gpu_planes_ + (job.planes - geometry_.planes.data());
    job.moves = static_cast<const Move*>(gpu_moves_) + (job.moves - all_moves().data());
    expect(static_cast<cudaError_t>(launch_kernel(job, direction, stream_)), "launch a kernel");
  }

  void run_engine(const Job& job, Direction direction, const Registration& arena) {
    Batch batch(stream_);
    for (uint64_t page = 0; page < tile_count(job, job.page_bytes_max); ++page) {
      // Pages are neighbours by design only where the tensors interleave. Others may lie in two allocations.
      const Plane* const plane = &job.planes[page % job.plane_count];
      const bool is_interleaved = plane != job.planes && plane->stride_bytes > plane->page_bytes;
      for (Tile rest = tile_at(job, direction, job.page_bytes_max, page); rest.bytes != 0;) {
        const char* const in_arena = direction == Direction::kScatter ? rest.from : rest.to;
        const uint64_t bytes = std::min(rest.bytes, arena.bytes_to_piece_end(in_arena));
        batch.add({rest.to, rest.from, bytes}, is_interleaved && arena.bytes_to_piece_end(in_arena - 1) != 1);
        rest = {rest.to + bytes, rest.from + bytes, rest.bytes - bytes};
      }
    }
    batch.submit();
  }

  void end_layer(uint32_t layer) override {
    expect(cudaEventRecord(layer_ends_[layer].get(), stream_), "record an event");
  }

  uint32_t flags_;
  const Plane* gpu_planes_;
  cudaMemPool_t pool_;
  cudaStream_t stream_;
  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> layer_ends_;
  void* gpu_moves_ = nullptr;
  bool is_known_idle_ = true;
};

class CudaCopier final : public Copier {
 public:
  CudaCopier(const Geometry& geometry, int gpu, uint32_t flags) : geometry_(geometry), gpu_(gpu), flags_(flags) {
    enter(gpu);
    // A kernel that met any other memory would end the engine's whole context.
    for (const Plane& plane : geometry.planes) {
      cudaPointerAttributes about{};
      expect(cudaPointerGetAttributes(&about, plane.data), "look at a tensor");
      if (about.type != cudaMemoryTypeManaged && (about.type != cudaMemoryTypeDevice || about.device != gpu)) {
        throw std::runtime_error("a tensor is not in the memory of GPU " + std::to_string(gpu));
      }
    }
    // CUDA loads a kernel at its first launch, which may wait for the whole GPU, or find no code for it.
    for (const Direction direction : {Direction::kScatter, Direction::kGather}) {
      expect(static_cast<cudaError_t>(launch_kernel({}, direction, cudaStreamPerThread)), "launch a kernel");
    }
    send_planes();
    make_pool();
  }
  ~CudaCopier() override { try_to_enter(gpu_); }

  std::shared_ptr<const Window> open(const kvs_mapping& mapping, std::shared_ptr<const void> predecessor) override {
    return Registration::of(mapping, gpu_, std::move(predecessor));
  }

  std::unique_ptr<Queue> make_queue(void* stream) override {
    if (stream == cudaStreamPerThread) throw std::runtime_error("a copy's thread cannot use cudaStreamPerThread");
    enter(gpu_);
    return std::make_unique<CudaQueue>(geometry_, flags_, static_cast<const Plane*>(planes_.get()), pool_.get(),
                                       static_cast<cudaStream_t>(stream));
  }

  [[nodiscard]] int numa_node() const override {
    std::array<char, 32> id{};
    expect(cudaDeviceGetPCIBusId(id.data(), id.size(), gpu_), "tell where the GPU is");
    for (char& letter : id) letter = static_cast<char>(std::tolower(letter));
    int node = -1;
    std::ifstream(std::string("/sys/bus/pci/devices/") + id.data() + "/numa_node") >> node;
    return node;
  }

 private:
  void send_planes() {
    const size_t bytes = std::span(geometry_.planes).size_bytes();
    void* planes = nullptr;
    expect(cudaMalloc(&planes, bytes), "allocate the list of tensors");
    planes_.reset(planes);
    // From pageable memory, even cudaMemcpy() may return before the bytes have arrived.
    expect(cudaMemcpyAsync(planes, geometry_.planes.data(), bytes, cudaMemcpyHostToDevice, cudaStreamPerThread),
           "send the list of tensors");
    expect(cudaStreamSynchronize(cudaStreamPerThread), "send the list of tensors");
  }

  // The default pool would give its memory back at each synchronisation, and have to ask for it at each copy.
  void make_pool() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = gpu_;
    cudaMemPool_t pool = nullptr;
    expect(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
    pool_.reset(pool);
    uint64_t kept_bytes = UINT64_MAX;
    expect(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "set up a memory pool");
  }

  const Geometry& geometry_;
  int gpu_;
  uint32_t flags_;
  Owned<void*, cudaFree> planes_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

}  // namespace

std::unique_ptr<Copier> make_cuda_copier(const Geometry& geometry, int gpu, uint32_t flags) {
  return std::make_unique<CudaCopier>(geometry, gpu, flags);
}

}  // namespace kvside::device

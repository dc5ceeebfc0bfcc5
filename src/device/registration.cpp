#include "device/registration.h"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "base/size.h"
#include "device/cuda_calls.h"

namespace kvside::device {
namespace {

constexpr uint64_t kHugePageBytes = uint64_t{2} << 20U, kPieceBytesMost = uint64_t{256} << 20U;
// A small arena has pieces too, so that it takes the same paths as a large one.
constexpr uint64_t kPiecesLeast = 8;

uint64_t piece_bytes_for(uint64_t size) {
  return std::clamp(size / kPiecesLeast / kHugePageBytes * kHugePageBytes, kHugePageBytes, kPieceBytesMost);
}

}  // namespace

std::shared_ptr<Registration> Registration::of(const kvs_mapping& mapping, int gpu,
                                               std::shared_ptr<const void> predecessor) {
  struct Known {
    std::weak_ptr<Registration> registration;
    std::shared_future<void> end;
  };
  static std::mutex mutex;
  static std::map<void*, Known> by_address;
  const std::scoped_lock guard(mutex);
  Known& known = by_address[mapping.writable];
  std::shared_ptr<Registration> registration = known.registration.lock();
  if (registration == nullptr) {
    registration = std::make_shared<Registration>(mapping, gpu, std::move(predecessor), known.end);
    known = {registration, registration->end_.get_future().share()};
  }
  return registration;
}

Registration::Registration(const kvs_mapping& mapping, int gpu, std::shared_ptr<const void> predecessor,
                           std::shared_future<void> earlier_end)
    : Window(kvs_device_view(&mapping), kvs_device_view(&mapping)),
      size_(mapping.size),
      piece_bytes_(piece_bytes_for(size_)) {
  thread_ = std::thread([this, gpu, predecessor = std::move(predecessor), earlier = std::move(earlier_end)]() mutable {
    pthread_setname_np(pthread_self(), "kvside-register");
    predecessor.reset();
    if (earlier.valid()) earlier.wait();
    try {
      register_pieces(gpu);
    } catch (const std::exception& error) {
      failure_ = fmt::format("{}, after {} of {}", error.what(), format_size(ready_bytes_), format_size(size_));
      has_failed_ = true;
    }
    is_closing_.wait(false);
    for (uint64_t at = 0; at < ready_bytes_; at += piece_bytes_) cudaHostUnregister(for_gather + at);
  });
}

Registration::~Registration() {
  is_closing_ = true;
  is_closing_.notify_one();
  thread_.join();
  end_.set_value();
}

uint64_t Registration::ready_bytes() const {
  if (has_failed_) throw std::runtime_error(failure_);
  return ready_bytes_;
}

void Registration::register_pieces(int gpu) {
  enter(gpu);
  while (ready_bytes_ < size_ && !is_closing_) {
    char* const piece = for_gather + ready_bytes_;
    const uint64_t bytes = std::min(piece_bytes_, size_ - ready_bytes_);
    // Otherwise the driver would take these page faults, under its lock.
    madvise(piece, bytes, MADV_POPULATE_WRITE);
    expect(cudaHostRegister(piece, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped), "register the arena");
    // An object may lie in two pieces, so a kernel needs them side by side.
    if (void* on_gpu = nullptr; cudaHostGetDevicePointer(&on_gpu, piece, 0) != cudaSuccess || on_gpu != piece) {
      cudaHostUnregister(piece);
      throw std::runtime_error("this GPU cannot reach the arena at the host's addresses");
    }
    ready_bytes_ += bytes;
  }
}

}  // namespace kvside::device

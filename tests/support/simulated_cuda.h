// A stand-in for the CUDA runtime, over host memory, so that the CUDA path's own logic runs with no GPU. A stream does
// its work as late as CUDA allows, and a kernel runs its threads one after the other.
#pragma once

#include <cstddef>
#include <span>

namespace kvside::test::cuda {

// It lasts as long as the process.
void* new_stream();
// While a stream is paused, only a synchronisation makes it work.
void pause(void* stream, bool is_paused);
void synchronize(void* stream);
// Makes this the only memory that counts as GPU 0's, beside what cudaMalloc() gives.
void set_gpu_memory(std::span<const char> memory);
// The next launch after this many fails.
void fail_launch_after(int launches);

struct Counts {
  size_t registrations = 0;  // Ever.
  size_t registered = 0;
  size_t resources = 0;  // Allocations, events and pools that exist.
};
Counts counts();

}  // namespace kvside::test::cuda

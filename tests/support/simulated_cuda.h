// A stand-in for the CUDA runtime, over host memory, so that the CUDA path's own logic runs with no GPU. A stream does
// its work as late as CUDA allows, and a kernel runs its threads one after the other. It refuses what the real runtime
// is known to refuse, and aborts where a kernel would touch host memory that is not registered.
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

// After this many more pieces, each registration waits. A negative number lets all go on.
void pause_registration_after(int pieces);
void fail_registration_after(int pieces);
bool is_registered(const void* address);

struct Counts {
  size_t registrations = 0, launches = 0, engine_ranges = 0;  // Ever, with the registrations that failed.
  size_t registered_bytes = 0;
  size_t resources = 0;  // Allocations, events and pools that exist.
};
Counts counts();

}  // namespace kvside::test::cuda

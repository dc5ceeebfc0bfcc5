// What each thread of the scatter and the gather kernel does. It compiles for the CPU too, where tests run it.
#pragma once

#include "device/tiles.h"

namespace kvside::device {

// Enough loads in flight to fill PCIe 5, on few enough multiprocessors to leave the model most of the GPU.
constexpr uint32_t kKernelBlocks = 16;
constexpr uint32_t kKernelBlockThreads = 512;
constexpr uint32_t kKernelThreads = kKernelBlocks * kKernelBlockThreads;
constexpr uint32_t kWarpThreads = 32;
constexpr uint64_t kKernelTileBytes = 4096;

// The widest load and store of one thread.
struct alignas(16) Wide {
  uint64_t low;
  uint64_t high;
};

// Neighbouring lanes take neighbouring words, so that a warp's accesses merge. A lane starts several loads before it
// needs the first, since each takes a round trip of the bus.
template <class Word>
KVSIDE_ANYWHERE void copy_words(Word* to, const Word* from, uint32_t count, uint32_t lane) {
  constexpr uint32_t kLoads = 4;
  uint32_t at = lane;
  for (; at + (kLoads - 1) * kWarpThreads < count; at += kLoads * kWarpThreads) {
    Word held[kLoads];  // NOLINT(modernize-avoid-c-arrays): a kernel cannot use std::array.
    for (uint32_t i = 0; i < kLoads; ++i) held[i] = from[at + i * kWarpThreads];
    for (uint32_t i = 0; i < kLoads; ++i) to[at + i * kWarpThreads] = held[i];
  }
  for (; at < count; at += kWarpThreads) to[at] = from[at];
}

KVSIDE_ANYWHERE void run_kernel_thread(const Job& job, Direction direction, uint32_t thread) {
  const uint64_t tiles = tile_count(job, kKernelTileBytes);
  const uint32_t lane = thread % kWarpThreads;
  for (uint64_t index = thread / kWarpThreads; index < tiles; index += kKernelThreads / kWarpThreads) {
    const Tile tile = tile_at(job, direction, kKernelTileBytes, index);
    const uint64_t places = reinterpret_cast<uintptr_t>(tile.to) | reinterpret_cast<uintptr_t>(tile.from);
    if ((places | tile.bytes) % sizeof(Wide) == 0) {
      copy_words(reinterpret_cast<Wide*>(tile.to), reinterpret_cast<const Wide*>(tile.from), tile.bytes / sizeof(Wide),
                 lane);
    } else {
      copy_words(tile.to, tile.from, tile.bytes, lane);
    }
  }
}

// Queues the kernel on a cudaStream_t, and returns a cudaError_t.
int launch_kernel(const Job& job, Direction direction, void* stream);

}  // namespace kvside::device

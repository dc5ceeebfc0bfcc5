// CRC32C, alone and fused with a copy. Both continue from the checksum of the bytes before.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvside {

uint32_t checksum(const void* data, size_t size, uint32_t before = 0);
// The checksum of two runs of bytes, from the checksum of each.
uint32_t join_checksums(uint32_t first, uint32_t second, uint64_t second_size);

// Copies whole cache lines, to an aligned place.
using LineCopy = void (*)(char* to, const char* from, size_t size);
// The ways to do that which this CPU can run, the fastest first.
std::span<const LineCopy> line_copies();

// Large copies bypass the cache: they are next read by another process or a GPU.
uint32_t copy_and_checksum(void* to, const void* from, size_t size, uint32_t before = 0,
                           LineCopy copy_lines = line_copies().front());

}  // namespace kvside

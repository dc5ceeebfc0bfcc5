// CRC32C, alone and fused with a copy. Both continue from the checksum of the bytes before.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvside {

uint32_t checksum(const void* data, size_t size, uint32_t before = 0);

// Large copies bypass the cache: they are next read by another process or a GPU.
uint32_t copy_and_checksum(void* to, const void* from, size_t size, uint32_t before = 0);

}  // namespace kvside

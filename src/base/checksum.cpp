#include "base/checksum.h"

#include <isa-l/crc.h>

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvside {
namespace {

constexpr size_t kLine = 64;
// A slice is still in the first-level cache when its second pass reads it.
constexpr size_t kSlice = size_t{16} << 10U;
// Below this, the fence after streaming stores costs more than they save.
constexpr size_t kStreamFrom = size_t{4} << 10U;

// Multiplies two polynomials modulo that of CRC32C. As in the checksum, the highest bit is the constant term.
constexpr uint32_t multiply(uint32_t left, uint32_t right) {
  constexpr uint32_t kPolynomial = 0x82f63b78;
  uint32_t product = 0;
  for (; left != 0; left <<= 1U, right = (right >> 1U) ^ ((right & 1U) * kPolynomial)) product ^= (left >> 31U) * right;
  return product;
}

// Entry n moves a checksum past 2^n bytes.
constexpr auto kShifts = [] {
  std::array<uint32_t, 64> shifts{1U << 23U};
  for (size_t n = 1; n < shifts.size(); ++n) shifts.at(n) = multiply(shifts.at(n - 1), shifts.at(n - 1));
  return shifts;
}();

void copy_portable(char* to, const char* from, size_t size) { std::memcpy(to, from, size); }

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics)
__attribute__((target("avx512f"))) void copy_avx512(char* to, const char* from, size_t size) {
  for (size_t at = 0; at < size; at += sizeof(__m512i)) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

__attribute__((target("avx2"))) void copy_avx2(char* to, const char* from, size_t size) {
  for (size_t at = 0; at < size; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
}

std::span<const LineCopy> runnable_copies() {
  static constexpr std::array<LineCopy, 3> kCopies{copy_avx512, copy_avx2, copy_portable};
  if (__builtin_cpu_supports("avx512f")) return kCopies;
  return std::span(kCopies).last(__builtin_cpu_supports("avx2") ? 2 : 1);
}

// Streaming stores are not ordered with the store that announces them.
void finish_stores() { _mm_sfence(); }
// NOLINTEND(portability-simd-intrinsics)
#else
std::span<const LineCopy> runnable_copies() {
  static constexpr std::array<LineCopy, 1> kCopies{copy_portable};
  return kCopies;
}
void finish_stores() {}
#endif

}  // namespace

uint32_t checksum(const void* data, size_t size, uint32_t before) {
  constexpr size_t kCallMax = size_t{1} << 30U;  // ISA-L takes an int.
  auto* bytes = static_cast<unsigned char*>(const_cast<void*>(data));
  uint32_t state = ~before;
  for (size_t at = 0; at < size; at += kCallMax) {
    state = crc32_iscsi(bytes + at, static_cast<int>(std::min(kCallMax, size - at)), state);
  }
  return ~state;
}

uint32_t join_checksums(uint32_t first, uint32_t second, uint64_t second_size) {
  for (size_t n = 0; second_size != 0; ++n, second_size >>= 1U) {
    if ((second_size & 1U) != 0) first = multiply(first, kShifts.at(n));
  }
  return first ^ second;
}

std::span<const LineCopy> line_copies() {
  static const std::span<const LineCopy> copies = runnable_copies();
  return copies;
}

uint32_t copy_and_checksum(void* to, const void* from, size_t size, uint32_t before, LineCopy copy_lines) {
  size_t done = 0;
  const auto step = [&](LineCopy copy, size_t bytes) {
    if (bytes == 0) return;
    const char* source = static_cast<const char*>(from) + done;
    copy(static_cast<char*>(to) + done, source, bytes);
    before = checksum(source, bytes, before);
    done += bytes;
  };
  if (size >= kStreamFrom) {
    step(copy_portable, -reinterpret_cast<uintptr_t>(to) % kLine);
    while (size - done >= kLine) step(copy_lines, std::min(kSlice, (size - done) / kLine * kLine));
    finish_stores();
  }
  step(copy_portable, size - done);
  return before;
}

}  // namespace kvside

// Owners for kernel resources.
#pragma once

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/error.h"

namespace kvside {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Millis = std::chrono::milliseconds;

// A deadline as poll() takes it. Time::max() is never.
inline int timeout_until(Time deadline, Time now = Clock::now()) {
  if (deadline == Time::max()) return -1;
  return deadline <= now
             ? 0
             : static_cast<int>(std::min<int64_t>(std::chrono::ceil<Millis>(deadline - now).count(), INT32_MAX));
}

// For what must outlive the process: labels for the operator, and the times of tickets.
inline uint64_t unix_us() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1); }
inline uint64_t unix_ms() { return unix_us() / 1000; }

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A descriptor that is readable from raise() until clear().
class Signal {
 public:
  Signal() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!fd_) throw_errno("cannot create an eventfd");
  }
  void raise() const { eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd_.get(), &count);
  }
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

// A zeroed array that takes memory only where it is touched, so it grows without ever being copied.
template <class T>
class LazyArray {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  // NOLINTNEXTLINE(bugprone-sizeof-expression): T may well be a pointer.
  explicit LazyArray(size_t count) : bytes_((count + 1) * sizeof(T)) {
    void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw_errno("cannot reserve {} bytes of address space", bytes_);
    items_ = static_cast<T*>(memory);
  }
  LazyArray(const LazyArray&) = delete;
  LazyArray& operator=(const LazyArray&) = delete;
  ~LazyArray() { munmap(items_, bytes_); }

  T& operator[](size_t index) { return items_[index]; }
  const T& operator[](size_t index) const { return items_[index]; }

 private:
  size_t bytes_;
  T* items_;
};

// A random number in [2^61, 2^62): never 0, and a valid file offset.
inline uint64_t random_id() {
  uint64_t value = 0;
  if (getentropy(&value, sizeof value) != 0) throw_errno("cannot get random bytes");
  return (value >> 3U) | (uint64_t{1} << 61U);
}

}  // namespace kvside

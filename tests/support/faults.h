// How a test steers the fault points of kvsided-faulty while it runs: through a file that both map.
#pragma once

#include <fcntl.h>

#include <atomic>

#include "base/fault.h"
#include "base/posix.h"

namespace kvside::test {

constexpr const char* kFaultsVariable = "KVS_TEST_FAULTS";

enum class Fault : uint32_t {
  kNone,
  kFail,
  kCrash,   // kill -9.
  kFreeze,  // SIGSTOP: a delay that lasts until the test thaws the process.
  kHang,    // Only the thread that got there waits, until the test disarms the point.
};

struct FaultState {
  std::atomic<Fault> fault;
  std::atomic<int64_t> skips;  // Passes that go by untouched first.
  std::atomic<int64_t> times;
  std::atomic<uint64_t> fired;
};

using FaultTable = std::array<FaultState, kFaultPoints.size()>;

// Creates the file if need be. The mapping lasts as long as the process.
inline FaultTable& map_faults(const char* path) {
  const Fd file(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  void* table = ftruncate(file.get(), sizeof(FaultTable)) == 0
                    ? mmap(nullptr, sizeof(FaultTable), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0)
                    : MAP_FAILED;
  if (table == MAP_FAILED) throw_errno("cannot map {}", path);
  return *static_cast<FaultTable*>(table);
}

}  // namespace kvside::test

// Takes the place of base/no_faults.cpp in kvsided-faulty.
#include "support/faults.h"

#include <csignal>

namespace kvside {

bool fault(FaultPoint point) {
  static const char* const path = secure_getenv(test::kFaultsVariable);
  if (path == nullptr) return false;
  static test::FaultTable& table = test::map_faults(path);

  test::FaultState& state = table.at(point.index);
  const test::Fault armed = state.fault;
  if (armed == test::Fault::kNone || state.skips-- > 0 || state.times-- <= 0) return false;
  ++state.fired;
  while (armed == test::Fault::kHang && state.fault == armed) usleep(1000);
  if (armed == test::Fault::kCrash || armed == test::Fault::kFreeze)
    (void)raise(armed == test::Fault::kCrash ? SIGKILL : SIGSTOP);
  return armed == test::Fault::kFail;
}

}  // namespace kvside

#include "base/fault.h"

namespace kvside {

bool fault(FaultPoint /*point*/) { return false; }

}  // namespace kvside

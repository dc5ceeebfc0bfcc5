#pragma once

#include <functional>

#include "base/posix.h"

namespace kvside {

// Raises the limit on open files as far as it goes, and from then on turns callers away before they reach it. Call
// before any thread starts.
void budget_descriptors();

// Whoever accepts on this socket gets only the callers that `screen` returns. It runs on the accepting thread. Once a
// call with no screen has returned, the last one runs no more.
void screen_callers(int listener, std::function<Fd(Fd caller)> screen);

}  // namespace kvside

// `kvsided --supervise`: a parent process that keeps a sidecar running, and that works as PID 1.
#pragma once

#include <functional>

#include "sidecar/loop/config.h"
#include "sidecar/startup/heartbeat.h"

namespace kvside {

constexpr int kExitFailed = 1, kExitWrongUse = 2;

// Calls `run` in a child process, again and again, until SIGTERM or SIGINT. Returns the last child's exit status. With
// no settings, and after a child has found one wrong, it asks `read` for new ones. Call it before any thread starts.
int supervise(std::optional<Config> config, const std::function<std::optional<Config>()>& read,
              const std::function<int(const Config&, Pulse*)>& run);

}  // namespace kvside

#pragma once

#include "sidecar/loop/jobs.h"
#include "sidecar/loop/workers.h"

namespace kvside {

// Copies ranges within the arena, in order, off the request loop.
class Copier {
 public:
  Copier(Reactor& reactor, std::span<char> arena, Jobs& jobs) : arena_(arena), jobs_(jobs), background_(reactor) {}

  // The two lists have as many bytes, and none in common. The job that has this transfer hears when it has landed.
  void copy(uint64_t transfer, std::vector<payload::Range> from, std::vector<payload::Range> into);

 private:
  std::span<char> arena_;
  Jobs& jobs_;
  Background background_;
};

}  // namespace kvside

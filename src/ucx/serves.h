#pragma once

#include <list>

#include "ucx/worker.h"

namespace kvside::ucx {

// The owner's side of transfers. Those on one channel take turns, a fragment each, so a large one delays no other.
class Serves {
 public:
  Serves(Worker& worker, std::span<const char> arena);

  void start(const Asked& ask, uint64_t tag, std::vector<Range> ranges);
  void refuse(uint64_t channel, uint64_t transfer);
  void stop(uint64_t tag);

  // Sends what the channels have room for, and returns whether there was any.
  bool pump();

  std::vector<Asked> asked;  // For the engine to pass on.

 private:
  struct Serve {
    uint64_t tag, transfer;
    std::vector<Range> ranges;  // What is left of them, from `next` on.
    size_t next = 0;
    uint64_t position = 0;
  };

  void send_fragment(uint64_t channel, Serve& serve);

  Worker& worker_;
  std::span<const char> arena_;
  std::map<uint64_t, std::list<Serve>> channels_;
};

}  // namespace kvside::ucx

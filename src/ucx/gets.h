#pragma once

#include <deque>

#include "ucx/landing.h"
#include "ucx/worker.h"

namespace kvside::ucx {

// Keeps RDMA reads in flight. The queues of one lane take turns, a read each, so a large transfer delays no other.
//
// It counts each landing's reads in flight, and issues no read for a landing that has ended.
class Gets {
 public:
  explicit Gets(Worker& worker) : worker_(worker) {}

  void add(uint64_t lane, uint64_t queue, const std::shared_ptr<Landing>& landing, std::vector<Get> gets);
  // Tells landings of the reads that are over, in order, and calls `moved` after each. Returns whether it did anything.
  bool pump(const std::function<void(const Landing&)>& moved);

 private:
  struct Batch {
    std::weak_ptr<Landing> landing;
    std::vector<Get> gets;
    size_t next = 0;
  };
  struct Flight {
    std::shared_ptr<Landing> landing;
    uint64_t size;
    Operation operation;
  };
  struct Lane {
    std::map<uint64_t, std::deque<Batch>> queues;
    uint64_t last_turn = 0;
    std::deque<Flight> flights;
    uint64_t bytes_in_flight = 0;
  };

  bool retire(uint64_t id, Lane& lane, const std::function<void(const Landing&)>& moved);
  bool issue(uint64_t id, Lane& lane);

  Worker& worker_;
  std::map<uint64_t, Lane> lanes_;
};

}  // namespace kvside::ucx

#pragma once

#include <cstdint>

namespace kvside::disk {

// What the operator is told. All are zero without a disk tier.
struct Counters {
  uint64_t objects = 0, bytes_capacity = 0, bytes_used = 0;
  uint64_t backlog = 0;  // Objects that are not written yet.
  uint64_t bytes_read = 0, bytes_written = 0;
  uint64_t writes_dropped = 0, writes_declined = 0;  // In objects.
  uint64_t budget_left = 0;                          // In bytes.
  uint64_t damaged = 0;                              // Records and objects.
  uint64_t errors = 0;                               // Batches that failed.
  uint64_t drives_lost = 0;
};

}  // namespace kvside::disk

#pragma once

#include <future>

#include "device/copy.h"
#include "device/runs.h"

namespace kvside::device {

// Copies in rounds: each takes the objects that have become final since the one before. While a round is copied, other
// threads check its objects against their checksums.
class Load final : public Copy {
 public:
  Load(Tensors& tensors, kvs_id lease, std::span<const kvs_placement> placements, Runs runs, void* stream);

  void commit() override { throw Error(KVS_INVALID, "a load has nothing to commit"); }

 private:
  Progress step() override;
  void release() override;
  // Returns whether the lease is still pulling.
  bool poll(kvs_lock_result& result) const;
  // Adds the placement's move, or fails it.
  void place(size_t index, const kvs_lock_result& result, Moves& moves);

  void start_check();
  // Fails the placements of damaged objects, and reports those to the sidecar.
  void end_check();

  kvs_id lease_;
  std::vector<kvs_placement> placements_;
  Runs runs_;
  std::vector<size_t> waiting_;  // Indices of the placements that no round has taken, the earliest key last.
  std::vector<std::pair<size_t, kvs_object>> round_;  // Placements that are being copied, with their objects.
  std::future<std::vector<uint8_t>> check_;  // Which of them are damaged. Last, since its thread reads the round.
};

}  // namespace kvside::device

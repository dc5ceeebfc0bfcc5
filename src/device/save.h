#pragma once

#include "device/copy.h"
#include "device/runs.h"

namespace kvside::device {

// Reserves and gathers, then waits for the caller's verdict.
class Save final : public Copy {
 public:
  // The saves of a lane share `last_timeout`, so that those which queued up behind a silent sidecar fail together.
  // `previous` is the lane's save before this one.
  Save(Tensors& tensors, const kvs_batch& batch, uint32_t group, const uint32_t* lengths, const uint32_t* blocks,
       void* stream, Time& last_timeout, std::weak_ptr<const Save> previous);

  void commit() override;

 private:
  Progress step() override;
  void release() override;
  // The parent may be among the objects of the previous save.
  [[nodiscard]] bool awaits_parent() const;
  void gather();
  void store();
  // Throws if a call to the sidecar has timed out while this save waited for its turn.
  void need_sidecar() const;
  // Notes a timeout, and passes the status on.
  kvs_status heard(kvs_status status);
  void record(size_t index, kvs_status status);

  kvs_namespace* space_;
  uint32_t flags_;
  std::vector<std::string> keys_;
  std::string parent_;
  uint32_t group_;
  Runs runs_;
  std::weak_ptr<const Save> previous_;
  bool is_released_ = false;
  std::atomic<Time> asked_ = Clock::now();  // When it was started, and then when it was committed.
  Time& last_timeout_;
  kvs_id reservation_ = 0;
};

}  // namespace kvside::device

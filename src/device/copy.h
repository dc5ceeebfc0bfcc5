#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>

#include "base/posix.h"
#include "device/tensors.h"

namespace kvside::device {

// A load or a save. A lane's thread advances it, and any thread may wait for it, also after its device has gone.
class Copy {
 public:
  enum class Progress {
    kWorked,
    kPolling,   // It waits for a peer, a stream or the arena's registration, and none will wake the lane.
    kSleeping,  // It waits for a commit or a cancel.
    kEnded,
  };

  Copy(Tensors& tensors, size_t blocks, void* stream);
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  virtual ~Copy() = default;

  // Does what can be done without waiting for a peer, a stream or the caller.
  Progress advance();

  virtual void commit() = 0;
  void cancel() { decide(Verdict::kCancel); }
  bool wait_layer(uint32_t layer, void* stream, Millis wait);
  // Returns false if it has not ended. Otherwise it fills `statuses` and throws the first failure.
  bool wait(Millis wait, kvs_status* statuses);
  void wait_for_end();

 protected:
  enum class Verdict { kNone, kCommit, kCancel };

  // If it throws, every block fails.
  virtual Progress step() = 0;
  // Gives up what is still held in the arena. No job is running any more.
  virtual void release() = 0;

  // The first verdict stands, and is returned.
  Verdict decide(Verdict wanted);
  [[nodiscard]] Verdict verdict() const { return verdict_; }

  // Makes the arena of this lease or reservation the one to copy with.
  const Arena& use_arena_of(kvs_id id);
  // No step() follows until the copier can reach the objects, and has the moves. After the last moves, a layer that has
  // been queued is complete.
  void queue(Direction direction, Moves moves, bool are_last);
  [[nodiscard]] bool is_idle() const { return queue_ == nullptr || queue_->is_idle(); }
  void set_status(size_t block, kvs_status status) { statuses_[block] = status; }
  // Keeps the cause of the first failure.
  void fail(size_t block, const Error& error);

  Tensors& tensors_;

 private:
  struct Round {
    Direction direction;
    Moves moves;
    bool are_last;
    uint64_t end_offset = 0;
  };

  // Returns false if the round must wait for the registration.
  bool submit_round();
  void fail_all(const Error& error);
  void end();

  void* stream_;
  uint32_t layer_count_;
  std::shared_ptr<const Arena> arena_;
  std::atomic<Verdict> verdict_ = Verdict::kNone;

  // These are the lane's until the end.
  std::optional<Round> unsubmitted_;
  std::vector<kvs_status> statuses_;
  size_t first_failed_ = SIZE_MAX;
  std::string cause_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Queue> queue_;  // Other threads use it only under the mutex, once a layer has been queued.
  uint32_t layers_queued_ = 0;
  bool has_ended_ = false;
};

}  // namespace kvside::device

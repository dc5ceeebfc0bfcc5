#include "device/copy.h"

namespace kvside::device {

Copy::Copy(Tensors& tensors, size_t blocks, void* stream)
    : tensors_(tensors), stream_(stream), layer_count_(tensors.geometry.layers.size()), statuses_(blocks, KVS_OK) {}

Copy::Progress Copy::advance() {
  try {
    if (!submit_round()) return Progress::kPolling;
    if (const Progress progress = step(); progress != Progress::kEnded) return progress;
  } catch (const Error& error) {
    fail_all(error);
  } catch (const std::exception& error) {
    fail_all(Error(KVS_SYSTEM, "{}", error.what()));
  }
  end();
  return Progress::kEnded;
}

void Copy::end() {
  std::unique_lock guard(mutex_);
  queue_.reset();
  layers_queued_ = layer_count_;
  changed_.notify_all();
  guard.unlock();
  release();
  arena_.reset();
  guard.lock();
  has_ended_ = true;
  changed_.notify_all();
}

bool Copy::wait_layer(uint32_t layer, void* stream, Millis wait) {
  if (layer >= layer_count_) throw Error(KVS_INVALID, "layer {} is past the device's {}", layer, layer_count_);
  std::unique_lock guard(mutex_);
  const auto is_ready = [&] { return layer < layers_queued_; };
  if (wait != Millis::zero()) changed_.wait_for(guard, wait, is_ready);
  if (is_ready() && queue_ != nullptr) queue_->hold_back(stream, layer);
  return is_ready();
}

bool Copy::wait(Millis wait, kvs_status* statuses) {
  std::unique_lock guard(mutex_);
  if (wait != Millis::zero()) changed_.wait_for(guard, wait, [&] { return has_ended_; });
  if (!has_ended_) return false;
  if (statuses != nullptr) std::ranges::copy(statuses_, statuses);
  if (first_failed_ != SIZE_MAX) throw Error(statuses_[first_failed_], "{}", cause_);
  return true;
}

void Copy::wait_for_end() {
  std::unique_lock guard(mutex_);
  changed_.wait(guard, [&] { return has_ended_; });
}

Copy::Verdict Copy::decide(Verdict wanted) {
  Verdict before = Verdict::kNone;
  return verdict_.compare_exchange_strong(before, wanted) ? wanted : before;
}

const Arena& Copy::use_arena_of(kvs_id id) {
  if (arena_ == nullptr) arena_ = tensors_.arena_of(id);
  return *arena_;
}

void Copy::queue(Direction direction, Moves moves, bool are_last) {
  Round& round = unsubmitted_.emplace(Round{direction, std::move(moves), are_last});
  for (uint32_t group = 0; group < round.moves.size(); ++group) {
    for (const Move& move : round.moves[group]) {
      round.end_offset = std::max(round.end_offset, move.arena_offset + tensors_.group(group).object_bytes);
    }
  }
  submit_round();
}

bool Copy::submit_round() {
  if (!unsubmitted_) return true;
  if (arena_->window->ready_bytes() < unsubmitted_->end_offset) {
    if (verdict() == Verdict::kCancel) throw Error(KVS_CANCELLED, "the copy was cancelled");
    return false;
  }
  const Round round = std::move(*unsubmitted_);
  unsubmitted_.reset();
  if (queue_ == nullptr) queue_ = tensors_.copier->make_queue(stream_);
  queue_->copy(round.direction, *arena_->window, round.moves, [&](uint32_t layer) {
    if (!round.are_last) return;
    const std::scoped_lock guard(mutex_);
    layers_queued_ = layer + 1;
    changed_.notify_all();
  });
  return true;
}

void Copy::fail(size_t block, const Error& error) {
  statuses_[block] = error.status();
  if (block > first_failed_) return;
  first_failed_ = block;
  cause_ = error.what();
}

void Copy::fail_all(const Error& error) {
  for (size_t block = 0; block < statuses_.size(); ++block) fail(block, error);
}

}  // namespace kvside::device

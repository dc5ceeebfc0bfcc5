#include "device/load.h"

#include "base/parallel.h"

namespace kvside::device {
namespace {

// A thread takes some tens of microseconds to start, and several times that to check this much.
constexpr uint64_t kCheckedBytesPerThreadLeast = uint64_t{2} << 20U;

}  // namespace

Load::Load(Tensors& tensors, kvs_id lease, std::span<const kvs_placement> placements, Runs runs, void* stream)
    : Copy(tensors, placements.size(), stream),
      lease_(lease),
      placements_(placements.begin(), placements.end()),
      runs_(std::move(runs)) {
  kvs_lock_result result{};
  poll(result);
  for (size_t index = 0; index < placements.size(); ++index) {
    const kvs_placement& placement = placements[index];
    (void)tensors.group(placement.group);
    for (const uint32_t block : runs_[index]) {
      if (block != KVS_NO_BLOCK) tensors.check_block(placement.group, block);
    }
    if (placement.rank >= result.space_count) {
      throw Error(KVS_INVALID, "rank {} is past the lease's {} namespaces", placement.rank, result.space_count);
    }
    waiting_.push_back(index);
  }
  std::ranges::sort(waiting_, std::greater(), [&](size_t index) { return placements[index].key; });
}

bool Load::poll(kvs_lock_result& result) const {
  result.struct_size = sizeof result;
  const kvs_status status = kvs_result(tensors_.client, lease_, 0, 0, &result);
  if (status != KVS_RUNNING) must(status);
  return status == KVS_RUNNING;
}

Copy::Progress Load::step() {
  if (check_.valid()) {
    if (check_.wait_for(Millis::zero()) == std::future_status::timeout) return Progress::kPolling;
    end_check();
  }
  if (!is_idle()) return Progress::kPolling;
  if (waiting_.empty()) return Progress::kEnded;
  if (verdict() == Verdict::kCancel) {
    const Error cancelled(KVS_CANCELLED, "the load was cancelled");
    for (const size_t index : waiting_) fail(index, cancelled);
    return Progress::kEnded;
  }

  kvs_lock_result result{};
  const bool is_pulling = poll(result);
  const auto has_next = [&] {
    return !waiting_.empty() && (!is_pulling || placements_[waiting_.back()].key < result.key_count);
  };
  if (!has_next()) return Progress::kPolling;
  use_arena_of(lease_);
  Moves moves(tensors_.geometry.groups.size());
  for (; has_next(); waiting_.pop_back()) place(waiting_.back(), result, moves);
  start_check();
  queue(Direction::kScatter, std::move(moves), waiting_.empty());
  return Progress::kWorked;
}

void Load::place(size_t index, const kvs_lock_result& result, Moves& moves) {
  const auto [key, rank, group, _] = placements_[index];
  const kvs_object object = key < result.key_count ? result.objects[key * result.space_count + rank] : kvs_object{};
  const uint64_t bytes = tensors_.group(group).object_bytes, length = runs_[index].size();
  if (object.data == nullptr) {
    const kvs_status why = result.shortfall != KVS_OK ? result.shortfall : KVS_NOT_FOUND;
    fail(index, Error(why, "the lease has no object for key {} of rank {}: {}", key, rank, kvs_status_name(why)));
  } else if (object.size != length * bytes) {
    fail(index, Error(KVS_LAYOUT_MISMATCH, "key {} of rank {} has {} bytes, but its place in group {} has {}", key,
                      rank, object.size, group, length * bytes));
  } else {
    runs_.add_moves(index, offset_in(use_arena_of(lease_).mapping->readable, object.data), bytes, moves[group]);
    round_.emplace_back(index, object);
  }
}

// A small round gets no thread: the lane checks it once the copy is queued.
void Load::start_check() {
  uint64_t bytes = 0;
  for (const auto& [index, object] : round_) bytes += object.size;
  const size_t threads = std::min<uint64_t>(tensors_.check_threads, bytes / kCheckedBytesPerThreadLeast);
  const Arena& arena = use_arena_of(lease_);
  check_ = std::async(
      threads == 0 ? std::launch::deferred : std::launch::async | std::launch::deferred, [this, threads, &arena] {
        std::vector<uint8_t> is_bad(round_.size());
        parallel_for(round_.size(), threads, [&](size_t i) {
          const kvs_object& object = round_[i].second;
          // Through the copier's view, whose pages are mapped already.
          const char* const data = arena.window->for_scatter + offset_in(arena.mapping->readable, object.data);
          is_bad[i] = kvs_checksum(data, object.size) != object.checksum ? 1 : 0;
        });
        return is_bad;
      });
}

void Load::end_check() {
  const std::vector<uint8_t> is_bad = check_.get();
  std::vector<kvs_object> damaged;
  for (size_t i = 0; i < round_.size(); ++i) {
    if (is_bad[i] == 0) continue;
    const auto& [index, object] = round_[i];
    fail(index, Error(KVS_CORRUPT, "key {} of rank {} does not match its checksum", placements_[index].key,
                      placements_[index].rank));
    damaged.push_back(object);
  }
  round_.clear();
  kvs_verify(tensors_.client, damaged.data(), damaged.size(), nullptr);
}

void Load::release() {
  check_ = {};  // Waits for its threads, which read the lease's objects.
  kvs_unlock_async(tensors_.client, lease_);
}

}  // namespace kvside::device

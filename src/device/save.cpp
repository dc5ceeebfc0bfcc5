#include "device/save.h"

#include "base/bytes.h"
#include "base/entry.h"

namespace kvside::device {
namespace {

std::string key_of(kvs_bytes key) {
  if (key.data == nullptr || key.size == 0) throw Error(KVS_INVALID, "a key cannot be empty");
  if (key.size > KVS_KEY_BYTES_MAX) throw Error(KVS_LIMIT, "a key has at most {} bytes", KVS_KEY_BYTES_MAX);
  return std::string(as_view(key));
}

size_t checked_count(const kvs_batch& batch) {
  if (batch.key_count > KVS_KEYS_MAX) throw Error(KVS_LIMIT, "a save has at most {} keys", KVS_KEYS_MAX);
  return batch.key_count;
}

}  // namespace

Save::Save(Tensors& tensors, const kvs_batch& batch, uint32_t group, const uint32_t* lengths, const uint32_t* blocks,
           void* stream, Time& last_timeout, std::weak_ptr<const Save> previous)
    : Copy(tensors, checked_count(batch), stream),
      space_(&need(batch.space, "the namespace")),
      flags_(batch.flags),
      parent_(batch.parent.size != 0 ? key_of(batch.parent) : ""),
      group_(group),
      runs_(batch.key_count, lengths, blocks),
      previous_(std::move(previous)),
      last_timeout_(last_timeout) {
  if (tensors.group(group).has_gap) throw Error(KVS_INVALID, "group {} has a gap, so it cannot be saved", group);
  for (const kvs_bytes key : need(batch.keys, batch.key_count, "keys")) keys_.push_back(key_of(key));
  for (size_t key = 0; key < keys_.size(); ++key) {
    for (const uint32_t block : runs_[key]) tensors.check_block(group, block);
  }
}

void Save::commit() {
  asked_ = Clock::now();
  if (decide(Verdict::kCommit) != Verdict::kCommit) throw Error(KVS_INVALID, "the save has been cancelled");
}

Copy::Progress Save::step() {
  if (keys_.empty()) return Progress::kEnded;
  if (!is_idle()) return Progress::kPolling;
  if (verdict() == Verdict::kCancel) throw Error(KVS_CANCELLED, "the save was cancelled");
  if (reservation_ == 0) {
    if (awaits_parent()) return Progress::kPolling;
    gather();
    return reservation_ != 0 ? Progress::kWorked : Progress::kEnded;
  }
  if (verdict() != Verdict::kCommit) return Progress::kSleeping;
  store();
  return Progress::kEnded;
}

bool Save::awaits_parent() const {
  const std::shared_ptr<const Save> previous = parent_.empty() ? nullptr : previous_.lock();
  return previous && !previous->is_released_ && previous->verdict() == Verdict::kCommit;
}

void Save::gather() {
  need_sidecar();
  std::vector<kvs_bytes> keys;
  for (const std::string& key : keys_) keys.push_back(as_bytes(key));
  const kvs_batch batch{sizeof batch, flags_, space_, keys.data(), keys.size(), as_bytes(parent_)};
  const uint64_t block_bytes = tensors_.group(group_).object_bytes;
  std::vector<size_t> sizes(keys.size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = runs_[i].size() * block_bytes;
  std::vector<kvs_slot> slots(keys.size(), {nullptr, KVS_NO_ROOM});
  const kvs_status status = heard(kvs_reserve(tensors_.client, &batch, sizes.data(), slots.data(), &reservation_));
  if (status == KVS_NO_ROOM) {
    for (size_t i = 0; i < slots.size(); ++i) record(i, slots[i].status);
    return;
  }
  must(status);

  const kvs_mapping& arena = *use_arena_of(reservation_).mapping;
  Moves moves(tensors_.geometry.groups.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].data != nullptr)
      runs_.add_moves(i, offset_in(arena.writable, slots[i].data), block_bytes, moves[group_]);
  }
  queue(Direction::kGather, std::move(moves), true);
}

void Save::store() {
  need_sidecar();
  std::vector<kvs_status> statuses(keys_.size());
  must(heard(kvs_commit(tensors_.client, std::exchange(reservation_, 0), statuses.data())));
  for (size_t i = 0; i < statuses.size(); ++i) record(i, statuses[i]);
}

void Save::release() {
  is_released_ = true;
  if (reservation_ != 0) kvs_abort_async(tensors_.client, reservation_);
}

void Save::need_sidecar() const {
  if (asked_.load() < last_timeout_) throw Error(KVS_TIMEOUT, "the sidecar did not answer the save before this one");
}

kvs_status Save::heard(kvs_status status) {
  if (status == KVS_TIMEOUT) last_timeout_ = Clock::now();
  return status;
}

void Save::record(size_t index, kvs_status status) {
  if (status == KVS_OK || status == KVS_EXISTS || status == KVS_DECLINED) return set_status(index, status);
  fail(index, Error(status, "key {} was not stored: {}", index, kvs_status_name(status)));
}

}  // namespace kvside::device

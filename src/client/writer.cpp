// The calls that store: reserve, commit, abort and put.
#include "base/checksum.h"
#include "base/parallel.h"
#include "client/client.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

size_t count_status(std::span<const kvs_slot> slots, kvs_status status) {
  return std::ranges::count(slots, status, &kvs_slot::status);
}

[[noreturn]] void throw_no_room(std::span<const kvs_slot> slots, const size_t* sizes) {
  const size_t first = std::ranges::find(slots, KVS_NO_ROOM, &kvs_slot::status) - slots.begin();
  throw Error(
      KVS_NO_ROOM,
      "no room for an object of {} bytes: the arena or the namespace's quota is too small, or too much of it is held",
      sizes[first]);
}

}  // namespace

kvs_id kvs_client::reserve(const kvs_batch& batch, const size_t* sizes, kvs_slot* slots) {
  Request request = request_for("reserve", {&batch.space, 1}, {batch.keys, batch.key_count});
  request.near = near;
  request.unchained = (batch.flags & KVS_BATCH_UNCHAINED) != 0;
  request.optional = (batch.flags & KVS_BATCH_OPTIONAL) != 0;
  request.parent = as_view(batch.parent);
  request.sizes.assign(sizes, sizes + batch.key_count);
  const std::span all(slots, batch.key_count);
  const kvs_id id = acquire(request, [&](const Answer& answer) {
    const Arena& arena = *answer.view->arena;
    const kvs_status missed = request.optional && answer.reply.declined ? KVS_DECLINED : KVS_NO_ROOM;
    for (size_t key = 0; key < all.size(); ++key) {
      const Extent extent = extent_at(answer.reply.extents, key);
      if ((extent.flags & Extent::kWritable) == 0) {
        all[key] = {nullptr, extent.flags != 0 ? KVS_EXISTS : missed};
      } else if (extent.size == sizes[key]) {
        all[key] = {arena.writable(extent), KVS_OK};
      } else {
        throw Error(KVS_INVALID, "the sidecar's reply does not fit the reservation");
      }
    }
    const std::scoped_lock guard(writable_mutex_);
    reservations_.emplace(request.id, Reservation{answer.view->arena, {all.begin(), all.end()}, request.sizes});
  });
  if (count_status(all, KVS_OK) == 0 && count_status(all, KVS_NO_ROOM) != 0) {
    abort(id);
    throw_no_room(all, sizes);
  }
  return id;
}

void kvs_client::commit(kvs_id id, const kvs_bytes* values, kvs_status* statuses) {
  if (tasks.is_written(id)) {
    abort(id);
    throw Error(KVS_INVALID, "a task still writes reservation {}, so nothing was stored; wait for its end first", id);
  }
  const Reservation reservation = take_reservation(id);
  const std::vector<kvs_slot>& slots = reservation.slots;
  size_t bytes = 0;
  for (size_t key = 0; key < slots.size(); ++key) bytes += slots[key].data != nullptr ? reservation.sizes[key] : 0;

  Request request{.verb = "commit", .checksums = std::vector<uint64_t>(slots.size()), .target = id};
  parallel_for(slots.size(), threads_for(bytes), [&](size_t key) {
    if (slots[key].data == nullptr) return;
    request.checksums[key] = values != nullptr ? copy_and_checksum(slots[key].data, values[key].data, values[key].size)
                                               : checksum(slots[key].data, reservation.sizes[key]);
  });
  const Answer answer = finish(std::move(request));
  const Reply& reply = answer.reply;
  if (reply.status == KVS_NOT_FOUND && (!answer.was_resent || reply.arena_id != reservation.arena->id())) {
    throw Error(KVS_STALE, "the arena was wiped while its objects were being written");
  }
  for (size_t key = 0; statuses != nullptr && key < slots.size(); ++key) {
    const bool is_news = slots[key].status == KVS_OK && key < reply.statuses.size();
    statuses[key] = is_news ? to_status(reply.statuses[key]) : slots[key].status;
  }
}

void kvs_client::abort(kvs_id id) {
  take_reservation(id);
  finish({.verb = "abort", .target = id});
}

void kvs_client::abort_async(kvs_id id) {
  take_reservation(id);
  watcher.give_up(id);
}

void kvs_client::put(const kvs_batch& batch, const kvs_bytes* values, kvs_status* statuses) {
  std::vector<size_t> sizes(batch.key_count);
  for (size_t key = 0; key < sizes.size(); ++key) {
    if (values[key].data == nullptr && values[key].size != 0) throw Error(KVS_INVALID, "value {} is NULL", key);
    sizes[key] = values[key].size;
  }
  std::vector<kvs_slot> slots(batch.key_count);
  try {
    commit(reserve(batch, sizes.data(), slots.data()), values, statuses);
  } catch (const Error& error) {
    if (error.status() == KVS_NO_ROOM && statuses != nullptr)
      std::ranges::transform(slots, statuses, &kvs_slot::status);
    throw;
  }
  if (count_status(slots, KVS_NO_ROOM) != 0) throw_no_room(slots, sizes.data());
}

kvs_client::Reservation kvs_client::take_reservation(kvs_id id) {
  const std::scoped_lock guard(writable_mutex_);
  auto found = reservations_.extract(id);
  if (!found) throw Error(KVS_NOT_FOUND, "there is no reservation {}", id);
  return std::move(found.mapped());
}

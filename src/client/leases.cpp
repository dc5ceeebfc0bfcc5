#include "client/leases.h"

namespace kvside {

// This may fault pages in, so it runs outside the mutex.
std::vector<kvs_object> Leases::locate(const Arena& arena, const Reply& reply) {
  std::vector<kvs_object> objects(extent_count(reply.extents));
  for (size_t i = 0; i < objects.size(); ++i) {
    const Extent extent = extent_at(reply.extents, i);
    if ((extent.flags & Extent::kPresent) == 0) continue;
    objects[i] = {.data = arena.readable(extent),
                  .size = extent.size,
                  .checksum = extent.checksum,
                  .flags = (extent.flags & Extent::kPulled) != 0 ? KVS_OBJECT_PULLED : 0};
    if ((extent.flags & Extent::kFromDisk) != 0) objects[i].flags |= KVS_OBJECT_FROM_DISK;
    if ((extent.flags & Extent::kFromObjectStore) != 0) objects[i].flags |= KVS_OBJECT_FROM_OBJECT_STORE;
  }
  return objects;
}

// `objects` begin at the first key that was not final.
void Leases::take(Lease& lease, const Reply& reply, std::span<const kvs_object> objects) {
  kvs_lock_result& result = lease.result;
  const size_t ranks = result.space_count;
  const size_t final_keys = std::min<uint64_t>(reply.count, lease.objects.size() / ranks);
  for (size_t key = result.key_count; key < final_keys; ++key) {
    const auto ranked = objects.first(std::min(ranks, objects.size()));
    objects = objects.subspan(ranked.size());
    size_t present = 0;
    uint32_t flags = 0;
    for (const kvs_object& object : ranked) {
      present += object.data != nullptr ? 1 : 0;
      flags |= object.flags;
    }
    const bool is_hit = present == ranks;
    // A prefix has gaps only where the lease that was joined had unlocked some keys.
    if (!is_hit && !lease.each && !lease.asked.is_join) break;
    if (!is_hit && !lease.each) continue;
    std::ranges::copy(ranked, &lease.objects[key * ranks]);
    result.key_count = key + 1;
    result.hits += is_hit ? 1 : 0;
    result.peer_hits += is_hit && (flags & KVS_OBJECT_PULLED) != 0 ? 1 : 0;
    result.disk_hits += is_hit && flags == KVS_OBJECT_FROM_DISK ? 1 : 0;
  }
  result.shortfall = to_status(reply.shortfall);
  // A sidecar of release 0.1.0 does not know the field `cut`.
  if (lease.asked.is_cut && result.hits == lease.asked.keys) result.shortfall = KVS_LIMIT;
}

void Leases::add(uint64_t id, const Asked& asked, const Reply& reply, std::shared_ptr<const Arena> arena) {
  check_counts(asked.keys, reply.ranks);
  const std::vector<kvs_object> objects = locate(*arena, reply);
  const bool is_running = reply.status == KVS_RUNNING;
  const size_t room = asked.keys * reply.ranks;
  Lease lease{.asked = asked,
              .arena = std::move(arena),
              .incarnation = reply.incarnation,
              .each = reply.each,
              .objects = std::vector<kvs_object>(is_running || reply.each ? room : std::min(room, objects.size())),
              .result = {.space_count = reply.ranks}};
  lease.result.objects = lease.objects.data();
  take(lease, reply, objects);

  const std::scoped_lock guard(mutex_);
  const bool has_news = !is_running || lease.result.key_count != 0;
  leases_.emplace(id, std::move(lease));
  if (is_running) running_.insert(id);
  news_.set(id, has_news);
}

void Leases::advance(uint64_t id, const Reply& reply) {
  std::unique_lock guard(mutex_);
  if (!running_.contains(id)) return;
  const std::shared_ptr<const Arena> arena = get(id).arena;
  guard.unlock();
  if (!reply.error.empty() || reply.arena_id != arena->id()) return end_task(id, KVS_STALE);
  const std::vector<kvs_object> objects = locate(*arena, reply);
  guard.lock();
  if (!running_.contains(id)) return;

  Lease& lease = get(id);
  const size_t before = lease.result.key_count;
  take(lease, reply, objects);
  const bool has_ended = reply.status != KVS_RUNNING;
  // A lease outlives a restart of the sidecar, but its task does not.
  if (has_ended && reply.incarnation != lease.incarnation && lease.result.hits < lease.asked.keys) {
    lease.result.shortfall = KVS_STALE;
  }
  if (has_ended || lease.result.key_count != before) announce(id, has_ended);
}

void Leases::end_task(uint64_t id, kvs_status shortfall) {
  const std::scoped_lock guard(mutex_);
  if (!running_.contains(id)) return;
  Lease& lease = get(id);
  lease.result.shortfall = shortfall;
  if (lease.each) lease.result.key_count = lease.asked.keys;
  announce(id, true);
}

std::vector<Leases::Running> Leases::running() const {
  const std::scoped_lock guard(mutex_);
  std::vector<Running> all;
  for (const uint64_t id : running_) {
    const Lease& lease = leases_.at(id);
    all.push_back({id, lease.result.key_count, lease.asked.deadline});
  }
  return all;
}

kvs_status Leases::result(uint64_t id, size_t at_least, Millis wait, kvs_lock_result& result) {
  std::unique_lock guard(mutex_);
  const auto is_ready = [&] { return !running_.contains(id) || get(id).result.key_count >= at_least; };
  if (wait != Millis::zero() && !is_ready()) progress_.wait_for(guard, wait, is_ready);
  const uint32_t struct_size = result.struct_size;
  result = get(id).result;
  result.struct_size = struct_size;
  news_.set(id, false);
  return running_.contains(id) ? KVS_RUNNING : KVS_OK;
}

void Leases::remove(uint64_t id) {
  decltype(leases_)::node_type ended;  // May hold the last of an arena, which is slow to unmap.
  const std::scoped_lock guard(mutex_);
  get(id);
  ended = leases_.extract(id);
  news_.set(id, false);
  if (running_.erase(id) != 0) progress_.notify_all();
}

std::vector<uint64_t> Leases::remove_keys(uint64_t id, std::span<const size_t> indices) {
  const std::scoped_lock guard(mutex_);
  Lease& lease = get(id);
  const size_t final_keys = running_.contains(id) ? lease.result.key_count : lease.asked.keys;
  std::set<uint64_t> held;
  for (const size_t key : indices) {
    if (key >= final_keys) throw Error(KVS_INVALID, "key {} is past the lease's {} final keys", key, final_keys);
    if (key < lease.result.key_count) held.insert(key);
  }
  const size_t ranks = lease.result.space_count;
  for (const uint64_t key : held) std::fill_n(&lease.objects[key * ranks], ranks, kvs_object{});
  return {held.begin(), held.end()};
}

void Leases::check(uint64_t id) {
  const std::scoped_lock guard(mutex_);
  get(id);
}

bool Leases::is_delivery(uint64_t id) {
  const std::scoped_lock guard(mutex_);
  return get(id).asked.delivery != nullptr;
}

std::shared_ptr<const Arena> Leases::arena(uint64_t id) {
  const std::scoped_lock guard(mutex_);
  return get(id).arena;
}

std::map<uint64_t, std::vector<uint64_t>> Leases::entries_at(std::set<const void*> addresses) const {
  const std::scoped_lock guard(mutex_);
  std::map<uint64_t, std::vector<uint64_t>> found;
  for (const auto& [id, lease] : leases_) {
    for (size_t entry = 0; entry < lease.objects.size() && !addresses.empty(); ++entry) {
      if (addresses.erase(lease.objects[entry].data) != 0 && found[id].size() < KVS_KEYS_MAX)
        found[id].push_back(entry);
    }
  }
  return found;
}

bool Leases::empty() const {
  const std::scoped_lock guard(mutex_);
  return leases_.empty();
}

Leases::Lease& Leases::get(uint64_t id) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) throw Error(KVS_NOT_FOUND, "there is no lease {}", id);
  return found->second;
}

void Leases::announce(uint64_t id, bool has_ended) {
  if (has_ended) running_.erase(id);
  news_.set(id, true);
  progress_.notify_all();
}

}  // namespace kvside

#include "sidecar/store/objects.h"

#include "shm/hash.h"

namespace kvside {
namespace {

// One turn of a sweep takes some tens of microseconds.
constexpr unsigned kSweepSteps = 2048, kSweepStepsPerRemoval = 16;
// The chain of a reserved orphan. Every real chain has an odd number.
constexpr uint32_t kOrphanChain = 2;

}  // namespace

uint32_t Objects::seal_of(const ObjectRecord& object, NamespaceId space) {
  constexpr size_t kFirst = offsetof(ObjectRecord, serial);
  return identity(space, {reinterpret_cast<const char*>(&object) + kFirst,
                          offsetof(ObjectRecord, key_bytes) - kFirst + object.key_size});
}

Objects::Objects(Records& records, Index& index, Namespaces& namespaces, EvictionPolicy policy, std::span<char> arena,
                 uint64_t zone_bytes)
    : records_(records),
      arena_(arena),
      table_(records.objects),
      index_(index),
      namespaces_(namespaces),
      allocator_(records.capacity(), table_.all().size(), zone_bytes),
      eviction_(table_.all(), policy, records.capacity()),
      expiry_list_(table_.all().size()),
      own_expiries_(table_.all().size()),
      is_retained_(table_.all().size()) {
  std::vector<std::pair<uint64_t, Slot>> by_offset;
  by_offset.reserve(table_.count());
  for (Slot slot = 1; slot < table_.count(); ++slot) {
    if (table_[slot].state != State::kFree && is_whole(table_[slot])) by_offset.emplace_back(table_[slot].offset, slot);
  }
  std::sort(by_offset.begin(), by_offset.end());
  std::vector<bool> placed(table_.count());
  uint64_t end = 0;
  for (const auto& [offset, slot] : by_offset) {
    const uint64_t bytes = extent_bytes(table_[slot].size), past = bytes_past_capacity(table_[slot]);
    if (offset < end || (past != bytes && !allocator_.claim(slot, offset, bytes - past))) continue;
    placed[slot] = true;
    end = offset + bytes;
    if (past != 0) past_capacity_.push_back(slot);
  }

  std::vector<Slot> live;
  for (Slot slot = table_.count(); slot-- > 1;) {
    if (placed[slot]) {
      (adopt(slot) ? live : orphans_).push_back(slot);
    } else {
      if (table_[slot].state != State::kFree) ++records.damaged;
      table_.give(slot);
    }
  }
  restore_terms(live);
  eviction_.restore(live);
}

bool Objects::is_whole(const ObjectRecord& object) const {
  return (object.state == State::kReserved || object.state == State::kLive || object.state == State::kRetiring) &&
         namespaces_.at(object.space) != nullptr && object.key_size - 1U < KVS_KEY_BYTES_MAX &&
         object.seal == seal_of(object, space_of(object)) && object.offset % kExtentAlignment == 0 &&
         object.offset < records_.arena_bytes() && object.size <= records_.arena_bytes() - object.offset;
}

// Returns whether the object is live.
bool Objects::adopt(Slot slot) {
  ObjectRecord& object = table_[slot];
  if (object.parent >= table_.count() || object.parent == slot) object.parent = kNoSlot;
  if (object.state == State::kLive) {
    if (is_flushed(object) || index_.find(space_of(object), object.key()) != kNoSlot) {
      publish(object.state, State::kRetiring);
    } else {
      index_.insert(slot, identity(space_of(object), object.key()));
    }
  }
  count(object, 1);
  return object.state == State::kLive;
}

void Objects::free_orphans() {
  for (const Slot slot : std::exchange(orphans_, {})) {
    if (!is_held(slot)) release(slot);
  }
  for (uint16_t number = 1; number < kNamespacesMax; ++number) {
    if (namespaces_.at(number) != nullptr) namespaces_.collect(number);
  }
}

Slot Objects::reserve(NamespaceId space, std::string_view key, uint64_t size, Slot parent, bool is_orphan) {
  if (size > records_.capacity() || extent_bytes(size) > capacity() - totals_.bytes_held) return kNoSlot;
  const uint32_t spared_chain = parent != kNoSlot ? table_[parent].chain : is_orphan ? kOrphanChain : 0;
  eviction_.shelter(parent);
  Victims for_bytes{spared_chain}, for_slot{spared_chain};
  if (const TenantId tenant = namespaces_.usage(namespace_slot(space)).tenant;
      namespaces_.tenants[tenant].quota_bytes() != 0 && !fit_quota(tenant, extent_bytes(size), for_bytes, for_slot)) {
    return kNoSlot;
  }
  if (!make_room(extent_bytes(size), for_bytes)) return kNoSlot;
  const Allocator::Zone zone = namespaces_.usage(namespace_slot(space)).zone;
  make_room_in(zone, extent_bytes(size), for_bytes);
  const Slot slot = take_slot(for_slot);
  if (slot == kNoSlot) return kNoSlot;
  // Freeing a record can put a smaller hole first in the class of the one that fitted.
  if (!make_room(extent_bytes(size), for_bytes)) {
    table_.give(slot);
    return kNoSlot;
  }

  ObjectRecord& object = table_[slot];
  object = {.key_size = static_cast<uint8_t>(key.size()),
            .space = namespace_slot(space),
            .serial = object.serial + 1,
            .offset = allocator_.allocate(slot, extent_bytes(size), zone),
            .size = size,
            .chain = spared_chain};
  std::ranges::copy(key, object.key_bytes.begin());
  lost_.erase(identity(space, key));
  object.seal = seal_of(object, space);
  fault("reserve.filled");
  publish(object.state, State::kReserved);
  fault("reserve.published");
  count(object, 1);
  pin(slot);
  return slot;
}

Slot Objects::commit(Slot slot, uint32_t checksum, Slot parent, Arrival arrival) {
  ObjectRecord& object = table_[slot];
  const NamespaceId space = space_of(object);
  if (const Slot first = index_.find(space, object.key())) return first;

  arrival.identity = identity(space, object.key());
  object.checksum = checksum;
  // A time that is too long for the field is cut, which is safe.
  object.use.traits = std::min<uint64_t>(arrival.ttl_s, UINT64_MAX >> UseHistory::kTtlShift) << UseHistory::kTtlShift;
  const bool is_orphan = object.chain == kOrphanChain;
  object.parent = parent != kNoSlot && !is_orphan && table_[parent].state == State::kLive ? parent : kNoSlot;
  object.parent_serial = table_[object.parent].serial;
  object.chain = object.parent != kNoSlot ? table_[parent].chain : static_cast<uint32_t>(arrival.identity) | 1U;
  fault("commit.filled");
  set_state(object, State::kLive);
  fault("commit.published");
  index_.insert(slot, arrival.identity);
  eviction_.assign(slot, pool_for(slot));
  eviction_.add(slot, arrival);
  if (is_orphan) {
    eviction_.condemn(slot);
    lost_.insert(arrival.identity);
  }
  renew(slot);
  for (Observer& observer : observers) observer.stored(slot, arrival);
  if (!arrival.pulled) {
    ++totals_.objects_stored;
    totals_.bytes_stored += object.size;
  }
  return slot;
}

void Objects::remove(Slot slot, Departure why) {
  if (table_[slot].state == State::kLive) unlist(slot, why);
  fault("remove.unindexed");
  if (is_held(slot)) {
    set_state(table_[slot], State::kRetiring);
  } else {
    release(slot);
  }
}

void Objects::flush(NamespaceId space) {
  unswept_ += namespaces_.usage(namespace_slot(space)).objects;
  for (Observer& observer : observers) observer.flushed(namespaces_[space]);
  namespaces_.retire(space);
}

bool Objects::sweep() {
  for (unsigned steps = 0; unswept_ != 0 && steps < kSweepSteps; ++steps) {
    if (++sweep_cursor_ >= table_.count()) sweep_cursor_ = 1;
    if (const ObjectRecord& object = table_[sweep_cursor_]; object.state == State::kLive && is_flushed(object)) {
      remove(sweep_cursor_);
      steps += kSweepStepsPerRemoval;
    }
  }
  return unswept_ != 0;
}

void Objects::count(const ObjectRecord& object, int64_t change) {
  const uint64_t bytes = change * extent_bytes(object.size);
  Namespaces::Usage& usage = namespaces_.usage(object.space);
  usage.records += change;
  usage.bytes_taken += bytes;
  if (usage.tenant != kNoTenant) {
    namespaces_.tenants[usage.tenant].records += change;
    namespaces_.tenants[usage.tenant].bytes += bytes;
  }
  totals_.records += change;
  totals_.bytes_past_capacity += change * bytes_past_capacity(object);
  if (object.state == State::kLive) {
    usage.objects += change;
    usage.bytes += bytes;
    totals_.objects += change;
    totals_.bytes_used += bytes;
  } else {
    (object.state == State::kReserved ? totals_.bytes_reserved : totals_.bytes_retiring) += bytes;
  }
}

void Objects::set_state(ObjectRecord& object, State state) {
  count(object, -1);
  publish(object.state, state);
  count(object, 1);
}

void Objects::unlist(Slot slot, Departure why) {
  const ObjectRecord& object = table_[slot];
  index_.erase(slot);
  if (is_kept(slot)) count_kept(slot, -1);
  if (totals_.bytes_retained != 0) set_retained(slot, false);
  if (eviction_.pool_of(slot) != kNoTenant) expiry_list_.erase(slot);
  if (object.use.ttl_seconds() != 0) own_expiries_.erase(slot);
  const uint64_t evicted = why == Departure::kEvicted ? identity(space_of(object), object.key()) : 0;
  if (evicted != 0 && !eviction_.is_spare(slot)) {
    lost_.insert(evicted);
    if (!eviction_.is_condemned(slot)) note_cut(space_of(object), object.key());
  }
  eviction_.remove(slot, evicted);
  if (why == Departure::kEvicted && disk != nullptr && disk->has(space_of(object), object.key()))
    why = Departure::kToDisk;
  if (is_flushed(object)) {
    --unswept_;
    why = Departure::kFlushed;
  }
  for (Observer& observer : observers) observer.removed(slot, why);
}

Allocator::Block Objects::release(Slot slot) {
  count(table_[slot], -1);
  table_.give(slot);
  namespaces_.collect(table_[slot].space);
  return allocator_.release(slot);
}

Allocator::Block Objects::evict(Slot slot) {
  const ObjectRecord& object = table_[slot];
  ++totals_.evictions;
  totals_.bytes_evicted += extent_bytes(object.size);
  unlist(slot, Departure::kEvicted);
  fault("evict.unindexed");
  const Allocator::Block hole = release(slot);
  fault("evict.freed");
  return hole;
}

// The table is full at --max-objects, or sooner if its file system is.
Slot Objects::take_slot(Victims victims) {
  if (totals_.records < records_.max_objects() && index_.back(table_.next_count())) {
    if (const Slot slot = table_.take()) return slot;
  }
  Slot slot = victim(victims);
  if (slot == kNoSlot) return kNoSlot;
  evict(slot);
  // After a restart with a lower limit, each put brings the count one closer to it.
  if (totals_.records >= records_.max_objects() && (slot = victim(victims)) != kNoSlot) evict(slot);
  return table_.take();
}

}  // namespace kvside

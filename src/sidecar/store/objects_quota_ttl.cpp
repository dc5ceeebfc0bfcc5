// The part of Objects that keeps the tenants' terms, and the operator's pins. docs/sharing.md describes them.
//
// A tenant's objects are in an eviction pool of its number. When a name gains or loses its terms, a scan moves them.
// Invariant: a live object is in expiry_list_ just when it is in a tenant's pool and has no operator's pin.
#include "sidecar/store/objects.h"

namespace kvside {
namespace {

constexpr uint64_t kPinnedShare = 4;
// One turn takes some tens of microseconds.
constexpr int kEnforcedSteps = 2048, kEnforcedStepsPerChange = 16;

}  // namespace

void Objects::set_term(std::string_view name, Term which, uint64_t value) {
  Tenants& tenants = namespaces_.tenants;
  if (value == 0 && tenants.find(name) == kNoTenant) return;
  const TenantId id = namespaces_.open_tenant(name);
  const bool had_terms = tenants[id].has_terms();
  tenants.set(id, which, value);
  eviction_.rank(id, tenants[id].priority());
  eviction_.weigh(id, tenants[id].weight());
  if (had_terms != tenants[id].has_terms()) moving_cursor_ = 1;
}

TenantId Objects::pool_for(Slot slot) const {
  const TenantId id = namespaces_.usage(table_[slot].space).tenant;
  return id != kNoTenant && namespaces_.tenants[id].has_terms() ? id : kNoTenant;
}

// Its time is that of the next call of enforce().
void Objects::renew(Slot slot) {
  const TenantId pool = eviction_.pool_of(slot);
  const bool has_own_ttl = table_[slot].use.ttl_seconds() != 0;
  if ((pool == kNoTenant && !has_own_ttl) || is_kept(slot)) return;
  table_[slot].used_unix_s = 0;
  if (pool != kNoTenant) expiry_list_.make_newest(pool, slot);
  if (has_own_ttl) own_expiries_.set(slot, 0);
}

uint32_t Objects::ttl_seconds(Slot slot) const {
  const uint32_t own = table_[slot].use.ttl_seconds();
  const uint32_t shared = namespaces_.tenants[namespaces_.usage(table_[slot].space).tenant].ttl_seconds();
  return own != 0 && shared != 0 ? std::min(own, shared) : std::max(own, shared);
}

void Objects::restore_terms(std::span<const Slot> live) {
  for (const auto& [name, id] : namespaces_.tenants.by_name()) {
    eviction_.rank(id, namespaces_.tenants[id].priority());
    eviction_.weigh(id, namespaces_.tenants[id].weight());
  }
  std::vector<std::pair<uint32_t, Slot>> by_use;
  for (const Slot slot : live) {
    uint32_t& used = table_[slot].used_unix_s;
    const TenantId pool = pool_for(slot);
    const uint32_t own_ttl = table_[slot].use.ttl_seconds();
    eviction_.assign(slot, pool);
    if (own_ttl != 0 && !is_kept(slot)) own_expiries_.set(slot, used != 0 ? used + own_ttl : 0);
    if (is_kept(slot)) {
      count_kept(slot, 1);
    } else if (pool != kNoTenant) {
      by_use.emplace_back(used - 1, slot);  // Those with no time yet come last.
    } else if (used != 0 && own_ttl == 0) {
      used = 0;
    }
  }
  std::ranges::sort(by_use);
  for (const auto& [used, slot] : by_use) expiry_list_.make_newest(eviction_.pool_of(slot), slot);
}

// ---- Quotas ----

// A quota has the same share of the table as of the arena, or small objects would push out the neighbours'.
uint64_t Objects::records_allowed(const Tenant& tenant) const {
  const __uint128_t bytes = std::min(tenant.quota_bytes(), capacity());
  return std::max<uint64_t>(1, bytes * records_.max_objects() / capacity());
}

bool Objects::exceeds_quota(const Tenant& tenant, uint64_t more_bytes, uint64_t more_records) const {
  return tenant.quota_bytes() != 0 &&
         (tenant.bytes + more_bytes > tenant.quota_bytes() || tenant.records + more_records > records_allowed(tenant));
}

bool Objects::fit_quota(TenantId id, uint64_t bytes, Victims& for_bytes, Victims& for_slot) {
  const Tenant& tenant = namespaces_.tenants[id];
  if (bytes > tenant.quota_bytes()) return false;
  const bool is_at_quota = exceeds_quota(tenant, bytes, 1);
  const uint64_t others_bytes = capacity() - bytes_free() - tenant.bytes;
  if (is_at_quota || others_bytes + tenant.quota_bytes() <= capacity()) for_bytes.owner = id;
  if (is_at_quota || totals_.records - tenant.records + records_allowed(tenant) <= records_.max_objects()) {
    for_slot.owner = id;
  }
  // Just after a quota was lowered, it is enough that the put gives back more than it takes. enforce() does the rest.
  for (uint64_t evicted = 0; evicted <= bytes && exceeds_quota(tenant, bytes, 1);) {
    const Slot slot = victim(for_bytes);
    if (slot == kNoSlot) return false;
    evicted += extent_bytes(table_[slot].size);
    evict(slot);
  }
  return true;
}

// ---- Pins ----

void Objects::keep(std::span<const Slot> named, std::vector<Slot>& newly_kept) {
  std::vector<Slot> slots(named.begin(), named.end());
  std::erase_if(slots,
                [&](Slot slot) { return slot == kNoSlot || table_[slot].state != State::kLive || is_kept(slot); });
  std::ranges::sort(slots);
  slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
  uint64_t bytes = totals_.bytes_pinned;
  for (const Slot slot : slots) bytes += extent_bytes(table_[slot].size);
  const uint64_t bytes_max = capacity() / kPinnedShare, objects_max = records_.max_objects() / kPinnedShare;
  if (!slots.empty() && (bytes > bytes_max || totals_.pinned + slots.size() > objects_max)) {
    throw Error(KVS_LIMIT, "these pins would go past the limit of {} objects or {} bytes in all; unpin some",
                objects_max, bytes_max);
  }
  for (const Slot slot : slots) {
    publish(table_[slot].used_unix_s, ObjectRecord::kPinned);
    expiry_list_.erase(slot);
    count_kept(slot, 1);
  }
  newly_kept.insert(newly_kept.end(), slots.begin(), slots.end());
}

bool Objects::let_go(Slot slot) {
  if (slot == kNoSlot || !is_kept(slot)) return false;
  publish(table_[slot].used_unix_s, 0);
  count_kept(slot, -1);
  renew(slot);
  return true;
}

void Objects::count_kept(Slot slot, int64_t change) {
  const uint64_t bytes = change * extent_bytes(table_[slot].size);
  totals_.pinned += change;
  totals_.bytes_pinned += bytes;
  namespaces_.usage(table_[slot].space).bytes_pinned += bytes;
  change > 0 ? pin(slot) : unpin(slot);
}

void Objects::set_retained(Slot slot, bool is_retained) {
  if (is_retained_[slot] == is_retained) return;
  is_retained_[slot] = is_retained;
  const uint64_t bytes = (is_retained ? 1 : -1) * extent_bytes(table_[slot].size);
  totals_.bytes_retained += bytes;
  namespaces_.usage(table_[slot].space).bytes_retained += bytes;
  is_retained ? pin(slot) : unpin(slot);
}

// ---- Between requests ----

uint64_t Objects::enforce(uint64_t unix_ms) {
  int steps = kEnforcedSteps;
  if (moving_cursor_ != kNoSlot) move_some(steps);
  uint64_t due_unix_ms = UINT64_MAX;
  for (const auto& [name, id] : namespaces_.tenants.by_name()) {
    due_unix_ms = std::min(due_unix_ms, expire(id, unix_ms, steps));
    while (steps > 0 && exceeds_quota(namespaces_.tenants[id], 0, 0)) {
      const Slot slot = victim({.owner = id});
      if (slot == kNoSlot) break;
      evict(slot);
      steps -= kEnforcedStepsPerChange;
    }
  }
  // After the tenants, which look for the objects that have no time yet.
  due_unix_ms = std::min(due_unix_ms, expire_copies(unix_ms, steps));
  return steps > 0 ? due_unix_ms : unix_ms;
}

void Objects::move_some(int& steps) {
  for (; moving_cursor_ < table_.count(); ++moving_cursor_) {
    if (--steps <= 0) return;
    const Slot slot = moving_cursor_;
    if (table_[slot].state != State::kLive || pool_for(slot) == eviction_.pool_of(slot)) continue;
    eviction_.move(slot, pool_for(slot));
    expiry_list_.erase(slot);
    if (!is_kept(slot)) table_[slot].used_unix_s = 0;
    renew(slot);
    steps -= kEnforcedStepsPerChange;
  }
  moving_cursor_ = kNoSlot;
  for (const auto& [name, id] : std::map(namespaces_.tenants.by_name())) {
    if (namespaces_.tenants[id].has_terms()) continue;
    eviction_.rank(id, std::nullopt);
    namespaces_.close_tenant(id);
  }
}

uint64_t Objects::expire(TenantId id, uint64_t unix_ms, int& steps) {
  const auto now_s = static_cast<uint32_t>((unix_ms + 999) / 1000);
  for (Slot slot = expiry_list_.newest(id); slot != kNoSlot && table_[slot].used_unix_s == 0;
       slot = expiry_list_.older(slot)) {
    table_[slot].used_unix_s = now_s;
  }
  const uint64_t ttl_s = namespaces_.tenants[id].ttl_seconds();
  for (Slot slot = kNoSlot; ttl_s != 0 && steps > 0 && (slot = expiry_list_.oldest(id)) != kNoSlot;
       steps -= kEnforcedStepsPerChange) {
    if (uint32_t& used = table_[slot].used_unix_s; used > now_s) {  // The clock was set back.
      used = now_s;
      expiry_list_.make_newest(id, slot);
    } else if ((used + ttl_s) * 1000 > unix_ms) {
      return (used + ttl_s) * 1000;
    } else {
      ++totals_.expirations;
      remove(slot, Departure::kExpired);
    }
  }
  return UINT64_MAX;
}

uint64_t Objects::expire_copies(uint64_t unix_ms, int& steps) {
  for (; steps > 0 && !own_expiries_.empty(); steps -= kEnforcedStepsPerChange) {
    const auto [due_s, slot] = own_expiries_.earliest();
    if (uint64_t{due_s} * 1000 > unix_ms) return uint64_t{due_s} * 1000;
    ObjectRecord& object = table_[slot];
    if (is_kept(slot)) {
      own_expiries_.erase(slot);
    } else if (due_s == 0) {
      object.used_unix_s = (unix_ms + 999) / 1000;
      own_expiries_.set(slot, object.used_unix_s + object.use.ttl_seconds());
    } else {
      ++totals_.expirations;
      remove(slot, Departure::kExpired);
    }
  }
  return UINT64_MAX;
}

}  // namespace kvside

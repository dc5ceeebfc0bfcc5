// Finds out what an optional object would evict, so that the policy can weigh the two.
#include "sidecar/store/objects.h"

namespace kvside {

bool Objects::declines(NamespaceId space, const Candidate& candidate) {
  // The objects of a flushed namespace are worth nothing, whatever the policy thinks of them.
  if (!may_decline || unswept_ != 0 || candidate.size > records_.capacity()) return false;
  const uint64_t bytes = extent_bytes(candidate.size);
  const TenantId id = namespaces_.usage(namespace_slot(space)).tenant;
  const Tenant& tenant = namespaces_.tenants[id];
  if (tenant.quota_bytes() != 0 && bytes > tenant.quota_bytes()) return false;
  const bool is_at_quota = exceeds_quota(tenant, bytes, 1);
  const bool has_room = allocator_.fits(bytes) && !wants_room_in(namespaces_.usage(namespace_slot(space)).zone, bytes);
  if (!is_at_quota && has_room && totals_.records < records_.max_objects()) return false;

  const Slot slot =
      victim({candidate.parent != kNoSlot ? table_[candidate.parent].chain : 0, is_at_quota ? id : kNoTenant});
  return slot != kNoSlot && namespaces_.tenants[eviction_.pool_of(slot)].priority() == tenant.priority() &&
         eviction_.declines(candidate, id, slot);
}

void Objects::pass_over(const Candidate& candidate) {
  ++totals_.objects_declined;
  eviction_.pass_over(candidate);
}

}  // namespace kvside

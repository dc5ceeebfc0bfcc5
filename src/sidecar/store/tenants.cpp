#include "sidecar/store/tenants.h"

#include <kvside_sharing.h>

#include "shm/hash.h"

namespace kvside {
namespace {

static_assert(kTenantRecordsMax == KVS_TENANTS_MAX + 1 && KVS_QUOTA_BYTES_MAX / kExtentAlignment >> kCountBits == 0);

bool is_whole_tenant(const TenantRecord& record) {
  return record.state == State::kLive && record.name_size <= KVS_NAMESPACE_BYTES_MAX &&
         record.seal == static_cast<uint32_t>(hash_bytes(record.name(), 0)) &&
         std::ranges::all_of(record.terms, [](uint64_t packed) { return packed == pack_count(count_of(packed)); }) &&
         count_of(record.terms[static_cast<size_t>(Term::kPriority)]) < kPriorityNames.size();
}

uint64_t weight_in(const TenantRecord& record) {
  const uint64_t percent = count_of(record.weight);
  return record.weight == pack_count(percent) && percent <= KVS_WEIGHT_PERCENT_MAX ? percent : 0;
}

}  // namespace

Tenants::Tenants(Records& records) : table_(records.tenants) {
  for (uint32_t number = table_.count(); number-- > 1;) {
    const TenantRecord& record = table_[number];
    if (is_whole_tenant(record) && !by_name_.contains(record.name())) {
      std::ranges::transform(record.terms, tenants_[number].terms.begin(), count_of);
      tenants_[number].terms.back() = weight_in(record);
    } else if (record.state != State::kFree) {
      ++records.damaged;
    }
    if (tenants_[number].has_terms()) {
      by_name_.emplace(record.name(), number);
    } else {
      table_.give(number);
    }
  }
}

TenantId Tenants::create(std::string_view name) {
  const uint32_t number = table_.take();
  if (number == 0) {
    throw Error(KVS_LIMIT, "no room for the terms of another namespace: {} have some, of at most {}", by_name_.size(),
                KVS_TENANTS_MAX);
  }
  TenantRecord& record = table_[number];
  record.name_size = name.size();
  std::ranges::copy(name, record.name_bytes.begin());
  record.seal = hash_bytes(name, 0);
  record.terms.fill(pack_count(0));
  record.weight = pack_count(0);
  fault("tenant.filled");
  publish(record.state, State::kLive);
  by_name_.emplace(record.name(), number);
  return number;
}

void Tenants::set(TenantId id, Term which, uint64_t value) {
  const auto place = static_cast<size_t>(which);
  publish(which == Term::kWeightPercent ? table_[id].weight : table_[id].terms[place], pack_count(value));
  tenants_[id].terms[place] = value;
}

void Tenants::erase(TenantId id) {
  by_name_.erase(table_[id].name());
  table_.give(id);
  tenants_[id] = {};
}

TenantId Tenants::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : kNoTenant;
}

}  // namespace kvside

// The namespaces that have terms. These go by the name, so they outlive a flush, which ends the namespace's record.
#pragma once

#include <map>
#include <vector>

#include "shm/records.h"

namespace kvside {

// The number of a tenant's record.
using TenantId = uint8_t;
constexpr TenantId kNoTenant = 0;

enum class Priority : uint8_t { kNormal, kLow, kHigh };
constexpr std::array<std::string_view, 3> kPriorityNames{"normal", "low", "high"};

// The places in TenantRecord::terms, and then its `weight`.
enum class Term : uint8_t { kQuotaUnits, kTtlSeconds, kPriority, kWeightPercent };
constexpr uint32_t kPlainWeightPercent = 100;

struct Tenant {
  [[nodiscard]] uint64_t quota_bytes() const { return term(Term::kQuotaUnits) * kExtentAlignment; }
  [[nodiscard]] uint64_t ttl_seconds() const { return term(Term::kTtlSeconds); }
  [[nodiscard]] Priority priority() const { return static_cast<Priority>(term(Term::kPriority)); }
  [[nodiscard]] uint64_t weight_percent() const {
    return term(Term::kWeightPercent) != 0 ? term(Term::kWeightPercent) : kPlainWeightPercent;
  }
  [[nodiscard]] float weight() const { return static_cast<float>(weight_percent()) / kPlainWeightPercent; }
  [[nodiscard]] bool has_terms() const { return terms != decltype(terms){}; }
  [[nodiscard]] uint64_t term(Term which) const { return terms[static_cast<size_t>(which)]; }

  std::array<uint64_t, TenantRecord::kTerms + 1> terms{};
  uint64_t records = 0, bytes = 0;      // In any state, and also from before a flush.
  uint64_t refused_bytes = UINT64_MAX;  // The least that found no room among its objects, until as much finds some.
};

class Tenants {
 public:
  explicit Tenants(Records& records);

  // Throws KVS_LIMIT.
  TenantId create(std::string_view name);
  void set(TenantId id, Term which, uint64_t value);
  void erase(TenantId id);

  [[nodiscard]] TenantId find(std::string_view name) const;
  [[nodiscard]] const std::map<std::string_view, TenantId>& by_name() const { return by_name_; }
  // kNoTenant has no terms, and stands for the whole arena.
  Tenant& operator[](TenantId id) { return tenants_[id]; }
  const Tenant& operator[](TenantId id) const { return tenants_[id]; }

 private:
  Table<TenantRecord>& table_;
  std::map<std::string_view, TenantId> by_name_;
  std::vector<Tenant> tenants_ = std::vector<Tenant>(kTenantRecordsMax);
};

}  // namespace kvside

#include "sidecar/store/namespaces.h"

#include "base/bytes.h"
#include "shm/hash.h"

namespace kvside {
namespace {

// A record is free only once its objects have been swept, so namespaces make way this much before the limit.
constexpr size_t kRecordsKeptFree = KVS_RANKS_MAX;

uint32_t seal_of(NamespaceId id, std::string_view text) { return identity(id, text); }

bool is_whole(const NamespaceRecord& record, uint32_t number) {
  return (record.state == State::kLive || record.state == State::kRetiring) && namespace_slot(record.id) == number &&
         record.name_size <= KVS_NAMESPACE_BYTES_MAX && record.layout_size <= KVS_LAYOUT_BYTES_MAX &&
         record.seal == seal_of(record.id, record.name()) &&
         (record.layout_size == 0 || record.layout_seal == seal_of(record.id, record.layout()));
}

bool matches(const NamespaceRecord& record, std::string_view layout) {
  return layout.empty() || record.layout().empty() || record.layout() == layout;
}

}  // namespace

Namespaces::Namespaces(Records& records) : tenants(records), table_(records.namespaces) {
  for (uint32_t number = table_.count(); number-- > 1;) {
    const NamespaceRecord& record = table_[number];
    if (is_whole(record, number) &&
        (record.state == State::kRetiring || by_name_.emplace(record.name(), record.id).second)) {
      usage_[number].tenant = tenants.find(record.name());
      continue;
    }
    if (record.state != State::kFree) ++records.damaged;
    table_.give(number);
  }
}

NamespaceId Namespaces::open(std::string_view name, std::string_view layout) {
  NamespaceId id = find(name, layout);
  if (id == kNoNamespace) id = create(name);
  agree(id, layout);
  usage_[namespace_slot(id)].last_opened = ++opens_;
  return id;
}

NamespaceId Namespaces::find(std::string_view name, std::string_view layout) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return kNoNamespace;
  if (const NamespaceRecord& record = (*this)[found->second]; !matches(record, layout)) {
    throw Error(KVS_LAYOUT_MISMATCH, "namespace {:?} has the layout {:?}, not {:?}; use another name, or flush it",
                name, record.layout(), layout);
  }
  return found->second;
}

bool Namespaces::agree(NamespaceId id, std::string_view layout) {
  NamespaceRecord& record = table_[namespace_slot(id)];
  if (record.layout_size == 0 && !layout.empty()) {
    std::ranges::copy(layout, record.layout_bytes.begin());
    record.layout_seal = seal_of(id, layout);
    fault("namespace.layout");
    publish(record.layout_size, layout.size());
  }
  return matches(record, layout);
}

void Namespaces::retire(NamespaceId id) {
  NamespaceRecord& record = table_[namespace_slot(id)];
  publish(record.state, State::kRetiring);
  fault("namespace.retired");
  by_name_.erase(record.name());
  collect(namespace_slot(id));
}

NamespaceId Namespaces::to_evict() {
  if (evictions_owed_ == 0) return kNoNamespace;
  --evictions_owed_;
  NamespaceId victim = kNoNamespace;
  uint64_t oldest = UINT64_MAX;
  for (uint32_t number = 1; number < table_.count(); ++number) {
    const Usage& usage = usage_[number];
    const bool is_kept =
        usage.tenant != kNoTenant || usage.bytes_pinned + usage.bytes_retained != 0 || usage.records != usage.objects;
    // Where all the others are kept, the newest must not take turns at being flushed.
    const bool is_recent = usage.last_opened != 0 && usage.last_opened + kRecordsKeptFree > opens_;
    if (usage.last_opened >= oldest || is_kept || is_recent || table_[number].state != State::kLive) continue;
    oldest = usage.last_opened;
    victim = table_[number].id;
  }
  return victim;
}

bool Namespaces::is_live(NamespaceId id) const {
  const NamespaceRecord* record = at(namespace_slot(id));
  return record != nullptr && record->id == id && record->state == State::kLive;
}

bool Namespaces::is_swept(NamespaceId id) const {
  const NamespaceRecord* record = at(namespace_slot(id));
  return record == nullptr || record->id != id || usage_[namespace_slot(id)].objects == 0;
}

const NamespaceRecord* Namespaces::at(uint32_t number) const {
  return number != 0 && number < table_.count() && table_[number].state != State::kFree ? &table_[number] : nullptr;
}

void Namespaces::collect(uint16_t number) {
  if (usage_[number].is_unused() && table_[number].state == State::kRetiring) table_.give(number);
}

TenantId Namespaces::open_tenant(std::string_view name) {
  if (const TenantId known = tenants.find(name)) return known;
  const TenantId id = tenants.create(name);
  for (uint32_t number = 1; number < table_.count(); ++number) {
    if (at(number) == nullptr || table_[number].name() != name) continue;
    usage_[number].tenant = id;
    tenants[id].records += usage_[number].records;
    tenants[id].bytes += usage_[number].bytes_taken;
  }
  return id;
}

void Namespaces::close_tenant(TenantId id) {
  for (Usage& usage : std::span(usage_).first(table_.count())) {
    if (usage.tenant == id) usage.tenant = kNoTenant;
  }
  tenants.erase(id);
}

NamespaceId Namespaces::create(std::string_view name) {
  // Two for one, so that it gets back below the mark.
  const size_t beyond = std::max(by_name_.size() + kRecordsKeptFree + 2, size_t{kNamespacesMax}) - kNamespacesMax;
  evictions_owed_ = std::min(evictions_owed_ + 2, beyond);
  uint32_t number = table_.take();
  if (number == 0) {
    retire_empty();
    number = table_.take();
  }
  if (number == 0) {
    throw Error(KVS_LIMIT, "no room for another namespace: {} hold objects, of at most {}; flush one", by_name_.size(),
                kNamespacesMax - 1);
  }
  NamespaceRecord& record = table_[number];
  record.id = NamespaceId{random_id() / kNamespacesMax * kNamespacesMax + number};
  record.name_size = name.size();
  std::ranges::copy(name, record.name_bytes.begin());
  record.seal = seal_of(record.id, name);
  record.layout_size = 0;
  fault("namespace.filled");
  publish(record.state, State::kLive);
  by_name_.emplace(record.name(), record.id);
  usage_[number].tenant = tenants.find(name);
  usage_[number].is_all_new = true;
  usage_[number].first_rank = kNoNamespace;
  return record.id;
}

void Namespaces::retire_empty() {
  for (uint32_t number = 1; number < table_.count(); ++number) {
    if (table_[number].state == State::kLive && usage_[number].is_unused()) retire(table_[number].id);
  }
}

}  // namespace kvside

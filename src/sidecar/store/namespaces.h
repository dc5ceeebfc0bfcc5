#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "sidecar/store/tenants.h"

namespace kvside {

constexpr NamespaceId kNoNamespace{0};

// Whether a namespace, or a queue's tag, belongs to the model.
inline bool is_of_model(std::string_view name, std::string_view model) {
  return name.starts_with(model) && (name.size() == model.size() || name[model.size()] == '/');
}

// The names and layouts of namespaces. A flush retires the record, which stays until no object record refers to it.
class Namespaces {
 public:
  struct Usage {
    uint64_t records = 0, bytes_taken = 0;  // In any state.
    uint64_t objects = 0;                   // Live.
    uint64_t bytes = 0, bytes_pinned = 0, bytes_retained = 0;
    NamespaceId first_rank = kNoNamespace;  // Of the last request that named it among several.
    TenantId tenant = kNoTenant;
    uint8_t drives = 0;        // Those of the disk tier that have some of its objects.
    bool is_all_new = false;   // This run's clients have made all its objects. None came from a peer or an earlier run.
    uint8_t zone = UINT8_MAX;  // Of the arena, where its last writer wanted room.
    uint64_t last_opened = 0;  // In calls of open().

    [[nodiscard]] bool is_unused() const { return records == 0 && drives == 0; }
  };

  explicit Namespaces(Records& records);

  // These two throw KVS_LAYOUT_MISMATCH. find() changes nothing, and returns kNoNamespace for an unknown name.
  NamespaceId open(std::string_view name, std::string_view layout);
  [[nodiscard]] NamespaceId find(std::string_view name, std::string_view layout) const;
  // Sets the layout if there is none yet. False if there is another.
  bool agree(NamespaceId id, std::string_view layout);
  void retire(NamespaceId id);

  // Near the limit, the namespace that should make way for new ones: the one that has been idle for longest.
  // kNoNamespace if none need go, or each has terms, a pin, a retention or a writer.
  NamespaceId to_evict();

  [[nodiscard]] bool is_live(NamespaceId id) const;
  // Whether a retired namespace has lost all its objects.
  [[nodiscard]] bool is_swept(NamespaceId id) const;
  // Null if the number is not in use.
  [[nodiscard]] const NamespaceRecord* at(uint32_t number) const;
  [[nodiscard]] const NamespaceRecord& operator[](NamespaceId id) const { return table_[namespace_slot(id)]; }
  [[nodiscard]] const std::unordered_map<std::string_view, NamespaceId>& by_name() const { return by_name_; }

  Usage& usage(uint16_t number) { return usage_[number]; }
  [[nodiscard]] const Usage& usage(uint16_t number) const { return usage_[number]; }
  // Frees the record if it is retired and nothing refers to it.
  void collect(uint16_t number);

  // Finds or makes the tenant, to which all records of that name are then charged.
  TenantId open_tenant(std::string_view name);
  void close_tenant(TenantId id);

  Tenants tenants;

 private:
  NamespaceId create(std::string_view name);
  void retire_empty();

  Table<NamespaceRecord>& table_;
  std::unordered_map<std::string_view, NamespaceId> by_name_;
  std::vector<Usage> usage_ = std::vector<Usage>(kNamespacesMax);
  uint64_t opens_ = 0;
  size_t evictions_owed_ = 0;
};

}  // namespace kvside

// Keeps named sets of keys from eviction for a time, as docs/sharing.md describes.
//
// A retention names keys, whether or not the arena has them. Each object that some retention names is retained from
// the time that it is both named and stored, if the bounds had room for it then.
#pragma once

#include <set>

#include "sidecar/store/store.h"

namespace kvside {

class Retentions final : Observer {
 public:
  struct Retention {
    NamespaceId space;
    Time until;
    std::deque<std::string> keys;  // Parents first.
    std::set<std::string_view> members;
    bool goes_first = false;
  };
  struct Outcome {
    uint64_t retained = 0;
    bool is_cut = false;  // A bound has left something out.
  };

  explicit Retentions(Store& store) : store_(store) { store.objects.observers.push_back(*this); }

  // Adds the keys, and never shortens the time.
  void retain(NamespaceId id, std::string_view name, Keys keys, Time until, Outcome& outcome);
  // Null if there is no such retention. It keeps its keys for as long as the caller has it.
  [[nodiscard]] std::shared_ptr<const Retention> find(NamespaceId id, std::string_view name) const;
  // tick() then lets its keys go.
  void end(NamespaceId id, std::string_view name, bool goes_first);
  // Has the objects evicted before all others, unless another object builds on them or they are still kept.
  void dismiss(NamespaceId space, Keys keys);
  // Does a bounded amount of work, and returns when more is due.
  Time tick(Time now);

  [[nodiscard]] size_t count() const { return expiries_.size(); }
  [[nodiscard]] uint64_t refusals() const { return refusals_; }

 private:
  struct Entry {
    uint32_t retentions = 0;
    Slot pinned = kNoSlot;
  };
  struct Space {
    std::map<std::string, std::shared_ptr<Retention>, std::less<>> by_name;
    std::map<std::string, Entry, std::less<>> entries;
    uint64_t keys = 0, objects = 0;
  };

  void stored(Slot slot, const Arrival& arrival) override;
  void removed(Slot slot, Departure why) override;
  void flushed(const NamespaceRecord& space) override;

  // Null unless a retention names the object.
  std::pair<Space*, Entry*> entry_of(Slot slot);
  bool pin(Space& space, Entry& entry, Slot slot);
  void count_pin(Space& space, Slot slot, int64_t change);
  void drop_last_key(Retention& retention);

  Store& store_;
  std::map<NamespaceId, Space> spaces_;
  std::set<std::tuple<Time, NamespaceId, std::string>> expiries_;
  std::deque<std::shared_ptr<Retention>> ending_;
  uint64_t keys_ = 0, objects_ = 0, refusals_ = 0;
};

}  // namespace kvside

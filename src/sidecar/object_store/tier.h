// The object store: a tier that all nodes share with no coordinator. docs/storage.md describes it.
#pragma once

#include "sidecar/object_store/reader.h"
#include "sidecar/object_store/writer.h"

namespace kvside::object_store {

// Which store, and under which keys. It is checked before the arena is filled.
struct Place {
  explicit Place(const Config& config);

  std::shared_ptr<Bucket> bucket;
};

class Tier final : Observer {
 public:
  Tier(const Config& config, const Place& place, const ClusterKeys& keys, std::span<char> arena, const Records& records,
       Store& store, FlushOrders& orders, Jobs& jobs, Reactor& reactor);

  // Null for a miss. The entry holds until the next turn.
  [[nodiscard]] const Catalog::Entry* find(NamespaceId space, std::string_view key) const;
  // This node ceases to read the copies that the store has now, so the next put replaces them.
  void forget(NamespaceId space, Keys keys);
  // A lock has missed. Returns why the store may not give what it has, or KVS_OK.
  kvs_status note_miss();
  // Locks skip a store that has failed to answer, for a while, and one that is far behind.
  [[nodiscard]] bool can_read(Time now) const { return reader_.has_room() && reader_.channel().is_open(now); }
  // For a lookup that has missed on this node: whether a lock would get the object from here. It may set `shortfall`.
  bool offers(NamespaceId space, std::string_view key, Time now, kvs_status& shortfall);
  // Fills reserved objects. The job that has the id `transfer` hears of them.
  void read(uint64_t transfer, std::span<const std::pair<const Catalog::Entry*, Slot>> objects);
  void cancel(uint64_t transfer) { reader_.cancel(transfer); }

  std::shared_ptr<const TierRemoval> flush(std::string_view space) { return janitor_.flush(space); }
  void set_keys(const ClusterKeys& keys);
  [[nodiscard]] Counters counters() const;

  // Call after every turn of the reactor. Returns when to call again.
  Time tick(Time now);
  // These two turn the reactor. The first is for a start, and waits a moment for the catalog. The second is for a stop,
  // and writes the backlog. It gives up with a warning if the store fails or `is_interrupted` says so.
  void await_catalog();
  void finish(const std::function<bool()>& is_interrupted);

 private:
  void stored(Slot slot, const Arrival& arrival) override;
  void used(std::span<const Slot> slots) override;
  void removed(Slot slot, Departure why) override { writer_.withdraw(slot, why); }
  void flushed(const NamespaceRecord& space) override { writer_.give_up(space.id); }

  [[nodiscard]] const Catalog::Entry* copy_of(Slot slot) const;
  [[nodiscard]] bool may_keep_arena() const;
  void offer_unless_stored(Slot slot);
  [[nodiscard]] bool is_taking() const { return scanner_.is_loaded() && !is_finishing_; }
  [[nodiscard]] bool has_met_all() const { return next_to_meet_ == kNoSlot; }
  [[nodiscard]] uint64_t write_errors() const;

  std::span<char> arena_;
  Context context_;
  Scanner scanner_{context_};
  Janitor janitor_{context_, scanner_};
  Reader reader_;
  Writer writer_;
  Slot next_to_meet_ = 1;  // Of the objects that the arena had before the catalog was loaded.
  bool is_finishing_ = false;
};

}  // namespace kvside::object_store

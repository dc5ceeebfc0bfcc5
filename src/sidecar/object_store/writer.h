#pragma once

#include "sidecar/object_store/scanner.h"
#include "sidecar/store/backlog.h"

namespace kvside::object_store {

// Gathers the objects of each namespace into packs, and uploads those straight from the arena.
class Writer {
 public:
  Writer(Context& context, Scanner& scanner, std::span<char> arena, const Records& records);

  // The store's observer may call these three.
  void offer(Slot slot);
  void withdraw(Slot slot, Departure why);
  void give_up(NamespaceId flushed);
  // Returns when to call again. While it `may_write` not, it keeps nothing from eviction. With `is_hurried`, no pack
  // waits for more objects.
  Time tick(bool may_write, bool is_hurried, Time now);

  // The packs that are on their way, and the one that waits for room.
  [[nodiscard]] Catalog::Totals coming() const;
  [[nodiscard]] uint64_t backlog() const { return backlog_.size(); }
  [[nodiscard]] const Channel& channel() const { return channel_; }

 private:
  // Objects that have been taken from the backlog.
  struct Draft {
    std::vector<Slot> slots;
    uint64_t bytes = 0;
    Time due;
  };

  [[nodiscard]] bool is_wanted(Slot slot) const;
  // Returns whether more is left.
  bool gather(Time now);
  Time close_drafts(bool is_hurried, Time now);
  [[nodiscard]] FileName name_of(const Draft& draft) const;
  [[nodiscard]] std::vector<Slot> in_runs(std::span<const Slot> slots) const;
  void upload(Draft draft);
  // With `again`, the objects go back to the backlog.
  void release(std::span<const Slot> slots, bool again);

  Context& context_;
  Objects& objects_;
  Scanner& scanner_;
  std::span<char> arena_;
  uint64_t pack_bytes_, last_unix_ms_ = 0;
  Backlog backlog_;
  LazyArray<bool> is_taken_;
  std::map<uint16_t, Draft> open_;  // By the namespace's record.
  std::deque<Draft> closed_;
  Catalog::Totals uploading_;
  Channel channel_;
};

}  // namespace kvside::object_store

#pragma once

#include <list>

#include "sidecar/object_store/scanner.h"

namespace kvside::object_store {

// Keeps the store in order: within its size, rid of what cluster flushes cover, and with the flushes and the keys that
// other nodes need. Every node does all of that by the same rules, so none of them has to stay.
class Janitor {
 public:
  Janitor(Context& context, Scanner& scanner);

  // Call once this node has obeyed a cluster flush. The result says when the store has lost the namespace.
  std::shared_ptr<const TierRemoval> flush(std::string_view space);
  // `coming` is what this node is about to write. Returns when to call again.
  Time tick(const Catalog::Totals& coming, Time now);
  void discard_damaged(Catalog::File& file);

  [[nodiscard]] bool is_busy() const { return channel_.pending() != 0 || needs_review_; }
  [[nodiscard]] const Channel& channel() const { return channel_; }

 private:
  struct Waiter {
    std::shared_ptr<TierRemoval> removal;
    uint64_t listing, errors;  // The last that had begun, and those so far.
  };

  void note_flushes();
  void review();
  [[nodiscard]] bool is_of_the_past(uint64_t id, const Catalog::KeyUse& use) const;
  void publish(FileName name, const Key& key, const std::string& text);
  void discard(Catalog::File& file);
  // These two return whether to call again at once.
  bool trim(const Catalog::Totals& coming);
  bool sweep();
  void end_removals();
  [[nodiscard]] uint64_t errors() const { return channel_.errors() + scanner_.channel().errors(); }

  Context& context_;
  Catalog& catalog_;
  Scanner& scanner_;
  bool needs_review_ = false;
  uint64_t swept_listing_ = 0;
  std::optional<std::string> sweep_from_;
  std::list<Waiter> waiters_;
  Channel channel_;
};

}  // namespace kvside::object_store

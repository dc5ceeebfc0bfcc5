// The objects of one plan on their way into the lease: reserved, read, checked, and committed in order.
#pragma once

#include "sidecar/fetch/source.h"

namespace kvside {

class Delivery {
 public:
  // Reserves room, claims the objects, and starts the reads. It drops the reads from the first key that finds no room.
  // The plan's offers are those of `sources`, in the same order.
  Delivery(Wanted& wanted, const Plan& plan, std::span<const std::unique_ptr<Source>> sources, Time now);

  using Take = std::function<void(size_t entry, Slot slot, Distance from)>;

  // Does nothing for another delivery's transfer.
  void landed(const payload::Landed& news, Time now);
  // Commits the leading objects that have landed, and hands each to `hold`. With `stops_at_failure`, it goes no further
  // than the first that has failed. Returns whether it did anything.
  bool commit(const Take& hold, bool stops_at_failure);
  // Gives up what is not committed. The lease is not touched again.
  void abandon();

  [[nodiscard]] bool has_all_room() const { return has_all_room_; }
  [[nodiscard]] bool reads_from(const Source& source) const;
  // The first key that has an object in flight, or the first that has lost one. Nothing if there is no such key.
  [[nodiscard]] std::optional<size_t> pending_key() const;
  [[nodiscard]] std::optional<size_t> failed_key() const { return failed_key_; }
  [[nodiscard]] bool is_transferring() const { return transfers_ != 0; }

 private:
  struct Item {
    enum class State { kFlying, kLanded, kFailed };

    uint32_t entry = 0;
    Source* source = nullptr;
    uint64_t identity = 0;
    Slot slot = kNoSlot;  // Pinned until the object is committed, or its transfer has ended.
    State state = State::kFlying;
  };
  struct Transfer {
    uint64_t id = 0;
    Source* source = nullptr;
    std::vector<Source::Target> targets;
    std::vector<uint32_t> items;  // For each target, an index into items_.
    size_t landed = 0;
    bool is_running = false;
  };

  void reserve(const Plan& plan, std::span<const std::unique_ptr<Source>> sources);
  [[nodiscard]] Slot parent_of(size_t entry) const;
  void end_claims(size_t end);
  void give_back_room();

  Wanted& wanted_;
  Fetches& fetches_;
  std::vector<Item> items_;
  std::vector<Transfer> by_source_;
  size_t settled_ = 0;  // The items before this index are in the lease, or have failed.
  size_t transfers_ = 0;
  std::optional<size_t> failed_key_;
  bool has_all_room_ = true, is_abandoned_ = false;
};

}  // namespace kvside

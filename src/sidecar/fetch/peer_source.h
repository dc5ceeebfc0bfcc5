#pragma once

#include <set>

#include "sidecar/fetch/source.h"

namespace kvside {

// One peer. In each round it takes a lease there, and offers what that lease holds.
class PeerSource final : public Source {
 public:
  PeerSource(Wanted& wanted, LinkRef link)
      : wanted_(wanted), peers_(*wanted.goal.sources.peers), link_(std::move(link)) {}

  [[nodiscard]] Distance distance() const override { return Distance::kPeer; }
  void ask(std::span<const uint32_t> keys, Time now) override;
  [[nodiscard]] bool is_asking() const override { return state_ == State::kConnecting || state_ == State::kAsked; }
  void refresh(Time now) override;
  void read(uint64_t transfer, std::span<const Target> targets, Time now) override;
  std::vector<size_t> cancel(uint64_t transfer) override;
  void release(Time now) override;
  void arrived(std::span<const Target> all, std::span<const uint32_t> damaged, Time now) override;
  void ended(payload::Landed::State how, bool has_failed, Time now) override;
  [[nodiscard]] uint32_t ttl_of(uint32_t entry) const override { return ttl_at(ttls_, peer_entry(entry)); }

  [[nodiscard]] const LinkRef& link() const { return link_; }
  // The peer has answered, and holds something for this round.
  [[nodiscard]] bool has_lease() const { return state_ == State::kLeased; }
  // Its --peer-limit has cut this round's lease.
  [[nodiscard]] bool was_at_limit() const { return was_at_limit_; }
  void link_up(Time now);
  void link_lost(kvs_status why);
  void answered(const Reply& reply, Time now);
  void renew_if_due(Time now);
  // Tells the peer that this node now has the window's keys before `end` too, so that the peer's copies are spare.
  void report_copies(size_t end, Time now);

 private:
  enum class State { kConnecting, kAsked, kLeased, kOver };

  // The index that an entry has in the peer's lease.
  [[nodiscard]] uint32_t peer_entry(uint32_t entry) const;
  void send_lock(Time now);
  void rule_out();
  void keep_data(const Reply& reply);
  void copy_data(uint64_t transfer, std::span<const Target> targets);

  Wanted& wanted_;
  PeerContext& peers_;
  LinkRef link_;
  State state_ = State::kOver;
  std::vector<uint32_t> keys_;  // Those that it was asked for, in order.
  size_t offered_end_ = 0;      // After the last key that it has offered.
  uint64_t lease_id_ = 0;
  Time next_renewal_;
  std::string ttls_;
  std::vector<Extent>
      data_extents_;  // By the peer's entry, where each lies in `data_`. Empty if the reply had no bytes.
  std::string data_;
  std::vector<uint64_t> flushed_ms_;  // By rank, the last cluster flush that the peer had obeyed.
  bool was_at_limit_ = false;
  std::set<uint32_t> damaged_;  // Entries that no later round takes from this peer.
};

}  // namespace kvside

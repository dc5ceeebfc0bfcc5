// The task behind one lock that missed: ask the peers, plan, pull, and add what lands to the lease, in order.
//
// A fetch outlives its lease for as long as one of its transfers may still write to the arena.
#pragma once

#include <unordered_set>

#include "sidecar/link.h"
#include "sidecar/store.h"
#include "ucx/engine.h"

namespace kvside {

struct PullCounters {
  uint64_t keys_hit = 0;  // Beyond the hits that the lock had at once.
  uint64_t keys_pulled = 0;
  uint64_t bytes_pulled = 0;
  uint64_t corrupt_pulls = 0;
  uint64_t shortfalls = 0;
};

class Fetch {
 public:
  struct Shared {
    Store& store;
    ucx::Engine& engine;
    uint64_t incarnation;
    Millis peer_timeout;
    // The identities of the objects in flight. A fetch that wants one waits for it rather than pull it again.
    std::unordered_multiset<uint64_t> claims;
    PullCounters counters;
  };

  // `id` numbers its leases at the peers. Its transfers have the numbers that follow: up to kLinksMax in all.
  Fetch(Shared& shared, uint64_t id, Hold& lease, const Query& query, Time now, Millis timeout);

  void ask(std::span<Link* const> links, Time now);
  void link_up(Link& link, Time now);
  void link_lost(Link& link, kvs_status why, Time now);
  void answered(Link& link, const Reply& reply, Time now);
  void landed(const ucx::Landed& news, Time now);
  void tick(Time now);
  // Stops at what the lease has now. The lease is not touched again.
  void end(kvs_status why, Time now);

  [[nodiscard]] HoldId lease_id() const { return lease_id_; }
  [[nodiscard]] size_t final_keys() const { return final_keys_; }
  [[nodiscard]] bool has_ended() const { return phase_ == Phase::kEnded; }
  [[nodiscard]] bool is_blocked() const { return phase_ == Phase::kBlocked; }
  [[nodiscard]] bool can_go() const { return has_ended() && transfers_ == 0; }

 private:
  enum class Phase { kAsking, kBlocked, kPulling, kEnded };

  // One peer's part.
  struct Offer {
    enum class State { kConnecting, kAsked, kLeased, kOver };

    Link* link;
    State state = State::kConnecting;
    std::string extents;
    uint64_t bytes = 0;
    std::vector<size_t> items;  // In the order of its transfer.
    size_t landed = 0;
    bool is_transferring = false;
  };
  // One object to pull.
  struct Item {
    enum class State { kFlying, kLanded, kFailed };

    size_t entry = 0;         // In our lease.
    uint32_t peer_entry = 0;  // In the peer's.
    size_t offer = 0;
    Extent extent{};
    uint64_t identity = 0;
    Slot slot = kNoSlot;  // Pinned by this fetch until it is committed, or its transfer has ended.
    State state = State::kFlying;
  };

  Offer* offer_of(const Link& link);
  void send_lock(Offer& offer, Time now);
  void send_unlock(Offer& offer, Time now);
  void note(kvs_status why) { shortfall_ = shortfall_ == KVS_OK ? why : shortfall_; }
  [[nodiscard]] bool is_whole(size_t key) const;
  [[nodiscard]] bool is_stale() const;
  [[nodiscard]] Slot parent_of(size_t entry) const;

  void take_local(bool as_pulled);
  void plan(Time now);
  bool choose();
  void reserve();
  void pull(Time now);
  void commit(Time now);
  void give_back();

  Shared& shared_;
  Store& store_;
  uint64_t id_;
  Hold& lease_;
  HoldId lease_id_;
  std::vector<NamespaceId> spaces_;
  std::string key_bytes_;
  std::vector<kvs_bytes> keys_;
  bool each_, peek_;
  size_t first_hits_;
  Time deadline_, asking_deadline_, next_renewal_;

  Phase phase_ = Phase::kAsking;
  kvs_status shortfall_;
  size_t final_keys_ = 0;
  std::vector<size_t> missing_;  // The keys that the peers were asked for.
  std::vector<Offer> offers_;
  std::vector<Item> items_;
  uint64_t blocker_ = 0;
  size_t committed_ = 0;  // Items before this are in the lease, or have failed.
  size_t transfers_ = 0;
};

}  // namespace kvside

// The task behind one lock that missed: ask the peers, plan, pull from them and the disk, and add what lands to the
// lease, in order. If a source fails, or a peer has more on its disk, another round does the same for what is left.
//
// A fetch outlives its lease for as long as one of its transfers may still write to the arena.
#pragma once

#include <set>
#include <unordered_set>

#include "sidecar/disk/tier.h"
#include "sidecar/integrity/verifier.h"
#include "sidecar/loop/jobs.h"
#include "sidecar/peers/link.h"
#include "sidecar/peers/peer_limits.h"
#include "sidecar/removal/flush_orders.h"
#include "sidecar/store/store.h"
#include "ucx/engine.h"

namespace kvside {

struct PullCounters {
  uint64_t keys_hit = 0;  // Beyond the hits that the lock had at once.
  uint64_t keys_pulled = 0, keys_from_disk = 0;
  uint64_t bytes_pulled = 0;
  uint64_t corrupt_pulls = 0;
  uint64_t shortfalls = 0;
  uint64_t peers_asked = 0;
};

// What all fetches of a node share.
struct Fetches {
  // Whether the disk has some of what the query lacks, and answers. If it is stalled, the lease says so.
  [[nodiscard]] bool can_use_disk(const Query& query, kvs_status& shortfall, Time now) const;

  Store& store;
  disk::Tier* disk;  // Null without --disk.
  Verifier& verifier;
  // The identities of the objects in flight. A fetch that wants one waits for it rather than pull it again.
  std::unordered_multiset<uint64_t> claims;
  PullCounters counters;
};

class Fetch final : public Job {
 public:
  // What it takes to pull from peers.
  struct Shared {
    Fetches& fetches;
    Store& store;
    ucx::Engine& engine;
    PeerLimits& peer_limits;
    const FlushOrders& orders;
    uint64_t incarnation;
    Millis peer_timeout;
  };

  // What a directory has said.
  struct Leads {
    std::vector<std::shared_ptr<Link>> links;
    size_t last_hinted = 0;  // Of those from seek(). If no peer turns out to have that, the spares are asked.
    std::function<std::vector<std::shared_ptr<Link>>(Time)> spares;
  };

  // With the number of a ticket at the peer, it gets the objects which that holds, even if they were removed there.
  Fetch(uint64_t id, Hold& lease, Shared& shared, std::span<const std::shared_ptr<Link>> links, const Query& query,
        Time now, Millis timeout, uint64_t ticket = 0);
  // From the disk alone. With limits, the lease may be a peer's.
  Fetch(uint64_t id, Hold& lease, Fetches& fetches, PeerLimits* peer_limits, const Query& query, Time now,
        Millis timeout);

  void start(Time now);
  [[nodiscard]] bool wants_peers() const { return !has_ended() && !missing_.empty(); }
  // Gives up to `most` of the objects that it lacks, from the first to the last, and waits for follow().
  std::vector<std::pair<NamespaceId, std::string_view>> seek(size_t most);
  void follow(Leads leads, Time now);
  [[nodiscard]] bool is_chain() const { return !each_; }

  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;
  void landed(const ucx::Landed& news, Time now) override;
  void tick(Time now) override;
  void cancel(Time now) override { end(KVS_OK, now); }

  [[nodiscard]] std::string_view kind() const override { return "pull"; }
  [[nodiscard]] size_t final_items() const override { return final_keys_; }
  [[nodiscard]] bool has_ended() const override { return phase_ == Phase::kEnded; }
  [[nodiscard]] bool is_blocked() const override { return phase_ == Phase::kBlocked; }
  [[nodiscard]] bool can_go() const override { return has_ended() && transfers_ == 0; }

 private:
  enum class Phase { kAsking, kBlocked, kPulling, kEnded };

  // One peer's part, or the disk's, which has no link and is always over.
  struct Offer {
    enum class State { kConnecting, kAsked, kLeased, kOver };

    std::shared_ptr<Link> link;
    State state = State::kConnecting;
    std::string extents, ttls;
    std::vector<uint64_t> flushed_ms;  // By rank, the last cluster flush that the peer had obeyed.
    uint64_t bytes = 0;
    std::vector<size_t> items;  // In the order of its transfer.
    size_t landed = 0;
    bool is_transferring = false;
    kvs_status cut_by = KVS_OK;  // Why the peer's disk gave less than it has.

    // These outlast a round.
    bool has_failed = false;
    std::set<size_t> damaged;  // Entries of our lease.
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

  // Of its leases at peers, which is another in each round.
  [[nodiscard]] uint64_t remote_id() const { return id() + round_; }
  // Sorts the keys that the lease lacks into missing_ and recalled_.
  void sort_keys();
  void ask(Offer& offer, Time now);
  Offer* offer_of(const Link& link);
  void send_lock(Offer& offer, Time now);
  void send_unlock(Offer& offer, Time now);
  void note(kvs_status why) { shortfall_ = shortfall_ == KVS_OK ? why : shortfall_; }
  [[nodiscard]] bool is_whole(size_t key) const;
  [[nodiscard]] bool is_stale() const;
  [[nodiscard]] bool has_missed_a_flush(const Offer& offer) const;
  // All zero unless the disk is in use and has it.
  [[nodiscard]] Extent on_disk(size_t entry) const;
  void hold(size_t entry, Slot slot, bool is_fetched);
  [[nodiscard]] Slot parent_of(size_t entry) const;

  void take_local(bool is_fetched);
  void plan(Time now);
  bool choose();
  void reserve();
  void pull(Time now);
  void read(Offer& offer, Time now);
  void commit(Time now);
  [[nodiscard]] bool has_other_sources() const;
  void end_round(Time now);
  // Stops at what the lease has now. The lease is not touched again.
  void end(kvs_status why, Time now);
  void give_back();

  Fetches& fetches_;
  Shared* shared_ = nullptr;  // Null if it may ask no peer.
  PeerLimits* peer_limits_;
  disk::Tier* disk_;  // Null unless it is in use, and then the first offer is its.
  Store& store_;
  Hold& lease_;
  std::vector<NamespaceId> spaces_;
  std::string key_bytes_;
  std::vector<kvs_bytes> keys_;
  bool each_, peek_;
  uint64_t ticket_ = 0;
  size_t first_hits_;
  Time deadline_, asking_deadline_, next_renewal_ = Time::max();

  Phase phase_ = Phase::kAsking;
  kvs_status shortfall_;
  size_t final_keys_ = 0;
  std::vector<size_t> wanted_;  // The keys that the arena lacked at first.
  uint64_t round_ = 0;
  size_t first_failed_key_ = SIZE_MAX;  // In this round.
  std::vector<size_t> missing_;         // The keys that the peers were asked for.
  std::vector<size_t> recalled_;        // Those that the arena lacked, and the disk made whole.
  std::vector<Offer> offers_;
  bool is_seeking_ = false;
  std::vector<size_t> sought_;  // As entries of a peer's lease.
  Leads leads_;
  std::vector<Item> items_;
  uint64_t blocker_ = 0;
  size_t committed_ = 0;  // Items before this are in the lease, or have failed.
  size_t transfers_ = 0;
};

}  // namespace kvside

// Gets the missing objects of a run of keys, in rounds: it asks the sources, plans, and has the plan delivered. If a
// source fails, or a peer has more on its disk, the next round does the same for what is left.
#pragma once

#include "sidecar/fetch/delivery.h"
#include "sidecar/fetch/peer_source.h"

namespace kvside {

class Window {
 public:
  enum class Phase {
    kAsking,
    kReading,
    // A peer had no room for this window beside the others, so the window asks again once it is alone.
    kParked,
    kEnded,
  };

  // `leads` are peers that the directory named for earlier windows. With none, the window asks the directory at once.
  Window(FetchGoal& goal, size_t first_key, size_t keys, std::span<const LinkRef> leads, kvs_status shortfall);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() = default;

  // Starts a round. `is_alone` says that no other window of the fetch holds anything at a peer.
  void ask(bool is_alone, Time now);
  // Does at most one slice of work, and returns whether it did any. `follows_a_read` says that an earlier window is
  // still reading, so that this window's objects would not find their parents.
  bool step(bool is_alone, bool follows_a_read, Time now);
  // The lease is not touched again.
  void end(Time now);
  // Call after end(), with the keys of the query that the node has.
  void report_copies(size_t final_keys, Time now);

  // These only take note. The next step() acts on them.
  PeerSource* source_at(const Link& link);
  void follow(uint64_t search, Leads leads, Time now);
  void landed(const payload::Landed& news, Time now);

  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] bool is_transferring() const { return delivery_ && delivery_->is_transferring(); }
  // Every object of the window is held or on its way.
  [[nodiscard]] bool is_covered() const { return is_covered_; }
  // These two count from the start of the query. The window no longer looks at the keys before final_key().
  [[nodiscard]] size_t final_key() const { return wanted_.first_key + final_keys_; }
  [[nodiscard]] size_t end_key() const { return wanted_.first_key + wanted_.keys.size(); }
  [[nodiscard]] kvs_status shortfall() const { return wanted_.shortfall; }
  // The peers that this round reads from.
  [[nodiscard]] std::vector<LinkRef> suppliers() const;
  void renew_leases(Time now);

 private:
  // Returns the source if it is new.
  PeerSource* add_peer(const LinkRef& link);
  void find_missing();
  void search(Time now);
  [[nodiscard]] bool is_open() const;
  [[nodiscard]] bool has_other_sources() const;
  bool ask_further(Time now);
  bool plan(Time now);
  bool awaits_more_peers(const Plan& plan, Time now);
  bool commit(bool is_alone, Time now);
  void end_round(bool is_alone, Time now);
  void take_local();
  void pass_whole_keys(size_t end);
  void hold(size_t entry, Slot slot, Distance from);

  FetchGoal& goal_;
  Wanted wanted_;
  std::vector<std::unique_ptr<Source>> sources_;  // The disk comes first, if it is in use.
  std::vector<PeerSource*> peers_;                // Those among the sources.

  Phase phase_ = Phase::kAsking;
  size_t rounds_ = 0, final_keys_ = 0;
  bool was_alone_ = true, is_covered_ = false;
  Time asking_deadline_;
  std::optional<Time> sharing_deadline_;
  std::vector<uint32_t> missing_;    // The keys that this round asks peers for.
  std::optional<uint64_t> blocker_;  // An object that this window wants, and that another fetch is pulling.
  std::optional<Delivery> delivery_;

  bool has_leads_, has_searched_ = false;
  uint64_t search_ = 0;           // The id of the search that runs.
  std::vector<uint32_t> sought_;  // The entries that the search names.
  Leads leads_;
};

}  // namespace kvside

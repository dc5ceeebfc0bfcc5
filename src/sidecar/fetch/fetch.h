// The task behind one lock that missed. It gets the rest from the disk, peers and the object store, and adds it to the
// lease in order.
//
// The keys go in windows of a bounded number of objects, so no message and no turn of the loop grows with the prompt,
// here or at a peer. While one window is being read, the next ones are asked for.
//
// A fetch outlives its lease for as long as one of its transfers may still write to the arena.
#pragma once

#include <list>

#include "sidecar/fetch/window.h"

namespace kvside {

class Fetch final : public DirectoryUser {
 public:
  // `lease` has what Store::lock() found for `query`. The query's keys lie in the request of `caller`.
  Fetch(uint64_t id, Hold& lease, Fetches& fetches, Caller caller, const Query& query, FetchSources sources,
        Time deadline);

  void start(Time now) { tick(now); }
  void follow(uint64_t search, const Leads& leads, Time now) override;
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;
  void landed(const payload::Landed& news, Time now) override;
  void tick(Time now) override;
  void cancel(Time now) override;

  [[nodiscard]] std::string_view kind() const override { return "pull"; }
  [[nodiscard]] size_t final_items() const override { return final_keys_; }
  [[nodiscard]] bool has_ended() const override { return phase_ == Phase::kEnded; }
  [[nodiscard]] bool can_go() const override { return has_ended() && spent_.empty(); }

 private:
  // A prefix holds what lies past a gap while it is pulled, since a source may fill the gap. Trimming lets go of that.
  enum class Phase { kPulling, kTrimming, kEnded };

  void tell(const Link& link, const std::function<void(PeerSource&)>& event);
  // Each of these three does at most one slice of work, and returns whether more may be left.
  bool scan();
  bool pull(Time now);
  bool trim();
  [[nodiscard]] bool may_open_window() const;
  void open_window(Time now);
  void close_window(Time now);
  void make_final(size_t end_key);
  void stop(kvs_status why, Time now);
  void finish();

  std::vector<NamespaceId> spaces_;
  FetchGoal goal_;
  Phase phase_ = Phase::kPulling;
  kvs_status first_shortfall_, shortfall_ = KVS_OK;
  size_t final_keys_ = 0;
  size_t scanned_keys_ = 0;  // The arena has been searched for the keys before this one.
  size_t next_key_ = 0;      // The first that no window has had.
  bool has_misses_ = false;
  std::list<Window> windows_, spent_;  // The spent ones have ended, but still have a transfer.
  std::vector<LinkRef> leads_;         // Peers from the directory that gave the last window its objects.
};

}  // namespace kvside

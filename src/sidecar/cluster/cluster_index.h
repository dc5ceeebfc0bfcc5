// The store's thread's end of the directory: it reports what is stored, and finds the peers for a lock to ask.
// Nothing here waits, and a hint is only a reason to ask: the owner's lock decides.
#pragma once

#include <deque>

#include "sidecar/cluster/index_lookup.h"
#include "sidecar/fetch/context.h"
#include "sidecar/peers/links.h"
#include "sidecar/store/observer.h"

namespace kvside {

class ClusterIndex final : public PeerDirectory, Observer {
 public:
  ClusterIndex(const ValkeyServer& server, Member self, Millis timeout, Reactor& reactor, Store& store, Jobs& jobs,
               Links& links);
  ~ClusterIndex() override;

  void describe(std::string_view role, bool is_draining);
  // The answer comes at once if the directory is away or slow.
  void find_peers(uint64_t search, std::span<const Object> objects, bool is_chain, Time now) override;

  // The members as of the last heartbeat that was answered.
  [[nodiscard]] const Members& members() const { return *state_.members; }
  // The state's backlog is not zero while a refill runs.
  [[nodiscard]] IndexPublisher::State state() const;
  [[nodiscard]] bool is_refilling() const { return next_place_ != 0; }
  [[nodiscard]] uint64_t searches() const { return searches_; }
  [[nodiscard]] uint64_t finds() const { return finds_; }

 private:
  struct Awaited {
    uint64_t search = 0;
    Time deadline;
    bool is_chain = false;
  };

  void stored(Slot slot, const Arrival& /*arrival*/) override { tell(hint_at(slot), true); }
  void removed(Slot slot, Departure why) override;
  void lost(const NamespaceRecord& space, std::string_view key, Departure why, uint64_t /*size*/) override;
  void flushed(const NamespaceRecord& /*space*/) override {}
  [[nodiscard]] Hint hint_at(Slot slot) const;

  void tell(Hint hint, bool is_stored);
  void tick(Time now);
  bool take_state();
  void take_search(const IndexLookup::Search& search);
  void refill();
  Leads choose(const IndexLookup::Search& search, bool is_chain, Time now);
  void add_link(std::vector<LinkRef>& chosen, const Address& address, Time now);
  void give(const Awaited& awaited, const IndexLookup::Search& search, Time now);

  Reactor& reactor_;
  Store& store_;
  Jobs& jobs_;
  Links& links_;
  Member self_;
  Millis patience_;
  IndexPublisher publisher_;
  IndexLookup lookup_;

  IndexPublisher::State state_{.is_up = true, .is_answering = true};
  IndexPublisher::Changes changes_;
  uint64_t next_place_ = 0;  // Where the running refill goes on, for Store::walk().
  size_t refill_credit_ = 0;
  Time next_refill_ = Time::max();

  std::deque<Awaited> awaited_;
  size_t overdue_ = 0;          // Searches from before `awaited_`, whose fetches have gone on without an answer.
  std::vector<Address> known_;  // Whom to ask with no directory.
  Timer timer_{reactor_.timers, [this](Time now) { tick(now); }};
  uint64_t searches_ = 0, finds_ = 0;
};

}  // namespace kvside

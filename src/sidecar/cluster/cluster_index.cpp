#include "sidecar/cluster/cluster_index.h"

namespace kvside {
namespace {

constexpr size_t kPeersForAMiss = 3, kSparePeers = 2, kPeersWithNoDirectory = 8;
constexpr size_t kPeersSharingAPull = 2;
constexpr size_t kPlacesInATurn = 512, kRefillBacklogMax = 8192;

}  // namespace

ClusterIndex::ClusterIndex(const ValkeyServer& server, Member self, Millis timeout, Reactor& reactor, Store& store,
                           Jobs& jobs, Links& links)
    : reactor_(reactor),
      store_(store),
      jobs_(jobs),
      links_(links),
      self_(std::move(self)),
      patience_(timeout / 4),
      publisher_(server, self_, timeout),
      lookup_(server, publisher_, self_.address, std::max(timeout / 5, Millis(1)), reactor,
              [this](const IndexLookup::Search& search) { take_search(search); }) {
  store.objects.observers.push_back(*this);
  reactor.watch(publisher_.news.fd(), [this] { return take_state(); });
}

ClusterIndex::~ClusterIndex() { reactor_.forget(publisher_.news.fd()); }

void ClusterIndex::describe(std::string_view role, bool is_draining) {
  self_.role = role;
  self_.is_draining = is_draining;
  publisher_.describe(self_);
}

// ---- Telling ----

Hint ClusterIndex::hint_at(Slot slot) const {
  const ObjectRecord& object = store_.objects[slot];
  return hint_of(store_.namespaces.at(object.space)->name(), object.key());
}

void ClusterIndex::removed(Slot slot, Departure why) {
  const ObjectRecord& object = store_.objects[slot];
  if (why != Departure::kToDisk) lost(*store_.namespaces.at(object.space), object.key(), why, object.size);
}

void ClusterIndex::lost(const NamespaceRecord& space, std::string_view key, Departure why, uint64_t /*size*/) {
  if (why == Departure::kFlushed) {
    const std::array successor{store_.namespaces.find(space.name(), "")};
    const std::array keys{as_bytes(key)};
    if (count_hits(store_.find_in_any_tier({successor, keys}), 1) != 0) return;
  }
  tell(hint_of(space.name(), key), false);
}

void ClusterIndex::tell(Hint hint, bool is_stored) {
  changes_.emplace_back(hint, is_stored);
  timer_.run_by(Time::min());
}

IndexPublisher::State ClusterIndex::state() const {
  IndexPublisher::State state = publisher_.state();
  state.members = state_.members;  // Those that the loop acts on.
  state.backlog += changes_.size() + (is_refilling() ? 1 : 0);
  return state;
}

bool ClusterIndex::take_state() {
  publisher_.news.clear();
  const IndexPublisher::State before = std::exchange(state_, publisher_.state());
  if (state_.refills != before.refills) next_refill_ = Time::min();
  refill_credit_ = state_.is_up ? kRefillBacklogMax - std::min(state_.backlog, kRefillBacklogMax) : 0;
  timer_.run_by(Time::min());
  if (state_.members == before.members && state_.is_up == before.is_up) return false;

  // Prefers the members that this node has pulled the most bytes from.
  std::vector<std::pair<uint64_t, const Address*>> ranked;
  for (const auto& [number, member] : members()) {
    const auto link = links_.find(member.address);
    if (member.address != self_.address) ranked.emplace_back(link ? link->pulled.bytes : 0, &member.address);
  }
  std::ranges::sort(ranked, std::greater());
  known_.clear();
  for (const auto& [bytes, address] : std::span(ranked).first(std::min(ranked.size(), kPeersWithNoDirectory)))
    known_.push_back(*address);
  return false;
}

// A refill goes no faster than the directory takes the hints, so a large cache needs no large backlog.
void ClusterIndex::refill() {
  next_place_ = store_.walk(next_place_, std::min(kPlacesInATurn, refill_credit_), [this](const Sighting& object) {
    changes_.emplace_back(hint_of(object.space.name(), object.key), true);
    --refill_credit_;
  });
}

void ClusterIndex::tick(Time now) {
  if (now >= next_refill_) {
    next_refill_ = now + IndexPublisher::kHintLife / 3;
    next_place_ = 1;
  }
  if (is_refilling() && refill_credit_ != 0) refill();
  if (!changes_.empty()) publisher_.tell(changes_);
  changes_.clear();
  for (; !awaited_.empty() && now >= awaited_.front().deadline; awaited_.pop_front()) {
    ++overdue_;
    give(awaited_.front(), {.has_failed = true}, now);
  }
  if (is_refilling() && refill_credit_ != 0) timer_.run_by(Clock::now());
  timer_.run_by(std::min(next_refill_, awaited_.empty() ? Time::max() : awaited_.front().deadline));
}

// ---- Asking ----

void ClusterIndex::find_peers(uint64_t search, std::span<const Object> objects, bool is_chain, Time now) {
  const Awaited awaited{search, now + patience_, is_chain};
  if (!state_.is_answering || overdue_ != 0) return give(awaited, {.has_failed = true}, now);
  std::vector<Hint> hints;
  for (const auto& [space, key] : objects) hints.push_back(hint_of(store_.namespaces[space].name(), key));
  timer_.run_by(awaited.deadline);
  awaited_.push_back(awaited);
  lookup_.search(std::move(hints));
  ++searches_;
}

void ClusterIndex::take_search(const IndexLookup::Search& search) {
  if (overdue_ != 0) return (void)--overdue_;
  give(awaited_.front(), search, Clock::now());
  awaited_.pop_front();
}

void ClusterIndex::add_link(std::vector<LinkRef>& chosen, const Address& address, Time now) {
  try {
    const LinkRef link = links_.demand(address, now);
    if (link->wake(now) && std::ranges::count(chosen, link) == 0) chosen.push_back(link);
  } catch (const Error& error) {
    log(Level::kDebug, "{}", error.what());
  }
}

// Goes from the last object back. Tails are evicted first, so a node that has one object of a chain most likely has the
// earlier ones.
Leads ClusterIndex::choose(const IndexLookup::Search& search, bool is_chain, Time now) {
  Leads leads;
  std::vector<Address> spares;
  for (size_t index = search.holders.size(); index-- != 0;) {
    const IndexLookup::Holders& holders = search.holders[index];
    const auto has_it = [&](const auto& link) {
      return (is_chain && holders.has_more) || std::ranges::count(holders.some, link->address()) != 0;
    };
    for (const Address& address : holders.some) {
      if (leads.links.empty()) leads.last_hinted = index;
      // A long prefix comes from several holders at once.
      const bool shares = search.holders.size() == kObjectsSoughtMax && index == leads.last_hinted &&
                          leads.links.size() < kPeersSharingAPull;
      if (shares || (leads.links.size() < kPeersForAMiss && std::ranges::none_of(leads.links, has_it))) {
        add_link(leads.links, address, now);
      } else if (spares.size() < kSparePeers && std::ranges::count(spares, address) == 0 &&
                 std::ranges::count(leads.links, address, [](const auto& link) { return link->address(); }) == 0) {
        spares.push_back(address);
      }
    }
  }
  if (spares.empty()) return leads;
  leads.spares = [this, spares](Time then) {
    std::vector<LinkRef> links;
    for (const Address& address : spares) add_link(links, address, then);
    return links;
  };
  return leads;
}

void ClusterIndex::give(const Awaited& awaited, const IndexLookup::Search& search, Time now) {
  jobs_.deliver(awaited.search, [=, this](Job& job) {
    Leads leads = choose(search, awaited.is_chain, now);
    finds_ += leads.links.empty() ? 0 : 1;
    for (const Address& address : std::span(known_).first(search.has_failed ? known_.size() : 0))
      add_link(leads.links, address, now);
    static_cast<DirectoryUser&>(job).follow(awaited.search, leads, now);
  });
}

}  // namespace kvside

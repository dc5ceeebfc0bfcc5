// The parts of the node that fetches use, and what all fetches share.
#pragma once

#include <unordered_set>

#include "payload/engine.h"
#include "sidecar/disk/tier.h"
#include "sidecar/object_store/tier.h"
#include "sidecar/peers/link.h"
#include "sidecar/peers/peer_limits.h"
#include "sidecar/peers/role.h"
#include "sidecar/removal/flush_orders.h"

namespace kvside {

struct PullCounters {
  uint64_t keys_hit = 0;  // Beyond the hits that the lock had at once.
  uint64_t keys_pulled = 0, keys_from_disk = 0, keys_from_object_store = 0;
  uint64_t bytes_pulled = 0;
  uint64_t corrupt_pulls = 0;
  uint64_t shortfalls = 0;
  uint64_t peers_asked = 0;
};

struct Fetches {
  // Whether the disk may have some of what the query lacks.
  [[nodiscard]] bool can_use_disk(const Query& query) const;
  // The same, for a node that has an object store. `held` has the lease's entries.
  [[nodiscard]] bool can_use_object_store(const Query& query, std::span<const Slot> held) const;

  Store& store;
  Jobs& jobs;
  disk::Tier* disk;                  // Null without --disk.
  object_store::Tier* object_store;  // Null without --object-store.
  Verifier& verifier;
  // The identities of the objects in flight. A fetch that wants one of them waits, and does not pull it again.
  std::unordered_multiset<uint64_t> claims;
  std::unordered_set<uint64_t> blocked;  // The jobs to wake when a claim ends.
  PullCounters counters;
};

// The peers that a directory has named.
struct Leads {
  std::vector<LinkRef> links;
  // The last of the objects sought that has a holder, as an index into them. If no peer offers it, `spares` are asked.
  size_t last_hinted = 0;
  std::function<std::vector<LinkRef>(Time)> spares;
};

// A job that searches the directory.
class DirectoryUser : public Job {
 public:
  using Job::Job;
  // Takes the directory's answer.
  virtual void follow(uint64_t search, const Leads& leads, Time now) = 0;
};

class PeerDirectory {
 public:
  static constexpr size_t kObjectsSoughtMax = 128;
  using Object = std::pair<NamespaceId, std::string_view>;

  // As many of the entries as one search can name, evenly spread from the first to the last.
  static std::vector<uint32_t> sample(std::span<const uint32_t> entries) {
    std::vector<uint32_t> some(std::min(kObjectsSoughtMax, entries.size()));
    for (size_t step = 0; step < some.size(); ++step)
      some[step] = entries[step * (entries.size() - 1) / std::max<size_t>(some.size() - 1, 1)];
    return some;
  }

  // Answers with follow() on the DirectoryUser that has the id `search`.
  virtual void find_peers(uint64_t search, std::span<const Object> objects, bool is_chain, Time now) = 0;

 protected:
  ~PeerDirectory() = default;
};

// What it takes to pull from peers.
struct PeerContext {
  Fetches& fetches;
  payload::Engine& engine;
  PeerLimits& peer_limits;
  const FlushOrders& orders;
  uint64_t incarnation;
  Millis peer_timeout;
  const Role& role;
  bool is_in_pool;  // The node tells its peers what it has copied from them.
};

// Where one fetch may get its objects.
struct FetchSources {
  bool disk = false, object_store = false;
  PeerContext* peers = nullptr;  // Null if the fetch may ask no peer.
  std::vector<LinkRef> links;
  PeerDirectory* directory = nullptr;
  // The number of a ticket at the one peer. The fetch then gets that ticket's objects, even if they were removed there.
  uint64_t ticket = 0;
  PeerLimits* limits = nullptr;  // Set if the lease may be a peer's.
  // The arena has been searched for so many keys only. The fetch searches it for the rest, and charges `limits`.
  size_t keys_sought = SIZE_MAX;
  std::optional<uint64_t> idle_us;  // Set if the one peer spills the objects, as in Arrival.
};

}  // namespace kvside

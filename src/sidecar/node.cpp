#include "sidecar/node.h"

namespace kvside {
namespace {

constexpr Millis kLivenessInterval{100};
static_assert(kLivenessInterval <= Millis(500), "what a dead client held must be free within a second");

// Clients see the index only once the arena has lost what was removed while it was apart from the disk.
FlushLog reconcile_and_publish(const Config& config, CacheDir& directory, Store& store, disk::Folders* folders) {
  if (folders != nullptr) directory.index().note_disk();
  FlushLog flushes = reconcile_tiers(config, directory.records(), store, folders);
  directory.publish_index();
  if (const uint64_t damaged = directory.records().damaged) log(Level::kWarning, "dropped {} damaged records", damaged);
  return flushes;
}

}  // namespace

Node::Node(const Config& config, ClusterKeys cluster_keys, const Peers::Place* place, CacheDir& directory, Store& cache,
           disk::Folders* folders, const object_store::Place* bucket, zmq::context_t& context,
           const Endpoints& endpoints)
    : store(cache),
      keys(std::move(cluster_keys)),
      flushes_at_start(reconcile_and_publish(config, directory, store, folders)),
      verifier(reactor, directory.arena(), store, jobs),
      tier(folders != nullptr ? std::make_unique<disk::Tier>(*folders, config, directory.arena(), directory.records(),
                                                             store, verifier, jobs, reactor)
                              : nullptr),
      removals(config, reactor, directory.records(), store, tier.get(), std::move(flushes_at_start)),
      orders(config, store, removals),
      object_store(bucket != nullptr
                       ? std::make_unique<object_store::Tier>(config, *bucket, keys, directory.arena(),
                                                              directory.records(), store, orders, jobs, reactor)
                       : nullptr),
      peers(place != nullptr ? std::make_unique<Peers>(config, *place, keys, context, reactor, directory.records(),
                                                       directory.arena(), directory.arena_file().get(), fetches, orders)
                             : nullptr),
      cluster(peers ? std::make_unique<Cluster>(config, *place, *peers, reactor, store, jobs) : nullptr),
      sessions(directory.records(), store.holds, directory.lock_file()),
      server(context, reactor, directory.records(), endpoints.requests),
      events(context, reactor, endpoints.events, store),
      manager(directory.records(), store, directory.arena(), peers.get()),
      key_file_(config.cluster_key),
      model_file_(directory.paths().model, directory.records().arena_id(), store.objects.eviction().model()),
      parts_{directory.records(),
             reactor,
             store,
             retentions_,
             keys,
             jobs,
             fetches,
             removals,
             sessions,
             server,
             manager,
             counters_,
             peers.get(),
             cluster.get(),
             Clock::now()},
      transfer_verbs_(parts_, reactor, directory.arena()) {
  // What is not worth its room in this arena may still be of use to a lower tier or to a peer.
  store.objects.may_decline = !tier && !peers && !object_store;
  add_session_verbs(parts_);
  add_lookup_verbs(parts_);
  add_lock_verbs(parts_);
  add_put_verbs(parts_);
  add_removal_verbs(parts_);
  add_sharing_verbs(parts_);
  add_queue_verbs(parts_, queue_verbs_);
  add_operator_verbs(parts_);
  server.serve("events", [this](const Request& request, const Caller& caller) { events.answer(request, caller); });
  if (peers) peer_queue_verbs_.emplace(manager, *peers, directory.arena().size());
  orders.on_obey = [this](std::string_view space) { manager.drop_flushed_tickets(space); };
  if (object_store) removals.flush_object_store = [this](std::string_view space) { return object_store->flush(space); };
  liveness_.run_by(Time::min());
  reactor.upkeep = [this](Time now) { return upkeep(now); };
}

void Node::reload_keys(Time now) {
  if (keys.empty()) return;
  try {
    keys = read_cluster_keys(key_file_);
    if (peers) peers->set_keys(keys, now);
    if (object_store) object_store->set_keys(keys);
    log(Level::kInfo, "the cluster keys are now {}", fingerprints_of(keys));
  } catch (const Error& error) {
    log(Level::kError, "{}; the keys stay {}", error.what(), fingerprints_of(keys));
  }
}

Time Node::upkeep(Time now) {
  bool has_more = release_ended_sessions(parts_);
  has_more |= store.holds.unpin_slice();
  if (const NamespaceId idle = store.namespaces.to_evict(); idle != kNoNamespace) {
    log(Level::kInfo, "evicted the namespace {:?}, to make way for newer ones", store.namespaces[idle].name());
    store.objects.flush(idle);
    has_more = true;
  }
  has_more |= store.objects.sweep();
  model_file_.tick(now);

  Time next = manager.settle(now);
  if (const uint64_t wall_ms = unix_ms(), due_ms = store.objects.enforce(wall_ms); due_ms != UINT64_MAX) {
    next = std::min(next, now + bounded(due_ms - wall_ms));
  }
  if (tier) has_more |= tier->tick(now);
  if (object_store) next = std::min(next, object_store->tick(now));
  next = std::min({next, retentions_.tick(now), removals.tick(now)});
  if (cluster) next = std::min(next, cluster->spiller.tick(now));
  if (store.holds.can_lose_an_owner()) liveness_.run_by(now + kLivenessInterval);
  return has_more || store.holds.is_unpinning() ? now : next;
}

}  // namespace kvside

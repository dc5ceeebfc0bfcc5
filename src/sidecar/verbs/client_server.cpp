#include "sidecar/verbs/client_server.h"

#include "sidecar/cluster/cluster.h"
#include "sidecar/verbs/sharing_verbs.h"

namespace kvside {
namespace {

// Bounds one reply to `list`, and the time that it takes.
constexpr size_t kListPlaces = 4096;
constexpr Millis kLivenessInterval{100};
static_assert(kLivenessInterval <= Millis(500), "what a dead client held must be free within a second");
// How much of what the dead held is released in one turn: some tens of microseconds.
constexpr size_t kReleasedPerTurn = 2048, kReleasedPerHold = 16;

Millis bounded(uint64_t timeout_ms) { return Millis(std::min(timeout_ms, kTimeoutMsMax)); }

}  // namespace

ClientServer::ClientServer(zmq::context_t& context, Reactor& reactor, const std::string& endpoint,
                           const std::string& events_endpoint, Records& records, const Fd& lock_file,
                           std::span<char> arena, Fetches& fetches, Jobs& jobs, Removals& removals, Peers* peers)
    : records_(records),
      fetches_(fetches),
      store_(fetches.store),
      jobs_(jobs),
      removals_(removals),
      peers_(peers),
      transfers_(reactor, arena, store_, jobs, fetches.verifier, peers),
      sessions_(records, store_.holds, lock_file),
      router_(context, reactor, records, endpoint,
              [this](const Request& request, const Caller& caller) { handle(request, caller); }),
      publisher_(context, reactor, events_endpoint, store_),
      manager_(records, store_, arena, peers),
      queue_verbs_(manager_, store_, jobs, sessions_, router_) {
  if (peers == nullptr) return;
  peer_queue_verbs_.emplace(manager_, store_, jobs, *peers, arena.size());
  peers->cluster().own_stats = [this] { return report_on("stats"); };
  peers->orders().on_obey = [this](std::string_view space) { queue_verbs_.drop_flushed_tickets(space); };
}

void ClientServer::handle(const Request& request, const Caller& caller) {
  using Verb = std::pair<std::string_view, void (ClientServer::*)(const Request&, const Caller&)>;
  static constexpr auto kVerbs = std::to_array<Verb>({
      {"lock", &ClientServer::lock},
      {"unlock", &ClientServer::unlock},
      {"result", &ClientServer::result},
      {"reserve", &ClientServer::reserve},
      {"commit", &ClientServer::commit},
      {"abort", &ClientServer::unlock},
      {"lookup", &ClientServer::lookup},
      {"join", &ClientServer::join},
      {"prefetch", &ClientServer::prefetch},
      {"verify", &ClientServer::verify},
      {"send", &ClientServer::at_queues<&QueueVerbs::send, true>},
      {"take", &ClientServer::take},
      {"ack", &ClientServer::at_queues<&QueueVerbs::ack>},
      {"outcome", &ClientServer::at_queues<&QueueVerbs::outcome>},
      {"transfer", &ClientServer::start<&TransferVerbs::transfer>},
      {"progress", &ClientServer::progress},
      {"ready", &ClientServer::ready},
      {"receive", &ClientServer::start<&TransferVerbs::receive>},
      {"push", &ClientServer::start<&TransferVerbs::push>},
      {"cancel", &ClientServer::cancel},
      {"cache", &ClientServer::cache},
      {"link", &ClientServer::start<&TransferVerbs::link>},
      {"unlink", &ClientServer::start<&TransferVerbs::unlink>},
      {"role", &ClientServer::role},
      {"survey", &ClientServer::survey},
      {"drain", &ClientServer::drain},
      {"resume", &ClientServer::resume},
      {"create", &ClientServer::at_queues<&QueueVerbs::create>},
      {"destroy", &ClientServer::at_queues<&QueueVerbs::destroy>},
      {"mark", &ClientServer::at_queues<&QueueVerbs::mark>},
      {"grant", &ClientServer::at_queues<&QueueVerbs::grant>},
      {"bind", &ClientServer::at_queues<&QueueVerbs::bind, true>},
      {"unbind", &ClientServer::at_queues<&QueueVerbs::bind, true>},
      {"time", &ClientServer::at_queues<&QueueVerbs::time>},
      {"clear", &ClientServer::clear},
      {"hello", &ClientServer::hello},
      {"ping", &ClientServer::ping},
      {"close", &ClientServer::close},
      {"remove", &ClientServer::remove},
      {"flush", &ClientServer::flush},
      {"list", &ClientServer::list},
      {"events", &ClientServer::events},
      {"quota", &ClientServer::at_store<set_quota>},
      {"ttl", &ClientServer::at_store<set_ttl>},
      {"priority", &ClientServer::at_store<set_priority>},
      {"pin", &ClientServer::at_store<pin_keys>},
      {"unpin", &ClientServer::at_store<unpin_keys>},
      {"report", &ClientServer::report},
      {"log", &ClientServer::set_log_level},
  });
  const Time arrived = Clock::now();
  if (!request.release.empty()) {
    Session& session = session_of(request);
    for (const uint64_t id : request.release) {
      release({request.session, id});
      session.note_released(id);
    }
  }
  const auto* verb = std::ranges::find(kVerbs, request.verb, &Verb::first);
  if (verb == kVerbs.end()) throw Error(KVS_INVALID, "there is no verb {:?}", request.verb.substr(0, kVerbBytesShown));
  made_.reset();
  (this->*verb->second)(request, caller);
  if (Hold* hold = made_ ? store_.holds.find(*made_) : nullptr) hold->verb = verb->first;
  counters_.verbs[verb->first].add(Clock::now() - arrived);
}

// ---- Sessions ----

void ClientServer::hello(const Request& request, const Caller& caller) {
  const uint64_t version = negotiate(request);
  if (request.session != 0) sessions_.open(request.session, request.pid, request.name, unix_ms());
  router_.send(caller, {.version = version});
}

void ClientServer::ping(const Request& /*request*/, const Caller& caller) { router_.send(caller, {}); }

void ClientServer::close(const Request& request, const Caller& caller) {
  if (sessions_.find(request.session) != nullptr) sessions_.close(request.session);
  release_ended();
  router_.send(caller, {});
}

Session& ClientServer::session_of(const Request& request) {
  Session* session = sessions_.find(request.session);
  if (session == nullptr) throw Error(KVS_NO_SESSION, "there is no session {}; send hello first", request.session);
  return *session;
}

HoldId ClientServer::new_hold(const Request& request) {
  const HoldId id{request.session, request.id};
  if (request.id == 0) throw Error(KVS_INVALID, "{} needs an id above 0", request.verb);
  const Session& session = session_of(request);
  const Hold* hold = store_.holds.find(id);
  if (hold == nullptr && session.has_released(request.id)) {
    throw Error(KVS_STALE, "the session has released {} or many later ids; use a new one", request.id);
  }
  if (hold != nullptr && !hold->verb.empty() && hold->verb != request.verb) {
    throw Error(KVS_INVALID, "the id {} is in use, by a {}", request.id, hold->verb);
  }
  made_ = id;
  return id;
}

bool ClientServer::release(HoldId id) {
  if (jobs_.running(id) != nullptr) jobs_.cancel(id, Clock::now());
  Hold* hold = store_.holds.find(id);
  if (hold == nullptr) return false;
  manager_.queues.releasing(*hold);
  store_.holds.release(*hold);
  return true;
}

// Returns whether more is left.
bool ClientServer::release_ended() {
  for (size_t released = 0; !sessions_.ended.empty() && released < kReleasedPerTurn;) {
    if (const Hold* hold = store_.holds.first_of(*sessions_.ended.begin())) {
      released += kReleasedPerHold + hold->entries.size();
      release(hold->id());
    } else {
      sessions_.ended.erase(sessions_.ended.begin());
    }
  }
  return !sessions_.ended.empty();
}

void ClientServer::release_dead() {
  sessions_.check_holders();
  while (release_ended()) continue;
}

// ---- Reading ----

void ClientServer::lookup(const Request& request, const Caller& caller) {
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  const Query query{spaces, request.keys, request.each};
  const std::vector<Slot> entries = request.ram ? store_.find(query) : store_.find_in_any_tier(query);
  std::string found;
  if (request.each) {
    for (const Slot slot : entries) found.push_back(slot != kNoSlot ? 1 : 0);
  }
  Reply reply{.count = count_hits(entries, spaces.size()), .found = found};
  for (const NamespaceId space : spaces) reply.namespace_ids.push_back(static_cast<uint64_t>(space));
  router_.send(caller, std::move(reply));
}

Hold& ClientServer::start_lock(HoldId id, const Request& request) {
  const bool is_repeat = store_.holds.find(id) != nullptr;
  const std::vector<NamespaceId> spaces = store_.open_spaces(request);
  Query query{spaces, request.keys, request.each, request.peek};
  Hold& lease = store_.lock(id, query, unix_ms());
  if (is_repeat) return lease;
  const size_t hits = count_hits(lease.entries, spaces.size());
  if (!request.peek) {
    counters_.keys_asked += request.keys.size();
    counters_.keys_hit += hits;
    counters_.bytes_hit += lease.bytes;
  }
  if (hits == request.keys.size() || request.ram) return lease;
  const Time now = Clock::now();
  const bool asks_peers = !request.local && peers_ != nullptr;
  query.from_disk = fetches_.can_use_disk(query, lease.shortfall, now);
  if (jobs_.is_full()) {
    if (asks_peers || query.from_disk) lease.shortfall = KVS_LIMIT;
  } else if (!(asks_peers && peers_->fetch(lease, query, time_for(request), now)) && query.from_disk) {
    jobs_.start<Fetch>(lease, now, fetches_, nullptr, query, now, time_for(request));
  }
  return lease;
}

void ClientServer::lock(const Request& request, const Caller& caller) {
  const HoldId id = new_hold(request);
  send_lease(caller, start_lock(id, request), 0);
  if (fault("lease.protect")) release(id);
}

void ClientServer::prefetch(const Request& request, const Caller& caller) {
  const HoldId id = start_lock(jobs_.own_id(), request).id();
  jobs_.await(id, 0, Millis(2 * kTimeoutMsMax), [this, id] { release(id); });
  router_.send(caller, {});
}

void ClientServer::join(const Request& request, const Caller& caller) {
  const HoldId id = new_hold(request);
  const HoldId original{request.owner & ~kPeerOwner, request.target};
  if (final_keys_of(original)) throw Error(KVS_RUNNING, "the lease is still pulling from a peer or the disk");
  send_lease(caller, store_.join(id, original, unix_ms()), 0);
}

void ClientServer::result(const Request& request, const Caller& caller) {
  session_of(request);
  const HoldId id{request.session, request.target};
  jobs_.await(id, request.at_least, bounded(request.timeout_ms), [this, id, caller, first = request.first] {
    if (const Hold* lease = store_.holds.find(id); lease != nullptr && lease->about.kind == HoldKind::kLease) {
      send_lease(caller, *lease, first);
    } else {
      router_.send(caller, {.status = KVS_NOT_FOUND, .error = fmt::format("there is no lease {}", id.id)});
    }
  });
}

// Only while its fetch runs.
std::optional<size_t> ClientServer::final_keys_of(HoldId lease) const {
  const Job* fetch = jobs_.running(lease);
  return fetch != nullptr ? std::optional(fetch->final_items()) : std::nullopt;
}

void ClientServer::send_lease(const Caller& caller, const Hold& lease, uint64_t first) {
  const std::optional<size_t> running = final_keys_of(lease.id());
  const size_t final_keys = running.value_or(lease.key_count());
  const size_t start = std::min(first, final_keys) * lease.about.ranks;
  std::vector<Extent> extents =
      store_.extents(std::span(lease.entries).first(final_keys * lease.about.ranks).subspan(start));
  for (size_t i = 0; !lease.origins.empty() && i < extents.size(); ++i) {
    if (extents[i].flags != 0) extents[i].flags |= lease.origins[start + i];
  }
  router_.send(caller, {.status = static_cast<uint64_t>(running ? KVS_RUNNING : KVS_OK),
                        .extents = pack_extents(extents),
                        .count = final_keys,
                        .ranks = lease.about.ranks,
                        .each = lease.about.unchained != 0,
                        .shortfall = static_cast<uint64_t>(running ? KVS_OK : lease.shortfall)});
}

void ClientServer::unlock(const Request& request, const Caller& caller) {
  Session& session = session_of(request);
  const HoldId id{request.session, request.target};
  if (request.indices.empty()) {
    session.note_released(id.id);
    if (!release(id)) throw Error(KVS_NOT_FOUND, "there is no lease, reservation, cache or task {}", id.id);
  } else {
    if (const auto final_keys = final_keys_of(id); final_keys && std::ranges::max(request.indices) >= *final_keys) {
      throw Error(KVS_INVALID, "only {} keys of the lease are final", *final_keys);
    }
    store_.unlock_keys(id, request.indices);
  }
  router_.send(caller, {});
}

void ClientServer::verify(const Request& request, const Caller& caller) {
  session_of(request);
  const Hold& lease = store_.get({request.session, request.target}, HoldKind::kLease);
  Hold& hold = add_task(store_.holds, jobs_, jobs_.own_id(), suspects_of(lease, request));
  jobs_.start<Verification>(hold, Clock::now(), fetches_.verifier);
  jobs_.await(hold.id(), 0, Millis(kTimeoutMsMax), [this, id = hold.id(), caller] {
    release(id);
    router_.send(caller, {});
  });
}

// ---- Storing ----

void ClientServer::reserve(const Request& request, const Caller& caller) {
  const HoldId id = new_hold(request);
  if (peers_ != nullptr && store_.holds.find(id) == nullptr) peers_->check_takes_work();
  if (request.namespaces.size() != 1) throw Error(KVS_INVALID, "reserve takes one namespace");
  if (!request.parent.empty()) check_key(as_bytes(request.parent));
  const Batch batch{store_.open_spaces(request).front(), request.keys, request.sizes, request.parent,
                    request.unchained};
  const std::span<const Slot> slots = std::span(store_.reserve(id, batch, unix_ms()).entries).subspan(1);
  if (std::ranges::count(slots, kNoSlot) != 0) ++counters_.no_room;
  router_.send(caller, {.extents = pack_extents(store_.extents(slots))});
}

void ClientServer::commit(const Request& request, const Caller& caller) {
  Session& session = session_of(request);
  const HoldId id{request.session, request.target};
  session.note_released(store_.get(id, HoldKind::kReservation).about.id);
  router_.send(caller, {.statuses = store_.commit(id, request.checksums)});
}

// ---- Caches and tasks ----

void ClientServer::cache(const Request& request, const Caller& caller) {
  const HoldId id = new_hold(request);
  const kvs_cache_layout layout = cache_layout(request);
  const NamespaceId space = store_.open_spaces(request).front();
  // An engine that has restarted asks for the name that its dead predecessor had.
  if (store_.holds.find_cache(space, request.name) != nullptr) release_dead();
  const Hold& cache = store_.create_cache(id, space, request.name, layout, unix_ms());
  router_.send(caller, {.extents = pack_extents(store_.extents(cache.entries))});
}

template <void (TransferVerbs::*kStart)(HoldId, const Request&, Time)>
void ClientServer::start(const Request& request, const Caller& caller) {
  const HoldId id = new_hold(request);
  if (store_.repeated(id, HoldKind::kTask) == nullptr) (transfers_.*kStart)(id, request, Clock::now());
  send_task(router_, caller, store_.holds.find(id), 0);
}

void ClientServer::progress(const Request& request, const Caller& caller) {
  const HoldId id{request.session, request.target};
  // Whoever is told that there is no such task must not see it start later.
  if (Session& session = session_of(request); store_.holds.find(id) == nullptr) session.note_released(id.id);
  jobs_.await(id, request.at_least, bounded(request.timeout_ms),
              [this, id, caller, first = request.first] { send_task(router_, caller, store_.holds.find(id), first); });
}

void ClientServer::ready(const Request& request, const Caller& caller) {
  session_of(request);
  transfers_.ready(store_.get({request.session, request.target}, HoldKind::kTask).id(), request.layers);
  router_.send(caller, {});
}

void ClientServer::cancel(const Request& request, const Caller& caller) {
  session_of(request);
  jobs_.cancel(store_.get({request.session, request.target}, HoldKind::kTask).id(), Clock::now());
  router_.send(caller, {});
}

void ClientServer::role(const Request& request, const Caller& caller) {
  transfers_.peers().set_role(request.role, Clock::now());
  router_.send(caller, {});
}

// ---- The cluster ----

void ClientServer::survey(const Request& request, const Caller& caller) {
  need_peers(peers_).cluster().survey(request, router_, caller);
}

void ClientServer::drain(const Request& request, const Caller& caller) {
  need_peers(peers_).cluster().drain(request, router_, caller);
}

void ClientServer::resume(const Request& /*request*/, const Caller& caller) {
  need_peers(peers_).cluster().resume();
  router_.send(caller, {});
}

// ---- Queues ----

template <void (QueueVerbs::*kVerb)(HoldId, const Request&, const Caller&), bool kHolds>
void ClientServer::at_queues(const Request& request, const Caller& caller) {
  session_of(request);
  if (kVerb == &QueueVerbs::send && peers_ != nullptr) peers_->check_takes_work();
  (queue_verbs_.*kVerb)(kHolds ? new_hold(request) : HoldId{request.session, request.id}, request, caller);
}

// A consumer that has restarted must get its dead predecessor's tickets before any later one.
void ClientServer::take(const Request& request, const Caller& caller) {
  const Queue* queue = manager_.queues.find(request.queue);
  if (queue != nullptr && queue->delivered != 0 && !queue->consumers.contains(request.session)) release_dead();
  at_queues<&QueueVerbs::take, true>(request, caller);
}

// ---- Housekeeping ----

void ClientServer::remove(const Request& request, const Caller& caller) {
  (void)store_.find_space(request);
  removals_.check_room();
  answer_when_gone(removals_.remove(as_view(request.namespaces.front()), request.keys), caller);
}

void ClientServer::flush(const Request& request, const Caller& caller) {
  (void)store_.find_space(request);
  removals_.check_room();
  answer_when_gone(removals_.flush(as_view(request.namespaces.front())), caller);
}

void ClientServer::clear(const Request& request, const Caller& caller) {
  check_namespace(request.name, "");
  removals_.check_room();
  Removals::Removal removal = removals_.clear(request.name);
  answer_when_gone(std::move(removal), caller, queue_verbs_.clear(request.name));
}

void ClientServer::answer_when_gone(Removals::Removal removal, const Caller& caller, uint64_t tickets) {
  removals_.await(std::move(removal), Time::max(), [this, caller, tickets](Reply reply) {
    reply.items = tickets;
    router_.send(caller, std::move(reply));
  });
}

void ClientServer::list(const Request& request, const Caller& caller) {
  const NamespaceId space = store_.find_space(request);
  if (space == kNoNamespace) return router_.send(caller, {});
  Reply reply;
  std::vector<Extent> extents;
  reply.next = store_.walk(request.first, kListPlaces, [&](const Sighting& object) {
    if (object.space.id != space) return;
    if (request.pinned && (object.slot == kNoSlot || !store_.objects.is_kept(object.slot))) return;
    reply.keys.push_back(as_bytes(object.key));
    extents.push_back({.size = object.size, .checksum = object.checksum, .flags = Extent::kPresent});
  });
  reply.extents = pack_extents(extents);
  router_.send(caller, std::move(reply));
}

void ClientServer::events(const Request& request, const Caller& caller) { publisher_.answer(request, router_, caller); }

template <Reply (*kVerb)(Store&, const Request&)>
void ClientServer::at_store(const Request& request, const Caller& caller) {
  router_.send(caller, kVerb(store_, request));
}

void ClientServer::report(const Request& request, const Caller& caller) {
  router_.send(caller, {.json = report_on(request.topic)});
}

std::string ClientServer::report_on(std::string_view topic) {
  sessions_.check_all();
  release_ended();
  manager_.settle(Clock::now());
  const Subjects subjects{records_,  store_, fetches_, sessions_, router_,
                          counters_, jobs_,  manager_, peers_,    Clock::now() - started_};
  return make_report(topic, subjects);
}

void ClientServer::set_log_level(const Request& request, const Caller& caller) {
  log_level = parse_level(request.name);
  router_.send(caller, {});
}

// ---- Between requests ----

Time ClientServer::tick(Time now) {
  if (now >= next_liveness_check_) {
    sessions_.check_holders();
    next_liveness_check_ = now + kLivenessInterval;
  }
  bool has_work = release_ended();
  if (const NamespaceId idle = store_.namespaces.to_evict(); idle != kNoNamespace) {
    log(Level::kInfo, "evicted the namespace {:?}, to make way for newer ones", store_.namespaces[idle].name());
    store_.objects.flush(idle);
    has_work = true;
  }
  has_work |= store_.objects.sweep();

  if (peers_ != nullptr) peers_->tick(now);
  Time next = jobs_.tick(now);
  next = std::min(next, manager_.settle(now));
  if (const uint64_t wall_ms = unix_ms(), due_ms = store_.objects.enforce(wall_ms); due_ms != UINT64_MAX) {
    next = std::min(next, now + bounded(due_ms - wall_ms));
  }
  if (fetches_.disk != nullptr) has_work |= fetches_.disk->tick(now);
  next = std::min({next, removals_.tick(now), publisher_.tick(now)});
  if (store_.holds.can_lose_an_owner()) next = std::min(next, next_liveness_check_);
  if (peers_ != nullptr) next = std::min(next, peers_->next_check());
  return has_work ? now : next;
}

}  // namespace kvside

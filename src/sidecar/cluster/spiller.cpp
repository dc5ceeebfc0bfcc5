#include "sidecar/cluster/spiller.h"

#include <nlohmann/json.hpp>

#include "shm/hash.h"
#include "sidecar/transfers/push.h"

namespace kvside {
namespace {

using Micros = std::chrono::microseconds;

// A node deals with so many peers, however large the cluster is.
constexpr size_t kPartnersMax = 8;
// It asks them again once its clients have stored this share of its capacity.
constexpr uint64_t kAskShare = 64;
constexpr unsigned kTimeoutsRested = 5;

// A put cannot have the room of what is being sent, so that is at most this share of the capacity.
constexpr uint64_t kPinnedShare = 8;
constexpr size_t kFlightsMax = 4;
// A piece takes at most this long at --spill-rate, unless it is one object.
constexpr uint64_t kPiecesPerSecond = 16;

}  // namespace

Spiller::Spiller(const Config& config, Peers& peers, Reactor& reactor, Store& store, Jobs& jobs, Pool pool)
    : peers_(peers),
      store_(store),
      jobs_(jobs),
      eviction_(store.objects.eviction()),
      pool_(std::move(pool)),
      bytes_per_second_(config.spill_rate),
      front_(
          store.objects.all(), eviction_, [this] { return space(); }, [this](Slot slot) { return may_spill(slot); }) {
  store.objects.observers.push_back(*this);
  reactor.on_wake = [this](Time now) {
    const auto passed = std::chrono::floor<Micros>(now - clock_);
    clock_ += passed;
    eviction_.elapse(passed.count());
  };
  peers.server.serve("spill", [this](const Request& request, const Caller& caller) { take(request, caller); });
  peers.server.serve("copied", [this](const Request& request, const Caller& caller) {
    note_copies(request);
    caller.reply({});
  });
}

// The table may be full before the arena.
Front::Space Spiller::space() const {
  const Objects& objects = store_.objects;
  const uint64_t records = objects.totals().records, most = objects.max_records();
  if (records == 0) return {objects.capacity(), objects.bytes_free()};
  const uint64_t used = objects.capacity() - objects.bytes_free();
  const auto free = static_cast<uint64_t>(
      std::min<__uint128_t>(objects.bytes_free(), __uint128_t{most - std::min(most, records)} * used / records));
  return {used + free, free};
}

// A copy would start its time to live anew.
bool Spiller::may_spill(Slot slot) const {
  const Objects& objects = store_.objects;
  const NamespaceRecord& space = *store_.namespaces.at(objects[slot].space);
  return space.state == State::kLive && extent_bytes(objects[slot].size) <= objects.capacity() / kPinnedShare &&
         objects.ttl_seconds(slot) == 0 &&
         (objects.disk == nullptr || !objects.disk->has(space.id, objects[slot].key()));
}

// ---- Taking in ----

bool Spiller::takes_from(std::string_view role) const {
  return bytes_per_second_ != 0 && role == peers_.role.name && !peers_.role.is_draining;
}

std::string Spiller::room(const Request& request) {
  const Room room = takes_from(request.role) ? front_.room() : Room();
  return fmt::format(R"({{"unused_bytes":{},"idle_us":{}}})", room.unused_bytes, room.idle_us);
}

void Spiller::take(const Request& request, const Caller& caller) {
  if (request.namespaces.size() != 1 || request.sizes.size() != 1 || !request.destination.empty())
    throw Error(KVS_INVALID, "a spill names one namespace, one size and no destination");
  if (!takes_from(request.role)) throw Error(KVS_DENIED, "{} takes no spills from this peer", peers_.address());
  const std::array spaces{store_.find_space(request)};
  const Tenants& tenants = store_.namespaces.tenants;
  const TenantId tenant = tenants.find(as_view(request.namespaces.front()));
  const uint64_t bytes = std::min(request.sizes.front(), store_.objects.capacity()), idle_us = request.value;
  if (store_.objects.exceeds_quota(tenants[tenant], bytes, request.keys.size()) ||
      !front_.takes(bytes, idle_us, tenants[tenant].priority())) {
    throw Error(KVS_NO_ROOM, "{} has no room for this spill", peers_.address());
  }
  for (const Slot slot : store_.find(Query{spaces, request.keys, true}.part(0, kChangesPerSlice))) {
    if (slot != kNoSlot) eviction_.take_over(slot, idle_us);
  }
  peers_.pushes.push(request, caller, Clock::now(), idle_us);
}

// A copy on a node of another role is no reason to drop this one: the two serve different engines.
void Spiller::note_copies(const Request& request) {
  const std::vector<NamespaceId> spaces = store_.find_spaces(request);
  if (request.keys.size() > keys_per_slice(spaces.size()))
    throw Error(KVS_LIMIT, "copied names at most {} objects", kEntriesPerSlice);
  if (!takes_from(request.role) || !pool_.has(request.session)) return;
  for (const NamespaceId& space : spaces) {
    std::vector<Slot> chain = store_.find({{&space, 1}, request.keys, true});
    std::erase(chain, kNoSlot);
    eviction_.copied(chain);
  }
}

// ---- Spilling ----

// What peers spill here is no reason to spill, or runs could go in circles.
void Spiller::stored(Slot slot, const Arrival& arrival) {
  if (arrival.idle_us) return;
  const uint64_t bytes = extent_bytes(store_.objects[slot].size);
  bytes_new_ += bytes;
  batch_bytes_ = std::max(batch_bytes_, bytes * arrival.batch_size);
}

Time Spiller::tick(Time now) {
  if (bytes_new_ != 0) {
    burst_bytes_ = (flights_.empty() ? 0 : burst_bytes_) + bytes_new_;
    bytes_since_asked_ += bytes_new_;
    front_.note_demand(std::exchange(bytes_new_, 0), std::max(burst_bytes_, std::exchange(batch_bytes_, 0)));
    is_due_ = true;
  }
  if (!is_due_ && flights_.empty()) return Time::max();
  bool has_more = false;
  if (is_due_ && flights_.size() < kFlightsMax) {
    const bool is_short = takes_from(peers_.role.name) && !jobs_.is_full() && front_.is_short();
    if (is_short && !is_asking_ && bytes_since_asked_ >= space().capacity / kAskShare) ask_for_room(now);
    is_due_ = has_more = is_short && start_run();
  }
  flights_.remove_if([&](Flight& flight) {
    const bool goes_on = (flight.outcome == nullptr || land(flight, now)) &&
                         (flight.outcome != nullptr || now < next_send_ || send_piece(flight, now));
    if (!goes_on) give_up(flight);
    has_more = has_more || !goes_on;
    return !goes_on;
  });
  if (has_more) return now;
  return !flights_.empty() && now < next_send_ ? next_send_ : Time::max();
}

// Each node picks its partners by a hash of the pair, so that every node is picked about equally often.
void Spiller::ask_for_room(Time now) {
  bytes_since_asked_ = 0;
  std::erase_if(resting_, [&](const auto& peer) { return now >= peer.second; });
  std::map<uint64_t, Address> by_hash;
  for (Address& address : pool_.members()) {
    const std::string text = address.text(), pair = peers_.address() + text;
    if (!resting_.contains(text)) by_hash.emplace(identity(kNoNamespace, pair), std::move(address));
  }
  std::vector<Address> asked;
  for (auto next = by_hash.begin(); next != by_hash.end() && asked.size() < kPartnersMax; ++next)
    asked.push_back(next->second);
  if (asked.empty()) return hear({});

  is_asking_ = true;
  const HoldId id = jobs_.own_id();
  Hold none{.about = {.owner = id.owner, .id = id.id}};
  jobs_.start<Survey>(none, now, peers_.links, asked,
                      encode(Request{.verb = "survey", .topic = "room", .role = peers_.role.name}),
                      now + peers_.context.peer_timeout, [this](const std::vector<Survey::Row>& rows) {
                        hear(rows);
                        is_asking_ = false;
                        is_due_ = true;
                      });
}

void Spiller::hear(std::span<const Survey::Row> rows) {
  partners_.clear();
  rooms_.clear();
  const auto is_flat = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= 1; };
  for (const Survey::Row& row : rows) {
    const auto answer = nlohmann::json::parse(row.status == KVS_OK ? row.text : "", is_flat, false);
    const auto has = [&](const char* name) { return answer.contains(name) && answer[name].is_number_unsigned(); };
    if (has("unused_bytes") && has("idle_us")) {
      partners_.push_back(row.address);
      rooms_.push_back({answer["unused_bytes"], answer["idle_us"]});
    } else {
      resting_[row.address.text()] = Clock::now() + kTimeoutsRested * peers_.context.peer_timeout;
    }
  }
}

bool Spiller::start_run() {
  const std::optional<Front::Run> run = front_.next_run(rooms_);
  if (!run || run->slots.empty()) return run.has_value();
  Flight& flight = flights_.emplace_back(Flight{.peer = partners_[run->peer], .bytes_left = run->bytes});
  for (const Slot slot : run->slots)
    flight.victims.push_back({slot, store_.objects[slot].serial, store_.objects[slot].use.last_use});
  return true;
}

// It has not been evicted, used, or taken over by this node for a peer.
bool Spiller::is_unchanged(const Victim& victim) const {
  const ObjectRecord& object = store_.objects[victim.slot];
  return object.state == State::kLive && object.serial == victim.serial && object.use.last_use == victim.last_use;
}

bool Spiller::send_piece(Flight& flight, Time now) {
  const Objects& objects = store_.objects;
  while (flight.next < flight.victims.size() && !is_unchanged(flight.victims[flight.next])) ++flight.next;
  if (flight.next == flight.victims.size() || !may_spill(flight.victims[flight.next].slot)) return false;
  uint64_t pinned = 0;
  for (const Flight& other : flights_) pinned += other.bytes_pinned;
  const uint64_t pinned_max = space().capacity / kPinnedShare, room = pinned_max - std::min(pinned_max, pinned);

  const ObjectRecord& first = objects[flight.victims[flight.next].slot];
  if (extent_bytes(first.size) > room) return pinned != 0;
  // The peer has the last object of the piece before, and links the rest to it.
  std::vector<Slot> slots;
  if (flight.end != 0 && flight.end == flight.next && objects[first.parent].state == State::kLive &&
      objects[first.parent].serial == first.parent_serial) {
    slots.push_back(first.parent);
  }
  for (flight.end = flight.next; flight.end < flight.victims.size() && slots.size() < kChangesPerSlice; ++flight.end) {
    const Victim& victim = flight.victims[flight.end];
    const uint64_t bytes = flight.bytes_pinned + extent_bytes(objects[victim.slot].size);
    if (!is_unchanged(victim) || objects[victim.slot].space != first.space || bytes > room ||
        (flight.end != flight.next && bytes > bytes_per_second_ / kPiecesPerSecond)) {
      break;
    }
    flight.bytes_pinned = bytes;
    slots.push_back(victim.slot);
  }

  const NamespaceRecord& space = *store_.namespaces.at(first.space);
  Request ask{.verb = "spill",
              .namespaces = {as_bytes(space.name())},
              .layouts = {as_bytes(space.layout())},
              .sizes = {flight.bytes_left},
              .address = peers_.address(),
              .role = peers_.role.name,
              .value = eviction_.since(first.use.last_use)};
  for (const Slot slot : slots) ask.keys.push_back(as_bytes(objects[slot].key()));
  try {
    LinkRef link = peers_.links.demand(flight.peer, now);
    if (!link->wake(now)) return false;
    Hold& hold = add_task(store_.holds, jobs_, jobs_.own_id(), std::move(slots));
    flight.hold = hold.id();
    flight.outcome = jobs_
                         .start<Push>(hold, now, peers_.leases, std::move(link), encode(ask), std::nullopt,
                                      ask.keys.size(), now + kTimeoutsRested * peers_.context.peer_timeout)
                         .outcome();
  } catch (const Error&) {
    return false;  // The node is at its limit of links or tasks.
  }
  const auto micros = static_cast<uint64_t>(__uint128_t{flight.bytes_pinned} * std::micro::den / bytes_per_second_);
  next_send_ = std::max(next_send_, now - Millis(std::milli::den / kPiecesPerSecond)) + Micros(micros);
  return land(flight, now);
}

bool Spiller::land(Flight& flight, Time now) {
  if (flight.outcome->status == KVS_RUNNING) return true;
  const std::shared_ptr<const Outcome> outcome = std::exchange(flight.outcome, nullptr);
  store_.release(flight.hold);
  flight.bytes_left -= std::min(flight.bytes_left, std::exchange(flight.bytes_pinned, 0));
  for (const uint8_t status : std::span(outcome->statuses).last(flight.end - flight.next)) {
    if (status != KVS_OK) break;
    const Victim& victim = flight.victims[flight.next++];
    bytes_spilled_ += store_.objects[victim.slot].size;
    if (is_unchanged(victim)) eviction_.make_spare(victim.slot);
  }
  if (outcome->status == KVS_OK) return flight.next < flight.victims.size();
  if (outcome->status != KVS_NO_ROOM)
    resting_[flight.peer.text()] = now + kTimeoutsRested * peers_.context.peer_timeout;
  return false;
}

// The peer counts as full until the next survey, or the same run would be chosen again at once.
void Spiller::give_up(const Flight& flight) {
  std::vector<Slot> slots;
  for (const Victim& victim : std::span(flight.victims).subspan(flight.next)) {
    if (is_unchanged(victim)) slots.push_back(victim.slot);
  }
  eviction_.pardon(slots);
  if (const auto partner = std::ranges::find(partners_, flight.peer); !slots.empty() && partner != partners_.end())
    rooms_[partner - partners_.begin()] = {};
}

}  // namespace kvside

#include "sidecar/object_store/tier.h"

#include <boost/algorithm/string/predicate.hpp>

namespace kvside::object_store {
namespace {

constexpr Millis kCatalogWait{2000}, kFinishInterval{50}, kFinishPauseMax{2000};

}  // namespace

Place::Place(const Config& config) {
  const std::string_view url = config.object_store;
  if (boost::istarts_with(url, "s3://")) {
    bucket = s3_bucket(url.substr(url.find('/') + 2));
  } else if (boost::istarts_with(url, "file://")) {
    bucket = folder_bucket(url.substr(url.find('/') + 2), !config.cluster_key.empty());
  } else {
    throw Error(KVS_INVALID,
                "--object-store takes s3://BUCKET/PREFIX or file:///FOLDER; AWS_ENDPOINT_URL names a server for S3");
  }
}

Tier::Tier(const Config& config, const Place& place, const ClusterKeys& keys, std::span<char> arena,
           const Records& records, Store& store, FlushOrders& orders, Jobs& jobs, Reactor& reactor)
    : arena_(arena),
      context_{reactor, store, orders, place.bucket, Keyring(keys), Catalog(config.object_store_size)},
      reader_(context_, janitor_, jobs),
      writer_(context_, scanner_, arena, records) {
  store.objects.observers.push_back(*this);
}

void Tier::set_keys(const ClusterKeys& keys) {
  context_.keyring.set(keys);
  scanner_.hurry();
}

uint64_t Tier::write_errors() const {
  return scanner_.channel().errors() + janitor_.channel().errors() + writer_.channel().errors();
}

Counters Tier::counters() const {
  Counters counters = context_.counters;
  for (const Channel* channel : {&reader_.channel(), &writer_.channel(), &janitor_.channel(), &scanner_.channel()}) {
    counters.errors += channel->errors();
    if (!channel->trouble().empty()) counters.trouble = channel->trouble();
  }
  counters.errors += scanner_.denials();
  counters.state = !scanner_.channel().trouble().empty() ? "away" : scanner_.is_loaded() ? "up" : "loading";
  counters.objects = context_.catalog.entries();
  counters.bytes_capacity = context_.catalog.capacity();
  counters.bytes_used = context_.catalog.totals().bytes;
  counters.backlog = writer_.backlog();
  counters.requests = context_.bucket->requests;
  return counters;
}

// ---- Reading ----

// The store keeps no times, so it has nothing for a namespace with a time to live.
const Catalog::Entry* Tier::find(NamespaceId space, std::string_view key) const {
  const Namespaces& namespaces = context_.store.namespaces;
  const bool has_ttl = namespaces.tenants[namespaces.usage(namespace_slot(space)).tenant].ttl_seconds() != 0;
  return has_ttl || !namespaces.is_live(space) ? nullptr : context_.catalog.find(namespaces[space], key);
}

void Tier::forget(NamespaceId space, Keys keys) {
  for (const kvs_bytes key : keys) {
    while (const Catalog::Entry* entry = find(space, as_view(key)))
      context_.catalog.forget(entry->pack->entries[entry - entry->pack->entries.data()]);
  }
}

kvs_status Tier::note_miss() {
  scanner_.note_demand();
  return scanner_.is_loaded() ? KVS_OK : KVS_TIMEOUT;
}

bool Tier::offers(NamespaceId space, std::string_view key, Time now, kvs_status& shortfall) {
  const bool is_there = find(space, key) != nullptr;
  if (is_there ? !can_read(now) : note_miss() != KVS_OK) shortfall = KVS_TIMEOUT;
  return is_there && can_read(now);
}

void Tier::read(uint64_t transfer, std::span<const std::pair<const Catalog::Entry*, Slot>> objects) {
  std::vector<Reader::Wanted> wanted;
  for (const auto& [entry, slot] : objects)
    wanted.push_back({entry, arena_.data() + context_.store.objects[slot].offset});
  reader_.read(transfer, wanted);
}

// ---- Writing ----

const Catalog::Entry* Tier::copy_of(Slot slot) const {
  const ObjectRecord& object = context_.store.objects[slot];
  return context_.catalog.find(*context_.store.namespaces.at(object.space), object.key());
}

// What came from a peer is left to that peer, until it is used again here. A client's new bytes replace the store's.
void Tier::stored(Slot slot, const Arrival& arrival) {
  if (!is_taking()) return;
  const Catalog::Entry* copy = copy_of(slot);
  const ObjectRecord& object = context_.store.objects[slot];
  const bool differs = copy == nullptr || copy->record.checksum != object.checksum || copy->record.size != object.size;
  if (arrival.pulled ? copy != nullptr && context_.catalog.is_about_to_go(*copy->pack)
                     : differs || context_.catalog.is_about_to_go(*copy->pack)) {
    writer_.offer(slot);
  }
}

// An arena that does not fit the store with room to spare would push out what other nodes have written, without end.
bool Tier::may_keep_arena() const {
  return 2 * context_.store.objects.totals().bytes_used <= context_.catalog.capacity();
}

void Tier::used(std::span<const Slot> slots) {
  if (!is_taking() || !may_keep_arena()) return;
  for (const Slot slot : slots) {
    if (slot != kNoSlot) offer_unless_stored(slot);
  }
}

void Tier::offer_unless_stored(Slot slot) {
  if (context_.store.objects[slot].state != State::kLive) return;
  const Catalog::Entry* copy = copy_of(slot);
  if (copy == nullptr || context_.catalog.is_about_to_go(*copy->pack)) writer_.offer(slot);
}

// A node that cannot list or delete could not keep the store within its size, so it writes nothing.
Time Tier::tick(Time now) {
  Time next = scanner_.tick(now);
  if (scanner_.is_loaded() && !has_met_all()) {
    const Slot end = may_keep_arena() ? context_.store.objects.slot_count() : 0;
    for (size_t met = 0; met < kChangesPerSlice && next_to_meet_ < end; ++met) offer_unless_stored(next_to_meet_++);
    if (next_to_meet_ >= end) next_to_meet_ = kNoSlot;
    next = now;
  }
  const bool may_write = scanner_.channel().is_open(now) && janitor_.channel().is_open(now);
  next = std::min(next, writer_.tick(may_write, is_finishing_, now));
  return std::min(next, janitor_.tick(writer_.coming(), now));
}

void Tier::await_catalog() {
  const Time patience = Clock::now() + kCatalogWait;
  while (!scanner_.is_loaded() && write_errors() == 0 && Clock::now() < patience) context_.reactor.turn(patience);
}

void Tier::finish(const std::function<bool()>& is_interrupted) {
  is_finishing_ = true;
  await_catalog();
  if (!scanner_.is_loaded()) {
    if (const uint64_t objects = context_.store.objects.totals().objects; objects != 0) {
      log(Level::kWarning, "the object store's indexes are not read yet, so it may lack all {} objects of the arena",
          objects);
    }
    return;
  }
  // A node that is being removed has no next start, so it sits out a failure if the uploads went on since the last.
  Time pause_end = Time::min();
  uint64_t backlog_at_pause = UINT64_MAX;
  const auto is_failing = [&] {
    const Time now = Clock::now();
    const Time end =
        std::max({scanner_.channel().opens_at(), janitor_.channel().opens_at(), writer_.channel().opens_at()});
    if (end <= now || std::exchange(pause_end, end) > now) return false;
    return end > now + kFinishPauseMax || std::exchange(backlog_at_pause, writer_.backlog()) <= writer_.backlog();
  };
  const auto turn_while = [&](const std::function<bool()>& is_busy) {
    while (is_busy() && !is_failing() && !is_interrupted()) context_.reactor.turn(Clock::now() + kFinishInterval);
    return !is_busy();
  };
  if (!turn_while([&] { return !has_met_all() || writer_.backlog() != 0; })) {
    if (writer_.backlog() != 0)
      log(Level::kWarning, "the object store lacks {} objects, which the arena still has", writer_.backlog());
    return;
  }
  // The other nodes may need the data key of the last packs, and the janitor hands a key on after a listing.
  if (context_.keyring.first() != nullptr) {
    scanner_.hurry();
    turn_while([&] { return scanner_.is_busy() || janitor_.is_busy(); });
  }
}

}  // namespace kvside::object_store

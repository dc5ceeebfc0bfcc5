#include "sidecar/object_store/janitor.h"

#include "sidecar/object_store/http_client.h"

namespace kvside::object_store {
namespace {

constexpr size_t kJanitorThreads = 4, kChoresMax = 16, kSweptPerSlice = 2048;
constexpr Millis kJanitorPatience{10'000};
// No node obeys an order from further in the future.
constexpr uint64_t kClockErrorMs = 300'000;

bool counts(const Catalog::File& file) { return !file.name.is_draft && file.state != Catalog::File::State::kDeleting; }

}  // namespace

Janitor::Janitor(Context& context, Scanner& scanner)
    : context_(context),
      catalog_(context.catalog),
      scanner_(scanner),
      channel_(context.reactor, context.bucket, kJanitorThreads, kJanitorPatience) {
  scanner.on_damaged = [this](Catalog::File& file) { discard_damaged(file); };
  scanner.on_listed = [this] {
    note_flushes();
    needs_review_ = true;
  };
}

std::shared_ptr<const TierRemoval> Janitor::flush(std::string_view space) {
  uint64_t& flushed_ms = catalog_.flushes[tag_of(space)];
  // The store itself has told of this flush, so the node that wrote it there waits for the rest.
  if (flushed_ms >= context_.orders.issued_ms(space)) return nullptr;
  flushed_ms = context_.orders.issued_ms(space);
  scanner_.hurry();
  channel_.reopen();
  return waiters_.emplace_back(Waiter{std::make_shared<TierRemoval>(), catalog_.listings, errors()}).removal;
}

Time Janitor::tick(const Catalog::Totals& coming, Time now) {
  bool has_more = false;
  if (channel_.is_open(now) && scanner_.last_full() != 0) {
    if (needs_review_ && channel_.pending() == 0) review();
    if (!sweep_from_ && swept_listing_ != scanner_.last_full()) {
      swept_listing_ = scanner_.last_full();
      sweep_from_ = "";
    }
    has_more = trim(coming) || sweep();
  }
  end_removals();
  return has_more ? now : channel_.is_open(now) ? Time::max() : channel_.opens_at();
}

// ---- Flushes and keys ----

// The name of a flush is enough to hide what it covers, also from a node that cannot obey the order.
void Janitor::note_flushes() {
  std::map<uint64_t, uint64_t> flushes;
  for (const auto& [space, order] : context_.orders.all()) flushes[tag_of(space)] = order.issued_unix_ms();
  for (auto next = catalog_.files().lower_bound(kPacksEnd); next != catalog_.files().end(); ++next) {
    const FileName& name = next->second.name;
    if (name.kind != Kind::kFlush || name.is_draft || name.epoch > unix_ms() + kClockErrorMs) continue;
    flushes[name.tag] = std::max(flushes[name.tag], name.epoch);
  }
  if (std::exchange(catalog_.flushes, flushes) != flushes) sweep_from_ = "";
}

// Several nodes may have written the same. All keep the file with the last name.
void Janitor::review() {
  needs_review_ = false;
  std::map<uint64_t, Catalog::File*> flushes;
  std::map<std::pair<uint64_t, uint64_t>, Catalog::File*> keys;
  for (auto next = catalog_.files().lower_bound(kPacksEnd); next != catalog_.files().end(); ++next) {
    Catalog::File* file = &next->second;
    const FileName& name = file->name;
    if (name.is_draft && name.unix_ms + kClockErrorMs < unix_ms()) discard(*file);
    if (!counts(*file) || name.epoch > unix_ms() + kClockErrorMs) continue;
    Catalog::File*& kept = name.kind == Kind::kFlush ? flushes[name.tag] : keys[{name.tag, name.key}];
    if (kept == nullptr || name.epoch >= kept->name.epoch) std::swap(kept, file);
    if (file != nullptr) discard(*file);
  }

  // As a node does, the store keeps only so many orders.
  std::multimap<uint64_t, Catalog::File*> by_time;
  for (const auto& [tag, file] : flushes) by_time.emplace(file->name.epoch, file);
  for (; by_time.size() > FlushLog::kOrdersMax; by_time.erase(by_time.begin())) discard(*by_time.begin()->second);
  const uint64_t oldest_kept = by_time.size() == FlushLog::kOrdersMax ? by_time.begin()->first : 0;
  const Keyring& keyring = context_.keyring;
  for (const auto& [space, order] : context_.orders.all()) {
    const auto found = flushes.find(tag_of(space));
    if (order.issued_unix_ms() <= (found != flushes.end() ? found->second->name.epoch : oldest_kept)) continue;
    publish({.kind = Kind::kFlush, .tag = tag_of(space), .epoch = order.issued_unix_ms(), .key = keyring.current_id()},
            keyring.current(), std::string(order.packed()) + space);
  }
  for (const auto& [id, use] : catalog_.keys_in_use()) {
    if (keyring.is_of_further_key(id) && !is_of_the_past(id, use)) continue;
    const Key* const key = keyring.to_hand_on(id);
    if (key == nullptr || keys.contains({keyring.first()->id(), id})) continue;
    publish({.kind = Kind::kKey, .tag = keyring.first()->id(), .key = id}, *keyring.first(), key->bytes);
  }
}

// A node that lags in a rotation must not hand the next key's data key to whoever has the old key.
bool Janitor::is_of_the_past(uint64_t id, const Catalog::KeyUse& use) const {
  const Keyring& keyring = context_.keyring;
  const auto came_earlier = [&](const auto& other) {
    const bool is_own = other.first == keyring.current_id() ||
                        (keyring.key_of({.key = other.first}) != nullptr && keyring.to_hand_on(other.first) == nullptr);
    return other.first != id && is_own && other.second.first_unix_ms < use.first_unix_ms;
  };
  return use.last_unix_ms <= keyring.set_unix_ms() && std::ranges::none_of(catalog_.keys_in_use(), came_earlier);
}

void Janitor::publish(FileName name, const Key& key, const std::string& text) {
  name.unix_ms = unix_ms();
  name.random = random_id();
  name.bytes = text.size() + kSealBytes;
  const auto work = [file = name.text(), body = body_of(key.seal(text, name.text()))](Bucket& bucket, Tether& tether) {
    bucket.put(file, body, tether);
  };
  channel_.post(work, [this, name](kvs_status status) {
    if (status == KVS_OK) catalog_.add(name).state = Catalog::File::State::kOpen;
  });
}

void Janitor::end_removals() {
  const bool is_done = !is_busy() && !sweep_from_;
  waiters_.remove_if([&](const Waiter& waiter) {
    if (errors() != waiter.errors) {
      const std::string& trouble = channel_.trouble().empty() ? scanner_.channel().trouble() : channel_.trouble();
      waiter.removal->error = trouble.empty() ? "a request has failed" : trouble;
    }
    return waiter.removal->has_ended = errors() != waiter.errors || (is_done && swept_listing_ > waiter.listing);
  });
}

// ---- Deleting ----

void Janitor::discard_damaged(Catalog::File& file) {
  ++context_.counters.damaged;
  log(Level::kWarning, "deleting {} from the object store, since it fails its check", file.name.text());
  discard(file);
}

void Janitor::discard(Catalog::File& file) {
  if (file.state == Catalog::File::State::kDeleting) return;
  catalog_.set_deleting(file, true);
  const std::string name = file.name.text();
  channel_.post([name](Bucket& bucket, Tether& tether) { bucket.remove(name, tether); },
                [this, name](kvs_status status) {
                  if (status == KVS_OK) return catalog_.erase(name);
                  if (Catalog::File* kept = catalog_.file(name)) catalog_.set_deleting(*kept, false);
                });
}

bool Janitor::trim(const Catalog::Totals& coming) {
  if (catalog_.fits(catalog_.staying() + coming) || channel_.pending() >= kChoresMax) return false;
  for (auto& [name, file] : catalog_.files()) {
    if (file.name.kind != Kind::kPack) break;
    if (file.state == Catalog::File::State::kDeleting) continue;
    discard(file);
    return true;
  }
  return false;
}

// Each full listing is followed by a sweep, which finds the packs that were on their way during a flush.
bool Janitor::sweep() {
  if (!sweep_from_ || channel_.pending() >= kChoresMax) return false;
  auto next = catalog_.flushes.empty() ? catalog_.files().end() : catalog_.files().lower_bound(*sweep_from_);
  for (size_t steps = 0; next != catalog_.files().end() && next->second.name.kind == Kind::kPack; ++next, ++steps) {
    if (steps >= kSweptPerSlice) {
      sweep_from_ = next->first;
      return true;
    }
    if (!catalog_.is_flushed(next->second.name)) continue;
    discard(next->second);
    steps = kSweptPerSlice;
  }
  sweep_from_.reset();
  return false;
}

}  // namespace kvside::object_store

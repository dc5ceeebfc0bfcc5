#include "sidecar/removal/removals.h"

#include "shm/hash.h"

namespace kvside {
namespace {

constexpr size_t kRemovalsMax = 4096;
// An operator may have dropped --disk because that disk hangs.
constexpr Millis kAbsentDiskPatience{2000};

// Names that share a bit lose their objects together, which is safe.
std::pair<uint64_t&, uint64_t> bit_of(RunsRecord& runs, std::string_view name, bool is_model) {
  const uint64_t hash = hash_bytes(name, is_model ? 1 : 0);
  return {runs.removed_names[hash / 64 % runs.removed_names.size()], uint64_t{1} << hash % 64};
}

bool was_removed_from(RunsRecord& runs, std::string_view space) {
  const auto is_set = [&](std::string_view name, bool is_model) {
    const auto [word, bit] = bit_of(runs, name, is_model);
    return (word & bit) != 0;
  };
  for (size_t slash = space.find('/'); slash != std::string_view::npos; slash = space.find('/', slash + 1)) {
    if (is_set(space.substr(0, slash), true)) return true;
  }
  return is_set(space, true) || is_set(space, false);
}

// A log that stays behind only makes the next start drop more, so a full file system is no reason not to start.
void try_to_write(const std::filesystem::path& dir, const FlushLog& flushes, SealedFile::Sync sync) {
  try {
    FlushLog::kFile.write(dir, flushes.encode(), sync);
  } catch (const std::system_error& error) {
    log(Level::kWarning, "{}", error.what());
  }
}

}  // namespace

FlushLog reconcile_tiers(const Config& config, const Records& records, Store& store, disk::Folders* folders) {
  const std::filesystem::path dir = Paths(config.dir).dir;
  FlushLog flushes = FlushLog::read(dir, config.wipe);
  RunsRecord& runs = records.runs();
  if (folders == nullptr) {
    if (!config.wipe) return flushes;
    runs.removed_names.fill(UINT64_MAX);
    if (std::filesystem::exists(dir / FlushLog::kFile.name)) try_to_write(dir, flushes, SealedFile::Sync::kNo);
    return flushes;
  }

  std::vector<FlushLog> on_disk;
  flushes.disks.clear();
  for (const disk::Folders::Folder& folder : folders->all) {
    flushes.disks.push_back(folder.files.path().parent_path());
    for (const auto& [name, order] : on_disk.emplace_back(FlushLog::read(folder.files.path(), config.wipe)).orders) {
      if (!flushes.is_news(name, order)) continue;
      if (const NamespaceId space = store.namespaces.find(name, ""); space != kNoNamespace) store.objects.flush(space);
      flushes.add(name, order);
    }
  }
  for (size_t index = 0; index < on_disk.size(); ++index) {
    disk::SegmentFiles& files = folders->all[index].files;
    files.disown([&](std::string_view space) {
      return was_removed_from(runs, space) || flushes.issued_ms(space) > on_disk[index].issued_ms(space);
    });
    if (!flushes.orders.empty() || std::filesystem::exists(files.path() / FlushLog::kFile.name))
      try_to_write(files.path(), flushes, SealedFile::Sync::kYes);
  }
  runs.removed_names.fill(0);
  try_to_write(dir, flushes, SealedFile::Sync::kNo);
  return flushes;
}

Removals::Removals(const Config& config, Reactor& reactor, const Records& records, Store& store, disk::Tier* tier,
                   FlushLog log)
    : dir_(Paths(config.dir).dir),
      records_(records),
      store_(store),
      tier_(tier),
      log_(std::move(log)),
      background_(reactor, Background::AtEnd::kAbandon) {
  if (!config.wipe || tier != nullptr) return;
  const auto wiped = change_absent_disk([](disk::SegmentFiles& folder) { folder.wipe(); });
  for (const Time patience = Clock::now() + kAbsentDiskPatience; wiped && !wiped->has_ended && Clock::now() < patience;)
    reactor.turn(patience);
}

void Removals::check_room() const {
  if (waiters_.size() >= kRemovalsMax)
    throw Error(KVS_LIMIT, "{} flushes and removes are running already", kRemovalsMax);
}

Removals::Removal Removals::remove(std::string_view space, Keys keys) {
  const NamespaceId id = store_.namespaces.find(space, "");
  Removal removal = tier_ != nullptr ? Removal{.on_disk = tier_->remove(id, keys)} : tell_absent_disk(space, false);
  removal.objects = store_.remove(id, keys);
  return removal;
}

// Even with no such namespace it waits for the disk, where an earlier flush may not have ended.
Removals::Removal Removals::flush(std::string_view space) {
  const NamespaceId id = store_.namespaces.find(space, "");
  return flush_all(std::vector(id != kNoNamespace ? 1 : 0, id), space, false);
}

Removals::Removal Removals::clear(std::string_view model) {
  std::vector<NamespaceId> spaces;
  for (const auto& [name, space] : store_.namespaces.by_name()) {
    if (is_of_model(name, model)) spaces.push_back(space);
  }
  return flush_all(std::move(spaces), model, true);
}

Removals::Removal Removals::flush_all(std::vector<NamespaceId> spaces, std::string_view name, bool is_model) {
  Removal removal = tier_ != nullptr ? Removal{.on_disk = tier_->flush(spaces)} : tell_absent_disk(name, is_model);
  removal.spaces = std::move(spaces);
  for (const NamespaceId space : removal.spaces) {
    removal.objects += store_.namespaces.usage(namespace_slot(space)).objects;
    store_.objects.flush(space);
  }
  return removal;
}

// Each tier's log is written after that tier has lost the objects. So a tier that has the order has none of them.
void Removals::log_order(std::string_view space, const Order& order, Removal& removal) {
  fault("order.flushed");
  log_.add(space, order);
  const std::string lines = log_.encode();
  try {
    FlushLog::kFile.write(dir_, lines, SealedFile::Sync::kNo);
  } catch (const std::system_error& error) {
    removal.error =
        fmt::format("the objects are gone, but after a restart a peer may bring them back: {}", error.what());
  }
  fault("order.logged");
  if (tier_ != nullptr) tier_->save_flush_log(lines);
  if (flush_object_store) removal.in_object_store = flush_object_store(space);
}

Removals::Removal Removals::tell_absent_disk(std::string_view name, bool is_model) {
  const auto [word, bit] = bit_of(records_.runs(), name, is_model);
  publish(word, word | bit);
  const auto disown = [name = std::string(name), is_model](disk::SegmentFiles& folder) {
    folder.disown([&](std::string_view space) { return is_model ? is_of_model(space, name) : space == name; });
  };
  return {.on_disk = change_absent_disk(disown), .patience = Clock::now() + kAbsentDiskPatience};
}

// If the disk is not mounted here, hangs, or belongs to another sidecar, only the note in the records carries the
// removal.
std::shared_ptr<const TierRemoval> Removals::change_absent_disk(std::function<void(disk::SegmentFiles&)> change) {
  if (log_.disks.empty() || background_.stalled_for(Clock::now()) > kAbsentDiskPatience) return nullptr;
  auto removal = std::make_shared<TierRemoval>();
  background_.post([dirs = log_.disks, change = std::move(change), removal] {
    for (const std::string& dir : dirs) {
      try {
        if (!std::filesystem::exists(disk::SegmentFiles::path_in(dir))) continue;
        disk::SegmentFiles folder(dir, Millis::zero(), false, [] {});
        change(folder);
      } catch (const std::exception& error) {
        kvside::log(Level::kWarning, "cannot remove from the disk tier of an earlier run: {}", printable(error.what()));
      }
    }
    return [removal] { removal->has_ended = true; };
  });
  return removal;
}

void Removals::await(Removal removal, Time deadline, Done done) {
  Waiter waiter{std::move(removal), deadline, std::move(done)};
  if (!answer_if_due(waiter, Clock::now())) waiters_.push_back(std::move(waiter));
}

bool Removals::answer_if_due(const Waiter& waiter, Time now) const {
  static const TierRemoval kNone{.has_ended = true};
  const Removal& removal = waiter.removal;
  const TierRemoval& on_disk = removal.on_disk && now < removal.patience ? *removal.on_disk : kNone;
  const TierRemoval& in_object_store = removal.in_object_store ? *removal.in_object_store : kNone;
  const auto is_swept = [&](NamespaceId space) { return store_.namespaces.is_swept(space); };
  if (!on_disk.has_ended || !in_object_store.has_ended || !std::ranges::all_of(removal.spaces, is_swept)) {
    if (now >= waiter.deadline) waiter.done({.status = KVS_RUNNING});
    return now >= waiter.deadline;
  }
  std::string error = removal.error;
  if (!on_disk.error.empty()) error = "the objects are gone, but a restart may find them on the disk: " + on_disk.error;
  if (!in_object_store.error.empty())
    error = "the objects are gone, but the object store keeps them until it answers: " + in_object_store.error;
  waiter.done(error.empty() ? Reply{.count = removal.objects + on_disk.objects}
                            : Reply{.status = KVS_SYSTEM, .error = error});
  return true;
}

Time Removals::tick(Time now) {
  waiters_.remove_if([&](const Waiter& waiter) { return answer_if_due(waiter, now); });
  Time next = Time::max();
  for (const Waiter& waiter : waiters_) next = std::min({next, waiter.deadline, waiter.removal.patience});
  return next;
}

}  // namespace kvside

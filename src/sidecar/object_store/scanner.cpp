#include "sidecar/object_store/scanner.h"

namespace kvside::object_store {
namespace {

constexpr size_t kScannerThreads = 8, kNamesPerSlice = 512;
constexpr Millis kScannerPatience{10'000};
// The least time between two listings, in multiples of what the last has taken too.
constexpr Millis kBusyInterval{1000}, kIdleInterval{10'000}, kFullInterval{60'000};
constexpr int kRestFactor = 5, kFullRestFactor = 100;
// A pack is named when its upload begins, by its writer's clock.
constexpr uint64_t kLateMs = 60'000;
// A flush and a key are small.
constexpr uint64_t kNoteBytesMax = 4096;

}  // namespace

Scanner::Scanner(Context& context)
    : context_(context),
      catalog_(context.catalog),
      channel_(context.reactor, context.bucket, kScannerThreads, kScannerPatience) {}

void Scanner::hurry() {
  is_hurried_ = true;
  channel_.reopen();
}

bool Scanner::is_busy() const { return listing_ || is_hurried_ || !unopened_.empty() || channel_.pending() != 0; }

Time Scanner::tick(Time now) {
  if (listing_ && listing_->has_come) {
    if (take_in(*listing_)) return now;
    const Listing listing = std::move(*std::exchange(listing_, nullptr));
    listed_unix_ms_ = listing.began_unix_ms;
    earliest_ = now + std::max<Clock::duration>(
                          kBusyInterval, listing.is_full ? Clock::duration() : (now - listing.began) * kRestFactor);
    idle_until_ = std::max(earliest_, now + kIdleInterval);
    if (listing.is_full) {
      last_full_ = catalog_.listings;
      next_full_ = now + std::max<Clock::duration>(kFullInterval, (now - listing.began) * kFullRestFactor);
    }
    on_listed();
  }
  if (!channel_.is_open(now)) return channel_.opens_at();
  open_some();
  if (!is_loaded_ && last_full_ != 0 && !is_busy()) {
    is_loaded_ = true;
    log(Level::kInfo, "the object store has {} objects that this node can read", catalog_.entries());
  }
  if (!unopened_.empty() && channel_.pending() < kScannerThreads) return now;
  if (listing_) return Time::max();
  const Time due = is_hurried_ ? now : has_demand_ ? earliest_ : idle_until_;
  if (now < due) return due;
  list(now);
  return Time::max();
}

// ---- Listing ----

void Scanner::list(Time now) {
  const bool is_full = std::exchange(is_hurried_, false) || now >= next_full_;
  has_demand_ = false;
  ++catalog_.listings;
  const auto listing = listing_ = std::make_shared<Listing>(Listing{
      is_full, false, now, unix_ms(), FileName::before(is_full ? 0 : std::min(listed_unix_ms_, unix_ms()) - kLateMs)});
  const auto work = [listing, after = listing->after](Bucket& bucket, Tether& tether) {
    const auto take = [&](std::string_view text) {
      if (listing->names.size() == 2 * Catalog::kFilesMax) return;
      if (const std::optional<FileName> name = FileName::parse(text)) listing->names.push_back(*name);
    };
    bucket.list(after, take, tether);
  };
  channel_.post(work, [this, listing](kvs_status status) {
    listing->has_come = true;
    if (status == KVS_OK) return;
    is_hurried_ |= listing->is_full;
    has_demand_ = true;
    listing_.reset();
  });
}

bool Scanner::take_in(Listing& listing) {
  if (listing.added < listing.names.size()) {
    for (const size_t end = std::min(listing.names.size(), listing.added + kNamesPerSlice); listing.added < end;)
      catalog_.add(listing.names[listing.added++]);
    return true;
  }
  auto next = catalog_.files().upper_bound(listing.after);
  for (size_t steps = 0; next != catalog_.files().end() && steps < kNamesPerSlice; ++steps) {
    listing.after = next->first;
    const Catalog::File& file = next->second;
    if (file.seen != catalog_.listings) {
      steps += file.entries.size() / 8;
      next = catalog_.erase(next);
      continue;
    }
    if (file.state == Catalog::File::State::kListed && !file.name.is_draft) unopened_.insert(next->first);
    ++next;
  }
  return next != catalog_.files().end();
}

// ---- Opening ----

// The keys come first, then the flushes, and then the packs from the newest on.
void Scanner::open_some() {
  for (size_t steps = 0; !unopened_.empty() && channel_.pending() < kScannerThreads && steps < kNamesPerSlice;
       ++steps) {
    const std::string name = std::move(unopened_.extract(std::prev(unopened_.end())).value());
    Catalog::File* const file = catalog_.file(name);
    if (file == nullptr || file->state != Catalog::File::State::kListed) continue;
    const bool is_useless = file->name.kind == Kind::kPack &&
                            (catalog_.is_flushed(file->name) || catalog_.entries() >= Catalog::kObjectsMax);
    if (const Key* key = context_.keyring.key_of(file->name); key != nullptr && !is_useless) open(name, *file, *key);
  }
}

void Scanner::open(const std::string& name, Catalog::File& file, const Key& key) {
  file.state = Catalog::File::State::kOpening;
  const uint64_t size = file.name.kind == Kind::kPack ? index_bytes(file.name.objects)
                                                      : std::clamp<uint64_t>(file.name.bytes, 1, kNoteBytesMax);
  const auto text = std::make_shared<std::string>(), denial = std::make_shared<std::string>();
  const auto work = [name, size, key, text, denial](Bucket& bucket, Tether& tether) {
    std::string sealed;
    try {
      bucket.get(
          name, 0, size, [&](std::string_view bytes) { sealed += bytes; }, tether);
    } catch (const Error& error) {
      if (error.status() != KVS_DENIED) throw;
      *denial = error.what();
      return;
    }
    std::optional<std::string> opened = key.open(sealed, name);
    if (!opened) throw Error(KVS_CORRUPT, "the seal does not hold");
    *text = std::move(*opened);
  };
  channel_.post(work, [this, name, text, denial](kvs_status status) {
    Catalog::File* const opened = catalog_.file(name);
    if (opened == nullptr || opened->state != Catalog::File::State::kOpening) return;
    opened->state = Catalog::File::State::kListed;
    // That must not keep the other files closed.
    if (status == KVS_OK && !denial->empty())
      return denials_.note(fmt::format("skipping {} of the object store: {}", name, *denial));
    if (status == KVS_NOT_FOUND) return catalog_.erase(name);
    if (status == KVS_CORRUPT || (status == KVS_OK && !take_text(*opened, *text))) return on_damaged(*opened);
    // Only a full listing is sure to bring the file up again.
    if (status != KVS_OK) next_full_ = std::min(next_full_, Clock::now() + kIdleInterval);
  });
}

bool Scanner::take_text(Catalog::File& file, const std::string& text) {
  if (file.name.kind == Kind::kPack) {
    const std::optional<PackIndex> index = PackIndex::decode(text, file.name);
    if (index) catalog_.open(file, *index);
    return index.has_value();
  }
  file.state = Catalog::File::State::kOpen;
  if (file.name.kind == Kind::kKey) {
    if (text.size() != Key::kBytes || Key{text}.id() != file.name.key) return false;
    is_hurried_ |= context_.keyring.key_of({.key = file.name.key}) == nullptr;
    context_.keyring.learn({text});
    return true;
  }
  if (text.size() <= sizeof(Order)) return false;
  const std::string_view order(text.data(), sizeof(Order)), space = std::string_view(text).substr(sizeof(Order));
  if (tag_of(space) != file.name.tag || Order(order).issued_unix_ms() != file.name.epoch) return false;
  context_.orders.learn(std::array{as_bytes(space)}, std::array{as_bytes(order)});
  return true;
}

}  // namespace kvside::object_store

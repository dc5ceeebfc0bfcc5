// Random requests and restarts, through the store and through a plain reference that is compared after every step.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "base/checksum.h"
#include "rig/client.h"
#include "support/bare_store.h"

namespace kvside::test {
namespace {

class StoreModel : Observer {
 public:
  StoreModel(uint64_t seed, EvictionPolicy policy)
      : random_(seed), arena_(kCapacity, '\0'), node_(kCapacity, seed % 2 == 0 ? 24 : 200, policy, arena_) {
    node_->objects.observers.push_back(*this);
  }

  void step() {
    using Step = void (StoreModel::*)();
    static constexpr auto kSteps = std::to_array<std::pair<size_t, Step>>({{24, &StoreModel::reserve},
                                                                           {26, &StoreModel::commit},
                                                                           {14, &StoreModel::lock},
                                                                           {3, &StoreModel::join},
                                                                           {4, &StoreModel::unlock_keys},
                                                                           {20, &StoreModel::release},
                                                                           {3, &StoreModel::remove},
                                                                           {1, &StoreModel::flush},
                                                                           {3, &StoreModel::sweep},
                                                                           {2, &StoreModel::restart}});
    const auto* chosen = kSteps.begin();
    for (size_t share = below(100); share >= chosen->first; ++chosen) share -= chosen->first;
    (this->*chosen->second)();
    if (!testing::Test::HasFailure()) compare();
  }

  // One more step, and then what the sidecar does between requests.
  void step_sharing() {
    using Step = void (StoreModel::*)();
    static constexpr auto kSteps = std::to_array<Step>({&StoreModel::set_term, &StoreModel::pin, &StoreModel::unpin});
    if (const size_t chosen = below(16); chosen < kSteps.size()) (this->*kSteps.at(chosen))();
    if (below(50) == 0) restart();
    now_s_ += below(10) == 0 ? 1 : 0;
    enforce();
    if (!testing::Test::HasFailure()) compare();
  }

  // With no session open and all flushed, one object of the whole capacity fits.
  void finish() {
    for (const auto& [id, hold] : std::exchange(holds_, {})) EXPECT_TRUE(node_->release(id));
    for (size_t space = 0; space < kSpaces; ++space) flush_space(space);
    node_->objects.set_term("0", Term::kQuotaUnits, 0);
    sweep();
    compare();
    EXPECT_EQ(node_->objects.totals().records, 0);
    EXPECT_NE(node_.reserve({1, ++last_id_}, open(0), {"all"}, arena_.size()).entries.back(), kNoSlot);
  }

  // How often the run met each case that it is there for.
  std::map<std::string, size_t> seen;

 private:
  static constexpr size_t kCapacity = 16384, kSpaces = 3, kKeys = 24;

  struct Object {
    uint64_t offset;
    std::string bytes;
    bool is_committed = false;
    size_t space = 0;
    bool is_pinned = false;
    uint64_t used_s = 0;  // Until enforce(), 0 after a use.
  };
  using Ref = std::shared_ptr<Object>;
  using Name = std::pair<size_t, std::string>;
  struct Footprint {
    void add(const Ref& object) {
      bytes += extent_bytes(object->bytes.size());
      ++records;
    }
    uint64_t bytes = 0, records = 0;
  };
  struct Held {
    std::vector<Ref> entries;
    size_t ranks = 0;  // 0 for a reservation, which has these too:
    Ref parent;
    std::vector<Name> names;
    bool is_flushed = false;
  };

  Name name_of(Slot slot) {
    const ObjectRecord& object = node_->objects[slot];
    return {node_->namespaces.at(object.space)->name()[0] - '0', std::string(object.key())};
  }
  void stored(Slot slot, const Arrival& /*arrival*/) override { EXPECT_TRUE(observed_.insert(name_of(slot)).second); }
  void removed(Slot slot, Departure why) override {
    if (why == Departure::kFlushed) return;
    EXPECT_EQ(observed_.erase(name_of(slot)), 1);
  }
  void flushed(const NamespaceRecord& space) override {
    std::erase_if(observed_, [&](const Name& name) { return std::to_string(name.first) == space.name(); });
  }

  size_t below(size_t bound) { return random_() % bound; }
  HoldId new_id() { return {1 + below(3), ++last_id_}; }
  rig::Words some_keys() {
    rig::Words keys = rig::numbered("k", 1 + below(5), below(kKeys - 4));
    if (below(10) == 0) keys.push_back(keys.front());
    return keys;
  }
  NamespaceId open(size_t space) { return node_->namespaces.open(std::to_string(space), ""); }
  Ref stored(const Name& name) const { return live_.contains(name) ? live_.at(name) : nullptr; }
  bool is_found(const Name& name) { return node_->find(open(name.first), name.second) != kNoSlot; }
  auto some_hold(bool lease) {
    auto hold = std::next(holds_.begin(), static_cast<ptrdiff_t>(below(holds_.size() + 1) / 2));
    while (hold != holds_.end() && (hold->second.ranks != 0) != lease) ++hold;
    return hold;
  }
  // The reply was lost, perhaps with the sidecar, and the request comes again.
  void perhaps_repeat(const std::function<void()>& request) {
    if (below(5) != 0) return;
    if (below(10) == 0) restart();
    ++seen["repeats"];
    request();
  }

  void reserve() {
    const HoldId id = new_id();
    const size_t space = below(kSpaces);
    const rig::Words keys = some_keys();
    const std::vector<kvs_bytes> views = rig::views(keys);
    const std::string parent = below(2) == 0 ? "" : some_keys().front();
    const bool unchained = below(2) == 0;
    std::vector<uint64_t> sizes;
    Held& held = holds_[id] = {.parent = stored({space, parent})};
    for (const std::string& key : keys) {
      sizes.push_back(below(4) == 0 ? 1024 + below(256) : below(size_t{2} << below(14)));
      held.entries.push_back(stored(held.names.emplace_back(space, key)));
    }
    const auto request = [&]() -> Hold& {
      return node_->reserve(id, {open(space), views, sizes, parent, unchained}, 0);
    };
    const Footprint own = footprint(space, true), others = footprint(space, false);
    const std::vector<Slot> slots = request().entries;

    // An orphan is not worth holding its parent for.
    if (!unchained && slots.front() == kNoSlot) held.parent = nullptr;
    // Which objects go is the policy's choice. It must not be one that is held.
    const std::set<Ref> pinned = held_objects();
    const Footprint quota = quota_of(space);
    const bool spares_others = is_swept_ && quota.bytes != 0 && others.bytes + quota.bytes <= arena_.size() &&
                               others.records + quota.records <= node_.records().max_objects();
    seen["evictions"] += std::erase_if(live_, [&](const auto& entry) {
      if (pinned.contains(entry.second) || is_found(entry.first)) return false;
      EXPECT_TRUE(!spares_others || entry.first.first == space) << "a tenant evicted its neighbour's";
      seen["own evictions"] += spares_others ? 1 : 0;
      return true;
    });
    bool is_full = false;
    for (size_t key = 0; key < keys.size(); ++key) {
      if (held.entries[key] || is_full) continue;
      if (slots[key + 1] == kNoSlot) {
        is_full = true;
        ++seen["no room"];
        // A chain may also be refused for the sake of its own prefix.
        EXPECT_FALSE(unchained && quota.bytes == 0 && could_fit(sizes[key])) << sizes[key] << " bytes were refused";
        continue;
      }
      const Object made{node_->objects[slots[key + 1]].offset, rig::pattern(std::to_string(random_()), sizes[key]),
                        false, space};
      ASSERT_LE(made.offset + extent_bytes(sizes[key]), arena_.size());
      arena_.replace(made.offset, made.bytes.size(), made.bytes);
      held.entries[key] = std::make_shared<Object>(made);
    }
    EXPECT_TRUE(quota.bytes == 0 || footprint(space, true).bytes <= std::max(quota.bytes, own.bytes) || !is_swept_);
    perhaps_repeat(request);
  }

  void commit() {
    const auto hold = some_hold(false);
    if (hold == holds_.end()) return;
    const HoldId id = hold->first;
    const Held held = holds_.extract(hold).mapped();
    std::vector<uint64_t> checksums;
    std::vector<uint64_t> statuses;
    bool is_stale = false;
    for (size_t key = 0; key < held.entries.size(); ++key) {
      const Ref& object = held.entries[key];
      checksums.push_back(object ? checksum(object->bytes.data(), object->bytes.size()) : 0);
      statuses.push_back(object ? KVS_OK : KVS_NO_ROOM);
      if (!object || object->is_committed) continue;
      is_stale = held.is_flushed;
      object->is_committed = true;
      if (is_stale || live_.emplace(held.names[key], object).second) continue;
      statuses.back() = KVS_EXISTS;
      ++seen["lost races"];
    }
    seen["stale commits"] += is_stale ? 1 : 0;
    EXPECT_EQ(status_of([&] { EXPECT_EQ(node_->commit(id, checksums), statuses); }), is_stale ? KVS_STALE : KVS_OK);
    perhaps_repeat([&] { EXPECT_EQ(status_of([&] { node_->commit(id, checksums); }), KVS_NOT_FOUND); });
  }

  void lock() {
    const HoldId id = new_id();
    const rig::Words keys = some_keys();
    const std::vector<kvs_bytes> views = rig::views(keys);
    const bool each = below(2) == 0;
    const size_t first_space = below(kSpaces - 1);
    Held& held = holds_[id] = {.ranks = 1 + below(2)};
    std::vector<NamespaceId> spaces;
    for (size_t rank = 0; rank < held.ranks; ++rank) spaces.push_back(open(first_space + rank));
    for (const std::string& key : keys) {
      for (size_t rank = 0; rank < held.ranks; ++rank) held.entries.push_back(stored({first_space + rank, key}));
    }
    if (!each) {
      const size_t prefix = (std::ranges::find(held.entries, nullptr) - held.entries.begin()) / held.ranks;
      std::ranges::fill(std::span(held.entries).subspan(prefix * held.ranks), nullptr);
      seen["prefix hits"] += prefix;
    }
    const bool peek = below(4) == 0;
    for (const Ref& object : held.entries) {
      if (object && !peek) object->used_s = 0;
    }
    const auto request = [&] { node_->lock(id, {spaces, views, each, peek}, 0); };
    request();
    perhaps_repeat(request);
  }

  void join() {
    const auto hold = some_hold(true);
    if (hold == holds_.end()) return;
    const HoldId id = new_id();
    holds_[id] = hold->second;
    const auto request = [&] { node_->join(id, hold->first, 0); };
    request();
    perhaps_repeat(request);
  }

  void unlock_keys() {
    const auto hold = some_hold(true);
    if (hold == holds_.end()) return;
    Held& held = hold->second;
    const uint64_t key = below(held.entries.size() / held.ranks);
    std::fill_n(&held.entries[key * held.ranks], held.ranks, nullptr);
    const auto request = [&] { node_->unlock_keys(hold->first, {&key, 1}); };
    request();
    perhaps_repeat(request);
  }

  void release() {
    const auto hold = some_hold(below(8) != 0);
    if (hold == holds_.end()) return;
    const HoldId id = holds_.extract(hold).key();
    EXPECT_FALSE(node_->release({id.owner + 1, id.id})) << "it released another session's hold";
    EXPECT_TRUE(node_->release(id));
    perhaps_repeat([&] { EXPECT_FALSE(node_->release(id)); });
  }

  void remove() {
    const size_t space = below(kSpaces);
    const rig::Words keys = some_keys();
    size_t removed = 0;
    for (const std::string& key : keys) removed += live_.erase({space, key});
    EXPECT_EQ(node_->remove(open(space), rig::views(keys)), removed);
  }

  void flush() { flush_space(below(kSpaces)); }
  void flush_space(size_t space) {
    node_->objects.flush(open(space));
    is_swept_ = false;
    if (pinned_footprint().records != 0) sweep();  // Or their pins would outlast them here.
    std::erase_if(live_, [&](const auto& entry) { return entry.first.first == space; });
    for (auto& [id, held] : holds_) held.is_flushed |= held.ranks == 0 && held.names.front().first == space;
  }

  void sweep() {
    while (node_->objects.sweep()) is_swept_ = false;
    is_swept_ = true;
  }

  void restart() {
    if (below(8) == 0) arena_.resize(arena_.size() + kExtentAlignment * below(8));
    node_.restart(arena_.size(), arena_);
    node_->objects.observers.push_back(*this);
    EXPECT_EQ(node_.records().damaged, 0);
    is_swept_ = true;
    seen["restarts with holds"] += holds_.empty() ? 0 : 1;
  }

  void set_term() {
    const size_t space = below(kSpaces), which = below(TenantRecord::kTerms);
    terms_[space][which] = below(2) == 0 ? 0 : below(std::array<size_t, 3>{kCapacity / kExtentAlignment, 8, 3}[which]);
    node_->objects.set_term(std::to_string(space), static_cast<Term>(which), terms_[space][which]);
  }

  void pin() {
    const size_t space = below(kSpaces);
    std::vector<Slot> slots;
    std::set<Ref> fresh;
    for (const std::string& key : some_keys()) {
      slots.push_back(node_->find(open(space), key));
      if (const Ref object = stored({space, key}); object && !object->is_pinned) fresh.insert(object);
    }
    Footprint all = pinned_footprint();
    for (const Ref& object : fresh) all.add(object);
    const bool fits = all.bytes <= arena_.size() / 4 && all.records <= node_.records().max_objects() / 4;
    std::vector<Slot> kept;
    EXPECT_EQ(status_of([&] { node_->objects.keep(slots, kept); }), fits ? KVS_OK : KVS_LIMIT);
    EXPECT_EQ(kept.size(), fits ? fresh.size() : 0);
    for (const Ref& object : fresh) object->is_pinned = fits;
    seen[fits ? "pins" : "refused pins"] += fresh.size();
  }

  void unpin() {
    const size_t space = below(kSpaces);
    for (const std::string& key : some_keys()) {
      const Ref object = stored({space, key});
      EXPECT_EQ(node_->objects.let_go(node_->find(open(space), key)),
                object && std::exchange(object->is_pinned, false));
    }
  }

  void enforce() {
    std::array<bool, kSpaces> was_over{};
    for (size_t space = 0; space < kSpaces; ++space) was_over[space] = is_over_quota(space) || !is_swept_;
    while (node_->objects.enforce(now_s_ * 1000) == now_s_ * 1000) continue;
    const std::set<Ref> held = held_objects();
    std::erase_if(live_, [&](const auto& entry) {
      Object& object = *entry.second;
      const auto& terms = terms_[object.space];
      if (object.used_s == 0) object.used_s = now_s_;
      if (object.is_pinned || std::ranges::max(terms) == 0) object.used_s = 0;
      const uint64_t ttl_s = terms[static_cast<size_t>(Term::kTtlSeconds)];
      if (ttl_s != 0 && !object.is_pinned && object.used_s + ttl_s <= now_s_) return ++seen["expiries"], true;
      const bool is_trimmed = was_over[object.space] && !held.contains(entry.second) && !is_found(entry.first);
      seen["trims"] += is_trimmed ? 1 : 0;
      return is_trimmed;
    });
    for (const auto& [name, object] : live_) EXPECT_TRUE(held.contains(object) || !is_over_quota(name.first));
  }

  Footprint quota_of(size_t space) {
    const uint64_t bytes = terms_[space][static_cast<size_t>(Term::kQuotaUnits)] * kExtentAlignment;
    return {bytes, std::max<uint64_t>(1, bytes * node_.records().max_objects() / arena_.size())};
  }
  bool is_over_quota(size_t space) {
    const Footprint quota = quota_of(space), own = footprint(space, true);
    return quota.bytes != 0 && (own.bytes > quota.bytes || own.records > quota.records);
  }
  // Of the namespace, or of all others, but for what a flush has yet to sweep.
  [[nodiscard]] Footprint footprint(size_t space, bool own) const {
    std::set<Ref> objects = held_objects();
    for (const auto& [name, object] : live_) objects.insert(object);
    Footprint sum;
    for (const Ref& object : objects) {
      if ((object->space == space) == own) sum.add(object);
    }
    return sum;
  }
  [[nodiscard]] Footprint pinned_footprint() const {
    Footprint sum;
    for (const auto& [name, object] : live_) {
      if (object->is_pinned) sum.add(object);
    }
    return sum;
  }

  [[nodiscard]] std::set<Ref> held_objects() const {
    std::set<Ref> objects;
    for (const auto& [id, held] : holds_) {
      objects.insert(held.entries.begin(), held.entries.end());
      objects.insert(held.parent);
    }
    for (const auto& [name, object] : live_) objects.insert(object->is_pinned ? object : nullptr);
    objects.erase(nullptr);
    return objects;
  }

  // Whether evicting all that is not held would make room.
  bool could_fit(uint64_t size) {
    std::map<uint64_t, uint64_t> taken{{arena_.size(), 0}};
    for (const Ref& object : held_objects()) taken[object->offset] = extent_bytes(object->bytes.size());
    if (taken.size() > node_.records().max_objects()) return false;
    uint64_t end = 0;
    for (const auto& [offset, bytes] : taken) {
      if (offset - end >= extent_bytes(size)) return true;
      end = offset + bytes;
    }
    return false;
  }

  void compare_object(Slot slot, const Ref& object) {
    ASSERT_EQ(slot != kNoSlot, object != nullptr);
    if (!object) return;
    const Extent extent = node_->extents({&slot, 1}).front();
    if (std::exchange(object->offset, extent.offset) != extent.offset) {
      ASSERT_FALSE(held_objects().contains(object));
      ++seen["moves"];
    }
    ASSERT_TRUE(std::string_view(arena_).substr(extent.offset, extent.size) == object->bytes);
    ASSERT_EQ(extent.flags, object->is_committed ? Extent::kPresent : Extent::kWritable);
    ASSERT_TRUE(!object->is_committed || extent.checksum == checksum(object->bytes.data(), object->bytes.size()));
  }

  void compare() {
    // A read gives the bytes that were committed under that namespace and key, or a miss.
    for (size_t space = 0; space < kSpaces; ++space) {
      const NamespaceId id = open(space);
      for (const std::string& key : all_keys_) compare_object(node_->find(id, key), stored({space, key}));
    }
    ASSERT_TRUE(std::ranges::equal(observed_, live_, {}, {}, [](const auto& entry) { return entry.first; }));
    // Each hold is there once, however often it was asked for, and its bytes are nobody else's.
    ASSERT_EQ(node_->holds.all().size(), holds_.size());
    for (const auto& [id, held] : holds_) {
      std::span<const Slot> slots = node_->get(id, held.ranks != 0 ? HoldKind::kLease : HoldKind::kReservation).entries;
      if (held.ranks == 0) compare_object(slots.front(), held.parent);
      ASSERT_EQ(slots.size(), held.entries.size() + (held.ranks == 0 ? 1 : 0));
      slots = slots.last(held.entries.size());
      for (size_t i = 0; i < slots.size(); ++i) compare_object(slots[i], held.entries[i]);
    }
    compare_totals();
  }

  void compare_totals() {
    std::set<Ref> unlisted = held_objects();
    Objects::Totals expected;
    for (const Ref& object : unlisted) expected.bytes_held += extent_bytes(object->bytes.size());
    for (const auto& [name, object] : live_) {
      expected.bytes_used += extent_bytes(object->bytes.size());
      unlisted.erase(object);
    }
    for (const Ref& object : unlisted) {
      (object->is_committed ? expected.bytes_retiring : expected.bytes_reserved) += extent_bytes(object->bytes.size());
    }
    const Objects::Totals& totals = node_->objects.totals();
    EXPECT_EQ(totals.bytes_used + totals.bytes_reserved + totals.bytes_retiring + node_->objects.bytes_free(),
              arena_.size());
    EXPECT_EQ(totals.bytes_held, expected.bytes_held);
    EXPECT_EQ(totals.bytes_pinned, pinned_footprint().bytes);
    EXPECT_EQ(totals.bytes_reserved, expected.bytes_reserved);
    EXPECT_LE(totals.records, node_.records().max_objects());
    if (!is_swept_) return;  // Until then, flushed objects count as used.
    EXPECT_EQ(totals.objects, live_.size());
    EXPECT_EQ(totals.bytes_used, expected.bytes_used);
    EXPECT_EQ(totals.bytes_retiring, expected.bytes_retiring);
    seen["retiring"] += totals.bytes_retiring != 0 ? 1 : 0;
  }

  std::mt19937_64 random_;
  std::string arena_;
  BareStore node_;
  rig::Words all_keys_ = rig::numbered("k", kKeys);
  std::map<Name, Ref> live_;
  std::set<Name> observed_;
  std::array<std::array<uint64_t, TenantRecord::kTerms>, kSpaces> terms_{};
  uint64_t now_s_ = 1;
  std::map<HoldId, Held> holds_;
  uint64_t last_id_ = 0;
  bool is_swept_ = true;
};

// --gtest_repeat with --gtest_shuffle tries further seeds.
TEST(StoreModel, AgreesWithAPlainReferenceAtEveryStep) {
  const uint64_t first = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * 8 : 0;
  std::map<std::string, size_t> seen;
  for (uint64_t seed = first; seed < first + 7; ++seed) {
    StoreModel model(seed, seed % 4 < 2 ? EvictionPolicy::kLearned : EvictionPolicy::kLru);
    for (int step = 0; step < 2500; ++step) {
      model.step();
      if (seed >= first + 4) model.step_sharing();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    model.finish();
    for (const auto& [name, count] : model.seen) seen[name] += count;
  }
  for (const char* name :
       {"evictions", "no room", "lost races", "stale commits", "prefix hits", "repeats", "retiring",
        "restarts with holds", "own evictions", "trims", "expiries", "pins", "refused pins", "moves"}) {
    EXPECT_GT(seen[name], 0) << name;
  }
}

}  // namespace
}  // namespace kvside::test

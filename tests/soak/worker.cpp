// One client of the soak: it writes, reads and checks. It keeps a few leases and reservations open across its other
// steps, so that they live through evictions and restarts.
#include <bit>
#include <deque>

#include "board.h"
#include "kvctl/replay/blocks.h"
#include "mover.h"
#include "shm/hash.h"

namespace kvside::soak {
namespace {

constexpr size_t kLeasesKept = 4, kDraftsKept = 2;

// What one key must hold. It follows from the key alone, so any process can check any other's work.
struct Content {
  uint64_t id;
  size_t size;
};

class Worker {
 public:
  Worker(Board& board, size_t node, const Sites& sites, uint64_t seed, uint32_t timeout_ms)
      : board_(board),
        round_(board.round),
        node_(round_.nodes[node]),
        sites_(sites),
        other_((node + 1 + seed / 2 % 2) % kNodes),
        dice_(seed),
        client_(sites[node].dir, timeout_ms),
        mover_(board, sites[node], sites[other_], seed, timeout_ms) {
    for (size_t rank = 0; rank < kRanks; ++rank) {
      rig::check(kvs_open_namespace(client_.get(), kNamespaces[rank], "soak", &spaces_[rank]));
    }
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { std::ranges::for_each(spaces_, kvs_close_namespace); }

  void step() {
    static constexpr std::array kSteps{&Worker::put,      &Worker::put,      &Worker::reserve, &Worker::lock_any,
                                       &Worker::lock_any, &Worker::lock_any, &Worker::join,    &Worker::unlock_some,
                                       &Worker::lookup,   &Worker::lookup,   &Worker::remove,  &Worker::push,
                                       &Worker::move};
    (this->*kSteps[dice_.below(kSteps.size())])();
    release(dice_.one_in(4) ? dice_.below(kLeasesKept) : kLeasesKept, dice_.one_in(4) ? 0 : kDraftsKept);
  }

  void release(size_t leases_kept, size_t drafts_kept) {
    for (; leases_.size() > leases_kept; leases_.pop_front()) unlock(leases_.front());
    for (; drafts_.size() > drafts_kept; drafts_.pop_front()) finish(drafts_.front());
  }

  void release_all() {
    release(0, 0);
    mover_.release();
  }

  [[nodiscard]] bool is_holding() const { return !leases_.empty() || !drafts_.empty(); }

  void audit() {
    for (uint32_t chain = 0; chain < round_.chains; ++chain) {
      if (!lock({chain, 0, kDepth, kRanks}, KVS_QUERY_EACH | KVS_QUERY_LOCAL)) throw Error(KVS_TIMEOUT, "no answer");
      release(0, 0);
    }
  }

 private:
  struct Held {
    Stretch stretch;
    kvs_id id;
  };
  // A reservation, filled for now with bytes that no key may hold.
  struct Draft {
    Stretch stretch;
    size_t rank;
    kvs_id id;
    std::vector<kvs_slot> slots;
  };
  struct Names {
    rig::Words words;
    std::vector<kvs_bytes> keys;
  };

  // ---- What there is to store ----

  Stretch pick(bool to_write) {
    uint32_t chain = dice_.below(round_.chains);
    if (to_write && round_.is_roomy && !dice_.one_in(4)) {
      chain = round_.chains;
      if (chain == kRoomyChains || !round_.chains.compare_exchange_strong(chain, chain + 1)) --chain;
    }
    const auto first = static_cast<uint8_t>(dice_.one_in(3) ? dice_.below(kDepth) : 0);
    return {chain, first, static_cast<uint8_t>(1 + dice_.below(kDepth - first)),
            static_cast<uint16_t>(dice_.one_in(3) ? kRanks : 1)};
  }

  [[nodiscard]] std::string key_of(uint32_t chain, size_t depth) const {
    return fmt::format("{}/{}/{}", round_.number, chain, depth);
  }

  [[nodiscard]] Names names_of(Stretch stretch) const {
    Names names;
    for (size_t key = 0; key < stretch.keys; ++key) names.words.push_back(key_of(stretch.chain, stretch.first + key));
    names.keys = rig::views(names.words);
    return names;
  }

  // In a tight round a few objects span several fragments of a transfer.
  [[nodiscard]] Content content_of(Stretch stretch, size_t key, size_t rank) const {
    const uint64_t id = hash_bytes(key_of(stretch.chain, stretch.first + key), rank);
    constexpr std::array<size_t, 4> kLimits{64, 4096, 32768, 65536};
    const size_t limit = round_.is_roomy ? 256 : id % 64 == 0 ? 600'000 : kLimits[id % kLimits.size()];
    return {id, (id >> 8U) % limit};
  }

  // ---- Judging ----

  template <class... Args>
  void blame(Count what, fmt::format_string<Args...> format, Args&&... args) {
    fmt::print(stderr, "{}\n", fmt::format(format, std::forward<Args>(args)...));
    ++board_.counts[what];
  }

  // Returns whether the call succeeded. Any call may time out.
  bool succeeded(const char* call, kvs_status status, std::initializer_list<kvs_status> allowed = {}) {
    if (status == KVS_TIMEOUT) {
      ++board_.counts[kTimeouts];
    } else if (status != KVS_OK && std::ranges::count(allowed, status) == 0) {
      blame(kWrongAnswers, "{} returned {}: {}", call, kvs_status_name(status), kvs_last_error());
    }
    return status == KVS_OK;
  }

  // For each object of a query, whether this node has acknowledged its commit.
  [[nodiscard]] std::vector<bool> promised(Stretch stretch) const {
    std::vector<bool> all(size_t{stretch.keys} * stretch.ranks);
    for (size_t i = 0; round_.is_roomy && i < all.size(); ++i) {
      all[i] = (node_.acknowledged[stretch.chain][i % stretch.ranks] >> (stretch.first + i / stretch.ranks) & 1U) != 0;
    }
    return all;
  }

  // Of a prefix, only the promised keys before the first that is not promised must hit.
  void expect_promised(std::string_view by, Stretch stretch, bool each, const std::vector<bool>& promises,
                       const std::function<bool(size_t)>& is_found) {
    const size_t unbroken = (std::find(promises.begin(), promises.end(), false) - promises.begin()) / stretch.ranks;
    for (size_t i = 0; i < (each ? promises.size() : unbroken * stretch.ranks); ++i) {
      if (!promises[i] || is_found(i)) continue;
      blame(kLostCommits, "lost commit: {} missed {} of rank {}", by,
            key_of(stretch.chain, stretch.first + i / stretch.ranks), i % stretch.ranks);
    }
  }

  // Checks every byte that the lease has so far, and returns what that is.
  kvs_lock_result inspect(const Held& held, size_t at_least = 0) {
    kvs_lock_result result{.struct_size = sizeof result};
    succeeded("result", kvs_result(client_.get(), held.id, at_least, UINT32_MAX, &result), {KVS_RUNNING});
    for (size_t i = 0; i < result.key_count * result.space_count; ++i) {
      const kvs_object& object = result.objects[i];
      if (object.data == nullptr) continue;
      const Content content = content_of(held.stretch, i / result.space_count, i % result.space_count);
      if (object.size != content.size || object.checksum != kvs_checksum(object.data, object.size) ||
          !kvctl::block_matches(content.id, {static_cast<const std::byte*>(object.data), object.size})) {
        blame(kWrongBytes, "wrong bytes under a lease: {} of rank {}",
              key_of(held.stretch.chain, held.stretch.first + i / result.space_count), i % result.space_count);
      }
      ++board_.counts[kChecked];
      board_.counts[kBytesChecked] += object.size;
    }
    return result;
  }

  // ---- Writing ----

  [[nodiscard]] kvs_batch batch_of(const Names& names, size_t rank, const std::string& parent) const {
    return {sizeof(kvs_batch), 0, spaces_[rank], names.keys.data(), names.keys.size(), as_bytes(parent)};
  }

  [[nodiscard]] std::string parent_of(Stretch stretch) const {
    return stretch.first != 0 ? key_of(stretch.chain, stretch.first - 1) : "";
  }

  // Only a tight round has a full arena, and only a flush makes a write stale.
  bool wrote(const char* call, kvs_status status, size_t rank) {
    if (round_.is_roomy) return succeeded(call, status);
    return succeeded(call, status, {KVS_NO_ROOM, rank != 0 ? KVS_STALE : KVS_NO_ROOM});
  }

  void acknowledge(Stretch stretch, size_t rank, const std::vector<kvs_status>& statuses) {
    ++node_.answers;
    for (size_t key = 0; key < statuses.size(); ++key) {
      if (statuses[key] == KVS_OK) ++board_.counts[kCommits];
      if (!round_.is_roomy || (statuses[key] != KVS_EXISTS && !succeeded("a key's commit", statuses[key]))) continue;
      if (statuses[key] == KVS_OK) ++board_.counts[kRoomyCommits];
      node_.acknowledged[stretch.chain][rank] |= 1U << (stretch.first + key);
    }
  }

  void put() {
    const Stretch stretch = pick(true);
    const Names names = names_of(stretch);
    const std::string parent = parent_of(stretch);
    for (size_t rank = 0; rank < stretch.ranks; ++rank) {
      rig::Words values;
      for (size_t key = 0; key < stretch.keys; ++key) {
        const Content content = content_of(stretch, key, rank);
        kvctl::fill_block(content.id, std::as_writable_bytes(std::span(values.emplace_back(content.size, '\0'))));
      }
      const kvs_batch batch = batch_of(names, rank, parent);
      std::vector<kvs_status> statuses(stretch.keys);
      if (wrote("put", kvs_put(client_.get(), &batch, rig::views(values).data(), statuses.data()), rank)) {
        acknowledge(stretch, rank, statuses);
      }
    }
  }

  void for_each_slot(const Draft& draft, const std::function<void(uint64_t, std::span<std::byte>)>& visit) const {
    for (size_t key = 0; key < draft.slots.size(); ++key) {
      if (draft.slots[key].data == nullptr) continue;
      const Content content = content_of(draft.stretch, key, draft.rank);
      visit(content.id, {static_cast<std::byte*>(draft.slots[key].data), content.size});
    }
  }

  void reserve() {
    Draft draft{pick(true), dice_.below(kRanks)};
    draft.slots.resize(draft.stretch.keys);
    std::vector<size_t> sizes;
    for (size_t key = 0; key < draft.stretch.keys; ++key) {
      sizes.push_back(content_of(draft.stretch, key, draft.rank).size);
    }
    const Names names = names_of(draft.stretch);
    const std::string parent = parent_of(draft.stretch);
    const kvs_batch batch = batch_of(names, draft.rank, parent);
    if (!wrote("reserve", kvs_reserve(client_.get(), &batch, sizes.data(), draft.slots.data(), &draft.id), 0)) return;
    for_each_slot(draft, [&](uint64_t id, std::span<std::byte> bytes) { kvctl::fill_block(id + draft.id, bytes); });
    drafts_.push_back(std::move(draft));
  }

  void finish(const Draft& draft) {
    const bool aborts = dice_.one_in(4);
    for_each_slot(draft, [&](uint64_t id, std::span<std::byte> bytes) {
      if (!kvctl::block_matches(id + draft.id, bytes)) blame(kWrongBytes, "wrong bytes under a reservation");
      if (!aborts) kvctl::fill_block(id, bytes);
    });
    std::vector<kvs_status> statuses(draft.slots.size());
    if (aborts) {
      succeeded("abort", kvs_abort(client_.get(), draft.id));
    } else if (wrote("commit", kvs_commit(client_.get(), draft.id, statuses.data()), draft.rank)) {
      acknowledge(draft.stretch, draft.rank, statuses);
    }
  }

  void remove() {
    if (round_.is_roomy) return;
    // What is held is the more telling thing to remove.
    const Names names = names_of(leases_.empty() ? pick(false) : leases_.back().stretch);
    const kvs_status status =
        dice_.one_in(32) ? kvs_flush(client_.get(), spaces_.back(), nullptr)
                         : kvs_remove(client_.get(), spaces_.back(), names.keys.data(), names.keys.size(), nullptr);
    if (succeeded("remove or flush", status)) ++board_.counts[kRemoves];
  }

  // ---- Moving ----

  void move() { mover_.step(); }

  // The other node then owes these keys, as it does those that it has committed.
  void push() {
    const Stretch stretch = pick(false);
    const Names names = names_of(stretch);
    kvs_query query = query_of(names, stretch.ranks, dice_.one_in(2) ? KVS_QUERY_EACH : 0);
    query.timeout_ms = 1 + dice_.below(dice_.one_in(8) ? 5 : 300);
    try {
      const rig::Task task = rig::Task::push(client_, query, sites_[other_].address);
      const kvs_task_result result = task.wait();
      judge_task(board_, result.status, result.cause);
      for (size_t i = 0; i < result.item_count * stretch.ranks; ++i) {
        if (result.statuses[i / stretch.ranks] != KVS_OK) continue;
        ++board_.counts[kPushed];
        round_.nodes[other_].acknowledged[stretch.chain][i % stretch.ranks] |= 1U
                                                                               << (stretch.first + i / stretch.ranks);
      }
    } catch (const Error& error) {
      judge_task(board_, error.status(), error.what());
    }
  }

  // ---- Reading ----

  [[nodiscard]] kvs_query query_of(const Names& names, size_t ranks, uint32_t flags) const {
    return {sizeof(kvs_query), flags, spaces_.data(), ranks, names.keys.data(), names.keys.size()};
  }

  void lock_any() {
    lock(pick(false), (dice_.one_in(3) ? KVS_QUERY_EACH : 0) | (dice_.one_in(3) ? KVS_QUERY_LOCAL : 0));
  }

  bool lock(Stretch stretch, uint32_t flags) {
    const Names names = names_of(stretch);
    kvs_query query = query_of(names, stretch.ranks, flags);
    query.timeout_ms = 1 + dice_.below(dice_.one_in(8) ? 5 : 500);
    const std::vector<bool> promises = promised(stretch);
    Held held{stretch};
    if (!succeeded("lock", kvs_lock(client_.get(), &query, &held.id))) return false;
    ++node_.answers;
    leases_.push_back(held);
    // Some are left to pull in the background, or to be unlocked while they do.
    if ((flags & KVS_QUERY_LOCAL) == 0 && dice_.one_in(4)) return true;

    inspect(held, 1);
    const kvs_lock_result result = inspect(held, KVS_ALL);
    board_.counts[kPulled] += result.peer_hits;
    board_.counts[kFromDisk] += result.disk_hits;
    board_.counts[kFromObjectStore] += std::ranges::count(std::span(result.objects, result.key_count * stretch.ranks),
                                                          KVS_OBJECT_FROM_OBJECT_STORE, &kvs_object::flags);
    const bool each = (flags & KVS_QUERY_EACH) != 0;
    const auto is_found = [&](size_t i) {
      return i < result.key_count * stretch.ranks && result.objects[i].data != nullptr;
    };
    // A client that has lost sight of its task, or whose sidecar died, knows only the keys that were final by then.
    if (result.shortfall != KVS_TIMEOUT && result.shortfall != KVS_STALE) {
      expect_promised(
          fmt::format("a lock with the flags {} and the shortfall {}", flags, kvs_status_name(result.shortfall)),
          stretch, each, promises, is_found);
    }
    for (size_t i = 0; !each && i < result.hits * stretch.ranks; ++i) {
      if (!is_found(i)) blame(kWrongAnswers, "a prefix of {} hits has a gap at entry {}", result.hits, i);
    }
    offer(held);
    return true;
  }

  void offer(const Held& held) {
    kvs_lease_token token{};
    if (!succeeded("share", kvs_share(client_.get(), held.id, &token))) return;
    node_.offer.session = token.session;
    node_.offer.lease = token.lease;
    node_.offer.stretch = std::bit_cast<uint64_t>(held.stretch);
    node_.offer.seal = hash_value(token, std::bit_cast<uint64_t>(held.stretch));
  }

  void join() {
    const kvs_lease_token token{node_.offer.session, node_.offer.lease};
    const uint64_t stretch = node_.offer.stretch;
    if (node_.offer.seal != hash_value(token, stretch)) return;
    Held held{std::bit_cast<Stretch>(stretch)};
    if (!succeeded("join", kvs_join(client_.get(), token, &held.id), {KVS_NOT_FOUND, KVS_RUNNING})) return;
    if (inspect(held).hits != 0) ++board_.counts[kJoins];
    leases_.push_back(held);
  }

  void unlock_some() {
    if (leases_.empty()) return;
    const Held& held = leases_[dice_.below(leases_.size())];
    const kvs_lock_result result = inspect(held);
    if (result.key_count == 0) return;
    const std::array<size_t, 2> indices{dice_.below(result.key_count), dice_.below(result.key_count)};
    if (succeeded("unlock_keys", kvs_unlock_keys(client_.get(), held.id, indices.data(), indices.size()))) {
      ++board_.counts[kPartialUnlocks];
    }
  }

  void unlock(const Held& held) {
    inspect(held);
    succeeded("unlock", (dice_.one_in(2) ? kvs_unlock : kvs_unlock_async)(client_.get(), held.id));
  }

  // A lookup must find what was promised and what a lease pins, and must not find a key that nobody writes.
  void lookup() {
    const std::optional<Held> held =
        !leases_.empty() && dice_.one_in(2) ? std::optional(leases_.front()) : std::nullopt;
    const kvs_lock_result pinned = held ? inspect(*held) : kvs_lock_result{};
    const Stretch stretch = held ? held->stretch : pick(false);
    Names names = names_of(stretch);
    names.keys.push_back(as_bytes("never stored"));
    const bool each = held || dice_.one_in(2);
    const kvs_query query = query_of(names, stretch.ranks, each ? KVS_QUERY_EACH : 0);
    const std::vector<bool> promises = promised(stretch);
    std::vector<uint8_t> found(names.keys.size() * stretch.ranks);
    size_t hits = 0;
    if (!succeeded("lookup", kvs_lookup(client_.get(), &query, &hits, found.data()))) return;
    ++board_.counts[kLookups];
    expect_promised("a lookup", stretch, each, promises, [&](size_t i) { return found[i] != 0; });
    if (hits > stretch.keys || found.back() != 0) blame(kWrongLookups, "a lookup found a key that was never stored");
    for (size_t key = 0; key < pinned.key_count; ++key) {
      if (pinned.objects[key * stretch.ranks].data == nullptr || found[key * stretch.ranks] != 0) continue;
      blame(kWrongLookups, "a lookup missed {}, which a lease holds", names.words[key]);
    }
  }

  Board& board_;
  Board::Round& round_;
  Board::Node& node_;
  const Sites& sites_;
  size_t other_;  // The node that it moves bytes to and from.
  Dice dice_;
  rig::Client client_;
  Mover mover_;
  std::array<kvs_namespace*, kRanks> spaces_{};
  std::deque<Held> leases_;
  std::deque<Draft> drafts_;
};

}  // namespace

void work(Board& board, size_t worker, const Sites& sites, uint64_t seed) {
  std::optional<Worker> self;
  // Half of them give up on a frozen sidecar, so that its late replies have to be undone.
  for (uint32_t timeout_ms = seed % 2 == 0 ? 50 : 2000; !self; timeout_ms += 50) {
    try {
      self.emplace(board, worker % kNodes, sites, seed, timeout_ms);
    } catch (const Error& error) {
      if (error.status() != KVS_TIMEOUT) throw;
    }
  }
  Board::Worker& status = board.round.workers[worker];
  for (; !board.round.is_over; ++status.steps) {
    self->step();
    status.is_holding = self->is_holding();
  }
  self->release_all();
  status.is_parked = true;
  while (true) pause();
}

void audit(Board& board, size_t node, const Sites& sites) { Worker(board, node, sites, node, 20000).audit(); }

}  // namespace kvside::soak

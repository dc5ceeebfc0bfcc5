#include "bench/chains.h"

#include <cstring>
#include <numeric>

namespace kvside::bench {
namespace {

size_t chains_for(size_t objects) { return (objects + kChainKeys - 1) / kChainKeys; }

rig::Words stocked_flags(size_t objects, size_t spare_bytes, rig::Words flags) {
  const size_t stored = chains_for(objects) * kChainKeys;
  flags.insert(flags.end(), {"--size", std::to_string(stored * kSmallBytes + spare_bytes), "--max-objects",
                             std::to_string(stored + spare_bytes / kLargeBytes)});
  return flags;
}

void expect_hits(size_t hits, size_t keys) {
  if (hits != keys) throw Error(KVS_NOT_FOUND, "only {} of {} stored keys hit", hits, keys);
}

}  // namespace

Chain::Chain(uint64_t number, size_t length) : words_(length) {
  std::mt19937_64 random(number);
  for (auto& key : words_) {
    std::ranges::generate(key, std::ref(random));
    keys_.push_back({key.data(), sizeof key});
  }
}

void Chain::put(const rig::Client& client, const char* bytes, size_t object_bytes) const {
  std::vector<kvs_bytes> values(keys_.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = {bytes + i * object_bytes, object_bytes};
  const kvs_batch batch = client.batch(keys_);
  rig::check(kvs_put(client.get(), &batch, values.data(), nullptr));
}

void Chain::lookup(const rig::Client& client) const {
  const kvs_query query = client.query(keys_);
  size_t hits = 0;
  rig::check(kvs_lookup(client.get(), &query, &hits, nullptr));
  expect_hits(hits, keys_.size());
}

rig::Lease Chain::lock(const rig::Client& client) const {
  const kvs_query query = client.query(keys_);
  kvs_id id = 0;
  rig::check(kvs_lock(client.get(), &query, &id));
  rig::Lease lease(client.get(), id);
  expect_hits(lease.hits(), keys_.size());
  return lease;
}

Stocked::Stocked(size_t objects, size_t spare_bytes, const rig::Words& flags)
    : sidecar(stocked_flags(objects, spare_bytes, flags)), order_(chains_for(objects)) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::shuffle(order_, std::mt19937_64(objects));
  while (stored_ < chains()) time_put();
}

double Stocked::time_lookup() {
  const Chain chain(order_[asked_++ % chains()], kChainKeys);
  return seconds_of([&] { chain.lookup(client); });
}

double Stocked::time_lock() {
  const Chain chain(order_[asked_++ % chains()], kChainKeys);
  std::optional<rig::Lease> lease;
  return seconds_of([&] { lease.emplace(chain.lock(client)); });
}

double Stocked::time_put() {
  static const std::string bytes = rig::pattern("small", kChainKeys * kSmallBytes);
  const Chain chain(stored_++, kChainKeys);
  return seconds_of([&] { chain.put(client, bytes.data(), kSmallBytes); });
}

Buffer::Buffer(size_t bytes) {
  resize_file(file_, bytes);
  mapping_ = Mapping(file_, Access::kWrite);
  if (madvise(data(), bytes, MADV_DOFORK) != 0 || !mapping_.populate(0, bytes, Pages::kHuge)) {
    throw_errno("cannot get a buffer of {} bytes", bytes);
  }
}

void Buffer::fill() const {
  for (size_t at = 0; at < size(); at += kMiB) {
    std::memcpy(data() + at, rig::pattern(std::to_string(at), kMiB).data(), std::min(kMiB, size() - at));
  }
}

}  // namespace kvside::bench

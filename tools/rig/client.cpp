#include "rig/client.h"

#include <cstring>
#include <nlohmann/json.hpp>

namespace kvside::rig {

void check(kvs_status status) {
  if (status != KVS_OK) throw Error(status, "{}: {}", kvs_status_name(status), kvs_last_error());
}

kvs_status status_of(const std::function<void()>& call) {
  try {
    call();
    return KVS_OK;
  } catch (const Error& error) {
    return error.status();
  }
}

Words numbered(const std::string& prefix, size_t count, size_t first) {
  Words words;
  for (size_t i = 0; i < count; ++i) words.push_back(prefix + std::to_string(first + i));
  return words;
}

std::vector<kvs_bytes> views(const Words& words) {
  std::vector<kvs_bytes> all(words.size());
  std::ranges::transform(words, all.begin(), as_bytes);
  return all;
}

std::string pattern(std::string_view seed, size_t size) {
  constexpr uint64_t kOddStep = 0x9e3779b97f4a7c15;
  std::string bytes(size + sizeof(uint64_t), '\0');
  uint64_t word = std::hash<std::string_view>()(seed);
  for (size_t at = 0; at < size; at += sizeof word, word += kOddStep) std::memcpy(&bytes[at], &word, sizeof word);
  bytes.resize(size);
  return bytes;
}

kvs_lock_result Lease::result() const {
  kvs_lock_result result{.struct_size = sizeof result};
  check(kvs_result(client_, id_, KVS_ALL, UINT32_MAX, &result));
  return result;
}

std::optional<std::string_view> Lease::bytes(size_t index) const {
  const kvs_lock_result all = result();
  if (index >= all.key_count * all.space_count || all.objects[index].data == nullptr) return std::nullopt;
  return as_view({all.objects[index].data, all.objects[index].size});
}

Client::Client(const std::string& dir, uint32_t timeout_ms) {
  const kvs_options options{.struct_size = sizeof options, .timeout_ms = timeout_ms};
  kvs_client* client = nullptr;
  check(kvs_connect(dir.c_str(), &options, &client));
  client_.reset(client);
  check(use("default"));
}

kvs_status Client::use(const std::string& name, const char* layout) {
  kvs_namespace* space = nullptr;
  const kvs_status status = kvs_open_namespace(get(), name.c_str(), layout, &space);
  if (status == KVS_OK) space_.reset(spaces_ = space);
  return status;
}

kvs_batch Client::batch(Keys keys, std::string_view parent, uint32_t flags) const {
  return {sizeof(kvs_batch), flags, space(), keys.data(), keys.size(), as_bytes(parent)};
}

kvs_query Client::query(Keys keys, uint32_t flags, uint64_t timeout_ms) const {
  return {sizeof(kvs_query), flags, &spaces_, 1, keys.data(), keys.size(), timeout_ms};
}

kvs_status Client::put(const Words& keys, const Words& values, std::string_view parent, uint32_t flags) const {
  const std::vector<kvs_bytes> names = views(keys);
  const kvs_batch all = batch(names, parent, flags);
  return kvs_put(get(), &all, views(values).data(), nullptr);
}

void Client::store(const Words& keys, size_t size, std::string_view parent, uint32_t flags) const {
  Words values;
  for (const std::string& key : keys) values.push_back(pattern(key, size));
  check(put(keys, values, parent, flags));
}

Reservation Client::reserve(const Words& keys, size_t size) const {
  const std::vector<kvs_bytes> names = views(keys);
  const kvs_batch all = batch(names);
  Reservation made{.slots = std::vector<kvs_slot>(keys.size())};
  made.status = kvs_reserve(get(), &all, std::vector<size_t>(keys.size(), size).data(), made.slots.data(), &made.id);
  return made;
}

size_t Client::lookup(const Words& keys, uint32_t flags) const {
  const std::vector<kvs_bytes> names = views(keys);
  const kvs_query asked = query(names, flags);
  size_t hits = 0;
  check(kvs_lookup(get(), &asked, &hits, nullptr));
  return hits;
}

Lease Client::lock(const Words& keys, uint32_t flags, uint64_t timeout_ms) const {
  const std::vector<kvs_bytes> names = views(keys);
  const kvs_query asked = query(names, flags, timeout_ms);
  kvs_id id = 0;
  check(kvs_lock(get(), &asked, &id));
  return {get(), id};
}

std::optional<std::string> Client::read(const std::string& key) const {
  const Lease lease = lock({key});
  return std::optional<std::string>(lease.bytes(0));
}

size_t Client::remove(const Words& keys) const {
  size_t removed = 0;
  check(kvs_remove(get(), space(), views(keys).data(), keys.size(), &removed));
  return removed;
}

size_t Client::flush() const {
  size_t removed = 0;
  check(kvs_flush(get(), space(), &removed));
  return removed;
}

Words Client::list() const {
  Words keys;
  const kvs_list_fn add = [](void* all, kvs_bytes key, size_t /*size*/, uint32_t /*checksum*/) {
    static_cast<Words*>(all)->emplace_back(as_view(key));
    return 0;
  };
  check(kvs_list(get(), space(), add, &keys));
  std::ranges::sort(keys);
  return keys;
}

std::string Client::report(const char* topic) const {
  char* json = nullptr;
  check(kvs_report(get(), topic, &json));
  return std::unique_ptr<char, void (*)(void*)>(json, kvs_free).get();
}

uint64_t Client::stat(const std::string& name) const { return nlohmann::json::parse(report("stats")).at(name); }

Ranks::Ranks(const std::string& dir, size_t count) {
  for (const std::string& name : numbered("rank", count)) {
    check(clients_.emplace_back(dir).use(name));
    spaces_.push_back(clients_.back().space());
  }
}

kvs_query Ranks::query(Keys keys) const {
  kvs_query query = clients_.front().query(keys);
  query.spaces = spaces_.data();
  query.space_count = spaces_.size();
  return query;
}

Lease Ranks::lock(Keys keys) const {
  const kvs_query asked = query(keys);
  kvs_id id = 0;
  check(kvs_lock(clients_.front().get(), &asked, &id));
  return {clients_.front().get(), id};
}

}  // namespace kvside::rig

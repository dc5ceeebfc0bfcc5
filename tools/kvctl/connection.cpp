#include "kvctl/connection.h"

#include <kvside_sharing.h>

#include "base/error.h"

namespace kvctl {
namespace {

constexpr uint32_t kPingEveryMs = 1000;

kvs_query make_query(kvs_namespace* const& space, std::span<const kvs_bytes> keys) {
  return {.struct_size = sizeof(kvs_query),
          .spaces = &space,
          .space_count = 1,
          .keys = keys.data(),
          .key_count = keys.size()};
}

// A transfer may be allowed minutes, but a sidecar that has stopped answering is not.
template <class Result>
Result await(kvs_status (*wait)(kvs_client*, kvs_id, size_t, uint32_t, Result*), kvs_client* client, kvs_id id) {
  Result result{.struct_size = sizeof(Result)};
  kvs_status status = KVS_OK;
  while ((status = wait(client, id, KVS_ALL, kPingEveryMs, &result)) == KVS_RUNNING) check(kvs_ping(client));
  check(status);
  return result;
}

}  // namespace

void check(kvs_status status) {
  if (status != KVS_OK) throw kvside::Error(status, "{}", kvs_last_error());
}

Connection::Connection(const Endpoint& endpoint) : space_name_(endpoint.space) {
  kvs_options options{.struct_size = sizeof(kvs_options), .timeout_ms = endpoint.timeout_ms};
  kvs_client* client = nullptr;
  const auto connect = [&] {
    return kvs_connect(endpoint.dir.empty() ? nullptr : endpoint.dir.c_str(), &options, &client);
  };
  kvs_status status = connect();
  // The operator must still be able to see who has all the sessions.
  if (status == KVS_LIMIT) {
    options.flags = KVS_CONNECT_LAZY;
    status = connect();
  }
  check(status);
  client_.reset(client);
}

void Connection::use_namespace(const std::string& name) {
  space_name_ = name;
  space_.reset();
}

kvs_namespace* Connection::space() const {
  if (!space_) {
    kvs_namespace* space = nullptr;
    check(kvs_open_namespace(client(), space_name_.c_str(), nullptr, &space));
    space_.reset(space);
  }
  return space_.get();
}

kvs_batch Connection::batch(std::span<const kvs_bytes> keys, kvs_bytes parent) const {
  return {.struct_size = sizeof(kvs_batch),
          .space = space(),
          .keys = keys.data(),
          .key_count = keys.size(),
          .parent = parent};
}

size_t Connection::lookup(std::span<const kvs_bytes> keys, uint32_t flags) const {
  kvs_namespace* const handle = space();
  kvs_query query = make_query(handle, keys);
  query.flags = flags;
  size_t hits = 0;
  check(kvs_lookup(client(), &query, &hits, nullptr));
  return hits;
}

size_t Connection::remove(std::span<const kvs_bytes> keys) const {
  size_t removed = 0;
  check(kvs_remove(client(), space(), keys.data(), keys.size(), &removed));
  return removed;
}

std::vector<ObjectInfo> Connection::list(bool pinned) const {
  std::vector<ObjectInfo> objects;
  const auto collect = [](void* context, kvs_bytes key, size_t size, uint32_t checksum) {
    std::string text(static_cast<const char*>(key.data), key.size);
    static_cast<std::vector<ObjectInfo>*>(context)->push_back({std::move(text), size, checksum});
    return 0;
  };
  check((pinned ? kvs_list_pinned : kvs_list)(client(), space(), collect, &objects));
  return objects;
}

std::string Connection::report(const char* topic) const {
  char* json = nullptr;
  check(kvs_report(client(), topic, &json));
  const std::unique_ptr<char, void (*)(void*)> owner(json, kvs_free);
  return json;
}

Outcome Connection::push(std::span<const kvs_bytes> keys, const std::string& peer, uint64_t timeout_ms) const {
  kvs_namespace* const handle = space();
  kvs_query query = make_query(handle, keys);
  query.flags = KVS_QUERY_EACH;
  query.timeout_ms = timeout_ms;
  kvs_id task = 0;
  check(kvs_push(client(), &query, peer.c_str(), &task));
  Outcome outcome = finish(task);
  outcome.statuses.resize(keys.size(), outcome.status);
  return outcome;
}

Outcome Connection::finish(kvs_id task) const {
  const kvs_task_result result = await(kvs_progress, client(), task);
  Outcome outcome{result.status, result.cause, {result.statuses, result.statuses + result.item_count}};
  kvs_finish(client(), task);
  return outcome;
}

Lease::Lease(const Connection& connection, std::span<const kvs_bytes> keys, uint32_t flags, uint64_t timeout_ms)
    : client_(connection.client()) {
  kvs_namespace* const handle = connection.space();
  kvs_query query = make_query(handle, keys);
  query.flags = flags;
  query.timeout_ms = timeout_ms;
  check(kvs_lock(client_, &query, &id_));
}

kvs_lock_result Lease::wait() const { return await(kvs_result, client_, id_); }

}  // namespace kvctl

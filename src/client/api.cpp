// The C entry points for sessions and objects: they check arguments, and turn exceptions into statuses.
#include <kvside_sharing.h>
#include <sodium.h>

#include <cstring>

#include "base/checksum.h"
#include "client/arguments.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

struct HeldMapping : kvs_mapping {
  std::shared_ptr<const Arena> arena;
  pid_t process;
};

const kvs_batch& checked_batch(const kvs_batch* given) {
  const kvs_batch& batch = need_known(given, KVS_BATCH_UNCHAINED | KVS_BATCH_OPTIONAL, "the batch");
  check_keys(need(batch.keys, batch.key_count, "keys"), 1);
  need(batch.space, "the namespace");
  if (batch.parent.size != 0) check_key(batch.parent);
  return batch;
}

Request request_in(std::string_view verb, kvs_namespace* space, Keys keys = {}) {
  need(space, "the namespace");
  check_keys(keys, 1);
  return kvs_client::request_for(verb, {&space, 1}, keys);
}

void call_for_count(kvs_client& client, Request request, size_t* out) {
  const size_t count = client.session.call(std::move(request)).reply.count;
  if (out != nullptr) *out = count;
}

void list_objects(kvs_client& client, kvs_namespace* space, bool pinned, kvs_list_fn visit, void* context) {
  need(visit, "visit");
  Request request = request_in("list", space);
  request.pinned = pinned;
  do {
    const Answer page = client.session.call(request);
    for (size_t i = 0; i < page.reply.keys.size(); ++i) {
      const Extent extent = extent_at(page.reply.extents, i);
      if (visit(context, page.reply.keys[i], extent.size, extent.checksum) != 0) return;
    }
    request.first = page.reply.next;
  } while (request.first != 0);
}

void set_term(kvs_client& client, std::string_view verb, kvs_namespace* space, uint64_t value, std::string_view name) {
  Request request = request_in(verb, space);
  request.value = value;
  request.name = name.substr(0, kVerbBytesShown);
  client.session.call(std::move(request));
}

Request hint(std::string_view verb, kvs_namespace* space, const char* name, Keys keys) {
  Request request = request_in(verb, space, keys);
  check_retention_name(request.name = &need(name, "the name"));
  return request;
}

}  // namespace

const char* kvs_version() { return KVSIDE_VERSION; }

const char* kvs_status_name(kvs_status status) {
  // C lets the caller pass any int, which C++ may not load as this enum.
  unsigned number = 0;
  std::memcpy(&number, &status, sizeof number);
  return number <= kLastStatus ? status_name(to_status(number)) : "unknown";
}

const char* kvs_last_error() { return last_error.data(); }

// ---- Sessions ----

kvs_status kvs_connect(const char* dir, const kvs_options* options, kvs_client** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    *out = new kvs_client(
        dir != nullptr ? dir : "",
        options != nullptr
            ? need_known(options, KVS_CONNECT_PREFAULT | KVS_CONNECT_LAZY | KVS_CONNECT_SPARSE, "the options")
            : kvs_options{});
  });
}

// A forked child has neither the threads nor the mappings that closing would end.
void kvs_close(kvs_client* client) {
  if (client != nullptr && !client->session.presence().is_forked()) delete client;
}

kvs_status kvs_set_numa_node(kvs_client* client, int node) {
  return guarded([&] {
    if (node < -1) throw Error(KVS_INVALID, "{} is no NUMA node; -1 stands for any", node);
    usable(client).near = static_cast<uint64_t>(node) + 1;
  });
}

kvs_status kvs_ping(kvs_client* client) {
  return guarded([&] { usable(client).session.call({.verb = "ping"}); });
}

// ---- Namespaces and keys ----

kvs_status kvs_open_namespace(kvs_client* client, const char* name, const char* layout, kvs_namespace** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    auto space = std::make_unique<kvs_namespace>();
    space->name = &need(name, "the name");
    space->layout = layout != nullptr ? layout : "";
    check_namespace(space->name, space->layout);
    kvs_namespace* const handle = space.get();
    usable(client).ask_lookup({.spaces = &handle, .space_count = 1}, nullptr);
    *out = space.release();
  });
}

void kvs_close_namespace(kvs_namespace* space) { delete space; }

kvs_status kvs_derive_keys(kvs_bytes seed, const uint32_t* tokens, size_t token_count, size_t chunk_tokens,
                           uint8_t* keys) {
  return guarded([&] {
    if (chunk_tokens == 0) throw Error(KVS_INVALID, "a chunk needs at least one token");
    const size_t chunks = need(tokens, token_count, "tokens").size() / chunk_tokens;
    need(keys, chunks, "keys");
    need(static_cast<const char*>(seed.data), seed.size, "the seed");
    static const int failure = sodium_init();
    if (failure < 0) throw Error(KVS_SYSTEM, "libsodium did not start");
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      const uint64_t seed_size = seed.size;
      const kvs_bytes chunk_bytes{tokens + chunk * chunk_tokens, chunk_tokens * sizeof *tokens};
      crypto_generichash_blake2b_state state;
      crypto_generichash_blake2b_init(&state, nullptr, 0, KVS_DERIVED_KEY_BYTES);
      for (const kvs_bytes part : {kvs_bytes{&seed_size, sizeof seed_size}, seed, chunk_bytes}) {
        crypto_generichash_blake2b_update(&state, static_cast<const uint8_t*>(part.data), part.size);
      }
      uint8_t* const key = keys + chunk * KVS_DERIVED_KEY_BYTES;
      crypto_generichash_blake2b_final(&state, key, KVS_DERIVED_KEY_BYTES);
      seed = {key, KVS_DERIVED_KEY_BYTES};
    }
  });
}

uint32_t kvs_checksum(const void* data, size_t size) { return checksum(data, size); }

// ---- Storing ----

kvs_status kvs_reserve(kvs_client* client, const kvs_batch* batch, const size_t* sizes, kvs_slot* slots,
                       kvs_id* reservation) {
  return guarded([&] {
    need(reservation, "reservation") = 0;
    const size_t count = checked_batch(batch).key_count;
    *reservation =
        usable(client).reserve(*batch, need(sizes, count, "sizes").data(), need(slots, count, "slots").data());
  });
}

kvs_status kvs_commit(kvs_client* client, kvs_id reservation, kvs_status* statuses) {
  return guarded([&] { usable(client).commit(reservation, nullptr, statuses); });
}

kvs_status kvs_abort(kvs_client* client, kvs_id reservation) {
  return guarded([&] { usable(client).abort(reservation); });
}

kvs_status kvs_abort_async(kvs_client* client, kvs_id reservation) {
  return guarded([&] { usable(client).abort_async(reservation); });
}

kvs_status kvs_put(kvs_client* client, const kvs_batch* batch, const kvs_bytes* values, kvs_status* statuses) {
  return guarded([&] {
    need(values, checked_batch(batch).key_count, "values");
    usable(client).put(*batch, values, statuses);
  });
}

// ---- Reading ----

kvs_status kvs_lookup(kvs_client* client, const kvs_query* query, size_t* hits, uint8_t* found) {
  return guarded([&] {
    need(hits, "hits") = 0;
    *hits = usable(client).lookup(checked(query, found == nullptr ? Length::kLongPrefix : Length::kOneRequest), found);
  });
}

kvs_status kvs_lock(kvs_client* client, const kvs_query* query, kvs_id* lease) {
  return guarded([&] {
    need(lease, "lease") = 0;
    *lease = usable(client).lock(checked(query, Length::kLongPrefix));
  });
}

kvs_status kvs_result(kvs_client* client, kvs_id lease, size_t at_least, uint32_t wait_ms, kvs_lock_result* result) {
  return guarded(
      [&] { return usable(client).leases.result(lease, at_least, Millis(wait_ms), need_sized(result, "the result")); });
}

kvs_status kvs_read(kvs_client* client, const kvs_object* objects, size_t count, void* const* targets) {
  return guarded(
      [&] { usable(client).check(need(objects, count, "objects"), need(targets, count, "targets").data(), nullptr); });
}

kvs_status kvs_verify(kvs_client* client, const kvs_object* objects, size_t count, kvs_status* statuses) {
  return guarded([&] { usable(client).check(need(objects, count, "objects"), nullptr, statuses); });
}

kvs_status kvs_event_fd(kvs_client* client, int* fd) {
  return guarded([&] { need(fd, "fd") = usable(client).news.event_fd(); });
}

kvs_status kvs_changed(kvs_client* client, kvs_id* ids, size_t capacity, size_t* count) {
  return guarded([&] { need(count, "count") = usable(client).news.list(need(ids, capacity, "ids")); });
}

kvs_status kvs_unlock(kvs_client* client, kvs_id lease) {
  return guarded([&] { usable(client).unlock(lease); });
}

kvs_status kvs_unlock_async(kvs_client* client, kvs_id lease) {
  return guarded([&] {
    usable(client).leases.remove(lease);
    client->watcher.give_up(lease);
  });
}

kvs_status kvs_unlock_keys(kvs_client* client, kvs_id lease, const size_t* indices, size_t count) {
  return guarded([&] { usable(client).unlock_keys(lease, need(indices, count, "indices")); });
}

kvs_status kvs_share(kvs_client* client, kvs_id lease, kvs_lease_token* token) {
  return guarded([&] {
    usable(client).leases.check(lease);
    need(token, "token") = {client->session.presence().id(), lease};
  });
}

kvs_status kvs_join(kvs_client* client, kvs_lease_token token, kvs_id* lease) {
  return guarded([&] {
    need(lease, "lease") = 0;
    *lease = usable(client).join(token);
  });
}

// ---- The arena as a whole ----

kvs_status kvs_hold_mapping(kvs_client* client, kvs_id id, const kvs_mapping** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    const std::shared_ptr<const Arena> arena = usable(client).arena_of(id);
    *out = new HeldMapping{arena->mapping(), arena, getpid()};
  });
}

// A forked child may have something else at these addresses.
void kvs_release_mapping(const kvs_mapping* mapping) {
  const auto* held = static_cast<const HeldMapping*>(mapping);
  if (held != nullptr && held->process == getpid()) delete held;
}

void* kvs_device_view(const kvs_mapping* mapping) {
  return mapping != nullptr ? static_cast<const HeldMapping*>(mapping)->arena->device_view() : nullptr;
}

// ---- Housekeeping ----

kvs_status kvs_remove(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                      size_t* removed) {
  return guarded(
      [&] { call_for_count(usable(client), request_in("remove", space, need(keys, key_count, "keys")), removed); });
}

kvs_status kvs_flush(kvs_client* client, kvs_namespace* space, size_t* removed) {
  return guarded([&] { call_for_count(usable(client), request_in("flush", space), removed); });
}

kvs_status kvs_list(kvs_client* client, kvs_namespace* space, kvs_list_fn visit, void* context) {
  return guarded([&] { list_objects(usable(client), space, false, visit, context); });
}

kvs_status kvs_report(kvs_client* client, const char* topic, char** json) {
  return guarded([&] {
    need(json, "json") = nullptr;
    const std::string_view name = std::string_view(&need(topic, "the topic")).substr(0, kVerbBytesShown);
    const Answer answer = usable(client).session.call({.verb = "report", .topic = name});
    *json = copy_for_caller(answer.reply.json);
  });
}

void kvs_free(void* memory) { free(memory); }  // NOLINT(cppcoreguidelines-no-malloc)

kvs_status kvs_set_log_level(kvs_client* client, const char* level) {
  return guarded([&] {
    const std::string_view name = std::string_view(&need(level, "the level")).substr(0, kVerbBytesShown);
    usable(client).session.call({.verb = "log", .name = name});
  });
}

// ---- Sharing a node ----

kvs_status kvs_set_quota(kvs_client* client, kvs_namespace* space, uint64_t bytes) {
  return guarded([&] { set_term(usable(client), "quota", space, bytes, ""); });
}

kvs_status kvs_set_ttl(kvs_client* client, kvs_namespace* space, uint32_t seconds) {
  return guarded([&] { set_term(usable(client), "ttl", space, seconds, ""); });
}

kvs_status kvs_set_priority(kvs_client* client, kvs_namespace* space, const char* priority) {
  return guarded([&] { set_term(usable(client), "priority", space, 0, &need(priority, "the priority")); });
}

kvs_status kvs_set_weight(kvs_client* client, kvs_namespace* space, uint32_t percent) {
  return guarded([&] { set_term(usable(client), "weight", space, percent, ""); });
}

kvs_status kvs_pin(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count, size_t* pinned) {
  return guarded(
      [&] { call_for_count(usable(client), request_in("pin", space, need(keys, key_count, "keys")), pinned); });
}

kvs_status kvs_unpin(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                     size_t* unpinned) {
  return guarded(
      [&] { call_for_count(usable(client), request_in("unpin", space, need(keys, key_count, "keys")), unpinned); });
}

kvs_status kvs_list_pinned(kvs_client* client, kvs_namespace* space, kvs_list_fn visit, void* context) {
  return guarded([&] { list_objects(usable(client), space, true, visit, context); });
}

kvs_status kvs_retain(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                      size_t key_count, uint32_t seconds, size_t* retained) {
  return guarded([&] {
    Request request = hint("retain", space, name, need(keys, key_count, "keys"));
    request.value = seconds;
    const Answer answer = usable(client).session.call(std::move(request));
    if (retained != nullptr) *retained = answer.reply.count;
    if (answer.reply.shortfall == KVS_OK) return;
    throw Error(KVS_LIMIT, "only {} of the keys are retained: the namespace or the node is at its bound; release some",
                answer.reply.count);
  });
}

kvs_status kvs_release(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                       size_t key_count, size_t* released) {
  return guarded(
      [&] { call_for_count(usable(client), hint("release", space, name, need(keys, key_count, "keys")), released); });
}

kvs_status kvs_invalidate(kvs_client* client, kvs_namespace* space, const char* name, const kvs_bytes* keys,
                          size_t key_count, size_t* removed) {
  return guarded(
      [&] { call_for_count(usable(client), hint("invalidate", space, name, need(keys, key_count, "keys")), removed); });
}

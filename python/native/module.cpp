// kvside._native: the calls of kvside.h, one for one. The classes that users see are in Python.
#include <kvside_sharing.h>
#include <algorithm>

#include <array>

#include "cluster.h"
#include "device.h"
#include "events.h"
#include "handoff.h"
#include "owners.h"
#include "transfers.h"

namespace kvside::python {
namespace {

void need_as_many(size_t count, const char* what, size_t keys) {
  if (count != keys) fail(KVS_INVALID, std::to_string(count) + " " + what + " for " + std::to_string(keys) + " keys");
}

Ref version() { return build("s", kvs_version()); }

Ref status_name(uint8_t status) { return build("s", kvs_status_name(static_cast<kvs_status>(status))); }

// ---- Sessions, namespaces and keys ----

Ref connect(const char* dir, uint32_t flags, uint32_t timeout_ms, uint32_t copy_threads, const char* name) {
  const kvs_options options{sizeof options, flags, timeout_ms, copy_threads, name};
  kvs_client* client = nullptr;
  run([&] { return kvs_connect(dir, &options, &client); });
  return Client::adopt(client);
}

uintptr_t client_pointer(const Client& client) { return reinterpret_cast<uintptr_t>(client.session()->client); }

void ping(const Client& client) {
  run([&] { return kvs_ping(client); });
}

// Takes one more than the node, and 0 for any.
void set_numa_node(const Client& client, uint32_t near) {
  run([&] { return kvs_set_numa_node(client, static_cast<int>(near - 1)); });
}

Ref open_namespace(const Client& client, const char* name, const char* layout) {
  kvs_namespace* space = nullptr;
  run([&] { return kvs_open_namespace(client, name, layout, &space); });
  const auto destroy = [](PyObject* self) { kvs_close_namespace(convert<kvs_namespace*>(self)); };
  return build("NN", PyCapsule_New(space, "kvs_namespace", destroy), PyLong_FromVoidPtr(space));
}

Ref derive_keys(kvs_bytes seed, PyObject* words, size_t chunk_tokens) {
  const Buffers tokens(build("(O)", words).get(), false);
  const size_t count = tokens[0].size / sizeof(uint32_t);
  std::vector<std::array<uint8_t, KVS_DERIVED_KEY_BYTES>> keys(chunk_tokens != 0 ? count / chunk_tokens : 0);
  run([&] {
    return kvs_derive_keys(seed, static_cast<const uint32_t*>(tokens[0].data), count, chunk_tokens,
                           reinterpret_cast<uint8_t*>(keys.data()));
  });
  return list_of(keys.size(), [&](size_t i) { return as_bytes(keys[i].data(), keys[i].size()); });
}

uint32_t checksum(PyObject* data) {
  const Buffers buffers(build("(O)", data).get(), false);
  return without_gil([&] { return kvs_checksum(buffers[0].data, buffers[0].size); });
}

// ---- Storing ----

Ref reserve(const Client& client, kvs_namespace* space, const Keys& keys, kvs_bytes parent, uint32_t flags,
            const Array<size_t>& sizes) {
  need_as_many(sizes.size(), "sizes", keys.size());
  const kvs_batch batch{sizeof batch, flags, space, keys.data(), keys.size(), parent};
  std::vector<kvs_slot> slots(keys.size());
  kvs_id id = 0;
  run([&] { return kvs_reserve(client, &batch, sizes.data(), slots.data(), &id); });
  const auto hold = std::make_shared<Hold>(client.session(), id, kvs_abort_async);
  std::vector<kvs_status> statuses;
  for (size_t i = 0; i < slots.size(); ++i) {
    hold->slots.push_back({slots[i].data, sizes[i]});
    statuses.push_back(slots[i].status);
  }
  return build("OKO", Held::adopt(hold).get(), id, as_bytes(statuses).get());
}

Ref view_slot(const Held& held, size_t key) {
  int fd = 0;
  check(kvs_event_fd(held.client, &fd));  // It fails after a fork, and asks the sidecar nothing.
  const std::vector<kvs_bytes>& slots = held.hold->slots;
  if (key >= slots.size() || slots[key].data == nullptr) {
    fail(KVS_NOT_FOUND, "the reservation has no slot for key " + std::to_string(key));
  }
  return make_view(held, key, slots[key], true);
}

Ref commit(PyObject* handle) {
  std::vector<kvs_status> statuses(Held(handle).hold->slots.size());
  const auto held = Held::take(handle);
  run([&] { return kvs_commit(held->client, held->hold->id, statuses.data()); });
  return as_bytes(statuses);
}

void detach(PyObject* handle) {
  const Held open(handle);
  Held::take(handle);
}

Ref put(const Client& client, kvs_namespace* space, const Keys& keys, kvs_bytes parent, uint32_t flags,
        PyObject* sources) {
  const Buffers values(sources, false);
  need_as_many(values.size(), "values", keys.size());
  const kvs_batch batch{sizeof batch, flags, space, keys.data(), keys.size(), parent};
  std::vector<kvs_status> statuses(keys.size());
  const kvs_status status = without_gil([&] { return kvs_put(client, &batch, values.data(), statuses.data()); });
  if (status == KVS_NO_ROOM) fail(status, kvs_last_error(), statuses);
  check(status);
  return as_bytes(statuses);
}

// ---- Reading ----

size_t lookup(const Client& client, const Spaces& spaces, const Keys& keys, uint32_t flags, uint64_t timeout_ms) {
  const kvs_query query = query_of(spaces, keys, flags, timeout_ms);
  size_t hits = 0;
  run([&] { return kvs_lookup(client, &query, &hits, nullptr); });
  return hits;
}

Ref find(const Client& client, const Spaces& spaces, const Keys& keys, uint32_t flags, uint64_t timeout_ms) {
  const kvs_query query = query_of(spaces, keys, flags, timeout_ms);
  std::vector<uint8_t> found(std::min<size_t>(keys.size() * spaces.size(), KVS_OBJECTS_MAX));
  size_t hits = 0;
  run([&] { return kvs_lookup(client, &query, &hits, found.data()); });
  return list_of(found.size(), [&](size_t i) { return Ref(PyBool_FromLong(found[i])); });
}

Ref adopt_lease(const Client& client, kvs_id id) {
  return build("OK", Held::adopt(std::make_shared<Hold>(client.session(), id, kvs_unlock_async)).get(), id);
}

Ref lock(const Client& client, const Spaces& spaces, const Keys& keys, uint32_t flags, uint64_t timeout_ms) {
  const kvs_query query = query_of(spaces, keys, flags, timeout_ms);
  kvs_id id = 0;
  run([&] { return kvs_lock(client, &query, &id); });
  return adopt_lease(client, id);
}

struct Outcome : kvs_lock_result {
  Outcome(const Client& client, kvs_id id, size_t at_least = 0, uint32_t wait_ms = 0)
      : kvs_lock_result{sizeof(kvs_lock_result)} {
    // Whoever gives up the GIL may wait milliseconds to get it back, so a result that is ready does not.
    kvs_status status = kvs_result(client, id, at_least, 0, this);
    if (status == KVS_RUNNING && key_count < at_least && wait_ms != 0) {
      status = without_gil([&] { return kvs_result(client, id, at_least, wait_ms, this); });
    }
    if (status != KVS_RUNNING) check(status);
    is_done = status == KVS_OK;
  }
  explicit Outcome(const Held& held) : Outcome(held.client, held.hold->id) {}

  [[nodiscard]] std::span<const kvs_object> final_objects() const { return {objects, key_count * space_count}; }
  [[noreturn]] void fail_at(size_t key) const {
    if (!is_done && key >= key_count)
      fail(KVS_RUNNING, "key " + std::to_string(key) + " is not final yet; wait for it");
    fail(KVS_NOT_FOUND, "the lease does not hold key " + std::to_string(key));
  }

  bool is_done = false;
};

Ref result(const Held& held, size_t at_least, uint32_t wait_ms) {
  const Outcome outcome(held.client, held.hold->id, at_least, wait_ms);
  return build("Nnnnni", PyBool_FromLong(outcome.is_done), outcome.key_count, outcome.hits, outcome.peer_hits,
               outcome.disk_hits, outcome.shortfall);
}

Ref objects(const Held& held) {
  const auto in_place = Outcome(held).final_objects();
  const std::vector all(in_place.begin(), in_place.end());  // Making a list can run the collector, and so any code.
  return list_of(all.size(),
                 [&](size_t i) { return build("KnII", all[i].data, all[i].size, all[i].checksum, all[i].flags); });
}

// For each final key, the flags of its objects together, or -1 for a miss.
Ref sources(const Held& held) {
  const Outcome outcome(held);
  std::vector<int> all(outcome.key_count);
  for (size_t i = 0; i < outcome.final_objects().size(); ++i)
    all[i / outcome.space_count] |=
        outcome.objects[i].data != nullptr ? static_cast<int>(outcome.objects[i].flags) : -1;
  return list_of(all.size(), [&](size_t i) { return build("i", all[i]); });
}

Ref view_object(const Held& held, size_t key, size_t rank) {
  const Outcome outcome(held);
  if (rank >= outcome.space_count) fail(KVS_INVALID, "the lease has no namespace " + std::to_string(rank));
  if (key >= outcome.key_count) outcome.fail_at(key);
  const kvs_object object = outcome.objects[key * outcome.space_count + rank];
  const auto has_key = [&](const std::set<size_t>& keys) { return keys.contains(key); };
  if (object.data == nullptr || std::ranges::any_of(held.hold->leaving_keys, has_key)) outcome.fail_at(key);
  return make_view(held, key, {object.data, object.size}, false);
}

Ref pin(const Held& held) { return make_view(held, Hold::kAllKeys, {"", 0}, false); }

// Fills targets from the object `first` on, as far as the lease's objects go. Gives the number that it copied.
size_t read(const Held& held, PyObject* places, size_t first) {
  const Pin pinned(held, Hold::kAllKeys);
  const Buffers targets(places, true);
  const Outcome outcome(held);
  const auto all = outcome.final_objects();
  const auto rest = all.subspan(std::min(first, all.size()));
  if (targets.size() > rest.size() && !outcome.is_done) outcome.fail_at(outcome.key_count);
  const std::vector chosen(rest.begin(), rest.begin() + std::min(rest.size(), targets.size()));
  std::vector<void*> pointers(chosen.size());
  size_t count = 0;
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (targets[i].size < chosen[i].size) {
      fail(KVS_INVALID, "target " + std::to_string(i) + " has " + std::to_string(targets[i].size) +
                            " bytes, and its object " + std::to_string(chosen[i].size));
    }
    pointers[i] = const_cast<void*>(targets[i].data);
    count += chosen[i].data != nullptr ? 1 : 0;
  }
  run([&] { return kvs_read(held.client, chosen.data(), chosen.size(), pointers.data()); });
  return count;
}

void verify(const Held& held) {
  const Pin pinned(held, Hold::kAllKeys);
  const Outcome outcome(held);
  const auto all = outcome.final_objects();
  const std::vector objects(all.begin(), all.end());
  run([&] { return kvs_verify(held.client, objects.data(), objects.size(), nullptr); });
}

int event_fd(const Client& client) {
  int fd = -1;
  check(kvs_event_fd(client, &fd));
  return fd;
}

// With `clear`, it also takes their news.
Ref changed(const Client& client, bool clear) {
  std::vector<kvs_id> ids;
  size_t count = 0;
  while (count == ids.size()) {
    ids.resize(count * 4 + 64);
    check(kvs_changed(client, ids.data(), ids.size(), &count));
  }
  for (size_t i = 0; clear && i < count; ++i) {
    kvs_lock_result of_lease{sizeof of_lease};
    kvs_task_result of_task{sizeof of_task};
    const kvs_status status = kvs_result(client, ids[i], 0, 0, &of_lease);
    if (status != KVS_OK && status != KVS_RUNNING) kvs_progress(client, ids[i], 0, 0, &of_task);
  }
  return list_of(count, [&](size_t i) { return build("K", ids[i]); });
}

void unlock_keys(const Held& held, const Array<size_t>& indices) {
  Hold& hold = *held.hold;
  for (const size_t key : indices) {
    if (hold.viewed_keys.contains(key) || hold.viewed_keys.contains(Hold::kAllKeys)) {
      fail("ViewError", "a view of key " + std::to_string(key) + " is still alive, so no key was unlocked");
    }
  }
  // Meanwhile, other threads must take no view of these keys.
  const auto entry = hold.leaving_keys.emplace(hold.leaving_keys.end(), indices.begin(), indices.end());
  const kvs_status status =
      without_gil([&] { return kvs_unlock_keys(held.client, hold.id, indices.data(), indices.size()); });
  hold.leaving_keys.erase(entry);
  check(status);
}

Ref share(const Held& held) {
  kvs_lease_token token{};
  check(kvs_share(held.client, held.hold->id, &token));
  return build("KK", token.session, token.lease);
}

Ref join(const Client& client, uint64_t session, uint64_t lease) {
  kvs_id id = 0;
  run([&] { return kvs_join(client, {session, lease}, &id); });
  return adopt_lease(client, id);
}

Ref hold_mapping(const Client& client, kvs_id id) {
  const kvs_mapping* mapping = nullptr;
  run([&] { return kvs_hold_mapping(client, id, &mapping); });
  const auto release = [](PyObject* self) {
    kvs_release_mapping(static_cast<const kvs_mapping*>(PyCapsule_GetPointer(self, "kvs_mapping")));
  };
  return build("NKKnK", PyCapsule_New(const_cast<kvs_mapping*>(mapping), "kvs_mapping", release), mapping->readable,
               mapping->writable, mapping->size, kvs_device_view(mapping));
}

// ---- Housekeeping ----

template <auto kCall>
size_t count_keys(const Client& client, kvs_namespace* space, const Keys& keys) {
  size_t count = 0;
  run([&] { return kCall(client, space, keys.data(), keys.size(), &count); });
  return count;
}

template <auto kCall>
size_t end_retention(const Client& client, kvs_namespace* space, const char* name, const Keys& keys) {
  size_t count = 0;
  run([&] { return kCall(client, space, name, keys.data(), keys.size(), &count); });
  return count;
}

size_t retain(const Client& client, kvs_namespace* space, const char* name, const Keys& keys, uint32_t seconds) {
  size_t count = 0;
  run([&] { return kvs_retain(client, space, name, keys.data(), keys.size(), seconds, &count); });
  return count;
}

template <class Value, kvs_status (*kSet)(kvs_client*, kvs_namespace*, Value)>
void set_term(const Client& client, kvs_namespace* space, Value value) {
  run([&] { return kSet(client, space, value); });
}

size_t flush(const Client& client, kvs_namespace* space) {
  size_t removed = 0;
  run([&] { return kvs_flush(client, space, &removed); });
  return removed;
}

Ref entries(const Client& client, kvs_namespace* space, bool pinned) {
  using Entries = std::vector<std::tuple<std::string, size_t, uint32_t>>;
  Entries all;
  // The library turns a failed allocation here into a status.
  const auto visit = [](void* context, kvs_bytes key, size_t size, uint32_t sum) {
    static_cast<Entries*>(context)->emplace_back(std::string(static_cast<const char*>(key.data), key.size), size, sum);
    return 0;
  };
  run([&] { return (pinned ? kvs_list_pinned : kvs_list)(client, space, visit, &all); });
  return list_of(all.size(), [&](size_t i) {
    const auto& [key, size, sum] = all[i];
    return build("OnI", as_bytes(key.data(), key.size()).get(), size, sum);
  });
}

Ref report(const Client& client, const char* topic) {
  char* json = nullptr;
  run([&] { return kvs_report(client, topic, &json); });
  return build("y", std::unique_ptr<char, decltype(&kvs_free)>(json, kvs_free).get());
}

void set_log_level(const Client& client, const char* level) {
  run([&] { return kvs_set_log_level(client, level); });
}

std::array methods{
    def<version>("version"),
    def<status_name>("status_name"),
    def<connect>("connect"),
    def<Client::close>("close"),
    def<client_pointer>("client_pointer"),
    def<ping>("ping"),
    def<set_numa_node>("set_numa_node"),
    def<open_namespace>("open_namespace"),
    def<derive_keys>("derive_keys"),
    def<checksum>("checksum"),
    def<reserve>("reserve"),
    def<view_slot>("view_slot"),
    def<commit>("commit"),
    def<end<kvs_abort>>("abort"),
    def<end<kvs_abort_async>>("abort_async"),
    def<put>("put"),
    def<lookup>("lookup"),
    def<find>("find"),
    def<lock>("lock"),
    def<result>("result"),
    def<objects>("objects"),
    def<sources>("sources"),
    def<view_object>("view_object"),
    def<pin>("pin"),
    def<detach>("detach"),
    def<Held::is_open>("is_open"),
    def<read>("read"),
    def<verify>("verify"),
    def<event_fd>("event_fd"),
    def<changed>("changed"),
    def<end<kvs_unlock>>("unlock"),
    def<end<kvs_unlock_async>>("unlock_async"),
    def<unlock_keys>("unlock_keys"),
    def<share>("share"),
    def<join>("join"),
    def<hold_mapping>("hold_mapping"),
    def<count_keys<kvs_remove>>("remove"),
    def<count_keys<kvs_pin>>("pin_keys"),
    def<count_keys<kvs_unpin>>("unpin_keys"),
    def<set_term<uint64_t, kvs_set_quota>>("set_quota"),
    def<set_term<uint32_t, kvs_set_ttl>>("set_ttl"),
    def<set_term<const char*, kvs_set_priority>>("set_priority"),
    def<set_term<uint32_t, kvs_set_weight>>("set_weight"),
    def<retain>("retain"),
    def<end_retention<kvs_release>>("release"),
    def<end_retention<kvs_invalidate>>("invalidate"),
    def<flush>("flush"),
    def<entries>("entries"),
    def<report>("report"),
    def<set_log_level>("set_log_level"),
    PyMethodDef{},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "kvside._native", nullptr, -1, methods.data()};

Ref create() {
  start_views();
  Ref module(need(PyModule_Create(&definition)));
  add_transfer_functions(module.get());
  add_cluster_functions(module.get());
  add_handoff_functions(module.get());
  add_event_functions(module.get());
  add_device_functions(module.get());
  return module;
}

}  // namespace
}  // namespace kvside::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier): Python looks for this name.
  return kvside::python::invoke(kvside::python::create, nullptr, 0);
}

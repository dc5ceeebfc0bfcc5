// The C entry points for caches, transfers, tasks and links.
#include "client/arguments.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

// Far past any HOST:PORT.
constexpr size_t kAddressBytesMax = 1024;

std::string_view text_or_none(const char* text) { return text != nullptr ? text : ""; }

std::string_view address_of(const char* peer) {
  const std::string_view address = &need(peer, "a peer");
  if (address.empty() || address.size() > kAddressBytesMax) {
    throw Error(KVS_INVALID, "a peer's address has {} bytes; write HOST:PORT", address.size());
  }
  return address;
}

std::string encoded(const kvs_side* given, std::string_view what) {
  const kvs_side& side = need_known(given, 0, what);
  if (const size_t most = std::max({side.key_count, side.block_count, side.slice_count}); most > KVS_KEYS_MAX) {
    throw Error(KVS_LIMIT, "{} has {} pieces, past the limit of {}", what, most, KVS_KEYS_MAX);
  }
  const auto keys = need(side.keys, side.key_count, "keys");
  const auto blocks = need(side.blocks, side.block_count, "blocks");
  const auto slices = need(side.slices, side.slice_count, "slices");
  const Side sent{.peer = side.peer != nullptr ? address_of(side.peer) : "",
                  .target = side.id,
                  .space = side.space != nullptr ? std::string_view(side.space->name) : "",
                  .layout = side.space != nullptr ? std::string_view(side.space->layout) : "",
                  .keys = {keys.begin(), keys.end()},
                  .cache = text_or_none(side.cache),
                  .receive = text_or_none(side.receive),
                  .blocks = {blocks.begin(), blocks.end()},
                  .slices = {reinterpret_cast<const char*>(slices.data()), slices.size_bytes()},
                  .first_layer = side.first_layer,
                  .layer_count = side.layer_count};
  check_side(sent, what);
  return encode(sent);
}

void move_into(kvs_client& client, Request request, const kvs_side* destination, const kvs_transfer_options* given,
               kvs_id* task) {
  const kvs_transfer_options options =
      given != nullptr ? need_known(given, KVS_TRANSFER_STREAMED, "the options") : kvs_transfer_options{};
  const std::string side = encoded(destination, "the destination");
  request.destination = side;
  request.timeout_ms = options.timeout_ms;
  request.streamed = options.flags != 0;
  if (request.streamed && task == nullptr) throw Error(KVS_INVALID, "a streamed push needs a task, for kvs_ready()");
  client.run_task(std::move(request), destination->id, task).check();
}

kvs_status change_links(kvs_client* client, Request request, const char* const* peers, size_t count, uint32_t flags,
                        kvs_status* statuses) {
  return run_for_each(client, count, statuses, [&] {
    if ((flags & ~KVS_UNLINK_FORCE) != 0) throw Error(KVS_INVALID, "libkvside {} does not know a flag", KVSIDE_VERSION);
    check_peer_count(count);
    for (const char* peer : need(peers, count, "peers")) request.peers.push_back(as_bytes(address_of(peer)));
    request.force = flags != 0;
    return std::move(request);
  });
}

}  // namespace

// ---- Paged caches ----

kvs_status kvs_create_cache(kvs_client* client, kvs_namespace* space, const char* name, const kvs_cache_layout* layout,
                            void** data, kvs_id* cache) {
  return guarded([&] {
    need(cache, "cache") = 0;
    need(data, "data") = nullptr;
    need(space, "the namespace");
    Request request = kvs_client::request_for("cache", {&space, 1}, {});
    request.near = usable(client).near;
    request.name = &need(name, "the name");
    check_name(request.name, "a cache");
    request.layers = need_known(layout, 0, "the layout").layers;
    request.tensors = layout->tensors;
    request.blocks = layout->blocks;
    request.block_bytes = layout->block_bytes;
    *cache = usable(client).create_cache(std::move(request), *data);
  });
}

kvs_status kvs_destroy_cache(kvs_client* client, kvs_id cache) {
  return guarded([&] { usable(client).destroy_cache(cache); });
}

// ---- Transfers ----

kvs_status kvs_transfer(kvs_client* client, const kvs_side* source, const kvs_side* destination,
                        const kvs_transfer_options* options, kvs_id* task) {
  if (task != nullptr) *task = 0;
  return guarded([&] {
    const std::string from = encoded(source, "the source");
    move_into(usable(client), {.verb = "transfer", .source = from}, destination, options, task);
  });
}

kvs_status kvs_ready(kvs_client* client, kvs_id task, size_t layers) {
  return guarded([&] {
    usable(client).tasks.check(task);
    Request request{.verb = "ready", .target = task, .layers = layers};
    // If a restart has ended the task, the task's own result reports that.
    if (const Answer answer = client->session.ask(request); answer.reply.status != KVS_NOT_FOUND) answer.check();
  });
}

kvs_status kvs_receive(kvs_client* client, const char* name, const kvs_side* destination,
                       const kvs_transfer_options* options, kvs_id* task) {
  return guarded([&] {
    need(task, "task") = 0;
    check_name(&need(name, "the name"), "a receive");
    move_into(usable(client), {.verb = "receive", .name = name}, destination, options, task);
  });
}

kvs_status kvs_push(kvs_client* client, const kvs_query* query, const char* peer, kvs_id* task) {
  if (task != nullptr) *task = 0;
  return guarded([&] {
    Request request = kvs_client::request_for("push", checked(query));
    request.peers = {as_bytes(address_of(peer))};
    request.timeout_ms = query->timeout_ms;
    usable(client).run_task(std::move(request), 0, task).check();
  });
}

// ---- Tasks ----

kvs_status kvs_progress(kvs_client* client, kvs_id task, size_t at_least, uint32_t wait_ms, kvs_task_result* result) {
  return guarded(
      [&] { return usable(client).tasks.result(task, at_least, Millis(wait_ms), need_sized(result, "the result")); });
}

kvs_status kvs_wait(kvs_client* client, const kvs_id* tasks, size_t count, size_t at_least, uint32_t wait_ms,
                    kvs_status* statuses) {
  return guarded(
      [&] { return usable(client).tasks.wait(need(tasks, count, "tasks"), at_least, Millis(wait_ms), statuses); });
}

kvs_status kvs_cancel(kvs_client* client, kvs_id task) {
  return guarded([&] { usable(client).cancel(task); });
}

kvs_status kvs_finish(kvs_client* client, kvs_id task) {
  return guarded([&] {
    usable(client).cancel(task);
    client->end_task(task, client->session.timeout(), false).check();
  });
}

// ---- Links and roles ----

kvs_status kvs_link(kvs_client* client, const char* const* peers, size_t count, uint64_t timeout_ms,
                    kvs_status* statuses) {
  return change_links(client, {.verb = "link", .timeout_ms = timeout_ms}, peers, count, 0, statuses);
}

kvs_status kvs_unlink(kvs_client* client, const char* const* peers, size_t count, uint32_t flags, uint64_t timeout_ms,
                      kvs_status* statuses) {
  return change_links(client, {.verb = "unlink", .timeout_ms = timeout_ms}, peers, count, flags, statuses);
}

kvs_status kvs_set_role(kvs_client* client, const char* role) {
  return guarded([&] {
    const std::string_view name = std::string_view(&need(role, "the role")).substr(0, kVerbBytesShown);
    usable(client).session.call({.verb = "role", .role = name});
  });
}

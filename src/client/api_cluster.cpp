// The C entry points of kvside_cluster.h.
#include <kvside_cluster.h>

#include "client/arguments.h"
#include "protocol/key_file.h"
#include "protocol/order.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

constexpr uint32_t kDrainMsDefault = 60'000;

void survey(kvs_client* client, Request request, uint32_t timeout_ms, char** json) {
  Session& session = usable(client).session;
  request.wait_ms = std::min<uint64_t>(timeout_ms != 0 ? timeout_ms : session.timeout().count(), kTimeoutMsMax);
  *json = copy_for_caller(session.call(std::move(request)).reply.json);
}

Request survey_of(std::string_view topic, kvs_namespace* space, Keys keys) {
  need(space, "the namespace");
  check_keys(keys, 1);
  Request request = kvs_client::request_for("survey", {&space, 1}, keys);
  request.topic = topic;
  return request;
}

}  // namespace

kvs_status kvs_prefetch(kvs_client* client, const kvs_query* query) {
  return guarded([&] {
    Request request = kvs_client::request_for("prefetch", kvs_client::part_of(checked(query, Length::kLongPrefix), 0));
    request.local = (query->flags & KVS_QUERY_LOCAL) != 0;
    request.peek = (query->flags & KVS_QUERY_PEEK) != 0;
    request.timeout_ms = query->timeout_ms != 0 ? query->timeout_ms : usable(client).session.timeout().count();
    usable(client).session.call(std::move(request));
  });
}

kvs_status kvs_cluster_stats(kvs_client* client, uint32_t timeout_ms, char** json) {
  return guarded([&] {
    need(json, "json") = nullptr;
    survey(client, {.verb = "survey", .topic = "stats"}, timeout_ms, json);
  });
}

kvs_status kvs_cluster_where(kvs_client* client, kvs_namespace* space, const kvs_bytes* keys, size_t key_count,
                             uint32_t timeout_ms, char** json) {
  return guarded([&] {
    need(json, "json") = nullptr;
    survey(client, survey_of("where", space, need(keys, key_count, "keys")), timeout_ms, json);
  });
}

kvs_status kvs_cluster_flush(kvs_client* client, kvs_namespace* space, const char* key_file, uint32_t timeout_ms,
                             char** json) {
  return guarded([&] {
    need(json, "json") = nullptr;
    Request request = survey_of("flush", space, {});
    const Order order(KeyFile(&need(key_file, "the key file"), "the operator's key").keys.front(), space->name,
                      unix_ms());
    request.order = order.packed();
    survey(client, std::move(request), timeout_ms, json);
  });
}

kvs_status kvs_cluster_probe(kvs_client* client, const char* peer, uint32_t timeout_ms, char** json) {
  return guarded([&] {
    need(json, "json") = nullptr;
    survey(client, {.verb = "survey", .topic = "probe", .address = &need(peer, "the peer")}, timeout_ms, json);
  });
}

kvs_status kvs_drain(kvs_client* client, uint64_t bytes_max, uint32_t timeout_ms, uint64_t* objects, uint64_t* bytes) {
  for (uint64_t* count : {objects, bytes}) {
    if (count != nullptr) *count = 0;
  }
  return guarded([&] {
    Request request{.verb = "drain",
                    .wait_ms = std::min<uint64_t>(timeout_ms != 0 ? timeout_ms : kDrainMsDefault, kTimeoutMsMax)};
    if (bytes_max != KVS_DRAIN_DEFAULT) request.sizes = {bytes_max};
    const Answer answer = usable(client).session.call(std::move(request));
    if (objects != nullptr) *objects = answer.reply.count;
    if (bytes != nullptr) *bytes = answer.reply.items;
    if (answer.reply.shortfall != KVS_OK)
      throw Error(to_status(answer.reply.shortfall), "{}", plain(answer.reply.cause));
  });
}

kvs_status kvs_resume(kvs_client* client) {
  return guarded([&] { usable(client).session.call({.verb = "resume"}); });
}

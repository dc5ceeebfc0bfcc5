// What the files of entry points share.
#pragma once

#include "base/entry.h"
#include "client/client.h"

namespace kvside {

inline kvs_client& usable(kvs_client* client) {
  if (need(client, "the client").session.presence().is_forked()) {
    throw Error(KVS_FORKED, "the client belongs to the parent of this process; connect anew");
  }
  return *client;
}

// With kLongPrefix, a query for a prefix may have more keys than one request can name.
enum class Length { kOneRequest, kLongPrefix };

inline const kvs_query& checked(const kvs_query* given, Length length = Length::kOneRequest) {
  const kvs_query& query = need_known(
      given, KVS_QUERY_EACH | KVS_QUERY_LOCAL | KVS_QUERY_PEEK | KVS_QUERY_RAM | KVS_QUERY_PEERS, "the query");
  Keys keys = need(query.keys, query.key_count, "keys");
  const size_t most = keys_max(query.space_count);
  for (; length == Length::kLongPrefix && (query.flags & KVS_QUERY_EACH) == 0 && keys.size() > most && most != 0;
       keys = keys.subspan(most)) {
    check_keys(keys.first(most), query.space_count);
  }
  check_keys(keys, query.space_count);
  for (const kvs_namespace* space : need(query.spaces, query.space_count, "spaces")) need(space, "a namespace");
  return query;
}

// For kvs_free().
inline char* copy_for_caller(std::string_view text) {
  char* copy = strdup(std::string(text).c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

// Runs the task whose request `make` gives to its end. `statuses` is null, or gets `count` entries whatever happens.
template <class Make>
kvs_status run_for_each(kvs_client* client, size_t count, kvs_status* statuses, const Make& make) {
  std::vector<kvs_status> each;
  const kvs_status status = guarded([&] {
    Tasks::Outcome outcome = usable(client).run_task(make(), 0, nullptr);
    each = std::move(outcome.statuses);
    if (outcome.status == KVS_RUNNING) throw Error(KVS_TIMEOUT, "the sidecar is stopped or overloaded");
    outcome.check();
  });
  for (size_t i = 0; statuses != nullptr && i < count; ++i) {
    statuses[i] = i < each.size() && each[i] != KVS_RUNNING ? each[i] : status;
  }
  return status;
}

}  // namespace kvside

// The calls of kvside_cluster.h.
#include "cluster.h"

#include <kvside_cluster.h>

#include <array>

#include "owners.h"

namespace kvside::python::cluster {
namespace {

template <class Call>
Ref json_from(const Call& call) {
  char* json = nullptr;
  run([&] { return call(&json); });
  const std::unique_ptr<char, void (*)(void*)> owner(json, kvs_free);
  return build("y", json);
}

void prefetch(const Client& client, const Spaces& spaces, const Keys& keys, uint32_t flags, uint64_t timeout_ms) {
  const kvs_query query = query_of(spaces, keys, flags, timeout_ms);
  run([&] { return kvs_prefetch(client, &query); });
}

Ref stats(const Client& client, uint32_t timeout_ms) {
  return json_from([&](char** json) { return kvs_cluster_stats(client, timeout_ms, json); });
}

Ref where(const Client& client, kvs_namespace* space, const Keys& keys, uint32_t timeout_ms) {
  return json_from(
      [&](char** json) { return kvs_cluster_where(client, space, keys.data(), keys.size(), timeout_ms, json); });
}

Ref flush(const Client& client, kvs_namespace* space, const char* key_file, uint32_t timeout_ms) {
  return json_from([&](char** json) { return kvs_cluster_flush(client, space, key_file, timeout_ms, json); });
}

Ref probe(const Client& client, const char* peer, uint32_t timeout_ms) {
  return json_from([&](char** json) { return kvs_cluster_probe(client, peer, timeout_ms, json); });
}

Ref drain(const Client& client, uint64_t bytes_max, uint32_t timeout_ms) {
  uint64_t objects = 0, bytes = 0;
  run([&] { return kvs_drain(client, bytes_max, timeout_ms, &objects, &bytes); });
  return build("KK", objects, bytes);
}

void resume(const Client& client) {
  run([&] { return kvs_resume(client); });
}

std::array functions{
    def<prefetch>("prefetch"),   def<stats>("cluster_stats"), def<where>("cluster_where"), def<flush>("cluster_flush"),
    def<probe>("cluster_probe"), def<drain>("drain"),         def<resume>("resume"),       PyMethodDef{},
};

}  // namespace
}  // namespace kvside::python::cluster

void kvside::python::add_cluster_functions(PyObject* module) {
  if (PyModule_AddFunctions(module, cluster::functions.data()) != 0) throw Raised();
}

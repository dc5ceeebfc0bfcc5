#include <algorithm>

#include "base/error.h"
#include "protocol/messages.h"

namespace kvside {

void check_namespace(std::string_view name, std::string_view layout) {
  if (name.empty()) throw Error(KVS_INVALID, "a namespace needs a name");
  if (name.size() > KVS_NAMESPACE_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a namespace of {} bytes is past the limit of {}", name.size(), KVS_NAMESPACE_BYTES_MAX);
  }
  if (name.find('\0') != std::string_view::npos) throw Error(KVS_INVALID, "a namespace cannot contain NUL");
  if (layout.size() > KVS_LAYOUT_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a layout of {} bytes is past the limit of {}", layout.size(), KVS_LAYOUT_BYTES_MAX);
  }
}

void check_key(kvs_bytes key) {
  if (key.size == 0 || key.data == nullptr) throw Error(KVS_INVALID, "a key cannot be empty");
  if (key.size > KVS_KEY_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a key of {} bytes is past the limit of {}", key.size, KVS_KEY_BYTES_MAX);
  }
}

void check_counts(size_t keys, size_t namespaces) {
  if (namespaces == 0) throw Error(KVS_INVALID, "the request names no namespace");
  if (namespaces > KVS_RANKS_MAX) {
    throw Error(KVS_LIMIT, "{} namespaces are past the limit of {} a request", namespaces, KVS_RANKS_MAX);
  }
  if (keys > KVS_KEYS_MAX) throw Error(KVS_LIMIT, "{} keys are past the limit of {} a request", keys, KVS_KEYS_MAX);
  if (keys * namespaces > KVS_OBJECTS_MAX) {
    throw Error(KVS_LIMIT, "{} keys in {} namespaces are past the limit of {} objects a request", keys, namespaces,
                KVS_OBJECTS_MAX);
  }
}

void check_keys(Keys keys, size_t namespaces) {
  check_counts(keys.size(), namespaces);
  for (const kvs_bytes key : keys) {
    if (key.size - 1 >= KVS_KEY_BYTES_MAX || key.data == nullptr) check_key(key);
  }
}

void check_query(const Request& request) {
  check_keys(request.keys, request.namespaces.size());
  for (size_t rank = 0; rank < request.namespaces.size(); ++rank) {
    check_namespace(as_view(request.namespaces[rank]), request.layout(rank));
  }
}

uint64_t negotiate(const Request& hello) {
  const uint64_t oldest = hello.oldest_version != 0 ? hello.oldest_version : hello.version;
  const uint64_t common = std::min(hello.version, kProtocolVersion);
  if (common < std::max(oldest, kOldestProtocolVersion)) {
    throw Error(KVS_VERSION_MISMATCH, "the caller speaks protocol versions {} to {}, and this sidecar {} to {}", oldest,
                hello.version, kOldestProtocolVersion, kProtocolVersion);
  }
  return common;
}

}  // namespace kvside

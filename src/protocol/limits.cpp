#include <kvside_sharing.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "protocol/messages.h"

namespace kvside {

const char* status_name(kvs_status status) {
  constexpr std::array kNames{"ok",          "running", "exists",          "not found",        "no room",   "timeout",
                              "invalid",     "limit",   "layout mismatch", "version mismatch", "stale",     "forked",
                              "peer failed", "corrupt", "system",          "no session",       "cancelled", "denied",
                              "full",        "declined"};
  static_assert(kNames.size() == kLastStatus + 1);
  return kNames.at(status);
}

const char* state_name(kvs_ticket_state state) {
  return std::array{"unknown", "waiting", "in flight", "discarded", "acknowledged", "expired", "dropped", "exception"}
      .at(state);
}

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

void check_name(std::string_view name, std::string_view what) {
  if (name.empty()) throw Error(KVS_INVALID, "{} needs a name", what);
  if (name.size() > KVS_KEY_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a name of {} bytes, for {}, is past the limit of {}", name.size(), what, KVS_KEY_BYTES_MAX);
  }
}

void check_retention_name(std::string_view name) {
  if (name.size() - 1 < KVS_RETENTION_NAME_BYTES_MAX) return;
  throw Error(name.empty() ? KVS_INVALID : KVS_LIMIT, "the name of a retention has 1 to {} bytes, not {}",
              KVS_RETENTION_NAME_BYTES_MAX, name.size());
}

void check_side(const Side& side, std::string_view what) {
  const std::array given{side.target != 0, !side.keys.empty(), !side.cache.empty(), !side.receive.empty()};
  if (std::ranges::count(given, true) != 1) {
    throw Error(KVS_INVALID, "{} must have exactly one of an id, keys, a cache and a receive", what);
  }
  if (side.target != 0 && !side.peer.empty()) throw Error(KVS_INVALID, "{} is at a peer, where no id is valid", what);
  if (side.target == 0) check_namespace(side.space, side.layout);
  check_keys(side.keys, 1);
  if (!side.cache.empty()) check_name(side.cache, "a cache");
  if (!side.receive.empty()) check_name(side.receive, "a receive");
  if (side.slices.size() % sizeof(kvs_slice) != 0) throw Error(KVS_INVALID, "the slices of {} are cut short", what);
  if (!side.blocks.empty() && side.slice_count() > 1 && side.slice_count() != side.blocks.size()) {
    throw Error(KVS_INVALID, "{} has {} slices for {} pieces", what, side.slice_count(), side.blocks.size());
  }
}

void check_peer_count(size_t peers) {
  if (peers > KVS_LINKS_MAX) throw Error(KVS_LIMIT, "{} peers are past the limit of {} links", peers, KVS_LINKS_MAX);
}

void check_ticket(const Request& request, const TicketInfo& info) {
  check_query(request);
  const auto within = [](size_t count, size_t most, std::string_view what) {
    if (count > most) throw Error(KVS_LIMIT, "a ticket with {} {} is past the limit of {}", count, what, most);
  };
  within(request.keys.size() * request.namespaces.size(), KVS_TICKET_OBJECTS_MAX, "objects");
  within(info.header.size(), KVS_HEADER_BYTES_MAX, "bytes of header");
  check_request_id(info.request);
  within(info.member.size(), kPlaceBytesMax, "bytes in its member's name");
  if (info.id == 0) throw Error(KVS_INVALID, "a ticket needs an id above 0");
  if (info.sequence > INT64_MAX) throw Error(KVS_LIMIT, "a sequence number is past the limit of {}", INT64_MAX);
  if (request.keys.empty() && info.header.empty()) throw Error(KVS_INVALID, "a ticket needs a key or a header");
}

void check_request_id(std::string_view id) {
  if (id.size() > KVS_KEY_BYTES_MAX) {
    throw Error(KVS_LIMIT, "a request id of {} bytes is past the limit of {}", id.size(), KVS_KEY_BYTES_MAX);
  }
}

void check_route_count(size_t routes) {
  if (routes > KVS_ROUTES_MAX) {
    throw Error(KVS_LIMIT, "{} routes or members are past the limit of {}", routes, KVS_ROUTES_MAX);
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

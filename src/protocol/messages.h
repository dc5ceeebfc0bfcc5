// The requests and replies of docs/protocol.md, which changes together with this file.
//
// Each is one flat msgpack map. A field that is absent has its zero value, and one that is unknown is skipped.
// The views of a decoded message point into its frame.
#pragma once

#include <kvside_handoff.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace kvside {

constexpr uint64_t kProtocolVersion = 1;
constexpr uint64_t kOldestProtocolVersion = 1;
constexpr size_t kMessageBytesMax = size_t{8} << 20U;
constexpr unsigned kNestingMax = 8;
constexpr uint64_t kTimeoutMsMax = uint64_t{24} * 3600 * 1000;

constexpr kvs_status kLastStatus = KVS_DECLINED;
// A status that only a later version knows is still a failure.
constexpr kvs_status to_status(uint64_t number) {
  return number <= kLastStatus ? static_cast<kvs_status>(number) : KVS_SYSTEM;
}
const char* status_name(kvs_status status);

// An outcome that only a later version knows is no success.
constexpr kvs_ticket_state to_ticket_state(uint64_t number) {
  return number <= KVS_TICKET_EXCEPTION ? static_cast<kvs_ticket_state>(number) : KVS_TICKET_DROPPED;
}
constexpr bool is_outcome(uint64_t state) { return state >= KVS_TICKET_DISCARDED; }
const char* state_name(kvs_ticket_state state);
// Far past any HOST:PORT/NAME.
constexpr size_t kPlaceBytesMax = 1024;

// How much of an unknown verb or topic an error repeats.
constexpr size_t kVerbBytesShown = 64;

// A kvs_side. It travels as a message of its own, inside one field, so that a sidecar can pass it on unchanged.
struct Side {
  [[nodiscard]] size_t slice_count() const { return slices.size() / sizeof(kvs_slice); }
  [[nodiscard]] kvs_slice slice(size_t piece) const {
    kvs_slice slice{};
    if (slice_count() == 1) piece = 0;
    if (piece < slice_count()) std::memcpy(&slice, slices.data() + piece * sizeof slice, sizeof slice);
    return slice;
  }

  std::string_view peer;
  uint64_t target = 0;
  std::string_view space;
  std::string_view layout;
  std::vector<kvs_bytes> keys;
  std::string_view cache;
  std::string_view receive;
  std::vector<uint64_t> blocks;
  std::string_view slices;  // Packed kvs_slice values.
  uint64_t first_layer = 0;
  uint64_t layer_count = 0;
};

// What a ticket says, besides its keys. It too travels inside one field.
struct TicketInfo {
  uint64_t id = 0;
  std::string_view request;
  std::string_view member;
  std::string_view header;
  std::string_view cause;
  uint64_t sequence = 0;
  uint64_t ttl_ms = 0;
  uint64_t deliveries = 0;
  std::vector<uint64_t> path;  // The ids of the queues that it came through.
};

struct Request {
  [[nodiscard]] std::string_view layout(size_t rank) const {
    return rank < layouts.size() ? as_view(layouts[rank]) : "";
  }

  std::string_view verb;
  uint64_t id = 0;
  uint64_t session = 0;
  std::vector<uint64_t> release;  // Holds to end first.

  uint64_t version = 0;
  uint64_t oldest_version = 0;
  uint64_t pid = 0;
  std::string_view name;
  std::string_view transport;

  std::vector<kvs_bytes> namespaces;
  std::vector<kvs_bytes> layouts;
  std::vector<kvs_bytes> keys;
  bool each = false;
  bool local = false;
  bool ram = false;
  bool peek = false;
  bool cut = false;  // The prompt has more keys than one lock can name.
  bool remote = false;
  uint64_t timeout_ms = 0;
  uint64_t data_bytes = 0;  // The most that a peer wants in the reply itself.

  std::string_view parent;
  bool unchained = false;
  bool optional = false;
  uint64_t near = 0;  // One more than the NUMA node on which the client wants room.
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> checksums;

  uint64_t target = 0;  // The id of a lease, reservation, cache or task.
  uint64_t owner = 0;
  std::vector<uint64_t> indices;
  uint64_t first = 0;
  uint64_t at_least = 0;
  std::string_view topic;

  std::string_view source;  // An encoded Side.
  std::string_view destination;
  std::vector<kvs_bytes> peers;
  std::string_view address;
  std::string_view role;
  bool force = false;
  bool streamed = false;
  uint64_t layers = 0;
  uint64_t tensors = 0;
  uint64_t blocks = 0;
  uint64_t block_bytes = 0;

  std::string_view queue;
  std::string_view ticket;  // An encoded TicketInfo.
  uint64_t wait_ms = 0;     // How long the answer may be put off.
  uint64_t flags = 0;
  uint64_t depth = 0;
  uint64_t deliveries = 0;
  std::vector<kvs_bytes> sources;
  std::vector<kvs_bytes> places;

  std::string_view order;         // A packed Order.
  std::vector<kvs_bytes> orders;  // For each namespace, the last that the sender has obeyed.

  uint64_t stream = 0;
  uint64_t sequence = 0;
  uint64_t value = 0;  // Of a quota or a time to live.
  bool pinned = false;
};

struct Reply {
  uint64_t id = 0;
  uint64_t status = KVS_OK;
  std::string_view error;
  uint64_t incarnation = 0;
  uint64_t arena_id = 0;
  uint64_t arena_bytes = 0;

  uint64_t version = 0;
  uint64_t ucx_port = 0;
  std::string_view software;  // The sidecar's release.
  std::string_view transport;
  std::vector<kvs_bytes> hosts;  // Where its streams are served.
  std::string_view proof;
  std::string_view secret;
  std::vector<uint64_t> namespace_ids;
  std::vector<kvs_bytes> layouts;

  std::vector<kvs_bytes> orders;  // As in a request, for `namespaces`.

  std::string_view extents;  // Packed Extent values.
  std::string_view ttls;     // For each extent, its time to live as a packed uint32_t.
  std::string_view data;     // The bytes of all the extents, if they are few.
  uint64_t count = 0;
  std::string_view found;
  uint64_t ranks = 0;
  bool each = false;
  bool declined = false;  // The misses of a reservation were not for want of room.
  uint64_t shortfall = KVS_OK;
  std::vector<uint64_t> statuses;
  std::vector<kvs_bytes> keys;
  uint64_t next = 0;
  std::string_view json;

  uint64_t items = 0;
  std::string_view cause;
  std::string_view role;
  uint64_t layers = 0;
  uint64_t tensors = 0;
  std::vector<uint64_t> sizes;

  std::string_view ticket;  // An encoded TicketInfo.
  std::vector<kvs_bytes> namespaces;
  uint64_t state = 0;  // A kvs_ticket_state.
  uint64_t queue_id = 0;
  uint64_t flags = 0;
  std::vector<uint64_t> tickets;

  uint64_t stream = 0;
  uint64_t sequence = 0;
  std::vector<kvs_bytes> changes;  // Each is an encoded Changes.
};

// Where an object is. All zero is a miss.
struct Extent {
  static constexpr uint32_t kPresent = 1, kPulled = 2, kWritable = 4, kFromDisk = 8, kFromObjectStore = 16;

  uint64_t offset;
  uint64_t size;
  uint32_t checksum;
  uint32_t flags;
};
static_assert(sizeof(Extent) == 24);

inline std::string_view pack_extents(std::span<const Extent> extents) {
  return {reinterpret_cast<const char*>(extents.data()), extents.size_bytes()};
}
inline size_t extent_count(std::string_view packed) { return packed.size() / sizeof(Extent); }
// Misses at the end are not sent.
inline Extent extent_at(std::string_view packed, size_t index) {
  Extent extent{};
  if (index < extent_count(packed)) std::memcpy(&extent, packed.data() + index * sizeof extent, sizeof extent);
  return extent;
}

// In seconds, or 0 for none.
inline uint32_t ttl_at(std::string_view packed, size_t index) {
  uint32_t ttl = 0;
  if (index < packed.size() / sizeof ttl) std::memcpy(&ttl, packed.data() + index * sizeof ttl, sizeof ttl);
  return ttl;
}

std::string encode(const Request& request);
std::string encode(const Reply& reply);
// For a reply with no `extents` of its own. Append that many packed extents to complete the frame; it has the capacity.
std::string encode_before_extents(const Reply& reply, size_t extents);
std::string encode(const Side& side);
std::string encode(const TicketInfo& info);
// These throw KVS_INVALID or KVS_LIMIT, and allocate nothing that the frame's own length does not justify.
void decode(std::string_view frame, Request& request);
void decode(std::string_view frame, Reply& reply);
void decode(std::string_view frame, Side& side);
void decode(std::string_view frame, TicketInfo& info);

// The limits on what a request names. Both ends check them, with the same words.
void check_namespace(std::string_view name, std::string_view layout);
void check_key(kvs_bytes key);
void check_counts(size_t keys, size_t namespaces);
void check_keys(Keys keys, size_t namespaces);
// The most keys that one request can name in so many namespaces.
constexpr size_t keys_max(size_t namespaces) {
  return std::min<size_t>(KVS_KEYS_MAX, KVS_OBJECTS_MAX / std::max<size_t>(namespaces, 1));
}
void check_query(const Request& request);
// Of a cache or a receive task.
void check_name(std::string_view name, std::string_view what);
void check_retention_name(std::string_view name);
void check_side(const Side& side, std::string_view what);
void check_peer_count(size_t peers);
void check_ticket(const Request& request, const TicketInfo& info);
void check_request_id(std::string_view id);
void check_route_count(size_t routes);
// Returns the version to speak with the sender of a hello.
uint64_t negotiate(const Request& hello);

}  // namespace kvside

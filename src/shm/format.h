// The on-memory format of the `records` file. docs/format.md describes it, and the two change together.
//
// Only the sidecar writes the file. A record is filled while its state says free, and then published by one store,
// so a kill at any instruction leaves each record whole or absent. The seals are against damage from outside.
#pragma once

#include <kvside.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <string_view>

namespace kvside {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

constexpr uint32_t kFormatVersion = 1;
constexpr std::array<char, 8> kRecordsMagic{'k', 'v', 's', 'i', 'd', 'e', 'R', '\0'};

constexpr uint32_t kNamespacesMax = 4096;
constexpr uint32_t kTenantRecordsMax = 256;
constexpr uint32_t kSessionsMax = 1024;
constexpr uint32_t kHoldRecordsMax = 1U << 18U;
constexpr uint32_t kEventsMax = 1U << 16U;
constexpr uint32_t kObjectsMax = 1U << 30U;
constexpr uint64_t kExtentAlignment = 64;

// The number of an object's record. Record 0 is never used, so zeroed memory means "none".
using Slot = uint32_t;
constexpr Slot kNoSlot = 0;

// Random, but for its low bits, which are the number of its record. A flush ends it; the name then gets a new one.
enum class NamespaceId : uint64_t {};
constexpr uint16_t namespace_slot(NamespaceId id) { return static_cast<uint64_t>(id) % kNamespacesMax; }

// The arena bytes that an object takes. An empty one takes some, so that it has an address of its own.
constexpr uint64_t extent_bytes(uint64_t size) {
  return size == 0 ? kExtentAlignment : (size + kExtentAlignment - 1) / kExtentAlignment * kExtentAlignment;
}

// The values differ in four bits or more, so that a flipped bit is damage and not another state.
enum class State : uint8_t {
  kFree = 0,
  kReserved = 0x33,  // Being written.
  kLive = 0x55,
  kRetiring = 0x66,  // Removed or flushed, but still referred to.
};

// A count in the header has its value in these low bits, and a hash of that above them.
constexpr unsigned kCountBits = 40;
constexpr uint64_t count_of(uint64_t packed) { return packed & ((uint64_t{1} << kCountBits) - 1); }

struct RecordsHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t seal;  // Of arena_id.
  uint64_t arena_id;
  uint64_t incarnation;  // Of the sidecar that last adopted the file; 0 once the file is discarded.
  // Each of these changes by one store, so it carries its own check: see pack_count().
  uint64_t arena_units;
  uint64_t namespace_count;  // How far each table has ever been backed by memory.
  uint64_t hold_count;
  uint64_t object_count;
  uint64_t tenant_count;
};

// It lies at kRunsOffset. All zeros are valid.
struct RunsRecord {
  uint64_t boot;     // A hash of the kernel's boot id, at the last start.
  uint64_t shrinks;  // It changes when the arena loses pages, which a client may have pinned.
  std::array<char, 48> spare;
  // A bit for the hash of each name from which a run with no disk tier has removed objects.
  std::array<uint64_t, 448> removed_names;
};

struct NamespaceRecord {
  State state;
  uint8_t unused;
  uint16_t name_size;
  uint32_t seal;  // Of id and the name.
  NamespaceId id;
  uint32_t layout_seal;
  uint16_t layout_size;  // Publishes the layout, which is set at most once.
  std::array<char, 42> spare;
  std::array<char, KVS_NAMESPACE_BYTES_MAX> name_bytes;
  std::array<char, KVS_LAYOUT_BYTES_MAX> layout_bytes;

  [[nodiscard]] std::string_view name() const { return {name_bytes.data(), name_size}; }
  [[nodiscard]] std::string_view layout() const { return {layout_bytes.data(), layout_size}; }
};

// The terms of the namespace that has this name, whether or not that has a record.
struct TenantRecord {
  static constexpr size_t kTerms = 3;

  State state;
  uint8_t unused;
  uint16_t name_size;
  uint32_t seal;                       // Of the name.
  std::array<uint64_t, kTerms> terms;  // Counts, as in the header.
  uint64_t weight;  // A count too. Anything else stands for 0, since release 0.1.0 does not write it.
  std::array<char, 24> spare;
  std::array<char, KVS_NAMESPACE_BYTES_MAX> name_bytes;

  [[nodiscard]] std::string_view name() const { return {name_bytes.data(), name_size}; }
};

// Only labels a session for the operator. Whether it lives, and what it holds, does not depend on this record.
struct SessionRecord {
  uint64_t id;  // Publishes the record; 0 is free.
  uint64_t opened_unix_ms;
  uint64_t pid;
  std::array<char, 64> name;  // Padded with NUL.
  std::array<char, 40> spare;
};

enum class HoldKind : uint8_t {
  kLease = 1,
  kReservation = 2,
  kCache = 3,
  kTask = 4,      // It ends with the sidecar, so it is never written.
  kConsumer = 5,  // A session's presence at the queue that has this id.
  kTicket = 6,    // This and the next have a note, and the sidecar itself as their owner.
  kQueue = 7,
};

// A cache is one object that stays reserved. Its key is the cache's name, and its size gives that of a block.
struct CacheLayout {
  [[nodiscard]] uint64_t pages() const { return uint64_t{blocks} * layers * tensors; }

  uint32_t blocks;
  uint16_t layers;
  uint16_t tensors;
};

// A hold is a list of these. Only the first is live and has a description; the rest belong to it through `next`.
struct HoldRecord {
  static constexpr uint32_t kEntries = 50;

  struct Description {
    uint64_t owner;
    uint64_t id;
    uint64_t created_unix_ms;
    uint32_t size;  // Entries in the whole list.
    uint16_t ranks;
    HoldKind kind;
    uint8_t unchained;  // Its keys are unrelated: a lease on each key by itself, or a batch with no parents.
    CacheLayout layout;
  };

  State state;
  std::array<uint8_t, 3> unused;
  uint32_t seal;  // Of the description and the note.
  Description description;
  uint32_t next;
  uint32_t note_size;                  // The note's bytes follow the entries, in their place.
  std::array<Slot, kEntries> entries;  // Each changes by one store.
};

// Something that became of a ticket. The table is a ring, in which an event lies at its serial.
struct EventRecord {
  uint64_t serial;
  uint64_t queue;
  uint64_t ticket;
  uint32_t state;  // A kvs_ticket_state.
  uint32_t seal;   // Of all before it. Publishes the record.
};

// What eviction and expiry want to remember across a restart. Any value is valid.
struct UseHistory {
  static constexpr unsigned kTtlShift = 40;

  // The time to live that came with a pulled copy, or 0.
  [[nodiscard]] uint32_t ttl_seconds() const { return traits >> kTtlShift; }

  uint64_t last_use;  // In requests.
  uint64_t traits;    // Below kTtlShift, the policy's own.
};

// A lookup of a key of up to 32 bytes reads only the first cache line.
struct ObjectRecord {
  static constexpr uint32_t kPinned = UINT32_MAX;

  State state;
  uint8_t key_size;
  uint16_t space;     // namespace_slot() of its namespace.
  uint32_t checksum;  // CRC32C of the payload, set at commit.
  uint32_t seal;      // Of the namespace's id, and of serial, offset, size and the key.
  uint32_t serial;    // Counts the uses of this slot.
  uint64_t offset;
  uint64_t size;
  std::array<char, KVS_KEY_BYTES_MAX> key_bytes;
  Slot parent;  // Set at commit. It counts only while that slot is live with parent_serial.
  uint32_t parent_serial;
  uint32_t chain;        // The same for all descendants of one root.
  uint32_t used_unix_s;  // kPinned; else 0, or the last use of an object with a tenant or a time to live.
  UseHistory use;

  [[nodiscard]] std::string_view key() const { return {key_bytes.data(), key_size}; }
};

static_assert(sizeof(RecordsHeader) == 72 && sizeof(TenantRecord) == 1088 && sizeof(NamespaceRecord) == 2112 &&
              sizeof(SessionRecord) == 128 && sizeof(HoldRecord) == 256 && sizeof(EventRecord) == 32 &&
              sizeof(ObjectRecord) == 128);

constexpr uint64_t kRunsOffset = 128;
constexpr uint64_t kSessionsOffset = 4096;
static_assert(kRunsOffset + sizeof(RunsRecord) <= kSessionsOffset);
constexpr uint64_t kNamespacesOffset = kSessionsOffset + kSessionsMax * sizeof(SessionRecord);
constexpr uint64_t kTenantsOffset = kNamespacesOffset + kNamespacesMax * sizeof(NamespaceRecord);
constexpr uint64_t kHoldsOffset = kTenantsOffset + kTenantRecordsMax * sizeof(TenantRecord);
constexpr uint64_t kEventsOffset = kHoldsOffset + kHoldRecordsMax * sizeof(HoldRecord);
constexpr uint64_t kObjectsOffset = kEventsOffset + kEventsMax * sizeof(EventRecord);

// One store that no other store moves across.
template <class T>
void publish(T& field, std::type_identity_t<T> value) {
  __atomic_store(&field, &value, __ATOMIC_RELEASE);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// Reads a field that another process publishes.
template <class T>
T observe(const T& field) {
  T value;
  __atomic_load(&field, &value, __ATOMIC_ACQUIRE);
  return value;
}

}  // namespace kvside

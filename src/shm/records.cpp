#include "shm/records.h"

#include "shm/hash.h"

namespace kvside {
namespace {

uint64_t unpack_count(uint64_t packed, uint64_t most) {
  const uint64_t value = count_of(packed);
  if (packed != pack_count(value) || value > most) throw Error(KVS_CORRUPT, "its header is damaged");
  return value;
}

uint32_t seal_of(uint64_t arena_id) { return hash_value(arena_id, 0); }

Mapping map_records(const Fd& file, uint32_t objects) {
  resize_file(file, std::max(file_size(file), kObjectsOffset + objects * sizeof(ObjectRecord)));
  return {file, Access::kWrite};
}

}  // namespace

uint64_t pack_count(uint64_t value) { return value | hash_value(value, 0) << kCountBits; }

void Records::format(const Fd& file, uint64_t arena_id, uint64_t arena_bytes) {
  const RecordsHeader header{.magic = kRecordsMagic,
                             .version = kFormatVersion,
                             .seal = seal_of(arena_id),
                             .arena_id = arena_id,
                             .arena_units = pack_count(arena_bytes / kExtentAlignment),
                             .namespace_count = pack_count(0),
                             .hold_count = pack_count(0),
                             .object_count = pack_count(0),
                             .tenant_count = pack_count(0)};
  resize_file(file, kObjectsOffset);
  if (!back_file(file, 0, kNamespacesOffset) || pwrite(file.get(), &header, sizeof header, 0) != sizeof header) {
    throw_errno("cannot write the records");
  }
}

Records::Summary Records::inspect(const Fd& file) {
  RecordsHeader header{};
  if (pread(file.get(), &header, sizeof header, 0) != sizeof header || header.magic != kRecordsMagic) {
    throw Error(KVS_CORRUPT, "its header is damaged");
  }
  if (header.version != kFormatVersion) {
    throw Error(KVS_VERSION_MISMATCH, "it has format version {}, and this kvside reads version {}", header.version,
                kFormatVersion);
  }
  if (header.seal != seal_of(header.arena_id)) throw Error(KVS_CORRUPT, "its header is damaged");
  const Summary summary{.arena_id = header.arena_id,
                        .arena_bytes = unpack_count(header.arena_units, UINT64_MAX) * kExtentAlignment,
                        .namespace_count = static_cast<uint32_t>(unpack_count(header.namespace_count, kNamespacesMax)),
                        .hold_count = static_cast<uint32_t>(unpack_count(header.hold_count, kHoldRecordsMax)),
                        .object_count = static_cast<uint32_t>(unpack_count(header.object_count, kObjectsMax + 1)),
                        .tenant_count = static_cast<uint32_t>(unpack_count(header.tenant_count, kTenantRecordsMax))};
  if (file_size(file) < kObjectsOffset + summary.object_count * sizeof(ObjectRecord)) {
    throw Error(KVS_CORRUPT, "its records are cut short");
  }
  return summary;
}

RunsRecord Records::runs_of(const Fd& file) {
  RunsRecord runs{};
  return pread(file.get(), &runs, sizeof runs, kRunsOffset) == sizeof runs ? runs : RunsRecord();
}

void Records::disown(const Fd& file) {
  constexpr uint64_t kNobody = 0;
  if (pwrite(file.get(), &kNobody, sizeof kNobody, offsetof(RecordsHeader, incarnation)) < 0) {
    throw_errno("cannot write the records");
  }
}

Records::Records(Fd file, uint64_t capacity, uint32_t max_objects, uint64_t incarnation)
    : file_(std::move(file)),
      found_(inspect(file_)),
      capacity_(capacity),
      max_objects_(max_objects),
      incarnation_(incarnation),
      mapping_(map_records(file_, max_objects + 1)),
      header_(*mapping_.at<RecordsHeader>(0)),
      namespaces(file_, mapping_, kNamespacesOffset, kNamespacesMax, header_.namespace_count, found_.namespace_count),
      tenants(file_, mapping_, kTenantsOffset, kTenantRecordsMax, header_.tenant_count, found_.tenant_count),
      holds(file_, mapping_, kHoldsOffset, kHoldRecordsMax, header_.hold_count, found_.hold_count),
      objects(file_, mapping_, kObjectsOffset, std::max(max_objects + 1, found_.object_count), header_.object_count,
              found_.object_count) {
  publish(header_.incarnation, incarnation);
  publish(header_.arena_units, pack_count(arena_bytes() / kExtentAlignment));
  mapping_.prefault(kObjectsOffset, found_.object_count * sizeof(ObjectRecord));
}

void Records::shrink(uint64_t arena_bytes) {
  publish(runs().shrinks, runs().shrinks + 1);
  publish(header_.arena_units, pack_count(arena_bytes / kExtentAlignment));
}

bool Records::reserve() const {
  constexpr size_t kNamespaces = 128, kTenants = 16, kHoldsLeast = 1024, kObjectsPerHoldRecord = 32;
  return namespaces.reserve(kNamespaces) && tenants.reserve(kTenants) &&
         holds.reserve(kHoldsLeast + max_objects_ / kObjectsPerHoldRecord) && objects.reserve(max_objects_ + 1);
}

std::span<EventRecord> Records::events() const {
  if (!back_file(file_, kEventsOffset, kObjectsOffset - kEventsOffset)) {
    throw Error(KVS_NO_ROOM, "the sidecar's file system has no room for the outcomes of tickets");
  }
  return {mapping_.at<EventRecord>(kEventsOffset), kEventsMax};
}

}  // namespace kvside

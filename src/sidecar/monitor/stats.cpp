#include "sidecar/monitor/stats.h"

#include <nlohmann/json.hpp>

#include "sidecar/monitor/node_parts.h"

namespace kvside {
namespace {

struct StatsSample {
  const NodeParts& node;
  const Peers* peers = node.peers;
  const Objects::Totals& totals = node.store.objects.totals();
  const PullCounters& pulls = node.fetches.counters;
  disk::Counters disk = node.fetches.disk != nullptr ? node.fetches.disk->counters() : disk::Counters();
  object_store::Counters shared =
      node.fetches.object_store != nullptr ? node.fetches.object_store->counters() : object_store::Counters();
  const ClusterIndex* directory = peers != nullptr && node.cluster->directory ? &*node.cluster->directory : nullptr;
  IndexPublisher::State index = directory != nullptr ? directory->state() : IndexPublisher::State{.trouble = ""};
};

struct Stat {
  Series series;                                       // It has no name if the field has no metric.
  nlohmann::ordered_json (*read)(const StatsSample&);  // Null if the report lacks the field.
};

// clang-format off
#define READ(value) []([[maybe_unused]] const StatsSample& s) -> nlohmann::ordered_json { return (value); }
const auto kStats = std::to_array<Stat>({
    {{"version"}, READ(KVSIDE_VERSION)},
    {{"pid"}, READ(getpid())},
    {{"incarnation"}, READ(hex_id(s.node.records.incarnation()))},
    {{"arena_id"}, READ(hex_id(s.node.records.arena_id()))},
    {{"uptime_ms", "uptime_seconds", "Time since the sidecar became ready."},
        READ((Clock::now() - s.node.started) / Millis(1))},
    {{"listen"}, READ(s.peers != nullptr ? s.peers->address() : "")},
    {{"transport"}, READ(s.peers != nullptr ? std::string(s.peers->engine.transport()) : "")},
    {{"devices"}, READ(s.peers != nullptr ? printable(s.peers->engine.settings().devices.text()) : "")},
    {{"ucx_port"}, READ(s.peers != nullptr ? s.peers->stream_port : 0)},
    {{"cluster_keys"}, READ(fingerprints_of(s.node.keys))},
    {{"role"}, READ(s.peers != nullptr ? s.peers->role.name : "")},
    {{"draining"}, READ(s.peers != nullptr && s.peers->role.is_draining)},
    {{"log_level"}, READ(kLevelNames.at(static_cast<size_t>(log_level.load())))},
    {{"objects", "objects", "Objects in the arena."}, READ(s.totals.objects)},
    {{"max_objects", "max_objects", "The number of objects at which it evicts."}, READ(s.node.records.max_objects())},
    {{"bytes_capacity", "capacity_bytes", "The size of the arena."}, READ(s.node.store.objects.capacity())},
    {{"bytes_used", "arena_bytes", "The arena's bytes by state. They add up to its size.", "state", "used"},
        READ(s.totals.bytes_used)},
    {{"bytes_reserved", "arena_bytes", "", "state", "reserved"}, READ(s.totals.bytes_reserved)},
    {{"bytes_retiring", "arena_bytes", "", "state", "retiring"}, READ(s.totals.bytes_retiring)},
    {{"bytes_free", "arena_bytes", "", "state", "free"}, READ(s.node.store.objects.bytes_free())},
    {{"bytes_held", "held_bytes", "Bytes that cannot be evicted now."}, READ(s.totals.bytes_held)},
    {{"holes", "holes", "The pieces that the free bytes are in."}, READ(s.node.store.objects.allocator().holes())},
    {{"bytes_largest_hole", "largest_hole_bytes", "The largest of those pieces, to within a sixteenth."},
        READ(s.node.store.objects.allocator().largest_hole())},
    {{"bytes_pinned", "pinned_bytes", "Bytes of pinned objects."}, READ(s.totals.bytes_pinned)},
    {{"bytes_retained", "retained_bytes", "Bytes that retentions keep from eviction."},
        READ(s.totals.bytes_retained)},
    {{"retentions", "retentions", "Retentions whose time is not up."}, READ(s.node.retentions.count())},
    {{"retention_refusals", "retention_refusals_total", "Keys that a bound kept a retention from protecting."},
        READ(s.node.retentions.refusals())},
    {{"sessions", "sessions", "Attached clients."}, READ(s.node.sessions.all().size())},
    {{"leases", "leases", "Read holds, of clients and of peers."}, READ(s.node.store.holds.counts().leases)},
    {{"reservations", "reservations", "Batches that are being written."},
        READ(s.node.store.holds.counts().reservations)},
    {{"caches", "caches", "Paged caches."}, READ(s.node.store.holds.counts().caches)},
    {{"tasks", "tasks", "Tasks that run."}, READ(s.node.jobs.size())},
    {{"tickets", "tickets", "Tickets in all queues."}, READ(s.node.manager.queues.ticket_count())},
    {{"requests", "requests_total", "Requests from this node."}, READ(s.node.server.requests())},
    {{"refusals", "refusals_total", "Requests from this node that got an error."}, READ(s.node.server.refusals())},
    {{"keys_asked", "keys_asked_total", "Keys that locks asked for."}, READ(s.node.counters.keys_asked)},
    {{"keys_hit"}, READ(s.node.counters.keys_hit + s.pulls.keys_hit)},
    {{"keys_hit_in_memory", "keys_hit_total", "Keys that locks got, by where they were.", "source", "memory"}, nullptr},
    {{"keys_pulled", "keys_hit_total", "", "source", "peer"}, READ(s.pulls.keys_pulled)},
    {{"keys_from_disk", "keys_hit_total", "", "source", "disk"}, READ(s.pulls.keys_from_disk)},
    {{"keys_from_object_store", "keys_hit_total", "", "source", "object_store"}, READ(s.pulls.keys_from_object_store)},
    {{"bytes_hit", "hit_bytes_total", "Bytes that locks found in the arena at once."}, READ(s.node.counters.bytes_hit)},
    {{"objects_stored", "stored_objects_total", "Objects that clients committed."}, READ(s.totals.objects_stored)},
    {{"bytes_stored", "stored_bytes_total", "Bytes that clients committed."}, READ(s.totals.bytes_stored)},
    {{"no_room", "no_room_total", "Reservations in which a key found no room."}, READ(s.node.counters.no_room)},
    {{"objects_declined", "declined_objects_total", "Objects of optional puts that were not worth their room."}, READ(s.totals.objects_declined)},
    {{"evictions", "evictions_total", "Objects evicted."}, READ(s.totals.evictions)},
    {{"bytes_evicted", "evicted_bytes_total", "Bytes evicted."}, READ(s.totals.bytes_evicted)},
    {{"bytes_moved", "moved_bytes_total", "Bytes moved within the arena to make room."}, READ(s.totals.bytes_moved)},
    {{"objects_stored_again", "stored_again_objects_total",
        "Objects that clients stored again after their eviction: misses that more memory would have served."},
        READ(s.node.store.objects.eviction().stored_again())},
    {{"bytes_spare", "spare_bytes", "Bytes of objects that a peer has too, which go first."},
        READ(s.node.store.objects.eviction().bytes_spare())},
    {{"bytes_spilled", "spilled_bytes_total", "Bytes of victims that peers took over."},
        READ(s.peers != nullptr ? s.node.cluster->spiller.bytes_spilled() : 0)},
    {{"expirations", "expirations_total", "Objects that outlasted their namespace's time to live."},
        READ(s.totals.expirations)},
    {{"bytes_pulled", "pulled_bytes_total", "Bytes from all peers."}, READ(s.pulls.bytes_pulled)},
    {{"bytes_served", "served_bytes_total", "Bytes to all peers."},
        READ(s.peers != nullptr ? s.peers->leases.bytes_served() : 0)},
    {{"shortfalls", "shortfalls_total", "Locks that may have missed something that a peer has."},
        READ(s.pulls.shortfalls)},
    {{"corrupt_pulls", "corrupt_pulls_total", "Pulled objects and transfers that failed their checksum."},
        READ(s.pulls.corrupt_pulls)},
    {{"corrupt_objects", "corrupt_objects_total", "Objects in the arena that failed their checksum, and were dropped."},
        READ(s.node.fetches.verifier.dropped())},
    {{"peers_asked", "peers_asked_total", "Lock requests that were sent to peers."}, READ(s.pulls.peers_asked)},
    {{"directory_state"}, READ(s.directory != nullptr ? (s.index.is_up ? "up" : "away") : "")},
    {{"directory_trouble"}, READ(s.index.trouble)},
    {{"directory_members", "directory_members", "The nodes last seen in the directory."},
        READ(s.index.members->size())},
    {{"directory_backlog", "directory_backlog", "About how many hints are still to be sent to the directory."},
        READ(s.index.backlog)},
    {{"directory_updates", "directory_updates_total", "Hints that were sent to the directory."}, READ(s.index.updates)},
    {{"directory_searches", "directory_searches_total", "Misses that asked the directory."},
        READ(s.directory != nullptr ? s.directory->searches() : 0)},
    {{"directory_finds", "directory_finds_total", "Misses for which the directory named a peer."},
        READ(s.directory != nullptr ? s.directory->finds() : 0)},
    {{"auth_refusals", "auth_refusals_total", "Callers that were refused for lack of the cluster key."},
        READ(s.peers != nullptr && s.peers->auth ? s.peers->auth->refusals.count() : 0)},
    {{"peer_limit_refusals", "peer_limit_refusals_total", "Requests of peers that were refused or cut at their limit."},
        READ(s.peers != nullptr ? s.peers->limits.refusals.count() : 0)},
    {{"disk_objects", "disk_objects", "Objects on the disk."}, READ(s.disk.objects)},
    {{"disk_bytes_capacity", "disk_capacity_bytes", "The most that the disk tier takes now, or 0 if there is none."},
        READ(s.disk.bytes_capacity)},
    {{"disk_bytes_used", "disk_used_bytes", "The size of the disk tier's files."}, READ(s.disk.bytes_used)},
    {{"disk_backlog", "disk_backlog", "Objects that are still to be written."}, READ(s.disk.backlog)},
    {{"disk_bytes_read", "disk_read_bytes_total", "Bytes of objects read back."}, READ(s.disk.bytes_read)},
    {{"disk_bytes_written", "disk_written_bytes_total", "Bytes of objects written."}, READ(s.disk.bytes_written)},
    {{"disk_writes_dropped", "disk_writes_dropped_total", "Objects that were evicted unwritten."},
        READ(s.disk.writes_dropped)},
    {{"disk_writes_declined", "disk_writes_declined_total", "Times that an object was not worth the budget of writes."},
        READ(s.disk.writes_declined)},
    {{"disk_bytes_budget", "disk_budget_bytes", "What the drives' budgets of writes have left."},
        READ(s.disk.budget_left)},
    {{"disk_drives_lost", "disk_drives_lost", "Drives that have failed, and that the tier goes on without."},
        READ(s.disk.drives_lost)},
    {{"disk_damaged", "disk_damaged_total", "Records and objects on the disk that failed their check."},
        READ(s.disk.damaged)},
    {{"disk_errors", "disk_errors_total", "Batches of reads or writes that failed."}, READ(s.disk.errors)},
    {{"object_store_state"}, READ(s.shared.state)},
    {{"object_store_trouble"}, READ(s.shared.trouble)},
    {{"object_store_objects", "object_store_objects", "Objects in the object store that this node can read."},
        READ(s.shared.objects)},
    {{"object_store_bytes_capacity", "object_store_capacity_bytes", "The size of the object store, or 0 if there is none."},
        READ(s.shared.bytes_capacity)},
    {{"object_store_bytes_used", "object_store_used_bytes", "The size of all nodes' files there."},
        READ(s.shared.bytes_used)},
    {{"object_store_backlog", "object_store_backlog", "Objects that are still to be written there."},
        READ(s.shared.backlog)},
    {{"object_store_requests", "object_store_requests_total", "Requests to the object store, with their retries."},
        READ(s.shared.requests)},
    {{"object_store_bytes_read", "object_store_read_bytes_total", "Bytes of objects read from there."},
        READ(s.shared.bytes_read)},
    {{"object_store_bytes_written", "object_store_written_bytes_total", "Bytes of objects written there."},
        READ(s.shared.bytes_written)},
    {{"object_store_writes_dropped", "object_store_writes_dropped_total", "Objects that were evicted unwritten, or too large."},
        READ(s.shared.writes_dropped)},
    {{"object_store_damaged", "object_store_damaged_total", "Files and objects there that failed their check."},
        READ(s.shared.damaged)},
    {{"object_store_errors", "object_store_errors_total", "Requests to the object store that failed for good."},
        READ(s.shared.errors)},
    {{"damaged_records", "damaged_records", "Records that were dropped at start-up."}, READ(s.node.records.damaged)},
    {{"log_lines_dropped", "log_lines_dropped_total", "Log lines that the rate limit held back."},
        READ(log_lines_dropped.load())},
});
#undef READ
// clang-format on

}  // namespace

nlohmann::ordered_json stats_of(const NodeParts& node) {
  const StatsSample sample{node};
  nlohmann::ordered_json report;
  for (const auto& [series, read] : kStats) {
    if (read != nullptr) report[std::string(series.field)] = read(sample);
  }
  return report;
}

std::vector<Series> stats_series() {
  std::vector<Series> all;
  for (const Stat& stat : kStats) {
    if (!stat.series.name.empty()) all.push_back(stat.series);
  }
  return all;
}

std::string hex_id(uint64_t id) { return fmt::format("{:016x}", id); }

}  // namespace kvside

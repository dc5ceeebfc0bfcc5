#include "sidecar/monitor/metrics.h"

#include <prometheus/text_serializer.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <span>

namespace kvside {
namespace {

using Report = nlohmann::json;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

// One field of a report. A name that ends in "_total" is a counter, and any other a gauge. A field that ends in "_ms"
// becomes seconds. Fields that share a name differ in a label, and only the first has the help.
struct Series {
  std::string_view field, name;
  const char* help = "";
  const char *label = nullptr, *label_value = nullptr;
};

// clang-format off
constexpr auto kStatsSeries = std::to_array<Series>({
    {"uptime_ms", "uptime_seconds", "Time since the sidecar became ready."},
    {"objects", "objects", "Objects in the arena."},
    {"max_objects", "max_objects", "The number of objects at which it evicts."},
    {"bytes_capacity", "capacity_bytes", "The size of the arena."},
    {"bytes_used", "arena_bytes", "The arena's bytes by state. They add up to its size.", "state", "used"},
    {"bytes_reserved", "arena_bytes", "", "state", "reserved"},
    {"bytes_retiring", "arena_bytes", "", "state", "retiring"},
    {"bytes_free", "arena_bytes", "", "state", "free"},
    {"bytes_held", "held_bytes", "Bytes that cannot be evicted now."},
    {"bytes_pinned", "pinned_bytes", "Bytes of pinned objects."},
    {"holes", "holes", "The pieces that the free bytes are in."},
    {"bytes_largest_hole", "largest_hole_bytes", "The largest of those pieces, to within a sixteenth."},
    {"sessions", "sessions", "Attached clients."},
    {"leases", "leases", "Read holds, of clients and of peers."},
    {"reservations", "reservations", "Batches that are being written."},
    {"caches", "caches", "Paged caches."},
    {"tasks", "tasks", "Tasks that run."},
    {"tickets", "tickets", "Tickets in all queues."},
    {"requests", "requests_total", "Requests from this node."},
    {"refusals", "refusals_total", "Requests from this node that got an error."},
    {"keys_asked", "keys_asked_total", "Keys that locks asked for."},
    {"keys_hit_in_memory", "keys_hit_total", "Keys that locks got, by where they were.", "source", "memory"},
    {"keys_pulled", "keys_hit_total", "", "source", "peer"},
    {"keys_from_disk", "keys_hit_total", "", "source", "disk"},
    {"bytes_hit", "hit_bytes_total", "Bytes that locks found in the arena at once."},
    {"objects_stored", "stored_objects_total", "Objects that clients committed."},
    {"bytes_stored", "stored_bytes_total", "Bytes that clients committed."},
    {"no_room", "no_room_total", "Reservations in which a key found no room."},
    {"evictions", "evictions_total", "Objects evicted."},
    {"bytes_evicted", "evicted_bytes_total", "Bytes evicted."},
    {"expirations", "expirations_total", "Objects that outlasted their namespace's time to live."},
    {"bytes_pulled", "pulled_bytes_total", "Bytes from all peers."},
    {"bytes_served", "served_bytes_total", "Bytes to all peers."},
    {"shortfalls", "shortfalls_total", "Locks that may have missed something that a peer has."},
    {"corrupt_pulls", "corrupt_pulls_total", "Pulled objects and transfers that failed their checksum."},
    {"corrupt_objects", "corrupt_objects_total", "Objects in the arena that failed their checksum, and were dropped."},
    {"peers_asked", "peers_asked_total", "Lock requests that were sent to peers."},
    {"directory_members", "directory_members", "The nodes last seen in the directory."},
    {"directory_backlog", "directory_backlog", "About how many hints are still to be sent to the directory."},
    {"directory_updates", "directory_updates_total", "Hints that were sent to the directory."},
    {"directory_searches", "directory_searches_total", "Misses that asked the directory."},
    {"directory_finds", "directory_finds_total", "Misses for which the directory named a peer."},
    {"disk_objects", "disk_objects", "Objects on the disk."},
    {"disk_bytes_capacity", "disk_capacity_bytes", "The most that the disk tier takes now, or 0 if there is none."},
    {"disk_bytes_used", "disk_used_bytes", "The size of the disk tier's files."},
    {"disk_backlog", "disk_backlog", "Objects that are still to be written."},
    {"disk_bytes_read", "disk_read_bytes_total", "Bytes of objects read back."},
    {"disk_bytes_written", "disk_written_bytes_total", "Bytes of objects written."},
    {"disk_writes_dropped", "disk_writes_dropped_total", "Objects that were evicted unwritten."},
    {"disk_damaged", "disk_damaged_total", "Records and objects on the disk that failed their check."},
    {"disk_errors", "disk_errors_total", "Batches of reads or writes that failed."},
    {"auth_refusals", "auth_refusals_total", "Callers that were refused for lack of the cluster key."},
    {"peer_limit_refusals", "peer_limit_refusals_total", "Requests of peers that were refused or cut at their limit."},
    {"damaged_records", "damaged_records", "Records that were dropped at start-up."},
    {"log_lines_dropped", "log_lines_dropped_total", "Log lines that the rate limit held back."},
});

constexpr auto kNamespaceSeries = std::to_array<Series>({
    {"objects", "namespace_objects", "A namespace's objects."},
    {"bytes_used", "namespace_bytes", "A namespace's bytes."},
    {"bytes_pinned", "namespace_pinned_bytes", "A namespace's pinned bytes."},
    {"bytes_quota", "namespace_quota_bytes", "A namespace's quota, or 0 if it has none."},
});

constexpr auto kQueueSeries = std::to_array<Series>({
    {"depth", "queue_depth", "The most tickets that a queue takes."},
    {"waiting", "queue_tickets", "A queue's tickets by state.", "state", "waiting"},
    {"in_flight", "queue_tickets", "", "state", "in_flight"},
    {"passed_on", "queue_tickets", "", "state", "passed_on"},
    {"consumers", "queue_consumers", "Sessions that take from a queue."},
    {"oldest_ms", "queue_oldest_seconds", "The age of a queue's oldest ticket."},
    {"sent", "queue_sent_total", "Tickets that a queue took."},
    {"refused", "queue_refused_total", "Tickets that a queue refused."},
    {"redeliveries", "queue_redeliveries_total", "Tickets that were delivered again."},
    {"acknowledged", "queue_outcomes_total", "What became of a queue's tickets.", "outcome", "acknowledged"},
    {"discarded", "queue_outcomes_total", "", "outcome", "discarded"},
    {"expired", "queue_outcomes_total", "", "outcome", "expired"},
    {"dropped", "queue_outcomes_total", "", "outcome", "dropped"},
    {"exceptions", "queue_outcomes_total", "", "outcome", "exception"},
});

constexpr auto kPeerSeries = std::to_array<Series>({
    {"bytes_pulled", "peer_pulled_bytes_total", "Bytes from a peer, by the transport that they took."},
    {"bytes_served", "peer_served_bytes_total", "Bytes to a peer, by the transport that they took."},
});
// clang-format on

// Clients make namespaces and queues at will, so only this many of each get series.
constexpr size_t kRowsWithSeriesMax = 100;

class Families {
 public:
  prometheus::ClientMetric& add(std::string_view name, const char* help, MetricType type, Labels labels) {
    const std::string whole = "kvside_" + std::string(name);
    auto family = std::ranges::find(all_, whole, &prometheus::MetricFamily::name);
    if (family == all_.end()) family = all_.insert(family, {whole, help, type});
    return family->metric.emplace_back(prometheus::ClientMetric{.label = std::move(labels)});
  }

  void add_value(std::string_view name, const char* help, Labels labels, double value) {
    auto& metric =
        add(name, help, name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge, std::move(labels));
    metric.counter.value = metric.gauge.value = value;
  }

  void add_row(std::span<const Series> table, const Report& row, const Labels& common) {
    for (const Series& series : table) {
      Labels labels = common;
      if (series.label != nullptr) labels.push_back({series.label, series.label_value});
      add_value(series.name, series.help, std::move(labels),
                row.at(series.field).get<double>() / (series.field.ends_with("_ms") ? 1000 : 1));
    }
  }

  [[nodiscard]] std::string text() const { return prometheus::TextSerializer().Serialize(all_); }

 private:
  std::vector<prometheus::MetricFamily> all_;
};

void add_stats(Families& families, Report stats) {
  families.add_value(
      "info", "Always 1. The labels describe the sidecar.",
      {{"version", stats.at("version")}, {"transport", stats.at("transport")}, {"role", stats.at("role")}}, 1);
  families.add_value("draining", "1 while the sidecar refuses new work.", {}, stats.at("draining") == true ? 1 : 0);
  if (const std::string state = stats.at("directory_state"); !state.empty()) {
    families.add_value("directory_up", "1 while the directory answers.", {}, state == "up" ? 1 : 0);
  }
  const auto count = [&](const char* field) { return stats.at(field).get<uint64_t>(); };
  stats["keys_hit_in_memory"] = count("keys_hit") - count("keys_pulled") - count("keys_from_disk");
  families.add_row(kStatsSeries, stats, {});
}

// The rows with the most of `weight`, each with its name as `label`.
void add_heaviest(Families& families, std::span<const Series> table, Report rows, const char* label,
                  const char* weight) {
  std::stable_sort(rows.begin(), rows.end(),
                   [&](const Report& a, const Report& b) { return a.at(weight) > b.at(weight); });
  const size_t shown = std::min(rows.size(), kRowsWithSeriesMax);
  for (size_t row = 0; row < shown; ++row) families.add_row(table, rows[row], {{label, rows[row].at("name")}});
  families.add_value("unlisted", "Namespaces or queues that have no series, since there are too many.",
                     {{"kind", label}}, static_cast<double>(rows.size() - shown));
}

// `own` is the best transport that this node has.
void add_peers(Families& families, const Report& rows, const std::string& own) {
  for (Report row : rows) {
    // A link that drains may have a successor with the same address.
    if (row.at("state") == "self" || row.at("use") == "draining") continue;
    const prometheus::ClientMetric::Label peer{"peer", row.at("address")};
    families.add_value("peer_up", "1 while the link to a peer is up.", {peer}, row.at("state") == "up" ? 1 : 0);
    Report over_rdma;
    for (const Series& series : kPeerSeries) {
      const uint64_t bytes = over_rdma[series.field] = row.at(std::string(series.field) + "_rdma");
      row[series.field] = row.at(series.field).get<uint64_t>() - bytes;
    }
    if (own == "rdma") families.add_row(kPeerSeries, over_rdma, {peer, {"transport", own}});
    families.add_row(kPeerSeries, row, {peer, {"transport", own == "rdma" ? "tcp" : own}});
  }
}

void add_latencies(Families& families, const Report& rows) {
  for (const Report& row : rows) {
    auto& metric = row.at("kind") == "request"
                       ? families.add("request_duration_seconds", "The time that the loop spent on a request.",
                                      MetricType::Histogram, {{"verb", row.at("name")}})
                       : families.add("task_duration_seconds", "The time from a task's start to its end.",
                                      MetricType::Histogram, {{"kind", row.at("name")}});
    auto& [count, seconds, buckets] = metric.histogram;
    for (const uint64_t more : row.at("buckets")) {
      buckets.push_back({count += more, std::ldexp(1e-6, static_cast<int>(buckets.size()))});
    }
    buckets.back().upper_bound = INFINITY;
    seconds = row.at("total_us").get<double>() / 1e6;
  }
}

}  // namespace

std::string make_metrics(const std::function<nlohmann::json(std::string_view topic)>& report) {
  const auto rows = [&](const char* topic) -> Report { return report(topic).at(topic); };
  const Report stats = report("stats");
  Families families;
  add_stats(families, stats);
  add_latencies(families, rows("latencies"));
  add_peers(families, rows("peers"), stats.at("transport"));
  add_heaviest(families, kNamespaceSeries, rows("namespaces"), "namespace", "bytes_used");
  add_heaviest(families, kQueueSeries, rows("queues"), "queue", "waiting");
  return families.text();
}

bool has_metric(std::string_view field) {
  return field == "keys_hit" || std::ranges::count(kStatsSeries, field, &Series::field) != 0;
}

}  // namespace kvside

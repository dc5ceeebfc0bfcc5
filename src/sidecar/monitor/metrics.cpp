#include "sidecar/monitor/metrics.h"

#include <prometheus/text_serializer.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <span>

#include "sidecar/monitor/stats.h"

namespace kvside {
namespace {

using Report = nlohmann::json;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

// clang-format off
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
    families.add_value("directory_up", "1 while the directory takes updates.", {}, state == "up" ? 1 : 0);
  }
  const auto count = [&](const char* field) { return stats.at(field).get<uint64_t>(); };
  stats["keys_hit_in_memory"] =
      count("keys_hit") - count("keys_pulled") - count("keys_from_disk") - count("keys_from_object_store");
  families.add_row(stats_series(), stats, {});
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
    if (own == "rdma" || own == "ucx") families.add_row(kPeerSeries, over_rdma, {peer, {"transport", own}});
    if (own != "ucx") families.add_row(kPeerSeries, row, {peer, {"transport", own == "rdma" ? "tcp" : own}});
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
  return field == "keys_hit" || std::ranges::count(stats_series(), field, &Series::field) != 0;
}

}  // namespace kvside

#include "curve.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "baselines.h"
#include "kvctl/replay/trace_file.h"
#include "simulated_cluster.h"

namespace kvside::bench {
namespace {

struct CurveSeries {
  const char* name;
  const char* colour;
  const char* dashes;
  size_t (*hits)(const Requests& requests, size_t capacity_blocks, size_t nodes);
};

template <EvictionPolicy kPolicy>
size_t simulated_hits(const Requests& requests, size_t capacity_blocks, size_t nodes) {
  // Only a node with no peers declines puts.
  if (nodes == 1) return SimulatedCache(capacity_blocks, kPolicy).serve_all(requests.chains);
  return SimulatedCluster(nodes, capacity_blocks / nodes, kPolicy).serve_all(requests, nodes).hits;
}

template <auto kHits>
size_t hits_on_one_node(const Requests& requests, size_t capacity_blocks, size_t /*nodes*/) {
  return kHits(requests, capacity_blocks);
}

constexpr std::array<CurveSeries, 4> kCurveSeries{
    {{"learned", "#0072b2", "none", simulated_hits<EvictionPolicy::kLearned>},
     {"lru", "#d55e00", "8 4", simulated_hits<EvictionPolicy::kLru>},
     {"arc", "#009e73", "8 3 2 3", hits_on_one_node<arc_hits>},
     {"belady", "#666666", "2 3", hits_on_one_node<belady_hits>}}};

struct CurvePoint {
  size_t capacity_blocks;
  std::array<double, kCurveSeries.size()> hit_ratios;
};

// Doublings, through 1,000, that end at the first to hold the whole trace.
std::vector<size_t> curve_capacities(size_t distinct_blocks) {
  constexpr size_t kPointsMax = 10;
  std::vector<size_t> capacities{1};
  while (capacities.back() < distinct_blocks) {
    capacities.push_back(capacities.back() == 64 ? 125 : 2 * capacities.back());
  }
  if (capacities.size() > kPointsMax) capacities.erase(capacities.begin(), capacities.end() - kPointsMax);
  return capacities;
}

void print_curve_table(const std::vector<CurvePoint>& points) {
  fmt::print("capacity_blocks");
  for (const CurveSeries& series : kCurveSeries) fmt::print("{:>9}", series.name);
  for (const CurvePoint& point : points) {
    fmt::print("\n{:15}", point.capacity_blocks);
    for (const double ratio : point.hit_ratios) fmt::print("{:9.3f}", ratio);
  }
  fmt::print("\n");
}

void print_curve_json(const Requests& requests, const std::vector<CurvePoint>& points) {
  nlohmann::ordered_json report{
      {"requests", requests.chains.size()}, {"blocks", requests.blocks}, {"distinct_blocks", requests.distinct_blocks}};
  for (const CurvePoint& point : points) {
    auto& row = report["curve"].emplace_back();
    row["capacity_blocks"] = point.capacity_blocks;
    for (size_t i = 0; i < kCurveSeries.size(); ++i) row[kCurveSeries[i].name] = point.hit_ratios[i];
  }
  fmt::print("{}\n", report.dump());
}

std::string draw_curve(const std::vector<CurvePoint>& points) {
  constexpr double kLeft = 64, kRight = 680, kTop = 44, kBottom = 364;
  const int tenths = std::max(1, static_cast<int>(std::ceil(10 * std::ranges::max(points.back().hit_ratios))));
  const auto x_of = [&](size_t point) {
    return std::lerp(kLeft, kRight, static_cast<double>(point) / std::max(1.0, static_cast<double>(points.size() - 1)));
  };
  const auto y_of = [&](double ratio) { return std::lerp(kBottom, kTop, 10 * ratio / tenths); };

  std::string svg =
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 420" font-family="sans-serif" font-size="13">
<title>Hit ratio against capacity</title>
<rect width="720" height="420" fill="white"/>
)";
  const auto label = [&](double x, double y, const char* anchor, const std::string& text) {
    svg += fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y, anchor, text);
  };
  const auto line = [&](const std::string& corners, const char* colour, const char* dashes, int width) {
    svg += fmt::format("<polyline points='{}' fill='none' stroke='{}' stroke-dasharray='{}' stroke-width='{}'/>\n",
                       corners, colour, dashes, width);
  };
  const auto corner = [](double x, double y) { return fmt::format("{:.1f},{:.1f} ", x, y); };

  label(16, 24, "start", "Hit ratio");
  label((kLeft + kRight) / 2, kBottom + 44, "middle", "Capacity in blocks");
  for (int tenth = 0; tenth <= tenths; ++tenth) {
    const double y = y_of(tenth / 10.0);
    line(corner(kLeft, y) + corner(kRight, y), "#dddddd", "none", 1);
    label(kLeft - 8, y + 4, "end", fmt::format("{:.1f}", tenth / 10.0));
  }
  for (size_t p = 0; p < points.size(); ++p) {
    label(x_of(p), kBottom + 20, "middle", std::to_string(points[p].capacity_blocks));
  }
  for (size_t i = 0; i < kCurveSeries.size(); ++i) {
    const CurveSeries& series = kCurveSeries[i];
    std::string corners;
    for (size_t p = 0; p < points.size(); ++p) corners += corner(x_of(p), y_of(points[p].hit_ratios[i]));
    line(corners, series.colour, series.dashes, 2);
    const double legend_x = 200 + 120 * static_cast<double>(i);
    line(corner(legend_x, 20) + corner(legend_x + 32, 20), series.colour, series.dashes, 2);
    label(legend_x + 38, 24, "start", series.name);
  }
  return svg + "</svg>\n";
}

}  // namespace

void run_curve(const CurveOptions& options, bool json) {
  std::vector<size_t> sessions;
  Requests requests(kvctl::read_trace(options.trace, options.route == "session" ? &sessions : nullptr));
  if (!sessions.empty()) requests.routes = sessions;
  if (requests.blocks == 0) throw Error(KVS_INVALID, "the trace has no blocks, so it has no hit ratio");

  std::vector<CurvePoint> points;
  for (const size_t capacity : curve_capacities(std::max(requests.distinct_blocks, options.nodes))) {
    if (capacity < options.nodes) continue;
    CurvePoint& point = points.emplace_back(CurvePoint{.capacity_blocks = capacity});
    std::ranges::transform(kCurveSeries, point.hit_ratios.begin(), [&](const CurveSeries& series) {
      return static_cast<double>(series.hits(requests, capacity, options.nodes)) / static_cast<double>(requests.blocks);
    });
  }

  if (!options.plot.empty()) {
    std::ofstream plot(options.plot);
    if (!(plot << draw_curve(points) << std::flush)) {
      throw Error(KVS_INVALID, "cannot write {}: {}", options.plot, std::generic_category().message(errno));
    }
  }
  if (json) {
    print_curve_json(requests, points);
  } else {
    print_curve_table(points);
  }
}

}  // namespace kvside::bench

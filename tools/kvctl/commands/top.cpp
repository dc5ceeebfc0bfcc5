// kvctl top: the reports, again and again, with their counters as rates.
#include <sys/ioctl.h>

#include <iostream>
#include <sstream>
#include <thread>

#include "base/posix.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/commands/reports.h"

namespace kvctl {
namespace {

using kvside::format_size;

constexpr size_t kTopRows = 5, kBarCells = 40;
constexpr std::array kTopTables{"peers", "queues", "holders", "namespaces"};

// The reports at one moment, with each list as it is.
Json take_sample(const Connection& connection) {
  Json sample{{"stats", report_of(connection, "stats")}};
  for (const char* topic : {"peers", "queues", "sessions", "namespaces"}) {
    sample[topic] = report_of(connection, topic).at(topic);
  }
  return sample;
}

// What has happened between two samples. With no earlier one, that is all since the sidecar's start.
class Interval {
 public:
  Interval(const Json& before, const Json& now) : now_(now) {
    if (!before.is_null() && before["stats"]["incarnation"] == now["stats"]["incarnation"]) before_ = before;
    seconds_ = static_cast<double>(std::max<uint64_t>(grown("uptime_ms"), 1)) / 1000;
  }

  [[nodiscard]] Json summary() const {
    Json summary{{"seconds", seconds_}};
    for (const char* field : {"bytes_capacity", "bytes_used", "bytes_reserved", "bytes_retiring", "bytes_held",
                              "objects", "sessions", "leases", "tasks"}) {
      summary[field] = now_["stats"].at(field);
    }
    const auto asked = static_cast<double>(std::max<uint64_t>(grown("keys_asked"), 1));
    summary["hit_ratio"] = static_cast<double>(grown("keys_hit")) / asked;
    summary["peer_hit_ratio"] = static_cast<double>(grown("keys_pulled")) / asked;
    for (const std::string field : {"requests", "keys_asked", "evictions", "no_room", "bytes_hit", "bytes_stored",
                                    "bytes_pulled", "bytes_served"}) {
      summary[field + "_per_s"] = rate(grown(field));
    }
    return summary;
  }

  // The rows with the most of `weight`, cut to these fields and the rates of these counters. The first field names a
  // row.
  [[nodiscard]] Json table(const char* topic, const char* weight, const std::vector<std::string>& fields,
                           const std::vector<std::string>& counters) const {
    std::map<Json, Json> earlier;
    for (const Json& row : before_.value(topic, Json::array())) earlier[row.at(fields[0])] = row;
    Json rows = Json::array();
    for (const Json& row : now_.at(topic)) {
      Json& shown = rows.emplace_back();
      for (const std::string& field : fields) shown[field] = row.at(field);
      for (const std::string& field : counters) {
        shown[field + "_per_s"] = rate(growth(earlier[row.at(fields[0])], row, field));
      }
    }
    std::stable_sort(rows.begin(), rows.end(),
                     [&](const Json& a, const Json& b) { return a.at(weight) > b.at(weight); });
    if (rows.size() > kTopRows) rows.erase(rows.begin() + kTopRows, rows.end());
    return rows;
  }

 private:
  // A link or queue that was made anew counts from 0 again.
  static uint64_t growth(const Json& before, const Json& now, const std::string& field) {
    const uint64_t was = before.contains(field) ? before[field].get<uint64_t>() : 0, is = now.at(field);
    return is >= was ? is - was : is;
  }
  [[nodiscard]] uint64_t grown(const std::string& field) const {
    return growth(before_.value("stats", Json()), now_["stats"], field);
  }
  [[nodiscard]] uint64_t rate(uint64_t count) const { return std::llround(static_cast<double>(count) / seconds_); }

  Json before_ = Json::object();
  const Json& now_;
  double seconds_ = 0;
};

Json make_view(const Interval& interval) {
  Json view = interval.summary();
  view["peers"] = interval.table("peers", "bytes_pulled_per_s", {"address", "state", "transport"},
                                 {"bytes_pulled", "bytes_served"});
  view["queues"] = interval.table("queues", "waiting", {"name", "waiting", "in_flight", "depth", "oldest_ms"},
                                  {"sent", "acknowledged"});
  Json holders = interval.table("sessions", "bytes_held", {"name", "pid", "bytes_held", "leases", "reservations"}, {});
  holders.erase(std::find_if(holders.begin(), holders.end(), [](const Json& row) { return row["bytes_held"] == 0; }),
                holders.end());
  view["holders"] = holders;
  view["namespaces"] = interval.table("namespaces", "bytes_used", {"name", "objects", "bytes_used"}, {});
  return view;
}

void print_view(const Json& view) {
  const auto number = [&](const char* field) { return view.at(field).get<uint64_t>(); };
  const auto size = [&](const char* field) { return format_size(number(field)); };
  const uint64_t full = number("bytes_used") + number("bytes_reserved") + number("bytes_retiring");
  std::cout << fmt::format("Fill   [{:<{}}] {}%, {} of {}\n",
                           std::string(full * kBarCells / number("bytes_capacity"), '#'), kBarCells,
                           full * 100 / number("bytes_capacity"), format_size(full), size("bytes_capacity"))
            << fmt::format("Holds  {} held; {}, {}, {}, {}\n", size("bytes_held"),
                           count_of(number("objects"), "object"), count_of(number("sessions"), "session"),
                           count_of(number("leases"), "lease"), count_of(number("tasks"), "task"))
            << fmt::format("Hits   {:.1f}% of {} keys/s; {:.1f}% from peers\n",
                           100 * view.at("hit_ratio").get<double>(), number("keys_asked_per_s"),
                           100 * view.at("peer_hit_ratio").get<double>())
            << fmt::format("Bytes  {}/s hit, {}/s stored, {}/s pulled, {}/s served\n", size("bytes_hit_per_s"),
                           size("bytes_stored_per_s"), size("bytes_pulled_per_s"), size("bytes_served_per_s"))
            << fmt::format("Work   {} requests/s, {} evictions/s, {}/s with no room\n", number("requests_per_s"),
                           number("evictions_per_s"), number("no_room_per_s"));
  for (const char* name : kTopTables) {
    const Json& rows = view.at(name);
    if (rows.empty()) continue;
    std::cout << '\n' << name << ":\n";
    print_table(Style::kTerminal, name, rows.size(), [&](size_t row) { return to_record(rows[row]); });
  }
}

// Replaces the screen with what `print` writes, cut to fit. It changes no mode of the terminal, so any signal may end
// it.
void redraw(const std::function<void()>& print) {
  std::stringstream text;
  std::streambuf* const terminal = std::cout.rdbuf(text.rdbuf());
  try {
    print();
  } catch (...) {
    std::cout.rdbuf(terminal);
    throw;
  }
  std::cout.rdbuf(terminal);
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row == 0) window = {.ws_row = 50, .ws_col = 200};
  std::cout << "\033[H";
  std::string line;
  for (size_t row = 1; row < window.ws_row && std::getline(text, line); ++row) {
    std::cout << line.substr(0, window.ws_col - 1) << "\033[K\n";
  }
  std::cout << "\033[J";
}

}  // namespace

int run_top(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  Json before;
  for (uint64_t shown = 0; shown < arguments.count && std::cout.flush(); ++shown) {
    if (shown != 0) std::this_thread::sleep_for(kvside::Millis(arguments.interval_ms));
    Json now;
    try {
      now = take_sample(connection);
    } catch (const kvside::Error& error) {
      // Somebody who watches wants to see the sidecar come back.
      if (arguments.style != Style::kTerminal) throw;
      redraw([&] { std::cout << error.what(); });
      continue;
    }
    const Json view = make_view(Interval(before, now));
    if (arguments.style == Style::kJson) {
      std::cout << view << '\n';
    } else if (arguments.style == Style::kPlain) {
      print_table(Style::kPlain, "", 1, [&](size_t /*row*/) { return to_record(view); });
    } else {
      redraw([&] {
        std::cout << fmt::format("kvsided {}, process {}. Rates are over {:.1f} s. Ctrl-C ends this.\n\n",
                                 now["stats"]["version"].get<std::string>(), now["stats"]["pid"].get<uint64_t>(),
                                 view["seconds"].get<double>());
        print_view(view);
      });
    }
    before = std::move(now);
  }
  return kExitDone;
}

}  // namespace kvctl

// kvside-bench: measures sidecars of its own beside the floors of this machine.
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/size.h"
#include "bench/curve.h"
#include "bench/rows.h"
#include "kvctl/replay/workloads.h"
#include "rig/process.h"

namespace kvside::bench {
namespace {

constexpr int kExitWrongUse = 2, kExitFailed = 3;

struct Row {
  std::string_view name;
  Figures (*measure)();
  size_t shm_bytes;
  bool is_default;
  const char* about;
};

constexpr std::array kRows{
    Row{"lock", measure_lock, 32 * kMiB, true, "Lock a chain of 128 keys among 100,000 objects (p50)"},
    Row{"lookup", measure_lookup, 32 * kMiB, true, "Look the same chains up (p50)"},
    Row{"put", measure_put, kGiB + 32 * kMiB, true, "Store 1 GiB of 2 MiB objects, 32 a call"},
    Row{"pull", measure_pull, 2 * kGiB + 64 * kMiB, true, "Pull the same from a peer, over loopback TCP"},
    Row{"blocks", measure_blocks, 544 * kMiB, true, "Pull 4,096 scattered blocks of a cache, of 32 KiB and of 4 KiB"},
    Row{"layers", measure_layers, 544 * kMiB, true,
        "Stream 32 layers of 4 MiB: the wait for the last, once it is ready"},
    Row{"send", measure_send, 32 * kMiB, true, "Send a ticket to a receiver that waits on this node (p50)"},
    Row{"handoff", measure_handoff, 160 * kMiB, true, "Send one for 64 MiB to a receiver that waits at a peer"},
    Row{"encrypted", measure_encrypted, 2 * kGiB + 64 * kMiB, false, "Pull with a cluster key, which encrypts"},
    Row{"links", measure_links, 288 * kMiB, false, "Pull over four links of one rate, against one of them; needs root"},
    Row{"delay", measure_delay, 544 * kMiB, false, "Pull objects of 32 KiB with 5 ms of delay each way; needs root"},
    Row{"disk", measure_disk, 160 * kMiB, false, "Read 2 MiB objects back from a disk tier in $TMPDIR or /var/tmp"},
    Row{"disk_ranks", measure_disk_ranks, 160 * kMiB, false, "The same for a prefix on 8 ranks, in objects of 64 KiB"},
    Row{"restart", measure_restart, 320 * kMiB, false, "kill -9 to first hit, and metadata, with 1,000,000 objects"},
    Row{"scale", measure_scale, 352 * kMiB, false, "Lock and evicting put among 1,000,000 objects, against 100,000"},
    Row{"loaded", measure_loaded, 576 * kMiB, false, "Lock while a peer pulls at full rate"},
    Row{"turn", measure_long_prompt, 256 * kMiB, false,
        "The loop's longest turn, in CPU time, for a 512k-token prompt on 8 ranks"},
};

std::string footer() {
  std::string text = "Rows (default: the first eight; `all` names every one):\n";
  for (const Row& row : kRows) text += fmt::format("  {:11}{}\n", row.name, row.about);
  return text + "\nExamples:\n  kvside-bench put pull\n  taskset -c 0 kvside-bench --json lock lookup";
}

std::vector<Row> choose_rows(const rig::Words& names) {
  for (const std::string& name : names) {
    if (name != "all" && std::ranges::count(kRows, name, &Row::name) == 0) {
      throw Error(KVS_INVALID, "there is no row '{}'; see kvctl bench -- --help", name);
    }
  }
  const uint64_t available = std::filesystem::space("/dev/shm").available;
  std::vector<Row> rows;
  for (const Row& row : kRows) {
    const auto is_named = [&](const std::string& name) { return name == row.name || name == "all"; };
    if (names.empty() ? !row.is_default : std::ranges::none_of(names, is_named)) continue;
    if (row.shm_bytes > available) {
      throw Error(KVS_INVALID, "the row {} needs {} in /dev/shm, which has {} free; enlarge it, or name other rows",
                  row.name, format_size(row.shm_bytes), format_size(available));
    }
    rows.push_back(row);
  }
  return rows;
}

void run_rows(const std::vector<Row>& rows, bool json) {
  nlohmann::ordered_json all;
  if (!json) fmt::print("{:16}{:>9} {:9}{:>9}{:>7}  {}\n", "row", "ours", "", "floor", "ratio", "the floor is");
  for (const Row& row : rows) {
    for (const auto& [name, unit, ours, floor, floor_is] : row.measure()) {
      all[name] = {{"ours", ours}, {"floor", floor}, {"unit", unit}, {"floor_is", floor_is}};
      if (!json) fmt::print("{:16}{:9.2f} {:9}{:9.2f}{:7.2f}  {}\n", name, ours, unit, floor, ours / floor, floor_is);
      (void)std::fflush(stdout);
    }
  }
  if (json) fmt::print("{}\n", all.dump());
}

int exit_status_of(const std::function<int()>& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    fmt::print(stderr, "kvside-bench: {}\n", printable(error.what()));
    return ours != nullptr && ours->status() == KVS_INVALID ? kExitWrongUse : kExitFailed;
  }
}

int run(int argc, const char* const* argv) {
  CLI::App app("Measures sidecars of its own, each figure beside this machine's floor.", "kvside-bench");
  bool json = false;
  rig::Words names;
  CurveOptions options;
  app.add_flag("--json", json, "Print JSON");
  app.add_option("ROW", names, "What to measure");
  CLI::App* curve = app.add_subcommand("curve", "Hit ratio against capacity for a trace")->fallthrough();
  curve->add_option("TRACE", options.trace, "A trace, or - for standard input")->required();
  curve->add_option("--plot", options.plot, "Also write an SVG plot")->option_text("FILE");
  curve->add_option("--nodes", options.nodes, "Share each capacity among so many nodes")
      ->check(CLI::Range(size_t{1}, kvctl::kSimulatedNodesMax));
  curve->add_option("--route", options.route, "How to deal the requests")->check(CLI::IsMember({"turn", "session"}));
  app.footer(footer());
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::Error& error) {
    throw Error(KVS_INVALID, "{}; see kvside-bench --help", error.what());
  }
  if (curve->parsed()) {
    run_curve(options, json);
    return 0;
  }
  const std::vector<Row> rows = choose_rows(names);
  return rig::supervise([&] {
    return exit_status_of([&] {
      run_rows(rows, json);
      return 0;
    });
  });
}

}  // namespace
}  // namespace kvside::bench

int main(int argc, char** argv) {
  return kvside::bench::exit_status_of([&] { return kvside::bench::run(argc, argv); });
}

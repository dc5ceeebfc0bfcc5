// kvctl doctor: the checks that ask the sidecar, and the list of all.
#include "kvctl/doctor/doctor.h"

#include <sys/stat.h>

#include <fstream>
#include <iostream>
#include <thread>

#include "base/bytes.h"
#include "base/host.h"
#include "base/posix.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/commands/reports.h"

namespace kvctl {
namespace {

using Verdict = Finding::Verdict;
using Findings = std::vector<std::pair<std::string, Finding>>;

constexpr uint32_t kDoctorTimeoutMs = 2000;
// What a sidecar that is yet to start would take as --max-objects.
constexpr uint64_t kUsualObjectBytes = 4096, kUsualObjectsMax = 1U << 22U;

// In another PID namespace, the sidecar's number is some other process's, or nobody's.
bool maps_file(const std::filesystem::path& process, const std::filesystem::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) return false;
  std::ifstream maps(process / "maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.ends_with(file.filename().native()) && line.find(fmt::format(" {} ", status.st_ino)) != std::string::npos)
      return true;
  }
  return false;
}

void learn(Patient& patient, const Json& stats) {
  patient.is_running = true;
  patient.size = std::max(patient.size, stats.at("bytes_capacity").get<uint64_t>());
  patient.more_objects =
      stats.at("max_objects").get<uint64_t>() - std::min(stats.at("max_objects"), stats.at("objects")).get<uint64_t>();
  patient.wants_rdma = stats.at("transport") == "tcp" || stats.at("transport") == "rdma";
  patient.devices = stats.at("devices");
  const std::filesystem::path process = "/proc/" + stats.at("pid").dump();
  if (maps_file(process, patient.dir / "records")) patient.process = process;
}

Finding check_version(const Json& stats) {
  const std::string seen =
      fmt::format("kvsided is {}, and this library {}", stats.at("version").get<std::string>(), kvs_version());
  if (stats.at("version") == kvs_version()) return {Verdict::kOk, seen};
  return {Verdict::kWarning, seen, "upgrade the older one; a sidecar keeps its cache through a restart"};
}

Finding check_room(const Json& stats) {
  const uint64_t held = stats.at("bytes_held"), capacity = stats.at("bytes_capacity");
  const std::string seen =
      fmt::format("{} of {} cannot be evicted", kvside::format_size(held), kvside::format_size(capacity));
  if (held < capacity - capacity / 10) return {Verdict::kOk, seen};
  return {Verdict::kWarning, seen, "find the holder with kvctl top or kvctl leases, or raise --size"};
}

Finding check_draining(const Json& stats) {
  if (stats.at("draining") == false) return {Verdict::kOk, "it takes new work"};
  return {Verdict::kWarning, "it has been drained, and refuses new work", "kvctl resume, unless it is about to stop"};
}

Finding check_directory(const Json& stats) {
  const std::string state = stats.at("directory_state");
  if (state.empty()) return {Verdict::kSkipped, "it has no --directory"};
  if (state == "up") return {Verdict::kOk, "it lists " + count_of(stats.at("directory_members"), "node")};
  return {Verdict::kProblem, "it is away: " + kvside::plain(stats.at("directory_trouble").get<std::string>()),
          "check that the server runs, and the address and password in --directory"};
}

Finding check_peer(const Json& stats, const Json& peer) {
  const std::string transport = peer.at("transport"), version = peer.at("version");
  if (peer.at("state") == "self") return {Verdict::kOk, "it is this sidecar"};
  if (peer.at("broken_transfers") != 0) {
    return {Verdict::kProblem, "it has answered requests, but its last transfer broke",
            stats.at("transport") == "curve"
                ? "if it still runs, look at its load and at the network; a longer --peer-timeout allows for both"
                : "if it still runs, open UCX's ports to this node; --ucx-port there fixes their numbers"};
  }
  if (peer.at("state") != "up") {
    return {Verdict::kProblem, peer.at("trouble"),
            "check that a sidecar has this address as --listen and the same --cluster-key, and that no firewall is "
            "between"};
  }
  const uint64_t bytes = peer.at("bytes_pulled");
  const std::string seen = fmt::format("it runs {}, and its bytes take {}; {}", version,
                                       transport.empty() ? "no settled transport" : transport,
                                       bytes != 0 ? kvside::format_size(bytes) + " have come" : "none have come yet");
  if (transport != stats.at("transport").get<std::string>()) {
    return {Verdict::kWarning, seen,
            "the sidecar's log says why RDMA failed; run kvctl doctor there, and check its --devices"};
  }
  if (version != stats.at("version").get<std::string>())
    return {Verdict::kWarning, seen, "upgrade the older of the two sidecars"};
  return {Verdict::kOk, seen};
}

void check_peers(const Connection& connection, const Json& stats, Findings& findings) {
  // A link that is down waits for a lock to need it. To link it again tries it now, and changes nothing else.
  const std::vector<std::string> linked = peers_with(connection, "use", "locks");
  std::vector<const char*> addresses;
  for (const std::string& address : linked) addresses.push_back(address.c_str());
  if (!linked.empty()) (void)kvs_link(connection.client(), addresses.data(), addresses.size(), 0, nullptr);

  const auto is_shaking_hands = [](const Json& peer) {
    return peer.at("state") == "up" && peer.at("transport").get<std::string>().empty();
  };
  Json peers;
  for (const auto deadline = kvside::Clock::now() + kvside::Millis(kDoctorTimeoutMs);;) {
    peers = report_of(connection, "peers").at("peers");
    if (std::none_of(peers.begin(), peers.end(), is_shaking_hands) || kvside::Clock::now() >= deadline) break;
    std::this_thread::sleep_for(kvside::Millis(20));
  }
  for (const Json& peer : peers) {
    if (peer.at("use") == "draining") continue;
    findings.emplace_back("peer " + peer.at("address").get<std::string>(), check_peer(stats, peer));
  }
}

void check_sidecar(Endpoint endpoint, Patient& patient, Findings& findings) {
  if (access((patient.dir / "control.sock").c_str(), F_OK) != 0 && errno == ENOENT) {
    const std::string seen = fmt::format("none runs in {:?}", patient.dir.native());
    findings = {{"sidecar", patient.size != 0
                                ? Finding{Verdict::kSkipped, seen + " yet"}
                                : Finding{Verdict::kProblem, seen,
                                          "start kvsided, or give --dir its directory; in a container, mount that"}}};
    return;
  }
  if (endpoint.timeout_ms == 0) endpoint.timeout_ms = kDoctorTimeoutMs;
  try {
    const Connection connection(endpoint);
    const Json stats = report_of(connection, "stats");
    learn(patient, stats);
    findings = {
        {"sidecar",
         {Verdict::kOk, fmt::format("process {} answers in {:?}", stats.at("pid").dump(), patient.dir.native())}},
        {"versions", check_version(stats)},
        {"room", check_room(stats)},
        {"drain", check_draining(stats)},
        {"directory", check_directory(stats)}};
    check_peers(connection, stats, findings);
  } catch (const kvside::Error& error) {
    if (error.status() == KVS_INVALID) throw;
    findings.push_back(
        {"sidecar", {Verdict::kProblem, kvside::plain(error.what()), "start or restart kvsided, and read its log"}});
  }
}

void print_findings(Style style, const Findings& findings) {
  constexpr std::array kVerdicts{"ok", "skipped", "warning", "problem"};
  const auto verdict_of = [&](const Finding& finding) { return kVerdicts.at(static_cast<size_t>(finding.verdict)); };
  if (style != Style::kTerminal) {
    return print_table(style, "checks", findings.size(), [&](size_t row) -> Record {
      const auto& [name, finding] = findings[row];
      return {{"check", name},
              {"verdict", std::string(verdict_of(finding))},
              {"seen", finding.seen},
              {"remedy", finding.remedy}};
    });
  }
  for (const auto& [name, finding] : findings) {
    std::cout << fmt::format("{:<8} {}: {}\n", verdict_of(finding), name, finding.seen);
    if (!finding.remedy.empty()) std::cout << fmt::format("{:<8} -> {}\n", "", finding.remedy);
  }
}

}  // namespace

int run_doctor(const Arguments& arguments) {
  Patient patient{.dir = kvside::sidecar_dir(arguments.endpoint.dir), .size = arguments.size};
  patient.more_objects = std::min(patient.size / kUsualObjectBytes, kUsualObjectsMax);
  Findings findings;
  check_sidecar(arguments.endpoint, patient, findings);
  for (const auto& [name, check] : {std::pair{"kernel", &check_kernel},
                                    {"permissions", check_permissions},
                                    {"shared memory", check_shared_memory},
                                    {"memory limit", check_memory_limit},
                                    {"huge pages", check_huge_pages},
                                    {"rdma", check_rdma},
                                    {"locked memory", check_locked_memory}}) {
    findings.emplace_back(name, check(patient));
  }
  print_findings(arguments.style, findings);
  const auto is_problem = [](const auto& each) { return each.second.verdict == Verdict::kProblem; };
  return std::ranges::any_of(findings, is_problem) ? kExitMiss : kExitDone;
}

}  // namespace kvctl

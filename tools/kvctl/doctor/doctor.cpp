// kvctl doctor: the checks that ask the sidecar, and the list of all.
#include "kvctl/doctor/doctor.h"

#include <kvside_cluster.h>
#include <sys/stat.h>

#include <fstream>
#include <iostream>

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

Finding check_object_store(const Json& stats) {
  // A sidecar of an earlier release reports neither.
  const std::string state = stats.value("object_store_state", ""), trouble = stats.value("object_store_trouble", "");
  if (state.empty()) return {Verdict::kSkipped, "it has no --object-store"};
  if (trouble.empty()) return {Verdict::kOk, "it can read " + count_of(stats.at("object_store_objects"), "object")};
  return {Verdict::kProblem, kvside::plain(trouble),
          "check that the store is there and has room, and that the sidecar may list, read, write and delete in it"};
}

Finding check_directory(const Json& stats) {
  const std::string state = stats.at("directory_state");
  if (state.empty()) return {Verdict::kSkipped, "it has no --directory"};
  if (state == "up") return {Verdict::kOk, "it lists " + count_of(stats.at("directory_members"), "node")};
  return {Verdict::kProblem, "it is away: " + kvside::plain(stats.at("directory_trouble").get<std::string>()),
          "check that the server runs, and the address and password in --directory"};
}

// The nodes are this one and the peer.
Json probe(const Connection& connection, const std::string& address) {
  char* json = nullptr;
  check(kvs_cluster_probe(connection.client(), address.c_str(), 0, &json));
  const std::unique_ptr<char, decltype(&kvs_free)> owner(json, kvs_free);
  return Json::parse(json).at("nodes");
}

Finding check_peer(const Connection& connection, const Json& stats, const Json& peer) {
  if (peer.at("state") == "self") return {Verdict::kOk, "it is this sidecar"};
  if (peer.at("state") != "up") {
    return {Verdict::kProblem, peer.at("trouble"),
            "check that a sidecar has this address as --listen, the same --cluster-key and --transport, and that no "
            "firewall is between"};
  }
  const std::string version = peer.at("version");
  std::string seen = "it runs " + version;
  bool has_moved = true, is_best_transport = true;
  const char* direction = "from";
  for (const Json& node : probe(connection, peer.at("address"))) {
    seen += fmt::format("; {} it, ", std::exchange(direction, "to"));
    if (node.at("status") != "ok") {
      seen += "no bytes move: " + node.at("error").get<std::string>();
      has_moved = false;
      continue;
    }
    seen += fmt::format("{}/s over {} on {}", kvside::format_size(node.at("bytes_per_second")),
                        kvside::plain(node.at("transport").get<std::string>()),
                        kvside::plain(node.at("paths").get<std::string>()));
    is_best_transport &= node.at("transport") == stats.at("transport");
  }
  if (!has_moved) {
    return {Verdict::kProblem, seen,
            "let each node reach the other's --listen, --devices and --ucx-port; a longer --peer-timeout allows for a "
            "slow network"};
  }
  if (!is_best_transport) {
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

  const Json peers = report_of(connection, "peers").at("peers");
  for (const Json& peer : peers) {
    if (peer.at("use") == "draining") continue;
    findings.emplace_back("peer " + peer.at("address").get<std::string>(), check_peer(connection, stats, peer));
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
        {"directory", check_directory(stats)},
        {"object store", check_object_store(stats)}};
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

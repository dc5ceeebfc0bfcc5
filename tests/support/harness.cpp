#include "support/harness.h"

#include <nlohmann/json.hpp>

namespace kvside::test {
namespace {

[[maybe_unused]] const auto kShowsLogs =
    Sidecar::has_gone_wrong = [] { return testing::Test::HasFailure() || std::uncaught_exceptions() != 0; };

}  // namespace

testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "\"" << part << "\" is not in: " << text;
}

testing::AssertionResult holds_patterns(const Lease& lease, const Words& keys, size_t size) {
  if (const kvs_lock_result result = lease.result(); result.hits != keys.size()) {
    return testing::AssertionFailure() << result.hits << " keys hit, not " << keys.size()
                                       << "; shortfall: " << kvs_status_name(result.shortfall);
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    if (lease.bytes(i) != pattern(keys[i], size)) return testing::AssertionFailure() << keys[i] << " has wrong bytes";
  }
  return testing::AssertionSuccess();
}

void flip_bit(const Client& client, const std::string& key) {
  const Lease lease = client.lock({key}, KVS_QUERY_RAM | KVS_QUERY_PEEK);
  const std::string_view bytes = lease.bytes(0).value();
  const kvs_mapping* arena = nullptr;
  check(kvs_hold_mapping(client.get(), lease.id(), &arena));
  static_cast<char*>(arena->writable)[&bytes.back() - static_cast<const char*>(arena->readable)] ^= 1;
  kvs_release_mapping(arena);
}

testing::AssertionResult settles(const Sidecar& sidecar) {
  const Client client(sidecar.dir());
  nlohmann::json stats;
  const bool is_idle = eventually([&] {
    stats = nlohmann::json::parse(client.report("stats"));
    return std::ranges::all_of(
        std::array{"leases", "reservations", "tasks", "bytes_reserved", "bytes_retiring", "bytes_held"},
        [&](const char* name) { return stats.at(name) == 0; });
  });
  const auto bytes = [&](const char* name) { return stats.at(name).get<uint64_t>(); };
  if (is_idle && bytes("bytes_used") + bytes("bytes_free") == bytes("bytes_capacity")) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << stats.dump();
}

void churn(const Sidecar& sidecar, size_t size) {
  Client client(sidecar.dir());
  check(client.use("churn"));
  for (const std::string& key : numbered(std::to_string(random_id()), 2 * client.stat("bytes_capacity") / size)) {
    client.store({key}, size);
  }
}

Words patient_peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers) {
  Words flags = peer_flags(size, own, peers);
  flags.insert(flags.end(), {"--peer-timeout", "20"});
  return flags;
}

Words orderly_peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers) {
  Words flags = patient_peer_flags(size, own, peers);
  flags.insert(flags.begin(), "--streams=1");
  return flags;
}

Outcome kvctl(const Sidecar& sidecar, const Words& arguments, std::string_view input) {
  Words words{program("kvctl"), "--dir", sidecar.dir()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return run(std::move(words), input);
}

testing::AssertionResult fails(const Outcome& outcome, int status, const std::string& cause) {
  if (outcome.status == status && std::ranges::count(outcome.err, '\n') == 1) return contains(outcome.err, cause);
  return testing::AssertionFailure() << "status " << outcome.status << ", after: " << outcome.err;
}

nlohmann::json json_of(const Outcome& outcome) {
  if (outcome.status != 0) throw Error(KVS_SYSTEM, "status {}, after: {}{}", outcome.status, outcome.out, outcome.err);
  return nlohmann::json::parse(outcome.out);
}

nlohmann::json report(const Sidecar& sidecar, const char* topic) {
  return nlohmann::json::parse(Client(sidecar.dir()).report(topic));
}

Words Faults::command() const {
  return {"env", fmt::format("{}={}", kFaultsVariable, scratch_ / "faults"), program("kvsided-faulty")};
}

FaultState& Faults::state(std::string_view point) const {
  return table_.at(std::ranges::find(kFaultPoints, point) - kFaultPoints.begin());
}

void Faults::arm(std::string_view point, Fault fault, int64_t skips, int64_t times) {
  FaultState& armed = state(point);
  armed.fault = Fault::kNone;
  armed.skips = skips;
  armed.times = times;
  armed.fired = 0;
  armed.fault = fault;
}

bool Faults::await(std::string_view point) const {
  return eventually([&] { return fired(point) != 0; });
}

Wire::Wire(const std::string& endpoint) {
  socket_.set(zmq::sockopt::linger, 0);
  socket_.set(zmq::sockopt::rcvtimeo, 20000);
  socket_.connect(endpoint);
}

Reply Wire::ask(std::string_view frame) {
  if (!socket_.send(zmq::buffer(frame), zmq::send_flags::none) || !socket_.recv(reply_)) {
    throw Error(KVS_TIMEOUT, "no reply came");
  }
  Reply reply;
  decode(reply_.to_string_view(), reply);
  return reply;
}

}  // namespace kvside::test

// --http, on real sidecars. tools/test-metrics holds the metrics against a real Prometheus.
#include <netinet/in.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "net/address.h"
#include "sidecar/monitor/metrics.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

Fd connect_to(const Port& port) {
  const SocketAddress address("127.0.0.1", std::stoi(port.address().substr(port.address().find(':') + 1)));
  Fd connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return connect(connection.get(), address.get(), address.size()) == 0 ? std::move(connection) : Fd();
}

// The status, a space and the body; or nothing if there was no answer.
std::string http_send(const Port& port, const std::string& request) {
  const Fd connection = connect_to(port);
  send(connection.get(), request.data(), request.size(), MSG_NOSIGNAL);
  std::string reply;
  std::array<char, 4096> piece{};
  for (ssize_t size = 0; (size = read(connection.get(), piece.data(), piece.size())) > 0;)
    reply.append(piece.data(), size);
  return reply.empty() ? "" : reply.substr(reply.find(' ') + 1, 4) + reply.substr(reply.find("\r\n\r\n") + 4);
}

std::string http_get(const Port& port, const std::string& path) {
  return http_send(port, "GET " + path + " HTTP/1.0\r\n\r\n");
}

// By name and labels, as they are written.
std::map<std::string, double> scrape(const Port& port) {
  const std::string page = http_get(port, "/metrics");
  EXPECT_TRUE(page.starts_with("200 ")) << page;
  std::map<std::string, double> samples;
  std::istringstream lines(page.substr(4));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    EXPECT_TRUE(line.starts_with("kvside_")) << line;
    EXPECT_TRUE(samples.emplace(line.substr(0, line.rfind(' ')), std::stod(line.substr(line.rfind(' ')))).second)
        << line;
  }
  return samples;
}

class Http : public testing::Test {
 protected:
  Port http_;
  Sidecar sidecar_{{"--size", "1MiB", "--http", http_.address()}};
};

TEST_F(Http, ProbesFailWhileTheRequestLoopIsStuck) {
  EXPECT_EQ(http_get(http_, "/healthz"), "200 ok\n");
  EXPECT_EQ(http_get(http_, "/readyz?verbose"), "200 ok\n");

  // This stops the loop's thread, and no other.
  const pid_t loop = sidecar_.process().pid();
  if (ptrace(PTRACE_SEIZE, loop, nullptr, nullptr) != 0) GTEST_SKIP() << "needs ptrace";
  ASSERT_EQ(ptrace(PTRACE_INTERRUPT, loop, nullptr, nullptr), 0);
  ASSERT_EQ(waitpid(loop, nullptr, 0), loop);
  for (const char* path : {"/healthz", "/readyz"}) {
    EXPECT_EQ(http_get(http_, path), "503 the request loop has not answered in 2000 ms\n");
  }
  ASSERT_EQ(ptrace(PTRACE_DETACH, loop, nullptr, nullptr), 0);
  EXPECT_EQ(http_get(http_, "/healthz"), "200 ok\n");
  EXPECT_EQ(sidecar_.stop(), 0);
}

TEST_F(Http, HealthFailsWhileNoClientCanConnect) {
  std::filesystem::remove(sidecar_.dir() + "/control.sock");
  // The sidecar mends that by starting again, which may cut the probe off.
  const bool is_healthy = http_get(http_, "/healthz").starts_with("200 ");
  EXPECT_TRUE(!is_healthy || std::filesystem::exists(sidecar_.dir() + "/control.sock"));
  EXPECT_TRUE(eventually([&] { return http_get(http_, "/healthz").starts_with("200 "); }));
}

TEST(HttpStart, ASidecarThatFillsItsArenaIsAliveButNotReady) {
  const Port http;
  Faults faults;
  Sidecar sidecar({"--size", "1MiB", "--http", http.address()}, Sidecar::Start::kLater, faults.command());
  faults.arm("start.filled", Fault::kHang);
  sidecar.launch();
  ASSERT_TRUE(faults.await("start.filled"));
  EXPECT_EQ(http_get(http, "/healthz"), "200 starting\n");
  EXPECT_EQ(http_get(http, "/readyz"), "503 starting\n");
  faults.disarm("start.filled");
  ASSERT_TRUE(sidecar.await());
  EXPECT_EQ(http_get(http, "/readyz"), "200 ok\n");
}

TEST_F(Http, APortInUseIsRefusedBeforeAnythingIsWiped) {
  Sidecar other({"--size", "1MiB"});
  ASSERT_EQ(kvctl(other, {"put", "key", "-"}, "kept").status, 0);
  other.stop();
  const auto start = [&](const std::string& address) {
    return run({program("kvsided"), "--dir", other.dir(), "--size", "1MiB", "--wipe", "--http", address});
  };
  EXPECT_TRUE(fails(start(http_.address()), 1, "cannot listen on " + http_.address()));
  EXPECT_TRUE(fails(start("9100"), 2, "HOST:PORT"));
  other.start();
  EXPECT_EQ(kvctl(other, {"get", "key"}).out, "kept");
}

TEST_F(Http, WrongRequestsAndIdleConnectionsDoNotGetInTheWay) {
  std::vector<Fd> idle;
  while (idle.size() < 32) idle.push_back(connect_to(http_));
  EXPECT_TRUE(http_get(http_, "/").starts_with("404 there are /metrics"));
  EXPECT_TRUE(http_send(http_, "POST /metrics HTTP/1.0\r\nContent-Length: 0\r\n\r\n").starts_with("405 "));
  EXPECT_EQ(http_send(http_, "HEAD /healthz HTTP/1.0\r\n\r\n"), "200 ");
  EXPECT_FALSE(http_get(http_, "/healthz?" + std::string(kMiB, 'x')).starts_with("200"));
  EXPECT_EQ(http_get(http_, "/healthz"), "200 ok\n");
  sidecar_.restart();
  EXPECT_EQ(http_get(http_, "/healthz"), "200 ok\n");
}

TEST_F(Http, EveryNumberOfTheStatsHasAMetric) {
  const nlohmann::json stats = report(sidecar_, "stats");
  for (const auto& [field, value] : stats.items()) {
    if (!value.is_number() || field == "pid" || field == "ucx_port") continue;
    EXPECT_TRUE(has_metric(field)) << field << " has no metric in src/sidecar/monitor/stats.cpp";
  }
}

TEST_F(Http, EveryMetricIsInTheManual) {
  ASSERT_EQ(kvctl(sidecar_, {"queue", "create", "q"}).status, 0);
  ASSERT_EQ(kvctl(sidecar_, {"put", "key", "-"}).status, 0);
  const std::string manual = run({"cat", KVSIDE_SOURCE_DIR "/docs/monitoring.md"}).out;
  std::istringstream words(http_get(http_, "/metrics"));
  for (std::string word; words >> word;) {
    if (word == "TYPE" && words >> word) {
      EXPECT_NE(manual.find("`" + word.substr(std::strlen("kvside_")) + "`"), std::string::npos) << word;
    }
  }
}

TEST_F(Http, NamesStayTextAndOnlyTheLargestNamespacesGetSeries) {
  ASSERT_EQ(kvctl(sidecar_, {"-n", "a\"} 1\nkvside_objects 9\xff\\", "put", "key", "-"}, std::string(128, 'x')).status,
            0);
  Client client(sidecar_.dir());
  for (const std::string& name : numbered("small", 120)) {
    check(client.use(name));
    client.store({"key"}, 1);
  }
  const auto samples = scrape(http_);
  EXPECT_EQ(samples.at(R"(kvside_namespace_bytes{namespace="a\\\"} 1\\nkvside_objects 9\\xff\\\\"})"), 128);
  EXPECT_EQ(samples.at("kvside_objects"), 121);
  EXPECT_EQ(
      std::ranges::count_if(samples, [](const auto& each) { return each.first.starts_with("kvside_namespace_bytes"); }),
      100);
  EXPECT_EQ(samples.at(R"(kvside_unlisted{kind="namespace"})"), 21);
}

TEST_F(Http, HolesShowFragmentation) {
  Client client(sidecar_.dir());
  client.store(numbered("key", 8), 128 * kKiB);
  EXPECT_EQ(scrape(http_).at("kvside_largest_hole_bytes"), 0);
  ASSERT_EQ(kvctl(sidecar_, {"rm", "key1", "key3", "key4", "key6"}).status, 0);
  const auto samples = scrape(http_);
  EXPECT_EQ(samples.at("kvside_holes"), 3);
  EXPECT_EQ(samples.at("kvside_largest_hole_bytes"), 256 * kKiB);
  EXPECT_EQ(samples.at(R"(kvside_arena_bytes{state="free"})"), 512 * kKiB);
}

TEST_F(Http, PinsQuotasAndExpirationsShow) {
  Client(sidecar_.dir()).store({"pinned", "other"}, 4 * kKiB);
  for (const Words& words : {Words{"pin", "pinned"}, {"quota", "64KiB"}, {"ttl", "1"}}) {
    ASSERT_EQ(kvctl(sidecar_, words).status, 0);
  }
  ASSERT_TRUE(eventually([&] { return scrape(http_).at("kvside_expirations_total") == 1; }));
  const auto samples = scrape(http_);
  EXPECT_EQ(samples.at("kvside_pinned_bytes"), 4 * kKiB);
  EXPECT_EQ(samples.at(R"(kvside_namespace_pinned_bytes{namespace="default"})"), 4 * kKiB);
  EXPECT_EQ(samples.at(R"(kvside_namespace_quota_bytes{namespace="default"})"), 64 * kKiB);
}

TEST(HttpPeers, ADrainedNodeIsAliveButNotReady) {
  const Port http;
  const Sidecar sidecar({"--size", "1MiB", "--listen", "127.0.0.1:0", "--http", http.address()});
  kvctl(sidecar, {"drain"});
  EXPECT_EQ(http_get(http, "/readyz"), "503 draining\n");
  EXPECT_EQ(http_get(http, "/healthz"), "200 ok\n");
  EXPECT_EQ(scrape(http).at("kvside_draining"), 1);
  ASSERT_EQ(kvctl(sidecar, {"resume"}).status, 0);
  EXPECT_EQ(http_get(http, "/readyz"), "200 ok\n");
}

TEST(HttpPeers, MetricsAgreeWithAReplay) {
  const Port near_port, far_port, http;
  Sidecar near(patient_peer_flags("64MiB", near_port, {&far_port}), Sidecar::Start::kLater);
  const Sidecar far(patient_peer_flags("64MiB", far_port, {}));
  near.start({"--http", http.address()});
  const auto replay = [&](const Sidecar& node, const char* requests) {
    const std::string trace = kvctl(node, {"trace", "--requests", requests}).out;
    return json_of(kvctl(node, {"--json", "replay", "-", "--block-size", "4KiB"}, trace));
  };
  replay(far, "20");
  const nlohmann::json counts = replay(near, "50");
  const double pulled = counts.at("peer_hit_blocks");
  ASSERT_GT(pulled, 0);

  const auto samples = scrape(http);
  EXPECT_EQ(samples.at("kvside_keys_asked_total"), counts.at("blocks"));
  EXPECT_EQ(samples.at(R"(kvside_keys_hit_total{source="memory"})"), counts.at("local_hit_blocks"));
  EXPECT_EQ(samples.at(R"(kvside_keys_hit_total{source="peer"})"), pulled);
  EXPECT_EQ(samples.at("kvside_hit_bytes_total") + 4096 * pulled, counts.at("bytes_read"));
  EXPECT_EQ(samples.at("kvside_stored_bytes_total"), counts.at("bytes_stored"));
  EXPECT_EQ(samples.at(fmt::format(R"(kvside_peer_pulled_bytes_total{{peer="{}",transport="{}"}})", far_port.address(),
                                   rig::rdma_device() != nullptr ? "rdma" : "tcp")),
            4096 * pulled);
  EXPECT_EQ(samples.at(R"(kvside_request_duration_seconds_bucket{verb="lock",le="+Inf"})"), counts.at("requests"));
  const double pulling = samples.at(R"(kvside_task_duration_seconds_sum{kind="pull"})");
  EXPECT_GT(pulling, 0);
  EXPECT_LT(pulling, counts.at("seconds").get<double>());
}

}  // namespace
}  // namespace kvside::test

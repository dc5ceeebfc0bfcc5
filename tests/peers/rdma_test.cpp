// What only shows with an RDMA device. tools/test-rdma runs these, in a machine that has rxe0 on the interface v0,
// rxe1 on a network that leads nowhere, rxe2 on a third, and two NUMA nodes.
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/harness.h"

namespace kvside::test {
namespace {

constexpr uint64_t kPacketBytes = 4096;

uint64_t number_in(const std::string& file) {
  uint64_t number = 0;
  if (!(std::ifstream(file) >> number)) throw Error(KVS_SYSTEM, "cannot read {}", file);
  return number;
}
uint64_t device_counter(const std::string& name, const std::string& device = "rxe0") {
  return number_in("/sys/class/infiniband/" + device + "/ports/1/hw_counters/" + name);
}
uint64_t tcp_bytes() { return number_in("/sys/class/net/lo/statistics/rx_bytes"); }

// A sidecar's registrations ("mr") or queue pairs ("qp"). The kernel lists each under the thread that made it.
nlohmann::json resources(const Sidecar& sidecar, const char* kind) {
  nlohmann::json found = nlohmann::json::array();
  for (const nlohmann::json& resource : json_of(run({"rdma", "--json", "resource", "show", kind}))) {
    if (std::filesystem::exists(fmt::format("/proc/{}/task/{}", sidecar.process().pid(), resource.value("pid", 0)))) {
      found.push_back(resource);
    }
  }
  return found;
}
auto connections(const Sidecar& sidecar) {
  return std::ranges::count_if(resources(sidecar, "qp"),
                               [](const auto& pair) { return pair.at("type") == "RC" && pair.at("state") != "ERR"; });
}

std::string link_transport(const Sidecar& sidecar) {
  return report(sidecar, "peers").at("peers").at(0).at("transport");
}

// The near sidecar pulls from the far one. UCX gives up on a connection within seconds.
struct Pair {
  Pair(const std::string& near_transport, const std::string& far_transport, const std::string& far_device = "rxe0",
       const std::string& near_device = "rxe0")
      : far(start(far_transport, far_device, far_port, {})),
        near(start(near_transport, near_device, near_port, {&far_port})) {
    there.store({"k"}, kMiB);
  }
  static Sidecar start(const std::string& transport, const std::string& device, const Port& own,
                       const std::vector<const Port*>& peers) {
    Words flags = patient_peer_flags("32MiB", own, peers);
    flags.insert(flags.end(), {"--transport", transport, "--devices", transport == "tcp" ? "lo" : device});
    return Sidecar(flags, Sidecar::Start::kNow, {"env", "UCX_UD_VERBS_TIMEOUT=8s", program("kvsided")});
  }
  [[nodiscard]] bool pulls() const { return holds_patterns(here.lock({"k"}), {"k"}, kMiB); }

  Port near_port, far_port;
  Sidecar far, near;
  Client here{near.dir()}, there{far.dir()};
};

TEST(RdmaTest, OneSidedReadsCarryTheBytesAndRegisterNothing) {
  const Pair pair("auto", "auto");
  ASSERT_TRUE(pair.pulls());
  EXPECT_EQ(report(pair.near, "stats").at("transport"), "rdma");
  EXPECT_EQ(report(pair.near, "stats").at("devices"), "lo,rxe0:1");
  EXPECT_EQ(link_transport(pair.near), "rdma");

  const Words keys = numbered("large", 8);
  pair.there.store(keys, 2 * kMiB);
  ASSERT_TRUE(eventually([&] { return pair.far.stat("leases") == 0; }));
  const nlohmann::json registered{resources(pair.near, "mr"), resources(pair.far, "mr")};
  const uint64_t packets = device_counter("rcvd_pkts"), sends = device_counter("rdma_sends"), tcp = tcp_bytes();
  EXPECT_TRUE(holds_patterns(pair.here.lock(keys), keys, 2 * kMiB));
  EXPECT_GE(device_counter("rcvd_pkts") - packets, 16 * kMiB / kPacketBytes);
  EXPECT_LT(device_counter("rdma_sends") - sends, 8);
  EXPECT_LT(tcp_bytes() - tcp, 64 * kKiB);
  EXPECT_EQ((nlohmann::json{resources(pair.near, "mr"), resources(pair.far, "mr")}), registered);
  for (const nlohmann::json& side : registered) {
    EXPECT_EQ(std::ranges::count_if(side, [](const auto& region) { return region.at("mrlen") == 32 * kMiB; }), 1);
  }
}

TEST(RdmaTest, ARestartDropsTheConnectionAndItsKey) {
  Pair pair("rdma", "rdma");
  ASSERT_TRUE(pair.pulls());
  EXPECT_EQ(connections(pair.near), 1);
  pair.far.stop(SIGKILL);
  EXPECT_TRUE(eventually([&] { return connections(pair.near) == 0; }));
  EXPECT_EQ(link_transport(pair.near), "");

  pair.far.start({"--wipe"});
  Client(pair.far.dir()).store({"other"}, kMiB);
  EXPECT_TRUE(eventually([&] { return holds_patterns(pair.here.lock({"other"}), {"other"}, kMiB); }));
  EXPECT_EQ(connections(pair.near), 1);
  EXPECT_EQ(pair.near.stat("corrupt_pulls"), 0);
}

TEST(RdmaTest, AnOwnerKilledUnderReadsInFlightLeavesWholeObjectsAndFreesTheRest) {
  const Port near_port, far_port;
  Faults faults;
  Sidecar far(patient_peer_flags("32MiB", far_port, {}));
  const Sidecar near(patient_peer_flags("32MiB", near_port, {&far_port}), Sidecar::Start::kNow, faults.command());
  const Words keys = numbered("k", 24);
  Client(far.dir()).store(keys, kMiB);
  const Client here(near.dir());
  // The reader stops with most reads still to issue, and issues some before it hears of the death.
  faults.arm("read.fragment", Fault::kFreeze, 2);
  {
    const Lease lease = here.lock(keys);
    ASSERT_TRUE(faults.await("read.fragment"));
    near.process().await_stop();
    far.stop(SIGKILL);
    near.process().thaw();
    EXPECT_EQ(lease.result().shortfall, KVS_PEER_FAILED);
    EXPECT_TRUE(holds_patterns(lease, numbered("k", lease.hits()), kMiB));
  }
  EXPECT_TRUE(settles(near));
  EXPECT_EQ(connections(near), 0);
}

TEST(RdmaTest, AnUnlinkDropsThemToo) {
  const Pair pair("rdma", "rdma");
  ASSERT_TRUE(pair.pulls());
  EXPECT_EQ(connections(pair.near), 1);
  EXPECT_EQ(kvctl(pair.near, {"unlink", pair.far_port.address()}).status, 0);
  EXPECT_TRUE(eventually([&] { return connections(pair.near) == 0; }));

  EXPECT_EQ(kvctl(pair.near, {"link", pair.far_port.address()}).status, 0);
  pair.here.flush();
  EXPECT_TRUE(pair.pulls());
}

TEST(RdmaTest, AnOwnerDropsTheConnectionOfADeadReader) {
  Pair pair("rdma", "rdma");
  ASSERT_TRUE(pair.pulls());
  EXPECT_EQ(connections(pair.far), 1);
  pair.near.stop(SIGKILL);
  EXPECT_TRUE(eventually([&] { return connections(pair.far) == 0; }));
}

TEST(RdmaTest, AThousandReconnectsLeaveNoQueuePairBehind) {
  const Pair pair("rdma", "rdma");
  const char* const address = pair.far_port.address().c_str();
  const auto queue_pairs = [&] { return resources(pair.near, "qp").size() + resources(pair.far, "qp").size(); };
  ASSERT_TRUE(pair.pulls());
  const size_t linked = queue_pairs();
  for (int round = 0; round < 1000; ++round) {
    check(kvs_unlink(pair.here.get(), &address, 1, 0, 0, nullptr));
    check(kvs_link(pair.here.get(), &address, 1, 0, nullptr));
    ASSERT_TRUE(eventually([&] { return contains(pair.here.report("peers"), R"("transport":"rdma")"); })) << round;
  }
  pair.here.flush();
  EXPECT_TRUE(pair.pulls());
  EXPECT_EQ(connections(pair.near) + connections(pair.far), 2);
  check(kvs_unlink(pair.here.get(), &address, 1, 0, 0, nullptr));
  EXPECT_TRUE(eventually([&] { return queue_pairs() == linked - 2; })) << queue_pairs() << " of " << linked;
  check(kvs_link(pair.here.get(), &address, 1, 0, nullptr));
  pair.here.flush();
  EXPECT_TRUE(pair.pulls());
}

TEST(RdmaTest, TwoCardsShareThePayloadAndOpenNoPort) {
  const Pair pair("rdma", "rdma", "rxe0,rxe2", "rxe0,rxe2");
  ASSERT_TRUE(eventually([&] {
    return contains(kvctl(pair.near, {"--timeout=60", "doctor"}).out, "over rdma on rxe0:1,rxe2:1");
  }));
  const Words keys = numbered("large", 12);
  pair.there.store(keys, 2 * kMiB);
  const std::array before{device_counter("rcvd_pkts"), device_counter("rcvd_pkts", "rxe2")};
  EXPECT_TRUE(holds_patterns(pair.here.lock(keys), keys, 2 * kMiB));
  const uint64_t first = device_counter("rcvd_pkts") - before[0],
                 second = device_counter("rcvd_pkts", "rxe2") - before[1];
  EXPECT_GE(first + second, 24 * kMiB / kPacketBytes);
  EXPECT_GE(std::min(first, second) * 10, (first + second) * 4) << first << " and " << second;
  const std::string ports = run({"ss", "-Hltn"}).out;
  EXPECT_EQ(std::ranges::count(ports, '\n'), 2) << ports;
}

TEST(RdmaTest, ACardThatLeadsNowhereLeavesThePayloadToTheOther) {
  const Pair pair("rdma", "rdma", "rxe0,rxe1", "rxe0,rxe2");
  EXPECT_TRUE(pair.pulls());
}

TEST(RdmaTest, AClientGetsRoomOnTheNumaNodeThatItAsksFor) {
  const Sidecar sidecar({"--size", "64MiB", "--numa-nodes", "0-1"});
  const Client client(sidecar.dir());
  for (const int wanted : {1, 0, 1, 1, 0}) {
    check(kvs_set_numa_node(client.get(), wanted));
    const rig::Reservation room = client.reserve({std::to_string(random_id())}, 4 * kMiB);
    int node = -1;
    ASSERT_EQ(syscall(SYS_get_mempolicy, &node, nullptr, 0, room.slots[0].data, MPOL_F_NODE | MPOL_F_ADDR), 0);
    EXPECT_EQ(node, wanted);
  }
}

TEST(RdmaTest, AutoReadsOverTcpFromAPeerWithoutRdmaAndSaysSo) {
  const Pair pair("auto", "tcp");
  EXPECT_TRUE(pair.pulls());
  EXPECT_EQ(link_transport(pair.near), "tcp");
  EXPECT_TRUE(contains(pair.near.process().err(), "reading over TCP"));
  EXPECT_TRUE(Pair("tcp", "auto").pulls());
}

TEST(RdmaTest, AutoReadsOverTcpFromAPeerOnAnotherFabric) {
  const Pair pair("auto", "auto", "rxe1");
  EXPECT_TRUE(pair.pulls());
  EXPECT_TRUE(eventually([&] { return connections(pair.near) == 0; }));
  EXPECT_EQ(link_transport(pair.near), "tcp");
  EXPECT_TRUE(contains(pair.near.process().err(), "reading over TCP"));
}

TEST(RdmaTest, ASidecarThatDemandsRdmaMovesNoPayloadOverTcp) {
  const uint64_t before = tcp_bytes();
  const Pair reader("rdma", "tcp"), owner("tcp", "rdma");
  EXPECT_FALSE(reader.pulls());
  EXPECT_FALSE(owner.pulls());
  EXPECT_TRUE(
      eventually([&] { return contains(reader.near.process().err(), "--transport tcp and this sidecar rdma"); }));
  EXPECT_TRUE(
      eventually([&] { return contains(owner.near.process().err(), "--transport rdma and this sidecar tcp"); }));
  EXPECT_FALSE(Pair("auto", "rdma", "rxe1").pulls());
  EXPECT_LT(tcp_bytes() - before, 256 * kKiB);
}

TEST(RdmaTest, TakesThePortsOfItsOwnInterfaceAlone) {
  const auto devices = [](const std::string& host, const std::string& transport) {
    return report(Sidecar({"--size", "1MiB", "--listen", host + ":0", "--transport", transport, "--insecure"}), "stats")
        .at("devices");
  };
  EXPECT_EQ(devices("192.0.2.1", "auto"), "v0,rxe0:1");
  EXPECT_EQ(devices("192.0.2.1", "tcp"), "v0");
  EXPECT_EQ(devices("127.0.0.1", "auto"), "lo");
}

TEST(RdmaTest, WithAKeyAutoEncryptsAndNamesTheFasterTransport) {
  const Scratch scratch;
  const Sidecar sidecar({"--size", "1MiB", "--listen", "192.0.2.1:0", "--transport", "auto", "--cluster-key",
                         rig::keygen(scratch / "key")});
  EXPECT_EQ(report(sidecar, "stats").at("transport"), "curve");
  EXPECT_TRUE(contains(sidecar.process().err(), "--transport rdma would use"));
}

Outcome try_start(Words words, const Words& flags) {
  const Scratch scratch;
  words.insert(words.end(),
               {program("kvsided"), "--dir", scratch / "cache", "--size", "64MiB", "--listen", "127.0.0.1:0"});
  words.insert(words.end(), flags.begin(), flags.end());
  Outcome outcome = run(words);
  EXPECT_FALSE(std::filesystem::exists(scratch / "cache"));
  return outcome;
}

TEST(RdmaTest, AWrongChoiceOfDevicesNamesThePortsThatThereAre) {
  EXPECT_TRUE(fails(try_start({}, {"--transport", "rdma"}), 1, "rxe0:1"));
  EXPECT_TRUE(fails(try_start({}, {"--devices", "rxe0:2"}), 2, "rxe0:1"));
  EXPECT_TRUE(fails(try_start({}, {"--transport", "tcp", "--devices", "rxe0"}), 2, "--transport tcp"));
}

TEST(RdmaTest, ASmallLockedMemoryLimitIsRefusedWithTheNeedAndTheRemedy) {
  const auto limited = [](size_t bytes) {
    return Words{"prlimit", fmt::format("--memlock={}", bytes), "setpriv", "--bounding-set=-ipc_lock"};
  };
  const Outcome outcome = try_start(limited(8 * kMiB), {"--devices", "rxe0"});
  for (const char* part : {"limit is 8 MiB", "needs 320 MiB", "ulimit -l"}) EXPECT_TRUE(fails(outcome, 1, part));

  // What it asks for is enough, on both sides of a pull.
  Words command = limited(320 * kMiB);
  command.push_back(program("kvsided"));
  const Port near_port, far_port;
  const Sidecar far(patient_peer_flags("64MiB", far_port, {}), Sidecar::Start::kNow, command);
  const Sidecar near(patient_peer_flags("64MiB", near_port, {&far_port}), Sidecar::Start::kNow, command);
  Client(far.dir()).store({"k"}, kMiB);
  EXPECT_EQ(Client(near.dir()).read("k"), pattern("k", kMiB));
}

}  // namespace
}  // namespace kvside::test

// Sidecars on the networks that real hosts have, each host in a namespace of its own.

#include "rig/network.h"
#include "support/harness.h"

namespace kvside::test::networks {
namespace {

using rig::Host;

// The parameter says whether addresses are IPv6. Host 1 is near, and host 2 far.
class Networks : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (!Host::is_possible()) GTEST_SKIP() << "needs network namespaces";
    for (auto& host : hosts_) host.emplace().shell("sysctl -qw net.ipv6.conf.default.accept_dad=0");
  }
  const Host& host(int number) { return *hosts_.at(number); }
  static std::string ip(int subnet, int number) {
    return GetParam() ? fmt::format("fd00:{}::{}", subnet + 1, number) : fmt::format("10.9.{}.{}", subnet, number);
  }
  static std::string net(int subnet, int number) { return ip(subnet, number) + (GetParam() ? "/64" : "/24"); }
  static std::string at(const std::string& host) { return (GetParam() ? "[" + host + "]" : host) + ":7070"; }

  void link(int subnet) {
    const std::string name = fmt::format("e{}", subnet);
    host(1).wire(name, host(2), name);
    for (const int number : {1, 2}) host(number).shell(fmt::format("ip addr add {} dev {}", net(subnet, number), name));
  }
  void start(int number, const std::string& own, const std::string& other, Words flags = {}) {
    flags.insert(flags.end(), {"--size=40MiB", "--listen", at(own), "--peer", at(other), "--cluster-key", key_,
                               "--peer-timeout=6", "--spill-rate=0"});
    sidecars_.at(number).emplace(flags, Sidecar::Start::kNow, host(number).command(program("kvsided")));
    clients_.at(number).emplace(sidecars_.at(number)->dir());
  }
  void start_both(const Words& flags = {}) {
    start(1, ip(0, 1), ip(0, 2), flags);
    start(2, ip(0, 2), ip(0, 1), flags);
  }
  const Client& client(int number) { return *clients_.at(number); }
  void expect_pulls_both_ways() {
    for (const int owner : {1, 2}) {
      const Words keys = numbered(std::to_string(random_id()), 2);
      client(owner).store(keys, 2 * kMiB);
      EXPECT_TRUE(eventually([&] { return holds_patterns(client(3 - owner).lock(keys), keys, 2 * kMiB); }))
          << client(3 - owner).report("peers");
    }
  }
  void four_links() {
    for (int subnet = 0; subnet < 4; ++subnet) link(subnet);
    start(1, ip(0, 1), ip(0, 2), {"--devices=e3,e1,e0,e2"});
    start(2, ip(0, 2), ip(0, 1), {"--devices=e0,e1,e2,e3"});
    ASSERT_TRUE(eventually([&] {
      return contains(kvctl(*sidecars_[1], {"doctor"}).out,
                      fmt::format("on {},{},{},{}", ip(0, 2), ip(1, 2), ip(2, 2), ip(3, 2)));
    }));
    client(2).store(keys_, 2 * kMiB);
  }

  const Words keys_ = numbered("k", 16);
  Scratch scratch_;
  std::string key_ = rig::keygen(scratch_ / "key");
  std::array<std::optional<Host>, 3> hosts_;
  std::array<std::optional<Sidecar>, 3> sidecars_;
  std::array<std::optional<Client>, 3> clients_;
};
INSTANTIATE_TEST_SUITE_P(Hosts, Networks, testing::Bool(),
                         [](const auto& test) { return test.param ? "Ipv6" : "Ipv4"; });

TEST_P(Networks, OneSubnet) {
  link(0);
  start_both();
  expect_pulls_both_ways();
}

TEST_P(Networks, TheSecondCardOfASubnet) {
  host(0).shell("ip link add br0 type bridge; ip link set br0 up");
  for (int number = 1; number <= 4; ++number) {
    const Host& own = host((number + 1) / 2);
    const int card = (number + 1) % 2;
    own.wire(fmt::format("e{}", card), host(0), fmt::format("p{}", number));
    host(0).shell(fmt::format("ip link set p{} master br0", number));
    own.shell(fmt::format(
        "ip addr add {0} dev e{1}; ip -{4} route add {2} dev e{1} table 10{1}; ip -{4} rule add from {3} table 10{1};"
        "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce; echo 0 >rp_filter",
        net(0, number), card, net(0, 0), ip(0, number), GetParam() ? 6 : 4));
  }
  for (const char* transport : {"--transport=auto", "--transport=tcp"}) {
    start(1, ip(0, 2), ip(0, 4), {transport});
    start(2, ip(0, 4), ip(0, 2), {transport});
    expect_pulls_both_ways();
  }
}

TEST_P(Networks, AnAddressOnTheLoopbackInterface) {
  link(1);
  for (const int own : {1, 2})
    host(own).shell(
        fmt::format("ip addr add {} dev lo; ip route add {} via {}", ip(0, own), ip(0, 3 - own), ip(1, 3 - own)));
  start_both();
  expect_pulls_both_ways();
}

TEST_P(Networks, ABridge) {
  host(1).wire("e0", host(2), "e0");
  for (const int own : {1, 2}) {
    host(own).shell("ip link add br0 type bridge; ip link set e0 master br0; ip link set br0 up; ip addr add dev br0 " +
                    net(0, own));
  }
  start_both();
  expect_pulls_both_ways();
}

TEST_P(Networks, AWildcard) {
  link(0);
  for (const int own : {1, 2}) start(own, GetParam() ? "::" : "0.0.0.0", ip(0, 3 - own));
  expect_pulls_both_ways();
  EXPECT_TRUE(contains(kvctl(*sidecars_[1], {"doctor"}).out, "over curve on " + ip(0, 1)));
}

TEST_P(Networks, DevicesThatLeadNowhereGiveWayToTheAddressOfThePeer) {
  link(0);
  host(2).wire("island", host(0), "island");
  host(2).shell("ip addr add dev island " + net(1, 2));
  start(1, ip(0, 1), ip(0, 2));
  start(2, ip(0, 2), ip(0, 1), {"--devices=island"});
  expect_pulls_both_ways();
}

TEST_P(Networks, EachOfFourLinksCarriesItsShare) {
  four_links();
  std::vector<uint64_t> before;
  for (const char* link : {"e0", "e1", "e2", "e3"}) before.push_back(host(1).bytes_received(link));
  EXPECT_TRUE(holds_patterns(client(1).lock(keys_), keys_, 2 * kMiB));
  for (size_t link = 0; link < 4; ++link)
    EXPECT_GT(host(1).bytes_received(fmt::format("e{}", link)) - before[link], 6 * kMiB);
}

TEST_P(Networks, ALinkThatIsLostInMidPullLosesNoObject) {
  four_links();
  // The link is so slow that it still owes most of its share when it goes.
  host(2).shell("tc qdisc add dev e2 root tbf rate 1mbit burst 256k latency 50ms");
  const uint64_t before = host(1).bytes_received("e2");
  const Lease lease = client(1).lock(keys_, 0, 60000);
  ASSERT_TRUE(eventually([&] { return host(1).bytes_received("e2") > before + 100 * kKiB; }));
  host(2).shell("ip link set e2 down");
  EXPECT_TRUE(holds_patterns(lease, keys_, 2 * kMiB));
  EXPECT_EQ(lease.result().shortfall, KVS_OK);
  EXPECT_TRUE(eventually([&] { return contains(sidecars_[1]->process().err(), ip(2, 2) + " has stalled"); }));
}

TEST_P(Networks, DoctorFindsAPortThatNoBytesPass) {
  link(0);
  start_both({"--ucx-port=7071"});
  expect_pulls_both_ways();
  host(1).shell(fmt::format("ip -{} rule add ipproto tcp dport 7071 prohibit", GetParam() ? 6 : 4));
  sidecars_[1]->restart();
  const Outcome outcome = kvctl(*sidecars_[1], {"doctor"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.out, "from it, no bytes move"));
  EXPECT_TRUE(contains(outcome.out, "over curve on " + ip(0, 1)));
}

}  // namespace
}  // namespace kvside::test::networks

// kvsided's settings, and the machines that it starts on.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "shm/files.h"
#include "shm/format.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

class Start : public testing::Test {
 protected:
  [[nodiscard]] Outcome kvsided(Words flags) const {
    flags.insert(flags.begin(), {program("kvsided"), "--dir", scratch_ / "cache"});
    return run(std::move(flags));
  }

  // The words that run `script` as root of new namespaces of one kind, with the words that follow as "$@".
  static Words isolated(const char* kind, const std::string& script) {
    return {"unshare", "--map-root-user", "--mount", kind, "sh", "-ec", script, "sh"};
  }
  // The words that run kvsided in a network of its own, with 192.0.2.1 on used0 and 198.51.100.1 on other0.
  static Words on_two_interfaces() {
    Words command = isolated("--net", R"(PATH=$PATH:/usr/sbin:/sbin
      mount -t sysfs sysfs /sys
      ip link add used0 type veth peer name other0
      ip address add 192.0.2.1/24 dev used0
      ip address add 198.51.100.1/24 dev other0
      for link in lo used0 other0; do ip link set $link up; done
      until ip -brief link show used0 | grep -q ' UP '; do :; done
      exec "$@")");
    command.push_back(program("kvsided"));
    return command;
  }
  static bool can_isolate(const char* kind) { return run(isolated(kind, "true")).status == 0; }

  Scratch scratch_;
};

TEST_F(Start, AFlagBeatsAVariableWhichBeatsTheFile) {
  const std::string file = scratch_.write("kvside.toml", "size = '1MiB'\nmax-objects = 7\nlisten = '127.0.0.1:0'\n");
  const Sidecar sidecar({"--config", file, "--size", "3m"}, Sidecar::Start::kNow,
                        {"env", "KVSIDE_SIZE=2MiB", "KVSIDE_MAX_OBJECTS=9", program("kvsided")});
  const nlohmann::json stats = report(sidecar, "stats");
  EXPECT_EQ(stats.at("bytes_capacity"), 3 * kMiB);
  EXPECT_EQ(stats.at("max_objects"), 9);
  EXPECT_EQ(stats.at("devices"), "lo");
}

TEST_F(Start, TakesAFileAsEditorsSaveIt) {
  const Sidecar sidecar(
      {"--config", scratch_.write("kvside.toml", "\xEF\xBB\xBF\r\nSize = \"16000kib\"\r\n\r\nEviction = 'LRU'")});
  EXPECT_EQ(sidecar.stat("max_objects"), 4000);
}

TEST_F(Start, AWrongSettingIsNamedAndLeavesNothingBehind) {
  EXPECT_TRUE(fails(kvsided({}), 2, "--size"));
  EXPECT_TRUE(fails(kvsided({"--size", "8GB"}), 2, "8GB"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--peer", "127.0.0.1:1"}), 2, "--listen"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--listen", "127.0.0.1"}), 2, "HOST:PORT"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--listen", "0.0.0.0:0"}), 2, "--cluster-key"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--listen", "127.0.0.1:0", "--devices", "nil0"}), 2, "nil0"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--transport", "udp"}), 2, "udp"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--transport", "rdma"}), 2, "--listen"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--listen", "127.0.0.1:0", "--transport", "rdma"}), 1, "no RDMA port"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--listen=127.0.0.1:0", "--transport=curve"}), 2, "--cluster-key"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--listen=127.0.0.1:0", "--streams=0"}), 2, "1 to 128"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--ucx-port=7071"}), 2, "--listen"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--peer-limit=half"}), 2, "--peer-limit"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--group=no such"}), 2, "no group"));
  EXPECT_TRUE(fails(kvsided({"--size", "1m", "--numa-nodes", "none"}), 2, "--numa-nodes"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("a", "size = '1m'\nsise = 1\n")}), 2,
                    "line 2: sise: no such setting; the nearest is size"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("c", "Listen_Address = ''")}), 2, "the nearest is listen\n"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("d", "generate = 'man'")}), 2, "no such setting"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("e", "[kvside]\nsize = '1m'")}), 2, "no tables"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("f", "\xFF\xFEs")}), 2, "UTF-8"));
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--maxobjects=9"}), 2, "the nearest is --max-objects"));
  EXPECT_TRUE(fails(kvsided({"--config", scratch_.write("b", "\nsize = 1MiB\n")}), 2, "line 2"));
  EXPECT_FALSE(std::filesystem::exists(scratch_ / "cache"));
}

TEST_F(Start, AValueThatWouldBeMisreadOrIgnoredIsRefusedByName) {
  const auto with = [&](const std::string& line) {
    return kvsided({"--config", scratch_.write("kvside.toml", "size = '1m'\nsmall-pages = false\n" + line)});
  };
  EXPECT_TRUE(fails(with("disk = false"), 2, "line 3: --disk: takes a value, not true or false"));
  EXPECT_TRUE(fails(with("disk = '~/cache'"), 2, "line 3: --disk: only a shell knows ~"));
  EXPECT_TRUE(fails(with("http = 9100"), 2, R"(--http "9100" is not an address)"));
  EXPECT_TRUE(fails(with("directory-ca = 'ca.pem'"), 2, "--directory-ca needs --directory"));
}

TEST_F(Start, AMisspeltVariableIsNamedAndThoseOfKubernetesAreNot) {
  for (const auto& [typed, meant] : {std::pair{"SISE", "SIZE"}, {"PEERS", "PEER"}, {"MAXOBJECTS", "MAX_OBJECTS"}}) {
    const std::string variable = fmt::format("KVSIDE_{}", typed);
    EXPECT_TRUE(fails(run({"env", variable + "=1", program("kvsided"), "--size=1m", "--dir", scratch_ / "cache"}), 2,
                      fmt::format("{} is no setting; the nearest is KVSIDE_{}\n", variable, meant)));
  }
  const Sidecar sidecar({"--size=1m"}, Sidecar::Start::kNow,
                        {"env", "KVSIDE_PORT=tcp://", "KVSIDE_HTTP_PORT=tcp://", "KVSIDE_HTTP_SERVICE_HOST=h",
                         "KVSIDE_PORT_80_TCP_ADDR=h", "KVSIDE_OF_A_SCRIPT=1", program("kvsided")});
  const std::string log = sidecar.process().err();
  EXPECT_TRUE(contains(log, "warning the variable KVSIDE_OF_A_SCRIPT is no setting"));
  EXPECT_EQ(log.find("the variable"), log.rfind("the variable")) << log;
}

TEST_F(Start, AClientSaysWhyItFindsNoSidecar) {
  const auto ping = [](Words words) {
    words.insert(words.end(), {program("kvctl"), "--timeout=0.05", "ping"});
    return run(words).err;
  };
  EXPECT_TRUE(contains(ping({"env", "KVSIDE_DIR=" + scratch_ / "absent"}), "that directory does not exist"));
  if (!can_isolate("--mount")) GTEST_SKIP() << "needs a mount namespace";

  // A user namespace with no users has no rights beyond those of its owner.
  const Sidecar sidecar({"--size=1m"});
  for (const auto& [mode, remedy] : {std::pair{"0", "start kvsided with --group"}, {"070", "add this user to"}}) {
    ASSERT_EQ(run({"chmod", mode, sidecar.dir()}).status, 0);
    const std::string error = ping({"env", "KVSIDE_DIR=" + sidecar.dir(), "unshare", "--user"});
    EXPECT_TRUE(contains(error, remedy) && contains(error, "has the owner")) << error;
  }
  ASSERT_EQ(run({"chmod", "700", sidecar.dir()}).status, 0);

  // With a /dev/shm of its own, in which the default directory is missing.
  Words words = isolated("--mount", R"(mount -t tmpfs tmpfs /dev/shm; mkdir /dev/shm/ours; : >/dev/shm/ours/control.sock
    KVSIDE_DIRECTORY=/dev/shm/ours exec "$@")");
  EXPECT_TRUE(contains(ping(words), R"("KVSIDE_DIRECTORY" names a sidecar's directory)"));
}

TEST_F(Start, AnArenaLargerThanItsTmpfsIsRefusedWithBothSizes) {
  if (!can_isolate("--mount")) GTEST_SKIP() << "needs a mount namespace";
  std::filesystem::create_directory(scratch_ / "shm");
  Words words = isolated("--mount", R"(mount -t tmpfs -o size=64m tmpfs "$1"
    "$2" --dir "$1/kvside" --size 1GiB || { status=$?; ls -A "$1"; exit $status; })");
  words.insert(words.end(), {scratch_ / "shm", program("kvsided")});
  const Outcome outcome = run(words);
  for (const char* part : {"1 GiB", "64 MiB", "--shm-size"}) EXPECT_TRUE(fails(outcome, 1, part));
  EXPECT_EQ(outcome.out, "");
}

// The addresses, in the kernel's hex, on which the sidecar's network namespace listens.
std::set<std::string> listening_hosts(const Sidecar& sidecar) {
  std::set<std::string> hosts;
  for (const char* table : {"tcp", "tcp6"}) {
    std::ifstream sockets(fmt::format("/proc/{}/net/{}", sidecar.process().pid(), table));
    for (std::string number, local, remote, state; sockets >> number >> local >> remote >> state;) {
      if (state == "0A") hosts.insert(local.substr(0, local.find(':')));
      std::getline(sockets, state);
    }
  }
  return hosts;
}

TEST_F(Start, UsesOnlyTheInterfaceThatItWasGiven) {
  if (!can_isolate("--net")) GTEST_SKIP() << "needs a network namespace";
  Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kNow, on_two_interfaces());
  EXPECT_TRUE(listening_hosts(sidecar).empty());

  sidecar.restart({"--listen", "192.0.2.1:7070", "--insecure"});
  EXPECT_EQ(listening_hosts(sidecar), std::set<std::string>{"010200C0"});
  EXPECT_EQ(report(sidecar, "stats").at("devices"), "used0");
}

TEST_F(Start, ListensBeyondLoopbackOnlyWithAKeyOrWhenToldTo) {
  if (!can_isolate("--net")) GTEST_SKIP() << "needs a network namespace";
  Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kLater, on_two_interfaces());
  for (const Words& flags : {Words{"--listen=192.0.2.1:7070"}, Words{"--listen=0.0.0.0:7070", "--devices=lo"},
                             Words{"--listen=127.0.0.1:7070", "--devices=lo,used0"}}) {
    sidecar.launch(flags);
    ASSERT_FALSE(sidecar.await()) << flags[0];
    for (const char* remedy : {"--cluster-key", "--insecure"}) {
      EXPECT_TRUE(fails({sidecar.process().wait(), "", sidecar.process().err()}, 2, remedy));
    }
  }
  sidecar.start({"--listen=192.0.2.1:7070", "--insecure"});
  EXPECT_TRUE(contains(sidecar.process().err(), "warning with --insecure"));
  sidecar.restart({"--listen=0.0.0.0:7070", "--transport", "curve", "--cluster-key", rig::keygen(scratch_ / "key")});
  EXPECT_EQ(listening_hosts(sidecar), std::set<std::string>{"00000000"});
}

TEST_F(Start, ATakenPortLeavesTheCacheAsItWas) {
  const Port port;
  const Sidecar other({"--size", "1MiB", "--listen", port.address()});
  Sidecar sidecar({"--size", "1MiB"});
  Client(sidecar.dir()).store({"k"}, kKiB);
  sidecar.stop();
  const Words command{program("kvsided"), "--dir", sidecar.dir(), "--size=2m", "--wipe", "--listen", port.address()};
  EXPECT_TRUE(fails(run(command), 1, port.address()));
  sidecar.start();
  EXPECT_EQ(sidecar.stat("objects"), 1);
}

TEST_F(Start, APeerWhoseHostIsOffCountsAsSilent) {
  if (!can_isolate("--net")) GTEST_SKIP() << "needs a network namespace";
  // ARP gives up long before the timeout does.
  const Sidecar sidecar(
      {"--size=1m", "--listen=192.0.2.1:7070", "--peer=192.0.2.9:7070", "--peer-timeout=20", "--insecure"},
      Sidecar::Start::kNow, on_two_interfaces());
  const auto state = [&] { return report(sidecar, "peers").at("peers").at(0).at("state"); };
  ASSERT_TRUE(eventually([&] { return state() != "connecting"; }));
  EXPECT_EQ(state(), "silent");
}

TEST_F(Start, ANameThatNeverResolvesHoldsUpNoOtherPeer) {
  if (!can_isolate("--mount")) GTEST_SKIP() << "needs a mount namespace";
  const Port far_port, near_port;
  const Sidecar far(patient_peer_flags("1MiB", far_port, {}));
  Client(far.dir()).store({"k"}, kKiB);
  // The only source of names is a pipe that nobody writes.
  Words command = isolated("--mount", R"(mkfifo "$1"; mount --bind "$1" /etc/hosts
    mount --bind "$2" /etc/nsswitch.conf; shift 2; exec "$@")");
  command.insert(command.end(), {scratch_ / "hosts", scratch_.write("nsswitch", "hosts: files\n"), program("kvsided"),
                                 "--peer=stuck.invalid:7070"});
  Sidecar near(patient_peer_flags("1MiB", near_port, {&far_port}), Sidecar::Start::kNow, command);
  EXPECT_TRUE(holds_patterns(Client(near.dir()).lock({"k"}), {"k"}, kKiB));
  EXPECT_EQ(near.stop(), 0);
}

TEST_F(Start, PlacesTheArenaWithoutTheCallsThatAContainerLacks) {
  Process sidecar([&] {
    std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    for (const uint32_t call : {SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy, SYS_move_pages}) {
      filter.insert(filter.end(),
                    {BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)});
    }
    filter.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
    const sock_fprog rules{static_cast<uint16_t>(filter.size()), filter.data()};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &rules) != 0)
      return 9;
    return execl(program("kvsided").c_str(), "kvsided", "--dir", (scratch_ / "cache").c_str(), "--size=4m",
                 "--numa-nodes=all", nullptr);
  });
  ASSERT_TRUE(eventually([&] { return contains(sidecar.err(), "ready in") || !sidecar.running(); }));
  ASSERT_TRUE(sidecar.running()) << sidecar.err();
  const Client client(scratch_ / "cache");
  for (const int node : {0, 999, -1}) {
    check(kvs_set_numa_node(client.get(), node));
    client.store({std::to_string(node)}, kKiB);
  }
  EXPECT_EQ(client.stat("objects"), 3);
  EXPECT_EQ(kvs_set_numa_node(client.get(), -2), KVS_INVALID);
}

TEST_F(Start, GivesClientsHugePagesUnlessToldNotTo) {
  constexpr int kCollapse = 25;
  if (madvise(nullptr, 0, kCollapse) != 0 ||
      !contains(run({"cat", "/sys/kernel/mm/transparent_hugepage/shmem_enabled"}).out, "[never]")) {
    GTEST_SKIP() << "needs Linux 6.1, and a tmpfs that has huge pages only on request";
  }
  const auto huge_kib = [](const Words& flags) {
    const Sidecar sidecar(flags);
    const Client client(sidecar.dir());
    client.store({"large"}, 32 * kMiB);
    return std::stoul(
        run({"awk", "/ShmemPmdMapped/ { print $2 }", fmt::format("/proc/{}/smaps_rollup", getpid())}).out);
  };
  EXPECT_GT(huge_kib({"--size", "32MiB"}), 0);
  EXPECT_EQ(huge_kib({"--size", "32MiB", "--small-pages"}), 0);
}

TEST_F(Start, ACacheThatIsNotOnTmpfsIsTrustedOnlyUntilTheNextBoot) {
  // In namespaces of its own, where the boot has this id. It says whether the cache has an object, and stores one.
  const auto boots_with_object = [&](const std::string& dir, const std::string& boot) {
    const Words command = isolated("--ipc", R"(mount --bind "$1" /proc/sys/kernel/random/boot_id; shift; exec "$@")");
    Words words = command;
    words.insert(words.end(), {scratch_.write("boot", boot), program("kvsided"), "--size=1m", "--dir", dir});
    const Process sidecar(words);
    const Client client(dir);
    const bool has_object = client.read("k").has_value();
    client.store({"k"}, kKiB);
    return has_object;
  };
  std::string on_disk = "/var/tmp/kvside-test-XXXXXX";
  ASSERT_NE(mkdtemp(on_disk.data()), nullptr);
  const std::shared_ptr<void> removes(nullptr, [&](void* /*none*/) { std::filesystem::remove_all(on_disk); });
  if (run(isolated("--ipc", "true")).status != 0 || run({"stat", "-fc%T", on_disk}).out == "tmpfs\n") {
    GTEST_SKIP() << "needs namespaces, and a /var/tmp on a disk";
  }
  EXPECT_FALSE(boots_with_object(on_disk, "first"));
  EXPECT_TRUE(boots_with_object(on_disk, "first"));
  EXPECT_FALSE(boots_with_object(on_disk, "second"));
  // Records that name no boot go by their time.
  for (const bool is_old : {false, true}) {
    Mapping(open_file(on_disk + "/records", O_RDWR), Access::kWrite).at<RunsRecord>(kRunsOffset)->boot = 0;
    ASSERT_EQ(run({"touch", "-d", is_old ? "2001-01-01" : "now", on_disk + "/records"}).status, 0);
    EXPECT_EQ(boots_with_object(on_disk, "second"), !is_old);
  }
}

TEST_F(Start, SomebodyElsesFileNamedRecordsIsLeftAlone) {
  std::filesystem::create_directory(scratch_ / "cache");
  const std::string file = scratch_.write("cache/records", "of another program");
  EXPECT_TRUE(fails(kvsided({"--size=1m", "--wipe"}), 2, "is not kvsided's"));
  EXPECT_EQ(run({"cat", file}).out, "of another program");
}

}  // namespace
}  // namespace kvside::test

// docs/protocol.md, spoken over a plain REQ socket with another msgpack library than the product's.
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "support/harness.h"

namespace kvside::test {
namespace {

using Map = nlohmann::json;

class Protocol : public testing::Test {
 protected:
  static constexpr uint64_t kSession = 0x123456789abc;

  struct Place {
    uint64_t offset, size;
    uint32_t checksum, flags;
  };

  Protocol() {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::rcvtimeo, 20000);
    socket_.connect("ipc://" + sidecar_.dir() + "/control.sock");
  }

  Map exchange(std::string_view frame) {
    zmq::message_t reply;
    if (!socket_.send(zmq::buffer(frame), zmq::send_flags::none) || !socket_.recv(reply)) return {{"status", -1}};
    return Map::from_msgpack(reply.to_string_view());
  }
  // Adds the session, and an id if there is none.
  Map ask(Map request) {
    request.emplace("session", kSession);
    request.emplace("id", ++last_id_);
    std::string frame;
    Map::to_msgpack(request, frame);
    Map reply = exchange(frame);
    EXPECT_EQ(reply.value("id", Map(0)), request["id"]);
    return reply;
  }
  int status(const Map& request) { return ask(request).value("status", 0); }

  void set_lock(uint64_t session, short type) const {
    struct flock lock {
      .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(session), .l_len = 1
    };
    ASSERT_EQ(fcntl(lock_.get(), F_OFD_SETLK, &lock), 0);
  }
  void attach() {
    set_lock(kSession, F_RDLCK);
    ASSERT_EQ(ask({{"verb", "hello"}, {"version", 1}, {"name", "by hand"}}).value("version", 0), 1);
  }

  static std::vector<Place> places(const Map& reply) {
    const std::vector<uint8_t>& bytes = reply.at("extents").get_binary();
    std::vector<Place> all(bytes.size() / 24);
    std::memcpy(all.data(), bytes.data(), bytes.size());
    return all;
  }
  static Map in_default(const char* verb, const Words& keys, const Map& more = Map::object()) {
    Map request{{"verb", verb}, {"namespaces", {"default"}}, {"keys", keys}};
    request.update(more);
    return request;
  }

  // A number of kB from the sidecar's /proc/PID/status.
  uint64_t memory_kb(const std::string& name) const {
    std::ifstream status(fmt::format("/proc/{}/status", sidecar_.process().pid()));
    std::string word;
    while (status >> word && word != name + ":") continue;
    status >> word;
    return std::stoull(word);
  }

  Sidecar sidecar_{{"--size", "1MiB"}};
  Client library_{sidecar_.dir()};
  Fd lock_{open((sidecar_.dir() + "/lock").c_str(), O_RDONLY | O_CLOEXEC)};
  Fd arena_{open((sidecar_.dir() + "/arena").c_str(), O_RDWR | O_CLOEXEC)};
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::req};
  uint64_t last_id_ = 0;
};

TEST_F(Protocol, AClientWrittenFromTheManualStoresAndReads) {
  const Map pong = ask({{"verb", "ping"}});
  EXPECT_EQ(pong.at("arena_bytes"), kMiB);
  EXPECT_NE(pong.at("arena_id"), pong.at("incarnation"));
  attach();
  library_.store({"a"}, 100);

  const Map reserved = ask(in_default("reserve", {"a", "b", "c"}, {{"sizes", {1, 9, 2 * kMiB}}}));
  const std::vector slots = places(reserved);
  ASSERT_EQ(slots.size(), 2);
  EXPECT_EQ(slots[0].flags, 1);
  EXPECT_EQ(slots[1].flags, 4);
  ASSERT_EQ(pwrite(arena_.get(), "123456789", 9, slots[1].offset), 9);
  const Map commit{{"verb", "commit"}, {"target", reserved["id"]}, {"checksums", {0, 0xe3069283, 0}}};
  EXPECT_EQ(ask(commit).at("statuses"), Map({0, 0, 4}));
  EXPECT_EQ(status(commit), 3);
  EXPECT_EQ(library_.read("b"), "123456789");

  EXPECT_EQ(ask(in_default("lookup", {"a", "c", "b"})).at("count"), 1);
  EXPECT_EQ(ask(in_default("lookup", {"a", "c", "b"}, {{"each", true}})).at("found"), Map::binary({1, 0, 1}));
  const Map lease = ask(in_default("lock", {"a", "b", "c"}));
  EXPECT_EQ(lease.at("count"), 3);
  EXPECT_EQ(lease.at("ranks"), 1);
  ASSERT_EQ(places(lease).size(), 2);
  std::string bytes(places(lease)[0].size, '\0');
  ASSERT_EQ(pread(arena_.get(), bytes.data(), bytes.size(), places(lease)[0].offset), 100);
  EXPECT_EQ(bytes, pattern("a", 100));
  EXPECT_EQ(places(ask({{"verb", "result"}, {"target", lease["id"]}, {"first", 1}})).at(0).checksum, 0xe3069283);

  EXPECT_EQ(status({{"verb", "unlock"}, {"target", lease["id"]}, {"indices", {0}}}), 0);
  const Map joined = ask({{"verb", "join"}, {"owner", kSession}, {"target", lease["id"]}});
  EXPECT_EQ(places(joined).at(0).flags, 0);
  EXPECT_EQ(status({{"verb", "unlock"}, {"target", lease["id"]}}), 0);
  EXPECT_EQ(status({{"verb", "result"}, {"target", lease["id"]}}), 3);
  EXPECT_EQ(ask(in_default("remove", {"a", "c"})).at("count"), 1);
  EXPECT_EQ(ask(in_default("list", {})).at("keys"), Map::array({Map::binary({'b'})}));
  EXPECT_EQ(ask(in_default("flush", {})).at("count"), 1);
  EXPECT_EQ(status({{"verb", "abort"}, {"target", ask(in_default("reserve", {"d"}, {{"sizes", {1}}}))["id"]}}), 0);
  EXPECT_TRUE(contains(ask({{"verb", "report"}, {"topic", "leases"}}).at("json"), "by hand"));
  EXPECT_EQ(status({{"verb", "close"}}), 0);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Protocol, TheManualNamesEveryFieldOfEveryReport) {
  std::string manual;
  std::getline(std::ifstream(KVSIDE_SOURCE_DIR "/docs/protocol.md"), manual, '\0');
  library_.store({"a"}, 1);
  const Lease lease = library_.lock({"a"});
  for (const char* topic : {"stats", "namespaces", "sessions", "leases"}) {
    const Map fields = Map::parse(library_.report(topic)).flatten();
    for (const auto& [path, value] : fields.items()) {
      EXPECT_NE(manual.find('`' + path.substr(path.rfind('/') + 1) + '`'), std::string::npos) << topic << path;
    }
  }
}

TEST_F(Protocol, ASessionNeedsItsLockAndEndsWithIt) {
  EXPECT_EQ(status(in_default("lock", {"a"})), KVS_NO_SESSION);
  EXPECT_EQ(status({{"verb", "hello"}, {"version", 1}}), KVS_NO_SESSION);
  attach();
  EXPECT_EQ(status(in_default("lock", {"a"}, {{"id", 0}})), KVS_INVALID);
  EXPECT_EQ(status(in_default("lock", {"a"})), KVS_OK);
  set_lock(kSession, F_UNLCK);
  EXPECT_TRUE(settles(sidecar_));
  EXPECT_EQ(status(in_default("lock", {"a"})), KVS_NO_SESSION);
}

TEST_F(Protocol, ARepeatGetsTheSameHold) {
  attach();
  library_.store({"a"}, 1);
  for (const Map& request : {in_default("lock", {"a"}, {{"id", 100}}),
                             Map{{"verb", "join"}, {"id", 101}, {"owner", kSession}, {"target", 100}},
                             in_default("reserve", {"b"}, {{"id", 102}, {"sizes", {64}}})}) {
    const Map first = ask(request);
    EXPECT_TRUE(first.contains("extents"));
    EXPECT_EQ(ask(request), first);
  }
  EXPECT_EQ(status(in_default("lock", {"a"}, {{"id", 102}})), KVS_INVALID);
  EXPECT_EQ(library_.stat("leases"), 2);
  EXPECT_EQ(library_.stat("bytes_reserved"), 64);
  EXPECT_EQ(library_.stat("keys_asked"), 1);
}

TEST_F(Protocol, ARequestThatItsReleaseOvertookHoldsNothing) {
  attach();
  EXPECT_EQ(status({{"verb", "unlock"}, {"target", 100}}), KVS_NOT_FOUND);
  EXPECT_EQ(status({{"verb", "ping"}, {"release", {102}}}), KVS_OK);
  EXPECT_EQ(status(in_default("lock", {"a"}, {{"id", 101}})), KVS_OK);
  for (const uint64_t later : {0, 300}) {
    for (uint64_t id = 1000; id < 1000 + later; ++id) ask({{"verb", "abort"}, {"target", id}});
    EXPECT_EQ(status(in_default("lock", {"a"}, {{"id", 100}})), KVS_STALE);
    EXPECT_EQ(status(in_default("reserve", {"a"}, {{"id", 102}, {"sizes", {1}}})), KVS_STALE);
    EXPECT_EQ(status(in_default("lock", {"a"}, {{"id", 101}})), KVS_OK);
  }
  EXPECT_EQ(library_.stat("leases") + library_.stat("reservations"), 1);
}

TEST_F(Protocol, ANewerVersionWorksOrIsRefusedWithBothNamed) {
  set_lock(kSession, F_RDLCK);
  const Map unknown{{"nested", {1, -2, 3.5, nullptr, {{"keys", "x"}}}}};
  EXPECT_EQ(ask({{"verb", "hello"}, {"version", 7}, {"oldest_version", 1}, {"later", unknown}}).at("version"), 1);
  for (const int version : {0, 7}) {
    const Map refusal = ask({{"verb", "hello"}, {"version", version}});
    EXPECT_EQ(refusal.at("status"), KVS_VERSION_MISMATCH);
    EXPECT_TRUE(contains(refusal.at("error"), fmt::format("versions {0} to {0}, and this sidecar 1 to 1", version)));
  }
}

TEST(ProtocolOfALaterSidecar, TheLibraryPassesItsRefusalOn) {
  const Scratch scratch;
  scratch.write("lock", "");
  zmq::context_t context;
  zmq::socket_t later(context, zmq::socket_type::rep);
  later.set(zmq::sockopt::rcvtimeo, 10);
  later.bind("ipc://" + scratch / "control.sock");
  const std::jthread server([&](const std::stop_token& stop) {
    for (zmq::message_t frame; !stop.stop_requested();) {
      if (!later.recv(frame)) continue;
      const bool is_hello = Map::from_msgpack(frame.to_string_view()).at("verb") == "hello";
      const Map reply = is_hello ? Map{{"status", 9}, {"error", "you speak 1, and I speak 2"}} : Map::object();
      later.send(zmq::buffer(Map::to_msgpack(reply)), zmq::send_flags::none);
    }
  });
  EXPECT_EQ(status_of([&] { const Client client(scratch / ""); }), KVS_VERSION_MISMATCH);
  EXPECT_STREQ(kvs_last_error(), "you speak 1, and I speak 2");
}

TEST_F(Protocol, MalformedFramesGetAnErrorEachAndTakeNoMemory) {
  const std::vector<std::pair<std::string, std::string>> frames{
      {"", "cut short"},
      {"\xc1", "not msgpack"},
      {"\x91\x01", "not a map"},
      {"\x81\x01\x01", "not a string"},
      {"\x80\x80", "not one msgpack map"},
      {"\x81\xa4verb\xa4pi", "cut short"},
      {"\x81\xa4verb\xa3\x66\n\xff", R"(no verb "f\n\xff")"},
      {"\x81\xa4verb\x07", "\"verb\" has the wrong type"},
      {"\x81\xa2id\xff", "\"id\" has the wrong type"},
      {"\x81\xa4keys\x91\x90", "\"keys\" has the wrong type"},
      {"\x81\xa4verb\xdb\xff\xff\xff\xff", "cut short"},
      {"\x81\xa1x\xc9\xff\xff\xff\xff\x01", "cut short"},
      {"\x81\xa4keys\xdc\xff\xff", "cut short"},
      {"\x81\xa4keys\xdd\xff\xff\xff\xff", "limit of 65536"},
      {"\xdf\xff\xff\xff\xff", "values"},
      {"\x81\xa1x" + std::string(8, '\x91') + "\x01", "limit of 8 levels"}};
  const uint64_t resident = memory_kb("VmHWM");
  const uint64_t mapped = memory_kb("VmPeak");
  for (int round = 0; round < 20; ++round) {
    for (const auto& [frame, cause] : frames) ASSERT_TRUE(contains(exchange(frame).value("error", ""), cause));
  }
  EXPECT_LT(memory_kb("VmHWM") - resident, 32 * 1024);
  EXPECT_LT(memory_kb("VmPeak") - mapped, 1024 * 1024);

  EXPECT_FALSE(exchange("\x82\xa4verb\xa4ping\xa1x" + std::string(7, '\x91') + "\x01").contains("status"));
  EXPECT_TRUE(contains(exchange(std::string(8 * kMiB + 1, '\x80')).value("error", ""), "limit of 8 MiB"));
  socket_.send(zmq::str_buffer("\x80"), zmq::send_flags::sndmore);
  EXPECT_TRUE(contains(exchange("\x80").value("error", ""), "one frame"));
  library_.store({"a"}, 1);
  EXPECT_EQ(ask(in_default("lookup", {"a"})).at("count"), 1);
}

TEST_F(Protocol, TheSidecarTrustsNoCountOrIndex) {
  attach();
  library_.store({"a"}, 1);
  const Map lease = ask(in_default("lock", {"a"}))["id"];
  const Map reservation = ask(in_default("reserve", {"b"}, {{"sizes", {1}}}))["id"];
  const std::vector<std::pair<Map, kvs_status>> requests{
      {{{"verb", "lock"}, {"keys", {"a"}}}, KVS_INVALID},
      {in_default("lock", {""}), KVS_INVALID},
      {in_default("lock", {std::string(65, 'k')}), KVS_LIMIT},
      {in_default("lock", {"a"}, {{"namespaces", {std::string(1025, 'n')}}}), KVS_LIMIT},
      {in_default("lock", {"a"}, {{"namespaces", {std::string(1, '\0')}}}), KVS_INVALID},
      {in_default("lock", {"a"}, {{"layouts", {std::string(1025, 'l')}}}), KVS_LIMIT},
      {in_default("lookup", {"a"}, {{"namespaces", Words(257, "n")}}), KVS_LIMIT},
      {in_default("lookup", Words(1025, "a"), {{"namespaces", Words(256, "n")}}), KVS_LIMIT},
      {in_default("reserve", {"c", "d"}, {{"sizes", {1}}}), KVS_INVALID},
      {in_default("reserve", {"c"}, {{"sizes", {1}}, {"parent", std::string(65, 'k')}}), KVS_LIMIT},
      {in_default("flush", {}, {{"namespaces", {"default", "other"}}}), KVS_INVALID},
      {in_default("list", {}, {{"first", UINT64_MAX}}), KVS_OK},
      {{{"verb", "commit"}, {"target", reservation}, {"checksums", {1, 2}}}, KVS_INVALID},
      {{{"verb", "commit"}, {"target", lease}, {"checksums", {1}}}, KVS_NOT_FOUND},
      {{{"verb", "unlock"}, {"target", lease}, {"indices", {UINT64_MAX}}}, KVS_INVALID},
      {{{"verb", "unlock"}, {"target", reservation}, {"indices", {0}}}, KVS_NOT_FOUND},
      {{{"verb", "result"}, {"target", lease}, {"first", UINT64_MAX}, {"timeout_ms", UINT64_MAX}}, KVS_OK},
      {{{"verb", "hello"}, {"version", 1}, {"session", UINT64_MAX}}, KVS_NO_SESSION},
      {{{"verb", "hello"}, {"version", 1}, {"session", INT64_MAX}}, KVS_NO_SESSION}};
  for (const auto& [request, expected] : requests) EXPECT_EQ(status(request), expected) << request.dump().substr(0, 99);
  EXPECT_EQ(library_.stat("bytes_held"), 128);
}

TEST_F(Protocol, SessionsEndAtTheirLimitAndTheDeadMakeRoom) {
  // The library has one already.
  for (uint64_t session = 2; session < 2 * 1024; session += 2) {
    set_lock(session, F_RDLCK);
    ASSERT_EQ(status({{"verb", "hello"}, {"version", 1}, {"session", session}}), KVS_OK);
  }
  EXPECT_EQ(status_of([&] { const Client more(sidecar_.dir()); }), KVS_LIMIT);
  EXPECT_TRUE(contains(kvs_last_error(), "limit of 1024 sessions"));
  EXPECT_TRUE(contains(kvctl(sidecar_, {"--json", "stats"}).out, R"("sessions":1024)"));
  EXPECT_EQ(std::ranges::count(kvctl(sidecar_, {"sessions"}).out, '\n'), 1024);
  EXPECT_TRUE(fails(kvctl(sidecar_, {"get", "k"}), 3, "limit of 1024 sessions"));
  set_lock(2, F_UNLCK);
  EXPECT_EQ(sidecar_.stat("sessions"), 1024);
}

}  // namespace
}  // namespace kvside::test

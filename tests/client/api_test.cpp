// Each function of kvside.h against its comment.
#include <poll.h>

#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "base/memory.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

class Api : public testing::Test {
 protected:
  Api() { client_.store({"a", "b", "d"}, kKiB); }

  bool has_news() const {
    pollfd event{.events = POLLIN};
    check(kvs_event_fd(raw_, &event.fd));
    return poll(&event, 1, 0) == 1;
  }

  Faults faults_;
  Sidecar sidecar_{{"--size", "1MiB", "--eviction", "lru"}, Sidecar::Start::kNow, faults_.command()};
  Client client_{sidecar_.dir()};
  kvs_client* raw_ = client_.get();
  const Words abcd_{"a", "b", "c", "d"};
  const std::vector<kvs_bytes> keys_ = views(abcd_);
  kvs_query query_ = client_.query(keys_);
  kvs_batch batch_ = client_.batch(keys_);
  kvs_lock_result result_{.struct_size = sizeof result_};
  kvs_id id_ = 0;
  size_t count_ = 0;
};

// The call failed in this way, and its message names the cause.
testing::AssertionResult is_refused(kvs_status status, kvs_status expected, const std::string& cause) {
  if (status != expected) return testing::AssertionFailure() << kvs_status_name(status) << ": " << kvs_last_error();
  return contains(kvs_last_error(), cause);
}

TEST(ApiAlone, NamesItsVersionAndEachStatus) {
  EXPECT_STREQ(kvs_version(), KVSIDE_VERSION);
  std::set<std::string> names;
  for (int status = 0; status <= kLastStatus; ++status) names.insert(kvs_status_name(to_status(status)));
  EXPECT_EQ(names.size(), kLastStatus + 1);
  EXPECT_STREQ(kvs_status_name(KVS_NO_ROOM), "no room");
  kvs_close(nullptr);
  kvs_close_namespace(nullptr);
  kvs_free(nullptr);
}

TEST(ApiAlone, EachThreadHasItsOwnLastError) {
  EXPECT_EQ(kvs_ping(nullptr), KVS_INVALID);
  std::async(std::launch::async, [] {
    EXPECT_STREQ(kvs_last_error(), "");
    EXPECT_TRUE(is_refused(kvs_connect("", nullptr, nullptr), KVS_INVALID, "out"));
  }).get();
  EXPECT_STREQ(kvs_last_error(), "the client is NULL");
}

TEST(ApiAlone, ConnectFailsClearlyOrWaitsForTheSidecar) {
  Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kLater);
  auto early = std::async(std::launch::async, [&] { return Client(sidecar.dir()).stat("objects"); });
  kvs_options options{.struct_size = sizeof options, .timeout_ms = 50};
  auto* client = reinterpret_cast<kvs_client*>(&options);
  EXPECT_TRUE(is_refused(kvs_connect(sidecar.dir().c_str(), &options, &client), KVS_TIMEOUT, sidecar.dir()));
  EXPECT_EQ(client, nullptr);
  EXPECT_TRUE(is_refused(kvs_connect(std::string(200, 'd').c_str(), &options, &client), KVS_INVALID, "shorter"));
  options.flags = 1U << 31U;
  EXPECT_TRUE(is_refused(kvs_connect(sidecar.dir().c_str(), &options, &client), KVS_INVALID, "flag"));
  sidecar.start();
  EXPECT_EQ(early.get(), 0);
}

// Chunks of four tokens. The expected keys come from Python's hashlib, and docs/protocol.md lists them.
std::string derive_in_hex(std::string_view seed, const std::vector<uint32_t>& tokens) {
  std::vector<uint8_t> keys(tokens.size() / 4 * KVS_DERIVED_KEY_BYTES);
  check(kvs_derive_keys(as_bytes(seed), tokens.data(), tokens.size(), 4, keys.data()));
  return fmt::format("{:02x}", fmt::join(keys, ""));
}

TEST(ApiAlone, FreshProcessesDeriveTheDocumentedKeys) {
  const Words vectors{"fe3a6195cd770b5ac51b1080af95a08f181fa318612a819d757f210d9551417f",
                      "352b458a8cfb45e8d1445b1b2844449989bcf1dd9531426f0eb0262b42f3312f",
                      "177a524d7a1d19f4baf68ded78e0c51fa3b6eaf2ad77b1ee8fe8b18b73e613e6"};
  for (int i = 0; i < 2; ++i) {
    Process child([] {
      const std::string keys = derive_in_hex("", {1, 2, 3, 4, 5, 6, 7, 8, 9}) + derive_in_hex("tenant-a", {1, 2, 3, 4});
      return dprintf(STDOUT_FILENO, "%s", keys.c_str()) < 0 ? 1 : 0;
    });
    EXPECT_EQ(child.wait(), 0);
    EXPECT_EQ(child.out(), vectors[0] + vectors[1] + vectors[2]);
  }
  std::string manual;
  std::getline(std::ifstream(KVSIDE_SOURCE_DIR "/docs/protocol.md"), manual, '\0');
  for (const std::string& key : vectors) EXPECT_NE(manual.find(key), std::string::npos) << key;
}

TEST(ApiAlone, AChainOfKeysContinuesFromItsLast) {
  const std::array<uint32_t, 4> tokens{1, 2, 3, UINT32_MAX};
  std::string first(KVS_DERIVED_KEY_BYTES, '\0');
  auto* const out = reinterpret_cast<uint8_t*>(first.data());
  check(kvs_derive_keys({}, tokens.data(), 4, 4, out));
  EXPECT_TRUE(derive_in_hex("", {1, 2, 3, UINT32_MAX, 5, 6, 7, 8}).ends_with(derive_in_hex(first, {5, 6, 7, 8})));
  EXPECT_EQ(kvs_derive_keys({}, tokens.data(), 3, 4, nullptr), KVS_OK);
  EXPECT_TRUE(is_refused(kvs_derive_keys({}, tokens.data(), 4, 0, out), KVS_INVALID, "at least one token"));
  EXPECT_TRUE(is_refused(kvs_derive_keys({}, nullptr, 4, 4, out), KVS_INVALID, "tokens is NULL"));
  EXPECT_TRUE(is_refused(kvs_derive_keys({}, tokens.data(), 4, 4, nullptr), KVS_INVALID, "keys is NULL"));
  EXPECT_TRUE(is_refused(kvs_derive_keys({nullptr, 1}, tokens.data(), 4, 4, out), KVS_INVALID, "seed is NULL"));
}

TEST_F(Api, ConnectTakesItsOptionsAndTheVariable) {
  const std::string name = "line\n" + std::string(100, 'n');
  const kvs_options options{sizeof options, KVS_CONNECT_PREFAULT, 20000, 1, name.c_str()};
  setenv("KVSIDE_DIR", sidecar_.dir().c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  kvs_client* named = nullptr;
  check(kvs_connect(nullptr, &options, &named));
  unsetenv("KVSIDE_DIR");  // NOLINT(concurrency-mt-unsafe)
  EXPECT_TRUE(contains(client_.report("sessions"), R"("line\\n)" + std::string(59, 'n') + '"'));

  kvs_namespace* space = nullptr;
  check(kvs_open_namespace(named, "default", "", &space));
  check(kvs_lock(named, &query_, &id_));
  kvs_close(named);
  kvs_close_namespace(space);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Api, RefusesEveryNullThatItWouldFollow) {
  const Lease lease = client_.lock(abcd_);
  kvs_namespace* space = nullptr;
  char* json = nullptr;
  kvs_lease_token token{};
  std::array<size_t, 4> sizes{};
  std::array<kvs_slot, 4> slots{};
  const std::array<kvs_bytes, 4> no_values{{{}, {}, {nullptr, 1}, {}}};
  const kvs_query no_keys{sizeof no_keys, 0, query_.spaces, 1, nullptr, 1};
  const kvs_query no_spaces{sizeof no_spaces, 0, nullptr, 1, keys_.data(), 1};
  const kvs_query no_space{sizeof no_space, 0, &space, 1, keys_.data(), 1};
  const kvs_batch nowhere{sizeof nowhere, 0, nullptr, keys_.data(), 1};
  const kvs_list_fn visit = [](void*, kvs_bytes, size_t, uint32_t) { return 0; };
  const std::vector statuses{
      kvs_open_namespace(nullptr, "n", "", &space),
      kvs_open_namespace(raw_, nullptr, "", &space),
      kvs_open_namespace(raw_, "n", "", nullptr),
      kvs_reserve(nullptr, &batch_, sizes.data(), slots.data(), &id_),
      kvs_reserve(raw_, nullptr, sizes.data(), slots.data(), &id_),
      kvs_reserve(raw_, &nowhere, sizes.data(), slots.data(), &id_),
      kvs_reserve(raw_, &batch_, nullptr, slots.data(), &id_),
      kvs_reserve(raw_, &batch_, sizes.data(), nullptr, &id_),
      kvs_reserve(raw_, &batch_, sizes.data(), slots.data(), nullptr),
      kvs_commit(nullptr, 1, nullptr),
      kvs_abort(nullptr, 1),
      kvs_put(nullptr, &batch_, keys_.data(), nullptr),
      kvs_put(raw_, nullptr, keys_.data(), nullptr),
      kvs_put(raw_, &batch_, nullptr, nullptr),
      kvs_put(raw_, &batch_, no_values.data(), nullptr),
      kvs_lookup(nullptr, &query_, &count_, nullptr),
      kvs_lookup(raw_, nullptr, &count_, nullptr),
      kvs_lookup(raw_, &query_, nullptr, nullptr),
      kvs_lock(nullptr, &query_, &id_),
      kvs_lock(raw_, &no_keys, &id_),
      kvs_lock(raw_, &no_spaces, &id_),
      kvs_lock(raw_, &no_space, &id_),
      kvs_lock(raw_, &query_, nullptr),
      kvs_result(nullptr, lease.id(), 0, 0, &result_),
      kvs_result(raw_, lease.id(), 0, 0, nullptr),
      kvs_read(nullptr, nullptr, 0, nullptr),
      kvs_read(raw_, nullptr, 1, std::array<void*, 1>{&count_}.data()),
      kvs_read(raw_, lease.result().objects, 1, nullptr),
      kvs_read(raw_, lease.result().objects, 1, std::array<void*, 1>{}.data()),
      kvs_event_fd(raw_, nullptr),
      kvs_changed(raw_, nullptr, 1, &count_),
      kvs_changed(raw_, &id_, 1, nullptr),
      kvs_unlock(nullptr, 1),
      kvs_unlock_async(nullptr, 1),
      kvs_unlock_keys(raw_, lease.id(), nullptr, 1),
      kvs_share(nullptr, lease.id(), &token),
      kvs_share(raw_, lease.id(), nullptr),
      kvs_join(nullptr, token, &id_),
      kvs_join(raw_, token, nullptr),
      kvs_remove(raw_, nullptr, keys_.data(), 1, nullptr),
      kvs_remove(raw_, client_.space(), nullptr, 1, nullptr),
      kvs_flush(raw_, nullptr, nullptr),
      kvs_list(raw_, nullptr, visit, nullptr),
      kvs_list(raw_, client_.space(), nullptr, nullptr),
      kvs_report(raw_, nullptr, &json),
      kvs_report(raw_, "stats", nullptr),
  };
  EXPECT_EQ(statuses, std::vector(statuses.size(), KVS_INVALID));
  EXPECT_EQ(client_.stat("leases"), 1);
  EXPECT_EQ(client_.stat("reservations"), 0);
}

TEST_F(Api, StructsMayGrowButNotAskForMore) {
  struct {
    kvs_query query;
    uint64_t later_field;
  } longer{query_, 0};
  longer.query.struct_size = sizeof longer;
  EXPECT_EQ(kvs_lookup(raw_, &longer.query, &count_, nullptr), KVS_OK);
  longer.later_field = 1;
  EXPECT_TRUE(is_refused(kvs_lookup(raw_, &longer.query, &count_, nullptr), KVS_INVALID, "does not know"));
  query_.struct_size = result_.struct_size = 0;
  EXPECT_TRUE(is_refused(kvs_lock(raw_, &query_, &id_), KVS_INVALID, "struct_size"));
  EXPECT_TRUE(is_refused(kvs_result(raw_, 1, 0, 0, &result_), KVS_INVALID, "struct_size"));
  batch_.flags = 1U << 31U;
  EXPECT_TRUE(is_refused(kvs_put(raw_, &batch_, keys_.data(), nullptr), KVS_INVALID, "flag"));
}

TEST_F(Api, AnIdOfTheWrongKindIsNotFound) {
  const Lease lease = client_.lock(abcd_);
  const kvs_id reservation = client_.reserve({"new"}, kKiB).id;
  kvs_lease_token token{};
  check(kvs_share(raw_, lease.id(), &token));
  for (const kvs_status status :
       {kvs_commit(raw_, lease.id(), nullptr), kvs_abort(raw_, lease.id()), kvs_unlock(raw_, reservation),
        kvs_unlock_async(raw_, reservation), kvs_unlock_keys(raw_, reservation, &count_, 1),
        kvs_result(raw_, reservation, 0, 0, &result_), kvs_join(raw_, {token.session, reservation}, &id_),
        kvs_share(raw_, reservation, &token), kvs_unlock(raw_, 0)}) {
    EXPECT_EQ(status, KVS_NOT_FOUND);
  }
  EXPECT_EQ(client_.stat("bytes_held"), 3 * kKiB);
  check(kvs_abort(raw_, reservation));
  EXPECT_EQ(client_.stat("bytes_reserved"), 0);
  EXPECT_EQ(client_.lookup({"new"}), 0);
}

TEST_F(Api, NamesReachTheirLimitsAndNoFurther) {
  const std::string longest(KVS_NAMESPACE_BYTES_MAX, 'n');
  EXPECT_TRUE(is_refused(client_.use(""), KVS_INVALID, "needs a name"));
  EXPECT_TRUE(is_refused(client_.use(longest + "n"), KVS_LIMIT, "namespace of 1025 bytes"));
  EXPECT_TRUE(is_refused(client_.use("n", (longest + "l").c_str()), KVS_LIMIT, "layout of 1025 bytes"));
  check(client_.use(longest, longest.c_str()));
  const std::string key(KVS_KEY_BYTES_MAX, '\0');
  EXPECT_TRUE(is_refused(client_.put({""}, {"v"}), KVS_INVALID, "empty"));
  EXPECT_TRUE(is_refused(client_.put({key + "k"}, {"v"}), KVS_LIMIT, "key of 65 bytes"));
  EXPECT_TRUE(is_refused(client_.put({"k"}, {"v"}, key + "k"), KVS_LIMIT, "key of 65 bytes"));
  check(client_.put({key}, {"v"}));
  sidecar_.restart();
  EXPECT_EQ(client_.read(key), "v");
  EXPECT_EQ(client_.read(key.substr(1)), std::nullopt);
}

TEST_F(Api, QueriesReachTheirLimitsAndNoFurther) {
  const std::string key(KVS_KEY_BYTES_MAX, 'k');
  client_.store({key}, 1);
  const std::vector keys(KVS_KEYS_MAX + 1, as_bytes(key));
  const std::vector spaces(KVS_RANKS_MAX + 1, client_.space());
  const auto lock = [&](size_t key_count, size_t space_count) {
    const kvs_query query{sizeof query, KVS_QUERY_EACH, spaces.data(), space_count, keys.data(), key_count};
    return kvs_lock(raw_, &query, &id_);
  };
  EXPECT_TRUE(is_refused(lock(1, 0), KVS_INVALID, "no namespace"));
  EXPECT_TRUE(is_refused(lock(KVS_KEYS_MAX + 1, 1), KVS_LIMIT, "limit of 65536"));
  EXPECT_TRUE(is_refused(lock(1, KVS_RANKS_MAX + 1), KVS_LIMIT, "limit of 256"));
  EXPECT_TRUE(is_refused(lock(KVS_KEYS_MAX, 5), KVS_LIMIT, "limit of 262144"));
  for (const size_t space_count : {4, KVS_RANKS_MAX}) {
    check(lock(KVS_OBJECTS_MAX / space_count, space_count));
    EXPECT_EQ(Lease(raw_, id_).hits(), KVS_OBJECTS_MAX / space_count);
  }
}

TEST_F(Api, NoKeysAndNoBytesAreAllowed) {
  check(client_.put({}, {}));
  EXPECT_EQ(client_.lookup({}), 0);
  EXPECT_EQ(client_.lock({}).hits(), 0);
  EXPECT_EQ(client_.remove({}), 0);
  check(client_.put({"empty"}, {""}));
  EXPECT_EQ(client_.read("empty"), "");
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Api, EachKeyOfABatchGetsItsOwnStatus) {
  const Words names{"a", "new", "huge", "d", "after"};
  const std::vector keys = views(names);
  const kvs_batch batch = client_.batch(keys);
  const std::array<size_t, 5> sizes{1, 3, SIZE_MAX, 1, 1};
  const std::array expected{KVS_EXISTS, KVS_OK, KVS_NO_ROOM, KVS_EXISTS, KVS_NO_ROOM};
  std::array<kvs_slot, 5> slots{};
  std::array<kvs_status, 5> statuses{};
  check(kvs_reserve(raw_, &batch, sizes.data(), slots.data(), &id_));
  for (size_t i = 0; i < slots.size(); ++i) {
    EXPECT_EQ(slots[i].status, expected[i]);
    EXPECT_EQ(slots[i].data != nullptr, expected[i] == KVS_OK);
  }
  EXPECT_EQ(reinterpret_cast<uintptr_t>(slots[1].data) % 64, 0);
  std::memcpy(slots[1].data, "xyz", 3);
  check(kvs_commit(raw_, id_, statuses.data()));
  EXPECT_EQ(statuses, expected);
  EXPECT_EQ(client_.lock({"new"}).result().hits, 1);

  EXPECT_EQ(kvs_reserve(raw_, &batch, sizes.data(), slots.data(), &id_), KVS_NO_ROOM);
  EXPECT_EQ(id_, 0);
  const Words values{"1", "2", std::string(2 * kMiB, 'x'), "4", "5"};
  for (const kvs_status second : {KVS_EXISTS, KVS_OK}) {
    statuses = {};
    EXPECT_TRUE(is_refused(kvs_put(raw_, &batch, views(values).data(), statuses.data()), KVS_NO_ROOM, "2097152 bytes"));
    EXPECT_EQ(statuses, (std::array{KVS_EXISTS, second, KVS_NO_ROOM, KVS_EXISTS, KVS_NO_ROOM}));
    EXPECT_EQ(client_.read("new"), second == KVS_OK ? "2" : "xyz");
    client_.remove({"new"});
  }
  EXPECT_EQ(client_.stat("evictions"), 0);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Api, BothWaysOfStoringGiveTheChecksumOfTheBytes) {
  sidecar_.flags = {"--size", "32MiB"};
  sidecar_.restart();
  constexpr size_t kSize = 3 * kMiB + 1;  // Four of them take several threads.
  const Words put = numbered("put", 4);
  const Words written = numbered("written", 4);
  client_.store(put, kSize);
  const rig::Reservation made = client_.reserve(written, kSize);
  for (size_t i = 0; i < 4; ++i) pattern(written[i], kSize).copy(static_cast<char*>(made.slots[i].data), kSize);
  check(kvs_commit(raw_, made.id, nullptr));
  for (const Words& keys : {put, written}) {
    const Lease lease = client_.lock(keys);
    ASSERT_TRUE(holds_patterns(lease, keys, kSize));
    for (const kvs_object& object : std::span(lease.result().objects, 4)) {
      EXPECT_EQ(object.checksum, kvs_checksum(object.data, object.size));
    }
  }
}

TEST_F(Api, ResultsAreReadOnly) {
  const Lease lease = client_.lock({"a"});
  const Fd zeros(open("/dev/zero", O_RDONLY | O_CLOEXEC));
  EXPECT_EQ(read(zeros.get(), const_cast<char*>(lease.bytes(0)->data()), 1), -1);
  EXPECT_EQ(errno, EFAULT);
}

TEST_F(Api, LookupGivesTheSameAnswerFromMemoryAndFromTheSidecar) {
  Client second(sidecar_.dir());
  check(second.use("second"));
  second.store({"a", "c", "d"}, kKiB);
  const std::array spaces{client_.space(), second.space()};
  for (const uint32_t flags : {0U, KVS_QUERY_EACH}) {
    sidecar_.restart();
    const kvs_query query{sizeof query, flags, spaces.data(), 2, keys_.data(), keys_.size()};
    const auto expect_answer = [&] {
      std::vector<uint8_t> found(8, 9);
      check(kvs_lookup(raw_, &query, &count_, found.data()));
      EXPECT_EQ(count_, flags == 0 ? 1 : 2);
      EXPECT_EQ(fmt::to_string(fmt::join(found, "")), flags == 0 ? "11000000" : "11100111");
    };
    const uint64_t before = second.stat("requests");
    expect_answer();
    sidecar_.process().freeze();
    expect_answer();
    sidecar_.process().thaw();
    EXPECT_EQ(second.stat("requests") - before, 2) << "the first lookup, and this report";
    EXPECT_EQ(second.stat("keys_asked") + second.stat("keys_hit") + second.stat("leases"), 0);
  }
}

TEST_F(Api, LookupWaitsForTheNextSidecarIfTheLastDiedWritingTheIndex) {
  faults_.arm("index.writing", Fault::kCrash);
  auto put = std::async(std::launch::async, [&] { client_.store({"c"}, kKiB); });
  ASSERT_TRUE(faults_.await("index.writing"));
  sidecar_.process().wait();
  auto lookup = std::async(std::launch::async, [&] { return client_.lookup(abcd_); });
  EXPECT_EQ(lookup.wait_for(Millis(50)), std::future_status::timeout);
  sidecar_.start();
  EXPECT_EQ(lookup.get(), 4);
  put.get();
}

TEST_F(Api, APeekMovesNoCounterAndSavesNothingFromEviction) {
  client_.flush();
  for (const char* key : {"peeked", "read", "left"}) client_.store({key}, 320 * kKiB);
  EXPECT_EQ(client_.lock({"read"}).hits(), 1);
  EXPECT_EQ(client_.lock({"peeked"}, KVS_QUERY_PEEK).hits(), 1);
  EXPECT_EQ(client_.stat("keys_asked"), 1);
  for (const char* key : {"x", "y"}) client_.store({key}, 320 * kKiB);
  EXPECT_EQ(client_.list(), (Words{"read", "x", "y"}));
}

TEST_F(Api, ALockOfEachKeyAnswersForEachAndUnlocksSome) {
  const Lease lease = client_.lock(abcd_, KVS_QUERY_EACH);
  EXPECT_EQ(lease.result().key_count, 4);
  EXPECT_EQ(lease.hits(), 3);
  EXPECT_EQ(lease.bytes(2), std::nullopt);
  EXPECT_TRUE(
      is_refused(kvs_unlock_keys(raw_, lease.id(), std::array<size_t, 2>{3, 4}.data(), 2), KVS_INVALID, "key 4"));
  check(kvs_unlock_keys(raw_, lease.id(), std::array<size_t, 5>{0, 0, 1, 2, 0}.data(), 5));
  EXPECT_EQ(lease.bytes(0), std::nullopt);
  EXPECT_EQ(lease.bytes(3), pattern("d", kKiB));
  EXPECT_EQ(client_.stat("bytes_held"), kKiB);
}

TEST_F(Api, AJoinTakesWhatTheLeaseHoldsNow) {
  Lease lease = client_.lock(abcd_);
  check(kvs_unlock_keys(raw_, lease.id(), &count_, 1));
  kvs_lease_token token{};
  check(kvs_share(raw_, lease.id(), &token));
  const Client other(sidecar_.dir());
  check(kvs_join(other.get(), token, &id_));
  const Lease joined(other.get(), id_);
  check(lease.unlock());
  EXPECT_EQ(joined.hits(), 1);
  EXPECT_EQ(joined.bytes(0), std::nullopt);
  EXPECT_EQ(joined.bytes(1), pattern("b", kKiB));
  EXPECT_EQ(client_.stat("bytes_held"), kKiB);
}

TEST_F(Api, TheDescriptorIsReadableUntilAllNewsIsTakenAndPollsAskNobody) {
  const Lease first = client_.lock(abcd_);
  const Lease second = client_.lock({"missing"});
  sidecar_.process().freeze();
  std::array<kvs_id, 3> changed{};
  check(kvs_changed(raw_, changed.data(), changed.size(), &count_));
  EXPECT_EQ(count_, 2);
  EXPECT_EQ(changed, (std::array<kvs_id, 3>{first.id(), second.id(), 0}));
  check(kvs_changed(raw_, changed.data(), 1, &count_));
  EXPECT_EQ(count_, 1);
  EXPECT_TRUE(has_news());
  EXPECT_EQ(kvs_result(raw_, first.id(), KVS_ALL, 0, &result_), KVS_OK);
  EXPECT_EQ(result_.hits, 2);
  EXPECT_TRUE(has_news());
  EXPECT_EQ(kvs_unlock_async(raw_, second.id()), KVS_OK);
  EXPECT_FALSE(has_news());
  sidecar_.process().thaw();
  EXPECT_TRUE(eventually([&] { return sidecar_.stat("leases") == 1; }));
  const Lease third = client_.lock(abcd_);
  EXPECT_TRUE(has_news());
}

TEST_F(Api, OneThreadsWaitBlocksNoOther) {
  faults_.arm("request.received", Fault::kFail);
  auto waiting = std::async(std::launch::async, [&] { return client_.read("a"); });
  ASSERT_TRUE(faults_.await("request.received"));
  client_.store({"c"}, kKiB);
  EXPECT_TRUE(holds_patterns(client_.lock(abcd_), abcd_, kKiB));
  EXPECT_EQ(waiting.wait_for(Millis(0)), std::future_status::timeout);
  sidecar_.restart();
  EXPECT_EQ(waiting.get(), pattern("a", kKiB));
}

TEST_F(Api, ThreadsShareAClientThroughEvictionAndRestarts) {
  std::atomic<size_t> hits = 0;
  std::vector<std::jthread> threads;
  for (size_t thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&, thread](const std::stop_token& stop) {
      for (size_t round = thread; !stop.stop_requested(); round += thread + 1) {
        const Words keys = numbered(fmt::format("{}-", round % 50), 3);
        client_.store(keys, 16 * kKiB);
        const Lease lease = client_.lock(keys);
        hits += lease.hits();
        EXPECT_TRUE(holds_patterns(lease, numbered(fmt::format("{}-", round % 50), lease.hits()), 16 * kKiB));
        EXPECT_GE(client_.lookup(keys), lease.hits());
        if (round % 2 == 0) check(kvs_unlock_async(raw_, lease.id()));
      }
    });
  }
  for (int restarts = 0; restarts < 4; ++restarts) {
    sidecar_.restart();
    EXPECT_TRUE(eventually([&, goal = hits + 500] { return hits > goal; }));
  }
  threads.clear();
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(Api, ListVisitsEachObjectOnceAndCanStop) {
  sidecar_.restart({"--max-objects", "10000"});
  client_.flush();
  Words keys = numbered("k", 9000);
  client_.store(keys, 5);
  std::ranges::sort(keys);
  EXPECT_TRUE(client_.list() == keys);
  const kvs_list_fn remove_one = [](void* client, kvs_bytes key, size_t size, uint32_t checksum) {
    EXPECT_EQ(size, 5);
    EXPECT_EQ(checksum, kvs_checksum(pattern(as_view(key), 5).data(), 5));
    return static_cast<int>(static_cast<Client*>(client)->remove({std::string(as_view(key))}));
  };
  check(kvs_list(raw_, client_.space(), remove_one, &client_));
  EXPECT_EQ(client_.flush(), keys.size() - 1);
}

TEST_F(Api, AnUnknownReportNamesTheKnownOnes) {
  char unset = 0;
  char* json = &unset;
  EXPECT_TRUE(is_refused(kvs_report(raw_, "weather", &json), KVS_INVALID, "stats, namespaces"));
  EXPECT_EQ(json, nullptr);
}

TEST(Prefault, ASparseClientMapsNoPageOfWhatItLocks) {
  const Sidecar sidecar({"--size=16MiB", "--small-pages"});
  Client(sidecar.dir()).store({"k"}, 8 * kMiB);
  for (const uint32_t flags : {0U, KVS_CONNECT_SPARSE}) {
    const kvs_options options{sizeof options, flags};
    kvs_client* client = nullptr;
    kvs_namespace* space = nullptr;
    check(kvs_connect(sidecar.dir().c_str(), &options, &client));
    check(kvs_open_namespace(client, "default", nullptr, &space));
    const kvs_bytes key{"k", 1};
    const kvs_query query{sizeof query, 0, &space, 1, &key, 1};
    kvs_id lease = 0;
    check(kvs_lock(client, &query, &lease));
    const uint64_t mapped = kib_after("/proc/self/smaps_rollup", "Pss_Shmem:");
    EXPECT_EQ(mapped > 2 * kMiB, flags == 0) << mapped;
    kvs_close_namespace(space);
    kvs_close(client);
  }
}

}  // namespace
}  // namespace kvside::test

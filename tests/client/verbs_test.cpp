// Well-formed requests of every verb, in any order and with ids that are in use, to a sidecar with a peer and a disk.
#include <random>

#include "shm/format.h"
#include "support/disk_node.h"
#include "support/queue_rows.h"
#include "support/raw_sessions.h"

namespace kvside::test::verbs {
namespace {

constexpr uint64_t kSessions = 2;
const Words kSpaces{"a", "a/1"}, kKeys = numbered("k", 6), kQueues{"q", "r", "q.exceptions", "group"}, kNames{"x", "y"};

// Every field has a value that some verb takes, from so few that requests keep meeting each other.
class Requests {
 public:
  Requests(uint64_t seed, std::string peer) : random_(seed), peer_(std::move(peer)) {}

  // Its views last until the next call.
  Request next() {
    static const Words kCommon{"lock", "unlock",   "reserve", "commit", "send", "take",
                               "ack",  "transfer", "push",    "create", "bind", "hello"};
    static const Words kRare{"result", "abort",   "lookup",    "join",   "prefetch", "verify", "outcome", "progress",
                             "ready",  "receive", "cancel",    "cache",  "link",     "unlink", "role",    "survey",
                             "drain",  "resume",  "resume",    "resume", "destroy",  "mark",   "grant",   "unbind",
                             "time",   "clear",   "ping",      "close",  "remove",   "flush",  "list",    "events",
                             "quota",  "ttl",     "priority",  "pin",    "unpin",    "report", "log",     "weight",
                             "retain", "release", "invalidate"};
    first_id_ += below(4) == 0 ? 1 : 0;
    Request request{.verb = one_of(below(3) != 0 ? kCommon : kRare),
                    .id = some_id(),
                    .session = 1 + below(kSessions),
                    .version = 1,
                    .name = one_of(kNames)};
    if (below(16) == 0) request.release = {some_id()};
    request.namespaces = some_of(kSpaces, below(4) == 0 ? 2 : 1);
    request.keys = some_of(kKeys, below(3));
    request.each = request.unchained = below(2) == 0;
    request.peek = request.force = request.streamed = below(8) == 0;
    request.timeout_ms = 1 + below(20);
    request.wait_ms = below(2) * below(10);
    request.sizes.assign(request.keys.size(), 4096);
    // Mostly that of a slot which nobody has written.
    request.checksums.assign(1 + below(2), below(8) != 0 ? zeros_checksum_ : 1);
    request.target = some_id();
    request.owner = 1 + below(kSessions);
    request.indices.assign(below(2), below(2));
    request.at_least = request.flags = below(2);
    request.topic = one_of(topics_);
    request.source = source_ = encode(some_side());
    request.destination = destination_ = encode(some_side());
    request.peers = {as_bytes(peer_)};
    request.role = below(8) != 0 ? "both" : "decode";
    request.layers = request.tensors = 1;
    request.blocks = 2;
    request.block_bytes = 4096;
    request.queue = one_of(kQueues);
    request.ticket = ticket_ = encode(
        TicketInfo{.id = 1 + random_() % UINT32_MAX, .header = below(2) == 0 ? "header" : "", .ttl_ms = below(2) * 20});
    request.depth = request.deliveries = 2;
    request.sources = some_of(kQueues, 1);
    if (request.verb != "create" || request.queue == "group") request.places = some_of(places_, 1);
    if (request.verb == "quota") request.value = below(2) * 64 * kKiB;
    if (request.verb == "weight") request.value = below(2) * 400;
    if (request.verb == "reserve") request.optional = below(2) == 0;
    if (request.verb == "priority") request.name = "low";
    if (request.verb == "log") request.name = "error";
    if (request.verb == "clear") request.name = "a";
    if (request.verb == "mark") request.name = one_of(places_);
    if (request.verb == "grant") request.name = "session:0000000000000001";
    if (request.verb == "grant") request.flags = 0;
    return request;
  }

 private:
  uint64_t below(uint64_t count) { return random_() % count; }
  uint64_t some_id() { return first_id_ + below(6); }
  std::string_view one_of(const Words& words) { return words[below(words.size())]; }
  std::vector<kvs_bytes> some_of(const Words& words, size_t count) {
    std::vector<kvs_bytes> chosen;
    while (chosen.size() < count) chosen.push_back(as_bytes(one_of(words)));
    return chosen;
  }
  Side some_side() {
    const uint64_t kind = below(6);
    if (kind < 3) return {.target = some_id(), .blocks = {below(2)}};
    Side side{.peer = below(2) == 0 ? std::string_view(peer_) : "", .space = one_of(kSpaces), .blocks = {0}};
    if (kind == 3) side.keys = some_of(kKeys, 1);
    if (kind != 3) (kind == 4 ? side.cache : side.receive) = one_of(kNames);
    return side;
  }

  std::mt19937_64 random_;
  std::string peer_, source_, destination_, ticket_;
  Words places_{"q", "r", KVS_DISCARD, peer_ + "/q"}, topics_{"stats", "where", "leases", "queues", "routes", "caches"};
  uint64_t first_id_ = 1, zeros_checksum_ = kvs_checksum(std::string(4096, '\0').data(), 4096);
};

TEST(Verbs, InAnyOrderAndWithReusedIdsTheyNeitherCrashNorLeak) {
  const char* given = std::getenv("VERB_REQUESTS");  // NOLINT(concurrency-mt-unsafe)
  constexpr uint64_t kRequestsPerSeed = 10'000;
  for (uint64_t seed = 0; seed * kRequestsPerSeed < (given != nullptr ? std::stoull(given) : 3 * kRequestsPerSeed);
       ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Port near_port, far_port;
    DiskNode near(patient_peer_flags("256KiB", near_port, {&far_port}));
    const Sidecar far(patient_peer_flags("256KiB", far_port, {}));
    Client far_client(far.dir());
    const Queue far_queue(far_client, "q", {});
    far_queue.bind(KVS_DISCARD);
    check(far_client.use("a"));
    far_client.store({"k0", "k1", "k2"}, 4096);
    {
      RawSessions caller(near, kSessions);
      Requests requests(seed, far_port.address());
      for (uint64_t sent = 0; sent < kRequestsPerSeed; ++sent) {
        caller.send(requests.next());
        if (caller.unanswered == 32) caller.receive();
      }
      while (caller.unanswered != 0) caller.receive();
      if (seed % 2 == 1) near.restart();
      EXPECT_EQ(near.stat("damaged_records"), 0);
    }
    for (const char* queue : {"group", "q", "r"}) kvctl(near, {"queue", "rm", queue});
    ASSERT_EQ(kvctl(near, {"clear", "a"}).status, 0);
    ASSERT_TRUE(settles(near));
    EXPECT_EQ(near.stat("caches"), 0);
    EXPECT_EQ(near.stop(), 0);
  }
}

TEST(Verbs, AnIdThatIsInUseIsRefusedByEveryOtherVerb) {
  const Port port, far_port;
  const Sidecar sidecar(patient_peer_flags("1MiB", port, {})), far(patient_peer_flags("1MiB", far_port, {}));
  const Client client(sidecar.dir());
  client.store({"k"}, kKiB);
  const Queue queue(client, "q", {});
  RawSessions caller(sidecar, kSessions);
  const std::string ticket = encode(TicketInfo{.id = 7});
  uint64_t id = 0;
  for (const char* first : {"lock", "push", "link", "reserve"}) {
    Request request{.verb = first,
                    .id = ++id,
                    .session = 1,
                    .namespaces = {as_bytes("default")},
                    .keys = {as_bytes("k")},
                    .sizes = {kKiB},
                    .peers = {as_bytes(far_port.address())},
                    .queue = "q",
                    .ticket = ticket};
    ASSERT_LE(caller.ask(request), KVS_RUNNING);
    for (const char* second : {"lock", "join", "take", "send", "push", "link", "unlink", "bind", "reserve"}) {
      request.verb = second;
      EXPECT_EQ(caller.ask(request) == KVS_INVALID, request.verb != first) << first << ", then " << second;
    }
  }
}

TEST(Verbs, ATicketWhoseRecordsLackAnObjectBecomesAnException) {
  Sidecar sidecar({"--size", "1MiB"});
  const Client client(sidecar.dir());
  client.store({"k"}, kKiB);
  const Queue queue(client, "q", {});
  const uint64_t id = queue.send({.keys = {"k"}});
  sidecar.stop(SIGKILL);
  const Mapping records(open_file(sidecar.dir() + "/records", O_RDWR), Access::kWrite);
  for (HoldRecord& hold : std::span(records.at<HoldRecord>(kHoldsOffset), 8)) {
    if (hold.state == State::kLive && hold.description.kind == HoldKind::kTicket) hold.entries[0] = kNoSlot;
  }
  sidecar.start();
  EXPECT_EQ(queue.outcome(id), KVS_TICKET_EXCEPTION);
  sidecar.restart();
  const Delivery exception = Queue(client, "q" KVS_EXCEPTIONS_SUFFIX).take();
  EXPECT_EQ(exception.key_count, 0);
  EXPECT_TRUE(contains(exception.cause, "damaged"));
}

}  // namespace
}  // namespace kvside::test::verbs

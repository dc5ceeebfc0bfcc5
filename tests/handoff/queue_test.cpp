// Queues and tickets on one node.
#include <future>

#include "rig/transfer.h"
#include "support/queue_rows.h"

namespace kvside::test {
namespace {

class QueueTest : public testing::Test {
 protected:
  static constexpr size_t kSize = 10 * kKiB;

  // Returns once the sidecar has had the one request that the call makes.
  template <class Call>
  auto waiting(const Call& call) {
    const uint64_t before = client_.stat("requests");
    auto result = std::async(std::launch::async, call);
    uint64_t polls = 0;
    EXPECT_TRUE(eventually([&] { return client_.stat("requests") > before + ++polls; }));
    return result;
  }

  Sidecar sidecar_{{"--size", "1MiB"}};
  Client client_{sidecar_.dir()};
  Queue queue_{client_, "q", {.depth = 3, .deliveries_max = 2}};
  Words keys_ = numbered("k", 3);
};

TEST_F(QueueTest, ATicketHoldsItsObjectsThroughEvictionRemovalAndRestartsUntilItIsAcknowledged) {
  client_.store(keys_, kSize);
  const std::string header = pattern("header", KVS_HEADER_BYTES_MAX);
  const uint64_t id = queue_.send({.keys = keys_, .header = header, .request = "r", .sequence = 9});
  client_.remove({"k1"});
  churn(sidecar_, kSize);
  sidecar_.restart();
  EXPECT_EQ(queue_.outcome(id, 0), KVS_TICKET_WAITING);
  const Delivery delivery = queue_.take();
  sidecar_.restart();
  churn(sidecar_, kSize);
  EXPECT_FALSE(queue_.receive(0));
  EXPECT_EQ(queue_.outcome(id, 0), KVS_TICKET_IN_FLIGHT);
  EXPECT_EQ(std::tuple(delivery.id, delivery.deliveries, delivery.sequence), std::tuple(id, 1, 9));
  EXPECT_TRUE(as_view(delivery.header) == header);
  EXPECT_EQ(as_view(delivery.request), "r");
  EXPECT_STREQ(delivery.namespaces[0], "default");
  EXPECT_EQ(delivery.key_texts(), keys_);
  EXPECT_TRUE(holds_patterns(delivery.objects, keys_, kSize));
  delivery.ack();
  sidecar_.restart();
  EXPECT_EQ(queue_.outcome(id, 0), KVS_TICKET_ACKNOWLEDGED);
  EXPECT_EQ(queue_.outcome(id + 1), KVS_TICKET_UNKNOWN);
  queue_.send({.header = "a repeat", .id = id});
  EXPECT_FALSE(queue_.receive(0));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, AFullQueueRefusesOrBlocksAndTheWaitingSenderKeepsItsObjects) {
  send_headers(queue_, {"a", "b", "c"});
  const Delivery first = queue_.take();
  for (const uint32_t wait_ms : {0, 20}) {
    EXPECT_TRUE(refuses([&] { queue_.send({.header = "d"}, wait_ms); }, KVS_FULL, "depth of 3"));
  }
  client_.store(keys_, kSize);
  auto sent = waiting([&] { return queue_.send({.keys = keys_}, Queue::kPatienceMs); });
  churn(sidecar_, kSize);
  first.ack();
  EXPECT_EQ(drain(queue_, 2), Words({"b", "c"}));
  const Delivery last = queue_.take();
  EXPECT_EQ(last.id, sent.get());
  EXPECT_TRUE(holds_patterns(last.objects, keys_, kSize));
  last.ack();
  EXPECT_EQ(row_of(queue_).at("refused"), 2);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, AReceiverWaitsOnOneRequestForItsOwnTicketAlsoAcrossARestart) {
  auto claimed = waiting([&] { return queue_.take("mine").id; });
  const uint64_t requests = client_.stat("requests");
  EXPECT_FALSE(queue_.receive(300, "nobody's"));
  EXPECT_EQ(client_.stat("requests"), requests + 2);
  sidecar_.restart();
  queue_.send({.header = "h", .request = "other"});
  const uint64_t last = queue_.send({.header = "h", .request = "mine"});
  EXPECT_EQ(claimed.get(), last);
  EXPECT_EQ(as_view(queue_.take().request), "other");
}

TEST_F(QueueTest, ARefusedTicketComesFirstAgainAndThenGoesToTheExceptions) {
  const uint64_t id = queue_.send({.header = "bad"});
  queue_.send({.header = "good"});
  for (const uint32_t count : {1, 2}) {
    const Delivery delivery = queue_.take();
    EXPECT_EQ(std::pair(delivery.id, delivery.deliveries), std::pair(id, count));
  }
  EXPECT_EQ(queue_.outcome(id), KVS_TICKET_EXCEPTION);
  EXPECT_EQ(row_of(queue_).at("redeliveries"), 1);
  EXPECT_EQ(drain(queue_, 1), Words{"good"});
  sidecar_.restart();
  const Queue exceptions(client_, "q.exceptions");
  for (int round = 0; round < 4; ++round) {
    const Delivery delivery = exceptions.take();
    EXPECT_TRUE(contains(delivery.cause, "in 2 deliveries"));
  }
  EXPECT_EQ(drain(exceptions, 1), Words{"bad"});
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, FullExceptionsPushBackAndLoseNothing) {
  for (const std::string& header : numbered("bad", 6)) {
    queue_.send({.header = header});
    for (int round = 0; round < 2; ++round) (void)queue_.take();
  }
  EXPECT_FALSE(queue_.receive(0));
  EXPECT_TRUE(refuses([&] { queue_.send({.header = "more"}); }, KVS_FULL, "full"));
  EXPECT_EQ(drain(Queue(client_, "q.exceptions"), 6), numbered("bad", 6));
}

TEST_F(QueueTest, ADeadConsumersTicketGoesToTheNextBeforeAnyLaterOne) {
  send_headers(queue_, {"first", "second"});
  Process consumer([&] {
    const Client own(sidecar_.dir());
    const Delivery delivery = Queue(own, "q").take();
    return pause();
  });
  ASSERT_TRUE(comes_to(queue_, "in_flight", 1));
  consumer.stop(SIGKILL);
  const Delivery delivery = queue_.take();
  EXPECT_EQ(as_view(delivery.header), "first");
  EXPECT_EQ(delivery.deliveries, 2);
}

TEST_F(QueueTest, ADeadReceiverThatStillWaitsGetsNothing) {
  Process consumer([&] { return Queue(Client(sidecar_.dir()), "q").take().deliveries; });
  ASSERT_TRUE(comes_to(queue_, "consumers", 1));
  consumer.stop(SIGKILL);
  queue_.send({.header = "h"});
  EXPECT_EQ(queue_.take().deliveries, 1);
}

TEST_F(QueueTest, ATicketExpiresButNotUnderItsConsumer) {
  client_.store(keys_, kSize);
  const uint64_t taken = queue_.send({.keys = keys_, .ttl_ms = 1000});
  std::optional<Delivery> delivery = queue_.take();
  const Queue brief(client_, "brief", {.ttl_ms = 1000});
  const uint64_t later = brief.send({.keys = keys_});
  sidecar_.restart();
  EXPECT_EQ(brief.outcome(later), KVS_TICKET_EXPIRED);
  EXPECT_EQ(queue_.outcome(taken, 0), KVS_TICKET_IN_FLIGHT);
  delivery.reset();
  EXPECT_FALSE(queue_.receive(0));
  EXPECT_EQ(queue_.outcome(taken), KVS_TICKET_EXPIRED);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, PagedBlocksTravelAsObjectsAndOutliveTheirSession) {
  {
    const Client engine(sidecar_.dir());
    const rig::Cache cache(engine, "pool", {1, 1, 2, kSize});
    pattern("block", kSize).copy(cache.data + kSize, kSize);
    const rig::Reservation room = engine.reserve({"block"}, kSize);
    rig::Task::transfer(engine, {.id = cache.id, .blocks = {1}}, {.id = room.id}).succeed();
    check(kvs_commit(engine.get(), room.id, nullptr));
    Queue(engine, "q").send({.keys = {"block"}});
  }
  EXPECT_TRUE(holds_patterns(queue_.take().objects, {"block"}, kSize));
}

TEST_F(QueueTest, ClearingAModelDropsItsTicketsCachesAndObjectsAndNoOthers) {
  const Queue tagged(client_, "tagged", {.model = "llama"});
  const uint64_t by_tag = tagged.send({.header = "h"});
  Client shard(sidecar_.dir()), other(sidecar_.dir());
  check(shard.use("llama/0of2"));
  check(other.use("llama2"));
  for (const Client* client : {&shard, &other}) client->store(keys_, kSize);
  const rig::Cache cache(shard, "pool", {1, 1, 1, 64});
  const uint64_t by_keys = Queue(shard, "q").send({.keys = keys_});
  const Delivery in_use = queue_.take();
  Queue(other, "q").send({.keys = keys_, .header = "stays"});
  size_t tickets = 0, objects = 0;
  check(kvs_clear_model(client_.get(), "llama", &tickets, &objects));
  EXPECT_EQ(std::pair(tickets, objects), std::pair(size_t{2}, size_t{3}));
  EXPECT_EQ(tagged.outcome(by_tag), KVS_TICKET_DROPPED);
  EXPECT_EQ(queue_.outcome(by_keys), KVS_TICKET_DROPPED);
  EXPECT_EQ(row_of(client_, "caches", "name", "pool").at("published"), false);
  EXPECT_EQ(std::pair(shard.lookup(keys_), other.lookup(keys_)), std::pair(size_t{0}, size_t{3}));
  EXPECT_EQ(drain(queue_, 1), Words{"stays"});
  churn(sidecar_, kSize);
  EXPECT_TRUE(holds_patterns(in_use.objects, keys_, kSize));
}

TEST_F(QueueTest, ASenderThatWaitsBringsNoTicketOfAClearedModelIn) {
  client_.store(keys_, kSize);
  for (int sent = 0; sent < 3; ++sent) queue_.send({.keys = keys_});
  auto status = waiting([&] { return status_of([&] { queue_.send({.keys = keys_}, Queue::kPatienceMs); }); });
  check(kvs_clear_model(client_.get(), "default", nullptr, nullptr));
  EXPECT_EQ(status.get(), KVS_NOT_FOUND);
  EXPECT_FALSE(queue_.receive(0));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, GrantsGoByTheKernelsUserAndBySession) {
  const auto grant = [&](const std::string& grantee, uint32_t access) {
    check(kvs_queue_grant(client_.get(), "q", grantee.c_str(), access));
  };
  const std::string user = fmt::format("uid:{}", getuid());
  const Client other(sidecar_.dir());
  const Queue theirs(other, "q"), spare(other, "spare", {});
  grant(fmt::format("uid:{}", getuid() + 1), KVS_ACCESS_READ | KVS_ACCESS_WRITE);
  EXPECT_TRUE(refuses([&] { queue_.send({.header = "h"}); }, KVS_DENIED, user + " has no grant to write"));
  EXPECT_TRUE(refuses([&] { spare.bind("q"); }, KVS_DENIED, "write"));
  grant(user, KVS_ACCESS_WRITE);
  grant("session:self", KVS_ACCESS_READ);
  sidecar_.restart();
  theirs.send({.header = "h"});
  EXPECT_TRUE(refuses([&] { (void)theirs.take(); }, KVS_DENIED, "read"));
  EXPECT_TRUE(refuses([&] { (void)Queue(other, "q.exceptions").take(); }, KVS_DENIED, "read"));
  EXPECT_TRUE(refuses([&] { theirs.bind("spare"); }, KVS_DENIED, "read"));
  EXPECT_EQ(drain(queue_, 1), Words{"h"});
  grant(user, 0);
  EXPECT_TRUE(refuses([&] { theirs.send({.header = "h"}); }, KVS_DENIED, "write"));
  EXPECT_TRUE(refuses([&] { grant("uid:-1", 1); }, KVS_INVALID, "no grantee"));
}

TEST_F(QueueTest, RemovalAnswersThoseWhoWaitAndFreesAll) {
  client_.store(keys_, kSize);
  queue_.send({.keys = keys_});
  auto wait = waiting([&] { return status_of([&] { (void)queue_.take("never"); }); });
  size_t dropped = 0;
  check(kvs_queue_remove(client_.get(), "q", &dropped));
  EXPECT_EQ(dropped, 1);
  EXPECT_EQ(wait.get(), KVS_NOT_FOUND);
  sidecar_.restart();
  EXPECT_TRUE(row_of(queue_).is_null());
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, StagesAreTimedOnlyWhileThatIsSwitchedOn) {
  for (const int on : {0, 1, 0}) {
    check(kvs_time_tickets(client_.get(), on));
    queue_.send({.header = "h", .request = "r\n"});
    EXPECT_FALSE(queue_.receive(30, "other"));
    EXPECT_GE(row_of(queue_).at("oldest_ms"), 29);
    drain(queue_, 1);
    const nlohmann::json row = row_of(client_, "timings", "request", "r\\n");
    EXPECT_TRUE(on != 0 ? row.at("wait_us") >= 29'000 && row.at("outcome") == "acknowledged" : row.is_null()) << row;
  }
  EXPECT_GE(row_of(queue_).at("wait_mean_us"), 29'000);
}

TEST_F(QueueTest, BadInputIsRefusedByName) {
  for (const char* name : {"", "a/b", "127.0.0.1:1/b", "discard", "x.exceptions"}) {
    EXPECT_EQ(status_of([&] { (void)Queue(client_, name, {}); }), KVS_INVALID) << name;
  }
  EXPECT_TRUE(refuses([&] { (void)Queue(client_, std::string(65, 'q'), {}); }, KVS_LIMIT, "65 bytes"));
  EXPECT_TRUE(refuses([&] { (void)Queue(client_, "deep", {.depth = KVS_DEPTH_MAX + 1}); }, KVS_LIMIT, "depth"));
  EXPECT_TRUE(refuses([&] { (void)Queue(client_, "q", {}); }, KVS_EXISTS, "other options"));
  (void)Queue(client_, "q", {.depth = 3, .deliveries_max = 2});
  EXPECT_TRUE(refuses([&] { queue_.send({}); }, KVS_INVALID, "a key or a header"));
  EXPECT_TRUE(refuses([&] { queue_.send({.keys = {"none"}}); }, KVS_NOT_FOUND, "\"none\""));
  EXPECT_TRUE(
      refuses([&] { queue_.send({.header = std::string(KVS_HEADER_BYTES_MAX + 1, 'h')}); }, KVS_LIMIT, "header"));
  EXPECT_TRUE(refuses([&] { (void)queue_.take(std::string(65, 'r')); }, KVS_LIMIT, "request id"));
  EXPECT_TRUE(refuses([&] { Queue(client_, "none").send({.header = "h"}); }, KVS_NOT_FOUND, "no queue"));
  EXPECT_EQ(kvs_queue_ack(client_.get(), client_.lock(keys_).id()), KVS_INVALID);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(QueueTest, KvctlSendsReceivesAndRoutes) {
  const Words keys{"plain", "two words", "é\"", "hex:00ff", "hex:6865783a"};
  for (const std::string& key : keys) ASSERT_EQ(kvctl(sidecar_, {"put", key, "-"}, "bytes").status, 0);
  EXPECT_EQ(kvctl(sidecar_, {"queue", "create", "ls", "--depth", "1"}).status, 0);
  Words send{"queue", "send", "ls", "--header", "-", "--request", "r1"};
  send.insert(send.end(), keys.begin(), keys.end());
  const std::string id = kvctl(sidecar_, send, "head").out.substr(0, 16);
  EXPECT_TRUE(fails(kvctl(sidecar_, send), 3, "full"));
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue", "send", "q", "missing"}), 1, "missing"));
  EXPECT_EQ(kvctl(sidecar_, {"queue", "recv", "ls", "--", "sh", "-c", "exit 7"}).status, 7);
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue", "recv", "ls", "--", "/no/program"}), 2, "cannot run"));
  const Outcome got = kvctl(sidecar_, {"queue", "recv", "ls", "--", "sh", "-c",
                                       R"(echo "$KVSIDE_KEYS" $KVCTL_DELIVERIES $KVCTL_REQUEST; cat $KVCTL_HEADER)"});
  EXPECT_EQ(got.out + got.err, fmt::format("{} 3 r1\nhead", fmt::join(keys, "\n")));
  EXPECT_EQ(kvctl(sidecar_, {"queue", "outcome", "ls", id}).out, "acknowledged\n");
  const Outcome none = kvctl(sidecar_, {"queue", "recv", "ls", "--wait", "0.01", "--", "echo", "ran"});
  EXPECT_EQ(std::pair(none.status, none.out + none.err), std::pair(1, std::string()));

  for (const Words& words : std::vector<Words>{{"group", "create", "g", "ls", "q", "--ordered"},
                                               {"group", "fail", "g", "q"},
                                               {"queue", "create", "front"},
                                               {"route", "bind", "front", "g", "discard"},
                                               {"queue", "send", "front", "plain"},
                                               {"queue", "recv", "ls", "--", "true"},
                                               {"route", "unbind", "front", "discard"},
                                               {"queue", "timings", "on"},
                                               {"queue", "grant", "q", "uid:7", "read"},
                                               {"clear", "default"}}) {
    const Outcome outcome = kvctl(sidecar_, words);
    EXPECT_EQ(outcome.status, 0) << words[1] << ": " << outcome.err;
  }
  EXPECT_EQ(kvctl(sidecar_, {"route", "ls"}).out, "front\tg\tup\t0\t0\t\n");
  EXPECT_EQ(kvctl(sidecar_, {"queue", "grants"}).out, "q\tuid:7\tread\n");
  EXPECT_TRUE(contains(kvctl(sidecar_, {"group", "ls"}).out, "g\tordered\tq\tmarked"));
  EXPECT_EQ(json_of(kvctl(sidecar_, {"group", "rm", "g", "--json"})).at("dropped"), 0);
  EXPECT_EQ(json_of(kvctl(sidecar_, {"--json", "queue", "ls"})).at("queues").size(), 3);
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue"}), 2, "kvctl queue --help"));
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue", "make", "x"}), 2, "'make' is no command"));
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue", "create", "x", "--depth", "0"}), 2, "--depth"));
  EXPECT_TRUE(fails(kvctl(sidecar_, {"queue", "recv", "q"}), 2, "too few"));
}

}  // namespace
}  // namespace kvside::test

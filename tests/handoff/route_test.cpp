// Routes and groups. Most tests run twice: with all queues on one node, and with the later ones at peers.
#include <kvside_cluster.h>

#include <fstream>

#include "support/queue_rows.h"

namespace kvside::test {
namespace {

struct Station {
  explicit Station(const std::string& size = "1MiB") : sidecar(patient_peer_flags(size, port, {})) {}
  [[nodiscard]] std::string at(const std::string& queue) const { return port.address() + "/" + queue; }

  Port port;
  Sidecar sidecar;
  Client client{sidecar.dir()};
};

class TransferRouteTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr size_t kSize = 10 * kKiB;

  [[nodiscard]] std::string place(const Queue& queue) const { return far_ ? far_->at(queue.name()) : queue.name(); }
  [[nodiscard]] std::string state_of(const Queue& member) const {
    return row_of(near_.client, "groups", "member", place(member)).at("state");
  }

  Station near_;
  std::unique_ptr<Station> far_ = GetParam() ? std::make_unique<Station>() : nullptr;
  Station& there_ = far_ ? *far_ : near_;
  Queue source_{near_.client, "source", {.depth = 2}};
  Queue left_{there_.client, "left", {.depth = 3, .deliveries_max = 2}},
      right_{there_.client, "right", {.depth = 3, .deliveries_max = 2}};
};

TEST_P(TransferRouteTest, EachDestinationGetsTheBytesAndTheProducerTheWorstOutcome) {
  const Words keys = numbered("k", 4);
  near_.client.store(keys, kSize);
  const uint64_t id = source_.send({.keys = keys, .header = "head", .request = "r"});
  near_.client.flush();
  const std::string left = place(left_), right = place(right_);
  const std::array<kvs_route, 4> routes{
      {{"source", left.c_str()}, {"none", "left"}, {"source", right.c_str()}, {"source", KVS_DISCARD}}};
  std::array<kvs_status, 4> statuses{};
  EXPECT_EQ(kvs_route_bind(near_.client.get(), routes.data(), routes.size(), 0, statuses.data()), KVS_NOT_FOUND);
  EXPECT_EQ(statuses, (std::array{KVS_OK, KVS_NOT_FOUND, KVS_OK, KVS_OK}));
  EXPECT_FALSE(source_.receive(0));

  const Delivery delivery = left_.take("r");
  EXPECT_EQ(std::pair(delivery.id, as_view(delivery.header)), std::pair(id, std::string_view("head")));
  EXPECT_TRUE(holds_patterns(delivery.objects, keys, kSize));
  delivery.ack();
  EXPECT_EQ(right_.take().id, id);
  // A peer's consumer can have the ticket before the producer's node hears that it was taken.
  EXPECT_TRUE(eventually([&] { return source_.outcome(id, 0) == KVS_TICKET_IN_FLIGHT; }));
  EXPECT_EQ(right_.take().id, id);
  EXPECT_EQ(source_.outcome(id), KVS_TICKET_EXCEPTION);
  EXPECT_EQ(drain(Queue(there_.client, "right.exceptions"), 1), Words{"head"});
  source_.unbind(left);
  source_.unbind(right);
  EXPECT_EQ(source_.outcome(source_.send({.header = "h"})), KVS_TICKET_DISCARDED);
  EXPECT_TRUE(settles(near_.sidecar));
  EXPECT_TRUE(settles(there_.sidecar));
}

uint64_t private_kib(const Sidecar& sidecar) {
  std::ifstream status(fmt::format("/proc/{}/status", sidecar.process().pid()));
  std::string word;
  while (status >> word && word != "RssAnon:") continue;
  uint64_t kib = 0;
  status >> kib;
  return kib;
}

TEST_P(TransferRouteTest, AStoppedConsumerPushesBackAtTheTotalDepthAndDisturbsNothingElse) {
  source_.bind(place(left_));
  const Words headers = numbered("h", 5);
  for (const std::string& header : headers) source_.send({.header = header}, Queue::kPatienceMs);
  ASSERT_TRUE(comes_to(left_, "waiting", 3));
  const Queue other(near_.client, "other", {});
  other.bind(place(right_));
  near_.client.store({"key"}, kSize);
  // UCX takes its memory at a link's first use: with RDMA, over 100 MiB.
  near_.client.store({"first"}, kSize);
  other.send({.keys = {"first"}});
  right_.take().ack();
  ASSERT_TRUE(eventually([&] {
    const nlohmann::json peers = nlohmann::json::parse(near_.client.report("peers")).at("peers");
    return row_of(other).at("acknowledged") == 1 && near_.client.stat("bytes_held") < kSize &&
           std::ranges::none_of(peers, [](const nlohmann::json& peer) { return peer.value("transport", "").empty(); });
  }));
  const auto held = [&] { return std::pair(near_.client.stat("bytes_held"), there_.client.stat("bytes_held")); };
  const auto before = held();
  [[maybe_unused]] const uint64_t memory = private_kib(near_.sidecar) + private_kib(there_.sidecar);
  const std::string large(KVS_HEADER_BYTES_MAX, 'x');
  for (int round = 0; round < 1000; ++round) {
    ASSERT_EQ(status_of([&] { source_.send({.keys = {"key"}, .header = large}); }), KVS_FULL);
  }
  EXPECT_EQ(held(), before);
#ifndef KVSIDE_SANITIZED  // A sanitizer keeps what was freed.
  EXPECT_LT(private_kib(near_.sidecar) + private_kib(there_.sidecar), memory + 2 * kKiB);
#endif
  EXPECT_EQ(near_.client.lookup({"key"}), 1);
  other.send({.header = "free"});
  EXPECT_EQ(drain(right_, 1), Words{"free"});
  EXPECT_EQ(drain(left_, 5), headers);
}

TEST_P(TransferRouteTest, UnbindingLosesAndRepeatsNothingAlsoAcrossRestarts) {
  source_.bind(place(left_));
  std::vector<uint64_t> ids;
  for (const std::string& header : numbered("h", 5))
    ids.push_back(source_.send({.header = header}, Queue::kPatienceMs));
  there_.sidecar.restart();
  near_.sidecar.restart();
  ASSERT_TRUE(comes_to(source_, "passed_on", 3));
  source_.unbind(place(left_));
  EXPECT_EQ(drain(source_, 2), numbered("h", 2, 3));
  near_.sidecar.restart();
  EXPECT_EQ(drain(left_, 3), numbered("h", 3));
  for (const uint64_t id : ids) EXPECT_EQ(source_.outcome(id), KVS_TICKET_ACKNOWLEDGED);
  EXPECT_FALSE(left_.receive(0) || source_.receive(0));
  EXPECT_TRUE(refuses([&] { source_.unbind(place(left_)); }, KVS_NOT_FOUND, "no route"));
}

TEST_P(TransferRouteTest, ARestartExpiresNoTicketThatAConsumerHas) {
  source_.bind(place(left_));
  const uint64_t id = source_.send({.header = "h", .ttl_ms = 2000});
  const Delivery delivery = left_.take();
  ASSERT_EQ(right_.outcome(right_.send({.header = "clock", .ttl_ms = 2000})), KVS_TICKET_EXPIRED);
  near_.sidecar.restart();
  ASSERT_TRUE(comes_to(source_, "passed_on", 1));
  delivery.ack();
  EXPECT_EQ(source_.outcome(id), KVS_TICKET_ACKNOWLEDGED);
}

TEST_P(TransferRouteTest, ARemovedDestinationGivesItsTicketsBack) {
  source_.bind(place(left_));
  send_headers(source_, {"a", "b"});
  ASSERT_TRUE(comes_to(left_, "waiting", 2));
  check(kvs_queue_remove(there_.client.get(), "left", nullptr));
  EXPECT_TRUE(eventually([&] { return row_of(near_.client, "routes", "source", "source").at("state") == "away"; }));
  EXPECT_EQ(drain(Queue(there_.client, "left", {}), 2), Words({"a", "b"}));
}

TEST_P(TransferRouteTest, AGroupGoesByNameByRequestAndThenByLength) {
  const Queue group(near_.client, "group", {}, {place(left_), place(right_)});
  for (const char* header : {"a", "b"}) group.send({.header = header, .request = "r", .member = place(right_)});
  group.send({.header = "c", .request = "r"});
  send_headers(group, {"d", "e"});
  EXPECT_EQ(drain(right_, 3), Words({"a", "b", "c"}));
  EXPECT_EQ(drain(left_, 2), Words({"d", "e"}));
  EXPECT_TRUE(refuses([&] { group.send({.header = "h", .member = "source"}); }, KVS_INVALID, "no member"));
  EXPECT_TRUE(refuses([&] { (void)group.take(); }, KVS_INVALID, "is a group"));
}

TEST_P(TransferRouteTest, AnOrderedGroupDealsBySequenceAndMergesBackInOrder) {
  const Queue deal(near_.client, "deal", {.flags = KVS_GROUP_ORDERED}, {place(left_), place(right_)});
  send_headers(deal, {"1", "2", "3"});
  near_.sidecar.restart();
  send_headers(deal, {"4", "5"});
  EXPECT_EQ(drain(left_, 2), Words({"2", "4"}));
  EXPECT_EQ(drain(right_, 3), Words({"1", "3", "5"}));

  const Queue even(near_.client, "even", {}), odd(near_.client, "odd", {});
  Queue(near_.client, "merge", {.flags = KVS_GROUP_ORDERED}, {"even", "odd"}).bind(place(left_));
  const auto answer = [&](uint64_t number) {
    (number % 2 == 0 ? even : odd).send({.header = std::to_string(number), .sequence = number});
  };
  for (const uint64_t number : {2, 4, 1}) answer(number);
  EXPECT_EQ(drain(left_, 2), Words({"1", "2"}));
  near_.sidecar.restart();
  // It may have to ask again what became of the 2.
  EXPECT_TRUE(eventually([&] { return row_of(even).at("waiting") == 1; }));
  EXPECT_FALSE(even.receive(0));
  // The 5 never comes, as the 7 shows.
  for (const uint64_t number : {3, 6, 7}) answer(number);
  EXPECT_EQ(drain(left_, 4), Words({"3", "4", "6", "7"}));
}

TEST_P(TransferRouteTest, AMemberWhoseConsumerDiesLosesItsTicketsAndRejoins) {
  const Queue group(near_.client, "group", {}, {place(left_), place(right_)});
  Process consumer([&] {
    const Client own(there_.sidecar.dir());
    const Delivery delivery = Queue(own, "left").take();
    return pause();
  });
  for (const char* header : {"a", "b"}) group.send({.header = header, .member = place(left_)});
  ASSERT_TRUE(comes_to(left_, "in_flight", 1) && comes_to(group, "passed_on", 2));
  consumer.stop(SIGKILL);
  const Delivery again = right_.take();
  EXPECT_EQ(std::pair(as_view(again.header), again.deliveries), std::pair(std::string_view("a"), 2U));
  EXPECT_EQ(drain(right_, 1), Words{"b"});
  EXPECT_EQ(state_of(left_), "no consumer");
  EXPECT_TRUE(comes_to(left_, "waiting", 0));

  EXPECT_FALSE(left_.receive(0));
  ASSERT_TRUE(eventually([&] { return state_of(left_) == "up"; }));
  group.send({.header = "c", .member = place(left_)});
  EXPECT_EQ(drain(left_, 1), Words{"c"});
}

TEST_P(TransferRouteTest, AnOperatorsMarkMovesTicketsAndStaysUntilItIsTakenAway) {
  const Queue group(near_.client, "group", {}, {place(left_), place(right_)});
  const Parcel for_left{.header = "h", .member = place(left_)};
  const uint64_t id = group.send(for_left);
  ASSERT_TRUE(comes_to(left_, "waiting", 1));
  check(kvs_group_mark(near_.client.get(), "group", place(left_).c_str(), 1));
  drain(right_, 1);
  EXPECT_EQ(group.outcome(id), KVS_TICKET_ACKNOWLEDGED);
  ASSERT_TRUE(comes_to(left_, "waiting", 0));
  near_.sidecar.restart();
  group.send(for_left);
  drain(right_, 1);
  check(kvs_group_mark(near_.client.get(), "group", place(left_).c_str(), 0));
  const uint64_t last = group.send(for_left);
  EXPECT_EQ(left_.take().id, last);
}

INSTANTIATE_TEST_SUITE_P(Transfer, TransferRouteTest, testing::Bool(),
                         [](const auto& is_far) { return is_far.param ? "AtAPeer" : "Here"; });

TEST(PeerQueueTest, ADeadNodesTicketsGoToTheOthersAndItRejoins) {
  Station source, first, second;
  const Queue doomed(first.client, "in", {}), spare(second.client, "in", {});
  const Queue group(source.client, "group", {}, {first.at("in"), second.at("in")});
  source.client.store({"key"}, 200 * kKiB);
  const Parcel parcel{.keys = {"key"}, .member = first.at("in")};
  const uint64_t id = group.send(parcel);
  ASSERT_TRUE(comes_to(doomed, "waiting", 1));
  first.sidecar.stop(SIGKILL);
  const Delivery delivery = spare.take();
  EXPECT_TRUE(holds_patterns(delivery.objects, {"key"}, 200 * kKiB));
  delivery.ack();
  EXPECT_EQ(group.outcome(id), KVS_TICKET_ACKNOWLEDGED);
  first.sidecar.start();
  EXPECT_TRUE(comes_to(doomed, "waiting", 0));
  const uint64_t last = group.send(parcel);
  EXPECT_EQ(doomed.take().id, last);
}

TEST(PeerQueueTest, ADrainingMemberFinishesItsTicketsAndGetsNoMore) {
  Station source, first, second;
  const Queue leaving(first.client, "in", {.depth = 2}), spare(second.client, "in", {});
  const Queue group(source.client, "group", {}, {first.at("in"), second.at("in")});
  const auto send = [&](const char* header) { return group.send({.header = header, .member = first.at("in")}); };
  const uint64_t in_use = send("in use"), waiting = send("waiting");
  send("on its way");
  const Delivery delivery = leaving.take();
  ASSERT_TRUE(comes_to(group, "passed_on", 2));
  check(kvs_drain(first.client.get(), 0, 0, nullptr, nullptr));
  EXPECT_EQ(drain(spare, 1), Words{"on its way"});
  send("late");
  EXPECT_EQ(drain(spare, 1), Words{"late"});
  delivery.ack();
  EXPECT_EQ(drain(leaving, 1), Words{"waiting"});
  for (const uint64_t id : {in_use, waiting}) EXPECT_EQ(group.outcome(id), KVS_TICKET_ACKNOWLEDGED);
  EXPECT_FALSE(spare.receive(0));

  check(kvs_resume(first.client.get()));
  ASSERT_TRUE(
      eventually([&] { return row_of(source.client, "groups", "member", first.at("in")).at("state") == "up"; }));
  send("again");
  EXPECT_EQ(drain(leaving, 1), Words{"again"});
}

TEST(PeerQueueTest, ATicketThatExpiredWhileItsNodeWasDownIsNotDelivered) {
  Station from, to;
  const Queue out(from.client, "out", {}), in(to.client, "in", {.depth = 1}), clock(to.client, "clock", {});
  out.bind(to.at("in"));
  const uint64_t first = out.send({.header = "first"});
  const uint64_t late = out.send({.header = "late", .ttl_ms = 2000});
  ASSERT_TRUE(comes_to(in, "waiting", 1));
  from.sidecar.stop(SIGKILL);
  drain(in, 1);
  ASSERT_EQ(clock.outcome(clock.send({.header = "h", .ttl_ms = 2000})), KVS_TICKET_EXPIRED);
  from.sidecar.start();
  EXPECT_EQ(out.outcome(first), KVS_TICKET_ACKNOWLEDGED);
  EXPECT_EQ(out.outcome(late), KVS_TICKET_EXPIRED);
  EXPECT_EQ(row_of(in).at("sent"), 1);
}

TEST(PeerQueueTest, ShardsOfATicketArriveEachInItsNamespace) {
  Station from, to;
  Client other(from.sidecar.dir());
  check(other.use("rank1", "bf16"));
  check(from.client.put({"a", "b"}, {"a0", "b0"}));
  check(other.put({"a", "b"}, {"a1", "b1"}));
  check(to.client.put({"a"}, {"a0"}));
  const Queue in(to.client, "in", {});
  Queue(from.client, "out", {}).bind(to.at("in"));
  const std::array spaces{from.client.space(), other.space()};
  const Words keys{"a", "b"};
  const std::vector<kvs_bytes> key_views = views(keys);
  const kvs_ticket ticket{sizeof ticket, 0, spaces.data(), 2, key_views.data(), 2};
  check(kvs_queue_send(other.get(), "out", &ticket, 0, nullptr));
  const Delivery delivery = in.take();
  EXPECT_STREQ(delivery.namespaces[1], "rank1");
  const Words expected{"a0", "a1", "b0", "b1"};
  for (size_t entry = 0; entry < expected.size(); ++entry) EXPECT_EQ(delivery.objects.bytes(entry), expected[entry]);
}

TEST(PeerQueueTest, ALoopIsRefusedOnOneNodeAndCutAcrossTwo) {
  Station one, two;
  const Queue a(one.client, "a", {}), b(one.client, "b", {}), c(two.client, "c", {});
  a.bind("b");
  EXPECT_TRUE(refuses([&] { b.bind("a"); }, KVS_INVALID, "loop"));
  EXPECT_TRUE(refuses([&] { Queue(one.client, "b.exceptions").bind("a"); }, KVS_INVALID, "loop"));
  b.bind(two.at("c"));
  c.bind(one.at("a"));
  EXPECT_EQ(a.outcome(a.send({.header = "h"})), KVS_TICKET_EXCEPTION);
  const Delivery delivery = Queue(two.client, "c.exceptions").take();
  EXPECT_TRUE(contains(delivery.cause, "loop"));
}

TEST(PeerQueueTest, ABindIsRefusedByAMissingQueueADeadPeerAGrantOrARole) {
  Station from, to;
  const Port dead;
  const Queue out(from.client, "out", {}), in(to.client, "in", {});
  EXPECT_TRUE(refuses([&] { out.bind(to.at("none")); }, KVS_NOT_FOUND, "no queue \"none\""));
  EXPECT_TRUE(refuses([&] { out.bind(dead.address() + "/in"); }, KVS_PEER_FAILED, "is away"));
  check(kvs_queue_grant(to.client.get(), "in", "session:self", KVS_ACCESS_READ));
  EXPECT_TRUE(refuses([&] { out.bind(to.at("in")); }, KVS_DENIED, from.port.address()));
  check(kvs_queue_grant(to.client.get(), "in", ("peer:" + from.port.address()).c_str(), KVS_ACCESS_WRITE));
  check(kvs_set_role(to.client.get(), "prefill"));
  EXPECT_TRUE(refuses([&] { out.bind(to.at("in")); }, KVS_DENIED, "prefill node"));
  EXPECT_TRUE(row_of(from.client, "routes", "source", "out").is_null());
  check(kvs_set_role(to.client.get(), "decode"));
  out.bind(to.at("in"));
  const uint64_t last = out.send({.header = "h"});
  EXPECT_EQ(in.take().id, last);
}

TEST(PeerQueueTest, ATicketWaitsForRoomInTheArenaUnlessItCanNeverFit) {
  Station from("4MiB"), to;
  const Queue out(from.client, "out", {}), in(to.client, "in", {});
  out.bind(to.at("in"));
  from.client.store({"huge"}, 2 * kMiB);
  from.client.store({"large"}, 600 * kKiB);
  const rig::Reservation in_the_way = to.client.reserve({"other"}, 600 * kKiB);
  EXPECT_EQ(out.outcome(out.send({.keys = {"huge"}})), KVS_TICKET_EXCEPTION);
  const Words many = numbered("k", 257);
  from.client.store(many, 1);
  EXPECT_EQ(out.outcome(out.send({.keys = many})), KVS_TICKET_EXCEPTION);
  out.send({.keys = {"large"}});
  EXPECT_TRUE(
      eventually([&] { return contains(row_of(from.client, "routes", "source", "out").at("trouble"), "no room"); }));
  check(kvs_abort(to.client.get(), in_the_way.id));
  EXPECT_TRUE(holds_patterns(in.take().objects, {"large"}, 600 * kKiB));
}

}  // namespace
}  // namespace kvside::test

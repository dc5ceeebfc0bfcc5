// What one peer can pin and push.
#include "sidecar/loop/request_server.h"
#include "support/keyed_node.h"
#include "support/queue_rows.h"
#include "support/transfer_pair.h"

namespace kvside::test {
namespace {

class PeerLimit : public testing::Test {
 protected:
  PeerLimit() { node_.client->store(keys_, kMiB); }

  Reply lock(uint64_t peer, uint64_t id, const Words& keys) {
    return wire_.ask({.verb = "lock",
                      .id = id,
                      .session = peer,
                      .namespaces = {as_bytes("default")},
                      .keys = views(keys),
                      .each = true,
                      .timeout_ms = 60000});
  }

  const Words keys_ = numbered("k", 6);
  KeyedNode node_{"", "tcp", {"--peer-limit=4MiB"}};
  Wire wire_{"tcp://" + node_.address()};
};

TEST_F(PeerLimit, APeerPinsUpToItsLimitAndNoOtherSuffers) {
  const Reply cut = lock(7, 1, keys_);
  EXPECT_EQ(extent_count(cut.extents), 4);
  EXPECT_EQ(cut.shortfall, KVS_LIMIT);
  EXPECT_EQ(extent_count(lock(7, 2, {"k3", "k0"}).extents), 2);
  EXPECT_TRUE(contains(std::string(lock(7, 3, {"k5"}).error), "4 MiB (--peer-limit)"));
  const std::string side = encode(Side{.space = "default", .keys = {as_bytes("k5")}});
  const Request open{.verb = "open", .id = 4, .session = 7, .timeout_ms = 60000, .source = side};
  EXPECT_EQ(wire_.ask(open).status, KVS_LIMIT);
  EXPECT_EQ(node_.client->stat("bytes_held"), 4 * kMiB);
  EXPECT_EQ(node_.client->stat("peer_limit_refusals"), 3);
  EXPECT_TRUE(node_.has_logged("incarnation 0000000000000007"));
  EXPECT_EQ(extent_count(lock(8, 1, {"k4", "k5"}).extents), 2);

  wire_.ask({.verb = "unlock", .session = 7, .target = 1});
  EXPECT_EQ(wire_.ask(open).status, KVS_OK);
  EXPECT_EQ(extent_count(lock(7, 5, {"k4", "k1"}).extents), 1);
}

TEST_F(PeerLimit, ALongerPrefixComesInParts) {
  const KeyedNode reader("", "tcp", {"--peer", node_.address()});
  const Lease part = reader.client->lock(keys_);
  EXPECT_TRUE(holds_patterns(part, numbered("k", 4), kMiB));
  EXPECT_EQ(part.result().shortfall, KVS_LIMIT);
  EXPECT_TRUE(holds_patterns(reader.client->lock(keys_), keys_, kMiB));
  node_.client->store({"large"}, 5 * kMiB);
  EXPECT_TRUE(holds_patterns(reader.client->lock({"large"}), {"large"}, 5 * kMiB));
}

TEST_F(PeerLimit, APushStopsAtTheLimit) {
  const KeyedNode pusher("", "tcp");
  const auto push = [&](const Words& keys) {
    pusher.client->store(keys, kMiB);
    return Task::push(*pusher.client, pusher.client->query(views(keys)), node_.address()).status();
  };
  EXPECT_EQ(push(numbered("new", 6)), KVS_LIMIT);
  EXPECT_EQ(node_.client->lookup(numbered("new", 6)), 4);
  // What the node has already would be pinned meanwhile.
  EXPECT_EQ(push(keys_), KVS_LIMIT);
  EXPECT_EQ(push(numbered("new", 2, 4)), KVS_OK);
  EXPECT_TRUE(settles(node_.sidecar));
}

TEST_F(PeerLimit, ATicketPastTheReceiversLimitIsAnExceptionAndOnePastTheSendersComesInParts) {
  const KeyedNode other("", "tcp");
  const Queue large(*other.client, "large", {}), small(*node_.client, "small", {});
  const Queue to_large(*node_.client, "source", {}), to_small(*other.client, "source", {});
  to_large.bind(other.address() + "/large");
  to_large.send({.keys = keys_});
  EXPECT_TRUE(holds_patterns(large.take().objects, keys_, kMiB));
  EXPECT_EQ(node_.client->stat("peer_limit_refusals"), 1);

  to_small.bind(node_.address() + "/small");
  EXPECT_EQ(to_small.outcome(to_small.send({.keys = keys_})), KVS_TICKET_EXCEPTION);
  to_small.send({.keys = numbered("k", 4)});
  EXPECT_TRUE(holds_patterns(small.take().objects, numbered("k", 4), kMiB));
}

TEST_F(PeerLimit, APeerHasSoManyRequestsWaiting) {
  const Queue queue(*node_.client, "queue", {});
  Request follow{.verb = "follow", .session = 7, .timeout_ms = 60000, .address = node_.address(), .queue = "queue"};
  const Reply news = wire_.ask(follow);
  follow.owner = news.queue_id;
  follow.first = news.next;
  zmq::context_t context;
  zmq::socket_t peer(context, zmq::socket_type::dealer);
  peer.set(zmq::sockopt::linger, 0);
  peer.set(zmq::sockopt::sndhwm, 0);
  peer.connect("tcp://" + node_.address());
  for (follow.id = 1; follow.id <= 4097; ++follow.id) ASSERT_TRUE(send_frame(peer, encode(follow), false));
  EXPECT_TRUE(node_.has_logged("4096 waiting requests"));
  EXPECT_EQ(node_.client->stat("peer_limit_refusals"), 1);
  queue.send({.header = "news"});
  queue.take().ack();
  EXPECT_EQ(wire_.ask(follow).status, KVS_OK);
}

TEST_F(PeerLimit, OpenSidesCountAgainstTheirConnection) {
  const std::string side = encode(Side{.space = "default", .keys = {as_bytes("k0")}}), padding(4 * kMiB, 'x');
  Request open{.verb = "open", .session = 7, .timeout_ms = 60000, .parent = padding, .source = side};
  for (open.id = 1; open.id < kConnectionBytesMax / padding.size(); ++open.id)
    ASSERT_EQ(wire_.ask(open).status, KVS_OK);
  EXPECT_TRUE(contains(std::string(wire_.ask(open).error), "requests that are not done"));
  wire_.ask({.verb = "unlock", .session = 7, .target = 1});
  EXPECT_EQ(wire_.ask(open).status, KVS_OK);
}

TEST_F(PeerLimit, APeerHasSoManyLeasesAndPushes) {
  const KeyedNode pusher("", "tcp");
  const auto push = [&](uint64_t id) {
    return wire_.ask({.verb = "push",
                      .id = id,
                      .session = 7,
                      .namespaces = {as_bytes("default")},
                      .keys = {as_bytes("k0")},
                      .timeout_ms = 60000,
                      .target = id,
                      .address = pusher.address()});
  };
  // Frozen, it keeps the link back to it connecting, so that it passes for peer 7.
  pusher.sidecar.process().freeze();
  uint64_t id = 1;
  for (; id <= 1024; ++id) ASSERT_EQ(push(id).status, KVS_OK);
  EXPECT_TRUE(contains(std::string(push(id).error), "1024 pushes"));
  for (; id <= 4096; ++id) ASSERT_EQ(lock(7, id, {"k0"}).status, KVS_OK);
  EXPECT_TRUE(contains(std::string(lock(7, id, {"k0"}).error), "4096 leases"));
  EXPECT_EQ(lock(8, 1, {"k0"}).status, KVS_OK);
}

}  // namespace
}  // namespace kvside::test

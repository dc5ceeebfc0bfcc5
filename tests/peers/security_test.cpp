// Sidecars with a cluster key: who gets in, what the network sees, and how the key changes.
#include <sched.h>

#include <boost/algorithm/hex.hpp>
#include <future>
#include <set>

#include "sidecar/loop/request_server.h"
#include "sidecar/peers/read_request.h"
#include "support/bare_engine.h"
#include "support/keyed_node.h"
#include "support/queue_rows.h"
#include "support/relay.h"
#include "support/transfer_pair.h"

namespace kvside::test {
namespace {

constexpr Layout kSecretLayout{3, 2, 6, 96 * kKiB};

ClusterKey key_of(const std::string& line) { return ClusterKey(boost::algorithm::unhex(line.substr(0, 64))); }

// Moves bytes from `far`, which `near` has as a peer at `address`, in every way that there is. Returns some of each.
Words move_everything(const KeyedNode& far, const std::string& address, const KeyedNode& near,
                      const std::string& name) {
  const Words locked = numbered(name + "-locked", 3), pushed = numbered(name + "-pushed", 2);
  far.client->store(locked, 600 * kKiB);
  EXPECT_TRUE(holds_patterns(near.client->lock(locked), locked, 600 * kKiB));
  far.client->store(pushed, kKiB);
  Task::push(*far.client, far.client->query(views(pushed)), near.address()).succeed();
  EXPECT_TRUE(holds_patterns(near.client->lock(pushed, KVS_QUERY_LOCAL), pushed, kKiB));

  const Cache from(*far.client, name, kSecretLayout), to(*near.client, name, kSecretLayout);
  from.fill(name);
  Task::transfer(*near.client, {.peer = address, .cache = name, .blocks = {5, 0, 2}},
                 {.id = to.id, .blocks = {0, 1, 4}})
      .succeed();
  const Task in = Task::receive(*near.client, name, {.id = to.id, .blocks = {2, 5}});
  const Task out = Task::transfer(*far.client, {.id = from.id, .blocks = {3, 1}},
                                  {.peer = near.address(), .receive = name}, KVS_TRANSFER_STREAMED);
  for (size_t layer = 0; layer < kSecretLayout.layers; ++layer) {
    out.ready(layer + 1);
    EXPECT_EQ(in.wait(layer + 1).statuses[layer], KVS_OK);
    EXPECT_TRUE(same_pages(from, {5, 0, 2, 3, 1}, to, {0, 1, 4, 2, 5}, layer));
  }
  out.succeed();
  return {pattern(locked[1], 600 * kKiB), pattern(pushed[0], kKiB), std::string(from.page(1, 0, 5)),
          std::string(from.page(2, 1, 3))};
}

std::set<uint16_t> listening_ports(const Sidecar& sidecar) {
  const std::string process = fmt::format("/proc/{}", sidecar.process().pid());
  const std::string own = run({"ls", "-l", process + "/fd"}).out;
  std::set<uint16_t> ports;
  for (const char* table : {"tcp", "tcp6", "udp", "udp6"}) {
    std::ifstream sockets(process + "/net/" + table);
    for (std::string line; std::getline(sockets, line);) {
      std::istringstream words(line);
      const Words row(std::istream_iterator<std::string>(words), {});
      if ((table[0] == 'u' || row[3] == "0A") && contains(own, "socket:[" + row[9] + "]")) {
        ports.insert(std::stoi(row[1].substr(row[1].find(':') + 1), nullptr, 16));
      }
    }
  }
  return ports;
}

// The parameter is the transport.
class Keyed : public testing::TestWithParam<const char*> {
 protected:
  const std::string key_ = new_key_line();
  KeyedNode far_{key_, GetParam()};
};
INSTANTIATE_TEST_SUITE_P(Security, Keyed, testing::Values("tcp", "curve", "ucx"),
                         [](const auto& test) { return test.param; });

TEST_P(Keyed, PeersWithTheKeyMoveEverythingAlsoAfterARestart) {
  KeyedNode near(key_, GetParam(), {"--peer", far_.address()});
  move_everything(far_, far_.address(), near, "before");
  EXPECT_EQ(report(near.sidecar, "peers").at("peers").at(0).at("transport"), GetParam());
  EXPECT_EQ(far_.client->stat("auth_refusals"), 0);
  EXPECT_TRUE(settles(far_.sidecar));

  far_.sidecar.restart();
  far_.client->store({"after"}, kMiB);
  EXPECT_TRUE(eventually([&] { return holds_patterns(near.client->lock({"after"}), {"after"}, kMiB); }));
  EXPECT_EQ(far_.sidecar.stop(), 0);
  EXPECT_EQ(near.sidecar.stop(), 0);
}

TEST_P(Keyed, KvctlLinksPushesAndRoutesAlsoThroughARotation) {
  const KeyedNode near(key_, GetParam());
  const Queue source(*near.client, "source", {.depth = 4}), sink(*far_.client, "sink", {.depth = 4});
  near.client->store({"pushed"}, kKiB);
  for (const Words& command : {Words{"link", far_.address()}, Words{"push", "pushed", "--to", far_.address()},
                               Words{"route", "bind", "source", far_.address() + "/sink"}}) {
    const Outcome outcome = kvctl(near.sidecar, command);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }
  EXPECT_EQ(far_.client->list(), Words{"pushed"});

  const std::string next = new_key_line();
  for (const std::string& keys : {key_ + next, next + key_, next}) {
    for (const KeyedNode* node : {&near, &std::as_const(far_)}) {
      const Words objects = numbered(std::to_string(random_id()), 2);
      near.client->store(objects, 100 * kKiB);
      const uint64_t id = source.send({.keys = objects});
      node->reload(keys);
      const Delivery delivery = sink.take();
      EXPECT_TRUE(holds_patterns(delivery.objects, objects, 100 * kKiB));
      delivery.ack();
      EXPECT_EQ(source.outcome(id), KVS_TICKET_ACKNOWLEDGED);
      ASSERT_TRUE(node->has_drained());
    }
  }
  EXPECT_EQ(far_.client->stat("auth_refusals"), 0);
}

TEST_P(Keyed, APeerCannotAdministerAndAWithdrawnKeyCanAskNothing) {
  far_.client->store({"k"}, kKiB);
  const Queue sink(*far_.client, "sink", {});
  KeyedCaller caller(far_.address(), key_of(key_));
  const auto ask = [&](const char* verb) {
    return caller.ask({.verb = verb,
                       .id = 1,
                       .session = 7,
                       .namespaces = {as_bytes("default")},
                       .keys = {as_bytes("k")},
                       .topic = "stats",
                       .address = far_.address(),
                       .queue = "sink"});
  };
  for (const char* verb : {"flush", "remove", "reserve", "list", "report", "link", "unlink", "role", "bind", "grant"}) {
    EXPECT_TRUE(contains(std::string(ask(verb).error), "a peer cannot ask for")) << verb;
  }
  far_.reload(new_key_line());
  for (const char* verb : {"hello", "ping", "lock", "open", "renew", "unlock", "push", "progress", "forward", "follow",
                           "recall", "spill", "copied"}) {
    EXPECT_EQ(ask(verb).status, KVS_DENIED) << verb;
  }
  EXPECT_EQ(far_.client->list(), Words{"k"});
  EXPECT_EQ(far_.client->stat("bytes_held"), 0);
}

TEST_P(Keyed, ANodeWithNoKeyOrAnotherReadsWritesAndPinsNothing) {
  far_.client->store({"k"}, kKiB);
  const Cache pool(*far_.client, "pool", kSecretLayout);
  const Task in = Task::receive(*far_.client, "in", {.id = pool.id, .blocks = {0}});
  const Queue sink(*far_.client, "sink", {});
  const uint64_t held = far_.client->stat("bytes_held");
  for (const bool has_key : {false, true}) {
    const uint64_t refusals = far_.client->stat("auth_refusals");
    const KeyedNode other(has_key ? new_key_line() : "", has_key ? GetParam() : "tcp", {"--peer", far_.address()});
    const Client& client = *other.client;
    const Cache own(client, "own", kSecretLayout);
    const Words theirs{"theirs"};
    client.store(theirs, kKiB);
    const std::string cause = has_key ? "does not admit the cluster key" : "does it need --cluster-key?";
    EXPECT_EQ(client.lock({"k"}).hits(), 0);
    const Part block{.id = own.id, .blocks = {0}};
    EXPECT_NE(status_of([&] {
                Task::transfer(client, {.peer = far_.address(), .cache = "pool", .blocks = {0}}, block).succeed();
              }),
              KVS_OK);
    EXPECT_NE(status_of([&] { Task::transfer(client, block, {.peer = far_.address(), .receive = "in"}).succeed(); }),
              KVS_OK);
    EXPECT_NE(status_of([&] { Task::push(client, client.query(views(theirs)), far_.address()).succeed(); }), KVS_OK);
    const Queue source(client, "source", {});
    source.send({.keys = theirs});
    EXPECT_EQ(kvctl(other.sidecar, {"route", "bind", "source", far_.address() + "/sink"}).status, 3);
    EXPECT_TRUE(other.has_logged(cause));
    EXPECT_TRUE(far_.has_logged(has_key ? "from 127.0.0.1: it has another cluster key" : "showed no cluster key"));
    EXPECT_GT(far_.client->stat("auth_refusals"), refusals);
    EXPECT_EQ(kvctl(far_.sidecar, {"link", other.address()}).status, 3);
  }
  EXPECT_EQ(far_.client->list(), Words{"k"});
  EXPECT_EQ(in.wait(0).status, KVS_RUNNING);
  EXPECT_EQ(far_.client->stat("tickets"), 0);
  EXPECT_EQ(far_.client->stat("bytes_held"), held);
  EXPECT_EQ(far_.client->stat("bytes_served"), 0);
}

TEST_P(Keyed, TheKeyRotatesUnderLoadAndNothingFails) {
  const KeyedNode near(key_, GetParam(), {"--peer", far_.address()});
  std::atomic<size_t> rounds = 0;
  std::jthread load([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++rounds) {
      EXPECT_NO_THROW(move_everything(far_, far_.address(), near, std::to_string(rounds)));
    }
  });
  const auto step = [&](const std::string& keys) {
    for (const KeyedNode* node : {&near, &std::as_const(far_)}) {
      node->reload(keys);
      ASSERT_TRUE(eventually([&, before = rounds.load()] { return rounds > before + 1; }));
      ASSERT_TRUE(node->has_drained());
    }
  };
  const std::string next = new_key_line();
  // This one is in flight while both nodes change the key that they call with.
  const Cache from(*far_.client, "slow", kSecretLayout), to(*near.client, "slow", kSecretLayout);
  from.fill("slow");
  step(key_ + next);
  {
    const Task in = Task::receive(*near.client, "slow", {.id = to.id, .blocks = {0}}, 60000);
    const Task out = Task::transfer(*far_.client, {.id = from.id, .blocks = {0}},
                                    {.peer = near.address(), .receive = "slow"}, KVS_TRANSFER_STREAMED, 60000);
    out.ready(1);
    ASSERT_EQ(in.wait(1).final_count, 1);
    near.reload(next + key_);
    far_.reload(next + key_);
    out.ready(kSecretLayout.layers);
    out.succeed();
    EXPECT_TRUE(same_pages(from, {0}, to, {0}, kSecretLayout.layers - 1));
  }
  for (const KeyedNode* node : {&near, &std::as_const(far_)}) {
    ASSERT_TRUE(node->has_drained());
  }
  step(next);
  load = {};
  EXPECT_EQ(near.client->stat("shortfalls"), 0);
  EXPECT_EQ(far_.fingerprints(), key_of(next).fingerprint());
  far_.client->store({"k"}, kKiB);
  EXPECT_FALSE(KeyedNode(key_, GetParam(), {"--peer", far_.address()}).client->read("k"));
}

TEST_P(Keyed, AWithdrawnKeyEndsItsConnectionsInBothDirections) {
  const KeyedNode near(key_, GetParam(), {"--peer", far_.address()});
  ASSERT_EQ(kvctl(far_.sidecar, {"link", near.address()}).status, 0);
  far_.client->store({"k0", "k1"}, kKiB);
  near.client->store({"theirs"}, kKiB);
  ASSERT_TRUE(near.client->read("k0"));
  far_.reload(new_key_line());
  EXPECT_FALSE(near.client->read("k1"));
  EXPECT_TRUE(far_.has_logged("from 127.0.0.1: its cluster key has been withdrawn"));
  EXPECT_FALSE(far_.client->read("theirs"));
}

TEST_P(Keyed, APeerWithTheOtherTransportIsToldSo) {
  const KeyedNode near(key_, std::string(GetParam()) == "tcp" ? "curve" : "tcp");
  const Outcome outcome = kvctl(near.sidecar, {"link", far_.address()});
  const std::string cause = fmt::format("it has --transport {} and this sidecar", GetParam());
  EXPECT_TRUE(fails(outcome, 3, cause));
  const KeyedNode listing(key_, std::string(GetParam()) == "tcp" ? "curve" : "tcp", {"--peer", far_.address()});
  EXPECT_TRUE(listing.has_logged(cause));
  EXPECT_TRUE(contains(kvctl(listing.sidecar, {"peers"}).out, cause));
}

TEST_P(Keyed, ItsOnlyPortServesNoStreamWithoutTheSecretOfAHello) {
  far_.client->store({"k"}, kKiB);
  KeyedCaller caller(far_.address(), key_of(key_));
  const Secret secret{
      key_of(key_).fingerprint(),
      std::string(caller.ask({.verb = "hello", .version = kProtocolVersion, .transport = GetParam()}).secret)};
  ASSERT_EQ(caller
                .ask({.verb = "lock",
                      .id = 1,
                      .session = 7,
                      .namespaces = {as_bytes("default")},
                      .keys = {as_bytes("k")},
                      .timeout_ms = 60000})
                .count,
            1);

  const auto transport = static_cast<payload::Transport>(std::ranges::find(payload::kTransportNames, GetParam()) -
                                                         payload::kTransportNames.begin());
  std::string arena(kKiB, '\0');
  payload::Engine keyless(engine_settings(arena, transport)), keyed(engine_settings(arena, transport), {secret});
  const uint16_t port = Address::parse(far_.address()).port;
  const auto reads = [&](payload::Engine& engine, const std::string& shown) {
    std::ranges::fill(arena, '\0');
    engine.read(1, 1, {{"127.0.0.1", port}, {}, {secret.name, shown}}, ReadRequest{{7, 1}, {0}}.pack(), {{0, kKiB}});
    end_of_read(engine);
    return arena == pattern("k", kKiB);
  };
  EXPECT_FALSE(reads(keyless, ""));
  EXPECT_FALSE(reads(keyed, std::string(secret.bytes.size(), 'x')));
  EXPECT_TRUE(far_.has_logged("proved no secret"));
  EXPECT_TRUE(eventually([&] { return far_.client->stat("auth_refusals") >= 2; }));
  EXPECT_EQ(far_.client->stat("bytes_served"), 0);
  EXPECT_TRUE(reads(keyed, secret.bytes));
  EXPECT_EQ(listening_ports(far_.sidecar), std::set{port});
  far_.reload(new_key_line());
  EXPECT_FALSE(reads(keyed, secret.bytes));
  EXPECT_FALSE(reads(keyed, secret.bytes));
}

TEST_P(Keyed, EveryRefusalIsCountedAndFewAreLogged) {
  const ClusterKey other = key_of(new_key_line());
  for (int i = 0; i < 25; ++i) EXPECT_THROW(KeyedCaller(far_.address(), other).ask({.verb = "ping"}), Error);
  EXPECT_EQ(far_.client->stat("auth_refusals"), 25);
  EXPECT_TRUE(far_.has_logged("(10 so far; for up to a minute"));
  EXPECT_FALSE(contains(far_.sidecar.process().err(), "(11 so far"));
}

TEST(Security, ACaptureHoldsNoSecretAndWithAKeyAloneNoPayload) {
  const std::string key = new_key_line();
  for (const std::string transport : {"", "tcp"}) {
    const KeyedNode far(key, transport);
    Relay relay(far.address());
    const KeyedNode near(key, transport, {"--peer", relay.address()});
    const Words payloads = move_everything(far, relay.address(), near, "a-prompt");
    const std::string capture = relay.capture();
    EXPECT_GT(capture.size(), far.client->stat("bytes_served"));
    KeyedCaller caller(far.address(), key_of(key));
    const std::string secret(caller.ask({.verb = "hello", .version = kProtocolVersion, .transport = "tcp"}).secret);
    ASSERT_EQ(secret.size(), 32);
    for (const std::string& hidden : {std::string("a-prompt"), secret, key_of(key).proof, key_of(key).secret_key})
      EXPECT_EQ(capture.find(hidden), std::string::npos);
    // The small object travels with the requests, which are always encrypted.
    const auto is_seen = [&](const std::string& payload) {
      return capture.find(payload.substr(512, 16)) != std::string::npos;
    };
    EXPECT_EQ(std::ranges::count_if(payloads, is_seen), transport.empty() ? 0 : 3);
  }
}

TEST(Security, RequestsCrossInTheClearOnlyWithNoKey) {
  for (const std::string& key : {std::string(), new_key_line()}) {
    const KeyedNode far(key, "tcp");
    Relay relay(far.address());
    far.client->store({"a-prompt"}, kKiB);
    EXPECT_TRUE(KeyedNode(key, "tcp", {"--peer", relay.address()}).client->read("a-prompt"));
    EXPECT_EQ(relay.capture().find("a-prompt") != std::string::npos, key.empty());
  }
}

TEST(Security, AFixedPortForStreamsServesAgainRightAfterARestart) {
  // In a network that is the test's alone, these ports are free.
  std::async(std::launch::async, [] {
    if (unshare(CLONE_NEWNET) != 0 || run({"ip", "link", "set", "lo", "up"}).status != 0) {
      GTEST_SKIP() << "needs a network namespace of its own";
    }
    KeyedNode far("", "tcp", {"--ucx-port=7100"});
    const KeyedNode near("", "tcp", {"--ucx-port=7200", "--peer", far.address()});
    for (const std::string& key : numbered("k", 3)) {
      far.client->store({key}, kMiB);
      EXPECT_TRUE(eventually([&] { return holds_patterns(near.client->lock({key}), {key}, kMiB); }));
      EXPECT_EQ(listening_ports(far.sidecar), (std::set<uint16_t>{7100, Address::parse(far.address()).port}));
      far.sidecar.restart();
    }
    const Words same{program("kvsided"),     "--dir",          near.scratch / "cache", "--size=1m",
                     "--listen=127.0.0.1:0", "--ucx-port=7100"};
    EXPECT_TRUE(fails(run(same), 1, "127.0.0.1:7100"));
  }).get();
}

TEST(Security, WithNoKeyALoopbackListenerAndItsCallerAreOfOneUser) {
  if (geteuid() != 0) GTEST_SKIP() << "needs to run a sidecar as another user";
  const Scratch open;
  std::filesystem::permissions(open / "", std::filesystem::perms::all | std::filesystem::perms::sticky_bit);
  std::filesystem::copy_file(program("kvsided"), open / "kvsided");
  for (const auto& [is_stranger_open, is_own_open] : {std::pair(true, false), {false, true}, {true, true}}) {
    const Port port;
    Words command{"setpriv", "--reuid=12345",       "--regid=12345", "--clear-groups", open / "kvsided",
                  "--dir",   open / port.address(), "--size=1m",     "--listen",       port.address()};
    if (is_stranger_open) command.emplace_back("--insecure");
    const Process stranger(command);
    ASSERT_TRUE(eventually([&] { return contains(stranger.err(), "ready in"); })) << stranger.err();
    const KeyedNode own("", "tcp", is_own_open ? Words{"--insecure"} : Words{});
    EXPECT_EQ(kvctl(own.sidecar, {"link", port.address()}).status == 0, is_stranger_open && is_own_open);
    EXPECT_TRUE(is_own_open || own.has_logged("it is another user's"));
    EXPECT_TRUE(is_stranger_open || eventually([&] { return contains(stranger.err(), "a caller of another user"); }));

    std::string arena(1, '\0');
    payload::Engine engine(engine_settings(arena, payload::Transport::kTcp));
    engine.probe(1, 1, {{"127.0.0.1", Address::parse(port.address()).port}},
                 std::make_shared<payload::Engine::ProbeRoom>());
    EXPECT_EQ(end_of_read(engine).state == payload::Landed::State::kDone, is_stranger_open);
  }
}

// It speaks CURVE, and admits anybody, but has no cluster key.
class KeylessListener : public testing::Test {
 protected:
  KeylessListener() {
    socket_.set(zmq::sockopt::linger, 0);
    listen_with_curve(socket_);
    socket_.bind("tcp://" + port_.address());
  }
  void answer(const std::function<Words(const Frames&)>& reply_to) {
    for (Frames asked; !(asked = receive_frames(socket_)).empty();) {
      const Words frames = reply_to(asked);
      for (size_t first = 0; first < frames.size(); first += 2) {
        send_frame(socket_, asked[0].to_string_view(), true);
        send_frame(socket_, frames[first], true);
        send_frame(socket_, frames[first + 1], false);
      }
    }
  }

  const std::string key_ = new_key_line();
  Port port_;
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::router};
};

TEST_F(KeylessListener, IsAskedNothingButHello) {
  const KeyedNode near(key_, "curve", {"--peer", port_.address()});
  const Lease lease = near.client->lock({"k"});
  ASSERT_TRUE(eventually([&] {
    answer([](const Frames& asked) {
      Request request;
      decode(asked.back().to_string_view(), request);
      EXPECT_EQ(request.verb, "hello");
      return Words{"", encode(Reply{.incarnation = 7, .version = kProtocolVersion})};
    });
    return contains(near.sidecar.process().err(), "did not show that it has the cluster key");
  }));
  EXPECT_EQ(lease.result().shortfall, KVS_PEER_FAILED);
}

}  // namespace
}  // namespace kvside::test

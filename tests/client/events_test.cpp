// The event stream, through the library, kvctl and a plain SUB socket.
#include <kvside_events.h>

#include <nlohmann/json.hpp>
#include <set>

#include "protocol/changes.h"
#include "support/disk_node.h"

namespace kvside::test {
namespace {

// Keeps the set of keys that the events describe.
class Follower {
 public:
  explicit Follower(const Client& client, uint32_t flags = 0, bool follows_all = false) {
    kvs_namespace* const space = client.space();
    kvs_subscription* opened = nullptr;
    check(kvs_subscribe(client.get(), &space, follows_all ? 0 : 1, flags, &opened));
    subscription_.reset(opened);
  }

  kvs_status read(uint32_t wait_ms = 20) {
    const kvs_event* events = nullptr;
    size_t count = 0;
    const kvs_status status = kvs_next_events(subscription_.get(), wait_ms, &events, &count);
    for (const kvs_event& event : std::span(events, count)) {
      ++seen[event.kind];
      log.push_back(fmt::format("{} {} {} {} {} {}", +event.kind, +event.cause, as_view(event.space),
                                as_view(event.key), as_view(event.parent), event.size));
      const std::string key(as_view(event.key));
      bool has_changed = true;
      if (event.kind == KVS_EVENT_STORED) has_changed = keys.insert(key).second || read_back.erase(key) == 1;
      if (event.kind == KVS_EVENT_REMOVED) has_changed = keys.erase(key) == 1;
      if (event.kind == KVS_EVENT_FLUSHED || event.kind == KVS_EVENT_RESET) keys.clear();
      if (event.kind == KVS_EVENT_ON_DISK) on_disk.insert(key);
      if (event.kind == KVS_EVENT_STORED || event.kind == KVS_EVENT_REMOVED) on_disk.erase(key);
      EXPECT_TRUE(has_changed || !is_synced()) << log.back();
    }
    return status;
  }
  bool is_synced() { return seen[KVS_EVENT_SYNCED] != 0 && seen[KVS_EVENT_SYNCED] == seen[KVS_EVENT_RESET]; }
  bool reaches(const Words& wanted) {
    return eventually([&] {
      for (size_t before = SIZE_MAX; std::exchange(before, log.size()) != log.size();) check(read());
      return is_synced() && std::ranges::equal(keys, wanted);
    });
  }
  bool logs(size_t count) {
    return eventually([&] { return check(read()), log.size() >= count; });
  }

  std::set<std::string> keys, read_back, on_disk;
  std::map<kvs_event_kind, size_t> seen;
  Words log;

 private:
  std::unique_ptr<kvs_subscription, void (*)(kvs_subscription*)> subscription_{nullptr, kvs_unsubscribe};
};

class Events : public testing::Test {
 protected:
  // Stores keys of the greatest length, each of which evicts another once the table is full.
  void flood(size_t count) {
    for (const size_t end = stored_ + count; stored_ < end; stored_ += kBatch) {
      check(client_.put(numbered(std::string(56, 'k'), kBatch, stored_), Words(kBatch, "v"), "", KVS_BATCH_UNCHAINED));
    }
  }
  Words ls() {
    Words keys;
    const nlohmann::json listed = json_of(kvctl(sidecar_, {"--json", "ls"}));
    for (const auto& row : listed.at("objects")) keys.push_back(row.at("key"));
    return keys;
  }

  static constexpr size_t kBatch = 500;
  size_t stored_ = 0;
  Sidecar sidecar_{{"--size", "1MiB", "--max-objects", "3000"}};
  Client client_{sidecar_.dir()};
};

TEST_F(Events, EachChangeIsToldOnceWithItsCause) {
  client_.store({"old"}, 1);
  Follower follower(client_, KVS_SUBSCRIBE_CHANGES_ONLY, true);
  client_.store({"a", "b"}, 100);
  client_.store({"a"}, 100);
  check(kvs_abort(client_.get(), client_.reserve({"aborted"}, 100).id));
  client_.remove({"b", "never"});
  client_.flush();
  check(client_.use("other"));
  client_.store({"a"}, kMiB);
  client_.store({"b"}, 5);
  ASSERT_TRUE(follower.logs(8));
  EXPECT_EQ(follower.log, (Words{"4 0    0", "1 1 default a  100", "1 1 default b a 100", "2 1 default b  100",
                                 "3 1 default   0", "1 1 other a  1048576", "2 3 other a  1048576", "1 1 other b  5"}));
}

TEST_F(Events, APullIsToldAsSuchAndOtherNamespacesAreLeftOut) {
  const Port near_port, far_port;
  const Sidecar far(patient_peer_flags("1MiB", far_port, {})), near(patient_peer_flags("1MiB", near_port, {&far_port}));
  Client(far.dir()).store({"k"}, 7);
  Client client(near.dir()), other(near.dir());
  Follower follower(client, KVS_SUBSCRIBE_CHANGES_ONLY);
  check(other.use("other"));
  other.store({"hidden"}, 1);
  ASSERT_TRUE(eventually([&] { return client.lock({"k"}).hits() == 1; }));
  ASSERT_TRUE(follower.logs(2));
  EXPECT_EQ(follower.log.back(), "1 2 default k  7");
}

TEST_F(Events, ALateSubscriberThatLosesMessagesEndsWithWhatLsShows) {
  flood(4000);
  Follower follower(client_);
  // The store changes, and is once flushed, between the pages of the snapshot.
  for (size_t page = 0; !follower.is_synced(); ++page) {
    check(follower.read());
    if (page == 3) client_.flush();
    flood(kBatch);
  }
  ASSERT_TRUE(follower.reaches(ls()));

  // It reads nothing, and neither does a plain socket, which shows that such a reader does lose messages.
  zmq::context_t context;
  zmq::socket_t plain(context, zmq::socket_type::sub);
  plain.set(zmq::sockopt::rcvhwm, 64);
  plain.set(zmq::sockopt::rcvtimeo, 60000);
  plain.set(zmq::sockopt::subscribe, "");
  plain.connect("ipc://" + sidecar_.dir() + "/events.sock");
  zmq::message_t frame;
  ASSERT_TRUE(plain.recv(frame));
  Changes changes;
  decode(frame.to_string_view(), changes);
  flood(60000);
  ASSERT_TRUE(follower.reaches(ls()));
  EXPECT_EQ(follower.seen[KVS_EVENT_RESET], 1) << "a replay should have been enough";
  for (uint64_t expected = changes.sequence; changes.sequence == expected; ++expected) {
    ASSERT_LT(expected, 2000) << "no message was lost";
    client_.store({std::to_string(expected)}, 1);
    ASSERT_TRUE(plain.recv(frame));
    decode(frame.to_string_view(), changes = {});
  }

  // Twice what the sidecar keeps for replay, since the queues on the way hold some 4 MiB besides.
  flood(250000);
  ASSERT_TRUE(eventually([&] { return check(follower.read()), follower.seen[KVS_EVENT_RESET] == 2; }));
  EXPECT_TRUE(follower.reaches(ls()));
}

TEST_F(Events, ARestartIsNoticed) {
  client_.store({"kept"}, 1);
  const Client impatient(sidecar_.dir(), 1000);
  Follower follower(impatient);
  ASSERT_TRUE(follower.reaches({"kept"}));
  sidecar_.stop(SIGKILL);
  EXPECT_EQ(follower.read(60000), KVS_TIMEOUT);
  sidecar_.start();
  client_.store({"new"}, 1);
  ASSERT_TRUE(follower.reaches({"kept", "new"}));
  sidecar_.restart({"--wipe"});
  ASSERT_TRUE(follower.reaches({}));
  EXPECT_EQ(follower.seen[KVS_EVENT_RESET], 3);
}

TEST_F(Events, AStreamLastsFromItsFirstSubscriberToItsLast) {
  Wire wire(sidecar_);
  const auto stream = [&] { return wire.ask({.verb = "events"}).stream; };
  EXPECT_EQ(stream(), 0);
  std::optional<Follower> first(client_), second(client_);
  const uint64_t id = stream();
  EXPECT_NE(id, 0);
  first.reset();
  client_.store({"k"}, 1);
  EXPECT_TRUE(second->reaches({"k"}));
  for (const uint64_t sequence : {uint64_t{0}, UINT64_MAX}) {
    const Reply reply = wire.ask({.verb = "events", .first = UINT64_MAX, .stream = id, .sequence = sequence});
    EXPECT_EQ(reply.stream, id);
    EXPECT_NE(reply.sequence, sequence);
  }
  second.reset();
  EXPECT_TRUE(eventually([&] { return stream() == 0; }));
}

TEST_F(Events, KvctlFollowsThem) {
  check(client_.use("a\tb"));
  client_.store({"old"}, 3);
  Process plain({program("kvctl"), "--dir", sidecar_.dir(), "events"});
  Process json({program("kvctl"), "--dir", sidecar_.dir(), "--json", "-n", "a\tb", "events", "--changes-only"});
  ASSERT_TRUE(eventually([&] { return contains(plain.out(), "synced") && contains(json.out(), "reset"); }));
  client_.store({"a\nkey"}, 4, "old");
  ASSERT_TRUE(eventually([&] { return contains(plain.out(), "\t4\n") && contains(json.out(), ":4}\n"); }));
  EXPECT_EQ(plain.out(),
            "reset\t\t\t\t\t0\nstored\tsnapshot\ta\\tb\told\t\t3\nsynced\t\t\t\t\t0\n"
            "stored\trequest\ta\\tb\thex:610a6b6579\told\t4\n");
  EXPECT_EQ(json.out().substr(json.out().find('\n') + 1),
            R"({"event":"stored","cause":"request","namespace":"a\\tb","key":"hex:610a6b6579","parent":"old","size":4})"
            "\n");
}

TEST(DiskEvents, AKeyStaysUntilBothTiersHaveLostIt) {
  const DiskNode node({"--size", "256KiB", "--eviction", "lru"}, "2MiB");
  const Client client(node.dir());
  DiskNode::store(client, numbered("early", 100), 8000);
  Follower follower(client);
  ASSERT_TRUE(follower.reaches(client.list()));
  EXPECT_EQ(follower.keys.size(), 100);

  follower.read_back = {"early0", "early1"};
  ASSERT_EQ(client.lock({"early0", "early1"}).hits(), 2);
  client.remove({"early1", "early2"});
  ASSERT_TRUE(follower.reaches(client.list()));
  EXPECT_EQ(follower.seen[KVS_EVENT_REMOVED], 2);

  DiskNode::store(client, numbered("late", 400), 8000);
  ASSERT_TRUE(follower.reaches(client.list()));
  EXPECT_FALSE(follower.keys.contains("early3"));
  EXPECT_GT(follower.keys.size(), client.stat("objects"));
}

TEST(EventMessages, ListsThatDisagreeAreRefused) {
  const Changes whole{1, 1, {as_bytes("n")}, {1}, {1}, {0}, {as_bytes("k")}, {as_bytes("")}, {1}};
  Changes no_space = whole, no_size = whole;
  no_space.spaces = {1};
  no_size.sizes = {};
  const auto status = [](const Changes& changes) {
    return status_of([&, decoded = std::make_shared<Changes>()] { decode(encode(changes), *decoded); });
  };
  EXPECT_EQ(status(whole), KVS_OK);
  EXPECT_EQ(status(no_space), KVS_INVALID);
  EXPECT_EQ(status(no_size), KVS_INVALID);
}

TEST(EventsByTier, FollowEachKeyToTheDiskAndBackAsLsShowsIt) {
  DiskNode node;
  const Client client(node.dir());
  const auto agrees = [&](Follower& follower) {
    std::set<std::string> on_disk;
    const nlohmann::json listing = json_of(kvctl(node, {"--json", "ls"}));
    for (const nlohmann::json& row : listing.at("objects")) {
      if (row.at("tier") == "disk") on_disk.insert(row.at("key").get<std::string>());
    }
    return !on_disk.empty() && follower.reaches(client.list()) &&
           eventually([&] { return check(follower.read()), follower.on_disk == on_disk; });
  };
  Follower early(client, KVS_SUBSCRIBE_TIERS), plain(client);
  ASSERT_TRUE(early.reaches({}) && plain.reaches({}));
  DiskNode::store(client, numbered("key", 64), 64 * kKiB);
  ASSERT_TRUE(agrees(early));
  Follower late(client, KVS_SUBSCRIBE_TIERS);
  EXPECT_TRUE(agrees(late));

  const std::string returning = *early.on_disk.begin(), going = *early.on_disk.rbegin();
  for (Follower* follower : {&early, &late, &plain}) follower->read_back.insert(returning);
  ASSERT_TRUE(client.read(returning));
  client.remove({going});
  EXPECT_TRUE(agrees(early) && agrees(late) && plain.reaches(client.list()));
  EXPECT_FALSE(early.on_disk.contains(returning));
  EXPECT_EQ(plain.seen[KVS_EVENT_ON_DISK], 0);
}

}  // namespace
}  // namespace kvside::test

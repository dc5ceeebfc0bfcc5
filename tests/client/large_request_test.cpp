// Requests that take many slices of the request loop, and the bounds on what one connection makes the sidecar keep.
#include <nlohmann/json.hpp>

#include "sidecar/loop/request_server.h"
#include "support/raw_sessions.h"

namespace kvside::test::large {
namespace {

constexpr size_t kKeyCount = KVS_KEYS_MAX, kRanks = KVS_OBJECTS_MAX / KVS_KEYS_MAX, kObjectBytes = 64;

// The arena is exactly full of one long chain.
class LargeRequests : public testing::Test {
 protected:
  LargeRequests() { client_.store(keys_, kObjectBytes); }

  // A lock or a lookup names the one namespace for each rank.
  Request request(std::string_view verb) {
    const size_t ranks = verb == "lock" || verb == "lookup" ? kRanks : 1;
    return {.verb = verb,
            .id = ++last_id_,
            .session = 1,
            .namespaces = std::vector(ranks, as_bytes("default")),
            .keys = views(keys_)};
  }
  Request reserve(const Words& keys) {
    Request made = request("reserve");
    made.keys = views(keys);
    made.sizes.assign(keys.size(), kObjectBytes);
    return made;
  }
  Request aimed(std::string_view verb, uint64_t target) {
    return {.verb = verb, .id = ++last_id_, .session = 1, .target = target, .owner = 1};
  }
  uint64_t held(const Request& maker) {
    EXPECT_EQ(raw_.ask(maker), KVS_OK) << raw_.reply.error;
    return maker.id;
  }

  // Sends `small` while `large` is under way. Returns whether `small` was answered first, and gives both statuses.
  bool interleave(const Request& large, const Request& small) {
    faults_.arm("request.slice", Fault::kHang, 2);
    raw_.send(large);
    EXPECT_TRUE(faults_.await("request.slice")) << large.verb << " took no slices";
    raw_.send(small);
    faults_.disarm("request.slice");
    for (int replies = 0; replies < 2; ++replies) {
      const kvs_status status = raw_.receive();
      (raw_.reply.id == large.id ? large_status_ : small_status_) = status;
    }
    return raw_.reply.id == large.id;
  }
  // On a busy machine the small request can come too late, so this tries again.
  bool is_overtaken(const std::function<Request()>& make_large) {
    return eventually([&] {
      const Request large = make_large();
      const bool was_overtaken = interleave(large, aimed("ping", 0));
      EXPECT_EQ(large_status_, KVS_OK) << large.verb;
      EXPECT_EQ(raw_.ask({.verb = "ping", .session = 1, .release = {large.id, large.id - 1}}), KVS_OK);
      return was_overtaken;
    });
  }

  const Words keys_ = numbered("k", kKeyCount), others_ = numbered("other", kKeyCount);
  Faults faults_;
  Sidecar sidecar_{{"--size", std::to_string(kKeyCount* kObjectBytes), "--max-objects", std::to_string(kKeyCount)},
                   Sidecar::Start::kNow,
                   faults_.command()};
  Client client_{sidecar_.dir()};
  RawSessions raw_{sidecar_, 1, 1};
  uint64_t last_id_ = 0;
  kvs_status large_status_ = KVS_OK, small_status_ = KVS_OK;
};

TEST_F(LargeRequests, ASmallRequestOvertakesEachKind) {
  EXPECT_TRUE(is_overtaken([&] { return request("lookup"); }));
  EXPECT_TRUE(is_overtaken([&] { return request("lock"); }));
  EXPECT_TRUE(is_overtaken([&] { return aimed("result", held(request("lock"))); }));
  EXPECT_TRUE(is_overtaken([&] { return aimed("join", held(request("lock"))); }));
  EXPECT_TRUE(is_overtaken([&] {
    Request unlock = aimed("unlock", held(request("lock")));
    for (size_t key = 0; key < kKeyCount; ++key) unlock.indices.push_back(key);
    return unlock;
  }));
  EXPECT_TRUE(is_overtaken([&] {
    Request pin = request("pin");
    pin.keys.resize(kKeyCount / 4);
    return pin;
  }));
  EXPECT_TRUE(is_overtaken([&] { return request("unpin"); }));
  ASSERT_EQ(raw_.ask({.verb = "create", .session = 1, .queue = "q"}), KVS_OK);
  std::string ticket;
  EXPECT_TRUE(is_overtaken([&] {
    Request send = request("send");
    send.queue = "q";
    send.ticket = ticket = encode(TicketInfo{.id = send.id});
    return send;
  }));
  ASSERT_EQ(raw_.ask({.verb = "destroy", .session = 1, .queue = "q"}), KVS_OK);
  EXPECT_TRUE(is_overtaken([&] { return request("remove"); }));
  EXPECT_TRUE(is_overtaken([&] { return reserve(others_); }));
  EXPECT_TRUE(is_overtaken([&] {
    Request commit = aimed("commit", held(reserve(others_)));
    commit.checksums.resize(kKeyCount);
    return commit;
  }));
  EXPECT_EQ(client_.lookup(others_), kKeyCount);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(LargeRequests, SlicesGiveTheSameAnswersAsOneTurnWould) {
  constexpr size_t kGap = 40'000;
  ASSERT_EQ(client_.remove({keys_[kGap]}), 1);
  ASSERT_EQ(raw_.ask(request("lookup")), KVS_OK);
  EXPECT_EQ(raw_.reply.count, kGap);
  Request each = request("lookup");
  each.each = true;
  ASSERT_EQ(raw_.ask(each), KVS_OK);
  EXPECT_EQ(raw_.reply.count, kKeyCount - 1);
  EXPECT_EQ(raw_.reply.found.find('\0'), kGap * kRanks);

  EXPECT_TRUE(holds_patterns(client_.lock(keys_), Words(keys_.begin(), keys_.begin() + kGap), kObjectBytes));
  {
    const Lease all = client_.lock(keys_, KVS_QUERY_EACH);
    EXPECT_EQ(all.hits(), kKeyCount - 1);
    EXPECT_EQ(all.bytes(kGap), std::nullopt);
    EXPECT_EQ(all.bytes(kKeyCount - 1), pattern(keys_.back(), kObjectBytes));
  }
  EXPECT_EQ(client_.remove(keys_), kKeyCount - 1);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(LargeRequests, APinPastTheLimitTakesBackItsEarlierSlicesAndNoOtherPin) {
  Request one = request("pin");
  one.keys.resize(1);
  ASSERT_EQ(raw_.ask(one), KVS_OK);
  EXPECT_EQ(raw_.ask(request("pin")), KVS_LIMIT);
  ASSERT_EQ(raw_.ask(request("unpin")), KVS_OK);
  EXPECT_EQ(raw_.reply.count, 1);
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(LargeRequests, ARequestThatIsGivenUpHalfWayLeavesNothingHeld) {
  for (const bool is_lock : {true, false}) {
    EXPECT_TRUE(eventually([&] {
      const Request large = is_lock ? request("lock") : reserve(others_);
      interleave(large, aimed("unlock", large.id));
      EXPECT_TRUE(settles(sidecar_));
      return large_status_ == KVS_STALE && small_status_ == KVS_NOT_FOUND;
    }));
  }
}

TEST_F(LargeRequests, AFlushBetweenTwoSlicesStoresNothingFromBefore) {
  EXPECT_TRUE(eventually([&] {
    Request commit = aimed("commit", held(reserve(others_)));
    commit.checksums.resize(kKeyCount);
    Request flush = request("flush");
    flush.keys.clear();
    interleave(commit, flush);
    EXPECT_EQ(client_.lookup(others_, KVS_QUERY_EACH), 0);
    return large_status_ == KVS_STALE;
  }));
  EXPECT_TRUE(settles(sidecar_));
  EXPECT_EQ(client_.stat("bytes_used"), 0);
}

TEST_F(LargeRequests, TheRoomOfALargeLeaseIsThereRightAfterItsRelease) {
  Request put = reserve(others_);
  put.keys.resize(1);
  put.release = {held(request("lock"))};
  put.sizes = {kKeyCount * kObjectBytes};
  ASSERT_EQ(raw_.ask(put), KVS_OK);
  EXPECT_EQ(extent_at(raw_.reply.extents, 0).flags, Extent::kWritable);
}

TEST_F(LargeRequests, ADeadClientsLargeLeasesComeBack) {
  for (int leases = 0; leases < 4; ++leases) held(request("lock"));
  EXPECT_EQ(client_.stat("bytes_held"), kKeyCount * kObjectBytes);
  raw_.die();
  EXPECT_TRUE(settles(sidecar_));
}

TEST_F(LargeRequests, UnreadRepliesAreBoundedInBytes) {
  constexpr size_t kFitting = kConnectionBytesMax / (KVS_OBJECTS_MAX * sizeof(Extent)), kAsked = 2 * kFitting;
  const uint64_t lease = held(request("lock"));
  for (size_t sent = 0; sent < kAsked; ++sent) raw_.send(aimed("result", lease));
  // ZeroMQ takes two or three replies off the connection by itself.
  ASSERT_TRUE(eventually([&] { return client_.stat("refusals") >= kAsked - kFitting - 3; }));
  EXPECT_EQ(client_.lock(keys_).hits(), kKeyCount);
  std::map<kvs_status, size_t> statuses;
  while (raw_.unanswered != 0) ++statuses[raw_.receive()];
  EXPECT_GE(statuses[KVS_OK], kFitting);
  EXPECT_EQ(statuses[KVS_OK] + statuses[KVS_LIMIT], kAsked);
  EXPECT_EQ(raw_.ask(aimed("result", lease)), KVS_OK);
}

TEST_F(LargeRequests, WaitingRequestsAreBoundedInBytes) {
  ASSERT_EQ(raw_.ask({.verb = "create", .session = 1, .queue = "empty"}), KVS_OK);
  const std::string padding(kMessageBytesMax / 2, 'x');
  const size_t fitting = kConnectionBytesMax / padding.size() - 1;
  Request take{.verb = "take", .session = 1, .parent = padding, .queue = "empty", .wait_ms = 600'000};
  for (size_t sent = 0; sent <= fitting; ++sent) {
    take.id = ++last_id_;
    raw_.send(take);
  }
  EXPECT_EQ(raw_.receive(), KVS_LIMIT);
  EXPECT_EQ(raw_.reply.id, take.id);
  // Other connections are served, and so are this one's small requests.
  EXPECT_EQ(client_.lock(keys_).hits(), kKeyCount);
  raw_.send({.verb = "destroy", .session = 1, .queue = "empty"});
  EXPECT_EQ(raw_.receive(), KVS_OK);
  while (raw_.unanswered != 0) EXPECT_EQ(raw_.receive(), KVS_NOT_FOUND);
  EXPECT_EQ(raw_.ask({.verb = "ping", .parent = padding}), KVS_OK);
}

}  // namespace
}  // namespace kvside::test::large

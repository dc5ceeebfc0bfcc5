// Requests and replies that never arrive, for every call that sends one.
#include <future>
#include <map>

#include "support/harness.h"

namespace kvside::test {
namespace {

// The parameter is the fault point at which the message is lost.
class LostMessage : public testing::TestWithParam<const char*> {
 protected:
  using Calls = std::map<std::string, std::function<kvs_status()>>;

  // Leaves three leases and two reservations. The calls do not depend on each other.
  Calls prepare(uint32_t timeout_ms) {
    kvs_client* const client = client_.emplace(sidecar_.dir(), timeout_ms).get();
    check(observer_.use("flushed"));
    observer_.store({"a"}, kKiB);
    client_->store({"a", "b", "removed"}, kKiB);
    query_ = client_->query(keys_);
    for (kvs_id& lease : leases_) check(kvs_lock(client, &query_, &lease));
    kvs_lease_token token{};
    check(kvs_share(client, leases_[0], &token));
    const rig::Reservation written = client_->reserve({"committed"}, kKiB);
    pattern("committed", kKiB).copy(static_cast<char*>(written.slots.at(0).data), kKiB);
    const kvs_id aborted = client_->reserve({"aborted"}, kKiB).id;

    return {
        {"ping", [=] { return kvs_ping(client); }},
        {"hello", [=, this] { return status_of([&] { const Client other(sidecar_.dir(), timeout_ms); }); }},
        {"lookup",
         [=] {
           kvs_namespace* space = nullptr;
           const kvs_status status = kvs_open_namespace(client, "other", "fp8", &space);
           kvs_close_namespace(space);
           return status;
         }},
        {"lock", [=, this] { return kvs_lock(client, &query_, &locked_); }},
        {"join", [=, this] { return kvs_join(client, token, &joined_); }},
        {"unlock", [=, this] { return kvs_unlock(client, leases_[1]); }},
        {"unlock keys", [=, this] { return kvs_unlock_keys(client, leases_[2], std::array{size_t{1}}.data(), 1); }},
        {"reserve", [this] { return (reserved_ = client_->reserve({"reserved"}, kKiB)).status; }},
        {"commit", [=] { return kvs_commit(client, written.id, nullptr); }},
        {"abort", [=] { return kvs_abort(client, aborted); }},
        {"remove", [this] { return status_of([&] { client_->remove({"removed"}); }); }},
        {"flush", [=, this] { return kvs_flush(client, observer_.space(), nullptr); }},
        {"list", [this] { return status_of([&] { EXPECT_FALSE(client_->list().empty()); }); }},
        {"report", [this] { return status_of([&] { EXPECT_FALSE(client_->report("stats").empty()); }); }},
    };
  }

  void expect_changes(bool were_made) {
    EXPECT_EQ(observer_.lookup({"a"}), were_made ? 0 : 1);
    const Client reader(sidecar_.dir());
    EXPECT_EQ(reader.lookup({"removed"}), were_made ? 0 : 1);
    EXPECT_EQ(reader.read("committed"), were_made ? std::optional(pattern("committed", kKiB)) : std::nullopt);
  }

  Faults faults_;
  Sidecar sidecar_{{"--size", "1MiB"}, Sidecar::Start::kNow, faults_.command()};
  Client observer_{sidecar_.dir()};
  std::optional<Client> client_;
  const std::vector<kvs_bytes> keys_{as_bytes("a"), as_bytes("b")};
  kvs_query query_{};
  std::array<kvs_id, 3> leases_{};
  kvs_id locked_ = 0, joined_ = 0;
  rig::Reservation reserved_{};
};

TEST_P(LostMessage, EveryCallTimesOutAndLeavesNothingHeld) {
  const Calls calls = prepare(1500);
  faults_.arm(GetParam(), Fault::kFail, 0, INT64_MAX);
  std::map<std::string, std::future<kvs_status>> statuses;
  for (const auto& [verb, call] : calls) statuses[verb] = std::async(std::launch::async, call);
  for (auto& [verb, status] : statuses) EXPECT_EQ(status.get(), KVS_TIMEOUT) << verb;
  // The library's own attempt to release what it gave up on is lost as well.
  ASSERT_TRUE(eventually([&] { return faults_.fired(GetParam()) > calls.size(); }));
  faults_.disarm(GetParam());

  // With no further call, only the two leases stay that nobody has ended.
  EXPECT_TRUE(eventually([&] { return observer_.stat("leases") == 2 && observer_.stat("reservations") == 0; }));
  expect_changes(GetParam() == std::string_view("request.handled"));

  check(kvs_ping(client_->get()));  // A close has too little time to count on a new connection.
  faults_.arm(GetParam(), Fault::kFail);
  client_.reset();
  ASSERT_TRUE(faults_.await(GetParam()));
  EXPECT_TRUE(settles(sidecar_));
}

TEST_P(LostMessage, EveryCallTakesEffectOnceWhenTheSidecarDiesWithIt) {
  for (const auto& [verb, call] : prepare(20000)) {
    // A new client's first request opens no session.
    faults_.arm(GetParam(), Fault::kCrash, verb == "hello" ? 1 : 0);
    std::future<kvs_status> status = std::async(std::launch::async, call);
    ASSERT_TRUE(faults_.await(GetParam())) << verb;
    sidecar_.restart();
    EXPECT_EQ(status.get(), KVS_OK) << verb;
  }
  EXPECT_EQ(observer_.stat("leases"), 4);
  EXPECT_EQ(observer_.stat("bytes_reserved"), kKiB);
  for (const kvs_id id : {locked_, joined_, leases_[0]}) {
    EXPECT_TRUE(holds_patterns(Lease(client_->get(), id), {"a", "b"}, kKiB));
  }
  check(kvs_abort(client_->get(), reserved_.id));
  EXPECT_EQ(observer_.stat("bytes_held"), kKiB);
  expect_changes(true);
}

INSTANTIATE_TEST_SUITE_P(Either, LostMessage, testing::Values("request.received", "request.handled"),
                         [](const auto& point) { return point.index == 0 ? "Request" : "Reply"; });

TEST(LateReply, IsNotTakenForTheNextCallsAndItsLeaseIsReleased) {
  const Sidecar sidecar({"--size", "1MiB"});
  const Client client(sidecar.dir(), 1500);
  client.store({"first", "second"}, kKiB);
  sidecar.process().freeze();
  EXPECT_EQ(status_of([&] { (void)client.lock({"first"}); }), KVS_TIMEOUT);
  EXPECT_TRUE(contains(kvs_last_error(), "stopped or overloaded"));
  sidecar.process().thaw();
  EXPECT_TRUE(holds_patterns(client.lock({"second"}), {"second"}, kKiB));
  EXPECT_TRUE(settles(sidecar));
}

TEST(InterruptedReserve, GetsAllItsRoomFromTheNextSidecar) {
  Faults faults;
  Sidecar sidecar({"--size", "1MiB"}, Sidecar::Start::kNow, faults.command());
  const Client client(sidecar.dir());
  const Words keys = numbered("k", 4);
  faults.arm("reserve.published", Fault::kCrash, 2);
  auto put = std::async(std::launch::async, [&] { client.store(keys, 256 * kKiB); });
  ASSERT_TRUE(faults.await("reserve.published"));
  sidecar.restart();
  put.get();
  EXPECT_TRUE(holds_patterns(client.lock(keys), keys, 256 * kKiB));
}

}  // namespace
}  // namespace kvside::test

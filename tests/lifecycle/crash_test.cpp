// kill -9 at each fault point in turn, in the middle of work that has to carry on as if nothing had happened.
#include <kvside_sharing.h>

#include <future>

#include "protocol/order.h"
#include "rig/handoff.h"
#include "rig/transfer.h"
#include "support/harness.h"

namespace kvside::test {
namespace {

using rig::Reservation;

class CrashTest : public testing::TestWithParam<std::string_view> {
 protected:
  static constexpr size_t kSize = 20 * kKiB, kPulledSize = 200 * kKiB;
  static constexpr int64_t kCrashesMax = 4;

  CrashTest() {
    victim_.flags.insert(victim_.flags.end(),
                         {"--max-objects", "1024", "--operator", Order(operators_key_, "", 0).signer()});
  }

  // Restarts the victim after each crash. The next one comes at a later pass of the point.
  void revive() {
    expect_no_damage();
    ASSERT_EQ(victim_.process().wait(), 128 + SIGKILL) << victim_.process().err();
    ASSERT_EQ(faults_.fired(GetParam()), 1);
    if (++crashes_ < kCrashesMax) faults_.arm(GetParam(), Fault::kCrash, crashes_);
    victim_.launch();
  }

  void expect_no_damage() const { EXPECT_FALSE(contains(victim_.process().err(), "damaged")); }

  // A pull may fall short when either end dies, but what it brings is right, and a later one brings the rest.
  static void pull(const Client& client, const Words& keys) {
    EXPECT_TRUE(eventually([&] {
      const Lease lease = client.lock(keys);
      EXPECT_TRUE(holds_patterns(lease, Words(keys.begin(), keys.begin() + lease.hits()), kPulledSize));
      return lease.hits() == keys.size();
    }));
  }

  static Reservation write(const Client& client, const Words& keys) {
    Reservation reservation = client.reserve(keys, kSize);
    check(reservation.status);
    for (size_t key = 0; key < keys.size(); ++key) {
      check(reservation.slots[key].status);
      pattern(keys[key], kSize).copy(static_cast<char*>(reservation.slots[key].data), kSize);
    }
    return reservation;
  }

  // Passes every point but those of start-up. There is room to spare until the churn at its end.
  void work() const {
    Client client(victim_.dir());
    const Words chain = numbered("chain", 6), small = numbered("small", 200), twice = numbered("twice", 2);
    client.store(chain, kSize);
    client.store(small, 100);
    const Reservation first = write(client, twice), second = write(client, twice);
    for (const kvs_id id : {first.id, second.id}) check(kvs_commit(client.get(), id, nullptr));

    const Client far(other_.dir());
    far.store(numbered("far", 3), kPulledSize);
    client.store(numbered("near", 3), kPulledSize);
    pull(client, numbered("far", 3));
    pull(far, numbered("near", 3));
    {
      const rig::Cache cache(client, "cache", {2, 2, 1, kPulledSize / 4});
      const rig::Part object{.peer = other_port_.address(), .keys = {"far0"}}, block{.id = cache.id, .blocks = {0}};
      EXPECT_TRUE(eventually(
          [&] { return status_of([&] { rig::Task::transfer(client, object, block).succeed(); }) == KVS_OK; }));
      EXPECT_TRUE(cache.bytes() == pattern("far0", kPulledSize));
    }
    {
      const rig::Cache cache(far, "cache", {1, 1, 1, kPulledSize});
      const rig::Part object{.peer = victim_port_.address(), .keys = {"near0"}}, block{.id = cache.id, .blocks = {0}};
      EXPECT_TRUE(
          eventually([&] { return status_of([&] { rig::Task::transfer(far, object, block).succeed(); }) == KVS_OK; }));
      EXPECT_TRUE(cache.bytes() == pattern("near0", kPulledSize));
    }
    {
      const Scratch scratch;
      const std::string key = scratch.write("key", boost::algorithm::hex(operators_key_));
      // The other node has no operator, and refuses.
      const Outcome flush = kvctl(victim_, {"--timeout", "20", "-n", "ordered", "flush", "--cluster", "--key", key});
      EXPECT_TRUE(contains(flush.out, victim_port_.address() + "\tok"));
    }

    {
      const rig::Queue in(client, "in", {}), out(far, "out", {});
      EXPECT_TRUE(eventually([&] { return status_of([&] { out.bind(victim_port_.address() + "/in"); }) == KVS_OK; }));
      const uint64_t id = out.send({.keys = numbered("far", 3), .header = "header"});
      EXPECT_EQ(in.take().id, id);
      const rig::Delivery again = in.take();
      EXPECT_TRUE(holds_patterns(again.objects, numbered("far", 3), kPulledSize));
      again.ack();
      EXPECT_EQ(out.outcome(id), KVS_TICKET_ACKNOWLEDGED);
    }

    {
      Client brief(victim_.dir());
      check(brief.use("flushed", "a layout"));
      check(kvs_set_quota(brief.get(), brief.space(), kMiB));
      brief.store(chain, kSize);
      const Lease lease = brief.lock(chain, KVS_QUERY_LOCAL);
      check(kvs_remove(brief.get(), brief.space(), views(chain).data(), 2, nullptr));
      EXPECT_EQ(brief.lookup(chain, KVS_QUERY_EACH), 4);
      check(kvs_flush(brief.get(), brief.space(), nullptr));
      EXPECT_EQ(brief.lookup(chain, KVS_QUERY_EACH), 0);
      const size_t unlocked = chain.size() - 1;
      check(kvs_unlock_keys(brief.get(), lease.id(), &unlocked, 1));
      for (size_t key = 0; key < unlocked; ++key) EXPECT_TRUE(lease.bytes(key) == pattern(chain[key], kSize));
      // Closing the session has to end this one.
      write(brief, {"abandoned"});
    }

    EXPECT_TRUE(holds_patterns(client.lock(chain, KVS_QUERY_LOCAL), chain, kSize));
    EXPECT_TRUE(holds_patterns(client.lock(small, KVS_QUERY_LOCAL), small, 100));
    EXPECT_TRUE(holds_patterns(client.lock(twice, KVS_QUERY_LOCAL), twice, kSize));
    const Words sliced(5000, small.front());
    EXPECT_TRUE(holds_patterns(client.lock(sliced, KVS_QUERY_LOCAL), sliced, 100));
    EXPECT_EQ(client.lookup(numbered("far", 3)), 3);
    churn(victim_, kPulledSize);
  }

  void expect_nothing_lost() const {
    EXPECT_TRUE(settles(victim_));
    EXPECT_TRUE(settles(other_));
    Client client(victim_.dir());
    for (const char* name : {"default", "churn"}) {
      check(client.use(name));
      check(kvs_flush(client.get(), client.space(), nullptr));
    }
    EXPECT_EQ(client.put({"whole"}, {std::string(4 * kMiB, 'w')}), KVS_OK);
  }

  std::string operators_key_ = std::string(32, 'k');
  Faults faults_;
  int64_t crashes_ = 0;
  Port victim_port_, other_port_;
  Sidecar other_{peer_flags("4MiB", other_port_, {&victim_port_})};
  Sidecar victim_{peer_flags("4MiB", victim_port_, {&other_port_}), Sidecar::Start::kLater, faults_.command()};
};

TEST_P(CrashTest, TheRestartIsWhole) {
  // Only the start of a new cache passes this one. The rest wait until there is something to lose.
  const bool is_of_new_cache = GetParam() == "start.created";
  if (is_of_new_cache) faults_.arm(GetParam(), Fault::kCrash);
  for (victim_.launch(); !victim_.await();) ASSERT_NO_FATAL_FAILURE(revive());

  const Client holder(victim_.dir());
  const Words held = numbered("held", 60), drafted = numbered("drafted", 2);
  holder.store(held, kKiB);
  Lease lease = holder.lock(held, KVS_QUERY_LOCAL);
  const Reservation draft = write(holder, drafted);

  victim_.stop(SIGKILL);
  if (!is_of_new_cache) faults_.arm(GetParam(), Fault::kCrash);
  victim_.launch();
  std::future<void> user = std::async(std::launch::async, [&] {
    work();
    EXPECT_TRUE(holds_patterns(lease, held, kKiB));
    check(lease.unlock());
    check(kvs_commit(holder.get(), draft.id, nullptr));
    EXPECT_TRUE(holds_patterns(holder.lock(drafted, KVS_QUERY_LOCAL), drafted, kSize));
    expect_nothing_lost();
  });
  while (user.wait_for(Millis(1)) != std::future_status::ready) {
    if (victim_.process().running()) continue;
    ASSERT_NO_FATAL_FAILURE(revive());
  }
  user.get();
  expect_no_damage();
  EXPECT_GT(crashes_, 0) << "the work never reached this point";
}

// A start with a smaller size passes two of the others, and size_test.cpp kills there. The third needs a card.
std::vector<std::string_view> points_of_work() {
  std::vector<std::string_view> points(kFaultPoints.begin(), kFaultPoints.end());
  std::erase_if(points, [](std::string_view point) {
    return point == "move.copied" || point == "shrink.recorded" || point == "card.register";
  });
  return points;
}

INSTANTIATE_TEST_SUITE_P(At, CrashTest, testing::ValuesIn(points_of_work()), [](const auto& point) {
  std::string name(point.param);
  std::ranges::replace(name, '.', '_');
  return name;
});

}  // namespace
}  // namespace kvside::test

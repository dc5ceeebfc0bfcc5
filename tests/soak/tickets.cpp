// The soak's second part: tickets cross three sidecars, while those and their producers and consumers are killed.
#include <thread>

#include "board.h"
#include "rig/handoff.h"
#include "soak.h"
#include "support/harness.h"

namespace kvside::soak::tickets {
namespace {

using rig::Client, rig::Queue, test::Words;

// Every lane begins on node 0.
struct Lane {
  const char* queue;
  bool keeps_order;
};
constexpr std::array kLanes{
    Lane{"relay", true},    // Through node 1 to node 2.
    Lane{"merge", true},    // An ordered group of three queues, merged into one on node 1.
    Lane{"spread", false},  // A dynamic group of queues on nodes 1 and 2. Some of its tickets expire, and some are bad.
};
struct Post {
  size_t lane, node;
};
constexpr std::array kConsumers{Post{0, 2}, Post{1, 1}, Post{2, 1}, Post{2, 2}};
constexpr size_t kSpread = 2, kRoles = kLanes.size() + kConsumers.size();

constexpr uint32_t kDepth = 16, kWaitMs = 200;
constexpr size_t kObjectBytes = 3000;
// How far a producer runs ahead of the outcomes that it has learnt.
constexpr uint64_t kUnsettledMax = 128;
// The most outcomes between two strikes of a sidecar, and of a client.
constexpr uint64_t kSidecarGapMax = 800, kClientGapMax = 200;
constexpr uint64_t kIdleTurnsMax = 60'000;
constexpr std::array kPoints{"hold.filled",  "hold.published",  "hold.unpublished",
                             "ticket.noted", "request.handled", "request.received"};

bool is_bad(size_t lane, uint64_t number) { return lane == kSpread && number % 101 == 0; }
bool is_brief(size_t lane, uint64_t number) { return lane == kSpread && number % 23 == 0; }
uint64_t id_of(size_t lane, uint64_t number) { return number * kLanes.size() + lane; }
Words keys_of(uint64_t id) { return rig::numbered(fmt::format("t{}-", id), 1 + id % 2); }

struct Fate {
  std::atomic<uint8_t> outcome, was_seen, was_excepted;
};

// What the processes share. Tickets are numbered from 1 in each lane.
struct Tally {
  std::array<std::atomic<uint64_t>, kLanes.size()> sent, settled;
  std::atomic<uint64_t> repeats, refusals;
};

template <class T>
T* share(size_t count) {
  void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("cannot map the tally");
  return static_cast<T*>(memory);
}

class Run {
 public:
  explicit Run(const Plan& plan) : plan_(plan), dice_(plan.seed) {}

  void run() {
    set_up();
    for (size_t role = 0; role < kRoles; ++role) start(role);
    strike_until_done();
    for (Node& node : nodes_) {
      if (!node.armed.empty() && !node.faults.defuse(node.armed)) node.sidecar.restart();
      if (!test::eventually([&] { return node.sidecar.stat("tickets") == 0; })) {
        throw Error(KVS_SYSTEM, "tickets remain: {}", Client(node.sidecar.dir()).report("queues"));
      }
    }
    check_workers();
    for (auto& worker : workers_) worker.reset();
    for (const Node& node : nodes_) {
      if (const auto idle = test::settles(node.sidecar); !idle)
        throw Error(KVS_SYSTEM, "a pin remains: {}", idle.message());
    }
    check_fates();
  }

  void print_totals() const {
    fmt::print("tickets: {}\n", settled());
    for (const kvs_ticket_state state : {KVS_TICKET_ACKNOWLEDGED, KVS_TICKET_EXPIRED, KVS_TICKET_EXCEPTION}) {
      fmt::print("  {}: {}\n", kvs_ticket_state_name(state),
                 std::ranges::count(fates_, state, [](const Fate& fate) { return fate.outcome.load(); }));
    }
    fmt::print("  delivered again: {}\n  sends that found no room: {}\n  sidecar kills: {}\n  client kills: {}\n",
               tally_.repeats.load(), tally_.refusals.load(), sidecar_kills_, client_kills_);
  }

 private:
  struct Node {
    test::Port port;
    test::Faults faults;
    test::Sidecar sidecar{{"--size", "2MiB", "--listen", port.address()}, test::Sidecar::Start::kNow, faults.command()};
    std::string_view armed;
  };

  [[nodiscard]] uint64_t settled() const {
    return std::accumulate(tally_.settled.begin(), tally_.settled.end(), uint64_t{0});
  }
  [[nodiscard]] std::string place(size_t node, const std::string& queue) const {
    return nodes_[node].port.address() + "/" + queue;
  }

  void set_up() const {
    const Client first(nodes_[0].sidecar.dir()), second(nodes_[1].sidecar.dir()), third(nodes_[2].sidecar.dir());
    const kvs_queue_options patient{.depth = kDepth, .deliveries_max = UINT32_MAX},
        strict{.depth = kDepth, .deliveries_max = 3};
    (void)Queue(third, "relay", patient);
    Queue(second, "relay", patient).bind(place(2, "relay"));
    Queue(first, "relay", patient).bind(place(1, "relay"));
    (void)Queue(second, "merge", patient);
    const Words parts = rig::numbered("part", 3);
    for (const std::string& part : parts) (void)Queue(first, part, patient);
    Queue(first, "merge", {.flags = KVS_GROUP_ORDERED, .depth = kDepth}, parts).bind(place(1, "merge"));
    for (const Client* client : {&second, &third}) (void)Queue(*client, "spread", strict);
    (void)Queue(first, "spread", strict, {place(1, "spread"), place(2, "spread")});
  }

  // ---- The workers. Each goes on from where its killed predecessor was. ----

  void produce(size_t lane) {
    const Client client(nodes_[0].sidecar.dir());
    const Queue queue(client, kLanes[lane].queue);
    std::atomic<uint64_t>&sent = tally_.sent[lane], &settled = tally_.settled[lane];
    while (settled < per_lane_) {
      if (sent == per_lane_ || sent - settled == kUnsettledMax) {
        const kvs_ticket_state state = queue.outcome(id_of(lane, settled + 1), kWaitMs);
        if (state == KVS_TICKET_UNKNOWN) throw Error(KVS_SYSTEM, "ticket {} of {} is lost", settled + 1, queue.name());
        if (!is_outcome(state)) continue;
        fates_[id_of(lane, settled + 1)].outcome = state;
        ++settled;
        continue;
      }
      const uint64_t number = sent + 1, id = id_of(lane, number);
      client.store(keys_of(id), kObjectBytes);
      const kvs_status status = rig::status_of([&] {
        queue.send({.keys = keys_of(id),
                    .header = rig::pattern(std::to_string(id), id % 200),
                    .ttl_ms = is_brief(lane, number) ? 1 + id % 8 : 0,
                    .id = id},
                   id % 3 == 0 ? 0 : kWaitMs);
      });
      if (status != KVS_FULL && status != KVS_NOT_FOUND) rig::check(status);
      if (status == KVS_OK) ++sent;
      if (status != KVS_FULL) continue;
      ++tally_.refusals;
      (void)queue.outcome(id_of(lane, std::max(sent.load(), uint64_t{kDepth} * 2) - kDepth), kWaitMs);
    }
    pause();
  }

  static void check_bytes(const rig::Delivery& delivery) {
    if (delivery.key_texts() != keys_of(delivery.id) ||
        as_view(delivery.header) != rig::pattern(std::to_string(delivery.id), delivery.id % 200) ||
        !test::holds_patterns(delivery.objects, keys_of(delivery.id), kObjectBytes)) {
      throw Error(KVS_CORRUPT, "ticket {} came with wrong bytes", delivery.id);
    }
  }

  void consume(Post post, Dice dice) {
    const Client client(nodes_[post.node].sidecar.dir());
    const Queue queue(client, kLanes[post.lane].queue), exceptions(client, queue.name() + KVS_EXCEPTIONS_SUFFIX);
    for (;;) {
      const auto delivery = queue.receive(kWaitMs);
      if (delivery) {
        check_bytes(*delivery);
        const uint64_t number = delivery->id / kLanes.size();
        if (kLanes[post.lane].keeps_order && number > 1 && fates_[id_of(post.lane, number - 1)].was_seen == 0) {
          throw Error(KVS_SYSTEM, "ticket {} of {} overtook the one before it", number, queue.name());
        }
        if (is_bad(post.lane, number) || dice.one_in(50)) continue;
        tally_.repeats += fates_[delivery->id].was_seen.exchange(1);
        delivery->ack();
      }
      if (post.lane != kSpread || (delivery && !dice.one_in(20))) continue;
      while (const auto exception = exceptions.receive(0)) {
        check_bytes(*exception);
        fates_[exception->id].was_excepted = 1;
        exception->ack();
      }
    }
  }

  // ---- The supervisor ----

  void start(size_t role) {
    workers_[role].reset();
    workers_[role] = std::make_unique<test::Process>([&, seed = dice_.below(UINT64_MAX)] {
      role < kLanes.size() ? produce(role) : consume(kConsumers[role - kLanes.size()], Dice(seed));
      return 0;
    });
  }

  void check_workers() {
    for (const auto& worker : workers_) {
      if (!worker->running()) throw Error(KVS_SYSTEM, "a client ended by itself: {}", worker->err());
    }
  }

  void revive(Node& node) {
    if (node.sidecar.stop(SIGKILL) != 128 + SIGKILL || test::contains(node.sidecar.process().err(), "damaged")) {
      throw Error(KVS_SYSTEM, "a sidecar failed: {}", node.sidecar.process().err());
    }
    if (!node.armed.empty()) node.faults.disarm(std::exchange(node.armed, ""));
    node.sidecar.start();
    ++sidecar_kills_;
  }

  void strike_until_done() {
    uint64_t sidecar_due = 1, client_due = 1, before = 0;
    for (uint64_t idle_turns = 0; settled() < per_lane_ * kLanes.size(); ++idle_turns) {
      std::this_thread::sleep_for(Millis(1));
      check_workers();
      if (std::exchange(before, settled()) != before) idle_turns = 0;
      if (idle_turns == kIdleTurnsMax || Clock::now() > deadline_) {
        for (const Node& node : nodes_) {
          for (const char* topic : {"queues", "groups", "routes"})
            fmt::print("{}\n", Client(node.sidecar.dir()).report(topic));
        }
        throw Error(KVS_TIMEOUT, "the tickets hang, or take too long");
      }
      for (Node& node : nodes_) {
        if (!node.sidecar.process().running()) revive(node);
      }
      if (before >= client_due) {
        client_due = before + 1 + dice_.below(kClientGapMax);
        start(dice_.below(kRoles));
        ++client_kills_;
      }
      if (before < sidecar_due) continue;
      sidecar_due = before + 1 + dice_.below(kSidecarGapMax);
      Node& node = nodes_[dice_.below(kNodes)];
      if (!node.armed.empty() || dice_.one_in(2)) {
        revive(node);
      } else {
        node.armed = kPoints[dice_.below(kPoints.size())];
        node.faults.arm(node.armed, test::Fault::kCrash, static_cast<int64_t>(dice_.below(20)));
      }
    }
  }

  void check_fates() const {
    for (uint64_t id = id_of(0, 1); id < fates_.size(); ++id) {
      const Fate& fate = fates_[id];
      const bool may_expire = is_brief(id % kLanes.size(), id / kLanes.size());
      if ((fate.outcome == KVS_TICKET_ACKNOWLEDGED && fate.was_seen != 0) ||
          (fate.outcome == KVS_TICKET_EXPIRED && may_expire) ||
          (fate.outcome == KVS_TICKET_EXCEPTION && (fate.was_excepted != 0 || may_expire))) {
        continue;
      }
      throw Error(KVS_SYSTEM, "ticket {} is {}, but nobody had it so", id, state_name(to_ticket_state(fate.outcome)));
    }
  }

  const Plan& plan_;
  Time deadline_ = Clock::now() + std::chrono::seconds(plan_.seconds);
  Dice dice_;
  uint64_t per_lane_ = (plan_.tickets + kLanes.size() - 1) / kLanes.size();
  Tally& tally_ = *share<Tally>(1);
  std::span<Fate> fates_{share<Fate>(id_of(0, per_lane_ + 1)), id_of(0, per_lane_ + 1)};
  std::array<Node, kNodes> nodes_;
  std::array<std::unique_ptr<test::Process>, kRoles> workers_;
  uint64_t sidecar_kills_ = 0, client_kills_ = 0;
};

}  // namespace

std::string run(const Plan& plan) {
  Run run(plan);
  std::string failure;
  try {
    run.run();
  } catch (const Error& error) {
    failure = error.what();
  }
  run.print_totals();
  return failure;
}

}  // namespace kvside::soak::tickets

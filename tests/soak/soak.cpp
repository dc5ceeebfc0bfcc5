// The soak's supervisor. It strikes a process only after that has done some work, so a kill never hides a hang.
#include "soak.h"

#include <boost/algorithm/string/erase.hpp>
#include <thread>

#include "board.h"
#include "support/shared_store.h"

namespace kvside::soak {
namespace {

using test::Fault, test::Sidecar, test::Words;

constexpr std::array<const char*, kCounts> kCountNames{"sidecar kills",
                                                       "  of which at fault points",
                                                       "sidecar freezes",
                                                       "client kills",
                                                       "  of which with holds",
                                                       "client freezes",
                                                       "objects committed",
                                                       "  of which with room to spare",
                                                       "objects checked",
                                                       "bytes checked",
                                                       "keys pulled",
                                                       "keys from disk",
                                                       "disk files damaged",
                                                       "objects from the object store",
                                                       "object store files damaged",
                                                       "keys pushed",
                                                       "bytes spilled since the last kills",
                                                       "layers pulled",
                                                       "layers pushed",
                                                       "lookups",
                                                       "joins",
                                                       "partial unlocks",
                                                       "removes and flushes",
                                                       "calls timed out",
                                                       "wrong bytes",
                                                       "wrong lookups",
                                                       "lost commits",
                                                       "wrong answers"};

constexpr int kKilled = 128 + SIGKILL;
constexpr uint64_t kSidecarKillsPerRound = 25;
// The most progress between two strikes. These give about ten client kills for each of a sidecar.
constexpr uint64_t kStepsMax = 12, kAnswersMax = 80;
// Turns of a millisecond or more. Counting them, and not time, keeps a paused soak from reporting a hang.
constexpr uint64_t kTurnsToHang = 30'000;

// When to strike one process next.
struct Schedule {
  uint64_t due = 0;  // In its own progress.
  uint64_t progress = 0, idle_turns = 0;
  std::optional<Time> pause_end;
};

struct Node {
  test::Port port;
  test::Faults faults;
  test::Scratch disk;
  Sidecar sidecar{{}, Sidecar::Start::kLater, faults.command()};
  std::string_view armed;  // The point at which it will crash, or empty.
  Schedule schedule;
};

struct Client {
  std::unique_ptr<test::Process> process;
  Schedule schedule;
};

// Forked children share it.
Board& map_board() {
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("cannot map the board");
  return *new (memory) Board();
}

class Soak {
 public:
  explicit Soak(const Plan& plan) : plan_(plan), dice_(plan.seed) {}

  void run() {
    for (uint64_t number = 1; number <= 2 || !has_killed(plan_.sidecar_kills, plan_.client_kills); ++number) {
      begin_round(number);
      strike_until_done();
      end_round();
      fmt::print("round {} ({}): {} sidecar kills and {} client kills so far; nothing leaked\n", number,
                 round_.is_roomy ? "room to spare" : "tight", count(kSidecarKills), count(kClientKills));
      (void)std::fflush(stdout);
    }
  }

  void print_totals() const {
    for (size_t what = 0; what < kCounts; ++what) fmt::print("{}: {}\n", kCountNames[what], count(what));
  }

 private:
  [[nodiscard]] uint64_t count(size_t what) const { return board_.counts[what]; }
  [[nodiscard]] bool has_killed(uint64_t sidecars, uint64_t clients) const {
    return count(kSidecarKills) >= sidecars && count(kClientKills) >= clients;
  }

  [[nodiscard]] Sites sites() const {
    Sites all;
    for (size_t n = 0; n < kNodes; ++n) all[n] = {nodes_[n].sidecar.dir(), nodes_[n].port.address()};
    return all;
  }

  // ---- Starting and stopping ----

  void begin_round(uint64_t number) {
    std::construct_at(&round_);
    round_.number = number;
    round_.is_roomy = number % 3 == 2;
    round_.chains = round_.is_roomy ? 1 : kTightChains;
    for (size_t n = 0; n < kNodes; ++n) {
      Node& node = nodes_[n];
      Words& flags = node.sidecar.flags = rig::peer_flags(
          std::to_string(kArenaBytes), node.port, {&nodes_[(n + 1) % kNodes].port, &nodes_[(n + 2) % kNodes].port});
      // One node of a tight round runs out of records before it runs out of bytes.
      const bool has_few = !round_.is_roomy && n == 0;
      flags.insert(flags.end(), {"--peer-timeout", "0.1", "--max-objects", has_few ? "200" : "32768"});
      if (plan_.disk) {
        flags.insert(flags.end(), {"--disk", node.disk / "0", "--disk", node.disk / "1", "--disk-size",
                                   std::to_string(2 * kArenaBytes)});
      }
      if (plan_.object_store) flags = store_.flags(flags);
      if (plan_.unprotected) node.faults.arm("lease.protect", Fault::kFail, 0, INT64_MAX);
      node.sidecar.start();
      node.schedule = {.due = 1 + dice_.below(kAnswersMax)};
    }
    for (size_t worker = 0; worker < kWorkers; ++worker) start_worker(worker);
  }

  void start_worker(size_t worker) {
    const uint64_t seed = dice_.below(UINT64_MAX);
    round_.workers[worker].is_holding = false;
    clients_[worker] = {std::make_unique<test::Process>([&]() -> int { work(board_, worker, sites(), seed); }),
                        {.due = round_.workers[worker].steps + 1 + dice_.below(kStepsMax)}};
  }

  void stop_worker(size_t worker) {
    test::Process& process = *clients_[worker].process;
    const int status = process.stop(SIGKILL);
    fmt::print(stderr, "{}", process.err());
    if (status != kKilled) throw Error(KVS_SYSTEM, "a client ended by itself, with status {}", status);
  }

  static void stop_sidecar(Node& node, int signal_number) {
    const int status = node.sidecar.stop(signal_number);
    const std::string log = node.sidecar.process().err();
    // The soak itself damages the drives' files.
    const bool is_damaged = boost::erase_all_copy(log, "/drives\" is damaged").find("damaged") != std::string::npos;
    if (status != (signal_number == SIGKILL ? kKilled : 0) || is_damaged) {
      throw Error(KVS_SYSTEM, "a sidecar ended with status {}, and this log:\n{}", status, log);
    }
  }

  // ---- Striking ----

  void strike_until_done() {
    const uint64_t share = std::max<uint64_t>(2, plan_.sidecar_kills / kSidecarKillsPerRound);
    const uint64_t sidecar_goal = count(kSidecarKills) + (plan_.sidecar_kills + share - 1) / share;
    const uint64_t client_goal = count(kClientKills) + (plan_.client_kills + share - 1) / share;
    const auto has_done_all = [&] {
      if (plan_.disk && !round_.is_roomy && (count(kFromDisk) == 0 || count(kDiskDamage) == 0)) return false;
      if (plan_.object_store && !round_.is_roomy && (count(kFromObjectStore) == 0 || count(kObjectStoreDamage) == 0))
        return false;
      return std::ranges::all_of(
          std::array{kPulled, kPushed, kLayersPulled, kLayersPushed, kLookups, kJoins, kPartialUnlocks, kRemoves},
          [&](Count what) { return count(what) != 0; });
    };
    // A roomy round also ends when its room does.
    while (count(kWrongBytes) == 0 && round_.chains != kRoomyChains &&
           !(has_killed(sidecar_goal, client_goal) && has_done_all())) {
      if (Clock::now() > deadline_) throw Error(KVS_TIMEOUT, "the time was up before the kills were done");
      for (size_t n = 0; n < kNodes; ++n) tend_node(n);
      for (size_t worker = 0; worker < kWorkers; ++worker) tend_worker(worker);
      std::this_thread::sleep_for(Millis(1));
    }
  }

  // Returns whether the process is due a strike.
  bool is_due(Schedule& schedule, const test::Process& process, uint64_t progress, uint64_t interval_max) {
    if (schedule.pause_end) {
      if (Clock::now() < *schedule.pause_end) return false;
      schedule.pause_end.reset();
      process.thaw();
      if (dice_.one_in(4)) return true;
    }
    if (std::exchange(schedule.progress, progress) != progress) schedule.idle_turns = 0;
    if (++schedule.idle_turns == kTurnsToHang) {
      throw Error(KVS_TIMEOUT, "process {} hangs, with this log:\n{}", process.pid(), process.err());
    }
    if (progress < schedule.due) return false;
    schedule.due = progress + 1 + dice_.below(interval_max);
    return true;
  }

  // Most are short. The long ones outlast a peer's timeout, and its lease.
  void freeze(Schedule& schedule, const test::Process& process) {
    process.signal(SIGSTOP);
    schedule.pause_end = Clock::now() + Millis(dice_.below(dice_.one_in(6) ? 600 : 30));
  }

  void tend_node(size_t n) {
    Node& node = nodes_[n];
    if (!node.sidecar.process().running()) {
      if (!disarm(node)) throw Error(KVS_SYSTEM, "a sidecar died, with this log:\n{}", log_of(node));
      return;
    }
    if (!is_due(node.schedule, node.sidecar.process(), round_.nodes[n].answers, kAnswersMax)) return;
    if (plan_.disk && test::damage_disk(node.disk / std::to_string(dice_.below(2)), dice_.below(UINT64_MAX))) {
      ++board_.counts[kDiskDamage];
    }
    if (plan_.object_store && test::damage_one_of(store_.files(""), dice_.below(UINT64_MAX)))
      ++board_.counts[kObjectStoreDamage];
    if (dice_.one_in(4)) {
      ++board_.counts[kSidecarFreezes];
      freeze(node.schedule, node.sidecar.process());
    } else if (dice_.one_in(3) || plan_.unprotected) {
      restart(node);
    } else if (!disarm(node)) {
      node.armed = kFaultPoints[dice_.below(kFaultPoints.size())];
      node.faults.arm(node.armed, Fault::kCrash, static_cast<int64_t>(dice_.below(4)));
    }
  }

  // Returns whether that was too late, in which case it restarts the sidecar.
  bool disarm(Node& node) {
    if (node.armed.empty() || node.faults.defuse(std::exchange(node.armed, {}))) return false;
    ++board_.counts[kPointKills];
    restart(node);
    return true;
  }

  void restart(Node& node) {
    stop_sidecar(node, SIGKILL);
    ++board_.counts[kSidecarKills];
    node.sidecar.launch();
    // A pause may end in a strike, which then falls on the start-up.
    node.schedule.pause_end = Clock::now() + Millis(dice_.below(30));
  }

  // The first worker of each node is only ever frozen, so that no death cleans up after it.
  void tend_worker(size_t worker) {
    Client& client = clients_[worker];
    if (!client.process->running()) stop_worker(worker);
    const bool is_mortal = worker >= kNodes;
    if (!is_due(client.schedule, *client.process, round_.workers[worker].steps, kStepsMax * (is_mortal ? 1 : 8)))
      return;
    if (!is_mortal || dice_.one_in(8)) {
      ++board_.counts[kClientFreezes];
      return freeze(client.schedule, *client.process);
    }
    kill_worker(worker);
    start_worker(worker);
  }

  void kill_worker(size_t worker) {
    stop_worker(worker);
    ++board_.counts[kClientKills];
    if (round_.workers[worker].is_holding) ++board_.counts[kHolderKills];
  }

  // ---- Checking ----

  static std::string log_of(const Node& node) { return node.sidecar.process().err(); }

  void end_round() {
    for (size_t worker = kNodes; worker < kWorkers; ++worker) kill_worker(worker);
    round_.is_over = true;
    for (Node& node : nodes_) calm(node);
    for (size_t worker = 0; worker < kNodes; ++worker) {
      test::Process& process = *clients_[worker].process;
      process.thaw();
      if (!test::eventually([&] { return round_.workers[worker].is_parked || !process.running(); })) {
        throw Error(KVS_TIMEOUT, "a client hangs while it releases what it holds");
      }
    }
    for (const Node& node : nodes_) expect_no_leak(node);
    for (const Node& node : nodes_) board_.counts[kSpilled] += node.sidecar.stat("bytes_spilled");
    for (size_t worker = 0; worker < kNodes; ++worker) stop_worker(worker);
    for (size_t n = 0; n < kNodes; ++n) audit(board_, n, sites());
    for (size_t what = kWrongBytes; what < kCounts; ++what) {
      if (count(what) != 0) throw Error(KVS_CORRUPT, "there were {}", kCountNames[what]);
    }
    expect_links();
    for (Node& node : nodes_) expect_whole_arena(node);
    for (Node& node : nodes_) stop_sidecar(node, SIGTERM);
  }

  void calm(Node& node) {
    node.sidecar.process().thaw();
    disarm(node);
    if (!node.sidecar.await()) throw Error(KVS_SYSTEM, "a sidecar did not start:\n{}", log_of(node));
  }

  static void expect_no_leak(const Node& node) {
    if (const testing::AssertionResult idle = test::settles(node.sidecar); !idle) {
      throw Error(KVS_CORRUPT, "something leaked: {}\n{}\n{}", idle.message(),
                  test::Client(node.sidecar.dir()).report("leases"), log_of(node));
    }
  }

  // Every link must come back by itself.
  void expect_links() const {
    for (size_t from = 0; from < kNodes; ++from) {
      for (const size_t to : {(from + 1) % kNodes, (from + 2) % kNodes}) {
        const std::string key = fmt::format("from {} to {}", from, to);
        test::Client(nodes_[from].sidecar.dir()).store({key}, 1000);
        const test::Client reader(nodes_[to].sidecar.dir());
        if (!test::eventually([&] { return reader.read(key) == test::pattern(key, 1000); })) {
          throw Error(KVS_PEER_FAILED, "no pull {} works: {}\n{}", key, reader.report("peers"), log_of(nodes_[to]));
        }
      }
    }
  }

  static void expect_whole_arena(const Node& node) {
    expect_no_leak(node);
    test::Client client(node.sidecar.dir());
    for (const char* name : {kNamespaces[0], kNamespaces[1], "default"}) {
      test::check(client.use(name));
      test::check(kvs_flush(client.get(), client.space(), nullptr));
    }
    if (client.stat("bytes_free") != kArenaBytes || client.reserve({"whole"}, kArenaBytes).status != KVS_OK) {
      throw Error(KVS_CORRUPT, "bytes leaked: after a flush, {}", client.report("stats"));
    }
  }

  const Plan& plan_;
  Time deadline_ = Clock::now() + std::chrono::seconds(plan_.seconds);
  Dice dice_;
  Board& board_ = map_board();
  Board::Round& round_ = board_.round;
  test::SharedStore store_{std::to_string(8 * kArenaBytes)};
  std::array<Node, kNodes> nodes_;
  std::array<Client, kWorkers> clients_;
};

}  // namespace

bool run(const Plan& plan) {
  std::string failure;
  if (plan.sidecar_kills != 0 || plan.client_kills != 0) {
    Soak soak(plan);
    try {
      soak.run();
    } catch (const Error& error) {
      failure = error.what();
    }
    soak.print_totals();
  }
  if (failure.empty() && plan.tickets != 0) failure = tickets::run(plan);
  fmt::print("seed {}: {}\n", plan.seed, failure.empty() ? "passed" : "FAILED: " + failure);
  return failure.empty();
}

}  // namespace kvside::soak

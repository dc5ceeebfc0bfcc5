#include "kvctl/replay/workloads.h"

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <stdexcept>
#include <utility>

namespace kvctl {
namespace {

using Chain = std::vector<uint64_t>;

// Draws with integers only: the standard fixes mt19937_64, but neither its distributions nor libm's rounding.
class Source {
 public:
  explicit Source(uint64_t seed) : engine_(seed), next_id_((engine_() % (1U << 20U)) << 32U) {}

  uint64_t between(uint64_t low, uint64_t high) { return low + engine_() % (high - low + 1); }
  bool chance(uint64_t percent) { return between(0, 99) < percent; }

  // In [low, low << doublings), each doubling as likely as the next: a heavy tail.
  uint64_t skewed(uint64_t low, uint64_t doublings) {
    const uint64_t floor = low << between(0, doublings - 1);
    return between(floor, 2 * floor - 1);
  }

  // The chain with some blocks after it that nobody has seen.
  Chain extend(Chain chain, uint64_t blocks) {
    for (uint64_t i = 0; i < blocks; ++i) chain.push_back(next_id_++);
    return chain;
  }

 private:
  std::mt19937_64 engine_;
  uint64_t next_id_;  // Starts at random, so that different traces can share a cache without sharing blocks.
};

// Prefixes whose popularity falls as 1 / rank.
class Library {
 public:
  Library(Source& source, size_t size, uint64_t blocks_min, uint64_t doublings) : source_(source) {
    uint64_t total = 0;
    for (size_t rank = 1; rank <= size; ++rank) {
      chains_.push_back(source.extend({}, source.skewed(blocks_min, doublings)));
      total += 1'000'000 / (rank + size / 200);
      weight_until_.push_back(total);
    }
  }

  const Chain& pick() {
    const auto found = std::ranges::lower_bound(weight_until_, source_.between(1, weight_until_.back()));
    return chains_[found - weight_until_.begin()];
  }

 private:
  Source& source_;
  std::vector<Chain> chains_;
  std::vector<uint64_t> weight_until_;
};

// Conversations under a few system prompts. Many end after one turn, and the pause between turns is heavy-tailed.
void chat(Source& source, size_t until, Trace& trace) {
  Library system_prompts(source, 8, 1, 2);
  std::multimap<size_t, Chain> returning;
  while (trace.size() < until) {
    const bool returns = !returning.empty() && returning.begin()->first <= trace.size();
    Chain history = returns ? std::move(returning.extract(returning.begin()).mapped()) : Chain(system_prompts.pick());
    history = source.extend(std::move(history), source.skewed(1, returns ? 3 : 6));
    // A prompt ends inside a block, so the next turn has another in that place.
    trace.push_back(source.extend(history, 1));
    if (source.chance(returns ? 70 : 45)) returning.emplace(trace.size() + source.skewed(30, 6), std::move(history));
  }
}

// A new question about one of many shared documents.
void documents(Source& source, size_t until, Trace& trace) {
  Library library(source, 3000, 4, 4);
  while (trace.size() < until) {
    const Chain& document = library.pick();
    trace.push_back(source.extend(document, source.between(1, 3)));
  }
}

// Agents that take turns, each adding a tool's output to its context, until it is compacted or the task is done.
void agents(Source& source, size_t until, Trace& trace) {
  constexpr size_t kAgents = 96;
  constexpr size_t kContextBlocksMax = 128;
  struct Agent {
    Chain task, context;
    uint64_t steps_left = 0;
  };
  Library toolsets(source, 4, 4, 2);
  std::multimap<uint64_t, Agent> waiting;
  for (size_t i = 0; i < kAgents; ++i) waiting.emplace(i, Agent{});
  while (trace.size() < until) {
    auto turn = waiting.extract(waiting.begin());
    Agent& agent = turn.mapped();
    if (agent.steps_left == 0) {
      const Chain& tools = toolsets.pick();
      agent.context = agent.task = source.extend(tools, source.skewed(1, 4));
      agent.steps_left = source.skewed(4, 4);
    }
    if (agent.context.size() > kContextBlocksMax) agent.context = agent.task;
    agent.context = source.extend(std::move(agent.context), source.skewed(1, 3));
    trace.push_back(agent.context);
    --agent.steps_left;
    turn.key() += source.skewed(kAgents, 3);
    waiting.insert(std::move(turn));
  }
}

// Shared documents, between batch jobs whose long prompts are never seen again.
void scans(Source& source, size_t until, Trace& trace) {
  Library library(source, 800, 4, 3);
  uint64_t scan_left = 0;
  while (trace.size() < until) {
    if (scan_left == 0 && source.between(1, 400) == 1) scan_left = source.skewed(40, 3);
    if (scan_left != 0 && source.chance(80)) {
      --scan_left;
      trace.push_back(source.extend({}, source.skewed(16, 3)));
    } else {
      trace.push_back(source.extend(library.pick(), 1));
    }
  }
}

// Four quarters with no block in common: what was worth keeping in one is dead weight in the next.
void shift(Source& source, size_t until, Trace& trace) {
  documents(source, until / 4, trace);
  chat(source, until / 2, trace);
  agents(source, until - until / 4, trace);
  documents(source, until, trace);
}

struct Workload {
  std::string_view name;
  void (*generate)(Source& source, size_t until, Trace& trace);
};
constexpr std::array<Workload, 5> kWorkloads{
    {{"chat", chat}, {"documents", documents}, {"agents", agents}, {"scans", scans}, {"shift", shift}}};

}  // namespace

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  names.reserve(kWorkloads.size());
  for (const Workload& workload : kWorkloads) names.emplace_back(workload.name);
  return names;
}

Trace generate_workload(std::string_view name, size_t requests, uint64_t seed) {
  const auto* workload = std::ranges::find(kWorkloads, name, &Workload::name);
  if (workload == kWorkloads.end()) throw std::invalid_argument("no workload is called " + std::string(name));
  Source source(seed * kWorkloads.size() + (workload - kWorkloads.begin()));
  Trace trace;
  workload->generate(source, requests, trace);
  return trace;
}

}  // namespace kvctl

#include "simulated_cluster.h"

#include <algorithm>

namespace kvside::bench {

constexpr uint64_t kMicrosecondsPerRequest = 1000;

SimulatedCluster::Node::Node(size_t capacity_blocks, EvictionPolicy policy)
    : cache(capacity_blocks, policy),
      front(
          cache.records(), cache.eviction(),
          [this, capacity_blocks] {
            return Front::Space{capacity_blocks * kExtentAlignment, cache.free_blocks() * kExtentAlignment};
          },
          [](Slot /*slot*/) { return true; }) {}

SimulatedCluster::SimulatedCluster(size_t nodes, size_t capacity_blocks_each, EvictionPolicy policy, bool spills)
    : spills_(spills && nodes > 1) {
  while (nodes_.size() < nodes) nodes_.emplace_back(capacity_blocks_each, policy);
}

void SimulatedCluster::serve(size_t node, std::span<const uint32_t> chain) {
  for (Node& each : nodes_) each.cache.eviction().elapse(kMicrosecondsPerRequest);
  Node& server = nodes_[node];
  const size_t pulled_before = totals_.pulled;
  const size_t hits = pull(server, chain, server.cache.lock(chain));
  totals_.hits += hits;
  server.cache.store(chain);
  const uint64_t bytes = (totals_.pulled - pulled_before + chain.size() - hits) * kExtentAlignment;
  if (!spills_ || bytes == 0) return;
  server.front.note_demand(bytes, bytes);
  while (server.front.is_short() && spill(server)) continue;
}

const SimulatedCluster::Totals& SimulatedCluster::serve_all(const Requests& requests, size_t busy_nodes) {
  for (size_t i = 0; i < requests.chains.size(); ++i) serve(requests.routes[i] % busy_nodes, requests.chains[i]);
  return totals_;
}

// Returns the blocks hit in all.
size_t SimulatedCluster::pull(Node& node, std::span<const uint32_t> chain, size_t local_hits) {
  const auto is_anywhere = [&](uint32_t block) {
    return std::ranges::any_of(nodes_, [&](const Node& each) { return each.cache.holds(block); });
  };
  const size_t found = std::ranges::find_if_not(chain, is_anywhere) - chain.begin();
  const std::span<const uint32_t> prefix = chain.first(std::min(found, node.cache.records().size() - 1));
  std::vector<uint32_t> missing, held;
  for (const uint32_t block : prefix.subspan(local_hits)) (node.cache.holds(block) ? held : missing).push_back(block);
  if (missing.empty()) return local_hits;

  node.cache.store(prefix, {.pulled = true});
  node.cache.use_each(held, false);
  for (Node& peer : nodes_) {
    if (&peer == &node) continue;
    peer.cache.use_each(missing, true);
    const auto last =
        std::find_if(missing.rbegin(), missing.rend(), [&](uint32_t one) { return peer.cache.holds(one); });
    if (last == missing.rend()) continue;
    std::vector<Slot> copies;
    for (const uint32_t block : prefix) {
      if (peer.cache.holds(block)) copies.push_back(peer.cache.slot_of(block));
      if (block == *last) break;
    }
    peer.cache.eviction().copied(copies);
  }
  totals_.pulled += missing.size();
  return prefix.size();
}

bool SimulatedCluster::spill(Node& node) {
  std::vector<Room> rooms;
  for (Node& peer : nodes_) rooms.push_back(&peer != &node ? peer.front.room() : Room());
  const std::optional<Front::Run> run = node.front.next_run(rooms);
  if (!run) return false;
  Node& peer = nodes_[run->peer];
  Eviction& eviction = node.cache.eviction();
  const uint64_t idle_us = eviction.since(node.cache.records()[run->slots.front()].use.last_use);
  if (!peer.front.takes(run->bytes, idle_us, Priority::kNormal)) {
    eviction.pardon(run->slots);
    return false;
  }
  std::vector<uint32_t> blocks;
  for (const Slot slot : run->slots) {
    const uint32_t block = blocks.emplace_back(node.cache.block_in(slot));
    if (peer.cache.holds(block)) {
      peer.cache.eviction().take_over(peer.cache.slot_of(block), idle_us);
    } else {
      ++totals_.spilled;
    }
    eviction.make_spare(slot);
  }
  peer.cache.store(blocks, {.pulled = true, .idle_us = idle_us});
  return true;
}

}  // namespace kvside::bench

#include "simulated_cluster.h"

#include <algorithm>

namespace kvside::bench {

constexpr uint64_t kMicrosecondsPerRequest = 1000;

SimulatedCluster::Node::Node(size_t capacity_blocks, EvictionPolicy policy)
    : cache(capacity_blocks, policy),
      front(cache.records(), cache.eviction(), capacity_blocks * kExtentAlignment, [](Slot /*slot*/) { return true; }) {}

SimulatedCluster::SimulatedCluster(size_t nodes, size_t capacity_blocks_each, EvictionPolicy policy) {
  while (nodes_.size() < nodes) nodes_.emplace_back(capacity_blocks_each, policy);
}

void SimulatedCluster::serve(size_t node, std::span<const uint32_t> chain) {
  for (Node& each : nodes_) each.cache.eviction().elapse(kMicrosecondsPerRequest);
  Node& server = nodes_[node];
  const size_t pulled_before = totals_.pulled;
  const size_t hits = pull(server, chain, server.cache.lock(chain));
  totals_.hits += hits;
  server.cache.store(chain);
  if (nodes_.size() > 1) spill(server, totals_.pulled - pulled_before + chain.size() - hits);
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
    if (&peer != &node) peer.cache.use_each(missing, true);
  }
  totals_.pulled += missing.size();
  return prefix.size();
}

void SimulatedCluster::spill(Node& node, size_t stored_blocks) {
  node.front.note_demand(stored_blocks * kExtentAlignment, 0);
  while (node.front.fill(node.free_bytes())) continue;
  if (!node.front.has_news()) return;
  std::vector<Node*> peers;
  std::vector<Room> rooms;
  for (Node& peer : nodes_) {
    if (&peer == &node) continue;
    peers.push_back(&peer);
    rooms.push_back(peer.front.room(peer.free_bytes()));
  }
  node.front.deal(rooms, [&](size_t index, const Front::Run& run) {
    Node& peer = *peers[index];
    if (!peer.front.room(peer.free_bytes()).takes(run.bytes, run.idle_us)) return true;
    std::vector<uint32_t> blocks;
    for (const Slot slot : run.slots) {
      const uint32_t block = blocks.emplace_back(node.cache.block_in(slot));
      peer.cache.holds(block) ? peer.cache.eviction().take_over(peer.cache.slot_of(block), run.idle_us)
                              : (void)++totals_.spilled;
      node.cache.eviction().make_spare(slot);
    }
    peer.cache.store(blocks, {.pulled = true, .idle_us = run.idle_us});
    while (peer.front.fill(peer.free_bytes())) continue;
    return true;
  });
}

}  // namespace kvside::bench

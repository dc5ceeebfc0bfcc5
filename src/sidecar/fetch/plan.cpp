#include "sidecar/fetch/plan.h"

#include <optional>

namespace kvside {

Plan plan_reads(std::span<const Slot> held, size_t ranks, size_t first_key, bool each, std::span<const Offer> offers) {
  Plan plan;
  std::vector<uint64_t> bytes(offers.size());
  const auto cost = [&](uint32_t offer) {
    return std::pair(offers[offer].distance, offers[offer].distance == Distance::kPeer ? bytes[offer] : 0);
  };
  for (uint32_t entry = first_key * ranks; entry < held.size(); ++entry) {
    if (held[entry] != kNoSlot) continue;
    std::optional<uint32_t> best;
    for (uint32_t offer = 0; offer < offers.size(); ++offer) {
      const bool has_it = entry < offers[offer].extents.size() && offers[offer].extents[entry].flags != 0;
      if (has_it && (!best || cost(offer) < cost(*best))) best = offer;
    }
    if (best) {
      plan.reads.push_back({entry, *best});
      bytes[*best] += offers[*best].extents[entry].size;
      continue;
    }
    plan.is_complete = false;
    if (each) continue;
    while (!plan.reads.empty() && plan.reads.back().entry / ranks == entry / ranks) plan.reads.pop_back();
    break;
  }
  return plan;
}

}  // namespace kvside

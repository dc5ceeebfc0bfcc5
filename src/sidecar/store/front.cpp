#include "sidecar/store/front.h"

#include <algorithm>
#include <cmath>

namespace kvside {
namespace {

// The front is the largest recent burst, within these shares of the capacity. What a node spills is held twice until
// the burst comes, so a longer front costs more than it saves.
constexpr uint64_t kFrontShareLeast = 64, kFrontShareMost = 8;
// A node keeps that burst and a quarter more for itself, within these shares.
constexpr uint64_t kKeptShareLeast = 32, kKeptShareMost = 2;
// In turnovers of the cache.
constexpr double kBurstMemory = 16, kVictimsMemory = 0.25;
// A guest pushes out only what has been idle for so many times as long.
constexpr uint64_t kMargin = 4;
constexpr uint64_t kRunShare = 2;
// These bound the work of one call.
constexpr size_t kRunObjectsMax = 4096, kVictimsSeenMax = 1024;

}  // namespace

void Front::note_demand(uint64_t bytes, uint64_t burst_bytes) {
  const double turnovers = static_cast<double>(bytes) / static_cast<double>(space_().capacity);
  const auto move = [&](uint64_t from, uint64_t to, double memory) {
    return static_cast<uint64_t>(
        std::lerp(static_cast<double>(from), static_cast<double>(to), std::min(turnovers / memory, 1.0)));
  };
  burst_bytes_ = std::max(move(burst_bytes_, 0, kBurstMemory), burst_bytes);
  if (const Slot next = is_short() ? eviction_.next_to_condemn() : kNoSlot)
    victims_last_use_ = move(victims_last_use_, objects_[next].use.last_use, kVictimsMemory);
}

bool Front::is_short() const {
  const auto [capacity, free] = space_();
  return free + eviction_.bytes_spare() + eviction_.bytes_condemned() <
         std::clamp(burst_bytes_, capacity / kFrontShareLeast, capacity / kFrontShareMost);
}

uint64_t Front::unused_bytes() const {
  const auto [capacity, free] = space_();
  const uint64_t kept = std::clamp(burst_bytes_, capacity / kKeptShareLeast, capacity / kKeptShareMost) * 5 / 4;
  return std::max(free + eviction_.bytes_spare(), kept) - kept;
}

// The learned policy also evicts young objects that it expects nothing of. One victim therefore says little of how cold
// a node is, and the mean must agree.
Room Front::room() {
  const Slot next = eviction_.next_to_condemn();
  return {unused_bytes(),
          next != kNoSlot ? eviction_.since(std::max(objects_[next].use.last_use, victims_last_use_)) : 0};
}

std::optional<Front::Run> Front::next_run(std::span<Room> rooms) {
  const Slot tip = rooms.empty() ? kNoSlot : eviction_.next_to_condemn();
  if (tip == kNoSlot) return std::nullopt;
  const auto roomiest = std::ranges::max_element(rooms, {}, &Room::unused_bytes);
  const auto coldest = std::ranges::max_element(rooms, {}, &Room::idle_us);
  const uint64_t idle_us = eviction_.since(std::min(objects_[tip].use.last_use, victims_last_use_));
  const auto is_colder = [&](const Room& room) { return room.idle_us / kMargin > idle_us; };
  if (roomiest->unused_bytes == 0 && !is_colder(*coldest)) return std::nullopt;

  Run run = condemn_run(tip);
  const bool fits = run.bytes <= roomiest->unused_bytes;
  if (!fits && !is_colder(*coldest)) {
    eviction_.pardon(run.slots);
    return std::nullopt;
  }
  // The other ranks of a model come next, and a lock should find them on one node.
  const Room last = last_peer_ < rooms.size() ? rooms[last_peer_] : Room();
  if (fits ? run.bytes > last.unused_bytes : !is_colder(last)) last_peer_ = (fits ? roomiest : coldest) - rooms.begin();
  run.peer = last_peer_;
  if (!run.slots.empty()) rooms[run.peer].unused_bytes -= std::min(rooms[run.peer].unused_bytes, run.bytes);
  return run;
}

// A run goes on for as long as the parents are about as cold. Pieces of a chain on several nodes would go at different
// times, and the first to go would make those after it worthless.
Front::Run Front::condemn_run(Slot tip) {
  const uint64_t bytes_max = space_().capacity / kRunShare, idle_us = eviction_.since(objects_[tip].use.last_use);
  const bool spills = may_spill_(tip);
  Run run;
  for (Slot slot = tip; slot != kNoSlot && run.bytes < bytes_max && run.slots.size() < kRunObjectsMax;) {
    if (eviction_.since(objects_[slot].use.last_use) < idle_us - idle_us / 8 || may_spill_(slot) != spills) break;
    run.slots.push_back(slot);
    run.bytes += extent_bytes(objects_[slot].size);
    slot = eviction_.condemn(slot);
    if (!spills) return {};
  }
  std::ranges::reverse(run.slots);
  return run;
}

bool Front::takes(uint64_t bytes, uint64_t idle_us, Priority priority) {
  std::vector<Slot> seen;
  bool is_better = true;
  for (uint64_t room = unused_bytes(); room < bytes && seen.size() < kVictimsSeenMax;) {
    const Slot slot = eviction_.next_to_condemn(priority);
    is_better = slot != kNoSlot && eviction_.since(objects_[slot].use.last_use) / kMargin >= idle_us;
    if (!is_better) break;
    eviction_.condemn(seen.emplace_back(slot));
    room += extent_bytes(objects_[slot].size);
  }
  std::ranges::reverse(seen);
  eviction_.pardon(seen);
  return is_better;
}

}  // namespace kvside

#include "sidecar/store/front.h"

#include <algorithm>
#include <unordered_map>

namespace kvside {
namespace {

// The front is the largest recent demand, within these shares of the capacity.
constexpr uint64_t kShareLeast = 64, kShareMost = 3;
constexpr double kTurnoversRemembered = 16;
// Filling goes further than it must by this share, so that victims come in runs.
constexpr uint64_t kOvershootShare = 8;
// A peer's room is known only for its next victim, so a run has at most this share of the capacity.
constexpr uint64_t kRunShare = 16;
// These bound the work of fill() and of deal().
constexpr size_t kCondemnedAtOnce = 1024, kObjectsWaitingMax = 16384;

}  // namespace

uint64_t Front::wanted() const { return std::clamp(demand_, capacity_ / kShareLeast, capacity_ / kShareMost); }

uint64_t Front::bytes(uint64_t free_bytes) const {
  return free_bytes + eviction_.bytes_spare() + eviction_.bytes_condemned();
}

void Front::note_demand(uint64_t stored_bytes, uint64_t spilling_bytes) {
  if (stored_bytes == 0) return;
  has_demand_ = true;
  const double faded = static_cast<double>(stored_bytes) / static_cast<double>(capacity_) / kTurnoversRemembered;
  demand_ -= static_cast<uint64_t>(static_cast<double>(demand_) * std::min(faded, 1.0));
  demand_ = std::max(demand_, stored_bytes + spilling_bytes);
}

bool Front::fill(uint64_t free_bytes) {
  if (!is_filling_ && bytes(free_bytes) >= wanted()) return false;
  // The ranks of a model are condemned in turn, so several runs grow at once.
  std::unordered_map<Slot, Waiting*> by_next;
  size_t count = 0;
  for (; count < kCondemnedAtOnce && bytes(free_bytes) < wanted() + wanted() / kOvershootShare; ++count) {
    const Slot slot = eviction_.next_to_condemn();
    if (slot == kNoSlot) break;
    eviction_.condemn(slot);
    if (!may_spill_(slot)) continue;
    const ObjectRecord& object = objects_[slot];
    const auto open = by_next.extract(slot);
    Waiting& run = open && open.mapped()->bytes < capacity_ / kRunShare ? *open.mapped() : waiting_.emplace_back();
    run.objects.emplace_back(slot, object.serial);
    run.bytes += extent_bytes(object.size);
    if (objects_[object.parent].serial == object.parent_serial) by_next[object.parent] = &run;
    ++objects_waiting_;
    has_news_ = true;
  }
  for (; objects_waiting_ > kObjectsWaitingMax; waiting_.pop_front()) objects_waiting_ -= waiting_[0].objects.size();
  return is_filling_ = count == kCondemnedAtOnce;
}

// Some of its objects may have been evicted or used since.
Front::Run Front::rest_of(const Waiting& waiting) const {
  Run run;
  for (auto next = waiting.objects.rbegin(); next != waiting.objects.rend(); ++next) {
    const auto [slot, serial] = *next;
    if (!eviction_.is_condemned(slot) || objects_[slot].serial != serial) continue;
    run.slots.push_back(slot);
    run.bytes += extent_bytes(objects_[slot].size);
  }
  if (!run.slots.empty()) run.idle_us = eviction_.idle_us(run.slots.front());
  return run;
}

// Unused room comes first. The last peer is preferred, so that a chain lies on few nodes.
std::optional<size_t> Front::peer_for(const Run& run, std::span<const Room> rooms) const {
  if (last_peer_ < rooms.size() && run.bytes <= rooms[last_peer_].unused_bytes) return last_peer_;
  auto best = std::ranges::max_element(rooms, {}, &Room::unused_bytes);
  if (best == rooms.end()) return std::nullopt;
  if (run.bytes > best->unused_bytes) best = std::ranges::max_element(rooms, {}, &Room::idle_us);
  return best->takes(run.bytes, run.idle_us) ? std::optional<size_t>(best - rooms.begin()) : std::nullopt;
}

void Front::deal(std::span<Room> rooms, const Send& send) {
  has_news_ = false;
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (has_news_) return false;
    if (const Run run = rest_of(waiting); !run.slots.empty()) {
      const std::optional<size_t> peer = peer_for(run, rooms);
      if (!peer) return false;
      has_news_ = !send(*peer, run);
      if (has_news_) return false;
      rooms[last_peer_ = *peer].unused_bytes -= std::min(rooms[*peer].unused_bytes, run.bytes);
    }
    objects_waiting_ -= waiting.objects.size();
    return true;
  });
  has_demand_ = has_news_;
}

Room Front::room(uint64_t free_bytes) {
  const Slot next = eviction_.next_to_condemn();
  const uint64_t excess = bytes(free_bytes) - std::min(bytes(free_bytes), wanted() + wanted() / kOvershootShare);
  return {std::min(excess, free_bytes + eviction_.bytes_spare()), next != kNoSlot ? eviction_.idle_us(next) : 0};
}

}  // namespace kvside

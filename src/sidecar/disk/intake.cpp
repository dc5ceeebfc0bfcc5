#include "sidecar/disk/intake.h"

namespace kvside::disk {
namespace {

// The reserve evens out the traffic of this many turnovers of the arena, and is at most this share of a day's bytes.
constexpr uint64_t kReserveTurnovers = 2, kReserveShare = 8;

}  // namespace

Intake::Intake(Store& store, Backlog& backlog, const Drives& drives, Counters& counters)
    : store_(store),
      backlog_(backlog),
      drives_(drives),
      counters_(counters),
      ranking_(kReserveTurnovers * store.objects.capacity()) {}

void Intake::count_budgets(Time now) {
  uint64_t a_day = left_ = 0;
  for (const Drive& drive : drives_) {
    if (drive.is_lost) continue;
    a_day += drive.writer.budget().bytes_a_day();
    left_ += drive.writer.budget().left(now);
  }
  reserve_ = std::min(kReserveTurnovers * store_.objects.capacity(), a_day / kReserveShare);
}

void Intake::offer(Slot slot) {
  if (backlog_.has(slot) || store_.objects.ttl_seconds(slot) != 0) return;
  if (!admits(slot)) {
    ++counters_.writes_declined;
  } else if (!backlog_.add(slot)) {
    ++counters_.writes_dropped;
  }
}

double Intake::share_after(uint64_t bytes) const {
  return (static_cast<double>(left_) - static_cast<double>(backlog_.bytes() + bytes)) / static_cast<double>(reserve_);
}

bool Intake::admits(Slot slot) {
  Objects& objects = store_.objects;
  const uint64_t bytes = extent_bytes(objects[slot].size);
  if (share_after(bytes) >= 1) return true;
  count_budgets(Clock::now());
  if (share_after(bytes) >= 1) return true;
  if (!ranking_.is_among_best(objects.eviction().worth_after_eviction(slot), bytes, share_after(bytes))) return false;
  // An object is of no use without its parent.
  const Slot parent = objects.eviction().parent_of(slot);
  return parent == kNoSlot || backlog_.has(parent) ||
         objects.disk->has(store_.namespaces.at(objects[parent].space)->id, objects[parent].key());
}

}  // namespace kvside::disk

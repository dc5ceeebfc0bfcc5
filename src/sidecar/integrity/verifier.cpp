#include "sidecar/integrity/verifier.h"

#include "base/checksum.h"
#include "base/parallel.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// A slice takes a few milliseconds, unless one object is larger.
constexpr uint64_t kSliceBytes = uint64_t{64} << 20U;
constexpr size_t kSliceObjects = 2048;
// A thread takes some tens of microseconds to start, and several times that to check this much.
constexpr uint64_t kBytesPerThreadLeast = uint64_t{4} << 20U, kThreadsMax = 4;
constexpr size_t kReportsMax = 64, kObjectsPerReportMax = 64;

}  // namespace

void Verifier::check_reported(std::span<const Slot> slots) {
  if (reports_ >= kReportsMax) return;
  ++reports_;
  start(slots.first(std::min(slots.size(), kObjectsPerReportMax)), 0);
}

void Verifier::start(std::span<const Slot> slots, uint64_t job) {
  Check& check = checks_.emplace_back(Check{{slots.begin(), slots.end()}, job});
  std::erase_if(check.slots,
                [&](Slot slot) { return slot == kNoSlot || store_.objects[slot].state == State::kReserved; });
  std::ranges::sort(check.slots);
  check.slots.erase(std::unique(check.slots.begin(), check.slots.end()), check.slots.end());
  for (const Slot slot : check.slots) store_.objects.pin(slot);
  if (background_.is_idle()) post_slice();
}

void Verifier::post_slice() {
  const std::vector<Slot>& slots = checks_.front().slots;
  std::vector<Extent> slice;
  uint64_t bytes = 0;
  for (auto slot = slots.rbegin(); slot != slots.rend() && slice.size() < kSliceObjects && bytes < kSliceBytes;
       ++slot) {
    const ObjectRecord& object = store_.objects[*slot];
    slice.push_back({object.offset, object.size, object.checksum});
    bytes += object.size;
  }
  background_.post([this, slice = std::move(slice), bytes] {
    fault("verify.slice");
    std::vector<uint8_t> is_bad(slice.size());
    parallel_for(slice.size(), std::min(kThreadsMax, bytes / kBytesPerThreadLeast), [&](size_t i) {
      is_bad[i] = checksum(&arena_[slice[i].offset], slice[i].size) != slice[i].checksum ? 1 : 0;
    });
    return [this, is_bad = std::move(is_bad)] { end_slice(is_bad); };
  });
}

bool Verifier::is_wanted(const Check& check) const { return check.job == 0 || jobs_.is_running(check.job); }

void Verifier::end_slice(std::span<const uint8_t> is_bad) {
  Check check = std::move(checks_.front());
  checks_.pop_front();
  for (const uint8_t bad : is_bad) {
    const Slot slot = check.slots.back();
    check.slots.pop_back();
    check.is_good = check.is_good && bad == 0;
    if (bad != 0 && store_.objects[slot].state == State::kLive) drop(slot);
    store_.objects.unpin(slot);
  }
  if (!check.slots.empty()) {
    checks_.push_back(std::move(check));
  } else if (check.job == 0) {
    --reports_;
  } else if (is_wanted(check)) {
    jobs_.deliver(check.job, [&](Job& job) { job.verified(check.is_good, Clock::now()); });
  }
  if (!background_.is_idle()) return;  // The job has started another check.
  checks_.remove_if([&](const Check& waiting) {
    if (is_wanted(waiting)) return false;
    for (const Slot slot : waiting.slots) store_.objects.unpin(slot);
    return true;
  });
  if (!checks_.empty()) post_slice();
}

// The drop counts as an eviction, so that the disk keeps its copy.
void Verifier::drop(Slot slot) {
  const ObjectRecord& object = store_.objects[slot];
  log(Level::kWarning,
      "dropped the object {:?} of {:?}, which fails its checksum: a client wrote outside its reservation, "
      "or the memory is faulty",
      object.key(), store_.namespaces.at(object.space)->name());
  ++dropped_;
  store_.objects.remove(slot, Departure::kEvicted);
}

void Verification::verified(bool is_good, Time now) {
  settle(0, is_good ? KVS_OK : KVS_CORRUPT, kSourceIsDamaged);
  conclude(now);
}

std::vector<Slot> suspects_of(const Hold& lease, const Request& request) {
  std::vector<Slot> slots;
  for (const uint64_t entry : request.indices) {
    if (entry >= lease.entries.size()) throw Error(KVS_INVALID, "the lease has only {} entries", lease.entries.size());
    slots.push_back(lease.entries[entry]);
  }
  return slots;
}

}  // namespace kvside

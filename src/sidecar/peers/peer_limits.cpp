#include "sidecar/peers/peer_limits.h"

#include "base/size.h"

namespace kvside {
namespace {

// A quarter each: of all peers' leases, of the tasks that can run, and of the requests that can wait.
constexpr size_t kLeasesOfPeerMax = 4096, kPushesOfPeerMax = 1024, kWaitsOfPeerMax = 4096;

}  // namespace

void PeerLimits::open(HoldId lease, bool is_push) {
  Account& account = accounts_[lease.owner];
  if (is_push && account.pushes >= kPushesOfPeerMax) refuse(lease.owner, kPushesOfPeerMax, "pushes");
  if (account.leases.size() >= kLeasesOfPeerMax) refuse(lease.owner, kLeasesOfPeerMax, "leases");
  account.leases[lease.id].is_push = is_push;
  account.pushes += is_push ? 1 : 0;
}

size_t PeerLimits::pin(HoldId lease, std::span<const Slot> slots) {
  Account& account = accounts_.at(lease.owner);
  Charge& charge = account.leases.at(lease.id);
  for (size_t index = 0; index < slots.size(); ++index) {
    const Slot slot = slots[index];
    if (slot == kNoSlot) continue;
    const uint64_t bytes = extent_bytes(objects_[slot].size);
    if (!account.pins.contains(slot) && !take(lease.owner, account, bytes)) return index;
    ++account.pins.try_emplace(slot, Pin{0, bytes}).first->second.leases;
    charge.pinned.push_back(slot);
  }
  return slots.size();
}

bool PeerLimits::reserve(HoldId lease, uint64_t size) {
  const auto found = accounts_.find(lease.owner);
  if (found == accounts_.end()) return true;
  if (!take(lease.owner, found->second, size)) return false;
  found->second.leases.at(lease.id).bytes_reserved += size;
  return true;
}

void PeerLimits::close(HoldId lease) {
  const auto found = accounts_.find(lease.owner);
  if (found == accounts_.end()) return;
  Account& account = found->second;
  const Charge charge = std::move(account.leases.extract(lease.id).mapped());
  if (account.leases.empty()) return (void)accounts_.erase(found);
  account.pushes -= charge.is_push ? 1 : 0;
  account.bytes -= charge.bytes_reserved;
  for (const Slot slot : charge.pinned) {
    const auto pin = account.pins.find(slot);
    if (--pin->second.leases != 0) continue;
    account.bytes -= pin->second.bytes;
    account.pins.erase(pin);
  }
}

std::shared_ptr<void> PeerLimits::wait(uint64_t peer) {
  if (waits_[peer] >= kWaitsOfPeerMax) refuse(peer, kWaitsOfPeerMax, "waiting requests");
  ++waits_[peer];
  return {nullptr, [this, peer](void* /*none*/) {
            if (--waits_[peer] == 0) waits_.erase(peer);
          }};
}

Error PeerLimits::past_bytes() const {
  return {KVS_LIMIT, "one peer is at its limit of {} (--peer-limit)", format_size(bytes_max_)};
}

// An object of any size can move, if it moves alone.
bool PeerLimits::take(uint64_t owner, Account& account, uint64_t bytes) {
  const bool fits = account.bytes == 0 || bytes <= bytes_max_ - std::min(bytes_max_, account.bytes);
  if (fits) account.bytes += bytes;
  if (!fits) note(owner, past_bytes());
  return fits;
}

void PeerLimits::refuse(uint64_t owner, size_t limit, std::string_view of) {
  const auto cause = [&] { return Error(KVS_LIMIT, "one peer is at its limit of {} {}", limit, of); };
  note(owner, cause());
  throw cause();
}

void PeerLimits::note(uint64_t owner, const Error& cause) {
  refusals.note(fmt::format("refused the peer with incarnation {:016x}: {}", owner & ~kPeerOwner, cause.what()));
}

}  // namespace kvside

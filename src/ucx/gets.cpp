#include "ucx/gets.h"

#include "base/fault.h"

namespace kvside::ucx {
namespace {

// Enough for 400 Gb/s to stay busy while the thread naps, and little to wait for after a cancel.
constexpr uint64_t kBytesInFlight = uint64_t{8} << 20U;
constexpr size_t kFlightsMax = 1024;
// Checksums take time, and the card should get new work in between.
constexpr uint64_t kBytesRetiredPerTurn = kBytesInFlight / 4;

}  // namespace

void Gets::add(uint64_t lane, uint64_t queue, const std::shared_ptr<Landing>& landing, std::vector<Get> gets) {
  if (!gets.empty()) lanes_[lane].queues[queue].push_back({landing, std::move(gets)});
}

bool Gets::pump(const std::function<void(const Landing&)>& moved) {
  bool active = false;
  for (auto& [id, lane] : lanes_) {
    active |= retire(id, lane, moved);
    if (!worker_.is_open(id)) lane.queues.clear();
    active |= issue(id, lane);
  }
  std::erase_if(lanes_, [](const auto& entry) { return entry.second.queues.empty() && entry.second.flights.empty(); });
  return active;
}

bool Gets::retire(uint64_t id, Lane& lane, const std::function<void(const Landing&)>& moved) {
  uint64_t retired = 0;
  for (; !lane.flights.empty() && retired < kBytesRetiredPerTurn; lane.flights.pop_front()) {
    const Flight& flight = lane.flights.front();
    const ucs_status_t status = flight.operation.status();
    if (status == UCS_INPROGRESS) break;
    if (status != UCS_OK) {
      // The card may still write after a read has failed. Only the end of a forced close shows that it has stopped.
      worker_.close(id);
      if (worker_.is_closing(id)) break;
    }
    if (status == UCS_OK && !fault("read.fragment")) {
      flight.landing->arrived(flight.size);
    } else {
      flight.landing->end(Landed::State::kBroken);
    }
    retired += flight.size;
    --flight.landing->gets_in_flight;
    moved(*flight.landing);
  }
  lane.bytes_in_flight -= retired;
  return retired != 0;
}

bool Gets::issue(uint64_t id, Lane& lane) {
  const size_t before = lane.flights.size();
  while (!lane.queues.empty() && lane.flights.size() < kFlightsMax && lane.bytes_in_flight < kBytesInFlight) {
    auto queue = lane.queues.upper_bound(lane.last_turn);
    if (queue == lane.queues.end()) queue = lane.queues.begin();
    lane.last_turn = queue->first;
    Batch& batch = queue->second.front();
    std::shared_ptr<Landing> landing = batch.landing.lock();
    const bool is_wanted = landing && landing->is_running();
    if (is_wanted) {
      const Get& get = batch.gets[batch.next++];
      ++landing->gets_in_flight;
      lane.flights.push_back({std::move(landing), get.size, worker_.get(id, get.from, get.to, get.size)});
      lane.bytes_in_flight += get.size;
    }
    if (!is_wanted || batch.next == batch.gets.size()) queue->second.pop_front();
    if (queue->second.empty()) lane.queues.erase(queue);
  }
  return lane.flights.size() != before;
}

}  // namespace kvside::ucx

// The order of a copy's jobs, and the CPU path.
#include "device/copier.h"

#include <cstring>

#include "base/parallel.h"

namespace kvside::device {
namespace {

constexpr uint64_t kHostTileBytes = uint64_t{256} << 10U;
// A thread takes some tens of microseconds to start, and several times that to copy this much.
constexpr uint64_t kHostBytesPerThreadLeast = uint64_t{2} << 20U;

// Runs each job before it returns.
class HostQueue final : public Queue {
 public:
  HostQueue(const Geometry& geometry, size_t threads) : Queue(geometry), threads_(threads) {}

  bool is_idle() override { return true; }
  void hold_back(void* /*stream*/, uint32_t /*layer*/) override {}

 private:
  void end_layer(uint32_t /*layer*/) override {}

  void run(const Job& job, Direction direction, const Window& /*window*/) override {
    const uint64_t bytes = job.page_bytes_max * job.plane_count * job.move_count;
    const size_t threads = std::min<uint64_t>(threads_, bytes / kHostBytesPerThreadLeast);
    parallel_for(tile_count(job, kHostTileBytes), threads, [&](size_t index) {
      const Tile tile = tile_at(job, direction, kHostTileBytes, index);
      if (tile.bytes != 0) std::memcpy(tile.to, tile.from, tile.bytes);
    });
  }

  size_t threads_;
};

class HostCopier final : public Copier {
 public:
  HostCopier(const Geometry& geometry, size_t threads) : geometry_(geometry), threads_(threads) {}

  std::shared_ptr<const Window> open(const kvs_mapping& mapping, std::shared_ptr<const void> /*predecessor*/) override {
    return std::make_shared<Window>(mapping.readable, mapping.writable);
  }
  std::unique_ptr<Queue> make_queue(void* /*stream*/) override {
    return std::make_unique<HostQueue>(geometry_, threads_);
  }

 private:
  const Geometry& geometry_;
  size_t threads_;
};

}  // namespace

void Queue::copy(Direction direction, const Window& window, const Moves& moves,
                 const std::function<void(uint32_t)>& queued) {
  moves_.clear();
  std::vector<size_t> first_moves;
  for (const std::vector<Move>& of_group : moves) {
    first_moves.push_back(moves_.size());
    moves_.insert(moves_.end(), of_group.begin(), of_group.end());
  }
  if (!moves_.empty()) begin();
  for (uint32_t layer = 0; layer < geometry_.layers.size(); ++layer) {
    for (const Geometry::Step& step : geometry_.layers[layer]) {
      if (moves[step.group].empty()) continue;
      run({.arena = direction == Direction::kScatter ? window.for_scatter : window.for_gather,
           .planes = &geometry_.planes[step.first_plane],
           .moves = &moves_[first_moves[step.group]],
           .plane_count = step.plane_count,
           .move_count = static_cast<uint32_t>(moves[step.group].size()),
           .page_bytes_max = step.page_bytes_max},
          direction, window);
    }
    end_layer(layer);
    queued(layer);
  }
}

std::unique_ptr<Copier> make_host_copier(const Geometry& geometry, size_t threads) {
  return std::make_unique<HostCopier>(geometry, threads);
}

}  // namespace kvside::device

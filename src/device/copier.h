// The seam between loads and saves, and the processor that copies for them.
#pragma once

#include <functional>
#include <memory>

#include "device/geometry.h"

namespace kvside::device {

// An arena, as the processor that copies sees it for as long as this lives.
class Window {
 public:
  Window(const void* readable, void* writable)
      : for_scatter(static_cast<char*>(const_cast<void*>(readable))), for_gather(static_cast<char*>(writable)) {}
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  virtual ~Window() = default;

  // The processor can reach the bytes below this offset. Throws once it is known never to reach the rest.
  [[nodiscard]] virtual uint64_t ready_bytes() const { return UINT64_MAX; }

  char* const for_scatter;
  char* const for_gather;
};

// The moves of each group.
using Moves = std::vector<std::vector<Move>>;

// The jobs of one copy, which run in order. Its destructor waits for them.
class Queue {
 public:
  explicit Queue(const Geometry& geometry) : geometry_(geometry) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  virtual ~Queue() = default;

  // Queues the moves layer by layer, and calls `queued` after each layer. The queue must be idle.
  void copy(Direction direction, const Window& window, const Moves& moves, const std::function<void(uint32_t)>& queued);
  [[nodiscard]] virtual bool is_idle() = 0;
  // Makes the stream wait for a layer that has been queued. This alone is called from the engine's threads.
  virtual void hold_back(void* stream, uint32_t layer) = 0;

 protected:
  // These last until the next copy().
  [[nodiscard]] std::span<const Move> all_moves() const { return moves_; }
  // Comes before the jobs of a copy(), if there are any.
  virtual void begin() {}
  // The job's pointers are the host's.
  virtual void run(const Job& job, Direction direction, const Window& window) = 0;
  virtual void end_layer(uint32_t layer) = 0;

  const Geometry& geometry_;

 private:
  std::vector<Move> moves_;
};

// Whatever uses or destroys a CUDA copier may change its thread's current GPU, so the engine's threads must not.
class Copier {
 public:
  virtual ~Copier() = default;
  // Any thread may call this one. A new window drops `predecessor` in the background.
  virtual std::shared_ptr<const Window> open(const kvs_mapping& mapping, std::shared_ptr<const void> predecessor) = 0;
  virtual std::unique_ptr<Queue> make_queue(void* stream) = 0;
  // That of the GPU, or -1.
  [[nodiscard]] virtual int numa_node() const { return -1; }
};

// The geometry must outlive the copier.
std::unique_ptr<Copier> make_host_copier(const Geometry& geometry, size_t threads);
// Throws std::runtime_error, as do its calls, when CUDA refuses. `flags` are those of kvs_device_options.
std::unique_ptr<Copier> make_cuda_copier(const Geometry& geometry, int gpu, uint32_t flags);

}  // namespace kvside::device

// Registers an arena with CUDA, in pieces and on a thread of its own.
//
// One cudaHostRegister() fails from 512 GiB on, and holds a lock of the driver until it returns.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "device/copier.h"

namespace kvside::device {

class Registration final : public Window {
 public:
  // CUDA registers a range once in a process, so the devices of one client share the result, on whatever GPU. The
  // new thread drops `predecessor` before it begins.
  static std::shared_ptr<Registration> of(const kvs_mapping& mapping, int gpu, std::shared_ptr<const void> predecessor);

  Registration(const kvs_mapping& mapping, int gpu, std::shared_ptr<const void> predecessor,
               std::shared_future<void> earlier_end);
  ~Registration() override;

  [[nodiscard]] uint64_t ready_bytes() const override;
  // The copy engine refuses a range that lies in two pieces.
  [[nodiscard]] uint64_t bytes_to_piece_end(const char* address) const {
    return piece_bytes_ - static_cast<uint64_t>(address - for_gather) % piece_bytes_;
  }

 private:
  void register_pieces(int gpu);

  uint64_t size_, piece_bytes_;
  std::atomic<uint64_t> ready_bytes_ = 0;
  std::string failure_;  // Complete before has_failed_ is set.
  std::atomic<bool> has_failed_ = false, is_closing_ = false;
  std::promise<void> end_;
  std::thread thread_;
};

}  // namespace kvside::device

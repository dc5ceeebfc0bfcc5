#pragma once

#include <filesystem>

#include "base/posix.h"
#include "sidecar/store/reuse_model.h"

namespace kvside {

// Keeps what the eviction policy has learned across restarts, in the format of docs/format.md. The file is a mere hint:
// if it cannot be read or written, or is damaged, or is another arena's, the model starts afresh.
class ModelFile {
 public:
  // Lets the model resume from the file.
  ModelFile(std::filesystem::path path, uint64_t arena_id, ReuseModel& model);
  ModelFile(const ModelFile&) = delete;
  ModelFile& operator=(const ModelFile&) = delete;
  ~ModelFile() { save(); }

  // Call after every turn. It saves now and then, for the sake of a run that is killed.
  void tick(Time now) {
    if (model_.fits() == fits_saved_ || now < next_save_) return;
    next_save_ = now + kSaveInterval;
    save();
  }

 private:
  static constexpr std::chrono::seconds kSaveInterval{10};

  void load();
  void save() noexcept;

  std::filesystem::path path_;
  uint64_t arena_id_;
  ReuseModel& model_;
  uint64_t fits_saved_ = 0;
  Time next_save_ = Time::min();
};

}  // namespace kvside

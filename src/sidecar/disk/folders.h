// Opens the folder on each drive, and keeps the roster that tells which drives have served together.
//
// A drive that is away misses the removals of the others. So the others note that it has gone, and if it ever comes
// back, it is emptied.
#pragma once

#include <deque>

#include "sidecar/disk/segment_files.h"
#include "sidecar/integrity/sealed_file.h"
#include "sidecar/loop/config.h"

namespace kvside::disk {

// Whether the drive itself has failed, and not one operation on it.
bool is_drive_failure(std::error_code error);

class Folders {
 public:
  static constexpr SealedFile kRoster{"drives", 1};

  struct Folder {
    Folder(const std::string& dir, const Config& config, const std::function<void()>& check_stop)
        : files(dir, config.lock_wait, config.wipe, check_stop) {}

    SegmentFiles files;
    uint64_t id = 0;
    std::string roster;  // As it was read, or last given out to be written.
  };

  // Leaves out the drives that have failed, unless all have.
  Folders(const Config& config, const std::function<void()>& check_stop);

  void mark_gone(uint64_t id);
  // The lines that the folder's roster should have, if it has others. A drive that was always named alone has no
  // roster.
  std::optional<std::string> new_roster(Folder& folder) const;

  std::deque<Folder> all;
  size_t left_out = 0;

 private:
  void open(const Config& config, const std::function<void()>& check_stop);
  [[nodiscard]] bool is_gone(uint64_t id) const { return std::ranges::count(gone_, id) != 0; }

  void write_first_rosters();

  std::vector<uint64_t> gone_;  // The latest come last.
};

}  // namespace kvside::disk

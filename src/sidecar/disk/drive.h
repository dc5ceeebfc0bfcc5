#pragma once

#include "sidecar/disk/folders.h"
#include "sidecar/disk/writer.h"

namespace kvside::disk {

// One --disk. Each drive has threads of its own, so that one which hangs holds up no other.
class Drive {
 public:
  // Reads the catalog.
  Drive(const Writer::Shared& shared, Folders::Folder& own_folder, const Config& config);

  // Locks skip a drive that has stopped answering, until it does again.
  [[nodiscard]] bool can_read(Time now) const;
  [[nodiscard]] bool is_idle() { return readers.is_idle() && writer.workers().is_idle(); }
  // How long its reads, or its writer, have got nowhere.
  Clock::duration stalled_for(Time now);
  // Why the tier would do better without this drive, or nothing.
  std::optional<std::string> failure(Time now);

  Folders::Folder& folder;
  Catalog catalog;
  uint64_t damaged_at_start;
  Workers readers;
  Writer writer;
  bool is_lost = false;  // Nothing is read from it or written to it any more, and its entries are being forgotten.

 private:
  uint64_t steps_ = 0;
  Time last_step_, suspect_since_ = Time::max();
};

using Drives = std::deque<Drive>;

}  // namespace kvside::disk

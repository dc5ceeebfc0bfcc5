// Notices when somebody removes or replaces a file that the sidecar needs.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <map>

#include "sidecar/loop/reactor.h"

namespace kvside {

class FileWatch {
 public:
  FileWatch(Reactor& reactor, const std::vector<std::filesystem::path>& files);
  FileWatch(const FileWatch&) = delete;
  FileWatch& operator=(const FileWatch&) = delete;
  ~FileWatch() { reactor_.forget(inotify_.get()); }

  // The files that are no longer the ones from the start. It looks only when next_check() has come.
  std::vector<std::filesystem::path> lost(Time now);
  [[nodiscard]] Time next_check() const { return next_check_; }

 private:
  Reactor& reactor_;
  Fd inotify_;
  std::map<std::filesystem::path, ino_t> inodes_;
  Time next_check_ = Time::max();
};

}  // namespace kvside

#include "sidecar/startup/file_watch.h"

#include <sys/inotify.h>

#include <array>

#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// So that an `rm -r` has ended before anything is made anew in its way.
constexpr Millis kSettleTime{500};

ino_t inode_of(const std::filesystem::path& file) {
  struct stat status {};
  return stat(file.c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

FileWatch::FileWatch(Reactor& reactor, const std::vector<std::filesystem::path>& files)
    : reactor_(reactor), inotify_(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)) {
  for (const std::filesystem::path& file : files) {
    if (!inotify_ ||
        inotify_add_watch(inotify_.get(), file.parent_path().c_str(), IN_DELETE | IN_MOVE | IN_MOVE_SELF) < 0) {
      log(Level::kWarning, "cannot watch {:?}, so its removal would go unnoticed: {}", file.native(),
          std::generic_category().message(errno));
      break;
    }
    inodes_[file] = inode_of(file);
  }
  if (!inotify_) return;
  reactor.watch(inotify_.get(), [this] {
    std::array<char, 4096> events{};
    if (read(inotify_.get(), events.data(), events.size()) > 0)
      next_check_ = std::min(next_check_, Clock::now() + kSettleTime);
    return false;
  });
}

std::vector<std::filesystem::path> FileWatch::lost(Time now) {
  std::vector<std::filesystem::path> files;
  if (now < next_check_) return files;
  next_check_ = Time::max();
  for (const auto& [file, inode] : inodes_) {
    if (inode_of(file) != inode) files.push_back(file);
  }
  return files;
}

}  // namespace kvside

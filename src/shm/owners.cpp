#include "shm/owners.h"

#include <pwd.h>
#include <sys/stat.h>

#include <array>

namespace kvside {
namespace {

// The system account of the Debian package. Only root can make an account.
bool is_service_account(uid_t user) {
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 4096> text{};
  getpwnam_r("kvside", &account, text.data(), text.size(), &found);
  return found != nullptr && found->pw_uid == user;
}

// A user can give a directory only to a group of their own, so a stranger cannot open one to ours.
bool is_shared_with_us_by(const std::filesystem::path& dir, uid_t user) {
  struct stat status {};
  return stat(dir.c_str(), &status) == 0 && status.st_uid == user &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == S_IWGRP &&
         (status.st_gid == getegid() || group_member(status.st_gid) != 0);
}

}  // namespace

std::optional<ForeignStep> find_foreign_step(const std::filesystem::path& path,
                                             const std::function<bool(uid_t)>& is_trusted) {
  std::error_code unresolved;
  for (const std::filesystem::path& way : {path, std::filesystem::weakly_canonical(path, unresolved)}) {
    std::filesystem::path walked;
    bool is_open_to_all = false;
    for (const std::filesystem::path& step : way) {
      struct stat status {};
      if (lstat((walked /= step).c_str(), &status) != 0) break;
      if (is_open_to_all && status.st_uid != geteuid() && status.st_uid != 0 &&
          !(is_trusted && is_trusted(status.st_uid))) {
        return ForeignStep{walked, status.st_uid};
      }
      is_open_to_all = stat(walked.c_str(), &status) == 0 && (status.st_mode & S_IWOTH) != 0;
    }
  }
  return std::nullopt;
}

void refuse_planted_sidecar(const Paths& paths) {
  const auto step = find_foreign_step(
      paths.socket, [&](uid_t user) { return is_shared_with_us_by(paths.dir, user) || is_service_account(user); });
  if (!step) return;
  throw Error(KVS_DENIED,
              "{:?} belongs to user {}, in a directory where any user could have planted it; if that user runs your "
              "sidecar, start it with --group and be in that group",
              step->path.native(), step->owner);
}

}  // namespace kvside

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

// A user can give a directory only to a group of their own. But on a GPU host every user may be in the system's groups,
// such as `video`, so those count only for a directory that the client has named.
bool is_shared_with_us_by(const Paths& paths, uid_t user) {
  constexpr gid_t kSystemGroupsEnd = 1000;
  struct stat status {};
  return stat(paths.dir.c_str(), &status) == 0 && status.st_uid == user &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == S_IWGRP &&
         (status.st_gid == getegid() || group_member(status.st_gid) != 0) &&
         (status.st_gid >= kSystemGroupsEnd || !paths.is_default);
}

}  // namespace

Walk walk_to(const std::filesystem::path& path, const std::function<bool(uid_t)>& is_trusted) {
  std::error_code unresolved;
  bool is_whole = true;
  // /proc/PID/root leads into a container, and the text of that link does not say where.
  const auto resolved =
      path.native().starts_with("/proc/") ? path : std::filesystem::weakly_canonical(path, unresolved);
  for (const std::filesystem::path& way : {path, resolved}) {
    std::filesystem::path walked;
    bool is_open_to_all = false;
    for (const std::filesystem::path& step : way) {
      struct stat status {};
      if (lstat((walked /= step).c_str(), &status) != 0) {
        is_whole = false;
        break;
      }
      if (is_open_to_all && status.st_uid != geteuid() && status.st_uid != 0 &&
          !(is_trusted && is_trusted(status.st_uid))) {
        return {.last = walked, .foreign_owner = status.st_uid};
      }
      is_open_to_all = stat(walked.c_str(), &status) == 0 && (status.st_mode & S_IWOTH) != 0;
    }
  }
  return {.is_whole = is_whole && !unresolved};
}

bool refuse_planted_sidecar(const Paths& paths) {
  const auto is_trusted = [&](uid_t user) { return is_shared_with_us_by(paths, user) || is_service_account(user); };
  const Walk walk = walk_to(paths.socket, is_trusted);
  if (!walk.foreign_owner) return walk.is_whole;
  throw Error(KVS_DENIED,
              "{:?} belongs to user {}, in a directory where any user could have planted it; if that user runs your "
              "sidecar, start it with --group, be in that group, and name its directory in KVSIDE_DIR",
              walk.last.native(), *walk.foreign_owner);
}

}  // namespace kvside

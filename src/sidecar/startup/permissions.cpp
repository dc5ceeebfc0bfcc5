#include "sidecar/startup/permissions.h"

#include <grp.h>
#include <sys/stat.h>

#include <charconv>

#include "shm/owners.h"

namespace kvside {
namespace {

using Path = std::filesystem::path;

void refuse_foreign(const Path& path, uid_t owner) {
  if (owner == geteuid() || owner == 0) return;
  throw Error(KVS_INVALID,
              "{:?} belongs to user {}, who could read or change the cache; remove it, or choose another --dir",
              path.native(), owner);
}

struct stat status_at(const Path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw_errno("cannot look at {:?}", path.native());
  return status;
}

gid_t group_id(const std::string& name) {
  if (const group* known = getgrnam(name.c_str())) return known->gr_gid;  // NOLINT(concurrency-mt-unsafe)
  gid_t number = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (error != std::errc() || *end != '\0' || number == static_cast<gid_t>(-1)) {
    throw Error(KVS_INVALID, "--group: there is no group {:?}", name);
  }
  return number;
}

void set_access(const Path& path, gid_t group, mode_t mode) {
  const struct stat status = status_at(path);
  if ((status.st_gid != group && chown(path.c_str(), -1, group) != 0) ||
      ((status.st_mode & ALLPERMS) != mode && chmod(path.c_str(), mode) != 0)) {
    throw_errno("cannot give {:?} the mode {:o} and the group {}, which takes its owner, as a member of that group",
                path.native(), mode, group);
  }
}

}  // namespace

void refuse_planted(const Paths& paths) {
  if (const Walk walk = walk_to(paths.dir); walk.foreign_owner) refuse_foreign(walk.last, *walk.foreign_owner);
  struct stat status {};
  if (stat(paths.dir.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return;
  refuse_foreign(paths.dir, status.st_uid);
  if ((status.st_mode & S_IWOTH) != 0) {
    throw Error(KVS_INVALID, "every user can write {:?}; chmod o-w it, or give --dir a new directory inside it",
                paths.dir.native());
  }
  for (const Path& file : {paths.lock, paths.records, paths.arena}) {
    if (lstat(file.c_str(), &status) == 0) refuse_foreign(file, status.st_uid);
  }
}

bool make_private_directory(const Paths& paths) {
  const Path dir = paths.dir.has_filename() ? paths.dir : paths.dir.parent_path();
  // Whoever could write a parent could put another directory in this one's place.
  umask(S_IWGRP | S_IWOTH);
  std::error_code error;
  std::filesystem::create_directories(dir.parent_path(), error);
  umask(S_IRWXG | S_IRWXO);
  const bool is_new = !error && std::filesystem::create_directory(dir, error);
  if (error) throw Error(KVS_INVALID, "cannot make the directory {:?}: {}", paths.dir.native(), error.message());
  return is_new;
}

void share_directory(const Paths& paths, const std::string& group) {
  if (!group.empty()) set_access(paths.dir, group_id(group), S_ISGID | S_IRWXU | S_IRWXG);
  const struct stat status = status_at(paths.dir);
  const bool is_shared = (status.st_mode & S_IWGRP) != 0;
  // Without that bit, new files would be open to this process's group instead.
  if (is_shared && status.st_gid != getegid()) {
    set_access(paths.dir, status.st_gid, (status.st_mode & ALLPERMS) | S_ISGID);
  }
  umask((is_shared ? 0 : S_IRWXG) | S_IRWXO);
  for (const Path& file : {paths.lock, paths.records, paths.arena}) {
    if (std::filesystem::exists(file)) share_as_directory(paths, file);
  }
}

void share_as_directory(const Paths& paths, const Path& file) {
  const struct stat dir = status_at(paths.dir);
  const bool is_shared = (dir.st_mode & S_IWGRP) != 0;
  set_access(file, is_shared ? dir.st_gid : status_at(file).st_gid,
             S_IRUSR | S_IWUSR | (is_shared ? S_IRGRP | S_IWGRP : 0));
}

}  // namespace kvside

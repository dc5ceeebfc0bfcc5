// Finds what another user may have planted on the way to a sidecar's files. docs/security.md has the rules.
#pragma once

#include <functional>
#include <optional>

#include "shm/files.h"

namespace kvside {

struct Walk {
  bool is_whole = false;       // Every step exists, and none is foreign.
  std::filesystem::path last;  // The foreign step, if there is one.
  std::optional<uid_t> foreign_owner;
};

// Anybody can have made what lies in a directory such as /dev/shm. Such a step of the path, as it is written or as it
// resolves, is foreign unless it belongs to this user, to root, or to one whom `is_trusted` accepts.
Walk walk_to(const std::filesystem::path& path, const std::function<bool(uid_t)>& is_trusted = {});

// For a client. Throws KVS_DENIED if a stranger can have made the sidecar's socket. Returns false if there is no
// socket, and so nothing that could be vouched for.
bool refuse_planted_sidecar(const Paths& paths);

}  // namespace kvside

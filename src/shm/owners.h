// Finds what another user may have planted on the way to a sidecar's files. docs/security.md has the rules.
#pragma once

#include <functional>
#include <optional>

#include "shm/files.h"

namespace kvside {

struct ForeignStep {
  std::filesystem::path path;
  uid_t owner;
};

// Anybody can have made what lies in a directory such as /dev/shm. Returns the first such step of the path, as it is
// written or as it resolves, that belongs to neither this user, root, nor one whom `is_trusted` accepts.
std::optional<ForeignStep> find_foreign_step(const std::filesystem::path& path,
                                             const std::function<bool(uid_t)>& is_trusted = {});

// For a client. Throws KVS_DENIED if a stranger can have made the sidecar's socket.
void refuse_planted_sidecar(const Paths& paths);

}  // namespace kvside

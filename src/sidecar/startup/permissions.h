// Keeps a sidecar's directory to one user, or to one group.
#pragma once

#include "shm/files.h"

namespace kvside {

// Throws KVS_INVALID if another user could have planted the directory or its files, or every user can write it.
void refuse_planted(const Paths& paths);
// Makes it for its owner alone. Returns false if it exists.
bool make_private_directory(const Paths& paths);
// Opens the directory to `group`, a name or a number, unless that is empty. Whoever may write the directory may then
// use its files, and nobody else. That holds for later files too, by the process's umask.
void share_directory(const Paths& paths, const std::string& group);
// The same for a file that lies elsewhere.
void share_as_directory(const Paths& paths, const std::filesystem::path& file);

}  // namespace kvside

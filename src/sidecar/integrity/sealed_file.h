// A small text file with a version and a checksum, which is replaced whole. docs/format.md describes the form.
#pragma once

#include <filesystem>
#include <string>

namespace kvside {

struct SealedFile {
  enum class Sync { kNo, kYes };

  // The lines between the version and the checksum. A file that is missing or damaged has none. Throws
  // KVS_VERSION_MISMATCH for another version, unless `wipe` is set.
  [[nodiscard]] std::string read(const std::filesystem::path& dir, bool wipe) const;
  // Throws std::system_error.
  void write(const std::filesystem::path& dir, std::string_view lines, Sync sync) const;

  const char* name;
  uint32_t version;
};

}  // namespace kvside

#include "sidecar/integrity/sealed_file.h"

#include <fcntl.h>

#include <fstream>
#include <sstream>

#include "base/checksum.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

constexpr size_t kSealBytes = 9;

// The last line, after all that it covers.
std::string seal_of(std::string_view text) { return fmt::format("{:08x}\n", checksum(text.data(), text.size())); }

}  // namespace

std::string SealedFile::read(const std::filesystem::path& dir, bool wipe) const {
  const std::ifstream file(dir / name);
  if (!file) return {};
  std::stringstream lines;
  lines << file.rdbuf();
  const std::string text = lines.str();
  const std::string_view sealed(text.data(), text.size() - std::min(text.size(), kSealBytes));
  std::string word;
  uint32_t found = 0;
  if (text.substr(sealed.size()) != seal_of(sealed) || !(lines >> word >> found)) {
    log(Level::kWarning, "{:?} is damaged, and counts as empty", (dir / name).native());
    return {};
  }
  if (found == version) return std::string(sealed.substr(sealed.find('\n') + 1));
  if (wipe) return {};
  throw Error(KVS_VERSION_MISMATCH, "{:?} has format version {}, and this kvsided knows {}; --wipe discards it",
              (dir / name).native(), found, version);
}

void SealedFile::write(const std::filesystem::path& dir, std::string_view lines, Sync sync) const {
  const auto must = [&](bool has_worked) {
    if (!has_worked)
      throw std::system_error(errno != 0 ? errno : ENOSPC, std::generic_category(),
                              fmt::format("cannot write {:?}", (dir / name).native()));
  };
  std::string text = fmt::format("kvside-{} {}\n{}", name, version, lines);
  text += seal_of(text);
  const std::filesystem::path draft = dir / fmt::format("{}.new", name);
  std::filesystem::remove(draft);
  errno = 0;
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  must(file && ::write(file.get(), text.data(), text.size()) == std::ssize(text));
  must(sync == Sync::kNo || fsync(file.get()) == 0);
  std::filesystem::rename(draft, dir / name);
  must(sync == Sync::kNo || fsync(Fd(open(dir.c_str(), O_RDONLY | O_CLOEXEC)).get()) == 0);
}

}  // namespace kvside

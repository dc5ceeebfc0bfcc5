#include "sidecar/disk/folders.h"

#include <sstream>

#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

constexpr size_t kGoneMax = 1024;

std::error_code probe(const std::string& dir) {
  std::error_code error;
  std::filesystem::create_directories(dir, error);
  for (const std::filesystem::path& path : {std::filesystem::path(dir), SegmentFiles::path_in(dir)}) {
    if (!error && access(path.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  }
  return error;
}

}  // namespace

bool is_drive_failure(std::error_code error) {
  return std::ranges::count(std::array{EIO, EROFS, ENODEV, ENXIO, ESTALE, ENOTCONN, EUCLEAN}, error.value()) != 0;
}

Folders::Folders(const Config& config, const std::function<void()>& check_stop) {
  open(config, check_stop);
  std::set<uint64_t> members;
  for (Folder& folder : all) {
    std::istringstream lines(folder.roster = kRoster.read(folder.files.path(), config.wipe));
    std::string word;
    for (uint64_t id = 0; lines >> word >> std::hex >> id;) {
      if (word == "own") folder.id = id;
      if (word == "member") members.insert(id);
      if (word == "gone") mark_gone(id);
    }
  }
  for (const uint64_t id : members) {
    if (std::ranges::count(all, id, &Folder::id) == 0) mark_gone(id);
  }
  for (Folder& folder : all) {
    // A drive with no roster is new to a set that has served, or was left out of its first start.
    const bool is_stale = folder.id != 0 ? is_gone(folder.id) : !members.empty();
    if (is_stale && !std::filesystem::is_empty(folder.files.path())) {
      log(Level::kWarning, "emptying {:?}, since the other drives have served without it",
          folder.files.path().native());
    }
    if (is_stale || config.wipe) folder.files.wipe();
    if (is_stale || folder.id == 0 || std::ranges::count(all, folder.id, &Folder::id) > 1) folder.id = random_id();
  }
  if (members.empty()) write_first_rosters();
}

// From the first on, a drive with none counts as stale. So those that have objects come first. The writers try again
// what fails here.
void Folders::write_first_rosters() {
  for (const bool is_empty : {false, true}) {
    for (Folder& folder : all) {
      const std::filesystem::path& path = folder.files.path();
      const auto lines = std::filesystem::is_empty(path) == is_empty ? new_roster(folder) : std::nullopt;
      try {
        if (lines) kRoster.write(path, *lines, SealedFile::Sync::kYes);
      } catch (const std::system_error&) {
        folder.roster.clear();
      }
    }
  }
}

void Folders::open(const Config& config, const std::function<void()>& check_stop) {
  for (const std::string& dir : config.disks) {
    const std::error_code error = probe(dir);
    if (is_drive_failure(error) && left_out + 1 < config.disks.size()) {
      log(Level::kError, "going on without the drive of {:?}: {}", dir, error.message());
      ++left_out;
      continue;
    }
    for (const Folder& other : all) {
      if (std::error_code none; std::filesystem::equivalent(other.files.path(), SegmentFiles::path_in(dir), none)) {
        throw Error(KVS_INVALID, "--disk names the directory {:?} twice", dir);
      }
    }
    all.emplace_back(dir, config, check_stop);
  }
}

void Folders::mark_gone(uint64_t id) {
  if (is_gone(id)) return;
  if (gone_.size() == kGoneMax) gone_.erase(gone_.begin());
  gone_.push_back(id);
}

std::optional<std::string> Folders::new_roster(Folder& folder) const {
  if (all.size() + left_out == 1 && folder.roster.empty()) return std::nullopt;
  std::string lines = fmt::format("own {:016x}\n", folder.id);
  for (const Folder& other : all) {
    if (!is_gone(other.id)) lines += fmt::format("member {:016x}\n", other.id);
  }
  for (const uint64_t id : gone_) lines += fmt::format("gone {:016x}\n", id);
  if (std::exchange(folder.roster, lines) == lines) return std::nullopt;
  return lines;
}

}  // namespace kvside::disk

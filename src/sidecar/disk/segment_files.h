// The disk tier's directory on one drive, and all I/O on it. Every call blocks, so only the start and the worker
// threads make calls. No file stays open between calls, so a file that is deleted or replaced is noticed.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <span>

#include "base/posix.h"
#include "sidecar/disk/format.h"

namespace kvside::disk {

// Where an object's bytes are in the arena, and in its segment's payload.
struct Piece {
  char* data;
  uint64_t offset, size;
};

class SegmentFiles {
 public:
  using Spans = std::map<uint64_t, uint64_t>;  // From an offset in a payload, to a size.
  // What must be gone.
  struct Deletions {
    [[nodiscard]] bool empty() const {
      return spaces.empty() && segments.empty() && entries.empty() && payload.empty();
    }
    void merge(Deletions more);

    std::set<uint64_t> spaces, segments;
    std::map<uint64_t, std::set<uint32_t>> entries;  // By segment.
    std::map<uint64_t, Spans> payload;               // By segment.
  };
  // More objects for one segment. Their payload starts at a whole block, and has no gaps.
  struct Addition {
    uint64_t segment = 0;
    uint32_t first = 0;
    std::vector<EntryRecord> entries;
    std::vector<Piece> pieces;
    std::map<uint64_t, std::string> spaces;  // Files to write first, by number.
  };

  // Takes the lock, within `lock_wait`. Throws, with nothing changed, if a file has another version and `wipe` is not
  // set. `check_stop` is called during long work, and may throw.
  SegmentFiles(const std::string& dir, Millis lock_wait, bool wipe, std::function<void()> check_stop);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  static std::filesystem::path path_in(const std::string& dir) {
    return std::filesystem::absolute(dir) / "kvside-disk";
  }
  void wipe() const;
  // What its file system has left.
  [[nodiscard]] uint64_t bytes_available() const;
  [[nodiscard]] uint64_t bytes_survived_a_day() const;

  // visit_spaces() and visit_segments() go through the files in the order of their numbers, and give nothing for a file
  // that is not whole.
  void visit_spaces(const std::function<void(uint64_t, const std::optional<SpaceRecord>&)>& visit) const;
  void visit_segments(
      const std::function<void(uint64_t, const std::optional<Entries>&, uint64_t payload_bytes)>& visit) const;

  // Any thread may read. The pieces are in ascending order, and the result has the checksum of each one up to the first
  // that could not be read. `buffer` is whole blocks, here and below.
  [[nodiscard]] std::vector<uint32_t> read(uint64_t segment, std::span<const Piece> pieces,
                                           std::span<char> buffer) const;

  // Only one thread at a time may call the functions below, and they throw std::system_error. add() returns the
  // checksum of each piece as it was written.
  std::vector<uint32_t> add(const Addition& addition, std::span<char> buffer);
  void erase(const Deletions& deletions);
  // Only for a folder that no tier has open. The next tier to open the folder finds nothing of these namespaces, and
  // erases their payload.
  void disown(const std::function<bool(std::string_view name)>& is_gone);
  // What was erased, or all that was written, then outlasts a loss of power.
  void sync_erased();
  void sync_all();
  // Any thread may ask. It grows while those functions get on, which can take minutes in all.
  [[nodiscard]] uint64_t steps() const { return steps_; }

 private:
  [[nodiscard]] std::set<uint64_t> list(std::string_view ending) const;
  [[nodiscard]] Fd open(const std::string& name, int flags) const;
  [[nodiscard]] Fd must_open(const std::string& name, int flags) const;
  // Empty if the file cannot be read.
  [[nodiscard]] std::string contents(const std::string& name, size_t bytes_max) const;
  void unlink(const std::string& name);
  std::vector<uint32_t> add_payload(const Addition& addition, int flags, std::span<char> buffer);
  // Opens a file to overwrite parts of it, and gives its size. The size is 0 if the file is gone.
  std::pair<Fd, uint64_t> open_to_erase(const std::string& name);
  void erase_payload(uint64_t segment, const Spans& spans);
  void erase_entries(uint64_t segment, const std::set<uint32_t>& indices);
  void sync(std::set<std::string>& names);

  std::filesystem::path path_;
  std::function<void()> check_stop_;
  Fd dir_;
  std::atomic<uint64_t> steps_ = 0;
  std::set<std::string> written_, erased_;  // Files that are not synced yet. "." is the directory.
};

}  // namespace kvside::disk

#include "sidecar/disk/segment_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>

#include <charconv>
#include <cstring>
#include <thread>

#include "base/checksum.h"

namespace kvside::disk {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSpace = ".space", kKeys = ".keys", kData = ".data", kUnfinished = ".new";
constexpr uint64_t kZerosPerWrite = uint64_t{1} << 20U;

std::string file_name(uint64_t number, std::string_view ending) { return fmt::format("{:016x}{}", number, ending); }

[[noreturn]] void fail(const std::string& what) { throw std::system_error(errno, std::generic_category(), what); }

void write_all(const Fd& file, std::string_view bytes, uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written <= 0) fail("cannot write");
    bytes.remove_prefix(written);
    offset += written;
  }
}

// A hole costs the drive no write, but not every file system can punch one.
void write_zeros(const Fd& file, uint64_t offset, uint64_t size) {
  if (size == 0 || fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                             static_cast<off_t>(size)) == 0) {
    return;
  }
  const std::string zeros(std::min(size, kZerosPerWrite), '\0');
  for (uint64_t done = 0; done < size; done += zeros.size()) {
    write_all(file, std::string_view(zeros).substr(0, size - done), offset + done);
  }
}

}  // namespace

void SegmentFiles::Deletions::merge(Deletions more) {
  spaces.merge(more.spaces);
  segments.merge(more.segments);
  for (auto& [segment, indices] : more.entries) entries[segment].merge(indices);
  for (auto& [segment, spans] : more.payload) payload[segment].merge(spans);
}

// The files hold users' prompts, so they lie in a directory of our own, whoever else may use the one that was named.
SegmentFiles::SegmentFiles(const std::string& dir, Millis lock_wait, bool wipe, std::function<void()> check_stop)
    : path_(path_in(dir)), check_stop_(std::move(check_stop)) {
  std::error_code error;
  fs::create_directories(dir, error);
  if (!error && mkdir(path_.c_str(), S_IRWXU) != 0 && errno != EEXIST) error.assign(errno, std::generic_category());
  if (error) throw Error(KVS_INVALID, "cannot make the directory {:?}: {}", path_.native(), error.message());
  dir_ = Fd(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status {};
  if (!dir_ || fstat(dir_.get(), &status) != 0) throw_errno("cannot open the directory {:?}", path_.native());
  if (status.st_uid != geteuid()) {
    throw Error(KVS_INVALID, "{:?} belongs to user {}, and kvsided runs as {}; chown it, or choose another --disk",
                path_.native(), status.st_uid, geteuid());
  }
  for (const Time deadline = Clock::now() + lock_wait; flock(dir_.get(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK) throw_errno("cannot lock {:?}", path_.native());
    check_stop_();
    if (Clock::now() >= deadline) {
      throw Error(KVS_EXISTS, "another kvsided is using {:?}; stop it, or choose another --disk", path_.native());
    }
    std::this_thread::sleep_for(Millis(2));
  }
  if ((status.st_mode & ACCESSPERMS) != S_IRWXU && fchmod(dir_.get(), S_IRWXU) != 0) {
    throw_errno("cannot make {:?} private", path_.native());
  }
  for (const std::string_view ending : {kSpace, kKeys}) {
    for (const uint64_t number : wipe ? std::set<uint64_t>() : list(ending)) {
      const auto version = version_of(contents(file_name(number, ending), sizeof(FileHeader)), number);
      if (version.value_or(kVersion) == kVersion) continue;
      throw Error(KVS_VERSION_MISMATCH, "{:?} has format version {}, and this kvsided knows {}; --wipe discards it",
                  path_.native(), *version, kVersion);
    }
  }
}

// ---- Starting ----

std::set<uint64_t> SegmentFiles::list(std::string_view ending) const {
  std::set<uint64_t> numbers;
  for (const fs::directory_entry& file : fs::directory_iterator(path_)) {
    const std::string name = file.path().filename();
    uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number, 16);
    if (name == file_name(number, ending) && number < kNumberMax) numbers.insert(number);
  }
  return numbers;
}

void SegmentFiles::wipe() const {
  for (const std::string_view ending : {kSpace, kKeys, kData, kUnfinished}) {
    for (const uint64_t number : list(ending)) {
      check_stop_();
      fs::remove(path_ / file_name(number, ending));
    }
  }
  if (fsync(dir_.get()) != 0) throw_errno("cannot sync {:?}", path_.native());
}

uint64_t SegmentFiles::bytes_available() const {
  struct statvfs system {};
  const bool is_known = fstatvfs(dir_.get(), &system) == 0 && system.f_blocks != 0;
  return is_known ? system.f_bavail * system.f_frsize : INT64_MAX;
}

// The commonest drives in servers are rated for one write of their whole size a day, for five years.
uint64_t SegmentFiles::bytes_survived_a_day() const {
  constexpr uint64_t kEndless = uint64_t{1} << 50U;
  struct statfs system {};
  const bool wears = fstatfs(dir_.get(), &system) == 0 && system.f_blocks != 0 && system.f_type != TMPFS_MAGIC;
  return wears ? std::min<uint64_t>(system.f_blocks * system.f_frsize, kEndless) : kEndless;
}

std::string SegmentFiles::contents(const std::string& name, size_t bytes_max) const {
  check_stop_();
  const Fd file = open(name, O_RDONLY | O_NONBLOCK);
  std::string bytes(bytes_max, '\0');
  bytes.resize(std::max<ssize_t>(0, pread(file.get(), bytes.data(), bytes.size(), 0)));
  return bytes;
}

void SegmentFiles::visit_spaces(const std::function<void(uint64_t, const std::optional<SpaceRecord>&)>& visit) const {
  for (const uint64_t number : list(kUnfinished)) unlinkat(dir_.get(), file_name(number, kUnfinished).c_str(), 0);
  for (const uint64_t number : list(kSpace)) {
    visit(number, decode_space(contents(file_name(number, kSpace), sizeof(SpaceRecord)), number));
  }
}

void SegmentFiles::visit_segments(
    const std::function<void(uint64_t, const std::optional<Entries>&, uint64_t)>& visit) const {
  std::set<uint64_t> numbers = list(kKeys);
  numbers.merge(list(kData));
  std::erase_if(numbers, [](uint64_t number) { return number == 0 || number >= kSegmentNumberMax; });
  for (const uint64_t number : numbers) {
    struct stat payload {};
    fstatat(dir_.get(), file_name(number, kData).c_str(), &payload, AT_SYMLINK_NOFOLLOW);
    const uint64_t bytes = std::min<uint64_t>(payload.st_size, kOffsetMax);
    visit(number, decode_entries(contents(file_name(number, kKeys), entry_offset(kSegmentEntriesMax)), number, bytes),
          bytes);
  }
}

// ---- Reading ----

Fd SegmentFiles::open(const std::string& name, int flags) const {
  Fd file(openat(dir_.get(), name.c_str(), (flags & ~O_DIRECT) | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  // A file system that has no direct I/O refuses this, and the file then goes through the page cache.
  if (file && (flags & O_DIRECT) != 0) fcntl(file.get(), F_SETFL, O_DIRECT);
  return file;
}

Fd SegmentFiles::must_open(const std::string& name, int flags) const {
  Fd file = open(name, flags);
  if (!file) fail("cannot open a file");
  return file;
}

// Objects lie at any multiple of 64 in the arena, which direct I/O does not take. The copy out of the buffer costs
// little more than the checksum, with which it is fused.
std::vector<uint32_t> SegmentFiles::read(uint64_t segment, std::span<const Piece> pieces,
                                         std::span<char> buffer) const {
  const Fd file = open(file_name(segment, kData), O_RDONLY | O_DIRECT);
  const uint64_t end = in_blocks(pieces.back().offset + pieces.back().size);
  std::vector<uint32_t> checksums;
  uint64_t buffer_start = 0, buffer_end = 0;  // In the file.
  for (const Piece& piece : pieces) {
    uint32_t sum = 0;
    for (uint64_t at = piece.offset; at < piece.offset + piece.size;) {
      if (at >= buffer_end) {
        buffer_start = at - at % kBlockBytes;
        const ssize_t got = pread(file.get(), buffer.data(), std::min(buffer.size(), end - buffer_start),
                                  static_cast<off_t>(buffer_start));
        buffer_end = buffer_start + std::max<ssize_t>(got, 0);
        if (at >= buffer_end) return checksums;
      }
      const uint64_t size = std::min(buffer_end, piece.offset + piece.size) - at;
      sum = copy_and_checksum(piece.data + (at - piece.offset), buffer.data() + (at - buffer_start), size, sum);
      at += size;
    }
    checksums.push_back(sum);
  }
  return checksums;
}

// ---- Writing ----

std::vector<uint32_t> SegmentFiles::add(const Addition& addition, std::span<char> buffer) {
  for (const auto& [number, bytes] : addition.spaces) {
    const std::string draft = file_name(number, kUnfinished), name = file_name(number, kSpace);
    write_all(must_open(draft, O_WRONLY | O_CREAT | O_TRUNC), bytes, 0);
    if (renameat(dir_.get(), draft.c_str(), dir_.get(), name.c_str()) != 0) fail("cannot rename a file");
    written_.insert({name, "."});
  }
  if (addition.entries.empty()) return {};
  const bool is_new = addition.first == 0;
  const int flags = O_WRONLY | (is_new ? O_CREAT | O_TRUNC : 0);
  const std::string keys = file_name(addition.segment, kKeys);
  written_.insert({keys, file_name(addition.segment, kData), "."});
  std::vector<uint32_t> checksums = add_payload(addition, flags, buffer);
  write_all(must_open(keys, flags), encode_entries(addition.segment, addition.first, addition.entries),
            is_new ? 0 : entry_offset(addition.first));
  return checksums;
}

std::vector<uint32_t> SegmentFiles::add_payload(const Addition& addition, int flags, std::span<char> buffer) {
  const Fd file = must_open(file_name(addition.segment, kData), flags | O_DIRECT);
  uint64_t offset = addition.pieces.front().offset, filled = 0;
  const auto write_buffer = [&] {
    std::memset(buffer.data() + filled, 0, in_blocks(filled) - filled);
    write_all(file, {buffer.data(), in_blocks(filled)}, offset);
    offset += std::exchange(filled, 0);
  };
  std::vector<uint32_t> checksums;
  for (const Piece& piece : addition.pieces) {
    uint32_t& sum = checksums.emplace_back();
    for (uint64_t done = 0; done < piece.size;) {
      const uint64_t size = std::min(piece.size - done, buffer.size() - filled);
      sum = copy_and_checksum(buffer.data() + filled, piece.data + done, size, sum);
      done += size;
      if ((filled += size) == buffer.size()) write_buffer();
    }
  }
  write_buffer();
  return checksums;
}

void SegmentFiles::erase(const Deletions& deletions) {
  for (const uint64_t number : deletions.spaces) unlink(file_name(number, kSpace));
  for (const uint64_t number : deletions.segments) {
    for (const std::string_view ending : {kKeys, kData}) unlink(file_name(number, ending));
  }
  for (const auto& [segment, indices] : deletions.entries) {
    if (!deletions.segments.contains(segment)) erase_entries(segment, indices);
  }
  for (const auto& [segment, spans] : deletions.payload) {
    if (!deletions.segments.contains(segment)) erase_payload(segment, spans);
  }
}

void SegmentFiles::unlink(const std::string& name) {
  if (unlinkat(dir_.get(), name.c_str(), 0) != 0 && errno != ENOENT) fail("cannot delete a file");
  ++steps_;
  written_.erase(name);
  erased_.erase(name);
  erased_.insert(".");
}

std::pair<Fd, uint64_t> SegmentFiles::open_to_erase(const std::string& name) {
  Fd file = open(name, O_WRONLY);
  if (!file && errno == ENOENT) return {};
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) fail("cannot open a file");
  erased_.insert(name);
  return {std::move(file), status.st_size};
}

// Erasing never lengthens a file, so it works on a full disk.
void SegmentFiles::erase_payload(uint64_t segment, const Spans& spans) {
  const auto [file, file_bytes] = open_to_erase(file_name(segment, kData));
  for (auto next = spans.begin(); next != spans.end();) {
    const uint64_t start = next->first;
    uint64_t end = start;
    for (; next != spans.end() && next->first == end; ++next) end += next->second;
    if (start < file_bytes) write_zeros(file, start, std::min(end, file_bytes) - start);
    ++steps_;
  }
}

void SegmentFiles::erase_entries(uint64_t segment, const std::set<uint32_t>& indices) {
  const auto [file, file_bytes] = open_to_erase(file_name(segment, kKeys));
  constexpr std::array<char, sizeof(EntryRecord)> kZeros{};
  for (const uint32_t index : indices) {
    if (entry_offset(index + 1) > file_bytes) break;
    write_all(file, {kZeros.data(), kZeros.size()}, entry_offset(index));
    ++steps_;
  }
}

void SegmentFiles::disown(const std::function<bool(std::string_view)>& is_gone) {
  visit_spaces([&](uint64_t number, const std::optional<SpaceRecord>& record) {
    if (record && is_gone(record->name())) unlink(file_name(number, kSpace));
  });
  sync_erased();
}

void SegmentFiles::sync_erased() { sync(erased_); }

void SegmentFiles::sync_all() {
  sync(erased_);
  sync(written_);
}

void SegmentFiles::sync(std::set<std::string>& names) {
  for (; !names.empty(); names.erase(names.begin())) {
    const Fd file = open(*names.begin(), O_RDONLY);
    if (file ? fsync(file.get()) != 0 : errno != ENOENT) fail("cannot sync a file");
    ++steps_;
  }
}

}  // namespace kvside::disk

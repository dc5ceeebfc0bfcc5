#include "client/view.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace kvside {
namespace {

constexpr uint64_t kPieceBytes = uint64_t{1} << 20U;
// On a read fault the kernel maps this much anyway.
constexpr uint64_t kPrefaultReadsFrom = uint64_t{64} << 10U;
constexpr Millis kRemovalCheckInterval{100};

// Empty if the file is gone, which it is while a sidecar replaces it.
Fd open_if_present(const std::filesystem::path& path, int flags) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC));
  if (!file && errno != ENOENT) throw_errno("cannot open {:?}", path.native());
  return file;
}

}  // namespace

Arena::Window::Window(const Fd& file, Access access)
    : mapping(file, access), prefaulted_(mapping.size() / kPieceBytes + 1) {}

void Arena::Window::prefault(uint64_t offset, uint64_t size) const {
  for (uint64_t piece = offset / kPieceBytes; piece * kPieceBytes < offset + size; ++piece) {
    if (prefaulted_[piece].load(std::memory_order_relaxed)) continue;
    prefaulted_[piece].store(true, std::memory_order_relaxed);
    mapping.prefault(piece * kPieceBytes, kPieceBytes);
  }
}

Arena::Arena(const Fd& file, uint64_t id, uint64_t size, uint32_t flags)
    : id_(id),
      size_(size),
      is_sparse_((flags & KVS_CONNECT_SPARSE) != 0),
      for_reading_(file, Access::kRead),
      for_writing_(file, Access::kWrite),
      for_devices_(file, Access::kWrite) {
  if (std::min({for_reading_.mapping.size(), for_writing_.mapping.size(), for_devices_.size()}) < size) {
    throw Error(KVS_CORRUPT, "the arena's file is shorter than the {} bytes that the sidecar names", size);
  }
  if ((flags & KVS_CONNECT_PREFAULT) != 0) {
    for_reading_.prefault(0, size);
    for_writing_.prefault(0, size);
  }
}

void Arena::check(const Extent& extent) const {
  if (extent.offset >= size_ || extent.size > size_ - extent.offset) {
    throw Error(KVS_INVALID, "the sidecar named bytes outside its arena");
  }
}

const char* Arena::readable(const Extent& extent) const {
  check(extent);
  if (!is_sparse_ && extent.size >= kPrefaultReadsFrom) for_reading_.prefault(extent.offset, extent.size);
  return for_reading_.mapping.data() + extent.offset;
}

char* Arena::writable(const Extent& extent) const {
  check(extent);
  for_writing_.prefault(extent.offset, extent.size);
  return for_writing_.mapping.data() + extent.offset;
}

std::shared_ptr<const View> View::open(const Paths& paths, const Reply& reply, const View* previous, uint32_t flags) {
  // A wipe removes the records first, so records with the right id vouch for an arena that was opened before them.
  const Fd arena_file = open_if_present(paths.arena, O_RDWR);
  Fd records_file = open_if_present(paths.records, O_RDONLY);
  if (!arena_file || !records_file || file_size(records_file) < kObjectsOffset) return nullptr;
  auto view = std::make_shared<View>();
  view->incarnation = reply.incarnation;
  view->records_ = Mapping(records_file, Access::kRead);
  view->records_file_ = std::move(records_file);
  const RecordsHeader& header = *view->records_.at<RecordsHeader>(0);
  if (header.arena_id != reply.arena_id) return nullptr;
  if (file_size(arena_file) < reply.arena_bytes && observe(header.incarnation) != reply.incarnation) return nullptr;

  // An arena that has shrunk and grown back has other pages at its end than those that a GPU has pinned.
  view->shrinks = observe(view->records_.at<RunsRecord>(kRunsOffset)->shrinks);
  if (previous != nullptr && previous->arena->id() == reply.arena_id && previous->arena->size() == reply.arena_bytes &&
      previous->shrinks == view->shrinks) {
    view->arena = previous->arena;
  } else {
    view->arena = std::make_shared<Arena>(arena_file, reply.arena_id, reply.arena_bytes, flags);
  }

  if (const Fd index_file = open_if_present(paths.index, O_RDONLY); index_file && header.version == kFormatVersion) {
    const std::span objects(view->records_.at<const ObjectRecord>(kObjectsOffset),
                            (view->records_.size() - kObjectsOffset) / sizeof(ObjectRecord));
    try {
      view->index_.emplace(Mapping(index_file, Access::kRead), objects);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an index of another version leaves lookups to requests.
    }
  }
  return view;
}

bool View::is_current(std::span<const NamespaceId> spaces) const {
  const RecordsHeader& header = *records_.at<RecordsHeader>(0);
  if (!index_ || index_->incarnation() != observe(header.incarnation)) return false;
  const uint64_t backed = count_of(observe(header.namespace_count));
  return std::ranges::all_of(spaces, [&](NamespaceId space) {
    const NamespaceRecord& record = records_.at<NamespaceRecord>(kNamespacesOffset)[namespace_slot(space)];
    return namespace_slot(space) < backed && observe(record.state) == State::kLive && observe(record.id) == space;
  });
}

// Nobody marks the records of a directory that was removed by hand. Asking the kernel costs too much for each lookup.
bool View::was_removed() const {
  const Time now = Clock::now();
  if (now < known_to_exist_until_.load(std::memory_order_relaxed)) return false;
  if (struct stat about{}; fstat(records_file_.get(), &about) != 0 || about.st_nlink == 0) return true;
  known_to_exist_until_.store(now + kRemovalCheckInterval, std::memory_order_relaxed);
  return false;
}

std::optional<size_t> View::lookup(std::span<const NamespaceId> spaces, Keys keys, bool each, uint8_t* found) const {
  if (!is_current(spaces) || was_removed()) return std::nullopt;
  size_t hits = 0;
  for (size_t first = 0; first < keys.size() && (each || hits == first); first += IndexReader::kGroup) {
    const Keys group = keys.subspan(first, std::min(IndexReader::kGroup, keys.size() - first));
    std::array<bool, IndexReader::kGroup> is_missing{};
    for (size_t rank = 0; rank < spaces.size(); ++rank) {
      std::array<Slot, IndexReader::kGroup> slots;  // NOLINT(cppcoreguidelines-pro-type-member-init)
      if (!index_->find(spaces[rank], group, each, slots.data())) return std::nullopt;
      for (size_t i = 0; i < group.size(); ++i) is_missing[i] |= slots[i] == kNoSlot;
      for (size_t i = 0; each && found != nullptr && i < group.size(); ++i) {
        found[(first + i) * spaces.size() + rank] = slots[i] != kNoSlot ? 1 : 0;
      }
    }
    const std::span marks(is_missing.data(), group.size());
    hits += each ? std::ranges::count(marks, false) : std::ranges::find(marks, true) - marks.begin();
  }
  // A flush in the meantime may have given a namespace's record to another.
  return is_current(spaces) ? std::optional(hits) : std::nullopt;
}

}  // namespace kvside

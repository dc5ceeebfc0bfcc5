// The in-memory index of what one drive holds. The catalog does no I/O: it lists what the writer must erase from the
// files.
//
// Invariant: a key has at most one entry. Any other entry that the files have for the key is listed for deletion.
#pragma once

#include <deque>

#include "sidecar/disk/segment_files.h"
#include "sidecar/store/namespaces.h"

namespace kvside::disk {

class Catalog {
 public:
  struct Entry {
    EntryRecord record;
    NamespaceId space;  // kNoNamespace once it is forgotten.
    uint64_t segment;
    uint32_t index;
    Entry* next;  // In its bucket.
  };
  struct Segment {
    // What its files take.
    [[nodiscard]] uint64_t bytes() const { return in_blocks(payload_bytes) + in_blocks(entry_offset(entries.size())); }

    std::deque<Entry> entries;
    uint64_t payload_bytes = 0;
    uint64_t objects = 0;
    NamespaceId sole_space = kNoNamespace;  // Unless the segment has had objects of several.
  };
  // A namespace with objects on disk. Its record in shared memory stays in use, and so its layout stays in force.
  struct Space {
    uint64_t number = 0;  // Of its file.
    uint64_t objects = 0;
    std::optional<size_t> saved_layout_size;  // Nothing until it has a file.
  };

  // The catalog is sized for this many entries, and takes memory as they are added.
  Catalog(Namespaces& namespaces, uint64_t entries_max);

  // Reads the files, and returns how many records were damaged.
  uint64_t load(const SegmentFiles& folder);

  [[nodiscard]] Entry* find(NamespaceId space, std::string_view key) const;
  // Null if the entry is forgotten.
  [[nodiscard]] Entry* at(uint64_t segment, uint32_t index);
  // Starts a segment, which is then the newest, and returns its number.
  uint64_t add_segment();
  // The payload goes to this offset of the segment.
  Entry& add(uint64_t segment, NamespaceId space, const ObjectRecord& object, uint64_t offset);
  // A segment and a namespace are dropped with their last entry, so this call can invalidate references to them.
  void forget(Entry& entry);
  // Forgets the entries of a segment that `goes` picks. The segment need not exist.
  void forget_if(uint64_t segment, const std::function<bool(const Entry&)>& goes);
  // After a restart the namespace has no objects, although its entries stay until they are forgotten.
  void disown(NamespaceId space);

  [[nodiscard]] const std::map<uint64_t, Segment>& segments() const { return segments_; }
  [[nodiscard]] uint64_t newest() const { return newest_; }
  [[nodiscard]] std::map<NamespaceId, Space>& spaces() { return spaces_; }
  [[nodiscard]] uint64_t objects_in(NamespaceId space) const;
  [[nodiscard]] uint64_t objects() const { return objects_; }
  [[nodiscard]] uint64_t entries_max() const { return entries_max_; }
  // entries() and bytes() include forgotten entries until their segment is dropped.
  [[nodiscard]] uint64_t entries() const { return entries_; }
  [[nodiscard]] uint64_t bytes() const { return segment_bytes_ + spaces_.size() * kBlockBytes; }

  SegmentFiles::Deletions deletions;
  std::function<void(const Entry&)> on_forget;

 private:
  using Spaces = std::map<NamespaceId, Space>;

  std::map<uint64_t, NamespaceId> load_spaces(const SegmentFiles& folder, uint64_t& damaged);
  Spaces::iterator add_space(NamespaceId id, uint64_t number);
  void collect(Spaces::iterator space);
  Entry& append(uint64_t number, NamespaceId space, const EntryRecord& record);
  void set_payload_bytes(uint64_t number, uint64_t bytes);
  void collect(uint64_t segment);
  [[nodiscard]] uint64_t bucket_of(NamespaceId space, std::string_view key) const;

  Namespaces& namespaces_;
  uint64_t entries_max_, bucket_count_;
  LazyArray<Entry*> buckets_;  // They never grow, so that no request pays for a rehash.
  std::map<uint64_t, Segment> segments_;
  Spaces spaces_;
  uint64_t newest_ = 0;
  uint64_t objects_ = 0, entries_ = 0, segment_bytes_ = 0;
};

}  // namespace kvside::disk

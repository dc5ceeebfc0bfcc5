// What this node knows of the object store: every file, and where each object lies. It does no I/O.
#pragma once

#include <map>

#include "base/posix.h"
#include "sidecar/object_store/format.h"

namespace kvside::object_store {

class Catalog {
 public:
  // Past either limit the store counts as full.
  static constexpr uint64_t kObjectsMax = 1U << 25U, kFilesMax = 1U << 20U;

  struct File;
  struct Entry {
    IndexRecord record;
    uint64_t offset;
    File* pack;  // Null once the entry is forgotten.
    Entry* next;
  };
  struct File {
    enum class State : uint8_t { kListed, kOpening, kOpen, kDeleting };

    FileName name;
    State state = State::kListed;
    uint64_t seen = 0;  // The number of the last listing that had it, or that began before this node wrote it.
    std::string space, layout;
    std::vector<Entry> entries;
  };
  using Files = std::map<std::string, File, std::less<>>;
  struct Totals {
    uint64_t files = 0, objects = 0, bytes = 0;  // By the files' names.
  };

  struct KeyUse {
    uint64_t files = 0, first_unix_ms = UINT64_MAX, last_unix_ms = 0;
  };

  explicit Catalog(uint64_t capacity);

  // The newest copy whose layout agrees with the namespace's, and that no cluster flush covers. Null for a miss.
  [[nodiscard]] const Entry* find(const NamespaceRecord& space, std::string_view key) const;
  [[nodiscard]] File* file(std::string_view name);

  // Notes the file as seen, whether or not it is new.
  File& add(const FileName& name);
  void open(File& pack, const PackIndex& index);
  void forget(Entry& entry);
  // A file that is being deleted has no entries.
  void set_deleting(File& file, bool is_deleting);
  Files::iterator erase(Files::iterator file);
  void erase(std::string_view name);

  [[nodiscard]] uint64_t flushed_ms(uint64_t tag) const;
  [[nodiscard]] bool is_flushed(const FileName& pack) const { return pack.epoch < flushed_ms(pack.tag); }
  // Whether files of so many bytes, objects and files fit the store.
  [[nodiscard]] bool fits(const Totals& totals) const;
  // The oldest pack goes first, so an object that is still in use is written again before its turn comes.
  [[nodiscard]] bool is_about_to_go(const File& pack) const;

  [[nodiscard]] Files& files() { return files_; }
  [[nodiscard]] uint64_t capacity() const { return capacity_; }
  [[nodiscard]] const Totals& totals() const { return totals_; }
  // Leaves out the files that are being deleted.
  [[nodiscard]] const Totals& staying() const { return staying_; }
  [[nodiscard]] uint64_t entries() const { return entries_; }
  // By the id of each data key.
  [[nodiscard]] const std::map<uint64_t, KeyUse>& keys_in_use() const { return keys_in_use_; }

  std::map<uint64_t, uint64_t> flushes;  // By a namespace's tag, the time of its last cluster flush.
  uint64_t listings = 0;                 // That have begun.

 private:
  Entry*& bucket_of(const ObjectId& id) { return buckets_[id[0] & (bucket_count_ - 1)]; }

  uint64_t capacity_, bucket_count_;
  LazyArray<Entry*> buckets_;  // They never grow, so that no request pays for a rehash.
  Files files_;
  Totals totals_, staying_;
  uint64_t entries_ = 0;
  std::map<uint64_t, KeyUse> keys_in_use_;
};

inline Catalog::Totals operator+(const Catalog::Totals& left, const Catalog::Totals& right) {
  return {left.files + right.files, left.objects + right.objects, left.bytes + right.bytes};
}

inline void count(Catalog::Totals& totals, const FileName& name, int64_t change) {
  totals = totals + Catalog::Totals{static_cast<uint64_t>(change), change * name.objects, change * name.bytes};
}

}  // namespace kvside::object_store

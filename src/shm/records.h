// The sidecar's side of the `records` file: its header, and tables that take memory as they grow.
#pragma once

#include <algorithm>
#include <span>

#include "base/fault.h"
#include "shm/files.h"
#include "shm/format.h"

namespace kvside {

// A header field that changes by one store: 40 bits of value, and 24 that check them.
uint64_t pack_count(uint64_t value);

// Hands out the numbers of free records, from 1.
template <class Record>
class Table {
 public:
  Table(const Fd& file, const Mapping& mapping, uint64_t offset, uint32_t capacity, uint64_t& packed_count,
        uint32_t count)
      : file_(file),
        offset_(offset),
        records_(mapping.at<Record>(offset), capacity),
        packed_count_(packed_count),
        count_(count),
        free_(capacity) {}

  Record& operator[](uint32_t number) { return records_[number]; }
  const Record& operator[](uint32_t number) const { return records_[number]; }
  [[nodiscard]] std::span<Record> all() const { return records_; }
  // Only the records below this have memory.
  [[nodiscard]] uint32_t count() const { return count_; }
  // The same, after the next take().
  [[nodiscard]] uint32_t next_count() const {
    return free_count_ != 0 ? count_ : std::min<size_t>(records_.size(), count_ + kGrowthBytes / sizeof(Record));
  }

  // Gives the first records their memory now, so that take() needs none for them. False if the file system is full.
  [[nodiscard]] bool reserve(size_t records) const {
    const size_t whole_steps = (records + kGrowthBytes / sizeof(Record)) * sizeof(Record);
    return back_file(file_, offset_, std::min(whole_steps, records_.size_bytes()));
  }

  // Returns 0 if the table, or its file system, is full.
  uint32_t take() {
    if (const uint32_t grown = next_count(); grown != count_) {
      if (fault("table.grow")) return 0;
      if (!back_file(file_, offset_ + count_ * sizeof(Record), (grown - count_) * sizeof(Record))) return 0;
      publish(packed_count_, pack_count(grown));
      fault("table.grown");
      for (uint32_t number = grown; number-- > std::max(count_, 1U);) free_[free_count_++] = number;
      count_ = grown;
    }
    return free_count_ == 0 ? 0 : free_[--free_count_];
  }

  // At start-up no record is known to be free: the table's owner gives back each that it does not keep.
  void give(uint32_t number) {
    publish(records_[number].state, State::kFree);
    free_[free_count_++] = number;
  }

 private:
  static constexpr size_t kGrowthBytes = size_t{16} << 10U;

  const Fd& file_;
  uint64_t offset_;
  std::span<Record> records_;
  uint64_t& packed_count_;
  uint32_t count_;
  LazyArray<uint32_t> free_;
  uint32_t free_count_ = 0;
};

class Records {
 public:
  struct Summary {
    uint64_t arena_id, arena_bytes;
    uint32_t namespace_count, hold_count, object_count, tenant_count;
  };

  // Writes the header of an empty cache.
  static void format(const Fd& file, uint64_t arena_id, uint64_t arena_bytes);
  // Changes nothing. Throws unless the header is whole and of this version.
  static Summary inspect(const Fd& file);
  // All zeros if the file is too short.
  static RunsRecord runs_of(const Fd& file);
  // Tells clients that still map the file to stop trusting it.
  static void disown(const Fd& file);

  // Adopts the file. The arena must have `capacity` bytes, and as many as the file says.
  Records(Fd file, uint64_t capacity, uint32_t max_objects, uint64_t incarnation);

  [[nodiscard]] uint64_t arena_id() const { return found_.arena_id; }
  // New objects lie below the capacity. The arena is longer only until a smaller --size has taken effect.
  [[nodiscard]] uint64_t capacity() const { return capacity_; }
  [[nodiscard]] uint64_t arena_bytes() const { return std::max(capacity_, found_.arena_bytes); }
  // Records the length that the next start finds. No object may lie past it.
  void shrink(uint64_t arena_bytes);
  [[nodiscard]] uint32_t max_objects() const { return max_objects_; }
  [[nodiscard]] uint64_t incarnation() const { return incarnation_; }
  [[nodiscard]] std::span<SessionRecord> sessions() const {
    return {mapping_.at<SessionRecord>(kSessionsOffset), kSessionsMax};
  }
  // Takes the memory for max_objects, and for the holds and namespaces that they usually come with, before another
  // program can fill the file system. If that fails, the tables grow while there is room.
  [[nodiscard]] bool reserve() const;
  [[nodiscard]] RunsRecord& runs() const { return *mapping_.at<RunsRecord>(kRunsOffset); }
  // The first call gives the ring its memory, or throws.
  [[nodiscard]] std::span<EventRecord> events() const;

 private:
  Fd file_;
  Summary found_;
  uint64_t capacity_;
  uint32_t max_objects_;
  uint64_t incarnation_;
  Mapping mapping_;
  RecordsHeader& header_;

 public:
  Table<NamespaceRecord> namespaces;
  Table<TenantRecord> tenants;
  Table<HoldRecord> holds;
  Table<ObjectRecord> objects;
  uint64_t damaged = 0;  // Records that start-up had to drop.
};

}  // namespace kvside

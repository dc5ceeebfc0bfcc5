#pragma once

#include "sidecar/loop/jobs.h"
#include "sidecar/object_store/janitor.h"

namespace kvside::object_store {

// Brings objects into the arena, by parallel ranged requests. It tells of them as the transfer engine does.
class Reader {
 public:
  struct Wanted {
    const Catalog::Entry* entry;
    char* into;
  };

  Reader(Context& context, Janitor& janitor, Jobs& jobs);

  // An object that is damaged lands with a wrong checksum, and is forgotten. The transfer breaks at the first object
  // whose request has failed.
  void read(uint64_t transfer, std::span<const Wanted> objects);
  // Nothing more is written once this returns. The job still hears of the end.
  void cancel(uint64_t transfer);

  [[nodiscard]] bool has_room() const;
  [[nodiscard]] const Channel& channel() const { return channel_; }

 private:
  class Range;
  struct Transfer {
    std::vector<std::optional<uint32_t>> checksums;
    size_t reported = 0, first_lost = SIZE_MAX;
    std::vector<uint64_t> requests;
  };

  std::vector<std::shared_ptr<Range>> ranges_of(std::span<const Wanted> objects) const;
  void finish(uint64_t transfer, const Range& range, kvs_status status);
  void report(uint64_t transfer);

  Context& context_;
  Janitor& janitor_;
  Jobs& jobs_;
  std::map<uint64_t, Transfer> transfers_;
  Channel channel_;
};

}  // namespace kvside::object_store

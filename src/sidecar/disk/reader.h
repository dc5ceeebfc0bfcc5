#pragma once

#include "sidecar/disk/catalog.h"
#include "sidecar/disk/counters.h"
#include "sidecar/loop/workers.h"
#include "ucx/wire.h"

namespace kvside::disk {

// Brings objects back into the arena. It tells of them as the transfer engine does, so a fetch treats it as one more
// peer.
class Reader {
 public:
  struct Wanted {
    const Catalog::Entry* entry;  // Null if the entry has gone.
    char* into;
    uint32_t checksum;
  };

  Reader(const SegmentFiles& folder, Catalog& catalog, Counters& counters, const Signal& news);

  // An object that cannot be read lands with a wrong checksum, and is forgotten.
  void read(uint64_t transfer, std::span<const Wanted> objects, Time now);
  // The transfer still ends with news, once it can write no more. Returns the position from which on no object will be
  // written or reported, or SIZE_MAX.
  size_t cancel(uint64_t transfer);
  std::vector<ucx::Landed> take_news(Time now);

  [[nodiscard]] const Workers& workers() const { return workers_; }

 private:
  struct Transfer {
    std::vector<std::optional<uint32_t>> checksums;
    size_t reported = 0, runs = 0;
    std::vector<size_t> starts;  // The first position of each run.
  };
  // Objects that lie close together in one segment, and so take one read.
  struct Run {
    struct Item {
      size_t position;  // In the transfer.
      uint32_t index;   // In the segment.
      uint32_t checksum;
    };

    uint64_t segment = 0;
    std::vector<Item> items;
    std::vector<Piece> pieces;
  };

  void post(uint64_t transfer, Run run, Time now);
  void finish(uint64_t transfer, const Run& run, std::span<const uint32_t> checksums);
  void note_news(uint64_t transfer);

  const SegmentFiles& folder_;
  Catalog& catalog_;
  Counters& counters_;
  const Signal& news_;
  std::map<uint64_t, Transfer> transfers_;
  std::set<uint64_t> changed_;
  Workers workers_;
};

}  // namespace kvside::disk

#pragma once

#include "payload/transfer.h"
#include "sidecar/disk/drive.h"

namespace kvside::disk {

// Brings objects back into the arena. It tells of them as the transfer engine does, so a fetch treats it as one more
// peer.
class Reader {
 public:
  struct Wanted {
    Drive* drive;
    const Catalog::Entry* entry;  // Null if the entry has gone.
    char* into;
    uint32_t checksum;
  };

  Reader(Counters& counters, const Signal& news) : counters_(counters), news_(news) {}

  // An object that cannot be read lands with a wrong checksum, and is forgotten.
  void read(uint64_t transfer, std::span<const Wanted> objects, Time now);
  // The transfer still ends with news, once it can write no more. Returns the positions of the objects that no
  // running read writes.
  std::vector<size_t> cancel(uint64_t transfer);
  // Call once the drives' readers have finished what they had done.
  std::vector<payload::Landed> take_news();

 private:
  // Objects that lie close together in one segment, and so take one read.
  struct Run {
    struct Item {
      size_t position;  // In the transfer.
      uint32_t index;   // In the segment.
      uint32_t checksum;
    };

    Drive* drive = nullptr;
    uint64_t segment = 0;
    size_t first = SIZE_MAX;  // The least of its positions.
    std::vector<Item> items;
    std::vector<Piece> pieces;
  };
  struct Transfer {
    std::vector<std::optional<uint32_t>> checksums;
    size_t reported = 0;
    std::list<Run> runs;  // Those that have not ended, in the order in which each drive begins them.
  };

  static std::vector<Run> runs_of(std::span<const Wanted> objects);
  void post(uint64_t transfer, Run run, Time now);
  void finish(uint64_t transfer, std::list<Run>::iterator run, std::span<const uint32_t> checksums);
  void note_news(uint64_t transfer);

  Counters& counters_;
  const Signal& news_;
  std::map<uint64_t, Transfer> transfers_;
  std::set<uint64_t> changed_;
};

}  // namespace kvside::disk

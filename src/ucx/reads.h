#pragma once

#include "ucx/gets.h"
#include "ucx/routes.h"

namespace kvside::ucx {

// The reading side of transfers. A read is reported as ended only when nothing can write to its ranges any more.
// Over TCP that is at once, since UCX never learns where the bytes go: each fragment is copied as it arrives.
class Reads {
 public:
  // `rdma` is null if there is none.
  Reads(Messenger& tcp, Worker* rdma, Routes& routes, std::span<char> arena);

  // `remote` names the process behind `door`. Its reads share one route.
  void start(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request, std::vector<Range> ranges,
             ReadOptions options);
  void cancel(uint64_t transfer);

  // Moves RDMA reads on, and returns whether there was anything to do.
  bool pump();
  // Ends reads whose route has failed or stalled, and appends the news that is due. Returns when to call again.
  Time report(Time now, std::vector<Landed>& news);

 private:
  struct Read {
    std::shared_ptr<Landing> landing;
    uint64_t remote = 0, channel = 0;
    bool is_waiting = false;  // The read waits for a first byte, which may take any time.
  };

  void take_places(const PlacesHeader& header, std::string_view places, uint64_t channel);
  void note_progress(Read& read);

  Messenger& tcp_;
  Routes& routes_;
  std::span<char> arena_;
  std::optional<Gets> gets_;
  std::map<uint64_t, Read> reads_;
  bool has_ended_ = false;
  Time next_report_;
};

}  // namespace kvside::ucx

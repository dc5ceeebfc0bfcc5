#include "sidecar/disk/reader.h"

#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

// Enough reads at a time to keep a fast device busy while some of the threads copy.
constexpr size_t kReaders = 8;
constexpr uint64_t kRunBytesMax = uint64_t{1} << 20U, kRunGapBytesMax = uint64_t{16} << 10U;

}  // namespace

Reader::Reader(const SegmentFiles& folder, Catalog& catalog, Counters& counters, const Signal& news)
    : folder_(folder),
      catalog_(catalog),
      counters_(counters),
      news_(news),
      workers_(kReaders, news, Workers::Buffers::kForDirectIo) {}

void Reader::read(uint64_t transfer, std::span<const Wanted> objects, Time now) {
  transfers_[transfer].checksums.resize(objects.size());
  Run run;
  for (size_t position = 0; position < objects.size(); ++position) {
    const auto& [entry, into, checksum] = objects[position];
    if (entry == nullptr) {
      transfers_[transfer].checksums[position] = ~checksum;
      note_news(transfer);
      continue;
    }
    const Piece piece{into, entry->record.offset, entry->record.size};
    if (!run.pieces.empty()) {
      const uint64_t gap = piece.offset - (run.pieces.back().offset + run.pieces.back().size);
      const uint64_t span = piece.offset + piece.size - run.pieces.front().offset;
      if (entry->segment != run.segment || gap > kRunGapBytesMax || span > kRunBytesMax) {
        post(transfer, std::exchange(run, {}), now);
      }
    }
    run.segment = entry->segment;
    run.items.push_back({position, entry->index, checksum});
    run.pieces.push_back(piece);
  }
  if (!run.pieces.empty()) post(transfer, std::move(run), now);
}

void Reader::post(uint64_t transfer, Run run, Time now) {
  Transfer& state = transfers_.at(transfer);
  ++state.runs;
  state.starts.push_back(run.items.front().position);
  const auto work = [this, transfer, shared = std::make_shared<const Run>(std::move(run))](std::span<char> buffer) {
    return [this, transfer, shared, checksums = folder_.read(shared->segment, shared->pieces, buffer)] {
      finish(transfer, *shared, checksums);
    };
  };
  workers_.post(transfer, work, now);
}

void Reader::finish(uint64_t transfer, const Run& run, std::span<const uint32_t> checksums) {
  Transfer& state = transfers_.at(transfer);
  --state.runs;
  changed_.insert(transfer);
  for (size_t i = 0; i < run.items.size(); ++i) {
    const Run::Item& item = run.items[i];
    state.checksums[item.position] = i < checksums.size() ? checksums[i] : ~item.checksum;
    if (state.checksums[item.position] == item.checksum) {
      counters_.bytes_read += run.pieces[i].size;
    } else if (Catalog::Entry* entry = catalog_.at(run.segment, item.index)) {
      catalog_.forget(*entry);
      if (std::has_single_bit(++counters_.damaged)) {
        log(Level::kWarning, "an object in {:?} is unreadable or fails its checksum; that makes {} so far",
            folder_.path().native(), counters_.damaged);
      }
    }
  }
}

size_t Reader::cancel(uint64_t transfer) {
  const auto found = transfers_.find(transfer);
  if (found == transfers_.end()) return SIZE_MAX;
  Transfer& state = found->second;
  // Runs begin in order, so these are the last.
  const size_t dropped = workers_.cancel(transfer);
  state.runs -= dropped;
  note_news(transfer);
  return dropped != 0 ? state.starts[state.starts.size() - dropped] : SIZE_MAX;
}

void Reader::note_news(uint64_t transfer) {
  changed_.insert(transfer);
  news_.raise();
}

std::vector<ucx::Landed> Reader::take_news(Time now) {
  workers_.finish(now);
  std::vector<ucx::Landed> all;
  for (const uint64_t transfer : std::exchange(changed_, {})) {
    auto& [checksums, reported, runs, starts] = transfers_.at(transfer);
    ucx::Landed& news = all.emplace_back(ucx::Landed{.transfer = transfer});
    for (; reported < checksums.size() && checksums[reported]; ++reported)
      news.checksums.push_back(*checksums[reported]);
    if (runs != 0) continue;
    news.state = reported == checksums.size() ? ucx::Landed::State::kDone : ucx::Landed::State::kRefused;
    transfers_.erase(transfer);
  }
  return all;
}

}  // namespace kvside::disk

#include "sidecar/disk/reader.h"

#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

constexpr uint64_t kRunBytesMax = uint64_t{1} << 20U, kRunGapBytesMax = uint64_t{16} << 10U;

}  // namespace

// The ranks of a prefix are asked for key by key, but each rank has written its own objects together. So runs follow
// the files, and those that the start of the prefix needs come first.
std::vector<Reader::Run> Reader::runs_of(std::span<const Wanted> objects) {
  std::vector<size_t> positions;
  for (size_t position = 0; position < objects.size(); ++position) {
    if (objects[position].entry != nullptr) positions.push_back(position);
  }
  std::ranges::sort(positions, {}, [&](size_t position) {
    const Wanted& object = objects[position];
    return std::tuple(object.drive, object.entry->segment, object.entry->index);
  });
  std::vector<Run> runs;
  for (const size_t position : positions) {
    const Wanted& object = objects[position];
    const Piece piece{object.into, object.entry->record.offset, object.entry->record.size};
    const auto continues = [&](const Run& run) {
      const uint64_t gap = piece.offset - (run.pieces.back().offset + run.pieces.back().size);
      const uint64_t span = piece.offset + piece.size - run.pieces.front().offset;
      return object.drive == run.drive && object.entry->segment == run.segment && gap <= kRunGapBytesMax &&
             span <= kRunBytesMax;
    };
    if (runs.empty() || !continues(runs.back())) runs.push_back({object.drive, object.entry->segment});
    Run& run = runs.back();
    run.first = std::min(run.first, position);
    run.items.push_back({position, object.entry->index, object.checksum});
    run.pieces.push_back(piece);
  }
  std::ranges::sort(runs, {}, &Run::first);
  return runs;
}

void Reader::read(uint64_t transfer, std::span<const Wanted> objects, Time now) {
  transfers_[transfer].checksums.resize(objects.size());
  for (size_t position = 0; position < objects.size(); ++position) {
    if (objects[position].entry != nullptr) continue;
    transfers_[transfer].checksums[position] = ~objects[position].checksum;
    note_news(transfer);
  }
  for (Run& run : runs_of(objects)) post(transfer, std::move(run), now);
}

void Reader::post(uint64_t transfer, Run run, Time now) {
  std::list<Run>& runs = transfers_.at(transfer).runs;
  const auto posted = runs.insert(runs.end(), std::move(run));
  const auto work = [this, transfer, posted](std::span<char> buffer) {
    const SegmentFiles& files = posted->drive->folder.files;
    return [this, transfer, posted, checksums = files.read(posted->segment, posted->pieces, buffer)] {
      finish(transfer, posted, checksums);
    };
  };
  posted->drive->readers.post(transfer, work, now);
}

void Reader::finish(uint64_t transfer, std::list<Run>::iterator run, std::span<const uint32_t> checksums) {
  Transfer& state = transfers_.at(transfer);
  changed_.insert(transfer);
  for (size_t i = 0; i < run->items.size(); ++i) {
    const Run::Item& item = run->items[i];
    state.checksums[item.position] = i < checksums.size() ? checksums[i] : ~item.checksum;
    if (state.checksums[item.position] == item.checksum) {
      counters_.bytes_read += run->pieces[i].size;
    } else if (Catalog::Entry* entry = run->drive->catalog.at(run->segment, item.index)) {
      run->drive->catalog.forget(*entry);
      if (std::has_single_bit(++counters_.damaged)) {
        log(Level::kWarning, "an object in {:?} is unreadable or fails its checksum; that makes {} so far",
            run->drive->folder.files.path().native(), counters_.damaged);
      }
    }
  }
  state.runs.erase(run);
}

std::vector<size_t> Reader::cancel(uint64_t transfer) {
  const auto found = transfers_.find(transfer);
  if (found == transfers_.end()) return {};
  std::list<Run>& runs = found->second.runs;
  std::map<Drive*, size_t> dropped;
  std::vector<bool> is_written(found->second.checksums.size());
  // A drive's runs begin in order, so those that it drops are its last.
  for (auto run = runs.end(); run != runs.begin();) {
    const auto [count, is_first] = dropped.try_emplace((--run)->drive);
    if (is_first) count->second = run->drive->readers.cancel(transfer);
    if (count->second != 0) {
      --count->second;
      run = runs.erase(run);
    } else {
      for (const Run::Item& item : run->items) is_written[item.position] = true;
    }
  }
  note_news(transfer);
  std::vector<size_t> positions;
  for (size_t position = 0; position < is_written.size(); ++position) {
    if (!is_written[position]) positions.push_back(position);
  }
  return positions;
}

void Reader::note_news(uint64_t transfer) {
  changed_.insert(transfer);
  news_.raise();
}

std::vector<payload::Landed> Reader::take_news() {
  std::vector<payload::Landed> all;
  for (const uint64_t transfer : std::exchange(changed_, {})) {
    auto& [checksums, reported, runs] = transfers_.at(transfer);
    payload::Landed& news = all.emplace_back(payload::Landed{.transfer = transfer});
    for (; reported < checksums.size() && checksums[reported]; ++reported)
      news.checksums.push_back(*checksums[reported]);
    if (!runs.empty()) continue;
    news.state = reported == checksums.size() ? payload::Landed::State::kDone : payload::Landed::State::kRefused;
    transfers_.erase(transfer);
  }
  return all;
}

}  // namespace kvside::disk

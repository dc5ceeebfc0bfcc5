#include "sidecar/disk/drive.h"

#include "base/size.h"
#include "sidecar/loop/log.h"

namespace kvside::disk {
namespace {

// An entry takes about 170 bytes of memory.
constexpr uint64_t kEntriesMax = uint64_t{1} << 24U;
// Enough reads at a time to keep a fast device busy while some of the threads copy.
constexpr size_t kReaders = 8;
// A drive counts as stalled when no read has ended for the first, and as failed when nothing has for the second.
constexpr Millis kReadStall{2000}, kFailureStall{30'000};

WriteBudget budget_of(const SegmentFiles& files, const Config& config) {
  return {config.disk_writes != 0 ? config.disk_writes : files.bytes_survived_a_day(),
          WriteBudget::kFile.read(files.path(), config.wipe), Clock::now()};
}

}  // namespace

Drive::Drive(const Writer::Shared& shared, Folders::Folder& own_folder, const Config& config)
    : folder(own_folder),
      catalog(shared.store.namespaces, std::min(config.disk_size / kBlockBytes, kEntriesMax)),
      damaged_at_start(catalog.load(folder.files)),
      readers(kReaders, shared.news, Workers::Buffers::kForDirectIo),
      writer(shared, folder.files, config.disk_size, catalog, budget_of(folder.files, config)) {
  const std::string& path = folder.files.path().native();
  if (damaged_at_start != 0) {
    log(Level::kWarning, "dropped {} records in {:?} that were torn or failed their seal", damaged_at_start, path);
  }
  log(Level::kInfo, "the disk tier in {:?} has {} objects, {} of {} used, and may write {} a day", path,
      catalog.objects(), format_size(catalog.bytes()), format_size(config.disk_size),
      format_size(writer.budget().bytes_a_day()));
}

bool Drive::can_read(Time now) const { return !is_lost && readers.stalled_for(now) <= kReadStall; }

Clock::duration Drive::stalled_for(Time now) {
  if (const uint64_t steps = folder.files.steps(); std::exchange(steps_, steps) != steps) last_step_ = now;
  return std::max(readers.stalled_for(now), std::min(writer.workers().stalled_for(now), now - last_step_));
}

std::optional<std::string> Drive::failure(Time now) {
  if (is_drive_failure(writer.last_error())) return writer.last_error().message();
  // After a pause of the whole process, the drive needs a moment to show that it answers.
  const bool is_stalled = stalled_for(now) > kFailureStall;
  suspect_since_ = is_stalled ? std::min(suspect_since_, now) : Time::max();
  if (is_stalled && now - suspect_since_ > kReadStall) return "it has stopped answering";
  return std::nullopt;
}

}  // namespace kvside::disk

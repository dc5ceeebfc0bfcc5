#include "sidecar/object_store/reader.h"

#include <numeric>

#include "base/checksum.h"

namespace kvside::object_store {
namespace {

// S3 gives one connection about 90 MB/s, after some tens of milliseconds. So a gap is cheaper to read than to skip.
constexpr size_t kReaderThreads = 32, kRangesWaitingMax = 4096;
constexpr uint64_t kRangeBytes = uint64_t{16} << 20U, kGapBytesMax = uint64_t{512} << 10U;
constexpr Millis kReaderPatience{2000};

}  // namespace

// Objects that lie close together in one pack, and so take one request.
class Reader::Range {
 public:
  struct Item {
    size_t position;  // In the transfer.
    size_t index;     // In the pack.
    uint64_t offset;
    IndexRecord record;
    char* into;
    uint32_t checksum = 0;  // Of what has come.
  };

  Range(const FileName& pack, Key key) : name(pack.text()), key_(std::move(key)), key_id_(pack.key) {}

  [[nodiscard]] uint64_t start() const { return items.front().offset; }
  [[nodiscard]] uint64_t end() const { return end_of(items.back()); }

  void fetch(Bucket& bucket, Tether& tether) {
    if (key_id_ != 0) cipher_.emplace(key_, name, Cipher::Way::kDecrypt);
    offset_ = start();
    tether.advance([&] { take(""); });
    if (end() != start())
      bucket.get(
          name, start(), end() - start(), [&](std::string_view bytes) { take(bytes); }, tether);
  }

  std::string name;
  std::vector<Item> items;
  size_t first_position = SIZE_MAX;
  size_t landed = 0;  // The leading items that are whole.

 private:
  [[nodiscard]] uint64_t end_of(const Item& item) const {
    return item.offset + stored_bytes(item.record.size, key_id_);
  }

  void take(std::string_view bytes) {
    const auto up_to = [&](uint64_t limit) {
      const std::string_view part = bytes.substr(0, limit - std::min(limit, offset_));
      bytes.remove_prefix(part.size());
      offset_ += part.size();
      return part;
    };
    for (; landed < items.size(); ++landed) {
      Item& item = items[landed];
      const uint64_t tag_offset = item.offset + item.record.size;
      up_to(item.offset);
      if (cipher_ && offset_ == item.offset) cipher_->begin(item.index);
      if (const std::string_view part = up_to(tag_offset); !part.empty()) {
        char* const to = item.into + (offset_ - part.size() - item.offset);
        if (cipher_) cipher_->apply(part, to);
        item.checksum = cipher_ ? checksum(to, part.size(), item.checksum)
                                : copy_and_checksum(to, part.data(), part.size(), item.checksum);
      }
      if (const std::string_view part = up_to(end_of(item)); !part.empty())
        part.copy(&tag_[offset_ - part.size() - tag_offset], part.size());
      if (offset_ < end_of(item)) return;
      if (cipher_ && !cipher_->has_tag(tag_)) item.checksum = ~item.record.checksum;
    }
  }

  Key key_;
  uint64_t key_id_, offset_ = 0;
  std::optional<Cipher> cipher_;
  Cipher::Tag tag_{};
};

Reader::Reader(Context& context, Janitor& janitor, Jobs& jobs)
    : context_(context),
      janitor_(janitor),
      jobs_(jobs),
      channel_(context.reactor, context.bucket, kReaderThreads, kReaderPatience) {}

bool Reader::has_room() const { return channel_.pending() < kRangesWaitingMax; }

// The start of a prefix comes first.
std::vector<std::shared_ptr<Reader::Range>> Reader::ranges_of(std::span<const Wanted> objects) const {
  std::vector<size_t> order(objects.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t position) { return objects[position].entry; });
  std::vector<std::shared_ptr<Range>> ranges;
  const Catalog::File* last_pack = nullptr;
  for (const size_t position : order) {
    const Catalog::Entry& entry = *objects[position].entry;
    const Catalog::File& pack = *entry.pack;
    const bool joins = std::exchange(last_pack, &pack) == &pack && entry.offset >= ranges.back()->end() &&
                       entry.offset - ranges.back()->end() <= kGapBytesMax &&
                       entry.offset + entry.record.size - ranges.back()->start() <= kRangeBytes;
    if (!joins) ranges.push_back(std::make_shared<Range>(pack.name, *context_.keyring.key_of(pack.name)));
    Range& range = *ranges.back();
    range.items.push_back({position, static_cast<size_t>(&entry - pack.entries.data()), entry.offset, entry.record,
                           objects[position].into});
    range.first_position = std::min(range.first_position, position);
  }
  std::ranges::sort(ranges, {}, &Range::first_position);
  return ranges;
}

void Reader::read(uint64_t transfer, std::span<const Wanted> objects) {
  Transfer& state = transfers_[transfer];
  state.checksums.resize(objects.size());
  for (const std::shared_ptr<Range>& range : ranges_of(objects)) {
    state.requests.push_back(
        channel_.post([range](Bucket& bucket, Tether& tether) { range->fetch(bucket, tether); },
                      [this, transfer, range](kvs_status status) { finish(transfer, *range, status); }));
  }
}

void Reader::finish(uint64_t transfer, const Range& range, kvs_status status) {
  Transfer& state = transfers_.at(transfer);
  Catalog::File* const pack = context_.catalog.file(range.name);
  for (const Range::Item& item : std::span(range.items).first(range.landed)) {
    state.checksums[item.position] = item.checksum;
    context_.counters.bytes_read += item.record.size;
    if (item.checksum == item.record.checksum) continue;
    ++context_.counters.damaged;
    log(Level::kWarning, "an object in {} of the object store fails its check", range.name);
    if (pack != nullptr && item.index < pack->entries.size()) context_.catalog.forget(pack->entries[item.index]);
  }
  for (const Range::Item& item : std::span(range.items).subspan(range.landed))
    state.first_lost = std::min(state.first_lost, item.position);
  if (status == KVS_NOT_FOUND) context_.catalog.erase(range.name);
  if (status == KVS_CORRUPT && pack != nullptr) janitor_.discard_damaged(*pack);
  report(transfer);
}

void Reader::cancel(uint64_t transfer) {
  const auto found = transfers_.find(transfer);
  if (found == transfers_.end()) return;
  found->second.first_lost = found->second.reported;
  report(transfer);
}

void Reader::report(uint64_t transfer) {
  Transfer& state = transfers_.at(transfer);
  payload::Landed news{.transfer = transfer};
  for (; state.reported < state.checksums.size() && state.checksums[state.reported]; ++state.reported)
    news.checksums.push_back(state.checksums[state.reported].value_or(0));
  if (state.reported == std::min(state.first_lost, state.checksums.size())) {
    news.state = state.reported == state.first_lost ? payload::Landed::State::kBroken : payload::Landed::State::kDone;
    for (const uint64_t request : state.requests) channel_.cancel(request);
    transfers_.erase(transfer);
  } else if (news.checksums.empty()) {
    return;
  }
  jobs_.deliver(transfer, [news = std::move(news)](Job& job) { job.landed(news, Clock::now()); });
}

}  // namespace kvside::object_store

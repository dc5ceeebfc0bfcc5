#include "ucx/serves.h"

#include <utility>

#include "base/fault.h"

namespace kvside::ucx {
namespace {

// The kernel's socket buffer is the real pipeline; this only keeps it fed.
constexpr unsigned kSendsInFlight = 2;
constexpr size_t kServesPerChannelMax = 4096;
// A range below this is copied together with its neighbours, which costs less than a message of its own.
constexpr uint64_t kPackBelowBytes = 128U << 10U;

}  // namespace

Serves::Serves(Worker& worker, std::span<const char> arena) : worker_(worker), arena_(arena) {
  worker.receive(kAskMessage, [this](std::string_view header_bytes, std::string_view ticket, ucp_ep_h from) {
    const auto header = read_header<AskHeader>(header_bytes);
    const uint64_t channel = worker_.channel_of(from);
    if (header && channel != 0 && ticket.size() <= kTicketBytesMax) {
      asked.push_back({channel, header->transfer, std::string(ticket)});
    }
  });
}

void Serves::start(const Asked& ask, uint64_t tag, std::vector<Range> ranges) {
  std::list<Serve>& serves = channels_[ask.channel];
  if (serves.size() >= kServesPerChannelMax) return refuse(ask.channel, ask.transfer);
  serves.push_back({.tag = tag, .transfer = ask.transfer, .ranges = std::move(ranges)});
}

void Serves::refuse(uint64_t channel, uint64_t transfer) {
  worker_.send(channel, kFragmentMessage, FragmentHeader{transfer, FragmentHeader::kRefused}, {});
}

void Serves::stop(uint64_t tag) {
  for (auto& entry : channels_) {
    entry.second.remove_if([&](const Serve& serve) {
      if (serve.tag == tag) refuse(entry.first, serve.transfer);
      return serve.tag == tag;
    });
  }
}

bool Serves::pump() {
  std::erase_if(channels_, [&](const auto& entry) { return entry.second.empty() || !worker_.is_open(entry.first); });
  bool sent = false;
  for (auto& [channel, serves] : channels_) {
    if (worker_.sends_in_flight(channel) >= kSendsInFlight) continue;
    Serve& serve = serves.front();
    if (serve.next < serve.ranges.size()) send_fragment(channel, serve);
    if (serve.next < serve.ranges.size()) {
      serves.splice(serves.end(), serves, serves.begin());
    } else {
      serves.pop_front();
    }
    sent = true;
  }
  return sent;
}

void Serves::send_fragment(uint64_t channel, Serve& serve) {
  const auto take = [&](uint64_t most) {
    Range& range = serve.ranges[serve.next];
    const std::string_view piece(arena_.data() + range.offset, std::min(range.size, most));
    range = {range.offset + piece.size(), range.size - piece.size()};
    if (range.size == 0) ++serve.next;
    serve.position += piece.size();
    return piece;
  };
  const auto next_is_small = [&] {
    return serve.next < serve.ranges.size() && serve.ranges[serve.next].size < kPackBelowBytes;
  };

  const FragmentHeader header{serve.transfer, serve.position};
  std::string_view in_place = take(kFragmentBytes);
  std::string packed;
  if (in_place.size() < kPackBelowBytes && next_is_small()) {
    packed.reserve(kFragmentBytes);
    packed = std::exchange(in_place, {});
    while (packed.size() < kFragmentBytes && next_is_small()) packed += take(kFragmentBytes - packed.size());
  }
  if (!fault("serve.fragment")) worker_.send(channel, kFragmentMessage, header, in_place, std::move(packed));
}

}  // namespace kvside::ucx

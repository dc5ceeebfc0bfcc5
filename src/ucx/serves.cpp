#include "ucx/serves.h"

#include <algorithm>
#include <utility>

#include "base/checksum.h"
#include "base/fault.h"
#include "protocol/cluster_key.h"

namespace kvside::ucx {
namespace {

// The kernel's socket buffer is the real pipeline; this only keeps it fed.
constexpr unsigned kSendsInFlight = 2;
// A streamed transfer has one for each layer.
constexpr size_t kServesPerChannelMax = 16384;
constexpr size_t kPlacesPerMessage = 4096;
// The owner must checksum what it confirms. One message names at most this many bytes, so that the reader's card can
// start meanwhile.
constexpr uint64_t kConfirmedBytesPerMessage = uint64_t{2} << 20U;
// If kPiecesMax ranges have less than this, copying them together costs less than a message of their own.
constexpr uint64_t kPackBelowBytes = 192U << 10U;
constexpr size_t kBuffersKept = 16;

// The processor cannot foresee where a scattered piece lies, so each is fetched while the one before is summed.
uint32_t checksum_of(const Pieces& pieces, uint32_t sum) {
  constexpr size_t kLine = 64, kFetchedAhead = 4096;
  for (size_t index = 0; index < pieces.size(); ++index) {
    const std::string_view next = index + 1 < pieces.size() ? pieces[index + 1].substr(0, kFetchedAhead) : "";
    for (size_t at = 0; at < next.size(); at += kLine) __builtin_prefetch(&next[at], 0, 2);
    sum = checksum(pieces[index].data(), pieces[index].size(), sum);
  }
  return sum;
}

}  // namespace

Serves::Serves(Messenger& messenger, std::span<const char> arena, Key key, bool demands_rdma,
               std::vector<std::string>& warnings)
    : messenger_(messenger), arena_(arena), key_(std::move(key)), demands_rdma_(demands_rdma), warnings_(warnings) {
  messenger.receive(kGreetingMessage, [this](std::string_view header, std::string_view secret, uint64_t channel) {
    if (read_header<GreetingHeader>(header) && lets_in(channel, secret)) {
      messenger_.send(channel, kKeyMessage, key_.header, key_.data);
    }
  });
  messenger.receive(kAskMessage, [this](std::string_view header, std::string_view data, uint64_t channel) {
    if (const auto ask = read_header<AskHeader>(header)) take_ask(*ask, data, channel);
  });
  messenger.receive(kFinishedMessage, [this](std::string_view header, std::string_view /*data*/, uint64_t channel) {
    if (const auto finished = read_header<FinishedHeader>(header)) take_finished(finished->transfer, channel);
  });
}

void Serves::admit(std::vector<std::string> secrets) {
  secrets_ = std::move(secrets);
  for (const auto& [channel, secret] : admitted_) {
    if (!is_secret(secret)) messenger_.close(channel);
  }
}

bool Serves::is_secret(std::string_view shown) const {
  return std::ranges::any_of(secrets_, [&](const std::string& secret) { return is_same_secret(secret, shown); });
}

bool Serves::lets_in(uint64_t channel, std::string_view secret) {
  if (channel == 0) return false;
  if (secrets_.empty()) return true;
  if (!is_secret(secret)) {
    turned_away_.insert(channel);
    return false;
  }
  if (admitted_.try_emplace(channel, secret).second) {
    std::erase_if(admitted_, [&](const auto& entry) { return !messenger_.is_open(entry.first); });
  }
  return true;
}

void Serves::take_ask(const AskHeader& header, std::string_view data, uint64_t channel) {
  const std::string_view secret = data.substr(0, header.secret_bytes), read_request = data.substr(secret.size());
  if (!lets_in(channel, secret) || read_request.size() > kReadRequestBytesMax) return;
  const bool is_one_sided = (header.flags & AskHeader::kOneSided) != 0;
  if (is_one_sided ? !key_.data.empty() : !demands_rdma_) {
    return asked.push_back({channel, header.transfer, std::string(read_request), header.bytes,
                            (header.flags & AskHeader::kConfirm) != 0, is_one_sided});
  }
  if (demands_rdma_ && std::exchange(last_warned_, channel) != channel) {
    warnings_.emplace_back("refused a peer that reads over TCP, since this sidecar has --transport rdma");
  }
  refuse(channel, header.transfer);
}

void Serves::take_finished(uint64_t transfer, uint64_t channel) {
  const auto open = channels_.find(channel);
  if (open == channels_.end()) return;
  std::list<Serve>& lent = open->second.lent;
  const auto serve = std::ranges::find(lent, transfer, &Serve::transfer);
  if (serve != lent.end()) open->second.left.splice(open->second.left.end(), lent, serve);
}

size_t Serves::Channel::unsent_ranges() const {
  size_t count = 0;
  for (const std::list<Serve>* serves : {&queued, &sending}) {
    for (const Serve& serve : *serves) count += serve.ranges.capacity();
  }
  return count;
}

void Serves::start(const Asked& ask, uint64_t tag, std::vector<Range> ranges) {
  Channel& channel = channels_[ask.channel];
  if (channel.size() >= kServesPerChannelMax || total_bytes(ranges) != ask.bytes ||
      (channel.unsent_ranges() + ranges.capacity()) * sizeof(Range) > kRangeBytesPerChannelMax) {
    return refuse(ask.channel, ask.transfer);
  }
  const bool is_behind = std::ranges::find(channel.sending, tag, &Serve::tag) != channel.sending.end();
  (is_behind ? channel.queued : channel.sending)
      .push_back({tag, ask.transfer, ask.bytes, ask.wants_confirmation, ask.is_one_sided, std::move(ranges)});
}

void Serves::refuse(uint64_t channel, uint64_t transfer) {
  messenger_.send(channel, kFragmentMessage, FragmentHeader{transfer, FragmentHeader::kRefused});
}

void Serves::stop(uint64_t tag) {
  for (auto& entry : channels_) {
    Channel& channel = entry.second;
    for (std::list<Serve>* serves :
         {&channel.left, &channel.lent, &channel.leaving, &channel.sending, &channel.queued}) {
      serves->remove_if([&](const Serve& serve) {
        if (serve.tag == tag) refuse(entry.first, serve.transfer);
        return serve.tag == tag;
      });
    }
  }
}

bool Serves::pump() {
  strangers += turned_away_.size();
  for (const uint64_t channel : std::exchange(turned_away_, {})) messenger_.close(channel);
  std::erase_if(channels_,
                [&](const auto& entry) { return entry.second.size() == 0 || !messenger_.is_open(entry.first); });
  bool active = false;
  for (auto& [id, channel] : channels_) {
    if (!channel.sending.empty() && messenger_.sends_in_flight(id) < kSendsInFlight) {
      take_turn(id, channel);
      active = true;
    }
    while (!channel.leaving.empty() && *channel.leaving.front().sends == 0) {
      channel.left.splice(channel.left.end(), channel.leaving, channel.leaving.begin());
      active = true;
    }
  }
  return active;
}

void Serves::confirm() {
  for (auto& [id, channel] : channels_) {
    for (const Serve& serve : std::exchange(channel.left, {})) {
      messenger_.send(id, kFragmentMessage, ConfirmationHeader{{serve.transfer, serve.size}, serve.checksum});
    }
  }
}

void Serves::take_turn(uint64_t id, Channel& channel) {
  std::list<Serve>& sending = channel.sending;
  Serve& serve = sending.front();
  if (serve.position < serve.size) serve.is_one_sided ? send_places(id, serve) : send_fragment(id, serve);
  if (serve.position < serve.size) return sending.splice(sending.end(), sending, sending.begin());

  const auto successor = std::ranges::find(channel.queued, serve.tag, &Serve::tag);
  if (successor != channel.queued.end()) sending.splice(sending.end(), channel.queued, successor);
  if (!serve.wants_confirmation) return sending.pop_front();
  serve.ranges = std::vector<Range>();
  std::list<Serve>& waiting = serve.is_one_sided && serve.size != 0 ? channel.lent : channel.leaving;
  waiting.splice(waiting.end(), sending, sending.begin());
}

Range Serves::Serve::take(uint64_t most) {
  // An empty fragment would be taken for the confirmation.
  while (ranges[next].size == 0) ++next;
  Range& range = ranges[next];
  const Range piece{range.offset, std::min(range.size, most)};
  range = {range.offset + piece.size, range.size - piece.size};
  if (range.size == 0) ++next;
  position += piece.size;
  return piece;
}

void Serves::send_places(uint64_t channel, Serve& serve) {
  const PlacesHeader header{serve.transfer, serve.position, serve.tag};
  const uint64_t end =
      serve.wants_confirmation ? std::min(serve.size, serve.position + kConfirmedBytesPerMessage) : serve.size;
  std::string places;
  for (size_t count = 0; count < kPlacesPerMessage && serve.position < end; ++count) {
    const uint64_t within = serve.position % kFragmentBytes;
    const Range place = serve.take(kFragmentBytes - within);
    if (serve.wants_confirmation) serve.checksum = checksum(&arena_[place.offset], place.size, serve.checksum);
    if (within == 0 && fault("serve.fragment")) break;
    places.append(reinterpret_cast<const char*>(&place), sizeof place);
  }
  if (!places.empty()) messenger_.send(channel, kPlacesMessage, header, std::move(places));
}

void Serves::send_fragment(uint64_t channel, Serve& serve) {
  const FragmentHeader header{serve.transfer, serve.position};
  const uint64_t end = std::min(serve.size, serve.position + kFragmentBytes);
  Pieces data;
  while (serve.position < end && (data.size() != kPiecesMax || serve.position - header.position < kPackBelowBytes)) {
    const Range piece = serve.take(end - serve.position);
    data.emplace_back(&arena_[piece.offset], piece.size);
  }
  if (serve.wants_confirmation) serve.checksum = checksum_of(data, serve.checksum);
  Guard guard;
  if (data.size() > kPiecesMax) {
    const std::shared_ptr<Buffer> packed = spare_buffer();
    char* next = packed->data();
    for (const std::string_view piece : data) next += piece.copy(next, piece.size());
    data = {std::string_view(packed->data(), next)};
    guard = packed;
  } else {
    ++*serve.sends;
    guard = Guard(nullptr, [sends = serve.sends](const void* /*none*/) { --*sends; });
  }
  if (!fault("serve.fragment")) messenger_.send(channel, kFragmentMessage, header, data, guard);
}

std::shared_ptr<Serves::Buffer> Serves::spare_buffer() {
  if (spare_buffers_->empty()) spare_buffers_->push_back(std::make_unique<Buffer>());
  Buffer* const buffer = spare_buffers_->back().release();
  spare_buffers_->pop_back();
  return {buffer, [spares = spare_buffers_](Buffer* used) {
            std::unique_ptr<Buffer> owned(used);
            if (spares->size() < kBuffersKept) spares->push_back(std::move(owned));
          }};
}

}  // namespace kvside::ucx

#include "payload/receiver.h"

namespace kvside::payload {
namespace {

constexpr size_t kAnswersPerStep = 256;
// In the middle of a fragment, the thread is not woken by every packet.
constexpr uint64_t kBytesPerWake = uint64_t{512} << 10U;

}  // namespace

Actor::Next Receiver::step() {
  try {
    const bool is_open = connection_.open();
    if (!route_->take_messages(stream_, is_open, unsent_)) throw Error(KVS_PEER_FAILED, "it stalled");
    if (!is_open) return kWhenWoken;
    for (size_t sent = 1; !unsent_.empty() && sent != 0; unsent_.erase(0, sent)) {
      iovec all{unsent_.data(), unsent_.size()};
      sent = connection_.send({&all, 1});
    }
    if (receive()) return kAtOnce;
    connection_.expect(std::min(missing_, kBytesPerWake));
    return missing_ != 0 ? Clock::now() + wake_interval_ : kWhenWoken;
  } catch (const Error& error) {
    route_->stream_lost(stream_, error.what());
    return std::nullopt;
  }
}

bool Receiver::receive() {
  for (size_t count = 0; count < kAnswersPerStep; ++count, inbox_.pop()) {
    const Header* header = inbox_.header(connection_);
    if (header == nullptr) return false;
    if (header->kind == Header::kBytes) return receive_fragment(*header);
    const std::string* data = inbox_.data(connection_, kFragmentBytesMax * sizeof(Range));
    if (data == nullptr) return false;
    route_->take_answer(stream_, *header, *data);
  }
  return true;
}

bool Receiver::receive_fragment(const Header& header) {
  const Landing* landing = route_->begin_writing(stream_, header, is_unwanted_);
  is_unwanted_ = landing == nullptr;
  if (landing != nullptr && received_ == 0) into_ = landing->slices_of({header.position, header.size});
  const uint64_t before = received_;
  while (received_ < header.data_bytes) {
    thread_local std::array<char, size_t{64} << 10U> dropped;
    iovec nowhere{dropped.data(), std::min<uint64_t>(dropped.size(), header.data_bytes - received_)};
    const size_t size = connection_.receive(landing != nullptr ? into_.rest() : std::span(&nowhere, 1));
    if (size == 0) {
      missing_ = header.data_bytes - received_;
      route_->end_writing(stream_, header, received_ != before, std::nullopt);
      return false;
    }
    if (landing != nullptr) {
      into_.consume(size);
      landing->sum({header.position + received_, size}, sums_);
    }
    received_ += size;
  }
  route_->end_writing(stream_, header, true, landing != nullptr ? std::optional(sums_) : std::nullopt);
  sums_.clear();
  received_ = missing_ = 0;
  is_unwanted_ = false;
  inbox_.pop();
  return true;
}

}  // namespace kvside::payload

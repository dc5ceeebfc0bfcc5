#include "ucx/tunnel.h"

#include <sys/epoll.h>

#include "protocol/cluster_key.h"

namespace kvside::ucx {
namespace {

// A message is two frames: this word, a byte for the message's id, and the header; and then the data.
constexpr std::string_view kTunnelWord = "transfer";
// A ROUTER can neither drop a connection nor tell that one has gone, but by a send. The proof is its first message.
constexpr unsigned kProofMessage = 128, kCloseMessage = 129, kProbeMessage = 130;
// Stands for the listener and the requests among the channels.
constexpr uint64_t kListening = 0;
constexpr int kFragmentsQueued = 8, kRequestsPassedOn = 8;

bool is_tunnelled(const Frames& frames, size_t envelope) {
  return frames.size() == envelope + 2 && frames[envelope].size() > kTunnelWord.size() &&
         frames[envelope].to_string_view().starts_with(kTunnelWord);
}

unsigned message_of(std::string_view head) { return static_cast<uint8_t>(head[kTunnelWord.size()]); }

}  // namespace

// The data of a message, until a thread of ZeroMQ has encrypted it.
struct Tunnel::Parcel {
  static void release(void* /*data*/, void* self) {
    const std::unique_ptr<Parcel> parcel(static_cast<Parcel*>(self));
    --*parcel->sends;
    parcel->has_sent->raise();
  }

  std::shared_ptr<std::atomic<unsigned>> sends;
  std::shared_ptr<Signal> has_sent;
  std::string data;
};

Tunnel::Tunnel(zmq::context_t& context, zmq::socket_t listener, const std::string& requests)
    : context_(context),
      listener_(std::move(listener)),
      requests_(context, zmq::socket_type::dealer),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) throw_errno("cannot create an epoll descriptor");
  listener_.set(zmq::sockopt::router_mandatory, true);
  requests_.set(zmq::sockopt::linger, 0);
  requests_.set(zmq::sockopt::sndhwm, kRequestsPassedOn);
  requests_.set(zmq::sockopt::rcvhwm, 0);
  requests_.connect(requests);
  for (const int fd : {listener_.get(zmq::sockopt::fd), requests_.get(zmq::sockopt::fd), has_sent_->fd()}) {
    watch(fd, kListening);
  }
}

void Tunnel::watch(int fd, uint64_t channel) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = channel}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw_errno("cannot watch a descriptor");
  ready_.insert(channel);
}

uint64_t Tunnel::connect(const Door& door) {
  const uint64_t id = ++last_channel_;
  const std::string host = door.address.is_ipv6() ? "[" + door.address.host() + "]" : door.address.host();
  const auto prepare = [&](zmq::socket_t& socket) {
    door.key->show_on(socket);
    socket.set(zmq::sockopt::rcvhwm, kFragmentsQueued);
    socket.set(zmq::sockopt::sndhwm, 0);
  };
  try {
    Channel& channel = channels_[id] = {.unproved = door.key};
    channel.dialer = std::make_unique<Dialer>(context_, zmq::socket_type::dealer,
                                              fmt::format("tcp://{}:{}", host, door.address.port()),
                                              Dialer::Redial::kNever, prepare);
    for (const int fd : channel.dialer->fds()) watch(fd, id);
  } catch (const std::exception&) {
    close(id);
  }
  return id;
}

void Tunnel::close(uint64_t channel) {
  const auto found = channels_.find(channel);
  if (found == channels_.end()) return;
  if (const auto& dialer = found->second.dialer) {
    for (const int fd : dialer->fds()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  } else if (callers_.erase(found->second.caller) != 0) {
    post(channel, kCloseMessage, "", {}, nullptr);
  }
  channels_.erase(found);
}

void Tunnel::post(uint64_t channel, unsigned message, std::string_view header, const Pieces& data,
                  const Guard& /*guard*/) {
  const auto found = channels_.find(channel);
  if (found == channels_.end()) return;
  const Channel& open = found->second;
  auto* const parcel = new Parcel{open.sends, has_sent_};
  ++*open.sends;
  size_t size = 0;
  for (const std::string_view piece : data) size += piece.size();
  parcel->data.reserve(size);
  for (const std::string_view piece : data) parcel->data += piece;

  Frames frames;
  if (!open.dialer) frames.emplace_back(open.caller);
  frames.emplace_back(std::string(kTunnelWord).append(1, static_cast<char>(message)).append(header));
  frames.emplace_back(parcel->data.data(), size, Parcel::release, parcel);
  if (!send_frames(open.dialer ? open.dialer->socket : listener_, frames)) failed_.push_back(channel);
  ready_.insert(open.dialer ? channel : kListening);
}

bool Tunnel::progress() {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  // NOLINTNEXTLINE(readability-redundant-casting): no reference can bind to a packed field.
  for (int i = 0; i < count; ++i) ready_.insert(uint64_t{events.at(i).data.u64});
  const bool active = !arm();
  for (const uint64_t id : std::exchange(ready_, {})) {
    const auto found = channels_.find(id);
    if (id == kListening ? serve_listener() : found != channels_.end() && serve_dialer(id, found->second)) {
      ready_.insert(id);
    }
  }
  for (const uint64_t channel : std::exchange(failed_, {})) close(channel);
  return active;
}

bool Tunnel::serve_listener() {
  has_sent_->clear();
  // As at any ROUTER, the reply to a caller that has gone, or reads nothing, is dropped.
  if (Frames reply = receive_frames(requests_); !reply.empty()) {
    reply.erase(reply.begin(), reply.begin() + 2);
    send_frames(listener_, reply);
  }
  const int events = requests_.get(zmq::sockopt::events);
  // The listener's descriptor stays readable until a call takes its news.
  if ((events & ZMQ_POLLOUT) == 0) (void)listener_.get(zmq::sockopt::events);
  Frames frames = (events & ZMQ_POLLOUT) != 0 ? receive_frames(listener_) : Frames();
  if (frames.empty()) return (events & ZMQ_POLLIN) != 0;
  if (!is_tunnelled(frames, 1)) {
    // A frame loses its properties when it is sent on.
    send_frame(requests_, host_of(frames.back()), true);
    send_frame(requests_, user_of(frames.back()), true);
    send_frames(requests_, frames);
  } else if (const uint64_t channel = channel_of(frames[0].to_string(), user_of(frames[1]))) {
    deliver(channel, frames[1].to_string_view(), frames[2].to_string_view());
  }
  return true;
}

// 0 if there is no room for another.
uint64_t Tunnel::channel_of(const std::string& caller, std::string_view proof) {
  if (const auto known = callers_.find(caller); known != callers_.end()) return known->second;
  if (callers_.size() >= kChannelsMax / 2) {
    for (const auto& [other, channel] : callers_) post(channel, kProbeMessage, "", {}, nullptr);
  }
  if (callers_.size() >= kChannelsMax) return 0;
  const uint64_t id = callers_[caller] = ++last_channel_;
  channels_[id].caller = caller;
  post(id, kProofMessage, "", {proof}, nullptr);
  return id;
}

bool Tunnel::serve_dialer(uint64_t id, Channel& channel) {
  const Frames frames = receive_frames(channel.dialer->socket);
  if (frames.empty()) {
    channel.dialer->update();
    if (channel.dialer->has_failed()) close(id);
    return false;
  }
  if (!is_tunnelled(frames, 0) || message_of(frames[0].to_string_view()) == kCloseMessage) {
    close(id);
  } else if (const auto key = std::exchange(channel.unproved, nullptr)) {
    if (!key->is_proved_by(frames[1].to_string_view())) close(id);
  } else {
    deliver(id, frames[0].to_string_view(), frames[1].to_string_view());
  }
  return true;
}

void Tunnel::deliver(uint64_t channel, std::string_view head, std::string_view data) {
  const auto receiver = receivers_.find(message_of(head));
  if (receiver != receivers_.end()) receiver->second(head.substr(kTunnelWord.size() + 1), data, channel);
}

}  // namespace kvside::ucx

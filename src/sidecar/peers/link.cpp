#include "sidecar/peers/link.h"

#include <fcntl.h>

#include "base/fault.h"
#include "net/socket_user.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

// The back-off after a refusal. A refusal comes back at once, so the pause only has to keep a flood of locks from each
// dialling again.
constexpr Millis kAfterRefusal{5};
// A key that was refused will be again, and each try costs both sides a handshake.
constexpr Millis kAfterDenial{1000};
// A hello can be lost for good. This outlasts the three seconds in which ARP gives up on a host.
constexpr Millis kProbeLife{4000};
// An attempt that takes longer than this to fail was not refused: the host is off, or its name server is.
constexpr Millis kRefusalLongest{100};
constexpr std::string_view kTooSlow = "it did not answer in time";
constexpr unsigned kRestDoublingsMax = 5;
constexpr unsigned kRepliesPerTurn = 32;

}  // namespace

Link::~Link() { hang_up(); }  // NOLINT(bugprone-exception-escape)

bool Link::wake(Time now) {
  if (state_ == State::kDown && now >= retry_at_) dial(State::kConnecting, now);
  return state_ == State::kConnecting || (state_ == State::kUp && now >= rest_until_);
}

bool Link::retry(Time now) {
  const bool was_due = std::exchange(retry_at_, now) <= now + kAfterRefusal;
  if (state_ == State::kSilent && now - dialed_ > kRefusalLongest) dial(State::kSilent, now);
  return was_due;
}

bool Link::send(Request request, Time now) {
  if (state_ != State::kUp) return false;
  request.session = shared_.incarnation;
  last_used = now;
  shared_.reactor.nudge(dialer_->socket.get(zmq::sockopt::fd));
  if (!dialer_->send(encode(request))) return false;
  if (awaited_++ == 0) shared_.listener.check_by(deadline_ = now + shared_.timeout);
  return true;
}

std::string Link::trouble() const {
  if (state_ == State::kSelf) return fmt::format("{} is this sidecar itself", address_.text());
  return fmt::format("peer {} is away: {}", address_.text(),
                     last_cause_.empty() ? "its transfers keep failing" : last_cause_);
}

// A peer can answer requests and yet never deliver, as behind a firewall. Each such failure doubles its rest.
void Link::transfer_broke(Time now) {
  if (broken_transfers_ != 0)
    rest_until_ = now + shared_.timeout * (1U << std::min(broken_transfers_, kRestDoublingsMax));
  ++broken_transfers_;
  dialer_->update();
  const std::string cause = shared_.engine.trouble(remote());
  lose(dialer_->has_failed() ? State::kDown : State::kSilent,
       fmt::format("a transfer over {} broke{}{}", shared_.engine.transport(), cause.empty() ? "" : ": ", cause), now);
}

void Link::tick(Time now) {
  if (now >= deadline()) lose(State::kSilent, kTooSlow, now);
}

// A name can take any time to resolve. ZeroMQ would do that on the thread that all links share, so it gets none.
void Link::dial(State state, Time now) {
  hang_up();
  state_ = state;
  deadline_ = now + (state == State::kSilent ? kProbeLife : shared_.timeout);
  shared_.listener.check_by(deadline_);
  if (resolver_) return;
  dialed_ = now;
  try {
    resolver_.emplace(shared_.reactor, Background::AtEnd::kAbandon).post([this, name = address_.host] {
      std::string host, trouble;
      try {
        host = SocketAddress(name, 0).host();
      } catch (const Error& error) {
        trouble = error.what();
      }
      return [this, host, trouble] {
        resolver_.reset();
        host.empty() ? fail(trouble, Clock::now()) : connect(host);
      };
    });
  } catch (const std::exception& error) {
    log(Level::kWarning, "cannot connect to peer {}: {}", address_.text(), error.what());
    state_ = State::kDown;
    retry_at_ = now + kProbeLife;
  }
}

void Link::connect(const std::string& host) {
  try {
    dialer_ = std::make_unique<Dialer>(shared_.context, zmq::socket_type::dealer,
                                       "tcp://" + Address{host, address_.port}.text(), Dialer::Redial::kNever,
                                       [&](zmq::socket_t& socket) {
                                         if (shared_.key) shared_.key->show_on(socket);
                                       });
  } catch (const std::exception& error) {
    return fail(error.what(), Clock::now());
  }
  for (const int fd : dialer_->fds()) shared_.reactor.watch(fd, [this] { return receive(); });
  // The hello keeps the deadline that dial() set.
  awaited_ = 1;
  (void)dialer_->send(encode(Request{.verb = "hello",
                                     .session = shared_.incarnation,
                                     .version = kProtocolVersion,
                                     .oldest_version = kOldestProtocolVersion,
                                     .transport = name_of(shared_.engine.settings().devices.transport)}));
}

// Locks try a peer again only where that costs them nothing.
void Link::fail(std::string_view cause, Time now) {
  const bool was_slow = state_ != State::kUp && now - dialed_ > kRefusalLongest;
  lose(was_slow ? State::kSilent : State::kDown, was_slow ? kTooSlow : cause, now);
}

void Link::fail_as_dialed(Time now) {
  const Dialer::Refusal refusal = dialer_->refusal();
  if (refusal == Dialer::Refusal::kNone) return fail("the connection was refused or closed", now);
  // Where only one side has a key, either may be the first to notice and hang up.
  const std::string cause = refusal == Dialer::Refusal::kDenied && shared_.key
                                ? "it does not admit the cluster key " + key()->fingerprint()
                                : fmt::format("the handshake failed; {}", shared_.key ? "does it lack --cluster-key?"
                                                                                      : "does it need --cluster-key?");
  if (refusal == Dialer::Refusal::kHungUp) return fail(cause, now);
  lose(State::kDown, cause, now);
  retry_at_ = now + kAfterDenial;
}

void Link::hang_up() {
  if (!dialer_) return;
  for (const int fd : dialer_->fds()) shared_.reactor.forget(fd);
  dialer_.reset();
  awaited_ = 0;
}

void Link::lose(State state, std::string_view cause, Time now) {
  if (std::exchange(last_cause_, cause) != cause) log(Level::kWarning, "peer {} is away: {}", address_.text(), cause);
  hang_up();
  state_ = State::kDown;
  retry_at_ = now + kAfterRefusal;
  if (state == State::kSilent) dial(state, now);
  shared_.listener.link_lost(*this, state == State::kSilent ? KVS_TIMEOUT : KVS_PEER_FAILED);
}

bool Link::receive() {
  const Time now = Clock::now();
  for (unsigned received = 0; received < kRepliesPerTurn && dialer_; ++received) {
    const std::optional<zmq::message_t> frame = dialer_->receive();
    if (!frame) {
      dialer_->update();
      if (dialer_->has_failed()) fail_as_dialed(now);
      return false;
    }
    try {
      Reply reply;
      decode(frame->to_string_view(), reply);
      if (awaited_-- == 0) throw Error(KVS_INVALID, "it sent a reply to no request");
      shared_.listener.check_by(deadline_ = now + shared_.timeout);
      role = parse_role(reply.role).value_or("");
      if (state_ != State::kUp) {
        if (shared_.engine.settings().calls_own_user) check_user(*frame);
        greeted(reply, zmq_msg_gets(frame->handle(), "Peer-Address"), now);
      } else if (reply.incarnation == incarnation_) {
        shared_.listener.link_replied(*this, reply);
      } else {
        throw Error(KVS_STALE, "another process answered");
      }
    } catch (const Error& error) {
      lose(State::kDown, error.what(), now);
      retry_at_ = now + kProbeLife;
    }
  }
  return dialer_ != nullptr;
}

// The descriptor is ZeroMQ's, which may have closed it and given its number to another connection.
void Link::check_user(const zmq::message_t& frame) const {
  const Fd socket(fcntl(zmq_msg_get(frame.handle(), ZMQ_SRCFD), F_DUPFD_CLOEXEC, 0));
  const SocketAddress other = SocketAddress::of_peer(socket.get());
  if (other.host() != host_of(frame) || other.port() != address_.port) throw Error(KVS_PEER_FAILED, "it has hung up");
  check_own_user(socket.get());
}

void Link::check_transport(const Reply& hello) const {
  const payload::Transport own = shared_.engine.settings().devices.transport;
  if (hello.transport.empty()) {
    throw Error(KVS_VERSION_MISMATCH, "it runs release 0.1.0, which cannot exchange bytes with {}; upgrade it",
                KVSIDE_VERSION);
  }
  if (!can_exchange(own, hello.transport)) {
    throw Error(KVS_PEER_FAILED, "it has --transport {} and this sidecar {}, which cannot exchange bytes",
                printable(hello.transport.substr(0, kVerbBytesShown)), name_of(own));
  }
}

void Link::greeted(const Reply& hello, const char* host, Time now) {
  if (hello.status != KVS_OK) throw Error(KVS_PEER_FAILED, "it refused: {}", printable(hello.error));
  if (hello.version < kOldestProtocolVersion || hello.version > kProtocolVersion) {
    throw Error(KVS_VERSION_MISMATCH, "it speaks protocol version {}, and this sidecar {} to {}", hello.version,
                kOldestProtocolVersion, kProtocolVersion);
  }
  if (shared_.key && !shared_.key->is_proved_by(hello.proof)) {
    throw Error(KVS_DENIED, "it did not show that it has the cluster key");
  }
  check_transport(hello);
  if (fault("link.hello") || host == nullptr || hello.ucx_port > UINT16_MAX ||
      hello.hosts.size() > payload::kCardsMax) {
    throw Error(KVS_PEER_FAILED, "its hello gives no place to read from");
  }
  const uint16_t port = hello.ucx_port != 0 ? hello.ucx_port : address_.port;
  payload::Door door{{host, port}};
  for (const kvs_bytes& further : hello.hosts) {
    if (const auto address = SocketAddress::numeric(std::string(as_view(further)), port))
      door.addresses.push_back(*address);
  }
  if (shared_.key) door.secret = {key()->fingerprint(), std::string(hello.secret)};
  door_ = std::move(door);
  software = printable(hello.software.substr(0, kVerbBytesShown));
  if (std::exchange(incarnation_, hello.incarnation) != hello.incarnation) {
    broken_transfers_ = 0;
    rest_until_ = now;
  }
  if (incarnation_ == shared_.incarnation) {
    hang_up();
    state_ = State::kSelf;
    return shared_.listener.link_lost(*this, KVS_OK);
  }
  state_ = State::kUp;
  last_cause_.clear();
  log(Level::kInfo, "peer {} is up", address_.text());
  shared_.listener.link_replied(*this, hello);
  shared_.listener.link_up(*this);
}

}  // namespace kvside

#include "net/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/sendfile.h>

#include <array>
#include <climits>

#include "net/socket_user.h"

namespace kvside {
namespace {

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// The kernel finds an idle connection whose link is dead within five seconds. A process that is paused still answers.
void tune(const Fd& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 3);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

size_t bytes_moved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && errno == EAGAIN) return 0;
  throw Error(KVS_PEER_FAILED, "{}",
              result == 0 ? "the connection was closed" : std::generic_category().message(errno));
}

msghdr message_of(std::span<iovec> slices) {
  return {.msg_iov = slices.data(), .msg_iovlen = std::min<size_t>(slices.size(), IOV_MAX)};
}

// `move` takes a part of one slice, and returns how much of that has moved.
template <class Move>
size_t move_each(std::span<iovec> slices, const Move& move) {
  size_t total = 0;
  for (const iovec& slice : slices) {
    for (std::span rest(static_cast<char*>(slice.iov_base), slice.iov_len); !rest.empty();) {
      const size_t moved = move(rest);
      if (moved == 0) return total;
      total += moved;
      rest = rest.subspan(moved);
    }
  }
  return total;
}

}  // namespace

void Slices::add(const char* data, size_t size) {
  if (size == 0) return;
  if (!empty() && static_cast<char*>(slices_.back().iov_base) + slices_.back().iov_len == data) {
    slices_.back().iov_len += size;
  } else {
    slices_.push_back({const_cast<char*>(data), size});
  }
}

void Slices::consume(size_t bytes) {
  for (; next_ < slices_.size() && bytes >= slices_[next_].iov_len; ++next_) bytes -= slices_[next_].iov_len;
  if (next_ == slices_.size()) {
    slices_.clear();
    next_ = 0;
  } else {
    slices_[next_] = {static_cast<char*>(slices_[next_].iov_base) + bytes, slices_[next_].iov_len - bytes};
  }
}

Connection::Connection(const NetworkPath& path, Security security, const Secret& secret)
    : socket_(socket(path.to.get()->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)),
      security_(security),
      secret_(std::make_shared<const Secret>(secret)) {
  if (!socket_) throw_errno("cannot make a socket");
  tune(socket_);
  // Keepalives stop while bytes are unacknowledged. A caller sends too little to fill a paused owner's window.
  set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, 5000);
  set_option(socket_, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  if (path.from && bind(fd(), path.from->with_port(0).get(), path.from->size()) != 0) {
    throw_errno("cannot call from {}", path.from->host());
  }
  if (connect(fd(), path.to.get(), path.to.size()) != 0 && errno != EINPROGRESS) throw_errno("cannot connect");
}

Connection::Connection(Fd accepted, Security security) : socket_(std::move(accepted)), security_(security) {
  tune(socket_);
}

bool Connection::pass_preamble() {
  const std::string_view rest = kStreamPreamble.substr(preamble_bytes_);
  if (rest.empty()) return true;
  std::array<char, kStreamPreamble.size()> bytes{};
  const size_t size = bytes_moved(secret_ ? ::send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL)
                                          : recv(fd(), bytes.data(), rest.size(), 0));
  if (!secret_ && !rest.starts_with({bytes.data(), size})) throw Error(KVS_DENIED, "it speaks another protocol");
  preamble_bytes_ += size;
  return size == rest.size();
}

bool Connection::open() {
  if (!is_open_ && pass_preamble()) {
    if (security_.tls != nullptr && !session_)
      session_ = std::make_unique<TlsSession>(*security_.tls, fd(), secret_, secret_ && is_encrypted());
    is_open_ = !session_ || session_->shake_hands();
  }
  if (is_open_ && session_ && session_->is_withdrawn()) throw Error(KVS_DENIED, "its cluster key has been withdrawn");
  return is_open_;
}

size_t Connection::receive(std::span<iovec> into) {
  if (is_encrypted()) return move_each(into, [&](std::span<char> part) { return session_->read(part); });
  msghdr message = message_of(into);
  const size_t size = bytes_moved(recvmsg(fd(), &message, 0));
  // The other end has a user only once it has been accepted.
  if (size != 0 && secret_ && std::exchange(security_.calls_own_user, false)) check_own_user(fd());
  return size;
}

// OpenSSL may have some of the bytes already.
void Connection::expect(size_t bytes) {
  const int wanted = is_encrypted() ? 1 : static_cast<int>(std::max<size_t>(bytes, 1));
  if (std::exchange(expected_, wanted) != wanted) set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, wanted);
}

size_t Connection::send(std::span<iovec> from, bool has_more) {
  if (is_encrypted())
    return move_each(from, [&](std::span<char> part) { return session_->write({part.data(), part.size()}); });
  const msghdr message = message_of(from);
  return bytes_moved(sendmsg(fd(), &message, MSG_NOSIGNAL | (has_more ? MSG_MORE : 0)));
}

size_t Connection::send_file(int file, uint64_t offset, size_t size) const {
  auto position = static_cast<off_t>(offset);
  return bytes_moved(sendfile(fd(), file, &position, size));
}

}  // namespace kvside

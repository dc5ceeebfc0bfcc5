// The floor of a pull.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sys/sendfile.h>

#include <cstring>
#include <future>

#include "bench/floors.h"

namespace kvside::bench {
namespace {

constexpr size_t kWriteBytes = kMiB, kTlsWriteBytes = 256 * kKiB;

size_t moved(ssize_t bytes) {
  if (bytes <= 0) throw Error(KVS_SYSTEM, "the bare stream broke");
  return bytes;
}

unsigned bare_key(unsigned char* key) {
  constexpr unsigned kKeyBytes = 32;
  std::memset(key, 1, kKeyBytes);
  return kKeyBytes;
}

std::shared_ptr<SSL> bare_tls(const Fd& socket) {
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_server_callback(context.get(), [](SSL* /*ssl*/, const char* /*name*/, unsigned char* key,
                                                    unsigned /*room*/) { return bare_key(key); });
  SSL_CTX_set_psk_client_callback(context.get(), [](SSL* /*ssl*/, const char* /*hint*/, char* name,
                                                    unsigned /*name_room*/, unsigned char* key, unsigned /*room*/) {
    std::memcpy(name, "bare", sizeof "bare");
    return bare_key(key);
  });
  std::shared_ptr<SSL> ssl(SSL_new(context.get()), SSL_free);
  SSL_set_fd(ssl.get(), socket.get());
  return ssl;
}

}  // namespace

BareStream::BareStream(const Buffer& from, const Buffer& to, bool encrypts, const Ends& ends) : from_(from), to_(to) {
  const auto new_socket = [](const rig::Host* host) {
    const auto make = [] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); };
    return host != nullptr ? host->open(make) : Fd(make());
  };
  const Fd listener = new_socket(ends.owner);
  reader_ = new_socket(ends.reader);
  sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(ends.owners_address)}};
  socklen_t size = sizeof place;
  auto* const generic = reinterpret_cast<sockaddr*>(&place);
  if (bind(listener.get(), generic, size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), generic, &size) != 0 || connect(reader_.get(), generic, size) != 0) {
    throw_errno("cannot connect the bare stream");
  }
  owner_ = Fd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const int on = 1;
  setsockopt(owner_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (!encrypts) return;
  owners_tls_ = bare_tls(owner_);
  readers_tls_ = bare_tls(reader_);
  auto accepted = std::async(std::launch::async, SSL_accept, owners_tls_.get());
  moved(SSL_connect(readers_tls_.get()));
  moved(accepted.get());
}

void BareStream::send(size_t offset, size_t bytes) {
  char order = 0;
  moved(owners_tls_ ? SSL_read(owners_tls_.get(), &order, 1) : read(owner_.get(), &order, 1));
  for (const size_t end = offset + bytes; offset < end;) {
    auto position = static_cast<off_t>(offset);
    offset += moved(owners_tls_ ? SSL_write(owners_tls_.get(), from_.data() + offset,
                                            static_cast<int>(std::min(kTlsWriteBytes, end - offset)))
                                : sendfile(owner_.get(), from_.file(), &position, std::min(kWriteBytes, end - offset)));
  }
}

Cost BareStream::move(size_t offset, size_t bytes) {
  for (size_t at = offset; at < offset + bytes; at += kWriteBytes)
    to_.data()[at] = static_cast<char>(~from_.data()[at]);
  auto sender = std::async(std::launch::async, &BareStream::send, this, offset, bytes);
  const Cost cost = cost_of({}, [&] {
    moved(readers_tls_ ? SSL_write(readers_tls_.get(), ".", 1) : write(reader_.get(), ".", 1));
    for (size_t at = offset; at < offset + bytes;) {
      const size_t most = std::min(kWriteBytes, offset + bytes - at);
      at += moved(readers_tls_ ? SSL_read(readers_tls_.get(), to_.data() + at, static_cast<int>(most))
                               : read(reader_.get(), to_.data() + at, most));
    }
    sender.get();
  });
  if (std::memcmp(from_.data() + offset, to_.data() + offset, bytes) != 0) {
    throw Error(KVS_CORRUPT, "the bare stream moved wrong bytes");
  }
  return cost;
}

}  // namespace kvside::bench

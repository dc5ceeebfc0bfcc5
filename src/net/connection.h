// A TCP connection between two sidecars' payload engines. No call waits, and a call throws once the connection fails.
#pragma once

#include <sys/uio.h>

#include "base/posix.h"
#include "net/address.h"
#include "net/tls.h"

namespace kvside {

// What a caller sends first. The last byte is the version. ZeroMQ's callers begin with 0xff.
constexpr std::string_view kStreamPreamble{"kvside\0\1", 8};

struct NetworkPath {
  std::optional<SocketAddress> from;  // Or the kernel picks.
  SocketAddress to;
};

// Bytes in several places, which are used up from the front.
class Slices {
 public:
  void add(const char* data, size_t size);
  void consume(size_t bytes);
  [[nodiscard]] std::span<iovec> rest() { return std::span(slices_).subspan(next_); }
  [[nodiscard]] bool empty() const { return slices_.empty(); }

 private:
  std::vector<iovec> slices_;
  size_t next_ = 0;
};

class Connection {
 public:
  struct Security {
    const Tls* tls = nullptr;     // With this, both ends prove a secret in a TLS handshake.
    bool encrypts = false;        // Or what follows the handshake is in the clear.
    bool calls_own_user = false;  // On loopback, a caller takes no bytes from another user.
  };

  Connection(const NetworkPath& path, Security security, const Secret& secret);
  Connection(Fd accepted, Security security);

  [[nodiscard]] int fd() const { return socket_.get(); }
  // Moves the handshake on, and returns whether it has ended. Throws KVS_DENIED if the other end has failed it, or if
  // its secret has been withdrawn since.
  bool open();
  [[nodiscard]] bool is_open() const { return is_open_; }

  // These return 0 if they would have to wait. The next send must then begin with the same bytes.
  size_t receive(std::span<iovec> into);
  size_t send(std::span<iovec> from, bool has_more = false);
  // The socket counts as readable only once so many bytes have come, which must be sure to.
  void expect(size_t bytes);
  // The kernel reads the file's pages after this has returned.
  [[nodiscard]] size_t send_file(int file, uint64_t offset, size_t size) const;
  [[nodiscard]] bool is_encrypted() const { return security_.encrypts; }
  // Returns whether the kernel has all that was sent.
  bool flush() { return !is_encrypted() || session_->flush(); }

 private:
  bool pass_preamble();

  Fd socket_;
  Security security_;
  std::shared_ptr<const Secret> secret_;  // Only a caller has one.
  size_t preamble_bytes_ = 0;
  int expected_ = 1;
  bool is_open_ = false;
  std::unique_ptr<TlsSession> session_;
};

}  // namespace kvside

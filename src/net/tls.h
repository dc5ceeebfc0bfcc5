// TLS 1.3 from OpenSSL, between two ends that share a secret. There are no certificates.
#pragma once

#include <openssl/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace kvside {

struct Secret {
  std::string name, bytes;  // The name crosses the network in the clear.
};

// What all sessions of a process share. Any thread may use it.
class Tls {
 public:
  // AES-GCM is good for about 360 GiB under one key (RFC 8446, 5.5).
  static constexpr uint64_t kBytesPerKey = uint64_t{64} << 30U;

  explicit Tls(uint64_t bytes_per_key = kBytesPerKey);

  // From now on, callers must have one of these. A session with any other counts as withdrawn.
  void admit(const std::vector<Secret>& secrets);

 private:
  friend class TlsSession;

  uint64_t bytes_per_key_;
  std::shared_ptr<SSL_CTX> context_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Secret>> admitted_;
};

// No call waits. A call throws KVS_DENIED if the other end breaks TLS, and KVS_PEER_FAILED if the connection ends.
class TlsSession {
 public:
  // With a secret, this end is the caller. Unless `reads_ahead`, it takes no byte past the handshake from the socket.
  TlsSession(const Tls& tls, int socket, std::shared_ptr<const Secret> secret, bool reads_ahead);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession() = default;

  // Returns whether both ends have proved the secret.
  bool shake_hands();
  [[nodiscard]] bool is_withdrawn() const { return secret_.expired(); }

  // These two return 0 if they would have to wait. The next write must then begin with the same bytes.
  size_t read(std::span<char> into);
  size_t write(std::string_view bytes);
  // Returns whether all that was written has left.
  bool flush();

 private:
  // Returns if the call that gave this result only has to wait.
  void check_wait(int result) const;

  const Tls& tls_;
  std::shared_ptr<const Secret> shown_;
  std::weak_ptr<const Secret> secret_;
  std::shared_ptr<SSL> ssl_;
  uint64_t bytes_under_key_ = 0;
};

}  // namespace kvside

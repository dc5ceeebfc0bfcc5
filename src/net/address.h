#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kvside {

class SocketAddress {
 public:
  // `host` is a name, a numeric address or "*". A name can take long to resolve.
  SocketAddress(const std::string& host, uint16_t port);
  explicit SocketAddress(const sockaddr* address);
  // All that a name stands for, of one family.
  static std::vector<SocketAddress> all(const std::string& host, uint16_t port);
  // Never asks a name server.
  static std::optional<SocketAddress> numeric(const std::string& host, uint16_t port);
  static SocketAddress of_socket(int socket);
  static SocketAddress of_peer(int socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] std::string host() const;  // Numeric.
  [[nodiscard]] std::string_view host_bytes() const;
  [[nodiscard]] uint16_t port() const;
  [[nodiscard]] SocketAddress with_port(uint16_t port) const;
  [[nodiscard]] bool is_wildcard() const { return host() == "0.0.0.0" || host() == "::"; }
  [[nodiscard]] bool is_loopback() const { return host().starts_with("127.") || host() == "::1"; }
  [[nodiscard]] bool is_ipv6() const { return storage_.ss_family == AF_INET6; }

 private:
  sockaddr_storage storage_{};
};

bool is_numeric(const std::string& host);

// One address of one of this host's interfaces.
struct OwnAddress {
  // IPv6's link-local ones are left out, since a peer could not name them.
  static std::vector<OwnAddress> all();
  [[nodiscard]] bool is_in_subnet(const SocketAddress& other) const;

  std::string interface;
  SocketAddress address, mask;
};

}  // namespace kvside

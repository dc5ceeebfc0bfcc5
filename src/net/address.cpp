#include "net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace kvside {

namespace {

template <class T>
std::string_view bytes_at(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

SocketAddress end_of(int socket, decltype(&getsockname) ask) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  if (ask(socket, address, &size) != 0) throw_errno("cannot tell the address of a socket");
  return SocketAddress(address);
}

}  // namespace

bool is_numeric(const std::string& host) {
  in_addr ignored{};
  return host.find(':') != std::string::npos || inet_pton(AF_INET, host.c_str(), &ignored) == 1;
}

SocketAddress::SocketAddress(const std::string& host, uint16_t port) : SocketAddress(all(host, port).front()) {}

std::vector<SocketAddress> SocketAddress::all(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(host == "*" ? "0.0.0.0" : host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Error(KVS_INVALID, "cannot resolve {:?}: {}", host, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::vector<SocketAddress> four, six;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    (next->ai_family == AF_INET ? four : six).emplace_back(next->ai_addr);
  }
  // Peers look a name up as IPv4, so that is where to be found.
  return four.empty() ? six : four;
}

std::optional<SocketAddress> SocketAddress::numeric(const std::string& host, uint16_t port) {
  in6_addr ignored{};
  if (inet_pton(AF_INET, host.c_str(), &ignored) != 1 && inet_pton(AF_INET6, host.c_str(), &ignored) != 1) return {};
  return SocketAddress(host, port);
}

SocketAddress SocketAddress::of_socket(int socket) { return end_of(socket, getsockname); }
SocketAddress SocketAddress::of_peer(int socket) { return end_of(socket, getpeername); }

SocketAddress::SocketAddress(const sockaddr* address) {
  storage_.ss_family = address->sa_family;
  std::memcpy(&storage_, address, size());
}

socklen_t SocketAddress::size() const { return is_ipv6() ? sizeof(sockaddr_in6) : sizeof(sockaddr_in); }

std::string SocketAddress::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// Both families keep the port in the same place.
uint16_t SocketAddress::port() const { return ntohs(reinterpret_cast<const sockaddr_in*>(&storage_)->sin_port); }

SocketAddress SocketAddress::with_port(uint16_t port) const {
  SocketAddress other = *this;
  reinterpret_cast<sockaddr_in*>(&other.storage_)->sin_port = htons(port);
  return other;
}

std::string_view SocketAddress::host_bytes() const {
  if (!is_ipv6()) return bytes_at(reinterpret_cast<const sockaddr_in*>(&storage_)->sin_addr);
  return bytes_at(reinterpret_cast<const sockaddr_in6*>(&storage_)->sin6_addr);
}

std::vector<OwnAddress> OwnAddress::all() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<OwnAddress> found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || SocketAddress(entry->ifa_addr).host().starts_with("fe80:"))
      continue;
    found.push_back({entry->ifa_name, SocketAddress(entry->ifa_addr), SocketAddress(entry->ifa_netmask)});
  }
  return found;
}

bool OwnAddress::is_in_subnet(const SocketAddress& other) const {
  const std::string_view own = address.host_bytes(), theirs = other.host_bytes(), bits = mask.host_bytes();
  if (own.size() != theirs.size()) return false;
  for (size_t byte = 0; byte < own.size(); ++byte) {
    if (((own[byte] ^ theirs[byte]) & bits[byte]) != 0) return false;
  }
  return true;
}

}  // namespace kvside

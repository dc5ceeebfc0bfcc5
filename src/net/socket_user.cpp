#include "net/socket_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>

#include "base/posix.h"

namespace kvside {

std::optional<bool> is_own_socket(const SocketAddress& local, const std::optional<SocketAddress>& remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } ask{{.nlmsg_len = sizeof ask, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = static_cast<uint8_t>(local.get()->sa_family),
         .sdiag_protocol = IPPROTO_TCP,
         .idiag_states = UINT32_MAX,
         .id = {.idiag_sport = htons(local.port()),
                .idiag_dport = htons(remote ? remote->port() : 0),
                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  inet_diag_sockid& id = ask.body.id;
  local.host_bytes().copy(reinterpret_cast<char*>(id.idiag_src), sizeof id.idiag_src);
  if (remote) remote->host_bytes().copy(reinterpret_cast<char*>(id.idiag_dst), sizeof id.idiag_dst);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const Fd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
  if (!kernel || send(kernel.get(), &ask, sizeof ask, 0) < 0 || recv(kernel.get(), &answer, sizeof answer, 0) < 0) {
    throw_errno("the kernel does not tell who has a socket");
  }
  // A socket that its process has closed has no inode, and passes for root's. With no connection that matches, the
  // kernel answers with a listener.
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || answer.body.idiag_inode == 0 ||
      answer.body.id.idiag_dport != id.idiag_dport) {
    return std::nullopt;
  }
  return answer.body.idiag_uid == geteuid();
}

void check_own_user(int socket) {
  const SocketAddress other = SocketAddress::of_peer(socket);
  if (other.is_loopback() && is_own_socket(other, SocketAddress::of_socket(socket)) != true) {
    throw Error(KVS_DENIED, "it is another user's; with no --cluster-key, only --insecure takes such a peer");
  }
}

}  // namespace kvside

// Who has a TCP socket of this host. On loopback, that tells who the other end is.
#pragma once

#include "net/address.h"

namespace kvside {

// Whether this process's user has the socket at `local`: the one that is connected to `remote` or, with no `remote`,
// the one that listens. Nothing if there is no such socket. Throws if the kernel cannot tell.
std::optional<bool> is_own_socket(const SocketAddress& local, const std::optional<SocketAddress>& remote = {});
// Throws KVS_DENIED if the socket is connected, on loopback, to another user's.
void check_own_user(int socket);

}  // namespace kvside

// Decides which callers are peers, for a sidecar with a cluster key, and counts those that are not.
#pragma once

#include "net/tls.h"
#include "protocol/cluster_key.h"
#include "protocol/dialer.h"
#include "sidecar/loop/log.h"
#include "sidecar/loop/reactor.h"

namespace kvside {

class PeerAuth {
 public:
  // What a hello gives a caller that has shown a key.
  struct Pass {
    std::shared_ptr<const ClusterKey> key;
    std::string secret;  // Opens the streams. It is new at each start.
  };

  PeerAuth(const ClusterKeys& keys, Reactor& reactor);
  PeerAuth(const PeerAuth&) = delete;
  PeerAuth& operator=(const PeerAuth&) = delete;
  ~PeerAuth();

  // This context's thread does the encrypting. No local client's request goes through it.
  zmq::context_t& context() { return context_; }
  // Prepares the one listening socket of that context.
  Prepare guard();

  // Takes user_of() a request. Throws KVS_DENIED if its connection's key has been withdrawn since the handshake.
  const Pass& check(std::string_view user, std::string_view host);
  void set_keys(const ClusterKeys& keys);
  [[nodiscard]] std::vector<Secret> secrets() const;

  Tally refusals;

 private:
  bool judge_handshakes();
  bool count_failures();

  Reactor& reactor_;
  std::vector<Pass> passes_;
  zmq::context_t context_;
  zmq::socket_t zap_{context_, zmq::socket_type::router}, monitor_{context_, zmq::socket_type::pair};
};

}  // namespace kvside

// What the libraries under kvside do with nothing on top.
#pragma once

#include <netinet/in.h>
#include <openssl/types.h>

#include <zmq.hpp>

#include "bench/chains.h"
#include "rig/network.h"

namespace kvside::bench {

// 64 bytes from a REQ socket to a ROUTER that echoes them, over ipc.
class BareRoundTrip {
 public:
  BareRoundTrip();
  double time();

 private:
  rig::Scratch scratch_;
  rig::Process echo_;
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::req};
};

// One TCP connection between two threads, from one buffer to the same place in another, with no checksum. The bytes go
// by sendfile(), or through TLS 1.3.
class BareStream {
 public:
  struct Ends {
    const rig::Host *owner, *reader;  // Null for this host.
    uint32_t owners_address;
  };

  BareStream(const Buffer& from, const Buffer& to, bool encrypts,
             const Ends& ends = {nullptr, nullptr, INADDR_LOOPBACK});
  // The reader asks with one byte. The bytes are checked afterwards.
  Cost move(size_t offset, size_t bytes);

 private:
  void send(size_t offset, size_t bytes);

  const Buffer &from_, &to_;
  Fd owner_, reader_;
  std::shared_ptr<SSL> owners_tls_, readers_tls_;
};

}  // namespace kvside::bench

// What the libraries under kvside do with nothing on top. Each floor runs between processes, as kvside does.
#pragma once

#include <zmq.hpp>

#include "bench/chains.h"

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

struct UcxSettings {
  enum class Method : uint8_t { kGet, kRendezvous, kEager };

  const char* name;
  Method method;
  const char* segment;  // Of the TCP transport.
  bool tcp_put;
};

// Objects of kLargeBytes from one buffer to the same place in another, over loopback TCP, with no checksum.
class RawUcx {
 public:
  // The fastest on this machine of the settings that are known to do well.
  static std::unique_ptr<RawUcx> best(const Buffer& from, const Buffer& to, size_t round_bytes);

  RawUcx(const UcxSettings& settings, const Buffer& from, const Buffer& to);
  // Returns the seconds of the transfer, and checks its bytes.
  double time(size_t offset, size_t bytes);
  [[nodiscard]] const char* name() const { return name_; }

 private:
  const char* name_;
  const Buffer &from_, &to_;
  std::array<Fd, 2> orders_;
  std::unique_ptr<rig::Process> owner_, reader_;
};

}  // namespace kvside::bench

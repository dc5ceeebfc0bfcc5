// --http: /metrics, /healthz and /readyz.
//
// Its one thread is a client like any other: each answer takes a new connection to the request socket, and a reply from
// the loop. So a probe fails whenever a client would, and a flood of scrapes is one request at a time to the loop.
#pragma once

#include <atomic>
#include <memory>
#include <zmq.hpp>

#include "sidecar/loop/config.h"

struct MHD_Daemon;

namespace kvside {

class Http {
 public:
  enum class Phase { kStarting, kServing, kStopping };

  // `endpoint` is that of the request socket.
  Http(const Address& address, std::string endpoint);
  Http(const Http&) = delete;
  Http& operator=(const Http&) = delete;

  struct Page {
    unsigned status;
    std::string text;
  };
  Page get(std::string_view path);

  // The loop runs only while it is kServing.
  std::atomic<Phase> phase = Phase::kStarting;

 private:
  Page ask_loop(std::string_view path);

  std::string endpoint_;
  zmq::context_t context_;
  std::unique_ptr<MHD_Daemon, void (*)(MHD_Daemon*)> daemon_;
};

}  // namespace kvside

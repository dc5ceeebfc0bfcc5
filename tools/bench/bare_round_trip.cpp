#include "bench/floors.h"

namespace kvside::bench {
namespace {

constexpr int kEchoWaitMs = 20000;

[[noreturn]] void echo(const std::string& endpoint) {
  zmq::context_t context;
  zmq::socket_t router(context, zmq::socket_type::router);
  router.bind(endpoint);
  for (zmq::message_t frame;;) {
    if (router.recv(frame)) router.send(frame, frame.more() ? zmq::send_flags::sndmore : zmq::send_flags::none);
  }
}

}  // namespace

BareRoundTrip::BareRoundTrip() : echo_([this]() -> int { echo("ipc://" + scratch_ / "echo"); }) {
  socket_.set(zmq::sockopt::linger, 0);
  socket_.set(zmq::sockopt::rcvtimeo, kEchoWaitMs);
  socket_.connect("ipc://" + scratch_ / "echo");
}

double BareRoundTrip::time() {
  std::array<char, 64> bytes{};
  return seconds_of([&] {
    socket_.send(zmq::buffer(bytes));
    if (!socket_.recv(zmq::buffer(bytes))) throw Error(KVS_TIMEOUT, "the echo did not answer: {}", echo_.err());
  });
}

}  // namespace kvside::bench

// A whole sidecar inside the fuzzer's process. It runs on the caller's thread, and only while the caller waits.
#pragma once

#include "fuzz.h"
#include "protocol/dialer.h"
#include "sidecar/node.h"

namespace kvside::fuzz {

constexpr uint64_t kArenaBytes = 16384;
// The first two sessions of the seeds are alive, and the third is dead. The last is for the targets' own requests.
constexpr uint64_t kSession = 1, kOtherSession = 2, kDeadSession = 3, kOwnSession = 4;

inline std::vector<kvs_bytes> list(std::initializer_list<std::string_view> words) {
  std::vector<kvs_bytes> all(words.size());
  std::ranges::transform(words, all.begin(), as_bytes);
  return all;
}

// Empty if the frame is refused. What is not refused must come out of its own encoding unchanged.
template <class Message>
std::optional<Message> try_decode(std::string_view frame) {
  Message message;
  try {
    decode(frame, message);
  } catch (const Error& error) {
    require(error.status() == KVS_INVALID || error.status() == KVS_LIMIT, "a bad frame is invalid or past a limit");
    return std::nullopt;
  }
  const std::string encoded = encode(message);
  Message again;
  decode(encoded, again);
  require(encode(again) == encoded, "a message survives encoding");
  return message;
}

template <class Message>
std::string join_encoded(const std::vector<Message>& messages) {
  std::vector<std::string> frames;
  for (const Message& message : messages) frames.push_back(encode(message));
  return join(frames);
}

// These two last as long as the process.
zmq::context_t& shared_context();
const std::string& scratch_dir();
// An address for a socket of shared_context() that was never used before.
std::string new_endpoint();
// A DEALER of that context.
zmq::socket_t connect_to(const std::string& endpoint);

Config fresh_config();
// Requests that leave a little of everything: chains, leases, reservations, a cache, retiring objects and a flushed
// namespace.
std::vector<Request> busy_day();

// What a kvside::Node needs before it can start.
struct Site {
  explicit Site(Config settings);

  Config config;
  CacheDir directory{config, [] {}};
  std::optional<Peers::Place> place;
  std::string endpoint = new_endpoint();
  Fd presence;
  std::optional<Store> cache;
};

class Node : public Site, public kvside::Node {
 public:
  // Throws if the directory's cache is refused.
  explicit Node(Config settings = fresh_config());

  void turn() { reactor.turn(Time::min()); }
  // The reply's views last until the next call.
  Reply ask(std::string_view frame) { return ask(client_, frame); }
  Reply ask(zmq::socket_t& socket, std::string_view frame);
  // Requires success.
  Reply call(const Request& request);

  // Requires that the bytes add up and that no two objects overlap. Then it ends every hold, and requires that the
  // store can still evict, and that after a flush the whole arena is free.
  void require_whole();

 private:
  zmq::socket_t client_ = connect_to(endpoint);
  zmq::message_t reply_;
};

}  // namespace kvside::fuzz

#pragma once

#include "client/session.h"
#include "protocol/changes.h"

// Puts the stream, its replays and its snapshots into one order.
struct kvs_subscription {
 public:
  // An empty `spaces` selects all.
  kvs_subscription(kvside::Session& attached, std::set<std::string, std::less<>> spaces, uint32_t flags);

  // The events last until the next call.
  std::span<const kvs_event> next(kvside::Millis wait);

  kvside::Session& session;

 private:
  // Returns false if nothing came by then.
  bool receive(zmq::message_t& frame, kvside::Time deadline);
  void catch_up();
  void start_at(uint64_t stream, uint64_t sequence);
  void deliver(const kvside::Changes& changes);

  std::set<std::string, std::less<>> spaces_;
  bool wants_snapshots_, wants_tiers_;
  zmq::socket_t socket_;

  uint64_t stream_ = 0;
  uint64_t sequence_ = 0;  // Of the next message.
  uint64_t cursor_ = 0;    // Where the snapshot goes on, or 0.
  kvside::Time ask_at_;    // Min while it is known to be behind.
  bool owes_reset_ = false;

  std::vector<kvs_event> events_;
  zmq::message_t frame_;  // The events point into one of these two.
  kvside::Answer answer_;
};

// Publishes what the store gains and loses, as docs/events.md describes.
//
// A stream lasts from its first subscriber to its last. Between streams, this does not even observe the store.
#pragma once

#include <deque>
#include <set>

#include "protocol/changes.h"
#include "sidecar/loop/request_server.h"
#include "sidecar/store/store.h"

namespace kvside {

// Collects events, with copies of their keys and names, since the records may be reused before they are sent.
class Draft {
 public:
  // A message is then some tens of KiB, and takes some tens of microseconds to make.
  static constexpr size_t kEventsMax = 512;

  explicit Draft(const Store& store) : store_(store) { key_bytes_.reserve(kEventsMax * 2 * KVS_KEY_BYTES_MAX); }

  void add_stored(kvs_event_cause cause, Slot slot);
  void add(kvs_event_kind kind, kvs_event_cause cause, const NamespaceRecord& space, std::string_view key = "",
           std::string_view parent = "", uint64_t size = 0);
  [[nodiscard]] size_t size() const { return changes_.kinds.size(); }
  // Encodes the events, and forgets them.
  std::string take(uint64_t stream, uint64_t sequence);

 private:
  kvs_bytes keep(std::string_view key);

  const Store& store_;
  Changes changes_;
  std::string key_bytes_;  // Never reallocated.
  std::deque<std::string> names_;
  std::map<NamespaceId, uint64_t> name_indices_;
};

class EventStream : Observer {
 public:
  EventStream(zmq::context_t& context, Reactor& reactor, const std::string& endpoint, Store& store);
  ~EventStream() override { reactor_.forget(fd_); }

  // The verb `events`: replays what the caller has missed, and then gives it a page of the snapshot.
  void answer(const Request& request, const Caller& caller);

 private:
  void stored(Slot slot, const Arrival& arrival) override;
  void removed(Slot slot, Departure why) override;
  void lost(const NamespaceRecord& space, std::string_view key, Departure why, uint64_t size) override;
  void flushed(const NamespaceRecord& space) override;

  bool take_subscriptions();
  void publish_soon();
  void publish();
  // Returns where to go on, or 0 at the end.
  uint64_t draft_page(uint64_t first);

  zmq::socket_t socket_;
  Reactor& reactor_;
  Store& store_;
  int fd_;
  std::set<std::string> topics_;  // ZeroMQ reports each subscription, but only the last end of each topic.

  uint64_t stream_ = 0;
  uint64_t sequence_ = 1;  // Of the next message.
  Draft draft_;
  Timer gathering_{reactor_.timers, [this](Time /*now*/) { publish(); }};
  std::deque<zmq::message_t> history_;  // The queues of slow subscribers share these bytes.
  size_t history_bytes_ = 0;
};

}  // namespace kvside

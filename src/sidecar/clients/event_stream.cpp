#include "sidecar/clients/event_stream.h"

#include "protocol/dialer.h"

namespace kvside {
namespace {

// An event waits this long for others, so that a busy store wakes its subscribers rarely.
constexpr Millis kEventGathering{2};
// Some 200,000 events with keys of 32 bytes.
constexpr size_t kHistoryBytesMax = size_t{16} << 20U;
constexpr size_t kReplayBytesMax = size_t{256} << 10U;
// Further messages are dropped for that subscriber alone, which asks for them when it sees the gap.
constexpr int kMessagesQueued = 64;
constexpr int64_t kTopicBytesMax = 256;
constexpr unsigned kSubscriptionsPerTurn = 32;

}  // namespace

void Draft::add_stored(kvs_event_cause cause, Slot slot) {
  const ObjectRecord& object = store_.objects[slot];
  const ObjectRecord& parent = store_.objects[object.parent];
  const bool has_parent = parent.state == State::kLive && parent.serial == object.parent_serial;
  add(KVS_EVENT_STORED, cause, *store_.namespaces.at(object.space), object.key(), has_parent ? parent.key() : "",
      object.size);
}

void Draft::add(kvs_event_kind kind, kvs_event_cause cause, const NamespaceRecord& space, std::string_view key,
                std::string_view parent, uint64_t size) {
  const auto [index, is_new] = name_indices_.try_emplace(space.id, names_.size());
  if (is_new) changes_.namespaces.push_back(as_bytes(names_.emplace_back(space.name())));
  changes_.kinds.push_back(kind);
  changes_.causes.push_back(cause);
  changes_.spaces.push_back(index->second);
  changes_.keys.push_back(keep(key));
  changes_.parents.push_back(keep(parent));
  changes_.sizes.push_back(size);
}

kvs_bytes Draft::keep(std::string_view key) {
  const size_t start = key_bytes_.size();
  return {key_bytes_.append(key).data() + start, key.size()};
}

std::string Draft::take(uint64_t stream, uint64_t sequence) {
  changes_.stream = stream;
  changes_.sequence = sequence;
  std::string frame = encode(std::exchange(changes_, {}));
  key_bytes_.clear();
  names_.clear();
  name_indices_.clear();
  return frame;
}

EventStream::EventStream(zmq::context_t& context, Reactor& reactor, const std::string& endpoint, Store& store)
    : socket_(context, zmq::socket_type::xpub),
      reactor_(reactor),
      store_(store),
      fd_(socket_.get(zmq::sockopt::fd)),
      draft_(store) {
  socket_.set(zmq::sockopt::linger, 0);
  socket_.set(zmq::sockopt::xpub_verbose, true);
  socket_.set(zmq::sockopt::sndhwm, kMessagesQueued);
  socket_.set(zmq::sockopt::maxmsgsize, kTopicBytesMax);
  try {
    socket_.bind(endpoint);
  } catch (const zmq::error_t& error) {
    throw Error(KVS_SYSTEM, "cannot listen on {:?}: {}", endpoint, error.what());
  }
  reactor_.watch(fd_, [this] { return take_subscriptions(); });
}

bool EventStream::take_subscriptions() {
  for (unsigned taken = 0; taken < kSubscriptionsPerTurn; ++taken) {
    zmq::message_t frame;
    if (!receive_frame(socket_, frame)) return false;
    const std::string_view text = frame.to_string_view();
    if (text.starts_with('\1')) {
      topics_.emplace(text.substr(1));
      if (stream_ == 0) {
        stream_ = random_id();
        store_.objects.observers.push_back(*this);
      }
      publish();  // Tells the newcomer where the stream stands.
    } else if (text.starts_with('\0') && topics_.erase(std::string(text.substr(1))) != 0 && topics_.empty()) {
      unlink();
      draft_.take(0, 0);
      gathering_.cancel();
      history_.clear();
      stream_ = history_bytes_ = 0;
      sequence_ = 1;
    }
  }
  return true;
}

void EventStream::stored(Slot slot, const Arrival& arrival) {
  draft_.add_stored(arrival.pulled ? KVS_CAUSE_PULL : KVS_CAUSE_REQUEST, slot);
  publish_soon();
}

void EventStream::removed(Slot slot, Departure why) {
  const ObjectRecord& object = store_.objects[slot];
  lost(*store_.namespaces.at(object.space), object.key(), why, object.size);
}

void EventStream::lost(const NamespaceRecord& space, std::string_view key, Departure why, uint64_t size) {
  if (why == Departure::kFlushed) return;
  const kvs_event_cause otherwise = why == Departure::kExpired ? KVS_CAUSE_EXPIRY : KVS_CAUSE_REQUEST;
  const bool stays = why == Departure::kToDisk;
  draft_.add(stays ? KVS_EVENT_ON_DISK : KVS_EVENT_REMOVED,
             stays || why == Departure::kEvicted ? KVS_CAUSE_EVICTION : otherwise, space, key, "", size);
  publish_soon();
}

void EventStream::flushed(const NamespaceRecord& space) {
  draft_.add(KVS_EVENT_FLUSHED, KVS_CAUSE_REQUEST, space);
  publish_soon();
}

void EventStream::publish_soon() {
  if (draft_.size() == 1) gathering_.run_by(Clock::now() + kEventGathering);
  if (draft_.size() == Draft::kEventsMax) publish();
}

void EventStream::publish() {
  zmq::message_t shared;
  shared.copy(history_.emplace_back(draft_.take(stream_, sequence_++)));
  for (history_bytes_ += sizeof shared + shared.size(); history_bytes_ > kHistoryBytesMax; history_.pop_front()) {
    history_bytes_ -= sizeof shared + history_.front().size();
  }
  TEMP_FAILURE_RETRY(zmq_msg_send(shared.handle(), socket_.handle(), ZMQ_DONTWAIT));
  reactor_.nudge(fd_);
  gathering_.cancel();
}

void EventStream::answer(const Request& request, const Caller& caller) {
  if (draft_.size() != 0) publish();
  const uint64_t oldest = sequence_ - history_.size();
  if (stream_ == 0 || request.stream != stream_ || request.sequence < oldest || request.sequence > sequence_) {
    return caller.reply({.stream = stream_, .sequence = sequence_});
  }
  Reply reply{.next = request.first, .stream = stream_, .sequence = request.sequence};
  auto message = history_.begin() + static_cast<ptrdiff_t>(request.sequence - oldest);
  for (size_t bytes = 0; message != history_.end() && bytes < kReplayBytesMax; bytes += message++->size()) {
    reply.changes.push_back(as_bytes(message->to_string_view()));
  }
  std::string page;
  if (message != history_.end()) {
    reply.status = KVS_RUNNING;
  } else if (request.first != 0) {
    reply.next = draft_page(request.first);
    page = draft_.take(stream_, 0);
    reply.changes.push_back(as_bytes(page));
  }
  caller.reply(std::move(reply));
}

uint64_t EventStream::draft_page(uint64_t first) {
  return store_.walk(first, Draft::kEventsMax / 2, [this](const Sighting& object) {
    if (object.slot != kNoSlot) return draft_.add_stored(KVS_CAUSE_SNAPSHOT, object.slot);
    for (const kvs_event_kind kind : {KVS_EVENT_STORED, KVS_EVENT_ON_DISK})
      draft_.add(kind, KVS_CAUSE_SNAPSHOT, object.space, object.key, "", object.size);
  });
}

}  // namespace kvside

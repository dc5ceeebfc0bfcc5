#include "client/subscription.h"

#include "client/arguments.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

// No later message shows that the last ones were dropped, or that the sidecar is gone, so a silence is checked.
constexpr Millis kSilence{500};
constexpr int kFramesQueued = 64;

}  // namespace

kvs_subscription::kvs_subscription(Session& attached, std::set<std::string, std::less<>> spaces, uint32_t flags)
    : session(attached),
      spaces_(std::move(spaces)),
      wants_snapshots_((flags & KVS_SUBSCRIBE_CHANGES_ONLY) == 0),
      wants_tiers_((flags & KVS_SUBSCRIBE_TIERS) != 0),
      socket_(session.subscriber()) {
  socket_.set(zmq::sockopt::linger, 0);
  socket_.set(zmq::sockopt::rcvhwm, kFramesQueued);
  socket_.set(zmq::sockopt::maxmsgsize, kFrameBytesMax);
  socket_.set(zmq::sockopt::subscribe, "");
  if (TEMP_FAILURE_RETRY(zmq_connect(socket_.handle(), session.paths().events_endpoint().c_str())) != 0) {
    throw zmq::error_t();
  }
  if (!receive(frame_, Clock::now() + session.timeout())) {
    throw Error(KVS_TIMEOUT, "no greeting on {:?} within {} ms; check that kvsided runs with that --dir",
                session.paths().events.native(), session.timeout().count());
  }
  Changes greeting;
  decode(frame_.to_string_view(), greeting);
  start_at(greeting.stream, greeting.sequence + 1);
}

std::span<const kvs_event> kvs_subscription::next(Millis wait) {
  const Time deadline = Clock::now() + wait;
  events_.clear();
  do {
    if (std::exchange(owes_reset_, false)) {
      events_.push_back({.kind = KVS_EVENT_RESET});
    } else if (ask_at_ != Time::min() && receive(frame_, std::min(deadline, ask_at_))) {
      Changes changes;
      decode(frame_.to_string_view(), changes);
      if (changes.stream != stream_ || changes.sequence > sequence_) {
        ask_at_ = Time::min();
      } else if (changes.sequence == sequence_) {
        deliver(changes);
        ask_at_ = Clock::now() + kSilence;
      }
    } else if (Clock::now() >= ask_at_) {
      catch_up();
    } else {
      break;
    }
    // With no wait, it still passes over what is queued but of no interest.
  } while (events_.empty() && Clock::now() < deadline + Millis(1));
  return events_;
}

bool kvs_subscription::receive(zmq::message_t& frame, Time deadline) {
  while (!receive_frame(socket_, frame)) {
    if (Clock::now() >= deadline) return false;
    zmq::pollitem_t item{socket_.handle(), 0, ZMQ_POLLIN, 0};
    wait_for({&item, 1}, deadline);
  }
  return true;
}

void kvs_subscription::catch_up() {
  // The answer covers whatever is queued.
  for (int dropped = 0; dropped < kFramesQueued && receive_frame(socket_, frame_);) ++dropped;
  answer_ = session.call({.verb = "events", .first = cursor_, .stream = stream_, .sequence = sequence_});
  const Reply& reply = answer_.reply;
  ask_at_ = Clock::now() + kSilence;
  if (reply.stream == 0) return;  // A new sidecar, which will greet this socket once it has reconnected.
  if (reply.stream != stream_ || reply.sequence != sequence_) return start_at(reply.stream, reply.sequence);

  std::vector<Changes> messages(reply.changes.size());
  for (size_t i = 0; i < messages.size(); ++i) decode(as_view(reply.changes[i]), messages[i]);
  for (const Changes& changes : messages) deliver(changes);
  if (std::exchange(cursor_, reply.next) != 0 && cursor_ == 0) events_.push_back({.kind = KVS_EVENT_SYNCED});
  if (reply.status == KVS_RUNNING || cursor_ != 0) ask_at_ = Time::min();
}

void kvs_subscription::start_at(uint64_t stream, uint64_t sequence) {
  stream_ = stream;
  sequence_ = sequence;
  cursor_ = wants_snapshots_ ? 1 : 0;
  ask_at_ = wants_snapshots_ ? Time::min() : Clock::now() + kSilence;
  owes_reset_ = true;
}

void kvs_subscription::deliver(const Changes& changes) {
  if (changes.sequence != 0) ++sequence_;
  std::vector<bool> is_wanted;
  for (const kvs_bytes name : changes.namespaces)
    is_wanted.push_back(spaces_.empty() || spaces_.contains(as_view(name)));
  for (size_t i = 0; i < changes.kinds.size(); ++i) {
    // A later sidecar may know more kinds and causes.
    const bool is_known = changes.kinds[i] - KVS_EVENT_STORED < KVS_EVENT_FLUSHED ||
                          (wants_tiers_ && changes.kinds[i] == KVS_EVENT_ON_DISK);
    if (!is_wanted[changes.spaces[i]] || !is_known) continue;
    events_.push_back({.kind = static_cast<kvs_event_kind>(changes.kinds[i]),
                       .cause = changes.causes[i] <= KVS_CAUSE_SNAPSHOT
                                    ? static_cast<kvs_event_cause>(changes.causes[i])
                                    : KVS_CAUSE_NONE,
                       .space = changes.namespaces[changes.spaces[i]],
                       .key = changes.keys[i],
                       .parent = changes.parents[i],
                       .size = changes.sizes[i]});
  }
}

kvs_status kvs_subscribe(kvs_client* client, kvs_namespace* const* spaces, size_t space_count, uint32_t flags,
                         kvs_subscription** out) {
  return guarded([&] {
    need(out, "out") = nullptr;
    if ((flags & ~(KVS_SUBSCRIBE_CHANGES_ONLY | KVS_SUBSCRIBE_TIERS)) != 0)
      throw Error(KVS_INVALID, "kvs_subscribe has no such flag");
    std::set<std::string, std::less<>> names;
    for (const kvs_namespace* space : need(spaces, space_count, "spaces"))
      names.insert(need(space, "a namespace").name);
    *out = new kvs_subscription(usable(client).session, std::move(names), flags);
  });
}

kvs_status kvs_next_events(kvs_subscription* subscription, uint32_t wait_ms, const kvs_event** events, size_t* count) {
  return guarded([&] {
    need(count, "count") = 0;
    need(events, "events") = nullptr;
    if (need(subscription, "the subscription").session.presence().is_forked()) {
      throw Error(KVS_FORKED, "the subscription belongs to the parent of this process; connect anew");
    }
    const std::span<const kvs_event> next = subscription->next(Millis(wait_ms));
    *events = next.data();
    *count = next.size();
  });
}

void kvs_unsubscribe(kvs_subscription* subscription) {
  if (subscription != nullptr && !subscription->session.presence().is_forked()) delete subscription;
}

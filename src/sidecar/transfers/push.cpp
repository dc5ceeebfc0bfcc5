#include "sidecar/transfers/push.h"

namespace kvside {

Push::Push(uint64_t id, Hold& hold, PeerLeases& peer_leases, LinkRef link, std::string ask,
           std::optional<Selection> source, size_t items, Time deadline)
    : Task(id, hold, items, deadline),
      peer_leases_(peer_leases),
      link_(std::move(link)),
      ask_(std::move(ask)),
      source_(std::move(source)),
      has_source_(source_.has_value()) {
  Request request;
  decode(ask_, request);
  is_streamed_ = request.streamed;
  layers_ready_ = is_streamed_ ? 0 : KVS_LAYERS_MAX;
}

// The receiver checks whole objects itself, and reports those that fail.
void Push::start(Time now) {
  source_ && !source_->is_cache() ? peer_leases_.verifier().check(source_->pinned(), *this) : verified(true, now);
}

void Push::verified(bool is_good, Time now) {
  if (!is_good) return fail(KVS_CORRUPT, kSourceIsDamaged, now);
  is_verified_ = true;
  if (link_->state() == Link::State::kUp) link_up(*link_, now);
}

void Push::link_up(Link& link, Time now) {
  if (&link != link_.get() || is_stopping() || !is_verified_) return;
  if (source_) peer_leases_.offer(id(), link.incarnation(), std::move(*source_), layers_ready_);
  Request request;
  decode(ask_, request);
  send(std::move(request), now);
}

// The peer answers when the push is done, or else soon enough to serve as a heartbeat. Each request is this node's
// heartbeat.
void Push::send(Request request, Time now) {
  request.id = request.target = id();
  request.timeout_ms = link_->lease_life_ms();
  was_sent_ = true;
  if (!link_->send(std::move(request), now)) fail(KVS_PEER_FAILED, waiting_for() + " takes no more requests", now);
}

void Push::link_lost(Link& link, kvs_status why, Time now) {
  if (&link != link_.get()) return;
  was_sent_ = false;
  fail(why == KVS_OK ? KVS_INVALID : KVS_PEER_FAILED, link.trouble(), now);
}

void Push::answered(Link& link, const Reply& reply, Time now) {
  if (&link != link_.get() || !was_sent_) return;
  if (!reply.error.empty() || reply.status > KVS_RUNNING) return fail(link.address(), reply.status, reply.error, now);
  if (reply.status == KVS_RUNNING) return send({.verb = "progress"}, now);
  if (has_source_ && reply.shortfall == KVS_OK) settle_rest(KVS_OK);
  for (size_t key = 0; !has_source_ && key < std::min(items(), reply.found.size()); ++key) {
    if (reply.found[key] != 0) settle(key, KVS_OK);
  }
  if (reply.shortfall == KVS_OK) return fail(KVS_NOT_FOUND, "a key is not stored on this node", now);
  // A pull is cancelled there when its receive ends.
  if (reply.shortfall == KVS_CANCELLED) return fail(link.address(), KVS_PEER_FAILED, "the receive has ended", now);
  fail(link.address(), reply.shortfall, has_source_ ? reply.cause : status_name(to_status(reply.shortfall)), now);
}

void Push::ready(uint64_t layers) {
  if (!is_streamed_) return Task::ready(layers);
  if (layers > items()) throw Error(KVS_INVALID, "{} layers cannot be ready, since the push has {}", layers, items());
  layers_ready_ = std::max(layers_ready_, layers);
  peer_leases_.ready(id(), layers_ready_);
}

bool Push::stop(Time now) {
  peer_leases_.withdraw(id());
  if (std::exchange(was_sent_, false)) link_->send({.verb = "unlock", .target = id()}, now);
  return true;
}

}  // namespace kvside

#include "sidecar/handoff/remote_forwarder.h"

namespace kvside {
namespace {

constexpr Millis kRedialPause{200};

}  // namespace

RemoteForwarder::RemoteForwarder(Queues& queues, const std::string& place, Peers* peers)
    : Forwarder(queues, place),
      peers_(peers),
      address_(place.substr(0, place.find('/'))),
      name_(place.substr(place.find('/') + 1)) {}

void RemoteForwarder::ask_anew() {
  if (taken() != 0 || offer_id_ != 0) return;
  failure_ = KVS_OK;
  queue_id_ = follow_id_ = 0;
  retry_at_ = {};
}

Time RemoteForwarder::step(Time now) {
  const bool has_work = is_watched || !is_idle();
  if (follow_id_ == 0 && offer_id_ == 0 && (!has_work || (link_ && link_->use == Link::Use::kDraining))) link_.reset();
  if (!has_work) return Time::max();
  if (now < retry_at_) return retry_at_;
  try {
    if (!connect(now)) return Time::max();
    if (follow_id_ == 0) {
      follow_id_ = send({.verb = "follow", .owner = queue_id_, .first = cursor_, .flags = flags_}, now);
    }
    if (offer_id_ != 0 || queue_id_ == 0) return Time::max();
    if (!recalls_.empty()) {
      recalls_sent_ = recalls_.size();
      offer_id_ = send({.verb = "recall", .indices = recalls_}, now);
    } else if (Ticket* ticket = next(now)) {
      forward(*ticket, now);
    }
    return next_try(now);
  } catch (const Error& error) {
    fail(error.status(), error.what(), now);
    return retry_at_;
  }
}

// Returns whether requests can go out. If not, the link's next change or a reply brings another step.
bool RemoteForwarder::connect(Time now) {
  need_peers(peers_).role.check_may_send();
  if (!link_) link_ = peers_->links.reach(peer_address(address_), now);
  return link_->state() == Link::State::kUp && link_->use != Link::Use::kDraining;
}

void RemoteForwarder::forward(Ticket& ticket, Time now) {
  if (!ticket.queue->holds_exceptions() && queues_.has_damaged_header(ticket)) {
    offered_ = 0;
    return answer(ticket, KVS_CORRUPT, KVS_TICKET_UNKNOWN, kHeaderIsDamaged, now);
  }
  const std::string info = encode(queues_.info_of(ticket));
  Request request{.verb = "forward",
                  .keys = queues_.keys_of(ticket),
                  .each = ticket.hold->about.unchained != 0,
                  .sizes = {queues_.bytes_of(ticket)},
                  .owner = ticket.number(),
                  .ticket = info};
  for (const NamespaceRecord* space : queues_.spaces_of(ticket)) {
    request.namespaces.push_back(as_bytes(space->name()));
    request.layouts.push_back(as_bytes(space->layout()));
  }
  request.peek = ticket.has_expired();
  if (offered_ == ticket.number()) request.target = lease_id_;
  offered_ = ticket.number();
  offer_id_ = send(std::move(request), now);
}

uint64_t RemoteForwarder::send(Request request, Time now) {
  const std::string own = peers_->address();
  const uint64_t id = request.id = peers_->links.new_request_id();
  if (request.verb == "forward" && request.target == 0) lease_id_ = id;
  request.timeout_ms = link_->lease_life_ms();
  request.address = own;
  request.queue = name_;
  if (!link_->send(std::move(request), now)) throw Error(KVS_PEER_FAILED, "peer {} takes no more requests", address_);
  return id;
}

void RemoteForwarder::fail(kvs_status why, std::string_view cause, Time now) {
  go_down(why, cause);
  link_.reset();
  follow_id_ = offer_id_ = recalls_sent_ = 0;
  retry_at_ = now + kRedialPause;
}

bool RemoteForwarder::link_changed(const Link& link, Time now) {
  if (&link != link_.get()) return false;
  if (link.state() != Link::State::kUp)
    fail(link.state() == Link::State::kSelf ? KVS_INVALID : KVS_PEER_FAILED, link.trouble(), now);
  return true;
}

bool RemoteForwarder::replied(const Link& link, const Reply& reply, Time now) {
  const bool is_awaited = &link == link_.get() && (reply.id == follow_id_ || reply.id == offer_id_);
  if (is_awaited) take(reply, now);
  return is_awaited;
}

void RemoteForwarder::take(const Reply& reply, Time now) {
  const kvs_status status = to_status(reply.status);
  const std::string cause = status > KVS_RUNNING ? fmt::format("peer {}: {}", address_, plain(reply.error)) : "";
  if (reply.id == follow_id_) {
    follow_id_ = 0;
    if (status == KVS_OK && reply.queue_id != 0) return hear(reply);
    return fail(status > KVS_RUNNING ? status : KVS_PEER_FAILED, cause, now);
  }
  offer_id_ = 0;
  if (status == KVS_NOT_FOUND || status == KVS_DENIED) return fail(status, cause, now);
  if (const auto sent = static_cast<ptrdiff_t>(std::exchange(recalls_sent_, 0)); sent != 0) {
    recalls_.erase(recalls_.begin(), recalls_.begin() + sent);
    return;
  }
  if (status == KVS_RUNNING) return;
  if (status == KVS_OK) length_ = reply.count;
  if (Ticket* ticket = queues_.ticket_of(std::exchange(offered_, 0)))
    answer(*ticket, status, to_ticket_state(reply.state), cause, now);
}

}  // namespace kvside

#include "sidecar/peers/links.h"

namespace kvside {
namespace {

// How often a link that should go is looked at, while it is in use.
constexpr Millis kDrainInterval{5};
constexpr int kTimeoutsUntilIdle = 60;

}  // namespace

Links::Links(const Config& config, Reactor& reactor, uint64_t incarnation, payload::Engine& engine, Jobs& jobs,
             FlushOrders& orders, const ClusterKeys& keys)
    : jobs_(jobs),
      orders_(orders),
      context_(1, kLinkSocketsMax),
      shared_{context_,
              reactor,
              *this,
              incarnation,
              config.peer_timeout,
              engine,

              keys.empty() ? nullptr : keys.front()} {
  for (const Address& address : config.peers) open(address, Clock::now())->use = Link::Use::kLocks;
}

LinkRef Links::find(const Address& address) const {
  const auto found = std::ranges::find_if(
      links_, [&](const auto& link) { return link->use != Link::Use::kDraining && link->address() == address; });
  return found != links_.end() ? found->get() : nullptr;
}

LinkRef Links::find(uint64_t incarnation) const {
  const auto found = std::ranges::find_if(links_, [&](const auto& link) {
    return link->use != Link::Use::kDraining && link->state() == Link::State::kUp && link->incarnation() == incarnation;
  });
  return found != links_.end() ? found->get() : nullptr;
}

LinkRef Links::open(const Address& address, Time now) {
  LinkRef link = find(address);
  if (!link) {
    if (links_.size() >= KVS_LINKS_MAX) {
      const auto idle = std::ranges::find_if(
          links_, [](const auto& other) { return other->use != Link::Use::kLocks && !other->is_in_use(); });
      if (idle == links_.end()) throw Error(KVS_LIMIT, "the sidecar is at its limit of {} links", KVS_LINKS_MAX);
      erase(idle);
    }
    link = links_.emplace_back(std::make_unique<Link>(shared_, address)).get();
    check_by(now);
  }
  if (link->state() == Link::State::kDown) link->retry(now);
  link->wake(now);
  return link;
}

LinkRef Links::reach(const Address& address, Time now) {
  LinkRef link = open(address, now);
  if (link->wake(now)) return link;
  throw Error(link->state() == Link::State::kSelf ? KVS_INVALID : KVS_PEER_FAILED, "{}", link->trouble());
}

LinkRef Links::demand(const Address& address, Time now) {
  LinkRef link = find(address);
  if (!link) (link = open(address, now))->use = Link::Use::kDemand;
  link->last_used = now;
  return link;
}

void Links::drain(Link& link) {
  link.use = Link::Use::kDraining;
  check_by(Time::min());
}

void Links::set_keys(const ClusterKeys& keys, Time now) {
  shared_.key = keys.front();
  for (size_t index = 0, count = links_.size(); index < count; ++index) {
    const LinkRef link = links_[index].get();
    const auto is_its = [&](const auto& key) { return key->public_key == link->key()->public_key; };
    if (is_its(shared_.key)) continue;
    const bool is_asked = link->use == Link::Use::kLocks;
    drain(*link);
    if (is_asked) {
      Link& successor = *links_.emplace_back(std::make_unique<Link>(shared_, link->address()));
      successor.use = Link::Use::kLocks;
      successor.wake(now);
    }
    if (std::ranges::none_of(keys, is_its)) link->close(now, "the key of its link has been withdrawn here");
  }
}

// Two addresses of one peer share its streams.
void Links::disconnect(const Link& link) {
  const auto shares = [&](const auto& other) {
    return other.get() != &link && other->state() == Link::State::kUp && other->remote() == link.remote();
  };
  if (std::ranges::none_of(links_, shares)) shared_.engine.disconnect(link.remote());
}

Links::All::iterator Links::erase(All::iterator link) {
  disconnect(**link);
  return links_.erase(link);
}

void Links::check(Time now) {
  // A job that hears of a lost link may open another.
  std::vector<LinkRef> due;
  for (const auto& link : links_) {
    if (now >= link->deadline()) due.emplace_back(link.get());
  }
  for (const LinkRef& link : std::exchange(due, {})) link->tick(now);
  for (auto next = links_.begin(); next != links_.end();) {
    const Link& link = **next;
    const bool is_up = link.state() == Link::State::kUp;
    const Time idle_at =
        link.use == Link::Use::kDemand ? link.last_used + kTimeoutsUntilIdle * shared_.timeout : Time::max();
    const bool should_go =
        link.use == Link::Use::kDraining || (link.use == Link::Use::kTransfers && !is_up) || now >= idle_at;
    // A request that has no reply yet may be an unlock that has not left.
    if (should_go && !link.is_in_use() && (!is_up || link.deadline() == Time::max())) {
      next = erase(next);
    } else {
      check_by(should_go ? now + kDrainInterval : std::min(link.deadline(), idle_at));
      ++next;
    }
  }
}

void Links::link_up(Link& link) {
  shared_.engine.connect(link.remote(), link.door());
  jobs_.deliver_to_all([same = LinkRef(&link), now = Clock::now()](Job& job) { job.link_up(*same, now); });
  on_change(link);
}

void Links::link_lost(Link& link, kvs_status why) {
  check_by(Time::min());
  if (why != KVS_OK) disconnect(link);
  jobs_.deliver_to_all([same = LinkRef(&link), why, now = Clock::now()](Job& job) { job.link_lost(*same, why, now); });
  on_change(link);
}

void Links::link_replied(Link& link, const Reply& reply) {
  orders_.learn(reply.namespaces, reply.orders);
  if (reply.id != 0 && !jobs_.knows(reply.id)) return on_reply(link, reply);
  jobs_.deliver(reply.id, [&](Job& job) { job.answered(link, reply, Clock::now()); });
}

void Linking::start(Time now) {
  for (size_t item = 0; item < items(); ++item) {
    try {
      Link& link = *(opened_[item] = links_.open(addresses_[item], now));
      link.retry(now);
      if (link.state() == Link::State::kUp || link.state() == Link::State::kSelf) link_up(link, now);
    } catch (const Error& error) {
      settle(item, error.status(), error.what());
    }
  }
  conclude(now);
}

void Linking::link_lost(Link& link, kvs_status why, Time now) {
  for (size_t item = 0; item < items() && why != KVS_TIMEOUT; ++item) {
    if (opened_[item].get() != &link || is_settled(item)) continue;
    if (why == KVS_OK && link.use != Link::Use::kDraining) link.use = Link::Use::kLocks;
    settle(item, why, link.trouble());
  }
  conclude(now);
}

void Unlinking::start(Time now) {
  for (size_t item = 0; item < items(); ++item) {
    bool has_link = false;
    for (const auto& link : links_.all()) {
      if (link->address() != addresses_[item]) continue;
      has_link = true;
      links_.drain(*link);
      if (force_) link->close(now);
    }
    if (!has_link) settle(item, KVS_NOT_FOUND, "there is no link to " + addresses_[item].text());
  }
  conclude(now);
}

void Unlinking::tick(Time now) {
  for (size_t item = final_items(); item < items(); ++item) {
    const auto still_drains = [&](const auto& link) {
      return link->use == Link::Use::kDraining && link->address() == addresses_[item];
    };
    if (std::ranges::none_of(links_.all(), still_drains)) settle(item, KVS_OK);
  }
  conclude(now);
  Task::tick(now);
}

}  // namespace kvside

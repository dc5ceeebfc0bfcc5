// The table of links, and the tasks that change it.
#pragma once

#include "payload/engine.h"
#include "sidecar/loop/task.h"
#include "sidecar/peers/link.h"
#include "sidecar/removal/flush_orders.h"

namespace kvside {

class Links final : Link::Listener {
 public:
  using All = std::vector<std::unique_ptr<Link>>;

  Links(const Config& config, Reactor& reactor, uint64_t incarnation, payload::Engine& engine, Jobs& jobs,
        FlushOrders& orders, const ClusterKeys& keys = {});

  [[nodiscard]] const All& all() const { return links_; }
  // find() returns null if there is no such link, and passes over links that drain. By incarnation, it finds only a
  // link that is up.
  [[nodiscard]] LinkRef find(const Address& address) const;
  [[nodiscard]] LinkRef find(uint64_t incarnation) const;
  // Finds or makes the link, and connects it unless it is silent. Throws KVS_LIMIT.
  LinkRef open(const Address& address, Time now);
  // As open(), and throws if the peer is known to be away.
  LinkRef reach(const Address& address, Time now);
  // Finds or makes the link, which keeps its back-off. Throws KVS_LIMIT.
  LinkRef demand(const Address& address, Time now);
  // Takes the link out of use. The link closes once it is idle.
  void drain(Link& link);
  // Links with another key than the first are replaced: at once if theirs is gone, and otherwise as they drain.
  void set_keys(const ClusterKeys& keys, Time now);

  // For users of links that are not jobs. on_reply gets the replies to requests with an id from new_request_id().
  uint64_t new_request_id() { return jobs_.unused_id(); }
  std::function<void(Link&)> on_change = [](Link& /*link*/) {};
  std::function<void(Link&, const Reply&)> on_reply = [](Link& /*link*/, const Reply& /*reply*/) {};

 private:
  void link_up(Link& link) override;
  void link_lost(Link& link, kvs_status why) override;
  void link_replied(Link& link, const Reply& reply) override;
  void check_by(Time time) override { timer_.run_by(time); }
  void check(Time now);
  void disconnect(const Link& link);
  All::iterator erase(All::iterator link);

  Jobs& jobs_;
  FlushOrders& orders_;
  // Links have an I/O thread that no client's request goes through.
  zmq::context_t context_;
  Link::Shared shared_;
  Timer timer_{shared_.reactor.timers, [this](Time now) { check(now); }};
  All links_;
};

// Each address is an item. A peer that refuses fails at once, and one that is silent at the deadline.
class Linking final : public Task {
 public:
  Linking(uint64_t id, Hold& hold, Links& links, std::vector<Address> addresses, Time deadline)
      : Task(id, hold, addresses.size(), deadline), links_(links), addresses_(std::move(addresses)) {}

  void start(Time now);
  void link_up(Link& link, Time now) override { link_lost(link, KVS_OK, now); }
  void link_lost(Link& link, kvs_status why, Time now) override;

 private:
  bool stop(Time /*now*/) override { return true; }
  [[nodiscard]] std::string waiting_for() const override { return "peer " + addresses_[final_items()].text(); }

  Links& links_;
  std::vector<Address> addresses_;
  std::vector<LinkRef> opened_ = std::vector<LinkRef>(items());
};

class Unlinking final : public Task {
 public:
  Unlinking(uint64_t id, Hold& hold, Links& links, std::vector<Address> addresses, bool force, Time deadline)
      : Task(id, hold, addresses.size(), deadline), links_(links), addresses_(std::move(addresses)), force_(force) {}

  void start(Time now);
  void tick(Time now) override;

 private:
  bool stop(Time /*now*/) override { return true; }
  [[nodiscard]] std::string waiting_for() const override {
    return "the transfers of peer " + addresses_[final_items()].text();
  }

  Links& links_;
  std::vector<Address> addresses_;
  bool force_;
};

}  // namespace kvside

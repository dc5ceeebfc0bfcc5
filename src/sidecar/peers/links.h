// The table of links, and the tasks that change it.
#pragma once

#include "sidecar/loop/task.h"
#include "sidecar/peers/link.h"
#include "sidecar/removal/flush_orders.h"
#include "ucx/engine.h"

namespace kvside {

// Jobs share the links that they use, so a link that only this table has is idle.
class Links final : Link::Listener {
 public:
  using All = std::vector<std::shared_ptr<Link>>;

  Links(const Config& config, Reactor& reactor, uint64_t incarnation, ucx::Engine& engine, Jobs& jobs,
        FlushOrders& orders, const ClusterKeys& keys = {});

  [[nodiscard]] const All& all() const { return links_; }
  // These two are null if there is none, and pass over links that drain. The second finds only one that is up.
  [[nodiscard]] std::shared_ptr<Link> find(const Address& address) const;
  [[nodiscard]] std::shared_ptr<Link> find(uint64_t incarnation) const;
  // Finds or makes the link, and connects it unless it is silent. Throws KVS_LIMIT.
  std::shared_ptr<Link> open(const Address& address, Time now);
  // The same, and throws if the peer is known to be away.
  std::shared_ptr<Link> reach(const Address& address, Time now);
  // Finds or makes the link, which keeps its back-off. Throws KVS_LIMIT.
  std::shared_ptr<Link> demand(const Address& address, Time now);
  // Takes it out of use. It goes once it is idle.
  void drain(Link& link);
  // Links with another key than the first are replaced: at once if theirs is gone, and otherwise as they drain.
  void set_keys(const ClusterKeys& keys, Time now);

  // Call after every turn of the reactor.
  void tick(Time now);
  [[nodiscard]] Time next_check() const { return next_check_; }

  // For those who use links and are no job. The last gets the replies whose ids have this bit.
  static constexpr uint64_t kNoJob = uint64_t{1} << 63U;
  std::function<void(Link&)> on_change;
  std::function<void(Link&, const Reply&)> on_reply;

 private:
  void link_up(Link& link) override;
  void link_lost(Link& link, kvs_status why) override;
  void link_replied(Link& link, const Reply& reply) override;
  void check_by(Time time) override { next_check_ = std::min(next_check_, time); }
  void disconnect(const Link& link);
  All::iterator erase(All::iterator link);

  ucx::Engine& engine_;
  Jobs& jobs_;
  FlushOrders& orders_;
  // Links have an I/O thread that no client's request goes through.
  zmq::context_t context_;
  Link::Shared shared_;
  Time next_check_ = Time::max();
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
  Links::All opened_ = Links::All(items());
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
  std::vector<std::pair<size_t, std::weak_ptr<Link>>> draining_;  // With the item.
};

}  // namespace kvside

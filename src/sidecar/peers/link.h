// The request connection to one peer. It connects when a lock needs it, so a peer that is away costs no CPU.
#pragma once

#include <boost/intrusive_ptr.hpp>
#include <memory>

#include "payload/engine.h"
#include "protocol/cluster_key.h"
#include "protocol/dialer.h"
#include "protocol/messages.h"
#include "sidecar/loop/config.h"
#include "sidecar/loop/workers.h"

namespace kvside {

class Link {
 public:
  enum class State {
    kDown,        // Refused or closed. The next lock tries again.
    kConnecting,  // Locks wait for the link.
    kUp,
    kSilent,  // Locks skip the link until the peer answers a pending hello.
    kSelf,    // The address is this node's own, so one list of peers can serve every node.
  };

  enum class Use {
    kLocks,      // Every lock that misses asks this peer.
    kTransfers,  // A transfer opened the link. It stays for the next transfer while it is up.
    kDraining,
    kDemand,  // The directory named the peer. The link stays, in any state, until it is idle.
  };

  struct Traffic {
    void add(uint64_t more, bool over_rdma) {
      bytes += more;
      bytes_rdma += over_rdma ? more : 0;
    }

    uint64_t bytes = 0, bytes_rdma = 0;
  };

  // wake() and send() call only check_by().
  struct Listener {
    virtual void link_up(Link& link) = 0;
    // Every request that had no reply is lost, and so are the leases. `incarnation` is still the old one.
    virtual void link_lost(Link& link, kvs_status why) = 0;
    // The reply to the hello comes here too, just before link_up().
    virtual void link_replied(Link& link, const Reply& reply) = 0;
    virtual void check_by(Time deadline) = 0;

   protected:
    ~Listener() = default;
  };

  struct Shared {
    zmq::context_t& context;
    Reactor& reactor;
    Listener& listener;
    uint64_t incarnation;
    Millis timeout;
    payload::Engine& engine;
    std::shared_ptr<const ClusterKey> key;  // Null with no cluster key. A link keeps the key that it was made with.
  };

  Link(Shared shared, Address address) : shared_(std::move(shared)), address_(std::move(address)) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();  // NOLINT(bugprone-exception-escape): an open socket always gives its descriptor.

  // Connects if that is due, and returns whether a lock should count on this link.
  bool wake(Time now);
  // Ends the back-off, since some peer has just started and may be this one. Returns false if the link was in a longer
  // back-off than that of a refusal.
  bool retry(Time now);
  // Returns false if it is not up, or too much is queued.
  bool send(Request request, Time now);
  // A lease at the peer lasts this long, and is renewed once in each timeout.
  [[nodiscard]] uint64_t lease_life_ms() const { return 3 * shared_.timeout.count(); }
  void renew(uint64_t lease, Time now) { send({.verb = "renew", .timeout_ms = lease_life_ms(), .target = lease}, now); }
  void close(Time now, std::string_view cause = "it was unlinked") { lose(State::kDown, cause, now); }

  [[nodiscard]] unsigned broken_transfers() const { return broken_transfers_; }
  void transfer_succeeded() { broken_transfers_ = 0; }
  void transfer_broke(Time now);

  // Acts on the deadline, if that has passed.
  void tick(Time now);
  [[nodiscard]] Time deadline() const { return awaited_ != 0 || resolver_ ? deadline_ : Time::max(); }

  // Some LinkRef points to the link.
  [[nodiscard]] bool is_in_use() const { return users_ != 0; }
  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] uint64_t incarnation() const { return incarnation_; }
  [[nodiscard]] const ClusterKey* key() const { return shared_.key.get(); }
  // remote() and door() are for the engine. Links share their streams if they lead to one process with one key.
  [[nodiscard]] uint64_t remote() const { return incarnation_ ^ (shared_.key ? shared_.key->id() : 0); }
  [[nodiscard]] const payload::Door& door() const { return door_; }
  // Why it cannot be used.
  [[nodiscard]] std::string trouble() const;

  Use use = Use::kTransfers;
  Time last_used;
  std::string_view role;  // As last heard.
  std::string software;
  Traffic pulled, served;

 private:
  friend void intrusive_ptr_add_ref(Link* link) { ++link->users_; }
  friend void intrusive_ptr_release(Link* link) { --link->users_; }

  void dial(State state, Time now);
  void connect(const std::string& host);
  void fail(std::string_view cause, Time now);
  void fail_as_dialed(Time now);
  void hang_up();
  void lose(State state, std::string_view cause, Time now);
  bool receive();
  void check_user(const zmq::message_t& frame) const;
  void check_transport(const Reply& hello) const;
  void greeted(const Reply& hello, const char* host, Time now);

  Shared shared_;
  Address address_;
  std::optional<Background> resolver_;  // Only while the name is being resolved.
  std::unique_ptr<Dialer> dialer_;
  State state_ = State::kDown;
  uint64_t incarnation_ = 0;
  payload::Door door_{{"*", 0}};
  size_t awaited_ = 0;  // A peer answers at once and in order, so a count is enough.
  Time dialed_, deadline_, retry_at_, rest_until_;
  unsigned broken_transfers_ = 0, users_ = 0;
  std::string last_cause_;
};

// Marks a link as in use. The table owns the link, and closes only those that are not in use.
using LinkRef = boost::intrusive_ptr<Link>;

}  // namespace kvside

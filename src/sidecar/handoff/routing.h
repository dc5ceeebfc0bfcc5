// Decides where the tickets of routed queues and of groups go, and takes them back from places that have failed.
#pragma once

#include "sidecar/handoff/remote_forwarder.h"

namespace kvside {

class Routing {
 public:
  // `peers` is null without --listen.
  Routing(Queues& queues, Peers* peers);

  // Call after any change of queues, routes, members or marks.
  void reconfigure();
  // Call for each name that Queues lists as changed.
  void queue_changed(const std::string& name);
  // Moves the forwarders that have something to do. Returns whether any did.
  bool step(Time now);
  [[nodiscard]] Time next_check() const { return next_check_; }

  // The queue's tickets go to routes, and not to consumers.
  [[nodiscard]] bool is_routed(const Queue& queue) const { return !routes_of(queue).empty(); }
  // Throws KVS_INVALID if such a route cannot work, as in a loop on this node.
  void check_route(const Queue& source, const std::string& place) const;
  void check_has_peers() const { need_peers(peers_); }
  // The forwarder stays, and follows its place, for as long as the result is kept.
  std::shared_ptr<const Forwarder> probe(const std::string& place);
  [[nodiscard]] const Forwarder& forwarder(const std::string& place) const { return *forwarders_.at(place).forwarder; }

 private:
  struct Entry {
    std::unique_ptr<Forwarder> forwarder;
    size_t probes = 0;
    std::set<std::string> groups;  // The groups that the place is a member of.
    bool has_route = false;
    bool may_have_orphans = false;  // Legs whose route has been unbound.
    bool was_gone = false, was_draining = false;
    Time next_step = Time::max();
  };

  Entry& entry_of(const std::string& place);
  [[nodiscard]] const Queue* merger_of(const Queue& queue) const;
  [[nodiscard]] const std::vector<std::string>& routes_of(const Queue& queue) const;
  [[nodiscard]] bool leads_to(const std::string& from, const std::set<std::string>& wanted,
                              std::set<std::string>& seen) const;
  [[nodiscard]] bool has_failed(const Queue& group, const std::string& member) const;
  [[nodiscard]] bool is_usable(const Queue& group, const std::string& member) const;
  [[nodiscard]] bool has_usable(const Queue& group) const;

  void assign(Ticket& ticket, const std::vector<std::string>& places);
  void spread(Queue& group);
  [[nodiscard]] const std::string& choose(const Queue& group, const Ticket& ticket) const;
  void stick(const Ticket& ticket, const std::string& member);
  void merge(Queue& group);
  void fail_over(const Queue& group);
  void review(Entry& entry);

  Queues& queues_;
  Peers* peers_;
  std::map<std::string, Entry> forwarders_;
  std::set<std::string> due_;
  Time next_check_ = Time::max();
  std::map<std::string, std::string> mergers_;  // From a member to the group whose routes it follows.

  using Request = std::pair<uint64_t, std::string>;  // A group's id, and a request's.
  std::map<Request, std::string> sticky_;
  std::deque<Request> sticky_order_;
};

// Checks a place, and spells it in the one way. Throws KVS_INVALID.
std::string parse_place(std::string_view text);
inline bool is_remote(std::string_view place) { return place.find('/') != std::string_view::npos; }

}  // namespace kvside

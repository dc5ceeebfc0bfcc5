// The verbs that clients on this node may use.
#pragma once

#include "sidecar/peers.h"
#include "sidecar/reports.h"
#include "sidecar/sessions.h"

namespace kvside {

class Service {
 public:
  // `peers` is null without --listen.
  Service(zmq::context_t& context, Reactor& reactor, const std::string& endpoint, Records& records, const Fd& lock_file,
          Store& store, Peers* peers);

  // Call after every turn of the reactor. Returns when to call again at the latest.
  Time tick(Time now);

 private:
  // A request whose reply waits for a lease's task.
  struct Waiter {
    Caller caller;
    uint64_t first, at_least;
    Time deadline;
  };

  void handle(const Request& request, const Caller& caller);
  void hello(const Request& request, const Caller& caller);
  void ping(const Request& request, const Caller& caller);
  void close(const Request& request, const Caller& caller);
  void lookup(const Request& request, const Caller& caller);
  void lock(const Request& request, const Caller& caller);
  void join(const Request& request, const Caller& caller);
  void result(const Request& request, const Caller& caller);
  void unlock(const Request& request, const Caller& caller);
  void reserve(const Request& request, const Caller& caller);
  void commit(const Request& request, const Caller& caller);
  void remove(const Request& request, const Caller& caller);
  void flush(const Request& request, const Caller& caller);
  void list(const Request& request, const Caller& caller);
  void report(const Request& request, const Caller& caller);

  Session& session_of(const Request& request);
  HoldId new_hold(const Request& request);
  bool release(HoldId id);
  bool release_ended();
  std::vector<NamespaceId> open_spaces(const Request& request);
  NamespaceId find_space(const Request& request) const;
  [[nodiscard]] std::optional<size_t> progress(HoldId lease) const;
  void send_lease(const Caller& caller, const Hold& lease, uint64_t first);
  bool try_answer(HoldId id, const Waiter& waiter, Time now);

  Records& records_;
  Store& store_;
  Peers* peers_;
  Sessions sessions_;
  Router router_;
  LockCounters counters_;
  std::multimap<HoldId, Waiter> waiters_;
  std::vector<std::tuple<Caller, NamespaceId, uint64_t>> flushes_;  // With the number of objects.
  Time started_ = Clock::now(), next_liveness_check_, next_waiter_check_;
};

}  // namespace kvside

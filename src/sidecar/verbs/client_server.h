// The verbs that clients on this node may use.
#pragma once

#include "sidecar/clients/event_stream.h"
#include "sidecar/clients/sessions.h"
#include "sidecar/handoff/peer_queue_verbs.h"
#include "sidecar/handoff/ticket_verbs.h"
#include "sidecar/monitor/reports.h"
#include "sidecar/verbs/transfer_verbs.h"

namespace kvside {

class ClientServer {
 public:
  // `peers` is null without --listen.
  ClientServer(zmq::context_t& context, Reactor& reactor, const std::string& endpoint,
               const std::string& events_endpoint, Records& records, const Fd& lock_file, std::span<char> arena,
               Fetches& fetches, Jobs& jobs, Removals& removals, Peers* peers);

  // Call after every turn of the reactor. Returns when to call again at the latest.
  Time tick(Time now);

 private:
  void handle(const Request& request, const Caller& caller);
  void hello(const Request& request, const Caller& caller);
  void ping(const Request& request, const Caller& caller);
  void close(const Request& request, const Caller& caller);
  void lookup(const Request& request, const Caller& caller);
  void lock(const Request& request, const Caller& caller);
  void prefetch(const Request& request, const Caller& caller);
  void join(const Request& request, const Caller& caller);
  void result(const Request& request, const Caller& caller);
  void unlock(const Request& request, const Caller& caller);
  void verify(const Request& request, const Caller& caller);
  void reserve(const Request& request, const Caller& caller);
  void commit(const Request& request, const Caller& caller);
  void cache(const Request& request, const Caller& caller);
  template <void (TransferVerbs::*kStart)(HoldId, const Request&, Time)>
  void start(const Request& request, const Caller& caller);
  void progress(const Request& request, const Caller& caller);
  void ready(const Request& request, const Caller& caller);
  void cancel(const Request& request, const Caller& caller);
  void role(const Request& request, const Caller& caller);
  void survey(const Request& request, const Caller& caller);
  void drain(const Request& request, const Caller& caller);
  void resume(const Request& request, const Caller& caller);
  template <void (QueueVerbs::*kVerb)(HoldId, const Request&, const Caller&), bool kHolds = false>
  void at_queues(const Request& request, const Caller& caller);
  void take(const Request& request, const Caller& caller);
  void clear(const Request& request, const Caller& caller);
  void remove(const Request& request, const Caller& caller);
  void flush(const Request& request, const Caller& caller);
  void list(const Request& request, const Caller& caller);
  void events(const Request& request, const Caller& caller);
  template <Reply (*kVerb)(Store&, const Request&)>
  void at_store(const Request& request, const Caller& caller);
  void report(const Request& request, const Caller& caller);
  void set_log_level(const Request& request, const Caller& caller);

  Session& session_of(const Request& request);
  HoldId new_hold(const Request& request);
  Hold& start_lock(HoldId id, const Request& request);
  std::string report_on(std::string_view topic);
  bool release(HoldId id);
  bool release_ended();
  void release_dead();
  void answer_when_gone(Removals::Removal removal, const Caller& caller, uint64_t tickets = 0);
  [[nodiscard]] std::optional<size_t> final_keys_of(HoldId lease) const;
  void send_lease(const Caller& caller, const Hold& lease, uint64_t first);

  Records& records_;
  Fetches& fetches_;
  Store& store_;
  Jobs& jobs_;
  Removals& removals_;
  Peers* peers_;
  TransferVerbs transfers_;
  Sessions sessions_;
  RequestServer router_;
  EventStream publisher_;
  QueueManager manager_;
  QueueVerbs queue_verbs_;
  std::optional<PeerQueueVerbs> peer_queue_verbs_;
  LockCounters counters_;
  std::optional<HoldId> made_;  // What new_hold() gave the request that is being handled.
  Time started_ = Clock::now(), next_liveness_check_;
};

}  // namespace kvside

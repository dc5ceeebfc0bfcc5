#pragma once

#include <thread>

#include "client/leases.h"
#include "client/session.h"
#include "client/tasks.h"

namespace kvside {

// The client's background thread. It follows running tasks, and delivers the releases that no call has carried. The
// thread starts when it is first needed, and sleeps while there is nothing to do.
class Watcher {
 public:
  Watcher(Session& session, Leases& leases, Tasks& tasks) : session_(session), leases_(leases), tasks_(tasks) {}
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher();

  // Throws if there can be no thread.
  void start();
  // Call after start(), once a task runs or should stop.
  void wake() const { signal_->raise(); }
  // Releases what has this id with no wait.
  void give_up(uint64_t id);

 private:
  void run();
  void turn();
  Time follow_leases(Time now);
  Time follow_tasks(Time now);
  bool follow(Request request);
  Time deliver_releases(Time now);
  void take(const Reply& reply);
  uint64_t send(Request request);

  Session& session_;
  Leases& leases_;
  Tasks& tasks_;
  std::once_flag started_;
  std::optional<Signal> signal_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> is_ticking_ = false;  // The thread will look for releases without being woken.
  std::atomic<bool> has_new_releases_ = false;
  std::thread thread_;

  // Only the thread uses the members below. A request counts as sent only on the connection that carried it.
  std::unique_ptr<Dialer> dialer_;
  uint64_t connection_ = 0;
  std::map<uint64_t, uint64_t> target_of_request_;
  std::set<uint64_t> followed_, stopped_;
  uint64_t release_request_ = 0;
  std::vector<uint64_t> releases_;  // The releases in that request, or else the ones seen at the last tick.
  Time next_tick_;
};

}  // namespace kvside

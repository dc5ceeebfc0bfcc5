#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "client/news.h"
#include "client/view.h"

namespace kvside {

// What a client knows of its leases. It sends nothing, and is safe to share between threads.
class Leases {
 public:
  struct Asked {
    size_t keys;
    Time deadline;  // Past which the task counts as ended, whatever has become of the sidecar.
    bool is_join = false;
    std::shared_ptr<const void> delivery;  // Of a ticket: what its kvs_delivery points into.
    bool is_cut = false;                   // The query has more keys than the lock could name.
  };
  // A lease whose task runs.
  struct Running {
    uint64_t id;
    size_t final_keys;
    Time deadline;
  };

  explicit Leases(News& news) : news_(news) {}

  // Takes the reply to a lock or a join.
  void add(uint64_t id, const Asked& asked, const Reply& reply, std::shared_ptr<const Arena> arena);
  // Takes the reply to a `result` that asked for all that follows the final keys.
  void advance(uint64_t id, const Reply& reply);
  void end_task(uint64_t id, kvs_status shortfall);
  [[nodiscard]] std::vector<Running> running() const;

  // Each of these throws KVS_NOT_FOUND if there is no such lease.
  kvs_status result(uint64_t id, size_t at_least, Millis wait, kvs_lock_result& result);
  void remove(uint64_t id);
  // Makes the keys misses, and returns those that the sidecar must hear of.
  std::vector<uint64_t> remove_keys(uint64_t id, std::span<const size_t> indices);
  void check(uint64_t id);
  bool is_delivery(uint64_t id);
  std::shared_ptr<const Arena> arena(uint64_t id);

  // Leases that hold the objects at these addresses, each with as many of their entries as fit a request.
  [[nodiscard]] std::map<uint64_t, std::vector<uint64_t>> entries_at(std::set<const void*> addresses) const;
  [[nodiscard]] bool empty() const;

 private:
  struct Lease {
    Asked asked;
    std::shared_ptr<const Arena> arena;
    uint64_t incarnation;
    bool each;
    std::vector<kvs_object> objects;  // Never moves, since results point into it.
    kvs_lock_result result;
  };

  static std::vector<kvs_object> locate(const Arena& arena, const Reply& reply);
  static void take(Lease& lease, const Reply& reply, std::span<const kvs_object> objects);
  Lease& get(uint64_t id);
  void announce(uint64_t id, bool has_ended);

  News& news_;
  mutable std::mutex mutex_;
  std::condition_variable progress_;
  std::map<uint64_t, Lease> leases_;
  std::set<uint64_t> running_;
};

}  // namespace kvside

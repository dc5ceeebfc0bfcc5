#pragma once

#include <functional>

#include "client/leases.h"
#include "client/session.h"
#include "client/watcher.h"

struct kvs_namespace {
  std::string name;
  std::string layout;
  std::atomic<uint64_t> id = 0;  // As the sidecar last gave it. It lets a lookup read the index.
};

// The calls of kvside.h, once their arguments have been checked. They throw what the C API returns.
// Reading is in client.cpp, storing in writer.cpp, and moving in mover.cpp.
struct kvs_client {
 public:
  kvs_client(const std::string& directory, const kvs_options& options);
  kvs_client(const kvs_client&) = delete;
  kvs_client& operator=(const kvs_client&) = delete;
  ~kvs_client();

  static kvside::Request request_for(std::string_view verb, std::span<kvs_namespace* const> spaces, kvside::Keys keys);
  static kvside::Request request_for(std::string_view verb, const kvs_query& query);
  // As many keys from `first` on as one request can name.
  static kvs_query part_of(const kvs_query& query, size_t first);

  size_t lookup(const kvs_query& query, uint8_t* found);
  size_t ask_lookup(const kvs_query& query, uint8_t* found);
  kvs_id lock(const kvs_query& query);
  kvs_id join(kvs_lease_token token);
  // With `targets`, it copies the objects there on the way.
  void check(std::span<const kvs_object> objects, void* const* targets, kvs_status* statuses);
  void unlock(kvs_id lease);
  void unlock_keys(kvs_id lease, std::span<const size_t> indices);

  kvs_id reserve(const kvs_batch& batch, const size_t* sizes, kvs_slot* slots);
  // With `values`, it first copies them into the slots.
  void commit(kvs_id id, const kvs_bytes* values, kvs_status* statuses);
  void abort(kvs_id id);
  void abort_async(kvs_id id);
  void put(const kvs_batch& batch, const kvs_bytes* values, kvs_status* statuses);

  kvs_id create_cache(kvside::Request request, void*& data);
  void destroy_cache(kvs_id id);
  // Starts a task, which writes what has the id `destination`. With a null `task`, it waits for the end.
  kvside::Tasks::Outcome run_task(kvside::Request request, uint64_t destination, kvs_id* task);
  void cancel(kvs_id task);
  kvside::Tasks::Outcome end_task(kvs_id task, kvside::Millis wait, bool disown);

  std::shared_ptr<const kvside::Arena> arena_of(kvs_id id);

  // Sends a request that makes something to hold, and hands the answer to `keep`. If either throws, nothing stays
  // held. Returns the new id.
  kvs_id acquire(kvside::Request& request, const std::function<void(kvside::Answer&)>& keep);
  // Sends a request that ends its target, which ends even if this throws.
  kvside::Answer finish(kvside::Request request);

  kvside::Session session;
  std::atomic<uint64_t> near = 0;  // As in a request.
  kvside::News news;
  kvside::Leases leases{news};
  kvside::Tasks tasks{news};
  kvside::Watcher watcher{session, leases, tasks};

 private:
  struct Reservation {
    std::shared_ptr<const kvside::Arena> arena;
    std::vector<kvs_slot> slots;
    std::vector<uint64_t> sizes;
  };

  size_t lookup_part(const kvs_query& query, uint8_t* found);
  kvside::Answer ask_to_hold(kvside::Request& request);
  // Returns why the sidecar could not be told, or nothing.
  std::string report_damage(std::set<const void*> objects);
  Reservation take_reservation(kvs_id id);
  [[nodiscard]] size_t threads_for(size_t bytes) const;
  [[nodiscard]] uint64_t time_for(uint64_t timeout_ms) const;

  size_t copy_threads_;
  std::mutex writable_mutex_;
  std::map<kvs_id, Reservation> reservations_;
  std::map<kvs_id, std::shared_ptr<const kvside::Arena>> caches_;
};

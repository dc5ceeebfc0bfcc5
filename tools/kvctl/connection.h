// Owners for libkvside's handles. A failed call throws kvside::Error with the library's own message.
#pragma once

#include <kvside.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kvctl {

void check(kvs_status status);

struct Endpoint {
  std::string dir;  // Empty selects the library's default, as does a timeout of 0.
  std::string space = "default";
  uint32_t timeout_ms = 0;
};

struct ObjectInfo {
  std::string key;
  uint64_t size;
  uint32_t checksum;
};

// How a task, or a call with many items, has ended.
struct Outcome {
  kvs_status status;
  std::string cause;
  std::vector<kvs_status> statuses;
};

// A session, and the namespace that it works in.
class Connection {
 public:
  explicit Connection(const Endpoint& endpoint);

  void use_namespace(const std::string& name);
  [[nodiscard]] kvs_client* client() const { return client_.get(); }
  // Opens it on first use, so that reports work while the sidecar has no room for another namespace.
  [[nodiscard]] kvs_namespace* space() const;

  [[nodiscard]] kvs_batch batch(std::span<const kvs_bytes> keys, kvs_bytes parent = {}) const;
  [[nodiscard]] size_t lookup(std::span<const kvs_bytes> keys, uint32_t flags = 0) const;
  // Returns how many of the keys were there.
  [[nodiscard]] size_t remove(std::span<const kvs_bytes> keys) const;
  [[nodiscard]] std::vector<ObjectInfo> list(bool pinned = false) const;
  [[nodiscard]] std::string report(const char* topic) const;
  [[nodiscard]] Outcome push(std::span<const kvs_bytes> keys, const std::string& peer, uint64_t timeout_ms) const;
  // Waits for the task to end, and frees it.
  [[nodiscard]] Outcome finish(kvs_id task) const;

 private:
  std::unique_ptr<kvs_client, void (*)(kvs_client*)> client_{nullptr, kvs_close};
  std::string space_name_;
  mutable std::unique_ptr<kvs_namespace, void (*)(kvs_namespace*)> space_{nullptr, kvs_close_namespace};
};

class Lease {
 public:
  // flags and timeout_ms are those of kvs_query.
  Lease(const Connection& connection, std::span<const kvs_bytes> keys, uint32_t flags, uint64_t timeout_ms);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { kvs_unlock_async(client_, id_); }

  // Waits for the task to end. The result's objects live as long as this lease.
  [[nodiscard]] kvs_lock_result wait() const;

 private:
  kvs_client* client_;
  kvs_id id_ = 0;
};

// Holds the keys in the arena, where pins, tickets and pushes need them, if this node has them in any tier.
class ReadBack : Lease {
 public:
  ReadBack(const Connection& connection, std::span<const kvs_bytes> keys)
      : Lease(connection, keys, KVS_QUERY_EACH | KVS_QUERY_LOCAL | KVS_QUERY_PEEK, 0) {
    (void)wait();
  }
};

}  // namespace kvctl

// libkvside with strings and owners. A call that returns no status throws kvside::Error when it fails.
#pragma once

#include <memory>

#include "base/bytes.h"
#include "rig/process.h"

namespace kvside::rig {

// Throws, with the library's message, unless the status is KVS_OK.
void check(kvs_status status);
// The reverse: what the call throws, or KVS_OK.
kvs_status status_of(const std::function<void()>& call);

// "PREFIX0", "PREFIX1" and so on.
Words numbered(const std::string& prefix, size_t count, size_t first = 0);
std::vector<kvs_bytes> views(const Words& words);
// Bytes that follow from the seed alone, and that differ between any two seeds in every aligned word.
std::string pattern(std::string_view seed, size_t size);

class Lease {
 public:
  Lease(kvs_client* client, kvs_id id) : client_(client), id_(id) {}
  Lease(Lease&& other) noexcept : client_(other.client_), id_(std::exchange(other.id_, 0)) {}
  Lease& operator=(Lease&&) = delete;
  ~Lease() {
    if (id_ != 0) kvs_unlock(client_, id_);
  }

  [[nodiscard]] kvs_id id() const { return id_; }
  // These three wait for the task to end.
  [[nodiscard]] kvs_lock_result result() const;
  [[nodiscard]] size_t hits() const { return result().hits; }
  // The object in place, or nothing for a miss.
  [[nodiscard]] std::optional<std::string_view> bytes(size_t index) const;
  kvs_status unlock() { return kvs_unlock(client_, std::exchange(id_, 0)); }

 private:
  kvs_client* client_;
  kvs_id id_;
};

struct Reservation {
  kvs_status status = KVS_OK;
  kvs_id id = 0;
  std::vector<kvs_slot> slots;
};

// A session, and the namespace that it works in.
class Client {
 public:
  explicit Client(const std::string& dir, uint32_t timeout_ms = 20000);

  [[nodiscard]] kvs_client* get() const { return client_.get(); }
  [[nodiscard]] kvs_namespace* space() const { return space_.get(); }
  [[nodiscard]] kvs_status use(const std::string& name, const char* layout = nullptr);

  // These two borrow from the client and the arguments.
  [[nodiscard]] kvs_batch batch(Keys keys, std::string_view parent = "", uint32_t flags = 0) const;
  [[nodiscard]] kvs_query query(Keys keys, uint32_t flags = 0, uint64_t timeout_ms = 0) const;

  [[nodiscard]] kvs_status put(const Words& keys, const Words& values, std::string_view parent = "",
                               uint32_t flags = 0) const;
  // Stores pattern(key, size) under each key.
  void store(const Words& keys, size_t size, std::string_view parent = "", uint32_t flags = 0) const;
  [[nodiscard]] Reservation reserve(const Words& keys, size_t size) const;

  [[nodiscard]] size_t lookup(const Words& keys, uint32_t flags = 0) const;
  [[nodiscard]] Lease lock(const Words& keys, uint32_t flags = 0, uint64_t timeout_ms = 0) const;
  [[nodiscard]] std::optional<std::string> read(const std::string& key) const;

  // These two return how many objects went.
  size_t remove(const Words& keys) const;  // NOLINT(modernize-use-nodiscard)
  size_t flush() const;                    // NOLINT(modernize-use-nodiscard)
  // Sorted.
  [[nodiscard]] Words list() const;

  [[nodiscard]] std::string report(const char* topic) const;
  [[nodiscard]] uint64_t stat(const std::string& name) const;

 private:
  std::unique_ptr<kvs_client, void (*)(kvs_client*)> client_{nullptr, kvs_close};
  std::unique_ptr<kvs_namespace, void (*)(kvs_namespace*)> space_{nullptr, kvs_close_namespace};
  kvs_namespace* spaces_ = nullptr;  // What a query points to.
};

// A client for each rank of a sharded model, in the namespaces "rank0", "rank1" and so on.
class Ranks {
 public:
  Ranks(const std::string& dir, size_t count);

  const Client& operator[](size_t rank) const { return clients_[rank]; }
  // These two name all ranks, for the first client.
  [[nodiscard]] kvs_query query(Keys keys) const;
  [[nodiscard]] Lease lock(Keys keys) const;

 private:
  std::vector<Client> clients_;
  std::vector<kvs_namespace*> spaces_;
};

}  // namespace kvside::rig

// Where the object store's files lie: in S3, or in a shared folder. Every call blocks, so only workers make them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "base/posix.h"

namespace kvside::object_store {

// Ties a request to the memory that it uses. The request loop can cut the tie at any time, and has the memory back at
// once, so a store that hangs holds nothing of the arena.
class Tether {
 public:
  // Runs `touch`, and notes that the request has got further. Throws KVS_CANCELLED once the tie is cut.
  void advance(const std::function<void()>& touch = [] {}) {
    const std::scoped_lock guard(mutex_);
    if (is_cut_) throw Error(KVS_CANCELLED, "the request was given up");
    touch();
    last_advance_ = Clock::now();
  }
  void cut() {
    is_cut_ = true;
    const std::scoped_lock guard(mutex_);
  }

  [[nodiscard]] bool is_cut() const { return is_cut_; }
  // Time::min() until the request has begun.
  [[nodiscard]] Time last_advance() const { return last_advance_; }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_cut_ = false;
  std::atomic<Time> last_advance_ = Time::min();
};

// A bucket calls these two only through the tether.
using Sink = std::function<void(std::string_view next_bytes)>;
// Fills all of `next_bytes`.
using Stream = std::function<void(std::span<char> next_bytes)>;

struct Body {
  uint64_t size = 0;
  std::function<Stream()> open;  // Each try starts again.
};

// get() throws KVS_NOT_FOUND for a file that is missing, KVS_CORRUPT for one that is too short, and KVS_DENIED for one
// that this node may not read. Any other exception is a failure of the store.
class Bucket {
 public:
  Bucket() = default;
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  virtual ~Bucket() = default;

  // Visits the names that sort after `after`, in any order.
  virtual void list(const std::string& after, const std::function<void(std::string_view)>& visit, Tether& tether) = 0;
  virtual void get(const std::string& name, uint64_t offset, uint64_t size, const Sink& sink, Tether& tether) = 0;
  // The file appears whole, or not at all.
  virtual void put(const std::string& name, const Body& body, Tether& tether) = 0;
  // A missing file is no error.
  virtual void remove(const std::string& name, Tether& tether) = 0;

  std::atomic<uint64_t> requests = 0;  // With each retry, and each page of a listing.
};

// These two take what follows the scheme of --object-store, and throw KVS_INVALID. Neither reaches for the store.
std::shared_ptr<Bucket> s3_bucket(std::string_view place);
// Unless the files are encrypted, a folder that another user could write to is refused.
std::shared_ptr<Bucket> folder_bucket(std::string_view place, bool is_encrypted);

}  // namespace kvside::object_store

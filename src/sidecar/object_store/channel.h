#pragma once

#include <map>

#include "sidecar/loop/workers.h"
#include "sidecar/object_store/bucket.h"

namespace kvside::object_store {

// Runs one kind of request on threads of its own. A request that gets nowhere is given up. After a failure the channel
// closes for a while, which doubles with each failure in a row.
class Channel {
 public:
  // It may run on after it has been given up, so it must own all that it does not reach through the tether.
  using Work = std::function<void(Bucket&, Tether&)>;
  // Runs on the request loop, with KVS_OK or what the work has thrown.
  using Done = std::function<void(kvs_status)>;

  Channel(Reactor& reactor, std::shared_ptr<Bucket> bucket, size_t threads, Millis patience);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  // Returns the id of the request.
  uint64_t post(Work work, Done done);
  // The request touches nothing more, and its Done never runs.
  void cancel(uint64_t id);
  void reopen() { opens_at_ = Time::min(); }

  [[nodiscard]] size_t pending() const { return requests_.size(); }
  [[nodiscard]] Time opens_at() const { return opens_at_; }
  [[nodiscard]] bool is_open(Time now) const { return now >= opens_at_; }
  // Empty unless the last request has failed.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }
  [[nodiscard]] uint64_t errors() const { return errors_; }

 private:
  struct Pending {
    std::shared_ptr<Tether> tether;
    Done done;
    Time posted;
  };

  void end(uint64_t id, kvs_status status, const std::string& cause);
  void give_up_stalled(Time now);

  std::shared_ptr<Bucket> bucket_;
  Millis patience_;
  std::map<uint64_t, Pending> requests_;
  uint64_t last_id_ = 0, errors_ = 0;
  Millis pause_{0};
  Time opens_at_ = Time::min(), last_success_ = Time::min();
  std::string trouble_;
  Timer watch_;
  Background workers_;
};

}  // namespace kvside::object_store

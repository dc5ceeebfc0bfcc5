// One-sided reads through one device, on a thread of its own. Any thread may call; the calls only queue work.
//
// A rail is a connection from a reader's card to an owner's. UCX would keep the owner's end for ever, unless the owner
// makes that end itself. UCX pairs the nth endpoints that two workers make to each other, so both ends count.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "ucx/worker.h"

namespace kvside::ucx {

struct Get {
  uint64_t from;  // In the owner's arena.
  char* to;
  uint64_t size;
};

// What an owner needs to make its end of a rail.
struct Join {
  uint64_t count = 0;  // The rails that this reader's card has ever made to that card.
  std::string worker_address;
};

class Card {
 public:
  // Runs on the card's thread, once nothing more is written.
  using Done = std::function<void(bool has_worked)>;

  Card(const Device& device, Millis stall) : device_(device), stall_(stall), context_(device, stall) {}
  Card(const Card&) = delete;
  Card& operator=(const Card&) = delete;
  ~Card();

  // Call once all cards are made. The thread registers the arena, and calls `registered` with "" or why it could not.
  void start(std::span<char> arena, std::function<void(std::string)> registered);
  // The other calls need this.
  [[nodiscard]] bool is_ready() const { return is_ready_; }
  // The key is good for as long as the caller keeps it, unless its worker jams.
  std::shared_ptr<const Key> lend_key();

  // These two return the rail.
  uint64_t connect(const Key& key, Join& join);
  uint64_t accept(std::shared_ptr<const Key> lent, Join join);
  void close(uint64_t rail);

  void read(uint64_t rail, std::vector<Get> gets, Done done);
  // Reads one byte and drops it.
  void probe(uint64_t rail, Done done) { read(rail, {{0, &probed_, 1}}, std::move(done)); }

 private:
  struct Batch {
    std::vector<Get> gets;
    Done done;
    size_t issued = 0, ended = 0;
    bool has_failed = false;
  };
  struct Reads {
    std::deque<Batch> batches;
    std::deque<Operation> flights;
  };

  void post(std::function<void()> command);
  void run();
  bool retire(uint64_t rail, Reads& reads);
  bool issue(uint64_t rail, Reads& reads);
  [[nodiscard]] bool is_jammed(const Worker& worker) const;
  void sleep();
  void renew(std::unique_ptr<Worker>& worker);

  Device device_;
  Millis stall_;
  Context context_;
  // UCX would join the two directions between a pair of workers into one connection, which either side could then
  // close under the other.
  std::unique_ptr<Worker> reading_ = std::make_unique<Worker>(context_), serving_ = std::make_unique<Worker>(context_);
  std::atomic<bool> is_ready_ = false;
  std::atomic<uint64_t> last_id_ = 0;
  std::map<uint64_t, Reads> reads_;
  std::multimap<uint64_t, uint64_t> accepted_;  // The endpoints of each rail that this card serves.
  std::map<size_t, uint64_t> accepts_;          // By the hash of a reader's address.
  char probed_ = 0;
  bool is_stopping_ = false;

  std::mutex mutex_;  // Also for replacing a worker.
  std::shared_ptr<const Key> key_;
  std::map<size_t, uint64_t> connects_;  // By the hash of an owner's address.
  std::vector<std::function<void()>> commands_;
  Signal has_commands_;
  std::thread thread_;
};

}  // namespace kvside::ucx

// Keeps this node's membership and hints in the directory, on a thread of its own, and learns the other members.
#pragma once

#include <condition_variable>
#include <thread>

#include "sidecar/cluster/index_schema.h"

namespace kvside {

class IndexPublisher {
 public:
  // A hint that nobody repeats lasts this long, so those of a node that has gone for good do not stay.
  static constexpr std::chrono::seconds kHintLife = std::chrono::hours(3);

  using Changes = std::vector<std::pair<Hint, bool>>;  // Each hint, and whether its object is stored.
  struct State {
    bool is_up = false;         // Every shard takes this node's updates.
    bool is_answering = false;  // Some shard answers, so a search may succeed.
    std::deque<std::string> shards;
    std::string trouble = "it has not answered yet";
    std::shared_ptr<const Members> members = std::make_shared<Members>();
    uint64_t refills = 0;  // Goes up whenever the directory may lack any of this node's hints.
    uint64_t updates = 0;
    size_t backlog = 0;
  };

  // The publisher sends one heartbeat in each `timeout`.
  IndexPublisher(const ValkeyServer& server, Member self, Millis timeout);
  // Leaves the directory, if that answers.
  ~IndexPublisher();

  void describe(Member self);
  void tell(const Changes& changes);
  [[nodiscard]] State state() const;

  Signal news;  // Raised after each beat, and after a batch that was large.

 private:
  using Backlog = std::unordered_map<Hint, bool>;

  void run();
  bool beat(const Member& self, Millis life, bool& lacks_hints);
  bool check_parts(bool& lacks_hints);
  void send(const Backlog& batch);

  mutable std::mutex mutex_;
  std::condition_variable woken_;
  Member self_;
  State state_;
  Backlog backlog_;
  bool has_overflowed_ = false, must_beat_ = true, is_stopping_ = false;

  // The thread's own.
  Valkey valkey_;
  Millis interval_;
  Time member_until_;
  std::string number_, version_;
  std::array<std::string, Valkey::kParts> marks_;
  size_t next_part_ = 0;
  Backlog failed_;
  std::thread thread_;
};

}  // namespace kvside

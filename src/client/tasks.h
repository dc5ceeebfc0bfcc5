#pragma once

#include <condition_variable>
#include <map>

#include "client/news.h"
#include "protocol/messages.h"

namespace kvside {

// What a client knows of its tasks. It sends nothing, and is safe to share between threads.
//
// A task's end tells its owner that the memory stands still. So no clock ends one here: only the sidecar's word, or
// its death.
class Tasks {
 public:
  struct Running {
    uint64_t id;
    size_t final_items;
    bool should_stop;
  };
  struct Outcome {
    // Throws unless it is KVS_OK.
    void check() const;

    kvs_status status = KVS_RUNNING;
    std::string cause;
    std::vector<kvs_status> statuses;  // This never moves once it has items, since results point into it.
  };

  explicit Tasks(News& news) : news_(news) {}

  // Takes the reply to the request that started the task. `destination` is the id of what the task writes, or 0.
  void add(uint64_t id, uint64_t destination, const Reply& reply);
  // A request has timed out, and may yet start the task. The task will be stopped, and ends with this cause.
  void add_unanswered(uint64_t id, uint64_t destination, std::string_view cause);
  // advance() and lose() return whether the task has now ended and has no owner. advance() takes the reply to a
  // `progress` request that asked for every item after the final ones.
  [[nodiscard]] bool advance(uint64_t id, const Reply& reply);
  [[nodiscard]] bool lose(uint64_t id);
  [[nodiscard]] std::vector<Running> running() const;
  [[nodiscard]] bool is_written(uint64_t destination) const;
  [[nodiscard]] bool empty() const;

  // Each of these throws KVS_NOT_FOUND if there is no such task.
  kvs_status result(uint64_t id, size_t at_least, Millis wait, kvs_task_result& result);
  kvs_status wait(std::span<const kvs_id> ids, size_t at_least, Millis wait, kvs_status* statuses);
  void check(uint64_t id);
  // Returns whether it runs.
  bool stop(uint64_t id);
  // Waits for the end, and removes the task. A task that still runs stays; with `disown`, it is removed when it ends.
  Outcome take(uint64_t id, Millis wait, bool disown);

 private:
  struct Task {
    uint64_t destination;
    Outcome outcome;
    size_t final_items = 0;
    bool should_stop = false, was_answered = true, has_owner = true;
  };

  Task& get(uint64_t id);
  static void read(Task& task, const Reply& reply);
  static void end(Task& task, kvs_status status, std::string_view cause);
  bool announce(uint64_t id);

  News& news_;
  mutable std::mutex mutex_;
  std::condition_variable progress_;
  std::map<uint64_t, Task> tasks_;
  std::set<uint64_t> running_;
};

}  // namespace kvside

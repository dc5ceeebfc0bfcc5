#pragma once

#include <functional>
#include <map>
#include <set>

#include "protocol/messages.h"
#include "sidecar/store/holds.h"

namespace kvside {

class Session {
 public:
  // Requests on different sockets overtake each other, so a release can come before the request that it ends.
  // The session remembers its latest releases one by one, and all older ones as a number that requests must pass.
  void note_released(uint64_t id);
  [[nodiscard]] bool has_released(uint64_t id) const { return id <= floor_ || released_.contains(id); }
  // A request that was let in and has waited since goes by this alone.
  [[nodiscard]] bool has_given_up(uint64_t id) const { return released_.contains(id); }

  SessionRecord* label = nullptr;

 private:
  static constexpr size_t kReleasedMax = 256;

  std::set<uint64_t> released_;
  uint64_t floor_ = 0;
};

// The clients that are attached. Each lives for as long as it holds the lock on its byte of the lock file.
class Sessions {
 public:
  Sessions(Records& records, const Holds& holds, const Fd& lock_file);

  // Throws KVS_NO_SESSION if the lock is not held, and KVS_LIMIT if the table is full.
  void open(uint64_t id, uint64_t pid, std::string_view name, uint64_t unix_ms);
  // The session joins `ended`.
  void close(uint64_t id);
  // Null if there is no such session.
  Session* find(uint64_t id);
  // Throws KVS_NO_SESSION.
  Session& of(const Request& request);
  // The id of the hold that the request makes. Throws if the session has released that id, or uses it for another verb.
  HoldId new_hold(const Request& request);

  [[nodiscard]] bool is_alive(uint64_t id) const { return sessions_.contains(id) && is_byte_locked(lock_file_, id); }

  // Closes the dead among those that hold something, and among all.
  void check_holders();
  void check_all();

  [[nodiscard]] const std::map<uint64_t, Session>& all() const { return sessions_; }

  // Owners whose holds are still to be released.
  std::set<uint64_t> ended;

 private:
  std::span<SessionRecord> labels_;
  const Holds& holds_;
  const Fd& lock_file_;
  std::map<uint64_t, Session> sessions_;
};

}  // namespace kvside

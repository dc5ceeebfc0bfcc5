#pragma once

#include <mutex>
#include <set>

#include "client/presence.h"
#include "client/spinner.h"
#include "client/view.h"
#include "protocol/dialer.h"

namespace kvside {

struct Answer {
  // Throws the sidecar's refusal, if this is one.
  void check() const;

  std::unique_ptr<zmq::message_t> frame;
  Reply reply;  // Points into the frame.
  std::shared_ptr<const View> view;
  bool was_resent = false;  // An earlier copy of the request may have been carried out.
};

// One client's attachment to a sidecar, and to each that follows it in the same directory. Safe to share between
// threads: no mutex is held while a call waits.
class Session {
 public:
  Session(const std::string& directory, const kvs_options& options);

  // Numbers the request, and sends it until it is answered. Throws KVS_TIMEOUT, but returns a refusal.
  Answer ask(Request& request) { return ask(request, deadline_of(request)); }
  Answer ask(Request& request, Time deadline);
  // The same, and throws a refusal.
  Answer call(Request request);

  // Adds the lease or reservation to those that every request asks to release, until one is answered.
  void give_up(uint64_t id);
  [[nodiscard]] std::vector<uint64_t> given_up() const;
  void forget(std::span<const uint64_t> released);

  [[nodiscard]] Request hello() const;
  [[nodiscard]] uint64_t next_request_id() { return ++last_request_id_; }
  [[nodiscard]] std::unique_ptr<Dialer> dial(zmq::socket_type type);
  [[nodiscard]] zmq::socket_t subscriber() { return {context_, zmq::socket_type::sub}; }
  [[nodiscard]] const Paths& paths() const { return paths_; }
  [[nodiscard]] std::shared_ptr<const View> view() const;
  [[nodiscard]] const Presence& presence() const { return presence_; }
  [[nodiscard]] Time deadline_of(const Request& request) const {
    return Clock::now() + timeout_ + Millis(request.wait_ms);
  }
  [[nodiscard]] Millis timeout() const { return timeout_; }

 private:
  Answer exchange(const Request& request, Time deadline);
  Answer exchange(Dialer& dialer, const Request& request, Time deadline);
  [[nodiscard]] std::string frame_of(const Request& request, Time deadline) const;
  void attach(Time deadline);
  std::shared_ptr<const View> view_for(const Reply& reply);
  [[noreturn]] void throw_timeout(bool connected) const;

  Presence presence_;  // First, so that the lock outlives every mapping.
  Paths paths_;
  Millis timeout_;
  std::string name_;
  uint32_t flags_;
  zmq::context_t context_;
  std::atomic<uint64_t> last_request_id_ = 0;
  Spinner spinner_;

  std::mutex opening_mutex_;  // Lets one thread at a time map a new view.
  mutable std::mutex mutex_;  // Guards the rest.
  std::vector<std::unique_ptr<Dialer>> idle_;
  std::set<uint64_t> given_up_;
  std::shared_ptr<const View> view_;
};

// Waits until one of the items is readable, a signal arrives, or the time has come.
void wait_for(std::span<zmq::pollitem_t> items, Time deadline);

}  // namespace kvside

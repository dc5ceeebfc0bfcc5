#include "client/watcher.h"

#include <csignal>

namespace kvside {
namespace {

// A release waits between one and two ticks for a call that can carry it.
constexpr Millis kTick{2};
constexpr Millis kPauseAfterError{20};
// How soon the tasks of a sidecar that has died end.
constexpr Millis kLivenessInterval{10};

// The application's handlers expect to run on its own threads.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

Watcher::~Watcher() {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  signal_->raise();
  thread_.join();
}

void Watcher::give_up(uint64_t id) {
  session_.give_up(id);
  start();
  has_new_releases_ = true;
  if (!is_ticking_.exchange(true)) wake();
}

void Watcher::start() {
  std::call_once(started_, [this] {
    signal_.emplace();
    dialer_ = session_.dial(zmq::socket_type::dealer);
    const BlockedSignals blocked;
    thread_ = std::thread([this] { run(); });
  });
}

void Watcher::run() {
  while (!is_stopping_) {
    try {
      turn();
    } catch (const std::exception&) {
      // No caller is there to tell. Locks still end at their deadlines.
      std::this_thread::sleep_for(kPauseAfterError);
    }
  }
}

void Watcher::turn() {
  dialer_->update();
  if (dialer_->connected() && connection_ != dialer_->connections()) {
    target_of_request_.clear();
    followed_.clear();
    stopped_.clear();
    release_request_ = 0;
    if (send(session_.hello()) != 0) connection_ = dialer_->connections();
  }
  const Time now = Clock::now();
  const Time next = std::min({follow_leases(now), follow_tasks(now), deliver_releases(now)});
  std::array<zmq::pollitem_t, 3> items{{{nullptr, signal_->fd(), ZMQ_POLLIN, 0},
                                        {dialer_->socket.handle(), 0, ZMQ_POLLIN, 0},
                                        {dialer_->monitor.handle(), 0, ZMQ_POLLIN, 0}}};
  wait_for(items, next);
  if (items[0].revents != 0) signal_->clear();
  while (const auto frame = dialer_->receive()) {
    Reply reply;
    decode(frame->to_string_view(), reply);
    take(reply);
  }
}

// Keeps one such request waiting at the sidecar for each target. Returns false if it could not be sent.
bool Watcher::follow(Request request) {
  const uint64_t target = request.target;
  if (followed_.contains(target)) return true;
  request.at_least = request.first + 1;
  const uint64_t id = send(std::move(request));
  if (id == 0) return false;
  target_of_request_.emplace(id, target);
  followed_.insert(target);
  return true;
}

Time Watcher::follow_leases(Time now) {
  Time next = Time::max();
  // Listed before the look at the lock, so that none of them can be a later sidecar's.
  const std::vector<Leases::Running> running = leases_.running();
  const bool is_lost = !running.empty() && !dialer_->connected() && !session_.presence().is_sidecar_alive();
  for (const Leases::Running& lease : running) {
    if (is_lost || now >= lease.deadline) {
      leases_.end_task(lease.id, is_lost ? KVS_STALE : KVS_TIMEOUT);
      continue;
    }
    const bool is_followed = follow({.verb = "result",
                                     .timeout_ms = static_cast<uint64_t>(timeout_until(lease.deadline, now)),
                                     .target = lease.id,
                                     .first = lease.final_keys});
    next = std::min({next, lease.deadline, !is_followed && dialer_->connected() ? now + kTick : Time::max()});
    if (!dialer_->connected()) next = std::min(next, now + kLivenessInterval);
  }
  return next;
}

Time Watcher::follow_tasks(Time now) {
  // Listed before the look at the lock, so that none of them can be a later sidecar's.
  const std::vector<Tasks::Running> running = tasks_.running();
  if (running.empty()) return Time::max();
  if (!dialer_->connected()) {
    if (session_.presence().is_sidecar_alive()) return now + kLivenessInterval;
    for (const Tasks::Running& task : running) {
      if (tasks_.lose(task.id)) give_up(task.id);
    }
    return Time::max();
  }
  for (const Tasks::Running& task : running) {
    // `progress` goes first: if the task has not started by then, it never will.
    if (!follow({.verb = "progress", .timeout_ms = kTimeoutMsMax, .target = task.id, .first = task.final_items})) {
      return now + kTick;
    }
    if (!task.should_stop || stopped_.contains(task.id)) continue;
    if (send({.verb = "cancel", .target = task.id}) == 0) return now + kTick;
    stopped_.insert(task.id);
  }
  return Time::max();
}

Time Watcher::deliver_releases(Time now) {
  // A new connection or a reply will wake the thread.
  if (!dialer_->connected()) return Time::max();
  if (release_request_ != 0 && now < next_tick_ + session_.timeout()) return next_tick_ + session_.timeout();
  if (now < next_tick_) return next_tick_;
  std::vector<uint64_t> waiting = session_.given_up();
  const bool is_overdue = !waiting.empty() && std::ranges::binary_search(releases_, waiting.front());
  releases_ = std::move(waiting);
  release_request_ = is_overdue ? send({.verb = "ping", .release = releases_}) : 0;

  // The thread keeps ticking while releases keep coming, so a busy client never pays for waking the thread.
  is_ticking_ = false;
  if (!has_new_releases_.exchange(false) && releases_.empty()) return Time::max();
  is_ticking_ = true;
  return next_tick_ = now + kTick;
}

void Watcher::take(const Reply& reply) {
  if (const auto asked = target_of_request_.extract(reply.id)) {
    const uint64_t id = asked.mapped();
    followed_.erase(id);
    stopped_.erase(id);
    leases_.advance(id, reply);
    if (tasks_.advance(id, reply)) give_up(id);
  } else if (reply.id == release_request_) {
    session_.forget(releases_);
    release_request_ = 0;
  }
}

// Returns the request's id, or 0 if it could not be sent.
uint64_t Watcher::send(Request request) {
  request.id = session_.next_request_id();
  request.session = session_.presence().id();
  return dialer_->connected() && dialer_->send(encode(request)) ? request.id : 0;
}

}  // namespace kvside

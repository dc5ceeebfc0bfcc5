#include "client/watcher.h"

#include <csignal>

namespace kvside {
namespace {

// A release waits between one and two of these for a call to carry it.
constexpr Millis kTick{2};
constexpr Millis kPauseAfterError{20};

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
      // No caller is there to tell. Tasks still end at their deadlines.
      std::this_thread::sleep_for(kPauseAfterError);
    }
  }
}

void Watcher::turn() {
  dialer_->update();
  if (dialer_->connected() && connection_ != dialer_->connections()) {
    lease_of_request_.clear();
    followed_.clear();
    release_request_ = 0;
    if (send(session_.hello()) != 0) connection_ = dialer_->connections();
  }
  const Time now = Clock::now();
  const Time next = std::min(follow_tasks(now), deliver_releases(now));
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

Time Watcher::follow_tasks(Time now) {
  Time next = Time::max();
  for (const Leases::Running& lease : leases_.running()) {
    if (now >= lease.deadline) {
      leases_.end_task(lease.id, KVS_TIMEOUT);
      continue;
    }
    next = std::min(next, lease.deadline);
    if (followed_.contains(lease.id)) continue;
    const uint64_t request = send({.verb = "result",
                                   .timeout_ms = static_cast<uint64_t>(timeout_until(lease.deadline, now)),
                                   .target = lease.id,
                                   .first = lease.final_keys,
                                   .at_least = lease.final_keys + 1});
    if (request != 0) {
      lease_of_request_.emplace(request, lease.id);
      followed_.insert(lease.id);
    } else if (dialer_->connected()) {
      next = std::min(next, now + kTick);
    }
  }
  return next;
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

  // It keeps ticking while releases keep coming, so that a busy client never pays for waking it.
  is_ticking_ = false;
  if (!has_new_releases_.exchange(false) && releases_.empty()) return Time::max();
  is_ticking_ = true;
  return next_tick_ = now + kTick;
}

void Watcher::take(const Reply& reply) {
  if (const auto asked = lease_of_request_.extract(reply.id)) {
    followed_.erase(asked.mapped());
    leases_.advance(asked.mapped(), reply);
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

#include "net/loops.h"

#include <sys/epoll.h>

#include <array>
#include <csignal>

namespace kvside {

void Waker::operator()() const {
  if (loop != nullptr) loop->wake(actor);
}

Loop::Loop() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  epoll_event mail{.events = EPOLLIN | EPOLLET};
  if (!epoll_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, has_mail_.fd(), &mail) != 0) {
    throw_errno("cannot create an epoll descriptor");
  }
  thread_ = std::thread([this] { run(); });
}

Waker Loop::add(std::unique_ptr<Actor> actor, int socket) {
  Waker waker;
  {
    const std::lock_guard lock(mutex_);
    if (is_stopping_) return waker;
    waker = actor->waker = {this, ++last_actor_};
    epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.u64 = waker.actor}};
    if (socket >= 0 && epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0)
      throw_errno("cannot watch a socket");
    added_.emplace(waker.actor, Entry{std::move(actor)});
  }
  waker();
  return waker;
}

void Loop::post(std::function<void()> work) {
  std::unique_lock lock(mutex_);
  work_.push_back(std::move(work));
  lock.unlock();
  wake(0);
}

void Loop::wake(uint64_t actor) {
  std::unique_lock lock(mutex_);
  woken_.push_back(actor);
  if (!std::exchange(is_asleep_, false)) return;
  lock.unlock();
  has_mail_.raise();
}

void Loop::wake_all() {
  post([this] {
    for (const auto& [id, entry] : actors_) wake(id);
  });
}

void Loop::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_mail_.raise();
  thread_.join();
  actors_.clear();
  added_.clear();
}

void Loop::run() {
  pthread_setname_np(pthread_self(), "kvsided-stream");
  // Neither sendfile() nor OpenSSL can be told not to raise it.
  sigset_t broken_pipe;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);

  std::array<epoll_event, 64> events{};
  std::vector<uint64_t> due;
  for (std::vector<std::function<void()>> work;; work.clear(), due.clear()) {
    std::unique_lock lock(mutex_);
    const int timeout = !woken_.empty() ? 0 : schedule_.empty() ? -1 : timeout_until(schedule_.begin()->first);
    is_asleep_ = timeout != 0;
    lock.unlock();
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
    lock.lock();
    if (is_stopping_) return;
    is_asleep_ = false;
    actors_.merge(added_);
    work.swap(work_);
    due.swap(woken_);
    lock.unlock();

    // NOLINTNEXTLINE(readability-redundant-casting): no reference can bind to a packed field.
    for (int event = 0; event < count; ++event) due.push_back(uint64_t{events.at(event).data.u64});
    const Time now = Clock::now();
    for (auto next = schedule_.begin(); next != schedule_.end() && next->first <= now; ++next)
      due.push_back(next->second);
    std::ranges::sort(due);
    due.erase(std::unique(due.begin(), due.end()), due.end());
    for (const auto& each : work) each();
    for (const uint64_t id : due) step(id);
  }
}

void Loop::step(uint64_t id) {
  const auto found = actors_.find(id);
  if (found == actors_.end()) return;
  Entry& entry = found->second;
  const Actor::Next next = entry.actor->step();
  if (next == entry.due) return;
  schedule_.erase({entry.due, id});
  if (!next) return (void)actors_.erase(found);
  if ((entry.due = *next) != Actor::kWhenWoken) schedule_.emplace(entry.due, id);
}

}  // namespace kvside

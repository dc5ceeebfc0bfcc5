#include "ucx/engine.h"

#include <poll.h>
#include <pthread.h>

#include <algorithm>

namespace kvside::ucx {
namespace {

// In the middle of a stream the thread naps, and is not woken by every packet. That spares the sending CPU an interrupt
// for each packet, and takes the packets in larger batches.
constexpr std::chrono::microseconds kNap{10}, kStreamGap{300};

}  // namespace

Engine::Engine(std::span<char> arena, const SocketAddress& address, const Devices& devices, Millis stall,
               Secrets secrets)
    : context_(std::make_unique<Context>(arena, address.is_ipv6() ? Context::Network::kIpv6 : Context::Network::kIpv4,
                                         devices.interfaces, address.port())),
      messenger_(std::make_unique<Worker>(*context_)),
      rdma_(devices.rdma_ports.empty() ? nullptr : std::make_unique<Rdma>(arena, devices)),
      routes_(*messenger_, rdma_ ? &rdma_->reading : nullptr, devices.demands_rdma, stall, warnings_),
      reads_(*messenger_, rdma_ ? &rdma_->reading : nullptr, routes_, arena),
      serves_(*messenger_, arena, rdma_ ? rdma_->serving.key() : Key(), devices.demands_rdma, warnings_),
      port_(static_cast<Worker&>(*messenger_).listen(address)) {
  if (rdma_) workers_.insert(workers_.end(), {&rdma_->reading, &rdma_->serving});
  start(std::move(secrets));
}

Engine::Engine(std::span<char> arena, std::unique_ptr<Messenger> tunnel, Millis stall, Secrets secrets)
    : messenger_(std::move(tunnel)),
      routes_(*messenger_, nullptr, false, stall, warnings_),
      reads_(*messenger_, nullptr, routes_, arena),
      serves_(*messenger_, arena, Key(), false, warnings_) {
  start(std::move(secrets));
}

void Engine::start(Secrets secrets) {
  serves_.admit(std::move(secrets));
  thread_ = std::thread([this] { run(); });
}

Engine::~Engine() {
  post([this] { stopping_ = true; });
  thread_.join();
}

const char* Engine::transport() const {
  if (!context_) return "curve";
  return rdma_ ? "rdma" : "tcp";
}

const char* Engine::transport(uint64_t remote) const {
  if (!rdma_) return transport();
  const std::lock_guard lock(mutex_);
  const auto found = paths_.find(remote);
  if (found == paths_.end() || found->second == Route::Path::kUnknown) return "";
  return found->second == Route::Path::kRdma ? "rdma" : "tcp";
}

void Engine::admit(Secrets secrets) {
  post([this, secrets = std::move(secrets)] { serves_.admit(secrets); });
}

void Engine::connect(uint64_t remote, const Door& door) {
  if (rdma_) post([=, this] { routes_.open(remote, door); });
}

void Engine::read(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request,
                  std::vector<Range> into, ReadOptions options) {
  post([=, this, read_request = std::move(read_request), into = std::move(into)]() mutable {
    reads_.start(transfer, remote, door, std::move(read_request), std::move(into), options);
  });
}

void Engine::cancel(uint64_t transfer) {
  post([=, this] { reads_.cancel(transfer); });
}

void Engine::disconnect(uint64_t remote) {
  post([=, this] { routes_.close(remote); });
}

void Engine::serve(Asked ask, uint64_t tag, std::vector<Range> from) {
  post([=, this, ask = std::move(ask), from = std::move(from)]() mutable { serves_.start(ask, tag, std::move(from)); });
}

void Engine::refuse(const Asked& ask) {
  post([this, channel = ask.channel, transfer = ask.transfer] { serves_.refuse(channel, transfer); });
}

void Engine::stop_serving(uint64_t tag) {
  post([=, this] { serves_.stop(tag); });
}

Engine::News Engine::take_news() {
  has_news_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(news_, {});
}

void Engine::post(std::function<void()> command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
  }
  has_commands_.raise();
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "kvsided-ucx");
  std::vector<std::function<void()>> commands;
  std::vector<Landed> landed;
  Time last_active;
  while (!stopping_) {
    {
      const std::lock_guard lock(mutex_);
      commands.swap(commands_);
    }
    for (const auto& command : commands) command();
    bool active = !commands.empty();
    commands.clear();
    // Queued commands run before confirm(). The store posts stop_serving() before it reuses a range, so a stale send is
    // never confirmed.
    serves_.confirm();
    for (Messenger* worker : workers_) active |= worker->progress();
    active |= serves_.pump();
    active |= reads_.pump();

    const Time now = Clock::now();
    const Time due = reads_.report(now, landed);
    publish(landed);
    if (active) {
      last_active = now;
    } else if (now - last_active < kStreamGap) {
      std::this_thread::sleep_for(kNap);
    } else {
      sleep_until(due, now);
    }
  }
}

void Engine::publish(std::vector<Landed>& landed) {
  const bool any = !landed.empty() || !serves_.asked.empty() || !warnings_.empty() || serves_.strangers != 0;
  if (!any && !routes_.has_changed()) return;
  const auto hand_over = [](auto& from, auto& to) {
    std::ranges::move(from, std::back_inserter(to));
    from.clear();
  };
  {
    const std::lock_guard lock(mutex_);
    hand_over(landed, news_.landed);
    hand_over(serves_.asked, news_.asked);
    hand_over(warnings_, news_.warnings);
    news_.strangers += std::exchange(serves_.strangers, 0);
    if (routes_.has_changed()) paths_ = routes_.take_paths();
  }
  if (any) has_news_.raise();
}

void Engine::sleep_until(Time due, Time now) {
  std::vector<pollfd> fds{{has_commands_.fd(), POLLIN, 0}};
  for (Messenger* worker : workers_) {
    if (!worker->arm()) return;
    fds.push_back({worker->fd(), POLLIN, 0});
  }
  poll(fds.data(), fds.size(), timeout_until(due, now));
  if (fds[0].revents != 0) has_commands_.clear();
}

}  // namespace kvside::ucx

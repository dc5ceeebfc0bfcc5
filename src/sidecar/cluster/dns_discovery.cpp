#include "sidecar/cluster/dns_discovery.h"

#include <condition_variable>
#include <thread>

#include "sidecar/loop/log.h"

namespace kvside {
namespace {

constexpr int kTimeoutsBetweenLookups = 5;

std::set<std::string> hosts_of(const std::string& name) {
  std::set<std::string> hosts;
  try {
    for (const ucx::SocketAddress& address : ucx::SocketAddress::all(name, 0)) hosts.insert(address.host());
  } catch (const Error& error) {
    log(Level::kDebug, "{}", error.what());
  }
  return hosts;
}

}  // namespace

struct DnsDiscovery::Watch {
  void run(const std::vector<Name>& names, Millis interval) {
    for (std::unique_lock lock(mutex); !is_over; woken.wait_for(lock, interval, [&] { return is_over; })) {
      lock.unlock();
      std::vector<std::set<std::string>> fresh;
      for (const Name& name : names) fresh.push_back(hosts_of(name.given.host));
      lock.lock();
      found = std::move(fresh);
      signal.raise();
    }
  }

  std::mutex mutex;
  std::condition_variable woken;
  bool is_over = false;
  std::vector<std::set<std::string>> found;
  Signal signal;
};

DnsDiscovery::DnsDiscovery(const Config& config, Reactor& reactor, Links& links) : reactor_(reactor), links_(links) {
  for (const Address& address : config.peers) {
    if (!ucx::is_numeric(address.host)) names_.push_back({address});
  }
  if (names_.empty()) return;
  watch_ = std::make_shared<Watch>();
  std::thread(&Watch::run, watch_, names_, kTimeoutsBetweenLookups * config.peer_timeout).detach();
  reactor.watch(watch_->signal.fd(), [this] {
    const std::lock_guard lock(watch_->mutex);
    watch_->signal.clear();
    for (size_t index = 0; index < watch_->found.size(); ++index) follow(names_[index], watch_->found[index]);
    return false;
  });
}

DnsDiscovery::~DnsDiscovery() {
  if (!watch_) return;
  reactor_.forget(watch_->signal.fd());
  const std::lock_guard lock(watch_->mutex);
  watch_->is_over = true;
  watch_->woken.notify_one();
}

// While the name gives nothing, as when its server is away, the last answer stands.
void DnsDiscovery::follow(Name& name, std::set<std::string> hosts) {
  if (hosts.empty() || hosts == name.hosts || (name.hosts.empty() && hosts.size() == 1)) return;
  log(Level::kInfo, "the peer name {} stands for {} addresses", name.given.text(), hosts.size());
  const auto drop = [&](const Address& address) {
    if (const auto link = links_.find(address)) links_.drain(*link);
  };
  drop(name.given);
  for (const std::string& host : std::exchange(name.hosts, std::move(hosts))) {
    const auto lists_it = [&](const Name& other) {
      return other.given.port == name.given.port && other.hosts.contains(host);
    };
    if (std::ranges::none_of(names_, lists_it)) drop({host, name.given.port});
  }
  try {
    for (const std::string& host : name.hosts)
      links_.open({host, name.given.port}, Clock::now())->use = Link::Use::kLocks;
  } catch (const Error& error) {
    log(Level::kWarning, "{}; a cluster of this size needs --directory", error.what());
  }
}

}  // namespace kvside

#include "sidecar/cluster/dns_discovery.h"

#include "sidecar/loop/log.h"

namespace kvside {
namespace {

constexpr int kTimeoutsBetweenLookups = 5;

std::set<std::string> hosts_of(const std::string& name) {
  std::set<std::string> hosts;
  try {
    for (const SocketAddress& address : SocketAddress::all(name, 0)) hosts.insert(address.host());
  } catch (const Error& error) {
    log(Level::kDebug, "{}", error.what());
  }
  return hosts;
}

}  // namespace

DnsDiscovery::DnsDiscovery(const Config& config, Reactor& reactor, Links& links)
    : links_(links),
      interval_(kTimeoutsBetweenLookups * config.peer_timeout),
      timer_(reactor.timers, [this](Time /*now*/) { look_up(); }) {
  for (const Address& address : config.peers) {
    if (!is_numeric(address.host)) names_.push_back({address});
  }
  if (names_.empty()) return;
  resolver_.emplace(reactor, Background::AtEnd::kAbandon);
  look_up();
}

void DnsDiscovery::look_up() {
  resolver_->post([this, names = names_] {
    std::vector<std::set<std::string>> found;
    for (const Name& name : names) found.push_back(hosts_of(name.given.host));
    return [this, found] {
      for (size_t index = 0; index < found.size(); ++index) follow(names_[index], found[index]);
      timer_.run_by(Clock::now() + interval_);
    };
  });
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

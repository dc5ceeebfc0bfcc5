#include "sidecar/cluster/peer_server.h"

#include "protocol/key_file.h"
#include "sidecar/cluster/cluster.h"
#include "sidecar/loop/bind_port.h"
#include "ucx/tunnel.h"

namespace kvside {
namespace {

// They encrypt the payload, each connection on one of them.
constexpr unsigned kTunnelThreadsMax = 4;

ClusterKeys read_key_file(const std::string& path) {
  const KeyFile file(path, "--cluster-key");
  if (file.is_public) log(Level::kWarning, "every user can read {:?}; chmod 600 it", path);
  ClusterKeys keys;
  for (const std::string& key : file.keys) keys.push_back(std::make_shared<ClusterKey>(key));
  return keys;
}

std::unique_ptr<PeerAuth> make_auth(const Config& config, const ClusterKeys& keys, Reactor& reactor) {
  if (keys.empty()) return nullptr;
  const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, kTunnelThreadsMax);
  return std::make_unique<PeerAuth>(keys, reactor, config.transport == ucx::Transport::kCurve ? threads : 1);
}

}  // namespace

Peers::Place::Place(const Config& config)
    : address(config.listen->host, config.ucx_port),
      port(config.listen->port),
      devices(ucx::Devices::choose(config.transport, config.devices, address, config.size)),
      keys(config.cluster_key.empty() ? ClusterKeys() : read_key_file(config.cluster_key)) {
  if (!config.directory.empty()) directory.emplace(config.directory, config.directory_ca);
  if (directory && address.is_wildcard()) {
    throw Error(KVS_INVALID, "--directory tells others this node's --listen, so that cannot be a wildcard address");
  }
  const auto is_loopback = [](const std::string& interface) { return interface == "lo"; };
  if (!keys.empty() || (address.is_loopback() && std::ranges::all_of(devices.interfaces, is_loopback))) return;
  if (!config.insecure) {
    throw Error(KVS_INVALID,
                "to listen beyond loopback, give --cluster-key FILE (kvctl keygen FILE makes one), or --insecure to "
                "serve whoever asks");
  }
  log(Level::kWarning, "with --insecure, whoever reaches this node can read its cache and write to it");
}

void Peers::Place::check_port() const {
  bind_port({address.host(), port});
  bind_port(address);
}

Peers::Peers(const Config& config, const Place& place, zmq::context_t& context, Reactor& reactor,
             const Records& records, std::span<char> arena, Fetches& fetches, Jobs& jobs, Removals& removals)
    : jobs_(jobs),
      devices_(place.devices.text()),
      key_file_(config.cluster_key),
      endpoint_("tcp://" + Address{place.address.host(), place.port}.text()),
      auth_(make_auth(config, place.keys, reactor)),
      peer_limits_(fetches.store.objects, config.peer_limit_bytes),
      orders_(config, fetches.store, removals),
      engine_(make_engine(config, place, arena)),
      shared_{fetches, fetches.store, engine_, peer_limits_, orders_, records.incarnation(), config.peer_timeout},
      links_(config, reactor, records.incarnation(), engine_, jobs, orders_, place.keys),
      peer_leases_(fetches, engine_, jobs, links_, peer_limits_, orders_, records.incarnation()),
      router_(
          auth_ ? auth_->context() : context, reactor, records,
          is_tunnelled() ? RequestServer::kBehindTunnel : endpoint_,
          [this](const Request& request, const Caller& caller) { handle(request, caller); },
          auth_ && !is_tunnelled() ? auth_->guard() : Prepare()),
      push_handler_(shared_, jobs, links_, peer_leases_, router_) {
  if (!is_tunnelled()) endpoint_ = router_.endpoint();
  cluster_ = std::make_unique<Cluster>(config, place, *this, reactor, fetches.store, jobs);
  set_role(config.role, Clock::now());
  reactor.watch(engine_.fd(), [this] { return take_news(); });
}

// Jobs have links, which must go first.
Peers::~Peers() { jobs_.clear(); }

ucx::Engine Peers::make_engine(const Config& config, const Place& place, std::span<char> arena) {
  const ucx::Engine::Secrets secrets = auth_ ? auth_->secrets() : ucx::Engine::Secrets();
  if (config.transport != ucx::Transport::kCurve)
    return {arena, place.address, place.devices, config.peer_timeout, secrets};
  zmq::socket_t listener = listen_at(auth_->context(), endpoint_, auth_->guard());
  endpoint_ = listener.get(zmq::sockopt::last_endpoint);
  return {arena, std::make_unique<ucx::Tunnel>(auth_->context(), std::move(listener), RequestServer::kBehindTunnel),
          config.peer_timeout, secrets};
}

void Peers::reload_keys(Time now) {
  if (!auth_) return;
  try {
    const ClusterKeys keys = read_key_file(key_file_);
    auth_->set_keys(keys);
    engine_.admit(auth_->secrets());
    links_.set_keys(keys, now);
    log(Level::kInfo, "the cluster keys are now {}", fingerprints());
  } catch (const Error& error) {
    log(Level::kError, "{}; the keys stay {}", error.what(), fingerprints());
  }
}

void Peers::handle(const Request& request, const Caller& caller) {
  const Time now = Clock::now();
  const PeerAuth::Pass* pass = auth_ ? &auth_->check(router_.caller_user(), router_.caller_host()) : nullptr;
  orders_.learn(request.namespaces, request.orders);
  if (on_request(request, caller)) return;
  if (request.verb == "progress") return push_handler_.progress(request, caller, now);
  if (request.verb == "survey") {
    return cluster_->answer(request, now + answer_within(request),
                            [this, caller](Reply reply) { router_.send(caller, std::move(reply)); });
  }
  if (request.verb == "push") {
    // A node that drains says its role. Its objects may go to any node of the same.
    request.role == role() && request.destination.empty() ? check_takes_work() : check_may_receive();
    return push_handler_.push(request, caller, now);
  }
  if (request.verb == "open") check_may_send();
  if (request.verb == "hello") {
    for (const auto& link : links_.all()) {
      // The caller may be a peer that was away. Two nodes that cannot agree must not call each other for ever.
      if (link->retry(now) && link->use == Link::Use::kLocks) link->wake(now);
    }
  } else if (const auto link = request.role.empty() ? nullptr : links_.find(request.session)) {
    link->role = parse_role(request.role).value_or("");
  }
  peer_leases_.handle(request, caller, pass, router_, now);
}

bool Peers::fetch(Hold& lease, const Query& query, Millis timeout, Time now) {
  if (cluster_->is_draining()) return false;
  Links::All usable;
  for (const auto& link : links_.all()) {
    if (link->use != Link::Use::kLocks) continue;
    if (link->wake(now)) {
      usable.push_back(link);
    } else if (link->state() != Link::State::kSelf) {
      lease.shortfall = KVS_PEER_FAILED;
    }
  }
  if (usable.empty() && !cluster_->directory) return false;
  auto& fetch = jobs_.start<Fetch>(lease, now, shared_, usable, query, now, timeout);
  if (cluster_->directory && fetch.wants_peers()) cluster_->directory->find_peers(fetch, now);
  return true;
}

void Peers::tick(Time now) {
  links_.tick(now);
  peer_leases_.tick(now);
  if (cluster_->directory) cluster_->directory->tick(now);
}

Time Peers::next_check() const {
  const Time directory = cluster_->directory ? cluster_->directory->next_check() : Time::max();
  return std::min({links_.next_check(), peer_leases_.next_check(), directory});
}

void Peers::set_role(std::string_view role, Time now) {
  const std::optional<std::string_view> known = parse_role(role);
  if (!known)
    throw Error(KVS_INVALID, "{:?} is not a role; write prefill, decode or both", role.substr(0, kVerbBytesShown));
  router_.role = *known;
  cluster_->describe();
  for (const auto& link : links_.all()) link->send({.verb = "ping", .role = *known}, now);
}

void Peers::check_may_send() const {
  if (role() == kDecode) throw Error(KVS_DENIED, "{} is a decode node, which no transfer leaves", address());
}

void Peers::check_takes_work() const {
  if (cluster_->is_draining()) throw Error(KVS_DENIED, "{} is draining, and takes no new work", address());
}

void Peers::check_may_receive() const {
  check_takes_work();
  if (role() == kPrefill) throw Error(KVS_DENIED, "{} is a prefill node, which no transfer enters", address());
}

bool Peers::take_news() {
  ucx::Engine::News news = engine_.take_news();
  for (const std::string& warning : news.warnings) log(Level::kWarning, "{}", warning);
  if (news.strangers != 0) auth_->refusals.note("refused a reader that showed no secret", news.strangers);
  for (ucx::Asked& ask : news.asked) peer_leases_.serve(std::move(ask));
  for (const ucx::Landed& landed : news.landed) {
    jobs_.advance(landed.transfer, [&](Job& job) { job.landed(landed, Clock::now()); });
  }
  return false;
}

}  // namespace kvside

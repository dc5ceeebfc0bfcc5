#include "sidecar/cluster/peer_server.h"

#include "protocol/key_file.h"
#include "sidecar/loop/bind_port.h"
#include "ucx/tunnel.h"

namespace kvside {
namespace {

// ZeroMQ's I/O threads encrypt the payload. Each connection uses one thread.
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
  if (config.encrypts_by_default && !ucx::usable_ports().empty()) {
    log(Level::kInfo, "this host has RDMA ports, which --transport rdma would use, with the payload in the clear");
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

Peers::Peers(const Config& config, const Place& place, zmq::context_t& sockets, Reactor& reactor,
             const Records& records, std::span<char> arena, Fetches& fetches, Removals& removals)
    : devices(place.devices.text()),
      endpoint("tcp://" + Address{place.address.host(), place.port}.text()),
      auth(make_auth(config, place.keys, reactor)),
      limits(fetches.store.objects, config.peer_limit_bytes),
      orders(config, fetches.store, removals),
      engine(make_engine(config, place, arena)),
      context{
          fetches, engine, limits, orders, records.incarnation(), config.peer_timeout, role, config.spill_rate != 0},
      links(config, reactor, records.incarnation(), engine, fetches.jobs, orders, place.keys),
      server(auth ? auth->context() : sockets, reactor, records,
             is_tunnelled() ? RequestServer::kBehindTunnel : endpoint,
             auth && !is_tunnelled() ? auth->guard() : Prepare()),
      leases(context, links, role, reactor, server),
      pushes(context, links, leases, role, server),
      key_file_(config.cluster_key) {
  if (!is_tunnelled()) endpoint = server.endpoint();
  role.address = endpoint.substr(std::string_view("tcp://").size());
  set_role(config.role, Clock::now());
  reactor.watch(engine.fd(), [this] { return take_news(); });
  server.unknown_verb = "a peer cannot ask for";
  server.first = [this](const Request& request, const Caller& caller) {
    authenticate(caller);
    orders.learn(request.namespaces, request.orders);
  };
  server.serve("hello", [this](const Request& request, const Caller& caller) { greet(request, caller); });
  server.serve("ping", [this](const Request& request, const Caller& caller) {
    if (const LinkRef link = request.role.empty() ? nullptr : links.find(request.session))
      link->role = parse_role(request.role).value_or("");
    caller.reply({});
  });
}

ucx::Engine Peers::make_engine(const Config& config, const Place& place, std::span<char> arena) {
  const ucx::Engine::Secrets secrets = auth ? auth->secrets() : ucx::Engine::Secrets();
  if (config.transport != ucx::Transport::kCurve)
    return {arena, place.address, place.devices, config.peer_timeout, secrets};
  zmq::socket_t listener = listen_at(auth->context(), endpoint, auth->guard());
  endpoint = listener.get(zmq::sockopt::last_endpoint);
  return {arena, std::make_unique<ucx::Tunnel>(auth->context(), std::move(listener), RequestServer::kBehindTunnel),
          config.peer_timeout, secrets};
}

void Peers::reload_keys(Time now) {
  if (!auth) return;
  try {
    const ClusterKeys keys = read_key_file(key_file_);
    auth->set_keys(keys);
    engine.admit(auth->secrets());
    links.set_keys(keys, now);
    log(Level::kInfo, "the cluster keys are now {}", fingerprints());
  } catch (const Error& error) {
    log(Level::kError, "{}; the keys stay {}", error.what(), fingerprints());
  }
}

const PeerAuth::Pass* Peers::authenticate(const Caller& caller) const {
  return auth ? &auth->check(server.caller_user(caller), caller.host()) : nullptr;
}

void Peers::greet(const Request& hello, const Caller& caller) {
  const Time now = Clock::now();
  for (const auto& link : links.all()) {
    // The caller may be a peer that was away. Two nodes that cannot agree must not call each other for ever.
    if (link->retry(now) && link->use == Link::Use::kLocks) link->wake(now);
  }
  if (fault("peer.hello")) return;
  Reply reply{.version = negotiate(hello), .ucx_port = engine.port(), .software = KVSIDE_VERSION};
  if (const PeerAuth::Pass* pass = authenticate(caller)) {
    reply.proof = pass->key->proof;
    reply.secret = pass->secret;
  }
  orders.tell_latest(reply);
  caller.reply(std::move(reply));
}

void Peers::set_role(std::string_view name, Time now) {
  const std::optional<std::string_view> known = parse_role(name);
  if (!known)
    throw Error(KVS_INVALID, "{:?} is not a role; write prefill, decode or both", name.substr(0, kVerbBytesShown));
  server.role = role.name = *known;
  for (const auto& link : links.all()) link->send({.verb = "ping", .role = *known}, now);
}

bool Peers::take_news() {
  ucx::Engine::News news = engine.take_news();
  for (const std::string& warning : news.warnings) log(Level::kWarning, "{}", warning);
  if (news.strangers != 0) auth->refusals.note("refused a reader that showed no secret", news.strangers);
  for (ucx::Asked& ask : news.asked) leases.serve(std::move(ask));
  for (const ucx::Landed& landed : news.landed) {
    context.fetches.jobs.deliver(landed.transfer, [&](Job& job) { job.landed(landed, Clock::now()); });
  }
  return false;
}

}  // namespace kvside

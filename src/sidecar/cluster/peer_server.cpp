#include "sidecar/cluster/peer_server.h"

#include "sidecar/loop/bind_port.h"

namespace kvside {
namespace {

std::string text_of(const SocketAddress& address) { return Address{address.host(), address.port()}.text(); }

}  // namespace

Peers::Place::Place(const Config& config)
    : ports{{config.listen->host, config.listen->port},
            config.stream_port,
            config.cluster_key.empty() && !config.insecure},
      devices(payload::Devices::choose(config.transport, config.devices, ports.address, config.size)) {
  if (!config.directory.empty()) directory.emplace(config.directory, config.directory_ca);
  if (directory && ports.address.is_wildcard()) {
    throw Error(KVS_INVALID, "--directory tells others this node's --listen, so that cannot be a wildcard address");
  }
  if (config.encrypts_by_default && !payload::usable_ports().empty()) {
    log(Level::kInfo, "this host has RDMA ports, which --transport rdma would use, with the payload in the clear");
  }
  const auto is_loopback = [](const std::string& interface) { return interface == "lo"; };
  const bool stays_on_host = ports.address.is_loopback() && std::ranges::all_of(devices.interfaces, is_loopback) &&
                             std::ranges::all_of(devices.addresses, &SocketAddress::is_loopback, &OwnAddress::address);
  if (ports.is_for_own_user && !stays_on_host) {
    throw Error(KVS_INVALID,
                "to listen beyond loopback, give --cluster-key FILE (kvctl keygen FILE makes one), or --insecure to "
                "serve whoever asks");
  }
  if (config.cluster_key.empty() && config.insecure)
    log(Level::kWarning, "with --insecure, whoever reaches this node can read its cache and write to it");
}

void Peers::Place::check_port() const {
  bind_port(ports.address);
  for (const SocketAddress& address : ports.further(devices, ports.address.port())) bind_port(address);
}

Peers::Peers(const Config& config, const Place& place, const ClusterKeys& keys, zmq::context_t& sockets,
             Reactor& reactor, const Records& records, std::span<char> arena, int arena_file, Fetches& fetches,
             FlushOrders& flush_orders)
    : stream_port(config.stream_port),
      auth(keys.empty() ? nullptr : std::make_unique<PeerAuth>(keys, reactor)),
      limits(fetches.store.objects, config.peer_limit_bytes),
      orders(flush_orders),
      engine({arena, arena_file, place.devices, std::max<size_t>(config.streams, place.devices.addresses.size()),
              config.peer_timeout, place.ports.is_for_own_user},
             auth ? auth->secrets() : std::vector<Secret>()),
      listeners(place.ports, engine, reactor),
      context{
          fetches, engine, limits, orders, records.incarnation(), config.peer_timeout, role, config.spill_rate != 0},
      links(config, reactor, records.incarnation(), engine, fetches.jobs, orders, keys),
      server(auth ? auth->context() : sockets, reactor, records, "tcp://" + text_of(listeners.address()),
             listeners.hand_over(auth ? auth->guard() : Prepare())),
      leases(context, links, role, reactor, server),
      pushes(context, links, leases, role, server) {
  role.address = text_of(listeners.address());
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

void Peers::set_keys(const ClusterKeys& keys, Time now) {
  auth->set_keys(keys);
  engine.admit(auth->secrets());
  links.set_keys(keys, now);
}

const PeerAuth::Pass* Peers::authenticate(const Caller& caller) const {
  return auth ? &auth->check(server.caller_user(), caller.host()) : nullptr;
}

void Peers::greet(const Request& hello, const Caller& caller) {
  const Time now = Clock::now();
  for (const auto& link : links.all()) {
    // The caller may be a peer that was away. Two nodes that cannot agree must not call each other for ever.
    if (link->retry(now) && link->use == Link::Use::kLocks) link->wake(now);
  }
  if (fault("peer.hello")) return;
  const payload::Devices& devices = engine.settings().devices;
  Reply reply{.version = negotiate(hello),
              .ucx_port = stream_port,
              .software = KVSIDE_VERSION,
              .transport = name_of(devices.transport)};
  if (hello.transport.empty()) {
    log(Level::kWarning, "refused a peer on {}, which runs release 0.1.0 and so cannot exchange bytes", caller.host());
    throw Error(KVS_VERSION_MISMATCH, "release {} cannot exchange bytes with 0.1.0; upgrade this node", KVSIDE_VERSION);
  }
  std::vector<std::string> hosts;
  for (const OwnAddress& own : devices.addresses) hosts.push_back(own.address.host());
  for (const std::string& host : hosts) reply.hosts.push_back(as_bytes(host));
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
  payload::News news = engine.take_news();
  if (!news.failure.empty()) throw Error(KVS_SYSTEM, "{}", news.failure);
  for (const std::string& note : news.notes) log(Level::kInfo, "{}", note);
  for (const std::string& warning : news.warnings) log(Level::kWarning, "{}", warning);
  if (news.strangers != 0 && auth) auth->refusals.note("refused a stream that proved no secret", news.strangers);
  for (payload::Asked& ask : news.asked) leases.serve(std::move(ask));
  for (const payload::Landed& landed : news.landed) {
    context.fetches.jobs.deliver(landed.transfer, [&](Job& job) { job.landed(landed, Clock::now()); });
  }
  return false;
}

}  // namespace kvside

// Requests to a sidecar: from a client on its socket, and from a peer on its port.
#include "node.h"
#include "sidecar/peers/read_request.h"

namespace kvside::fuzz {
namespace {

// Starting a node costs far more than refusing a frame.
bool has_request(const std::vector<std::string_view>& frames) {
  return std::ranges::any_of(frames, [](std::string_view frame) { return try_decode<Request>(frame).has_value(); });
}

// A request may ask for its reply to be put off for a day.
std::string impatient(std::string_view frame) {
  std::optional<Request> request = try_decode<Request>(frame);
  if (!request || request->wait_ms <= 1) return std::string(frame);
  request->wait_ms = 1;
  return encode(*request);
}

bool run_requests(std::string_view input) {
  const std::vector<std::string_view> frames = split(input);
  if (!has_request(frames)) return false;
  bool is_valid = true;
  Config config = fresh_config();
  {
    Node node(config);
    for (const std::string_view frame : frames) is_valid &= node.ask(impatient(frame)).status <= KVS_RUNNING;
    node.call({.verb = "ping"});
    if (input.size() % 2 == 0) return node.require_whole(), is_valid;
  }
  config.wipe = false;
  Node restarted(config);
  require(restarted.directory.records().damaged == 0, "no request leaves a record that a restart drops");
  restarted.require_whole();
  return is_valid;
}

std::vector<std::string> request_seeds() {
  const std::vector<kvs_bytes> a = list({"a"}), keys = list({"k0", "k2", "k9"});
  constexpr kvs_slice kHalves{.offset = 5, .size = 50, .count = 2, .stride = 125};
  const std::string_view halves(reinterpret_cast<const char*>(&kHalves), sizeof kHalves);
  const std::string objects = encode(Side{.space = "a", .keys = list({"k0", "k2"})});
  const std::string blocks = encode(Side{.target = 2, .blocks = {2, 0}});
  const std::string sliced =
      encode(Side{.space = "a", .cache = "pool", .blocks = {1}, .slices = halves, .first_layer = 1});
  const std::string other = encode(Side{.target = 2, .blocks = {0}, .slices = halves, .layer_count = 1});
  const std::string info = encode(TicketInfo{.id = 7, .request = "r", .header = "h", .ttl_ms = 9000});
  const std::vector<kvs_bytes> stored = list({"k0", "k2"});
  const std::vector<std::vector<Request>> endings{
      {{.verb = "priority", .name = "low", .namespaces = a},
       {.verb = "ttl", .namespaces = a, .value = 60},
       {.verb = "weight", .namespaces = a, .value = 250},
       {.verb = "pin", .namespaces = a, .keys = list({"k0"})},
       {.verb = "quota", .namespaces = a, .value = 1},
       {.verb = "list", .namespaces = a, .pinned = true},
       {.verb = "unpin", .namespaces = a, .keys = list({"k2"})},
       {.verb = "retain", .name = "r", .namespaces = a, .keys = list({"k0", "k9"}), .value = 1},
       {.verb = "release", .name = "r", .namespaces = a, .keys = list({"k2"})},
       {.verb = "invalidate", .name = "r", .namespaces = a},
       {.verb = "events", .first = 1, .stream = 1, .sequence = 1}},
      {{.verb = "create", .session = kSession, .name = "a", .queue = "q", .depth = 2, .deliveries = 1},
       {.verb = "create", .session = kSession, .queue = "g", .flags = KVS_GROUP_ORDERED, .places = list({"q"})},
       {.verb = "send", .id = 7, .session = kSession, .namespaces = a, .keys = stored, .queue = "g", .ticket = info},
       {.verb = "take", .id = 8, .session = kSession, .name = "r", .queue = "q"},
       {.verb = "unlock", .session = kSession, .target = 8},
       {.verb = "take", .id = 9, .session = kSession, .queue = "q.exceptions"},
       {.verb = "ack", .session = kSession, .target = 9},
       {.verb = "outcome", .session = kSession, .target = 7, .queue = "g"},
       {.verb = "mark", .session = kSession, .name = "q", .queue = "g", .flags = 1},
       {.verb = "report", .topic = "groups"}},
      {{.verb = "create", .session = kSession, .queue = "q"},
       {.verb = "create", .session = kSession, .queue = "next"},
       {.verb = "time", .session = kSession, .flags = 1},
       {.verb = "send", .id = 7, .session = kSession, .namespaces = a, .keys = stored, .queue = "q", .ticket = info},
       {.verb = "bind", .id = 8, .session = kSession, .sources = list({"q", "q"}), .places = list({"next", "discard"})},
       {.verb = "report", .topic = "queues"},
       {.verb = "unbind", .id = 9, .session = kSession, .sources = list({"q"}), .places = list({"next"})},
       {.verb = "destroy", .session = kSession, .queue = "next"},
       {.verb = "clear", .session = kSession, .name = "none"}},
      {{.verb = "transfer", .id = 7, .session = kOtherSession, .source = objects, .destination = blocks},
       {.verb = "progress", .session = kOtherSession, .timeout_ms = 9, .target = 7, .at_least = 1},
       {.verb = "transfer", .id = 8, .session = kOtherSession, .source = sliced, .destination = other},
       {.verb = "cancel", .session = kOtherSession, .target = 8},
       {.verb = "unlock", .session = kOtherSession, .target = 2}},
      {{.verb = "lookup", .namespaces = a, .keys = keys},
       {.verb = "lookup", .namespaces = list({"a", "c"}), .keys = keys, .each = true},
       {.verb = "list", .namespaces = a, .first = 1}},
      {{.verb = "lock", .id = 5, .session = kSession, .namespaces = a, .keys = keys, .each = true, .peek = true},
       {.verb = "result", .session = kSession, .timeout_ms = 9, .target = 5, .first = 1, .at_least = 2},
       {.verb = "unlock", .session = kSession, .target = 5, .indices = {0, 2}},
       {.verb = "unlock", .session = kSession, .release = {3, 9}, .target = 5}},
      {{.verb = "reserve", .id = 3, .session = kOtherSession, .namespaces = a, .keys = list({"k4"}), .sizes = {8000}},
       {.verb = "commit", .session = kOtherSession, .checksums = {1}, .target = 3},
       {.verb = "commit", .session = kSession, .checksums = {0, 1, 2}, .target = 4}},
      {{.verb = "abort", .session = kSession, .target = 4},
       {.verb = "close", .session = kOtherSession},
       {.verb = "reserve",
        .id = 6,
        .session = kSession,
        .namespaces = a,
        .keys = list({"0", "1", "2", "3", "4", "5", "6", "7"}),
        .each = true,
        .sizes = {0, 1, 64, 65, 4000, 4000, 4000, 100}}},
      {{.verb = "report", .topic = "stats"},
       {.verb = "report", .topic = "namespaces"},
       {.verb = "report", .topic = "sessions"},
       {.verb = "report", .topic = "leases"},
       {.verb = "report", .topic = "caches"},
       {.verb = "report", .topic = "peers"}},
  };
  // An unknown field, with values of every kind inside it.
  std::vector<std::string> seeds{"\x82\xa4verb\xa4ping\xa3new\x95\xc0\xff\xca?\x80!!\xd4\x01\x02\x81\xa1k\x91\xc3"};
  for (const std::vector<Request>& ending : endings) {
    seeds.push_back(join({join_encoded(busy_day()), join_encoded(ending)}));
  }
  return seeds;
}

// A part that is no request is also tried as a read request, which is the data of an ask on a stream.
bool run_peer_requests(std::string_view input) {
  const std::vector<std::string_view> frames = split(input);
  if (!has_request(frames)) return false;
  // No stream is ever open, so the engine reads none of the ranges that it is given.
  static std::array<char, kArenaBytes> arena;
  static payload::Engine engine({arena});
  Node node;
  for (const Request& request : busy_day()) node.call(request);
  const Objects::Totals before = node.store.objects.totals();

  FlushOrders orders(node.config, node.store, node.removals);
  const Links links(node.config, node.reactor, 1, engine, node.jobs, orders);
  PeerLimits peer_limits(node.store.objects, kArenaBytes / 4);
  const Role role;
  PeerContext context{node.fetches, engine, peer_limits, orders, 1, Millis(1000), role, true};
  const std::string endpoint = new_endpoint();
  RequestServer server(shared_context(), node.reactor, node.directory.records(), endpoint);
  PeerLeases peer_leases(context, links, role, node.reactor, server);
  zmq::socket_t peer = connect_to(endpoint);
  bool is_valid = true;
  for (const std::string_view frame : frames) {
    if (node.ask(peer, frame).status == KVS_OK) continue;
    const uint64_t served = peer_leases.bytes_served();
    peer_leases.serve({.read_request = std::string(frame)});
    is_valid &= peer_leases.bytes_served() != served;
  }
  peer_leases.end_expired(Clock::now() + std::chrono::hours(1));
  const Objects::Totals& after = node.store.objects.totals();
  require(after.objects == before.objects && after.records == before.records, "a peer cannot change the cache");
  require(after.bytes_held == before.bytes_held, "a peer's leases expire");
  node.require_whole();
  return is_valid;
}

std::vector<std::string> peer_request_seeds() {
  const Request lock{.verb = "lock",
                     .id = 512,
                     .session = 9,
                     .namespaces = list({"a", "none"}),
                     .layouts = list({"bf16"}),
                     .keys = list({"k0", "k1", "k2"}),
                     .each = true,
                     .timeout_ms = 3000};
  const std::string read = join({encode(lock), ReadRequest{{9, 512}, {0, 4}}.pack()});
  const std::string blocks = encode(Side{.space = "a", .cache = "pool", .blocks = {2, 0}});
  const Request open{.verb = "open", .id = 4096, .session = 9, .source = blocks};
  return {read, join({encode(open), ReadRequest{{9, 4096}, {0, 1}, {2, 2}}.pack()}),
          join({read, join_encoded<Request>({{.verb = "renew", .session = 9, .target = 512},
                                             {.verb = "unlock", .session = 9, .target = 512}})})};
}

}  // namespace

constexpr Target kRequests{"requests", run_requests, request_seeds};
constexpr Target kPeerRequests{"peer-requests", run_peer_requests, peer_request_seeds};

}  // namespace kvside::fuzz

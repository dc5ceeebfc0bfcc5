#include "sidecar/cluster/cluster.h"

#include <nlohmann/json.hpp>

#include "sidecar/cluster/probe.h"
#include "sidecar/cluster/survey.h"

namespace kvside {
namespace {

constexpr uint64_t kShareOfArenaDrained = 4;
constexpr size_t kProbesMax = 4;

Time deadline_for(const Request& request, Time now) { return now + Millis(std::min(request.wait_ms, kTimeoutMsMax)); }

std::string survey_report(const std::vector<Survey::Row>& rows) {
  using Node = nlohmann::ordered_json;
  // A peer's answer is not nested deeply, whatever it sends.
  const auto is_shallow = [](int depth, Node::parse_event_t /*event*/, Node& /*value*/) { return depth <= 4; };
  Node nodes = Node::array();
  for (const Survey::Row& row : rows) {
    const Node answer = row.status == KVS_OK ? Node::parse(row.text, is_shallow, false) : Node::object();
    Node& node = nodes.emplace_back(answer.is_object() ? answer : Node::object());
    node["address"] = row.address.text();
    node["status"] = status_name(answer.is_object() ? row.status : KVS_PEER_FAILED);
    node["error"] = row.status != KVS_OK ? plain(row.text) : answer.is_object() ? "" : "its answer is no JSON object";
  }
  return Node{{"nodes", std::move(nodes)}}.dump();
}

}  // namespace

Cluster::Cluster(const Config& config, const Peers::Place& place, Peers& peers, Reactor& reactor, Store& store,
                 Jobs& jobs)
    : spiller(config, peers, reactor, store, jobs,
              {[this] { return others(false); }, [this](uint64_t node) { return is_asked_by_locks(node); }}),
      peers_(peers),
      store_(store),
      jobs_(jobs),
      dns_discovery_(config, reactor, peers.links),
      arena_bytes_(config.size) {
  peers.server.serve("survey", [this](const Request& request, const Caller& caller) {
    const Time now = Clock::now(), deadline = now + answer_within(request);
    const auto done = [caller](Reply reply) { caller.reply(std::move(reply)); };
    if (request.topic != "probe") return answer(request, deadline, done);
    probe(peers_.pushes.link_back(caller, now), deadline, done);
  });
  if (!place.directory) return;
  directory.emplace(*place.directory,
                    Member{Address::parse(peers.address()), std::string(peers.role.name), peers.context.incarnation},
                    config.peer_timeout, reactor, store, jobs, peers.links);
}

void Cluster::describe() {
  if (directory) directory->describe(peers_.role.name, peers_.role.is_draining);
}

void Cluster::set_role(std::string_view name, Time now) {
  peers_.set_role(name, now);
  describe();
}

void Cluster::add_sources(FetchSources& sources, kvs_status& shortfall, Time now) {
  if (peers_.role.is_draining) return;
  for (const auto& link : peers_.links.all()) {
    if (link->use != Link::Use::kLocks) continue;
    if (link->wake(now)) {
      sources.links.emplace_back(link.get());
    } else if (link->state() != Link::State::kSelf) {
      shortfall = KVS_PEER_FAILED;
    }
  }
  if (directory) sources.directory = &*directory;
  if (directory || !sources.links.empty()) sources.peers = &peers_.context;
}

std::vector<Address> Cluster::others(bool with_draining) const {
  std::map<std::string, Address> found;
  for (const auto& link : peers_.links.all()) {
    if (link->use == Link::Use::kLocks && link->state() != Link::State::kSelf)
      found[link->address().text()] = link->address();
  }
  for (const auto& [number, member] : directory ? directory->members() : Members()) {
    if (with_draining || !member.is_draining) found[member.address.text()] = member.address;
  }
  found.erase(peers_.address());
  std::vector<Address> addresses;
  for (const auto& [text, address] : found) addresses.push_back(address);
  return addresses;
}

bool Cluster::is_asked_by_locks(uint64_t incarnation) const {
  const LinkRef link = peers_.links.find(incarnation);
  const auto is_it = [&](const auto& member) { return member.second.incarnation == incarnation; };
  return (link && link->use == Link::Use::kLocks) || (directory && std::ranges::any_of(directory->members(), is_it));
}

// ---- Surveys ----

void Cluster::survey(const Request& request, const Caller& caller) {
  jobs_.check_room();
  // In a probe, this node and one other read from each other.
  const bool is_probe = request.topic == "probe";
  const std::vector<Address> nodes = is_probe ? std::vector{peer_address(request.address)} : others(true);
  const Request ask{.verb = "survey",
                    .namespaces = request.namespaces,
                    .layouts = request.layouts,
                    .keys = request.keys,
                    .topic = request.topic,
                    .address = is_probe ? peers_.address() : std::string_view(),
                    .order = request.order};
  const Time now = Clock::now(), deadline = deadline_for(request, now);
  // The report is sent once both this node and the others have answered, in either order.
  struct Report {
    std::vector<Survey::Row> rows;
    int parts_left = 2;
  };
  const auto add = [caller, report = std::make_shared<Report>()](std::vector<Survey::Row> rows, bool is_own) {
    report->rows.insert(is_own ? report->rows.begin() : report->rows.end(), rows.begin(), rows.end());
    if (--report->parts_left != 0) return;
    const std::string json = survey_report(report->rows);
    if (json.size() < kMessageBytesMax - 1024) return caller.reply({.json = json});
    caller.reply({.status = KVS_LIMIT, .error = "the nodes' answers do not fit a message; ask for fewer keys"});
  };
  const auto add_own = [add, address = Address::parse(peers_.address())](const Reply& reply) {
    if (reply.status == KVS_RUNNING) return add({{address, KVS_TIMEOUT, "the deadline passed"}}, true);
    add({{address, to_status(reply.status), std::string(reply.status == KVS_OK ? reply.json : reply.error)}}, true);
  };
  try {
    is_probe ? probe(peers_.links.reach(nodes.front(), now), deadline, add_own) : answer(ask, deadline, add_own);
  } catch (const Error& error) {
    if (error.status() == KVS_INVALID || error.status() == KVS_LIMIT) throw;
    add_own({.status = error.status(), .error = error.what()});
  }
  const HoldId id = jobs_.own_id();
  Hold none{.about = {.owner = id.owner, .id = id.id}};
  jobs_.start<Survey>(none, now, peers_.links, nodes, encode(ask), deadline,
                      [add](std::vector<Survey::Row> rows) { add(std::move(rows), false); });
}

void Cluster::answer(const Request& request, Time deadline, const Removals::Done& done) {
  if (request.topic == "stats") return done({.json = fmt::format(R"({{"stats":{}}})", own_stats())});
  if (request.topic == "room") return done({.json = spiller.room(request)});
  if (request.topic != "flush" && request.topic != "where") {
    throw Error(KVS_INVALID, "there is no survey {:?}", request.topic.substr(0, kVerbBytesShown));
  }
  const std::array spaces{store_.find_space(request)};
  if (request.topic == "flush") {
    return peers_.orders.obey(as_view(request.namespaces.front()), request.order, deadline, [done](Reply reply) {
      const std::string json = fmt::format(R"({{"removed":{}}})", reply.count);
      if (reply.status == KVS_OK) reply.json = json;
      done(std::move(reply));
    });
  }
  std::string found;
  for (const Slot slot : store_.find_in_any_tier({spaces, request.keys, true}))
    found.push_back(slot != kNoSlot ? '1' : '0');
  done({.json = fmt::format(R"({{"found":"{}"}})", found)});
}

void Cluster::probe(const LinkRef& link, Time deadline, const Removals::Done& done) {
  jobs_.check_room();
  if (probes_ >= kProbesMax) throw Error(KVS_LIMIT, "the sidecar is at its limit of {} probes at a time", kProbesMax);
  const HoldId id = jobs_.own_id();
  Hold none{.about = {.owner = id.owner, .id = id.id}};
  ++probes_;
  jobs_.start<Probe>(none, Clock::now(), peers_.engine, link, deadline, [this, done](Reply reply) {
    --probes_;
    done(std::move(reply));
  });
}

// ---- Leaving ----

void Cluster::drain(const Request& request, const Caller& caller) {
  const Time now = Clock::now();
  jobs_.cancel(drain_, now);
  Hold& hold = add_task(store_.holds, jobs_, jobs_.own_id());
  drain_ = hold.id();
  if (!std::exchange(peers_.role.is_draining, true)) log(Level::kInfo, "draining: this node takes no new work");
  describe();
  const auto handed = std::make_shared<Drain::Handed>();
  const uint64_t bytes = request.sizes.empty() ? arena_bytes_ / kShareOfArenaDrained : request.sizes.front();
  const auto outcome =
      jobs_.start<Drain>(hold, now, peers_, store_, jobs_, others(false), bytes, deadline_for(request, now), handed)
          .outcome();
  jobs_.await(drain_, 0, Millis(2 * kTimeoutMsMax), [this, caller, id = drain_, handed, outcome] {
    store_.release(id);
    caller.reply(
        {.count = handed->objects, .shortfall = outcome->status, .items = handed->bytes, .cause = outcome->cause});
  });
}

void Cluster::resume(const Caller& caller) {
  jobs_.cancel(drain_, Clock::now());
  if (std::exchange(peers_.role.is_draining, false)) log(Level::kInfo, "this node takes work again");
  describe();
  caller.reply({});
}

}  // namespace kvside

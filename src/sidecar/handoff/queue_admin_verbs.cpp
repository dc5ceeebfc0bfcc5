// The verbs that make, join and remove queues.
#include <charconv>

#include "sidecar/handoff/ticket_verbs.h"
#include "sidecar/loop/task.h"

namespace kvside {
namespace {

constexpr uint64_t kDepthDefault = 128, kDeliveriesDefault = 5;
constexpr size_t kGrantsMax = 1024;

struct Route {
  std::string source, place;
  kvs_status refusal = KVS_OK;
  std::string cause;
  std::shared_ptr<const Forwarder> forwarder;
};

// Asks each destination, and binds all that agree at one time, so that a source's backlog goes to each of them.
class Binding final : public Task {
 public:
  Binding(uint64_t id, Hold& hold, QueueManager& manager, std::vector<Route> routes, bool binds, Time deadline)
      : Task(id, hold, routes.size(), Time::max()),
        manager_(manager),
        routes_(std::move(routes)),
        binds_(binds),
        until_(deadline) {}

  void start(Time now) {
    for (Route& route : routes_) {
      if (binds_ && route.refusal == KVS_OK && route.place != KVS_DISCARD)
        route.forwarder = manager_.routing.probe(route.place);
    }
    tick(now);
  }

  void tick(Time now) override {
    const auto is_open = [](const Route& route) { return route.forwarder && !route.forwarder->is_known(); };
    if (is_stopping() || (now < until_ && std::ranges::any_of(routes_, is_open))) return;
    for (size_t item = 0; item < items(); ++item) {
      try {
        apply(routes_[item]);
        settle(item, KVS_OK);
      } catch (const Error& error) {
        settle(item, error.status(), error.what());
      }
    }
    conclude(now);
  }

 private:
  void apply(const Route& route) {
    if (route.refusal != KVS_OK) throw Error(route.refusal, "{}", route.cause);
    if (route.forwarder && !route.forwarder->is_known())
      throw Error(KVS_TIMEOUT, "{:?} did not answer in time", route.place);
    if (route.forwarder && route.forwarder->is_down())
      throw Error(route.forwarder->failure(), "{}", route.forwarder->trouble());
    if (route.forwarder && route.forwarder->is_draining()) {
      throw Error(KVS_DENIED, "the node of {:?} is draining, and takes no new work", route.place);
    }
    Queue& source = manager_.queues.get(route.source);
    const bool is_bound = std::ranges::count(source.note.routes, route.place) != 0;
    if (!binds_ && !is_bound)
      throw Error(KVS_NOT_FOUND, "there is no route from {:?} to {:?}", route.source, route.place);
    if (binds_ && is_bound) return;
    if (binds_) manager_.routing.check_route(source, route.place);
    manager_.queues.change(source, [&](QueueNote& note) {
      if (binds_) note.routes.push_back(route.place);
      if (!binds_) std::erase(note.routes, route.place);
    });
    manager_.routing.reconfigure();
  }
  bool stop(Time /*now*/) override { return true; }
  [[nodiscard]] std::string waiting_for() const override { return "a destination"; }

  QueueManager& manager_;
  std::vector<Route> routes_;
  bool binds_;
  Time until_;
};

std::string parse_grantee(std::string_view text, uint64_t own_session) {
  const size_t colon = std::min(text.find(':'), text.size());
  const std::string_view kind = text.substr(0, colon), value = text.substr(std::min(colon + 1, text.size()));
  if (kind == "peer") return "peer:" + peer_address(value).text();
  if (text == "session:self") return fmt::format("session:{:016x}", own_session);
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number, kind == "uid" ? 10 : 16);
  const bool is_number = error == std::errc() && end == value.end();
  if (is_number && kind == "uid" && number <= UINT32_MAX) return fmt::format("uid:{}", number);
  if (is_number && kind == "session") return fmt::format("session:{:016x}", number);
  throw Error(KVS_INVALID, "{:?} is no grantee; write uid:NUMBER, session:ID or peer:HOST:PORT",
              text.substr(0, kVerbBytesShown));
}

auto options_of(const QueueNote& note) {
  return std::tie(note.model, note.depth, note.deliveries_max, note.ttl_ms, note.members, note.is_ordered);
}

}  // namespace

Queue& QueueVerbs::own(const Caller& caller) {
  const Request& request = caller.request();
  Queue& queue = queues_.get(request.queue);
  const QueueNote& master = queues_.master_of(queue).note;
  const bool is_guarded = !master.grants.empty() || request.verb == "grant";
  if (is_guarded && uid_of(caller) != 0 && uid_of(caller) != master.creator) {
    throw Error(KVS_DENIED, "only root and the user {} can change the queue {:?}", master.creator, master.name);
  }
  return queue;
}

void QueueVerbs::create(const Request& request, const Caller& caller) {
  QueueNote note{.name = std::string(request.queue),
                 .model = std::string(request.name),
                 .depth = request.depth != 0 ? request.depth : kDepthDefault,
                 .deliveries_max = request.deliveries != 0 ? request.deliveries : kDeliveriesDefault,
                 .ttl_ms = request.timeout_ms,
                 .creator = uid_of(caller),
                 .is_ordered = (request.flags & KVS_GROUP_ORDERED) != 0};
  if (is_remote(note.name) || note.name == KVS_DISCARD || master_name(parse_place(note.name)) != note.name) {
    throw Error(KVS_INVALID, "a queue's name cannot have a \"/\", be {:?} or end in {:?}", KVS_DISCARD,
                KVS_EXCEPTIONS_SUFFIX);
  }
  if (!note.model.empty()) check_namespace(note.model, "");
  if (note.depth > KVS_DEPTH_MAX)
    throw Error(KVS_LIMIT, "a depth of {} is past the limit of {}", note.depth, KVS_DEPTH_MAX);
  check_route_count(request.places.size());
  for (const kvs_bytes given : request.places) {
    std::string member = parse_place(as_view(given));
    if (std::ranges::count(note.members, member) != 0) throw Error(KVS_INVALID, "the group has {:?} twice", member);
    if (!is_remote(member)) open(caller, member, KVS_ACCESS_WRITE);
    if (is_remote(member)) manager_.routing.check_has_peers();
    note.members.push_back(std::move(member));
  }
  if (note.is_ordered && !note.is_group())
    throw Error(KVS_INVALID, "only a group can be ordered, and it needs members");
  if (const Queue* old = queues_.find(note.name); old == nullptr) {
    queues_.create(std::move(note));
    manager_.routing.reconfigure();
  } else if (options_of(old->note) != options_of(note)) {
    throw Error(KVS_EXISTS, "there is a queue or group {:?} already, with other options", note.name);
  }
  caller.reply({});
}

void QueueVerbs::destroy(const Request& /*request*/, const Caller& caller) {
  const size_t dropped = queues_.remove(own(caller));
  manager_.routing.reconfigure();
  caller.reply({.count = dropped});
}

void QueueVerbs::mark(const Request& request, const Caller& caller) {
  Queue& group = own(caller);
  const std::string member = parse_place(request.name);
  if (std::ranges::count(group.note.members, member) == 0) {
    throw Error(KVS_NOT_FOUND, "{:?} is no group with a member {:?}", group.note.name, member);
  }
  queues_.change(group, [&](QueueNote& note) {
    std::erase(note.marked, member);
    if (request.flags != 0) note.marked.push_back(member);
  });
  manager_.routing.reconfigure();
  caller.reply({});
}

void QueueVerbs::grant(const Request& request, const Caller& caller) {
  Queue& queue = own(caller);
  const std::string grantee = parse_grantee(request.name, request.session);
  if (queue.holds_exceptions()) throw Error(KVS_INVALID, "a queue of exceptions has the grants of its own queue");
  if (request.flags > (KVS_ACCESS_READ | KVS_ACCESS_WRITE))
    throw Error(KVS_INVALID, "there is no access {}", request.flags);
  queues_.change(queue, [&](QueueNote& note) {
    note.grants.erase(grantee);
    if (request.flags != 0) note.grants[grantee] = request.flags;
    if (note.grants.size() > kGrantsMax) throw Error(KVS_LIMIT, "the queue is at its limit of {} grants", kGrantsMax);
  });
  caller.reply({});
}

void QueueVerbs::bind(const Request& request, const Caller& caller) {
  const HoldId id = sessions_.new_hold(request);
  check_route_count(request.places.size());
  if (request.sources.size() != request.places.size())
    throw Error(KVS_INVALID, "each route needs a source and a place");
  const bool binds = request.verb == "bind";
  std::vector<Route> routes(request.places.size());
  for (size_t item = 0; item < routes.size(); ++item) {
    Route& route = routes[item];
    try {
      const Queue& source = open(caller, as_view(request.sources[item]), KVS_ACCESS_READ);
      route = {source.note.name, parse_place(as_view(request.places[item]))};
      if (!binds) continue;
      for (const std::string& member : source.note.members) {
        if (!is_remote(member)) open(caller, member, KVS_ACCESS_READ);
      }
      if (!is_remote(route.place) && route.place != KVS_DISCARD) open(caller, route.place, KVS_ACCESS_WRITE);
    } catch (const Error& error) {
      route = {.refusal = error.status(), .cause = error.what()};
    }
  }
  if (const Time now = Clock::now(); store_.repeated(id, HoldKind::kTask) == nullptr) {
    jobs_.start<Binding>(add_task(store_.holds, jobs_, id), now, manager_, std::move(routes), binds,
                         now + time_for(request));
  }
  Hold& task = store_.get(id, HoldKind::kTask);
  task.verb = request.verb;
  if (Job* job = jobs_.running(id)) job->started_by = caller;
  send_task(caller, &task, 0);
}

void QueueVerbs::time(const Request& request, const Caller& caller) {
  if (request.flags == 0) queues_.timings.reset();
  if (request.flags != 0 && !queues_.timings) queues_.timings.emplace();
  caller.reply({});
}

}  // namespace kvside

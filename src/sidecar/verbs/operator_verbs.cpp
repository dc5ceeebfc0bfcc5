// The verbs that show the node to its operator, and that change its part in the cluster.
#include "sidecar/monitor/reports.h"
#include "sidecar/verbs/verbs.h"

namespace kvside {
namespace {

// Bounds one reply to `list`, and the time that it takes.
constexpr size_t kListPlaces = 4096;

void on_list(const NodeParts& node, const Request& request, const Caller& caller) {
  const NamespaceId space = node.store.find_space(request);
  if (space == kNoNamespace) return caller.reply({});
  Reply reply;
  std::vector<Extent> extents;
  reply.next = node.store.walk(request.first, kListPlaces, [&](const Sighting& object) {
    if (object.space.id != space) return;
    if (request.pinned && (object.slot == kNoSlot || !node.store.objects.is_kept(object.slot))) return;
    reply.keys.push_back(as_bytes(object.key));
    extents.push_back({.size = object.size, .checksum = object.checksum, .flags = Extent::kPresent});
  });
  reply.extents = pack_extents(extents);
  caller.reply(std::move(reply));
}

std::string fresh_report(const NodeParts& node, std::string_view topic) {
  node.sessions.check_all();
  release_ended_sessions(node);
  node.manager.settle(Clock::now());
  return make_report(topic, node);
}

void on_report(const NodeParts& node, const Request& request, const Caller& caller) {
  caller.reply({.json = fresh_report(node, request.topic)});
}

void on_log(const NodeParts& /*node*/, const Request& request, const Caller& caller) {
  log_level = parse_level(request.name);
  caller.reply({});
}

Cluster& cluster_of(const NodeParts& node) {
  need_peers(node.peers);
  return *node.cluster;
}

void on_role(const NodeParts& node, const Request& request, const Caller& caller) {
  cluster_of(node).set_role(request.role, Clock::now());
  caller.reply({});
}

void on_survey(const NodeParts& node, const Request& request, const Caller& caller) {
  cluster_of(node).survey(request, caller);
}

// The peers that follow a queue here must hear that the node has begun or ceased to drain.
void on_drain_or_resume(const NodeParts& node, const Request& request, const Caller& caller) {
  request.verb == "drain" ? cluster_of(node).drain(request, caller) : cluster_of(node).resume(caller);
  for (const auto& [name, queue] : node.manager.queues.all()) node.manager.queues.changed.insert(name);
}

}  // namespace

void add_operator_verbs(const NodeParts& node) {
  serve(node, "list", on_list);
  serve(node, "report", on_report);
  serve(node, "log", on_log);
  serve(node, "role", on_role);
  serve(node, "survey", on_survey);
  serve(node, "drain", on_drain_or_resume);
  serve(node, "resume", on_drain_or_resume);
  if (node.cluster != nullptr) node.cluster->own_stats = [&node] { return fresh_report(node, "stats"); };
}

}  // namespace kvside

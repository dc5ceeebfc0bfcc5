#include "sidecar/monitor/reports.h"

#include <boost/algorithm/hex.hpp>
#include <nlohmann/json.hpp>

#include "sidecar/handoff/queue_reports.h"
#include "sidecar/monitor/stats.h"

namespace kvside {
namespace {

using Json = nlohmann::ordered_json;

// A report is made on the store's thread, and has to fit a message. These bound those that could grow large.
constexpr size_t kLeasesShown = 2048, kCachesShown = 1024, kNamespaceTextShown = size_t{1} << 20U;

uint64_t age_ms(uint64_t since_unix_ms) { return std::max(unix_ms(), since_unix_ms) - since_unix_ms; }
std::string name_of(const SessionRecord& label) {
  return printable({label.name.data(), strnlen(label.name.data(), label.name.size())});
}

Json namespaces(const NodeParts& node) {
  const Namespaces& spaces = node.store.namespaces;
  Json rows = Json::array();
  size_t text = 0;
  std::map named(spaces.by_name().begin(), spaces.by_name().end());
  for (const auto& [name, tenant] : spaces.tenants.by_name()) named.emplace(name, kNoNamespace);
  for (const auto& [name, id] : named) {
    const Namespaces::Usage& usage = spaces.usage(namespace_slot(id));
    const Tenant& tenant = spaces.tenants[spaces.tenants.find(name)];
    const std::string_view layout = id != kNoNamespace ? spaces[id].layout() : "";
    const uint64_t on_disk = node.fetches.disk != nullptr ? node.fetches.disk->objects_in(id) : 0;
    if (usage.objects == 0 && on_disk == 0 && layout.empty() && !tenant.has_terms()) continue;
    if ((text += name.size() + layout.size()) > kNamespaceTextShown) break;
    rows.push_back({{"name", printable(name)},
                    {"name_hex", boost::algorithm::hex_lower(std::string(name))},
                    {"layout", printable(layout)},
                    {"objects", usage.objects},
                    {"bytes_used", usage.bytes},
                    {"disk_objects", on_disk},
                    {"bytes_pinned", usage.bytes_pinned},
                    {"bytes_quota", tenant.quota_bytes()},
                    {"ttl_ms", tenant.ttl_seconds() * 1000},
                    {"priority", kPriorityNames.at(tenant.term(Term::kPriority))},
                    {"weight_percent", tenant.weight_percent()},
                    {"bytes_retained", usage.bytes_retained}});
  }
  return {{"namespaces", std::move(rows)}, {"truncated", text > kNamespaceTextShown}};
}

Json sessions(const NodeParts& node) {
  const auto& owners = node.store.holds.owners();
  std::unordered_map<uint64_t, uint64_t> bytes_held;
  for (const auto& [id, hold] : node.store.holds.all()) bytes_held[id.owner] += hold.bytes;
  Json rows = Json::array();
  for (const auto& [id, session] : node.sessions.all()) {
    const Holds::Counts held = owners.contains(id) ? owners.at(id) : Holds::Counts();
    rows.push_back({{"session", hex_id(id)},
                    {"pid", session.label->pid},
                    {"name", name_of(*session.label)},
                    {"age_ms", age_ms(session.label->opened_unix_ms)},
                    {"leases", held.leases},
                    {"reservations", held.reservations},
                    {"bytes_held", bytes_held[id]}});
  }
  return {{"sessions", std::move(rows)}};
}

Json leases(const NodeParts& node) {
  bool is_cut = false;
  Json rows = Json::array();
  for (const auto& [id, hold] : node.store.holds.all()) {
    if (hold.about.kind == HoldKind::kQueue || hold.about.kind == HoldKind::kConsumer) continue;
    if ((is_cut = rows.size() == kLeasesShown)) break;
    const bool has_parent = hold.about.kind == HoldKind::kReservation;
    const auto session = node.sessions.all().find(id.owner);
    const SessionRecord* label = session != node.sessions.all().end() ? session->second.label : nullptr;
    const char* other = id.owner >= kPeerOwner ? "(peer)" : "(unknown)";
    if (id.owner == kNodeOwner) other = "(queue)";
    if (node.jobs.is_own(id)) other = "(sidecar)";
    rows.push_back({{"session", hex_id(id.owner & ~kPeerOwner)},
                    {"id", id.id},
                    {"kind", kind_name(hold.about.kind)},
                    {"holder", label != nullptr ? name_of(*label) : other},
                    {"pid", label != nullptr ? label->pid : 0},
                    {"objects", count_hits(std::span(hold.entries).subspan(has_parent ? 1 : 0), 1)},
                    {"age_ms", age_ms(hold.about.created_unix_ms)}});
  }
  return {{"leases", std::move(rows)}, {"truncated", is_cut}};
}

Json caches(const NodeParts& node) {
  Json rows = Json::array();
  for (const auto& [id, hold] : node.store.holds.all()) {
    if (hold.about.kind != HoldKind::kCache || rows.size() == kCachesShown) continue;
    const ObjectRecord& memory = node.store.objects[hold.entries.front()];
    const NamespaceRecord& space = *node.store.namespaces.at(memory.space);
    const CacheLayout& layout = hold.about.layout;
    rows.push_back({{"namespace", printable(space.name())},
                    {"name", printable(memory.key())},
                    {"published", space.state == State::kLive},
                    {"session", hex_id(id.owner)},
                    {"layers", layout.layers},
                    {"tensors", layout.tensors},
                    {"blocks", layout.blocks},
                    {"block_bytes", memory.size / layout.pages()}});
  }
  return {{"caches", std::move(rows)}, {"truncated", node.store.holds.counts().caches > kCachesShown}};
}

Json peers(const NodeParts& node) {
  static constexpr std::array kStates{"down", "connecting", "up", "silent", "self"};
  static constexpr std::array kUses{"locks", "transfers", "draining", "demand"};
  Json rows = Json::array();
  if (node.peers == nullptr) return {{"peers", rows}};
  for (const auto& entry : node.peers->links.all()) {
    const Link& link = *entry;
    rows.push_back(
        {{"address", link.address().text()},
         {"state", kStates.at(static_cast<size_t>(link.state()))},
         {"use", kUses.at(static_cast<size_t>(link.use))},
         {"role", link.role},
         {"incarnation", link.incarnation() != 0 ? hex_id(link.incarnation()) : ""},
         {"transport", link.state() == Link::State::kUp ? node.peers->engine.transport(link.remote()) : ""},
         {"bytes_pulled", link.pulled.bytes},
         {"bytes_served", link.served.bytes},
         {"bytes_pulled_rdma", link.pulled.bytes_rdma},
         {"bytes_served_rdma", link.served.bytes_rdma},
         {"version", link.software},
         {"broken_transfers", link.broken_transfers()},
         {"trouble",
          link.state() == Link::State::kDown || link.state() == Link::State::kSilent ? plain(link.trouble()) : ""}});
  }
  return {{"peers", std::move(rows)}};
}

Json latencies(const NodeParts& node) {
  Json rows = Json::array();
  for (const auto& [kind, all] : {std::pair{"request", &node.server.latencies()}, {"task", &node.jobs.latencies()}}) {
    for (const auto& [name, latency] : *all) {
      rows.push_back({{"kind", kind},
                      {"name", name},
                      {"count", latency.count()},
                      {"total_us", latency.total / std::chrono::microseconds(1)},
                      {"p50_us", latency.bound_us(0.5)},
                      {"p99_us", latency.bound_us(0.99)},
                      {"buckets", latency.buckets}});
    }
  }
  return {{"latencies", std::move(rows)},
          {"longest_turn_us", node.reactor.longest_turn() / std::chrono::microseconds(1)}};
}

template <Json (*kList)(const QueueManager&)>
Json of_queues(const NodeParts& node) {
  return kList(node.manager);
}

}  // namespace

std::string make_report(std::string_view topic, const NodeParts& node) {
  using Topic = std::pair<std::string_view, Json (*)(const NodeParts&)>;
  static constexpr auto kTopics = std::to_array<Topic>({{"stats", stats_of},
                                                        {"namespaces", namespaces},
                                                        {"sessions", sessions},
                                                        {"leases", leases},
                                                        {"caches", caches},
                                                        {"peers", peers},
                                                        {"latencies", latencies},
                                                        {"queues", of_queues<list_queues>},
                                                        {"groups", of_queues<list_groups>},
                                                        {"routes", of_queues<list_routes>},
                                                        {"grants", of_queues<list_grants>},
                                                        {"timings", of_queues<list_timings>}});
  const auto* found = std::ranges::find(kTopics, topic, &Topic::first);
  if (found == kTopics.end()) {
    std::vector<std::string_view> names;
    std::ranges::transform(kTopics, std::back_inserter(names), &Topic::first);
    throw Error(KVS_INVALID, "there is no report on {:?}; ask for one of {}", topic.substr(0, kVerbBytesShown),
                fmt::join(names, ", "));
  }
  return found->second(node).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace kvside

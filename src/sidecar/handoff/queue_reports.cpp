#include "sidecar/handoff/queue_reports.h"

#include <nlohmann/json.hpp>

namespace kvside {
namespace {

using Row = nlohmann::ordered_json;

// A report is made on the store's thread, and has to fit a message.
class Listing {
 public:
  explicit Listing(const char* name) : name_(name) {}
  [[nodiscard]] bool has_room() { return !(is_cut_ |= bytes_ > kBytesMax); }
  void add(Row row) {
    bytes_ += row.dump().size();
    rows_.push_back(std::move(row));
  }
  Row done() { return {{name_, std::move(rows_)}, {"truncated", is_cut_}}; }

 private:
  static constexpr size_t kBytesMax = size_t{4} << 20U;

  const char* name_;
  Row rows_ = Row::array();
  size_t bytes_ = 0;
  bool is_cut_ = false;
};

void add_forwarder(Row& row, const Forwarder* forwarder, bool is_marked) {
  const char* state = forwarder != nullptr ? forwarder->state() : "up";
  row["state"] = is_marked ? "marked" : state;
  row["pending"] = forwarder != nullptr ? forwarder->pending() : 0;
  row["taken"] = forwarder != nullptr ? forwarder->taken() : 0;
  row["trouble"] = forwarder != nullptr ? plain(forwarder->trouble()) : "";
}

}  // namespace

Row list_queues(const QueueManager& manager) {
  Listing listing("queues");
  for (const auto& [name, queue] : manager.queues.all()) {
    if (!listing.has_room()) break;
    const Queue::Counters& counters = queue.counters;
    const uint64_t now_us = unix_us(),
                   oldest_us = queue.all.empty() ? now_us : queue.all.begin()->second->note.arrived_us;
    listing.add({{"name", printable(name)},
                 {"model", printable(manager.queues.master_of(queue).note.model)},
                 {"depth", queue.note.depth},
                 {"waiting", queue.length() - queue.delivered},
                 {"in_flight", queue.delivered},
                 {"passed_on", queue.passed_on},
                 {"consumers", queue.consumers.size()},
                 {"oldest_ms", (std::max(now_us, oldest_us) - oldest_us) / 1000},
                 {"sent", counters.sent},
                 {"refused", counters.refused},
                 {"redeliveries", counters.redeliveries},
                 {"acknowledged", counters.outcomes[KVS_TICKET_ACKNOWLEDGED]},
                 {"discarded", counters.outcomes[KVS_TICKET_DISCARDED]},
                 {"expired", counters.outcomes[KVS_TICKET_EXPIRED]},
                 {"dropped", counters.outcomes[KVS_TICKET_DROPPED]},
                 {"exceptions", counters.outcomes[KVS_TICKET_EXCEPTION]},
                 {"wait_mean_us", counters.wait_us / std::max<uint64_t>(counters.waits, 1)},
                 {"wait_max_us", counters.wait_us_max}});
  }
  return listing.done();
}

Row list_groups(const QueueManager& manager) {
  Listing listing("groups");
  for (const auto& [name, group] : manager.queues.all()) {
    for (const std::string& member : group.note.members) {
      if (!listing.has_room()) break;
      Row row{{"group", printable(name)},
              {"policy", group.note.is_ordered ? "ordered" : "dynamic"},
              {"member", printable(member)}};
      add_forwarder(row, &manager.routing.forwarder(member), std::ranges::count(group.note.marked, member) != 0);
      listing.add(std::move(row));
    }
  }
  return listing.done();
}

Row list_routes(const QueueManager& manager) {
  Listing listing("routes");
  for (const auto& [name, queue] : manager.queues.all()) {
    for (const std::string& place : queue.note.routes) {
      if (!listing.has_room()) break;
      Row row{{"source", printable(name)}, {"destination", printable(place)}};
      add_forwarder(row, place != KVS_DISCARD ? &manager.routing.forwarder(place) : nullptr, false);
      listing.add(std::move(row));
    }
  }
  return listing.done();
}

Row list_grants(const QueueManager& manager) {
  Listing listing("grants");
  for (const auto& [name, queue] : manager.queues.all()) {
    for (const auto& [grantee, access] : queue.note.grants) {
      if (!listing.has_room()) break;
      listing.add({{"queue", printable(name)},
                   {"grantee", printable(grantee)},
                   {"access", std::array{"none", "read", "write", "both"}.at(access % 4)}});
    }
  }
  return listing.done();
}

Row list_timings(const QueueManager& manager) {
  Row rows = Row::array();
  for (const Timing& timing : manager.queues.timings.value_or(std::deque<Timing>())) {
    rows.push_back({{"queue", printable(timing.queue)},
                    {"ticket", fmt::format("{:016x}", timing.id)},
                    {"request", printable(timing.request)},
                    {"outcome", state_name(timing.outcome)},
                    {"pull_us", timing.pull_us},
                    {"wait_us", timing.wait_us},
                    {"work_us", timing.work_us}});
  }
  return {{"timings", std::move(rows)}, {"on", manager.queues.timings.has_value()}};
}

}  // namespace kvside

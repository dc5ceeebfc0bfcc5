// The C entry points of kvside_handoff.h.
#include <cstring>

#include "client/arguments.h"

using namespace kvside;  // NOLINT(google-build-using-namespace)

namespace {

// What a kvs_delivery points into.
struct Delivered {
  Answer answer;
  std::string cause;
  std::vector<std::string> names;
  std::vector<const char*> name_pointers;
};

std::string_view place_of(const char* text, std::string_view what) {
  const std::string_view place = &need(text, what);
  if (place.size() > kPlaceBytesMax)
    throw Error(KVS_LIMIT, "{} has {} bytes, past the limit of {}", what, place.size(), kPlaceBytesMax);
  return place;
}

std::string_view bytes_of(kvs_bytes bytes, std::string_view what) {
  need(static_cast<const char*>(bytes.data), bytes.size, what);
  return as_view(bytes);
}

Request queue_request(std::string_view verb, const char* queue, uint64_t flags = 0, uint32_t wait_ms = 0) {
  return {.verb = verb,
          .queue = place_of(queue, "the queue's name"),
          .wait_ms = std::min<uint64_t>(wait_ms, kTimeoutMsMax),
          .flags = flags};
}

void take_delivery(kvs_client& client, uint64_t lease, Answer answer, kvs_delivery& delivery) {
  TicketInfo info;
  decode(answer.reply.ticket, info);
  const auto kept = std::make_shared<Delivered>(Delivered{std::move(answer), std::string(info.cause)});
  const Reply& reply = kept->answer.reply;
  if (reply.keys.size() != reply.count || reply.namespaces.size() != reply.ranks || reply.status != KVS_OK) {
    throw Error(KVS_INVALID, "the sidecar's reply does not fit the ticket");
  }
  for (const kvs_bytes name : reply.namespaces) kept->names.emplace_back(as_view(name));
  for (const std::string& name : kept->names) kept->name_pointers.push_back(name.c_str());
  client.leases.add(lease, {.keys = reply.count, .delivery = kept}, reply,
                    std::exchange(kept->answer.view, nullptr)->arena);
  delivery = {.struct_size = delivery.struct_size,
              .deliveries = static_cast<uint32_t>(info.deliveries),
              .lease = lease,
              .id = info.id,
              .sequence = info.sequence,
              .request = as_bytes(info.request),
              .header = as_bytes(info.header),
              .keys = reply.keys.data(),
              .key_count = reply.keys.size(),
              .namespaces = kept->name_pointers.data(),
              .space_count = reply.ranks,
              .cause = kept->cause.c_str()};
}

kvs_status change_routes(kvs_client* client, Request request, const kvs_route* routes, size_t count,
                         kvs_status* statuses) {
  return run_for_each(client, count, statuses, [&] {
    check_route_count(count);
    for (const kvs_route& route : need(routes, count, "routes")) {
      request.sources.push_back(as_bytes(place_of(route.source, "a route's source")));
      request.places.push_back(as_bytes(place_of(route.destination, "a route's destination")));
    }
    return std::move(request);
  });
}

}  // namespace

// ---- Queues and groups ----

kvs_status kvs_queue_create(kvs_client* client, const char* name, const kvs_queue_options* options) {
  return guarded([&] {
    const kvs_queue_options given =
        options != nullptr ? need_known(options, KVS_GROUP_ORDERED, "the options") : kvs_queue_options{};
    Request request = queue_request("create", name, given.flags);
    request.depth = given.depth;
    request.deliveries = given.deliveries_max;
    request.timeout_ms = given.ttl_ms;
    if (given.model != nullptr) request.name = place_of(given.model, "the model");
    check_route_count(given.member_count);
    for (const char* member : need(given.members, given.member_count, "members")) {
      request.places.push_back(as_bytes(place_of(member, "a member")));
    }
    usable(client).session.call(std::move(request));
  });
}

kvs_status kvs_queue_remove(kvs_client* client, const char* name, size_t* dropped) {
  return guarded([&] {
    Request request = queue_request("destroy", name);
    const Answer answer = usable(client).session.ask(request);
    if (answer.reply.status != KVS_NOT_FOUND || !answer.was_resent) answer.check();
    if (dropped != nullptr) *dropped = answer.reply.count;
  });
}

kvs_status kvs_group_mark(kvs_client* client, const char* group, const char* member, int failed) {
  return guarded([&] {
    Request request = queue_request("mark", group, failed != 0 ? 1 : 0);
    request.name = place_of(member, "the member");
    usable(client).session.call(std::move(request));
  });
}

kvs_status kvs_queue_grant(kvs_client* client, const char* queue, const char* grantee, uint32_t access) {
  return guarded([&] {
    Request request = queue_request("grant", queue, access);
    request.name = place_of(grantee, "the grantee");
    usable(client).session.call(std::move(request));
  });
}

// ---- Tickets ----

kvs_status kvs_queue_send(kvs_client* client, const char* queue, const kvs_ticket* ticket, uint32_t wait_ms,
                          uint64_t* id) {
  return guarded([&] {
    const kvs_ticket& given = need_known(ticket, KVS_TICKET_UNCHAINED, "the ticket");
    const TicketInfo info{.id = given.id != 0 ? given.id : random_id(),
                          .request = bytes_of(given.request, "the request"),
                          .member = given.member != nullptr ? given.member : "",
                          .header = bytes_of(given.header, "the header"),
                          .sequence = given.sequence,
                          .ttl_ms = given.ttl_ms};
    if (id != nullptr) *id = info.id;
    const kvs_query query{sizeof query, given.flags != 0 ? KVS_QUERY_EACH : 0,
                          given.spaces, given.space_count,
                          given.keys,   given.key_count};
    Request request = kvs_client::request_for("send", checked(&query));
    check_ticket(request, info);
    const std::string encoded = encode(info);
    request.queue = place_of(queue, "the queue's name");
    request.ticket = encoded;
    request.wait_ms = std::min<uint64_t>(wait_ms, kTimeoutMsMax);
    usable(client).acquire(request, [](Answer& /*done*/) {});
  });
}

kvs_status kvs_queue_receive(kvs_client* client, const char* queue, kvs_bytes request, uint32_t flags, uint32_t wait_ms,
                             kvs_delivery* delivery) {
  return guarded([&] {
    *delivery = {.struct_size = need_sized(delivery, "the delivery").struct_size, .cause = ""};
    if ((flags & ~KVS_RECEIVE_ONCE) != 0) throw Error(KVS_INVALID, "libkvside {} does not know a flag", KVSIDE_VERSION);
    Request take = queue_request("take", queue, flags, wait_ms);
    take.name = bytes_of(request, "the request");
    check_request_id(take.name);
    usable(client).acquire(take, [&](Answer& answer) {
      if (!answer.reply.ticket.empty()) take_delivery(*client, take.id, std::move(answer), *delivery);
    });
  });
}

kvs_status kvs_queue_ack(kvs_client* client, kvs_id lease) {
  return guarded([&] {
    if (!usable(client).leases.is_delivery(lease)) throw Error(KVS_INVALID, "the lease {} is no ticket's", lease);
    client->leases.remove(lease);
    client->finish({.verb = "ack", .target = lease});
  });
}

kvs_status kvs_queue_outcome(kvs_client* client, const char* queue, uint64_t id, uint32_t wait_ms,
                             kvs_ticket_state* state) {
  return guarded([&] {
    need(state, "state") = KVS_TICKET_UNKNOWN;
    Request request = queue_request("outcome", queue, 0, wait_ms);
    request.target = id;
    *state = to_ticket_state(usable(client).session.call(std::move(request)).reply.state);
  });
}

const char* kvs_ticket_state_name(kvs_ticket_state state) {
  // As in kvs_status_name().
  unsigned number = 0;
  std::memcpy(&number, &state, sizeof number);
  return state_name(number <= KVS_TICKET_EXCEPTION ? to_ticket_state(number) : KVS_TICKET_UNKNOWN);
}

// ---- Routes ----

kvs_status kvs_route_bind(kvs_client* client, const kvs_route* routes, size_t count, uint64_t timeout_ms,
                          kvs_status* statuses) {
  return change_routes(client, {.verb = "bind", .timeout_ms = timeout_ms}, routes, count, statuses);
}

kvs_status kvs_route_unbind(kvs_client* client, const kvs_route* routes, size_t count, kvs_status* statuses) {
  return change_routes(client, {.verb = "unbind"}, routes, count, statuses);
}

// ---- Housekeeping ----

kvs_status kvs_clear_model(kvs_client* client, const char* model, size_t* tickets, size_t* objects) {
  return guarded([&] {
    const Answer answer = usable(client).session.call({.verb = "clear", .name = place_of(model, "the model")});
    if (tickets != nullptr) *tickets = answer.reply.items;
    if (objects != nullptr) *objects = answer.reply.count;
  });
}

kvs_status kvs_time_tickets(kvs_client* client, int on) {
  return guarded([&] { usable(client).session.call({.verb = "time", .flags = on != 0 ? 1U : 0U}); });
}

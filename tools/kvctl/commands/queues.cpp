// The commands for queues, groups, routes and tickets.
#include <kvside_handoff.h>

#include <charconv>
#include <fstream>
#include <iostream>

#include "base/bytes.h"
#include "base/posix.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

using kvside::Error;

std::string ticket_text(uint64_t id) { return fmt::format("{:016x}", id); }

// It reads one byte past the limit, so that the library refuses what is too long.
std::string read_header(const std::string& path) {
  if (path.empty()) return "";
  std::ifstream file(path == "-" ? "/dev/stdin" : path, std::ios::binary);
  std::string header(KVS_HEADER_BYTES_MAX + 1, '\0');
  header.resize(file.read(header.data(), std::ssize(header)).gcount());
  if (header.size() > KVS_HEADER_BYTES_MAX) {
    throw Error(KVS_INVALID, "{} is over the limit of {} bytes a header", path, KVS_HEADER_BYTES_MAX);
  }
  if (!file.eof()) throw Error(KVS_INVALID, "cannot read {}: {}", path, std::generic_category().message(errno));
  return header;
}

// A line that parse_keys() reads back. Unlike show_key(), it has no need to be one word.
std::string key_line(kvs_bytes key) {
  std::string rest(kvside::as_view(key));
  std::erase_if(rest, [](char c) { return c == '"' || c == '\\'; });
  const std::string_view text = kvside::as_view(key);
  return kvside::printable(rest) == rest && !text.starts_with("hex:") ? std::string(text) : show_key(text);
}

// What the program inherits as /dev/fd/N.
kvside::Fd file_with(std::string_view bytes) {
  kvside::Fd file(memfd_create("header", 0));
  if (!file || pwrite(file.get(), bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    kvside::throw_errno("cannot make a file for the header");
  }
  return file;
}

int print_word(const Arguments& arguments, const Record& record, const std::string& word) {
  if (arguments.style == Style::kJson) {
    print_record(arguments.style, record);
  } else {
    std::cout << word << '\n';
  }
  return kExitDone;
}

}  // namespace

int run_create(const Arguments& arguments) {
  const QueueArguments& given = arguments.queue;
  std::vector<const char*> members;
  for (const std::string& member : std::span(arguments.operands).subspan(1)) members.push_back(member.c_str());
  const kvs_queue_options options{.struct_size = sizeof options,
                                  .flags = given.ordered ? KVS_GROUP_ORDERED : 0,
                                  .depth = given.depth,
                                  .deliveries_max = given.deliveries,
                                  .ttl_ms = given.ttl_ms,
                                  .model = given.model.c_str(),
                                  .members = members.data(),
                                  .member_count = members.size()};
  const std::string name = kvside::printable(arguments.operands[0]);
  check(kvs_queue_create(Connection(arguments.endpoint).client(), arguments.operands[0].c_str(), &options));
  confirm(arguments.style, {{"name", name}}, name + " is ready");
  return kExitDone;
}

int run_destroy(const Arguments& arguments) {
  size_t dropped = 0;
  check(kvs_queue_remove(Connection(arguments.endpoint).client(), arguments.operands[0].c_str(), &dropped));
  confirm(arguments.style, {{"dropped", dropped}}, "removed it, with " + count_of(dropped, "ticket"));
  return kExitDone;
}

int run_send(const Arguments& arguments) {
  const QueueArguments& given = arguments.queue;
  const auto keys = parse_keys(std::span(arguments.operands).subspan(1));
  const std::vector<kvs_bytes> views = as_bytes(keys);
  const std::string header = read_header(given.header);
  const Connection connection(arguments.endpoint);
  const ReadBack held(connection, views);
  kvs_namespace* const space = connection.space();
  const kvs_ticket ticket{.struct_size = sizeof ticket,
                          .flags = KVS_TICKET_UNCHAINED,
                          .spaces = &space,
                          .space_count = 1,
                          .keys = views.data(),
                          .key_count = views.size(),
                          .header = kvside::as_bytes(header),
                          .request = kvside::as_bytes(given.request),
                          .member = given.member.c_str(),
                          .sequence = given.sequence,
                          .ttl_ms = given.ttl_ms};
  uint64_t id = 0;
  const kvs_status status =
      kvs_queue_send(connection.client(), arguments.operands[0].c_str(), &ticket, given.wait_ms, &id);
  if (status == KVS_OK) return print_word(arguments, {{"ticket", ticket_text(id)}}, ticket_text(id));
  const std::string cause = kvs_last_error();
  if (status != KVS_NOT_FOUND || connection.lookup(views) == views.size()) throw Error(status, "{}", cause);
  print_error(cause);
  return kExitMiss;
}

int run_recv(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  kvs_delivery delivery{sizeof delivery};
  check(kvs_queue_receive(connection.client(), arguments.operands[0].c_str(), kvside::as_bytes(arguments.queue.request),
                          KVS_RECEIVE_ONCE, arguments.queue.wait_ms, &delivery));
  if (delivery.lease == 0) return kExitMiss;
  std::vector<std::string> lines;
  std::ranges::transform(std::span(delivery.keys, delivery.key_count), std::back_inserter(lines), key_line);
  const kvside::Fd header = file_with(kvside::as_view(delivery.header));
  // If this throws, or the program fails, the end of the session refuses the ticket.
  const int status = run_program(arguments.program, {{"KVSIDE_KEYS", fmt::to_string(fmt::join(lines, "\n"))},
                                                     {"KVCTL_NAMESPACE", delivery.namespaces[0]},
                                                     {"KVCTL_TICKET", ticket_text(delivery.id)},
                                                     {"KVCTL_REQUEST", key_line(delivery.request)},
                                                     {"KVCTL_SEQUENCE", std::to_string(delivery.sequence)},
                                                     {"KVCTL_DELIVERIES", std::to_string(delivery.deliveries)},
                                                     {"KVCTL_CAUSE", delivery.cause},
                                                     {"KVCTL_HEADER", fmt::format("/dev/fd/{}", header.get())}});
  if (status == 0) check(kvs_queue_ack(connection.client(), delivery.lease));
  return status;
}

int run_outcome(const Arguments& arguments) {
  const std::string& text = arguments.operands[1];
  uint64_t id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id, 16);
  if (error != std::errc() || *end != '\0')
    throw Error(KVS_INVALID, "'{}' is no id that kvctl queue send prints", text);
  kvs_ticket_state state{};
  check(kvs_queue_outcome(Connection(arguments.endpoint).client(), arguments.operands[0].c_str(), id,
                          arguments.queue.wait_ms, &state));
  const std::string name = kvs_ticket_state_name(state);
  print_word(arguments, {{"state", name}}, name);
  return state == KVS_TICKET_ACKNOWLEDGED ? kExitDone : kExitMiss;
}

int run_grant(const Arguments& arguments) {
  constexpr std::array<std::string_view, 4> kAccess{"none", "read", "write", "both"};
  const std::vector<std::string>& words = arguments.operands;
  const auto* access = std::ranges::find(kAccess, words[2]);
  if (access == kAccess.end()) throw Error(KVS_INVALID, "'{}' is no access; write read, write, both or none", words[2]);
  check(kvs_queue_grant(Connection(arguments.endpoint).client(), words[0].c_str(), words[1].c_str(),
                        access - kAccess.begin()));
  confirm(arguments.style, {{"access", words[2]}}, "the grant is now: " + words[2]);
  return kExitDone;
}

int run_timings(const Arguments& arguments) {
  if (arguments.operands.empty()) return print_report(arguments, "timings");
  const std::string& word = arguments.operands[0];
  if (word != "on" && word != "off") throw Error(KVS_INVALID, "'{}' is neither on nor off", word);
  check(kvs_time_tickets(Connection(arguments.endpoint).client(), word == "on" ? 1 : 0));
  confirm(arguments.style, {{"on", word == "on"}}, "timing is " + word);
  return kExitDone;
}

int run_mark(const Arguments& arguments) {
  const bool failed = arguments.command == "group fail";
  check(kvs_group_mark(Connection(arguments.endpoint).client(), arguments.operands[0].c_str(),
                       arguments.operands[1].c_str(), failed ? 1 : 0));
  confirm(arguments.style, {{"marked", failed}}, failed ? "its tickets go to the others" : "the mark is gone");
  return kExitDone;
}

int run_bind(const Arguments& arguments) {
  std::vector<kvs_route> routes;
  std::vector<std::string> shown;
  for (const std::string& place : std::span(arguments.operands).subspan(1)) {
    routes.push_back({arguments.operands[0].c_str(), place.c_str()});
    shown.push_back(kvside::printable(place));
  }
  const Connection connection(arguments.endpoint);
  Outcome outcome{.statuses = std::vector<kvs_status>(routes.size())};
  outcome.status = arguments.command == "route bind"
                       ? kvs_route_bind(connection.client(), routes.data(), routes.size(), 0, outcome.statuses.data())
                       : kvs_route_unbind(connection.client(), routes.data(), routes.size(), outcome.statuses.data());
  outcome.cause = kvs_last_error();
  return report_each(arguments, "routes", "destination", shown, outcome);
}

int run_clear(const Arguments& arguments) {
  size_t tickets = 0, objects = 0;
  check(kvs_clear_model(Connection(arguments.endpoint).client(), arguments.operands[0].c_str(), &tickets, &objects));
  confirm(arguments.style, {{"tickets", tickets}, {"objects", objects}},
          fmt::format("dropped {} and {}", count_of(tickets, "ticket"), count_of(objects, "object")));
  return kExitDone;
}

}  // namespace kvctl

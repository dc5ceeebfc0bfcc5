// kvctl's command line.
#include <fcntl.h>
#include <fmt/format.h>
#include <kvside_handoff.h>
#include <kvside_sharing.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <iostream>

#include "base/error.h"
#include "base/manual.h"
#include "base/nearest.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/replay/workloads.h"

namespace kvctl {
namespace {

using kvside::Error;

constexpr size_t kMany = SIZE_MAX;
constexpr uint64_t kWaitSecondsMax = 1'000'000;
constexpr uint32_t kWaitMsMin = 250;  // So that --wait 0 leaves a live sidecar the time to answer.
constexpr uint64_t kRequestsMax = 1'000'000;
constexpr uint32_t kIntervalMsMin = 100;

struct Command {
  const char* name;
  const char* operands;
  size_t operands_min;
  size_t operands_max;
  int (*run)(const Arguments&);
  const char* summary;
  const char* examples;
};

constexpr std::array kCommands{
    Command{"ping", "", 0, 0, run_ping, "Succeed when the sidecar answers", "kvctl ping --wait 30"},
    Command{"put", "KEY FILE", 2, 2, run_put, "Store a file, or - for standard input; an existing key keeps its bytes",
            "kvctl put chunk-0 chunk.bin\n  echo hello | kvctl put hex:00ff -"},
    Command{"get", "KEY", 1, 1, run_get, "Write an object to standard output, from a peer if this node lacks it",
            "kvctl get chunk-0 > chunk.bin\n  kvctl get chunk-0 --range 1MiB:4096 | xxd"},
    Command{"push", "KEY... --to ADDRESS", 1, kMany, run_push, "Have a peer store objects of this node",
            "kvctl push chunk-0 chunk-1 --to 10.0.0.2:7070"},
    Command{"lookup", "KEY...", 1, kMany, run_lookup, "Print how many leading keys this node holds",
            "kvctl lookup chunk-0 chunk-1 chunk-2"},
    Command{"lock", "KEY... -- COMMAND...", 1, kMany, run_lock, "Hold a lease on the cached prefix while COMMAND runs",
            "kvctl lock chunk-0 chunk-1 -- sh -c 'echo $KVCTL_HITS held; sleep 60'"},
    Command{"ls", "", 0, 0, run_ls, "List the objects of a namespace", "kvctl -n llama-8b ls"},
    Command{"rm", "KEY...", 1, kMany, run_rm, "Remove objects from this node", "kvctl rm chunk-0 chunk-1"},
    Command{"flush", "", 0, 0, run_flush, "Empty a namespace on this node, or on all",
            "kvctl -n llama-8b flush\n  kvctl -n llama-8b flush --cluster --key operator.key"},
    Command{"verify", "", 0, 0, run_verify, "Drop the objects that fail their checksum, in every namespace or in -n",
            "kvctl verify"},
    Command{"events", "", 0, 0, run_events, "Follow the keys that are stored and removed, in every namespace or in -n",
            "kvctl events\n  kvctl --json -n llama-8b events --changes-only | jq .key"},
    Command{"quota", "SIZE|none", 1, 1, run_quota, "Bound the bytes of a namespace, which then evicts its own objects",
            "kvctl -n llama-8b quota 16GiB"},
    Command{"ttl", "SECONDS|none", 1, 1, run_ttl, "Remove a namespace's objects this long after their last use",
            "kvctl -n llama-8b ttl 3600"},
    Command{"priority", "low|normal|high", 1, 1, run_priority, "Have a namespace evicted before the others, or after",
            "kvctl -n batch-jobs priority low"},
    Command{"weight", "PERCENT", 1, 1, run_weight, "Say how much compute a namespace's hits save for each byte",
            "kvctl -n llama-70b weight 350"},
    Command{"pin", "KEY...", 1, kMany, run_pin, "Keep objects from eviction and expiry",
            "kvctl pin chunk-0 chunk-1\n  kvctl ls --pinned"},
    Command{"unpin", "KEY...", 1, kMany, run_unpin, "Let objects be evicted and expire again",
            "kvctl unpin chunk-0 chunk-1"},
    Command{"retain", "NAME KEY...", 2, kMany, run_retain, "Keep objects from eviction for a time, under a name",
            "kvctl retain chat-17 chunk-0 chunk-1 --seconds 600"},
    Command{"release", "NAME [KEY...]", 1, kMany, run_release, "End a retention, and have its objects evicted first",
            "kvctl release chat-17"},
    Command{"invalidate", "NAME [KEY...]", 1, kMany, run_release, "End a retention, and remove its objects",
            "kvctl invalidate chat-17"},
    Command{"stats", "", 0, 0, run_report, "Show the sidecar's space and counters",
            "kvctl --json stats | jq .bytes_free\n  kvctl stats --cluster"},
    Command{"top", "", 0, 0, run_top, "Watch the fill, hits, throughput, peers, queues and biggest holders",
            "kvctl top\n  kvctl --json top --interval 10 --count 6"},
    Command{"doctor", "", 0, 0, run_doctor, "Check what usually goes wrong, and give each remedy",
            "kvctl doctor\n  kvctl doctor --size 64GiB    # before a first start"},
    Command{"latencies", "", 0, 0, run_report, "List how long requests and tasks have taken", "kvctl latencies"},
    Command{"log-level", "[debug|info|warning|error]", 0, 1, run_log_level, "Show or change what the sidecar logs",
            "kvctl log-level debug"},
    Command{"namespaces", "", 0, 0, run_report, "List the namespaces and what they hold", "kvctl namespaces"},
    Command{"sessions", "", 0, 0, run_report, "List the attached clients", "kvctl sessions"},
    Command{"leases", "", 0, 0, run_report, "List what is held, and by whom", "kvctl leases"},
    Command{"caches", "", 0, 0, run_report, "List the paged caches", "kvctl caches"},
    Command{"peers", "", 0, 0, run_report, "List the links to other sidecars", "kvctl peers"},
    Command{"link", "ADDRESS...", 1, kMany, run_link, "Add peers, each by its --listen, until the sidecar stops",
            "kvctl link 10.0.0.2:7070 10.0.0.3:7070"},
    Command{"unlink", "ADDRESS...", 1, kMany, run_link, "Drop peers, once their transfers have ended",
            "kvctl unlink 10.0.0.2:7070\n  kvctl unlink --force 10.0.0.3:7070"},
    Command{"role", "[prefill|decode|both]", 0, 1, run_role, "Show or switch the node's role", "kvctl role decode"},
    Command{"where", "KEY...", 1, kMany, run_where, "List the nodes that hold each key", "kvctl where chunk-0 chunk-1"},
    Command{"prefetch", "KEY...", 1, kMany, run_prefetch, "Pull a prefix to this node, ahead of its request",
            "kvctl prefetch chunk-0 chunk-1"},
    Command{"drain", "", 0, 0, run_drain, "Take no new work, and give the hottest prefixes to peers",
            "kvctl drain --size 16GiB --timeout 25"},
    Command{"resume", "", 0, 0, run_resume, "Take work again after a drain", "kvctl resume"},
    Command{"keygen", "FILE", 1, 1, run_keygen,
            "Write a new key for kvsided --cluster-key, or for an operator; needs no sidecar",
            "kvctl keygen cluster.key\n"
            "  kvctl keygen - | kubectl create secret generic kvside-key --from-file=cluster.key=/dev/stdin"},
    Command{"queue create", "NAME", 1, 1, run_create, "Make a queue", "kvctl queue create decode --depth 16"},
    Command{"queue send", "NAME KEY...", 1, kMany, run_send, "Send a ticket for stored objects, and print its id",
            "kvctl queue send decode chunk-0 chunk-1 --request r17 --wait 5"},
    Command{"queue recv", "NAME -- COMMAND...", 1, 1, run_recv,
            "Run COMMAND on a ticket, and acknowledge it if that succeeds",
            "kvctl queue recv decode --wait 30 -- sh -c 'echo \"$KVSIDE_KEYS\"'"},
    Command{"queue outcome", "NAME TICKET", 2, 2, run_outcome,
            "Say what became of a ticket; succeed if it was acknowledged",
            "kvctl queue outcome decode \"$(kvctl queue send decode chunk-0)\" --wait 30"},
    Command{"queue ls", "", 0, 0, run_report, "List the queues and groups, with their tickets", "kvctl queue ls"},
    Command{"queue rm", "NAME", 1, 1, run_destroy, "Remove a queue, with its routes and tickets",
            "kvctl queue rm decode"},
    Command{"queue grant", "NAME GRANTEE read|write|both|none", 3, 3, run_grant,
            "Open a queue to a user, a session or a peer, and shut out the rest",
            "kvctl queue grant decode uid:1000 read\n  kvctl queue grant decode peer:10.0.0.1:7070 write"},
    Command{"queue grants", "", 0, 0, run_report, "List the grants", "kvctl queue grants"},
    Command{"queue timings", "[on|off]", 0, 1, run_timings, "Show, or switch, the timing of each ticket's stages",
            "kvctl queue timings on"},
    Command{"group create", "NAME PLACE...", 2, kMany, run_create,
            "Make a group, which gives each ticket to one of these queues",
            "kvctl group create decoders 10.0.0.2:7070/decode 10.0.0.3:7070/decode"},
    Command{"group ls", "", 0, 0, run_report, "List the members, with their states", "kvctl group ls"},
    Command{"group fail", "NAME PLACE", 2, 2, run_mark, "Give a member's tickets to the others, until it is restored",
            "kvctl group fail decoders 10.0.0.2:7070/decode"},
    Command{"group restore", "NAME PLACE", 2, 2, run_mark, "Give a failed member tickets again",
            "kvctl group restore decoders 10.0.0.2:7070/decode"},
    Command{"group rm", "NAME", 1, 1, run_destroy, "Remove a group, with its routes and tickets",
            "kvctl group rm decoders"},
    Command{"route bind", "SOURCE PLACE...", 2, kMany, run_bind, "Pass a queue's tickets on to each place",
            "kvctl route bind prefilled 10.0.0.2:7070/decode\n  kvctl route bind decode.exceptions discard"},
    Command{"route unbind", "SOURCE PLACE...", 2, kMany, run_bind, "Remove routes; no ticket is lost",
            "kvctl route unbind prefilled 10.0.0.2:7070/decode"},
    Command{"route ls", "", 0, 0, run_report, "List the routes, with their states", "kvctl route ls"},
    Command{"clear", "MODEL", 1, 1, run_clear, "Drop a model's tickets, paged caches and objects on this node",
            "kvctl clear llama-8b"},
    Command{"replay", "TRACE", 1, 1, run_replay, "Serve a trace's requests, and check every byte that hits",
            "kvctl replay chat.jsonl --block-size 4KiB --node /dev/shm/a --node /dev/shm/b\n"
            "  kvctl replay chat.jsonl --curve --plot curve.svg"},
    Command{"trace", "", 0, 0, run_trace, "Print a generated trace",
            "kvctl trace --workload chat --requests 5000 > chat.jsonl"},
    Command{"bench", "[ROW...]", 0, kMany, run_bench, "Measure sidecars of its own against this machine's floors",
            "kvctl bench lock lookup put pull\n  kvctl bench -- --help    # all rows and options"},
};

// The first words of the commands that have two.
constexpr std::array kFamilies{std::pair{"queue", "Send and receive tickets for cached objects"},
                               std::pair{"group", "Share tickets among queues"},
                               std::pair{"route", "Join queues, on this node or across nodes"}};

// The headings of --help, each with the first of kCommands that stands under it.
constexpr std::array kHeadings{std::pair{"ping", "Objects"},     std::pair{"quota", "Retention"},
                               std::pair{"stats", "Monitoring"}, std::pair{"peers", "Peers and the cluster"},
                               std::pair{"queue", "Handoff"},    std::pair{"replay", "Benchmarks"}};

constexpr const char* kPlaceNote = "A PLACE is QUEUE, or ADDRESS/QUEUE for one at a peer.\n\n";
constexpr const char* kFooter = R"(A KEY is its text as typed, or hex: and two digits a byte.
Exit status: 0 done, 1 a miss, corrupt bytes or a problem found, 2 wrong use or bad input, 3 the sidecar refused or did not answer.

Examples:
  kvctl ping --wait 30
  echo hello | kvctl put greeting -
  kvctl get greeting
  kvctl trace | kvctl replay - --block-size 64KiB
  kvctl replay --help)";

uint32_t parse_seconds_as_ms(const std::string& flag, const std::string& text) {
  double seconds = -1;
  if (!CLI::detail::lexical_cast(text, seconds) || !(seconds >= 0 && seconds <= kWaitSecondsMax)) {
    throw Error(KVS_INVALID, "{} takes seconds from 0 to {}, not '{}'", flag, kWaitSecondsMax, text);
  }
  return static_cast<uint32_t>(std::ceil(seconds * 1000));
}

// CLI11 would read "-1" as 2^64 - 1, and "010" as 8.
uint64_t parse_count(const std::string& flag, const std::string& text, uint64_t most, uint64_t least = 0) {
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || *end != '\0' || count > most || count < least) {
    throw Error(KVS_INVALID, "{} takes a whole number from {} to {}, not '{}'", flag, least, most, text);
  }
  return count;
}

uint64_t parse_bytes(const std::string& flag, const std::string& text) {
  const uint64_t bytes = kvside::parse_size(text).value_or(0);
  if (bytes == 0)
    throw Error(KVS_INVALID, "{} takes a size above 0, such as 4096, 64KiB or 2MiB, not '{}'", flag, text);
  return bytes;
}

kvs_slice parse_range(const std::string& text) {
  const size_t colon = text.find(':');
  const std::optional<uint64_t> offset = kvside::parse_size(text.substr(0, colon));
  const uint64_t size = colon != std::string::npos ? kvside::parse_size(text.substr(colon + 1)).value_or(0) : 0;
  if (!offset || size == 0) {
    throw Error(KVS_INVALID,
                "--range takes OFFSET:LENGTH, such as 0:4096 or 1MiB:64KiB, with a length above 0, not '{}'", text);
  }
  if (*offset > INT64_MAX || size > INT64_MAX)
    throw Error(KVS_INVALID, "--range {} is past the end of any object", text);
  return {.offset = *offset, .size = size};
}

// An empty value is usually a shell variable that was never set, and must not select the default sidecar.
std::string parse_dir(const std::string& flag, const std::string& text) {
  if (text.empty()) throw Error(KVS_INVALID, "{} is empty; it takes a sidecar's directory", flag);
  return text;
}

// CLI11 takes the word "++" for the end of a command. No real argument holds a NUL, so one can hide it.
std::string mask(const std::string& word) { return word == "++" ? word + '\0' : word; }
std::string unmask(const std::string& word) { return word.substr(0, word.find('\0')); }

// An option may be given again, as after an alias, and is taken each time.
CLI::Option* add_value(CLI::App& app, const std::string& flag, const std::string& type, const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  return app.add_option(flag, help)->type_name(type)->take_all()->each([take](const std::string& word) {
    take(unmask(word));
  });
}

void add_global_options(CLI::App& app, Arguments& arguments) {
  add_value(app, "--dir", "DIR", "The sidecar's directory (default: $KVSIDE_DIR, else /dev/shm/kvside)",
            [&](const std::string& text) { arguments.endpoint.dir = parse_dir("--dir", text); });
  add_value(app, "-n,--namespace", "NAME", "The namespace (default: default)", [&](const std::string& text) {
    if (text.size() > KVS_NAMESPACE_BYTES_MAX) {
      throw Error(KVS_INVALID, "a namespace of {} bytes is over the limit of {}", text.size(), KVS_NAMESPACE_BYTES_MAX);
    }
    arguments.endpoint.space = text;
    arguments.namespace_given = true;
  });
  add_value(app, "--timeout", "SECONDS", "How long to wait for each answer (default: 5)", [&](const std::string& text) {
    arguments.endpoint.timeout_ms = std::max(1U, parse_seconds_as_ms("--timeout", text));
  });
  app.add_flag_callback(
      "--json", [&] { arguments.style = Style::kJson; }, "Print JSON");
}

void add_ping_options(CLI::App& app, Arguments& arguments) {
  add_value(app, "--wait", "SECONDS", "How long to wait for the sidecar to start", [&](const std::string& text) {
    arguments.endpoint.timeout_ms = std::max(kWaitMsMin, parse_seconds_as_ms("--wait", text));
  });
}

void add_transfer_options(CLI::App& app, Arguments& arguments) {
  add_value(*app.get_subcommand("get"), "--range", "OFFSET:LENGTH", "Only these bytes; a peer sends no others",
            [&](const std::string& text) { arguments.range = parse_range(text); });
  app.get_subcommand("push")->add_option("--to", arguments.to, "The peer's --listen")->type_name("ADDRESS")->required();
  app.get_subcommand("unlink")->add_flag("--force", arguments.force, "Fail their transfers, rather than wait for them");
}

void add_cluster_options(CLI::App& app, Arguments& arguments) {
  app.get_subcommand("stats")->add_flag("--cluster", arguments.cluster, "Those of every node");
  CLI::App& flush = *app.get_subcommand("flush");
  auto* everywhere = flush.add_flag("--cluster", arguments.cluster, "On every node");
  flush.add_option("--key", arguments.key_file, "The operator's key, for --cluster")
      ->type_name("FILE")
      ->needs(everywhere);
  app.get_subcommand("prefetch")->add_flag("--no-wait", arguments.no_wait, "Only start the pull");
  add_value(*app.get_subcommand("drain"), "--size", "SIZE", "The most to give (default: a quarter of the arena)",
            [&](const std::string& text) {
              const std::optional<uint64_t> size = kvside::parse_size(text);
              if (!size) throw Error(KVS_INVALID, "--size takes a size, such as 0, 4096 or 16GiB, not '{}'", text);
              arguments.drain_bytes = *size;
            });
}

void add_queue_options(CLI::App& app, QueueArguments& given) {
  const auto in = [&](const char* family, const char* name) {
    return app.get_subcommand(family)->get_subcommand(name);
  };
  const auto add_text = [](CLI::App* to, const char* flag, const char* type, const char* help, std::string& value) {
    add_value(*to, flag, type, help, [&value](const std::string& text) { value = text; });
  };
  const auto add_seconds = [](CLI::App* to, const char* flag, const char* help, uint32_t& value) {
    add_value(*to, flag, "SECONDS", help,
              [flag, &value](const std::string& text) { value = parse_seconds_as_ms(flag, text); });
  };
  const auto add_count = [](CLI::App* to, const char* flag, const char* help, auto& value, uint64_t most) {
    add_value(*to, flag, "N", help,
              [flag, most, &value](const std::string& text) { value = parse_count(flag, text, most, 1); });
  };
  CLI::App *send = in("queue", "send"), *recv = in("queue", "recv");
  for (CLI::App* create : {in("queue", "create"), in("group", "create")}) {
    add_count(create, "--depth", "The most tickets that wait or are in use (default: 128)", given.depth, KVS_DEPTH_MAX);
    add_seconds(create, "--ttl", "When a ticket expires (default: never)", given.ttl_ms);
    add_text(create, "--model", "MODEL", "A tag for kvctl clear", given.model);
  }
  add_count(in("queue", "create"), "--deliveries", "After so many, a ticket goes to NAME.exceptions (default: 5)",
            given.deliveries, UINT32_MAX);
  in("group", "create")
      ->add_flag("--ordered", given.ordered, "Go by sequence number, rather than to the shortest queue");
  add_text(send, "--header", "FILE", "Up to 64 KiB that go with it; - is standard input", given.header);
  add_text(send, "--request", "ID", "What a consumer can claim it by", given.request);
  add_text(send, "--member", "PLACE", "The [ADDRESS/]QUEUE that a group should pick", given.member);
  add_count(send, "--sequence", "Its number in an ordered group (default: the next)", given.sequence, INT64_MAX);
  add_seconds(send, "--ttl", "When it expires (default: as the queue says)", given.ttl_ms);
  add_seconds(send, "--wait", "How long to wait for room (default: 0)", given.wait_ms);
  add_text(recv, "--request", "ID", "Take only a ticket of this request", given.request);
  add_seconds(recv, "--wait", "How long to wait for a ticket (default: 0)", given.wait_ms);
  add_seconds(in("queue", "outcome"), "--wait", "How long to wait for it to be final (default: 0)", given.wait_ms);
}

void add_monitoring_options(CLI::App& app, Arguments& arguments) {
  CLI::App& top = *app.get_subcommand("top");
  add_value(top, "--interval", "SECONDS", "The time between two views (default: 1)", [&](const std::string& text) {
    arguments.interval_ms = parse_seconds_as_ms("--interval", text);
    if (arguments.interval_ms < kIntervalMsMin) throw Error(KVS_INVALID, "--interval takes 0.1 seconds or more");
  });
  add_value(top, "--count", "N", "Stop after so many views (default: never)",
            [&](const std::string& text) { arguments.count = parse_count("--count", text, UINT32_MAX, 1); });
  add_value(*app.get_subcommand("doctor"), "--size", "SIZE", "Check the machine for an arena of this size",
            [&](const std::string& text) { arguments.size = parse_bytes("--size", text); });
}

void add_replay_options(CLI::App& app, Arguments& arguments) {
  add_value(app, "--block-size", "SIZE", "The bytes of each block, such as 4KiB",
            [&](const std::string& text) { arguments.block_bytes = parse_bytes("--block-size", text); });
  add_value(app, "--node", "DIR", "A sidecar, or one of several (default: --dir)",
            [&](const std::string& text) { arguments.nodes.push_back(parse_dir("--node", text)); });
  app.add_option("--route", arguments.route, "Deal requests in turn, or each session to one node (default: turn)")
      ->check(CLI::IsMember({"turn", "session"}));
  auto* curve = app.add_flag("--curve", arguments.curve, "Simulate the hit ratio at each capacity, with no sidecar");
  add_value(app, "--nodes", "N", "Share each capacity among so many nodes (default: 1)", [&](const std::string& text) {
    arguments.simulated_nodes = parse_count("--nodes", text, kSimulatedNodesMax, 1);
  })->needs(curve);
  app.add_option("--plot", arguments.plot, "Draw the curve too")->type_name("FILE.svg")->needs(curve);
}

void add_trace_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--workload", arguments.workload, fmt::format("The traffic's shape (default: {})", arguments.workload))
      ->check(CLI::IsMember(workload_names()));
  add_value(app, "--requests", "N", fmt::format("How many requests (default: {})", arguments.requests),
            [&](const std::string& text) { arguments.requests = parse_count("--requests", text, kRequestsMax); });
  add_value(app, "--seed", "N", fmt::format("Another seed gives another trace (default: {})", arguments.seed),
            [&](const std::string& text) { arguments.seed = parse_count("--seed", text, UINT64_MAX); });
}

std::string usage(const Command& command) {
  return fmt::format("kvctl {} [OPTIONS]{}{}", command.name, command.operands_max > 0 ? " " : "", command.operands);
}

// With the words of its parents, but for "kvctl".
std::string name_of(const CLI::App& app) {
  const CLI::App* parent = app.get_parent();
  if (parent == nullptr) return "";
  return parent->get_parent() != nullptr ? parent->get_name() + " " + app.get_name() : app.get_name();
}

// Null for kvctl itself, and for a family.
const Command* find_command(const CLI::App& app) {
  const auto* found = std::ranges::find(kCommands, name_of(app), &Command::name);
  return found != kCommands.end() ? found : nullptr;
}

std::string prefix_of(const CLI::App& app) { return app.get_parent() != nullptr ? "kvctl " + name_of(app) : "kvctl"; }

class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_usage(const CLI::App* app, std::string /*name*/) const override {
    const Command* command = find_command(*app);
    return "Usage: " + (command != nullptr ? usage(*command) : prefix_of(*app) + " [OPTIONS] COMMAND ...") + "\n";
  }
};

// Operands are left to CLI11's extras, because its positionals would split a key such as "[a,b]".
void describe(CLI::App& app, Arguments& arguments) {
  app.formatter(std::make_shared<HelpFormatter>())->allow_extras()->require_subcommand(0, 1)->footer(kFooter);
  app.set_version_flag("--version", std::string("kvctl ") + kvs_version());
  kvside::add_generate_option(app);
  add_global_options(app, arguments);
  const char* heading = "";
  const auto add = [&](CLI::App& parent, const std::string& name, const char* summary, const std::string& footer) {
    const bool is_top = &parent == &app;
    for (const auto& [first, title] : kHeadings) {
      if (is_top && name == first) heading = title;
    }
    CLI::App* added = parent.add_subcommand(name, summary)->group(is_top ? heading : "Commands")->footer(footer);
    add_global_options(*added, arguments);
    return added;
  };
  std::map<std::string, CLI::App*> parents{{"", &app}};
  for (const Command& command : kCommands) {
    const std::string name = command.name;
    const size_t blank = name.find(' ');
    const std::string family = name.substr(0, blank != std::string::npos ? blank : 0);
    if (!parents.contains(family)) {
      const auto* known = std::ranges::find_if(kFamilies, [&](const auto& each) { return family == each.first; });
      parents[family] = add(app, family, known->second, "");
    }
    const bool has_place = std::string_view(command.operands).find("PLACE") != std::string_view::npos;
    add(*parents[family], name.substr(blank + 1), command.summary,
        fmt::format("{}Examples:\n  {}", has_place ? kPlaceNote : "", command.examples));
  }
  add_queue_options(app, arguments.queue);
  add_cluster_options(app, arguments);
  add_ping_options(*app.get_subcommand("ping"), arguments);
  app.get_subcommand("ls")->add_flag("--pinned", arguments.pinned, "Only those with a pin");
  app.get_subcommand("events")->add_flag("--changes-only", arguments.changes_only, "Leave out what is stored already");
  app.get_subcommand("events")->add_flag("--tiers", arguments.tiers, "Also say when only the disk has a key");
  add_value(
      *app.get_subcommand("retain"), "--seconds", "N", "For how long (default: 300)",
      [&](const std::string& text) { arguments.seconds = parse_count("--seconds", text, KVS_RETAIN_SECONDS_MAX, 1); });
  add_transfer_options(app, arguments);
  add_monitoring_options(app, arguments);
  add_replay_options(*app.get_subcommand("replay"), arguments);
  add_trace_options(*app.get_subcommand("trace"), arguments);
}

// literal is what followed "--": a program to run, or more operands.
void take_operands(const Command& command, const std::vector<std::string>& literal, Arguments& arguments) {
  for (const std::string& operand : arguments.operands) {
    if (operand.size() > 1 && operand.starts_with('-') && command.run != run_bench) {
      throw Error(KVS_INVALID, "{0} has no option {1}; see kvctl {0} --help", command.name, operand);
    }
  }
  const bool runs_program = command.run == run_lock || command.run == run_recv;
  std::ranges::copy(literal, std::back_inserter(runs_program ? arguments.program : arguments.operands));
  const size_t count = arguments.operands.size();
  if (count < command.operands_min || count > command.operands_max || (runs_program && literal.empty())) {
    throw Error(KVS_INVALID, "too {} arguments; usage: {}", count > command.operands_max ? "many" : "few",
                usage(command));
  }
}

// If a standard stream is closed, the library's files would take its number, and output could land in the arena.
// The stand-in is opened for the wrong direction, so that using it still fails.
void occupy_closed_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", (fd == STDIN_FILENO ? O_WRONLY : O_RDONLY) | O_CLOEXEC) < 0) {
      kvside::throw_errno("cannot open /dev/null");
    }
  }
}

int run(const std::vector<std::string>& words) {
  occupy_closed_streams();
  std::ios::sync_with_stdio(false);  // Else std::cin reports a failed read as the end of the input.
  Arguments arguments;
  if (isatty(STDOUT_FILENO) == 1) arguments.style = Style::kTerminal;
  CLI::App app("Stores, reads and inspects the KV cache of a kvside sidecar.", "kvctl");
  describe(app, arguments);
  if (kvside::answer_completion(app, words)) return kExitDone;

  const auto dashes = std::ranges::find(words, "--");
  std::vector<std::string> reversed;
  std::transform(std::make_reverse_iterator(dashes), words.rend(), std::back_inserter(reversed), mask);
  try {
    app.parse(reversed);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw Error(KVS_INVALID, "{}; see kvctl --help", error.what());
  }
  const CLI::App* given = &app;
  for (; find_command(*given) == nullptr; given = given->get_subcommands()[0]) {
    if (const auto unknown = given->remaining(); !unknown.empty()) {
      std::vector<std::string> known;
      for (const CLI::App* each : given->get_subcommands({})) known.push_back(each->get_name());
      for (const CLI::Option* each : given->get_options()) known.push_back(each->get_name());
      throw Error(KVS_INVALID, "'{}' is no command or option, and the nearest is {}; see {} --help", unmask(unknown[0]),
                  kvside::nearest(unknown[0], known), prefix_of(*given));
    }
    if (given->get_subcommands().empty())
      throw Error(KVS_INVALID, "no command given; see {} --help", prefix_of(*given));
  }

  const Command& command = *find_command(*given);
  arguments.command = command.name;
  std::ranges::transform(given->remaining(), std::back_inserter(arguments.operands), unmask);
  take_operands(command, {dashes == words.end() ? dashes : dashes + 1, words.end()}, arguments);
  return command.run(arguments);
}

}  // namespace
}  // namespace kvctl

int main(int argc, char** argv) {
  try {
    const int status = kvctl::run({argv + std::min(argc, 1), argv + argc});
    if (std::cout.flush()) return status;
    kvctl::print_error("cannot write all of the output: the disk is full, or standard output is closed");
    return kvctl::kExitWrongUse;
  } catch (const kvside::Error& error) {
    kvctl::print_error(error.what());
    return error.status() == KVS_INVALID ? kvctl::kExitWrongUse : kvctl::kExitRefused;
  } catch (const std::exception& error) {
    kvctl::print_error(error.what());
    return kvctl::kExitRefused;
  }
}

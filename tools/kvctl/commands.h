// kvctl's commands. Each returns its exit status or throws kvside::Error, in which KVS_INVALID means wrong use.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kvctl/connection.h"
#include "kvctl/output.h"

namespace kvctl {

constexpr int kExitDone = 0;
constexpr int kExitMiss = 1;
constexpr int kExitWrongUse = 2;
constexpr int kExitRefused = 3;

struct QueueArguments {
  uint32_t depth = 0, deliveries = 0, ttl_ms = 0, wait_ms = 0;
  uint64_t sequence = 0;
  bool ordered = false;
  std::string model, header, request, member;
};

// The command line, after its syntax and the number of operands have been checked.
struct Arguments {
  std::string command;
  std::vector<std::string> operands;
  Endpoint endpoint;
  bool namespace_given = false;
  Style style = Style::kPlain;

  std::vector<std::string> program;  // lock, queue recv
  std::optional<kvs_slice> range;    // get
  std::string to;                    // push
  bool pinned = false;               // ls
  bool changes_only = false;         // events
  bool tiers = false;                // events
  uint32_t seconds = 300;            // retain
  bool force = false;                // unlink

  bool cluster = false;               // stats, flush
  std::string key_file;               // flush
  bool no_wait = false;               // prefetch
  uint64_t drain_bytes = UINT64_MAX;  // drain

  uint32_t interval_ms = 1000;  // top
  uint64_t count = UINT64_MAX;
  uint64_t size = 0;  // doctor

  QueueArguments queue;

  uint64_t block_bytes = 0;  // replay
  std::vector<std::string> nodes;
  std::string route = "turn";
  bool curve = false;
  uint64_t simulated_nodes = 1;
  std::string plot;

  std::string workload = "chat";  // trace
  size_t requests = 2000;
  uint64_t seed = 1;

  // People at a shell would rather wait for a large object than miss it, unless they gave a timeout.
  [[nodiscard]] uint64_t pull_timeout_ms() const { return endpoint.timeout_ms != 0 ? endpoint.timeout_ms : 600'000; }
};

// cluster.cpp
int run_where(const Arguments& arguments);
int run_cluster_stats(const Arguments& arguments);
int run_cluster_flush(const Arguments& arguments);
int run_prefetch(const Arguments& arguments);
int run_drain(const Arguments& arguments);
int run_resume(const Arguments& arguments);
std::vector<std::string> holders_of(const Connection& connection, kvs_bytes key);

// doctor.cpp
int run_doctor(const Arguments& arguments);

// events.cpp
int run_events(const Arguments& arguments);

// objects.cpp
int run_get(const Arguments& arguments);
int run_lookup(const Arguments& arguments);
int run_ls(const Arguments& arguments);
int run_rm(const Arguments& arguments);
int run_flush(const Arguments& arguments);

// keygen.cpp
int run_keygen(const Arguments& arguments);

// put.cpp
int run_put(const Arguments& arguments);

// programs.cpp
// Adds the variables to the program's environment, and returns its exit status as a shell would.
int run_program(std::vector<std::string> words, const std::map<std::string, std::string>& added);
int run_lock(const Arguments& arguments);
int run_bench(const Arguments& arguments);
int run_curve(const Arguments& arguments);

// queues.cpp
int run_create(const Arguments& arguments);
int run_destroy(const Arguments& arguments);
int run_send(const Arguments& arguments);
int run_recv(const Arguments& arguments);
int run_outcome(const Arguments& arguments);
int run_grant(const Arguments& arguments);
int run_timings(const Arguments& arguments);
int run_mark(const Arguments& arguments);
int run_bind(const Arguments& arguments);
int run_clear(const Arguments& arguments);

// replay.cpp
int run_replay(const Arguments& arguments);
int run_trace(const Arguments& arguments);

// reports.cpp
int run_ping(const Arguments& arguments);
int run_report(const Arguments& arguments);
int run_log_level(const Arguments& arguments);
int print_report(const Arguments& arguments, const std::string& topic);
// For a command that shows it, or with an operand has changed it.
int print_setting(const Arguments& arguments, std::string name, const std::string& value);
uint64_t stat_of(const Connection& connection, const char* name);
std::string role_of(const Connection& connection);
// The addresses of the links that have this value in this column.
std::vector<std::string> peers_with(const Connection& connection, const char* column, const char* value);
std::vector<std::string> namespace_names(const Connection& connection);

// top.cpp
int run_top(const Arguments& arguments);

// sharing.cpp
int run_quota(const Arguments& arguments);
int run_ttl(const Arguments& arguments);
int run_priority(const Arguments& arguments);
int run_weight(const Arguments& arguments);
int run_pin(const Arguments& arguments);
int run_unpin(const Arguments& arguments);
int run_retain(const Arguments& arguments);
int run_release(const Arguments& arguments);

// transfers.cpp
// Prints a row for each item, and the cause of the first failure.
int report_each(const Arguments& arguments, std::string_view table, const std::string& column,
                const std::vector<std::string>& items, const Outcome& outcome);
int run_link(const Arguments& arguments);
int run_role(const Arguments& arguments);
int run_push(const Arguments& arguments);
// Returns why no peer gave it, or KVS_OK.
kvs_status print_remote_range(const Arguments& arguments, const Connection& connection, kvs_bytes key, kvs_slice range);

// verify.cpp
int run_verify(const Arguments& arguments);

}  // namespace kvctl

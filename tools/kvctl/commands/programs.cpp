// The commands that run another program.
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

using kvside::Error;

// The result borrows from words.
std::vector<char*> as_c_array(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& added) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : added) variables.push_back(fmt::format("{}={}", name, value));
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!added.contains(std::string(*variable, strcspn(*variable, "=")))) variables.emplace_back(*variable);
  }
  return variables;
}

Error cannot_run(const std::string& program, int cause) {
  return {KVS_INVALID, "cannot run {}: {}", program, std::generic_category().message(cause)};
}

// The benchmarks need OpenSSL and the sidecar's own code, which a client of the public API does not link.
[[noreturn]] void become_bench(Style style, std::vector<std::string> words) {
  if (style == Style::kJson) words.insert(words.begin(), "--json");
  words.insert(words.begin(), std::filesystem::read_symlink("/proc/self/exe").replace_filename("kvside-bench"));
  execv(words[0].c_str(), as_c_array(words).data());
  throw cannot_run(words[0], errno);
}

}  // namespace

int run_program(std::vector<std::string> words, const std::map<std::string, std::string>& added) {
  std::vector<std::string> variables = environment_with(added);
  // An inherited SIG_IGN would make the kernel discard the status.
  if (std::signal(SIGCHLD, SIG_DFL) == SIG_ERR) kvside::throw_errno("cannot reset SIGCHLD");
  pid_t child = 0;
  const int cause =
      posix_spawnp(&child, words[0].c_str(), nullptr, nullptr, as_c_array(words).data(), as_c_array(variables).data());
  if (cause != 0) throw cannot_run(words[0], cause);
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0) kvside::throw_errno("cannot wait for {}", words[0]);
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int run_lock(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const Connection connection(arguments.endpoint);
  const Lease lease(connection, as_bytes(keys), 0, arguments.pull_timeout_ms());
  // The session's descriptors close on exec, so the lease ends with this process whatever the program leaves behind.
  return run_program(arguments.program, {{"KVCTL_HITS", std::to_string(lease.wait().hits)}});
}

int run_bench(const Arguments& arguments) { become_bench(arguments.style, arguments.operands); }

int run_curve(const Arguments& arguments) {
  const std::string& trace = arguments.operands[0];
  std::vector<std::string> words{"curve", trace.size() > 1 && trace.starts_with('-') ? "./" + trace : trace};
  words.insert(words.end(), {"--nodes", std::to_string(arguments.simulated_nodes), "--route", arguments.route});
  if (!arguments.plot.empty()) words.insert(words.end(), {"--plot", arguments.plot});
  become_bench(arguments.style, words);
}

}  // namespace kvctl

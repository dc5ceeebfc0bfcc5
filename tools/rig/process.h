// Child processes and scratch directories for the tests, the soak and the benchmarks. Nothing outlives its owner.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/posix.h"

namespace kvside::rig {

using Words = std::vector<std::string>;

// Polls until the condition holds. The limit only ends a run that has gone wrong.
[[nodiscard]] bool eventually(const std::function<bool()>& condition, Millis limit = std::chrono::seconds(30));

// A program from the directory of the running one, or from its parent.
std::string program(const std::string& name);

// A new directory in /dev/shm.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ / name; }
  // Returns the file's path.
  std::string write(const std::string& name, std::string_view bytes) const;  // NOLINT(modernize-use-nodiscard)

 private:
  std::filesystem::path path_;
};

struct Outcome {
  int status;  // As a shell gives it: 128 and more for a signal.
  std::string out, err;
};

// The child is killed with this object, or with the thread that started it.
class Process {
 public:
  // The program gets no KVSIDE_* variable of ours. To give it one, start with {"env", "NAME=VALUE"}.
  explicit Process(Words words, std::string_view input = "");
  // Runs `body` in a fork, and exits with its result.
  explicit Process(const std::function<int()>& body, std::string_view input = "");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { stop(SIGKILL); }

  [[nodiscard]] pid_t pid() const { return pid_; }
  // What it has written so far.
  [[nodiscard]] std::string out() const;
  [[nodiscard]] std::string err() const;

  bool running();
  void signal(int number) const;
  // These two return once all its threads stand still.
  void freeze() const;
  void await_stop() const;
  void thaw() const { signal(SIGCONT); }
  // These two return the status, as in Outcome.
  int wait();
  int stop(int signal_number);

 private:
  void reap(int options);

  Fd out_, err_;
  pid_t pid_;
  std::optional<int> status_;
};

Outcome run(Words words, std::string_view input = "");

// Runs `body` in a fork that shares our terminal, and returns its status as in Outcome. However that ends, by Ctrl-C
// or a crash too, its processes and scratch directories are gone on return. Call it before any thread starts.
int supervise(const std::function<int()>& body);

}  // namespace kvside::rig

#include "rig/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <fstream>
#include <thread>

namespace kvside::rig {
namespace {

constexpr int kExitCannotRun = 127, kExitThrew = 99, kExitSignalBase = 128;

std::string scratch_prefix = "/dev/shm/kvside-scratch.";  // NOLINT(cert-err58-cpp)

int shell_status(int status) { return WIFSIGNALED(status) ? kExitSignalBase + WTERMSIG(status) : WEXITSTATUS(status); }

// Unlike a pipe, it never makes the writer wait.
Fd memory_file(std::string_view bytes) {
  Fd file(memfd_create("rig", MFD_CLOEXEC));
  if (!file || (!bytes.empty() && pwrite(file.get(), bytes.data(), bytes.size(), 0) != std::ssize(bytes)) ||
      fcntl(file.get(), F_SETFL, O_APPEND) != 0) {
    throw_errno("cannot make a file in memory");
  }
  return file;
}

std::string contents(const Fd& file) {
  std::string bytes;
  std::string piece(size_t{1} << 16U, '\0');
  while (true) {
    const ssize_t count = pread(file.get(), piece.data(), piece.size(), static_cast<off_t>(bytes.size()));
    if (count <= 0) return bytes;
    bytes.append(piece, 0, count);
  }
}

// All is allocated before the fork, since another thread may hold the allocator's lock.
std::function<int()> exec_of(Words& words) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("KVSIDE_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  return [arguments, variables] {
    execvpe(arguments[0], arguments.data(), variables.data());
    dprintf(STDERR_FILENO, "cannot run %s: %m\n", arguments[0]);
    return kExitCannotRun;
  };
}

}  // namespace

bool eventually(const std::function<bool()>& condition, Millis limit) {
  const Time deadline = Clock::now() + limit;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(Millis(1));
  }
  return true;
}

std::string program(const std::string& name) {
  const std::filesystem::path here = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return std::filesystem::exists(here / name) ? here / name : here.parent_path() / name;
}

Scratch::Scratch() {
  std::string pattern = scratch_prefix + "XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw_errno("cannot make a directory in /dev/shm");
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string Scratch::write(const std::string& name, std::string_view bytes) const {
  if (!(std::ofstream(path_ / name, std::ios::binary) << bytes << std::flush)) throw_errno("cannot write {}", name);
  return path_ / name;
}

Process::Process(Words words, std::string_view input) : Process(exec_of(words), input) {}

Process::Process(const std::function<int()>& body, std::string_view input)
    : out_(memory_file("")), err_(memory_file("")) {
  const Fd in = memory_file(input);
  const pid_t parent = getpid();
  (void)std::fflush(nullptr);
  pid_ = fork();
  if (pid_ < 0) throw_errno("cannot fork");
  if (pid_ > 0) return;

  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(kExitCannotRun);
  dup2(in.get(), STDIN_FILENO);
  dup2(out_.get(), STDOUT_FILENO);
  dup2(err_.get(), STDERR_FILENO);
  int status = kExitThrew;
  try {
    status = body();
  } catch (const std::exception& error) {
    dprintf(STDERR_FILENO, "%s\n", error.what());
  }
  _exit(status);
}

std::string Process::out() const { return contents(out_); }
std::string Process::err() const { return contents(err_); }

void Process::reap(int options) {
  int status = 0;
  if (status_ || TEMP_FAILURE_RETRY(waitpid(pid_, &status, options)) != pid_ || WIFSTOPPED(status)) return;
  status_ = shell_status(status);
}

bool Process::running() {
  reap(WNOHANG);
  return !status_;
}

// Once it is reaped, the id may be somebody else's.
void Process::signal(int number) const {
  if (!status_) kill(pid_, number);
}

void Process::freeze() const {
  signal(SIGSTOP);
  await_stop();
}

void Process::await_stop() const {
  siginfo_t info{};
  if (!status_) TEMP_FAILURE_RETRY(waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT));
}

int Process::wait() {
  reap(0);
  return status_.value_or(kExitCannotRun);
}

int Process::stop(int signal_number) {
  // Not afterwards: that could cancel the SIGSTOP with which LeakSanitizer halts an ending process, and hang it.
  if (signal_number != SIGKILL) thaw();
  signal(signal_number);
  return wait();
}

Outcome run(Words words, std::string_view input) {
  Process process(std::move(words), input);
  const int status = process.wait();
  return {status, process.out(), process.err()};
}

int supervise(const std::function<int()>& body) {
  const Scratch root;
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGTERM}) sigaddset(&awaited, number);
  pthread_sigmask(SIG_BLOCK, &awaited, &before);
  // The body's children become ours when it ends, so that we can wait for them.
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 || std::signal(SIGCHLD, SIG_DFL) == SIG_ERR)
    throw_errno("cannot supervise");
  (void)std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) throw_errno("cannot fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    scratch_prefix = root / "";
    std::exit(body());  // NOLINT(concurrency-mt-unsafe)
  }
  int status = 0;
  int caught = SIGCHLD;
  while (caught == SIGCHLD && waitpid(child, &status, WNOHANG) == 0) sigwait(&awaited, &caught);
  if (caught != SIGCHLD) kill(child, SIGKILL);
  while (TEMP_FAILURE_RETRY(wait(nullptr)) > 0) {
  }
  return caught != SIGCHLD ? kExitSignalBase + caught : shell_status(status);
}

}  // namespace kvside::rig

#include "rig/sidecar.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "rig/client.h"

namespace kvside::rig {

// A socket that is bound with SO_REUSEADDR and never listens keeps the kernel from handing the port out, and does
// not stand in the way of a listener that sets the same option, as ZeroMQ's does.
Port::Port() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in bound{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof bound;
  auto* const generic = reinterpret_cast<sockaddr*>(&bound);
  const int on = 1;
  if (bind(socket_.get(), generic, size) != 0 || getsockname(socket_.get(), generic, &size) != 0 ||
      setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    throw_errno("cannot get a port on loopback");
  }
  address_ = fmt::format("127.0.0.1:{}", ntohs(bound.sin_port));
}

const char* rdma_device() { return std::getenv("KVSIDE_TEST_RDMA"); }  // NOLINT(concurrency-mt-unsafe)

Sidecar::Sidecar(Words sidecar_flags, Start when, Words command)
    : flags(std::move(sidecar_flags)), command_(std::move(command)) {
  if (when == Start::kNow) start();
}

Sidecar::~Sidecar() {  // NOLINT(bugprone-exception-escape): only where a test has failed already.
  if (!process_ || has_gone_wrong == nullptr || !has_gone_wrong()) return;
  constexpr size_t kBytesShown = 4096;
  const std::string log = process_->err();
  fmt::print(stderr, "The log of kvsided {}:\n{}", fmt::join(flags, " "),
             log.substr(log.size() - std::min(log.size(), kBytesShown)));
}

void Sidecar::launch(const Words& more_flags) {
  Words words = command_;
  for (const Words& part : {Words{"--dir", dir()}, flags, more_flags}) {
    words.insert(words.end(), part.begin(), part.end());
  }
  const auto names_a_transport = [](const std::string& word) { return word.starts_with("--transport"); };
  if (std::ranges::count(words, "--listen") > std::ranges::count_if(words, names_a_transport)) {
    if (rdma_device() != nullptr) words.insert(words.end(), {"--transport", "rdma", "--devices", rdma_device()});
    words.insert(words.end(), transport_flags.begin(), transport_flags.end());
  }
  process_ = std::make_unique<Process>(std::move(words));
}

// It logs this line once its socket is bound, at any log level that shows `info`.
bool Sidecar::await() {
  const auto is_ready = [&] { return process_->err().find("ready in ") != std::string::npos; };
  return eventually([&] { return is_ready() || !process_->running(); }, std::chrono::minutes(2)) && is_ready();
}

void Sidecar::start(const Words& more_flags) {
  launch(more_flags);
  if (!await()) throw Error(KVS_SYSTEM, "a sidecar did not start: {}", process_->err());
}

void Sidecar::restart(const Words& more_flags) {
  stop(SIGKILL);
  start(more_flags);
}

uint64_t Sidecar::stat(const std::string& name) const { return Client(dir()).stat(name); }

std::string keygen(const std::string& path) {
  const Outcome outcome = run({program("kvctl"), "keygen", path});
  if (outcome.status != 0) throw Error(KVS_SYSTEM, "cannot make a key: {}", outcome.err);
  return path;
}

Words peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers) {
  Words flags{"--size", size, "--listen", own.address()};
  for (const Port* peer : peers) flags.insert(flags.end(), {"--peer", peer->address()});
  return flags;
}

}  // namespace kvside::rig

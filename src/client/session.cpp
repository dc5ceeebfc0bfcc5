#include "client/session.h"

#include <sys/stat.h>

#include <thread>

#include "base/host.h"
#include "shm/owners.h"

namespace kvside {
namespace {

constexpr Millis kTimeoutDefault{5000};
// How soon a call that waits for its reply notices that the connection is gone.
constexpr Millis kSlice{20};
// Each call in flight takes three.
constexpr int kSocketsMax = 4096;

std::string why_absent(const Paths& paths) {
  for (const auto& [name, value] : own_variables()) {
    if (std::error_code ignored; paths.is_default && exists(value / paths.socket.filename(), ignored)) {
      return fmt::format("{:?} names a sidecar's directory, but the variable for that is KVSIDE_DIR", name);
    }
  }
  if (access(paths.dir.c_str(), F_OK) == 0) return "check that kvsided runs with that --dir";
  return "that directory does not exist: check that kvsided runs with that --dir, and that a container mounts it";
}

// Names the socket, or else the nearest directory above it that this user can look at.
[[noreturn]] void throw_refusal(std::filesystem::path path) {
  const int cause = errno;
  const std::string attempt = fmt::format("cannot connect to {:?}", path.native());
  struct stat status {};
  while (stat(path.c_str(), &status) != 0 && path.has_relative_path()) path = path.parent_path();
  errno = cause;
  if (cause != EACCES) throw_errno("{}", attempt);
  const bool is_shared = (status.st_mode & S_IWGRP) != 0;
  throw_errno("{} as user {}, since {:?} has the owner {}, the group {} and the mode {:o}; {}", attempt, geteuid(),
              path.native(), status.st_uid, status.st_gid, status.st_mode & ALLPERMS,
              is_shared ? "add this user to that group (usermod --append --groups, supplementalGroups, --group-add)"
                        : "start kvsided with --group and a group that this user is in");
}

}  // namespace

void wait_for(std::span<zmq::pollitem_t> items, Time deadline) {
  if (zmq_poll(items.data(), static_cast<int>(items.size()), timeout_until(deadline)) < 0 && errno != EINTR) {
    throw zmq::error_t();
  }
}

void Answer::check() const {
  if (reply.status == KVS_OK || (reply.status == KVS_RUNNING && reply.error.empty())) return;
  throw Error(to_status(reply.status), "{}", reply.error);
}

Session::Session(const std::string& directory, const kvs_options& options)
    : paths_(directory),
      timeout_(options.timeout_ms != 0 ? Millis(options.timeout_ms) : kTimeoutDefault),
      name_(std::string_view(options.name != nullptr ? options.name : program_invocation_short_name)
                .substr(0, sizeof SessionRecord::name)),
      flags_(options.flags),
      context_(1, kSocketsMax) {
  refuse_planted_sidecar(paths_);
  // The lock file may not exist before a sidecar answers, and its other files mean nothing before a hello.
  const Time deadline = Clock::now() + timeout_;
  Request ping{.verb = "ping"};
  exchange(ping, deadline);
  if ((options.flags & KVS_CONNECT_LAZY) == 0) attach(deadline);
  ask(ping, deadline).check();
}

Request Session::hello() const {
  return {.verb = "hello",
          .session = presence_.id(),
          .version = kProtocolVersion,
          .oldest_version = kOldestProtocolVersion,
          .pid = static_cast<uint64_t>(getpid()),
          .name = name_};
}

void Session::attach(Time deadline) {
  presence_.take(paths_.lock);
  exchange(hello(), deadline).check();
}

Answer Session::ask(Request& request, Time deadline) {
  request.id = next_request_id();
  request.session = presence_.id();
  request.release = given_up();
  for (bool was_resent = false;;) {
    Answer answer = exchange(request, deadline);
    was_resent = answer.was_resent |= was_resent;
    if (answer.reply.status == KVS_NO_SESSION) {
      attach(deadline);
    } else if ((answer.view = view_for(answer.reply))) {
      forget(request.release);
      return answer;
    } else {
      was_resent = true;
      std::this_thread::sleep_until(std::min(deadline, Clock::now() + kSlice));
    }
    if (Clock::now() >= deadline) {
      throw Error(KVS_TIMEOUT,
                  "the files in {:?} are not those of the sidecar that answers there; mount its whole directory",
                  paths_.dir.native());
    }
  }
}

Answer Session::call(Request request) {
  Answer answer = ask(request);
  answer.check();
  return answer;
}

Answer Session::exchange(const Request& request, Time deadline) {
  std::unique_ptr<Dialer> dialer;
  if (const std::scoped_lock guard(mutex_); !idle_.empty()) {
    dialer = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!dialer) dialer = dial(zmq::socket_type::req);
  Answer answer = exchange(*dialer, request, deadline);
  const std::scoped_lock guard(mutex_);
  idle_.push_back(std::move(dialer));
  return answer;
}

// A request that is sent again waits only for what is left of its time.
std::string Session::frame_of(const Request& request, Time deadline) const {
  if (request.wait_ms == 0) return encode(request);
  Request rest = request;
  rest.wait_ms = timeout_until(deadline - timeout_);
  return encode(rest);
}

Answer Session::exchange(Dialer& dialer, const Request& request, Time deadline) {
  Answer answer;
  uint64_t sent_on = 0;  // The connection that carries the request.
  bool was_sent = false;
  // Not for a request that may wait: a consumer of an empty queue would take the CPU from its sender.
  bool may_spin = request.wait_ms == 0;
  do {
    dialer.update();
    // Another sidecar may have taken the path since the last connection.
    if (dialer.connected() && dialer.connection_checked != dialer.connections() && refuse_planted_sidecar(paths_)) {
      dialer.connection_checked = dialer.connections();
    }
    if (dialer.connected() && sent_on != dialer.connections() && dialer.connection_checked == dialer.connections()) {
      sent_on = dialer.send(frame_of(request, deadline)) ? dialer.connections() : 0;
      answer.was_resent |= was_sent && sent_on != 0;
      was_sent |= sent_on != 0;
    }
    const Time until = std::min(deadline, Clock::now() + kSlice);
    if (sent_on != 0) {
      auto message = std::exchange(may_spin, false) ? spinner_.spin([&] { return dialer.receive(); }) : std::nullopt;
      if (!message) {
        // A blocking receive makes fewer system calls than a poll does.
        dialer.socket.set(zmq::sockopt::rcvtimeo, dialer.connected() ? timeout_until(until) : 0);
        message = dialer.receive(zmq::recv_flags::none);
      }
      if (message) {
        answer.frame = std::make_unique<zmq::message_t>(std::move(*message));
        decode(answer.frame->to_string_view(), answer.reply);
        return answer;
      }
    }
    if (sent_on == 0 || !dialer.connected()) {
      zmq::pollitem_t monitor{dialer.monitor.handle(), 0, ZMQ_POLLIN, 0};
      wait_for({&monitor, 1}, until);
    }
  } while (Clock::now() < deadline);
  throw_timeout(dialer.connected());
}

void Session::throw_timeout(bool connected) const {
  if (!connected && access(paths_.socket.c_str(), W_OK) != 0 && errno != ENOENT) throw_refusal(paths_.socket);
  throw Error(KVS_TIMEOUT, "no answer from a sidecar in {:?} within {} ms; {}", paths_.dir.native(), timeout_.count(),
              connected ? "it is stopped or overloaded" : why_absent(paths_));
}

std::unique_ptr<Dialer> Session::dial(zmq::socket_type type) {
  return std::make_unique<Dialer>(context_, type, paths_.endpoint(), Dialer::Redial::kAlways);
}

std::shared_ptr<const View> Session::view() const {
  const std::scoped_lock guard(mutex_);
  return view_;
}

std::shared_ptr<const View> Session::view_for(const Reply& reply) {
  std::shared_ptr<const View> current = view();
  if (current && current->incarnation == reply.incarnation) return current;
  const std::scoped_lock opening(opening_mutex_);
  current = view();
  if (current && current->incarnation == reply.incarnation) return current;
  if (!refuse_planted_sidecar(paths_)) return nullptr;
  std::shared_ptr<const View> opened = View::open(paths_, reply, current.get(), flags_);
  const std::scoped_lock guard(mutex_);
  if (opened) view_ = opened;
  return opened;
}

void Session::give_up(uint64_t id) {
  const std::scoped_lock guard(mutex_);
  given_up_.insert(id);
}

std::vector<uint64_t> Session::given_up() const {
  const std::scoped_lock guard(mutex_);
  return {given_up_.begin(), std::next(given_up_.begin(), std::min<ptrdiff_t>(std::ssize(given_up_), KVS_KEYS_MAX))};
}

void Session::forget(std::span<const uint64_t> released) {
  if (released.empty()) return;
  const std::scoped_lock guard(mutex_);
  for (const uint64_t id : released) given_up_.erase(id);
}

}  // namespace kvside

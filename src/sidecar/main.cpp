// kvsided: starts the parts in order, and turns the loop until it is told to stop.
#include <malloc.h>
#include <openssl/crypto.h>
#include <sys/signalfd.h>

#include <boost/algorithm/string/replace.hpp>
#include <csignal>
#include <mutex>

#include "base/size.h"
#include "sidecar/loop/descriptors.h"
#include "sidecar/monitor/http.h"
#include "sidecar/node.h"
#include "sidecar/startup/file_watch.h"
#include "sidecar/startup/supervisor.h"

namespace kvside {
namespace {

constexpr Millis kShrinkCheckInterval{1000};

class StopSignals {
 public:
  // Threads inherit the mask, so this comes before any of ours. UCX's own block every signal.
  StopSignals() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    fd_ = Fd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
    if (!fd_) throw_errno("cannot watch for signals");
    // A closed log, or a limit on file sizes, is an error to report and not a reason to die.
    for (const int number : {SIGPIPE, SIGXFSZ}) (void)std::signal(number, SIG_IGN);
  }

  [[nodiscard]] int fd() const { return fd_.get(); }
  // Whether one that stops the sidecar has.
  [[nodiscard]] bool arrived() {
    for (signalfd_siginfo info{}; read(fd_.get(), &info, sizeof info) > 0; wants_reload = true) {
      if (info.ssi_signo != SIGHUP) return true;
    }
    return false;
  }

  bool wants_reload = false;

 private:
  Fd fd_;
};

struct Stopped : std::exception {};

// One word for a shell, on one line. In double quotes, a "$" could turn the path into that of another cache.
std::string shell_word(const std::string& text) {
  if (printable(text) == text) return "'" + boost::replace_all_copy(text, "'", R"('\'')") + "'";
  std::string word = "$'";
  for (const unsigned char c : text) {
    word += std::isalnum(c) != 0 || c == '/' ? std::string(1, static_cast<char>(c)) : fmt::format("\\x{:02x}", c);
  }
  return word + "'";
}

void finish_writes(disk::Tier& tier, StopSignals& stop) {
  if (const uint64_t backlog = tier.counters().backlog; backlog != 0) {
    log(Level::kInfo, "finishing the writes of {} objects to the disk; a second signal gives up", backlog);
  }
  if (tier.finish([&] { return stop.arrived(); })) return;
  log_failure(fmt::format("stopped with {} objects unwritten; the arena still has them", tier.counters().backlog));
  _exit(kExitFailed);
}

enum class Next { kExit, kStart, kStartEmpty };

// Without the lock file, nobody could tell which clients still read the arena, so that too takes a new one.
Next after_loss(const Paths& paths, const std::vector<std::filesystem::path>& lost) {
  if (!std::filesystem::exists(paths.dir))
    throw Error(KVS_SYSTEM, "the directory {:?} was removed", paths.dir.native());
  const bool is_cache_lost = std::ranges::any_of(
      lost, [&](const auto& file) { return file == paths.arena || file == paths.records || file == paths.lock; });
  log(Level::kError, "{:?} was removed or replaced: starting again{}", lost.front().native(),
      is_cache_lost ? ", with an empty arena" : "");
  return is_cache_lost ? Next::kStartEmpty : Next::kStart;
}

// Returns whether the arena can be shorter now. The next start cuts its file.
bool shrink(CacheDir& directory, Objects& objects) {
  Records& records = directory.records();
  if (records.arena_bytes() == records.capacity()) return false;
  log(Level::kInfo, "shrinking the arena from {} to {}", format_size(records.arena_bytes()),
      format_size(records.capacity()));
  const uint64_t length = objects.compact();
  if (length == records.arena_bytes()) {
    log(Level::kInfo, "the arena keeps {} until clients have released the objects at its end", format_size(length));
    return false;
  }
  records.shrink(length);
  fault("shrink.recorded");
  return true;
}

// The loop turns meanwhile, so clients may store more.
void finish_uploads(Node& node, StopSignals& stop) {
  if (const uint64_t backlog = node.object_store->counters().backlog; backlog != 0) {
    log(Level::kInfo, "finishing the writes of {} objects to the object store; a second signal gives up", backlog);
  }
  node.reactor.forget(stop.fd());
  node.object_store->finish([&] { return stop.arrived(); });
}

Next serve(const Config& config, const ClusterKeys& keys, const std::optional<Peers::Place>& place,
           const object_store::Place* bucket, CacheDir& directory, disk::Folders* folders, StopSignals& stop,
           std::optional<Http>& http, Pulse* pulse) {
  Records& records = directory.records();
  Store store(records, directory.index(), config.eviction, directory.arena(), directory.zones());
  if (shrink(directory, store.objects)) return Next::kStart;
  const Paths& paths = directory.paths();
  zmq::context_t context;
  Node node(config, keys, place ? &*place : nullptr, directory, store, folders, bucket, context,
            {paths.endpoint(), paths.events_endpoint()});
  // A restart must not wait for a store that may hang, but a new node has nothing else to offer.
  if (node.object_store && store.objects.totals().objects == 0) node.object_store->await_catalog();
  malloc_trim(0);  // Rebuilding the store took temporary memory for every object.
  if (const Peers* peers = node.peers.get()) {
    const std::string devices = peers->engine.settings().devices.text();
    log(Level::kInfo, "serving peers on {}, with the payload over {}{}{}", peers->address(), peers->engine.transport(),
        devices.empty() ? "" : " on ", printable(devices));
  }
  bool stopping = false;
  node.reactor.watch(stop.fd(), [&] {
    stopping = stop.arrived();
    if (std::exchange(stop.wants_reload, false)) node.reload_keys(Clock::now());
    return false;
  });
  std::vector needed{paths.arena, paths.records, paths.lock, paths.index, paths.socket, paths.events};
  if (folders != nullptr) {
    for (const disk::Folders::Folder& folder : folders->all) needed.push_back(folder.files.path());
  }
  FileWatch watch(node.reactor, needed);
  if (http) http->phase = Http::Phase::kServing;

  std::vector<std::filesystem::path> lost;
  {
    Heartbeat heartbeat(pulse);
    log(Level::kInfo, "ready in {:?}: {} objects, {} of {} used", paths.dir.native(), store.objects.totals().objects,
        format_size(store.objects.totals().bytes_used), format_size(config.size));
    Time next_shrink = records.arena_bytes() > records.capacity() ? Clock::now() + kShrinkCheckInterval : Time::max();
    for (Time now = Clock::now(); !stopping && (lost = watch.lost(now)).empty(); now = Clock::now()) {
      if (now >= next_shrink) {
        if (!store.objects.is_held_past_capacity()) break;
        next_shrink = now + kShrinkCheckInterval;
      }
      node.reactor.turn(std::min({heartbeat.tick(now), watch.next_check(), next_shrink}));
    }
  }
  if (stopping) sd_notify(0, "STOPPING=1");
  if (http) http->phase = Http::Phase::kStopping;
  if (node.object_store && stopping) {
    // The uploads may take longer than the stop is given.
    if (node.tier) finish_writes(*node.tier, stop);
    finish_uploads(node, stop);
  }
  if (node.tier) finish_writes(*node.tier, stop);
  if (!stopping) return lost.empty() ? Next::kStart : after_loss(paths, lost);
  log(Level::kInfo,
      "stopped; the cache still holds {} of memory for the next start. To free it: kvsided --dir {} --free",
      format_size(config.size), shell_word(paths.dir));
  return Next::kExit;
}

Next start(const Config& config, StopSignals& stop, bool starts_empty, Pulse* pulse) {
  const bool has_bucket = !config.object_store.empty();
  const ClusterKeys keys = has_bucket || config.listen ? read_cluster_keys(config.cluster_key) : ClusterKeys();
  const auto bucket = has_bucket ? std::make_optional<object_store::Place>(config) : std::nullopt;
  const auto place = config.listen ? std::make_optional<Peers::Place>(config) : std::nullopt;
  const auto check_stop = [&] {
    if (stop.arrived()) throw Stopped();
  };
  CacheDir directory(config, check_stop);
  if (config.free) {
    directory.discard();
    log(Level::kInfo, "discarded the cache in {:?}; its memory is free once no client maps it",
        directory.paths().dir.native());
    return Next::kExit;
  }
  if (place) place->check_port();
  std::optional<Http> http;
  if (config.http) http.emplace(*config.http, directory.paths().endpoint());
  std::optional<disk::Folders> folders;
  if (!config.disks.empty()) folders.emplace(config, check_stop);
  if (starts_empty) directory.discard();
  const bool is_new = directory.open();
  try {
    return serve(config, keys, place, bucket ? &*bucket : nullptr, directory, folders ? &*folders : nullptr, stop, http,
                 pulse);
  } catch (...) {
    if (is_new && directory.records().objects.count() == 0) directory.discard();
    throw;
  }
}

void run(Config config, Pulse* pulse) {
  StopSignals stop;
  for (const std::string& warning : config.warnings) log(Level::kWarning, "{}", warning);
  budget_descriptors();
  if (config.free && !std::filesystem::exists(Paths(config.dir).lock)) {
    return log(Level::kInfo, "there is no cache in {:?}", Paths(config.dir).dir.native());
  }
  for (Next next = Next::kStart; next != Next::kExit; config.wipe = false) {
    next = start(config, stop, next == Next::kStartEmpty, pulse);
  }
}

int exit_status_of(const std::function<int()>& body) {
  try {
    return body();
  } catch (const Stopped&) {
    return 0;
  } catch (const Error& error) {
    log_failure(error.what());
    return error.status() == KVS_INVALID ? kExitWrongUse : kExitFailed;
  } catch (const std::exception& error) {
    log_failure(printable(error.what()));
    return kExitFailed;
  }
}

int run_to_exit(const Config& config, Pulse* pulse) {
  return exit_status_of([&] { return run(config, pulse), 0; });
}

int run_as_told(int argc, char** argv) {
  std::once_flag log_started;
  const auto read = [&] {
    std::optional<Config> config = read_config(argc, argv);
    if (!config) return config;
    log_level = config->log_level;
    std::call_once(log_started, start_log, config->logs_json);
    return config;
  };
  std::optional<Config> config;
  try {
    config = read();
    if (!config) return 0;
  } catch (const Error&) {
    if (!asks_for_supervision(argc, argv)) throw;
  }
  return !config || config->supervise ? supervise(config, read, run_to_exit) : run_to_exit(*config, nullptr);
}

}  // namespace
}  // namespace kvside

int main(int argc, char** argv) {
  // Threads that wait for the object store are abandoned at a stop, and may still use OpenSSL while the process exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  return kvside::exit_status_of([&] { return kvside::run_as_told(argc, argv); });
}

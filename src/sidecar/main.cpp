// kvsided: starts the parts in order, and turns the loop until it is told to stop.
#include <malloc.h>
#include <sys/signalfd.h>

#include <boost/algorithm/string/replace.hpp>
#include <csignal>

#include "base/size.h"
#include "sidecar/monitor/http.h"
#include "sidecar/startup/cache_dir.h"
#include "sidecar/startup/descriptors.h"
#include "sidecar/startup/file_watch.h"
#include "sidecar/startup/systemd.h"
#include "sidecar/verbs/client_server.h"

namespace kvside {
namespace {

constexpr int kExitFailed = 1, kExitWrongUse = 2;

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

Next serve(const Config& config, const std::optional<Peers::Place>& place, CacheDir& directory,
           disk::SegmentFiles* folder, StopSignals& stop, std::optional<Http>& http) {
  Records& records = directory.records();
  Store store(records, directory.index(), config.eviction);
  if (folder != nullptr) directory.index().note_disk();
  FlushLog flushes = reconcile_tiers(config, records, store, folder);
  directory.publish_index();
  malloc_trim(0);  // Rebuilding the store took temporary memory for every object.
  if (records.damaged != 0) log(Level::kWarning, "dropped {} damaged records", records.damaged);

  zmq::context_t context;
  Reactor reactor;
  Jobs jobs;
  Verifier verifier(reactor, directory.arena(), store, jobs);
  std::optional<disk::Tier> tier;
  if (folder != nullptr)
    tier.emplace(*folder, config.disk_size, directory.arena(), records, store, verifier, jobs, reactor);
  Fetches fetches{store, tier ? &*tier : nullptr, verifier};
  Removals removals(config, reactor, records, store, fetches.disk, std::move(flushes));
  std::optional<Peers> peers;
  if (place) {
    peers.emplace(config, *place, context, reactor, records, directory.arena(), fetches, jobs, removals);
    log(Level::kInfo, "serving peers on {}, with {}", peers->address(),
        peers->is_tunnelled() ? "the payload encrypted"
                              : fmt::format("UCX over {} on {}, port {}", peers->engine().transport(),
                                            printable(peers->devices()), peers->ucx_port()));
  }
  ClientServer service(context, reactor, directory.paths().endpoint(), directory.paths().events_endpoint(), records,
                       directory.lock_file(), directory.arena(), fetches, jobs, removals, peers ? &*peers : nullptr);
  bool stopping = false;
  reactor.watch(stop.fd(), [&] {
    stopping = stop.arrived();
    if (std::exchange(stop.wants_reload, false) && peers) peers->reload_keys(Clock::now());
    return false;
  });
  const Paths& paths = directory.paths();
  std::vector needed{paths.arena, paths.records, paths.lock, paths.index, paths.socket, paths.events};
  if (folder != nullptr) needed.push_back(folder->path());
  FileWatch watch(reactor, needed);
  if (http) http->phase = Http::Phase::kServing;
  log(Level::kInfo, "ready in {:?}: {} objects, {} of {} used", paths.dir.native(), store.objects.totals().objects,
      format_size(store.objects.totals().bytes_used), format_size(config.size));

  Supervisor supervisor;
  std::vector<std::filesystem::path> lost;
  for (Time now = Clock::now(); !stopping && (lost = watch.lost(now)).empty(); now = Clock::now()) {
    reactor.turn(std::min({service.tick(now), supervisor.tick(now), watch.next_check()}));
  }
  if (http) http->phase = Http::Phase::kStopping;
  if (tier) finish_writes(*tier, stop);
  if (!stopping) return after_loss(paths, lost);
  log(Level::kInfo,
      "stopped; the cache still holds {} of memory for the next start. To free it: kvsided --dir {} --free",
      format_size(config.size), shell_word(paths.dir));
  return Next::kExit;
}

Next start(const Config& config, StopSignals& stop, bool starts_empty) {
  const auto place = config.listen ? std::optional<Peers::Place>(config) : std::nullopt;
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
  std::optional<disk::SegmentFiles> folder;
  if (!config.disk.empty()) folder.emplace(config.disk, config.lock_wait, config.wipe, check_stop);
  if (folder && config.wipe) folder->wipe();
  if (starts_empty) directory.discard();
  const bool is_new = directory.open();
  try {
    return serve(config, place, directory, folder ? &*folder : nullptr, stop, http);
  } catch (...) {
    if (is_new && directory.records().objects.count() == 0) directory.discard();
    throw;
  }
}

void run(Config config) {
  StopSignals stop;
  log_level = config.log_level;
  start_log(config.logs_json);
  budget_descriptors();
  if (config.free && !std::filesystem::exists(Paths(config.dir).lock)) {
    return log(Level::kInfo, "there is no cache in {:?}", Paths(config.dir).dir.native());
  }
  for (Next next = Next::kStart; next != Next::kExit; config.wipe = false) {
    next = start(config, stop, next == Next::kStartEmpty);
  }
}

}  // namespace
}  // namespace kvside

int main(int argc, char** argv) {
  try {
    if (const auto config = kvside::read_config(argc, argv)) kvside::run(*config);
    return 0;
  } catch (const kvside::Stopped&) {
    return 0;
  } catch (const kvside::Error& error) {
    kvside::log_failure(error.what());
    return error.status() == KVS_INVALID ? kvside::kExitWrongUse : kvside::kExitFailed;
  } catch (const std::exception& error) {
    kvside::log_failure(kvside::printable(error.what()));
    return kvside::kExitFailed;
  }
}

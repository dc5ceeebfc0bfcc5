#include "sidecar/object_store/channel.h"

#include "base/bytes.h"
#include "sidecar/loop/log.h"

namespace kvside::object_store {
namespace {

constexpr Millis kFirstPause{1000}, kLongestPause{16'000}, kStallCheckInterval{250};

}  // namespace

Channel::Channel(Reactor& reactor, std::shared_ptr<Bucket> bucket, size_t threads, Millis patience)
    : bucket_(std::move(bucket)),
      patience_(patience),
      watch_(reactor.timers, [this](Time now) { give_up_stalled(now); }),
      workers_(reactor, Background::AtEnd::kAbandon, threads) {}

Channel::~Channel() {
  for (const auto& [id, request] : requests_) request.tether->cut();
}

uint64_t Channel::post(Work work, Done done) {
  const uint64_t id = ++last_id_;
  const auto tether = std::make_shared<Tether>();
  const Time now = Clock::now();
  requests_.emplace(id, Pending{tether, std::move(done), now});
  watch_.run_by(now + kStallCheckInterval);
  const auto run = [this, id, tether, bucket = bucket_, work = std::move(work)]() -> std::function<void()> {
    kvs_status status = KVS_OK;
    std::string cause;
    try {
      tether->advance();
      work(*bucket, *tether);
    } catch (const Error& error) {
      status = error.status();
      cause = error.what();
    } catch (const std::exception& error) {
      status = KVS_SYSTEM;
      cause = printable(error.what());
    }
    return [this, id, status, cause] { end(id, status, cause); };
  };
  workers_.post(run);
  return id;
}

void Channel::cancel(uint64_t id) {
  const auto request = requests_.extract(id);
  if (!request) return;
  request.mapped().tether->cut();
  // A request that is cut ends as soon as it begins, but every thread may hang.
  if (requests_.empty()) workers_.drop_waiting();
}

// A file that is missing or damaged says nothing against the store.
void Channel::end(uint64_t id, kvs_status status, const std::string& cause) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  const Done done = std::move(found->second.done);
  cancel(id);
  const Time now = Clock::now();
  if (status == KVS_OK || status == KVS_NOT_FOUND || status == KVS_CORRUPT) {
    last_success_ = now;
    if (is_open(now)) {
      pause_ = Millis::zero();
      trouble_.clear();
    }
  } else {
    ++errors_;
    if (is_open(now)) opens_at_ = now + (pause_ = std::clamp(2 * pause_, kFirstPause, kLongestPause));
    if (std::exchange(trouble_, cause) != cause) log(Level::kWarning, "the object store fails: {}", cause);
  }
  done(status);
}

// A request that waits for a thread is as patient as those that run.
void Channel::give_up_stalled(Time now) {
  Time latest = last_success_;
  for (const auto& [id, request] : requests_) latest = std::max(latest, request.tether->last_advance());
  std::vector<uint64_t> stalled;
  for (const auto& [id, request] : requests_) {
    const Time own = request.tether->last_advance();
    if (std::max(request.posted, own != Time::min() ? own : latest) + patience_ < now) stalled.push_back(id);
  }
  for (const uint64_t id : stalled) end(id, KVS_TIMEOUT, fmt::format("no answer for {} ms", patience_.count()));
  if (!requests_.empty()) watch_.run_by(now + kStallCheckInterval);
}

}  // namespace kvside::object_store

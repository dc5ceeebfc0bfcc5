// The streams of a route, and the watch on all that stalls.
#include <fmt/format.h>

#include "payload/receiver.h"

namespace kvside::payload {
namespace {

// A read that has ended is reported at once, and progress this often, since each report wakes three threads.
constexpr Millis kReportInterval{2};
constexpr int kChecksInAStall = 12, kStallsUntilIdle = 30;

}  // namespace

class Route::Watchdog final : public Actor {
 public:
  explicit Watchdog(std::shared_ptr<Route> route) : route_(std::move(route)) {}
  Next step() override { return route_->watch(); }

 private:
  std::shared_ptr<Route> route_;
};

std::shared_ptr<Route> Route::make(Shared& shared, const Door& door) {
  auto route = std::make_shared<Route>(shared, door);
  const std::lock_guard lock(route->mutex_);
  route->watchdog_ = shared.loops[route->first_loop_].add(std::make_unique<Watchdog>(route), -1);
  return route;
}

Route::Route(Shared& shared, const Door& door)
    : shared_(shared), door_(door), paths_(shared.settings.devices.paths_to(door)) {
  // Each path has as many streams as the others.
  streams_.resize((shared.settings.streams + paths_.size() - 1) / paths_.size() * paths_.size());
  for (size_t index = 0; index < streams_.size(); ++index) streams_[index].path = index % paths_.size();
  has_spare_ = !door.addresses.empty() || !shared.settings.devices.addresses.empty();
  if (!has_spare_) return;
  streams_.emplace_back().path = paths_.size();
  paths_.push_back({std::nullopt, door.address});
}

std::string Route::describe() const {
  const std::lock_guard lock(mutex_);
  std::set<std::string> used;
  for (const Rail& rail : rails_) {
    const std::string& port = shared_.settings.devices.cards[rail.card].port;
    if (rail.state == State::kOpen) used.insert(port.empty() ? "UCX's own choice" : port);
  }
  for (const Stream& stream : streams_) {
    if (mode_ == Mode::kStreams && stream.state == State::kOpen) used.insert(paths_[stream.path].to.host());
  }
  return fmt::to_string(fmt::join(used, ","));
}

// A small read needs one stream on each path.
void Route::dial(Time now) {
  const bool wants_all =
      std::ranges::any_of(undealt_, [](const auto& entry) { return entry.second->landing.size() > kFragmentBytes; });
  bool has_any = false;
  for (size_t index = 0; index < streams_.size(); ++index) {
    Stream& stream = streams_[index];
    const bool is_wanted = is_spare(stream) ? !has_any : wants_all || index == stream.path || !has_any;
    if (stream.is_due(now) && is_wanted) {
      try {
        Connection connection(paths_[stream.path], shared_.security, door_.secret);
        const int socket = connection.fd();
        stream.waker = shared_.loops[first_loop_ + index].add(
            std::make_unique<Receiver>(shared_from_this(), index, std::move(connection), stall_ / kChecksInAStall),
            socket);
        stream.state = State::kOpening;
        stream.id = ++last_connection_;
        stream.heard = now;
      } catch (const Error& error) {
        trouble_ = fmt::format("the stream to {} failed: {}", paths_[stream.path].to.host(), error.what());
        stream.retry_at = now + stall_;
      }
    }
    has_any |= stream.is_alive();
  }
  if (!has_any) shut();
}

void Route::send(Stream& stream, const Header& header, std::string_view data) {
  if (stream.messages.empty()) stream.waker();
  append_message(stream.messages, header, data);
}

bool Route::take_messages(size_t index, bool is_open, std::string& messages) {
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_[index];
  if (stream.state == State::kOpening && is_open) {
    stream.state = State::kOpen;
    deal(Clock::now());
  }
  messages += stream.messages;
  stream.messages.clear();
  return stream.is_alive();
}

void Route::stream_lost(size_t index, std::string_view cause) {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_[index];
  const Stream lost = std::exchange(stream, {{.retry_at = now + stall_}, stream.path});
  if (lost.writing) {
    --lost.writing->writers;
    report(*lost.writing);
  }
  if (is_closed_) return;
  trouble_ = fmt::format("the stream to {} failed: {}", paths_[lost.path].to.host(), cause);
  for (const auto& [key, flight] : lost.flights) give_back(flight);
  if (reads_owed_ == 0) heard_ = now;
  if (&stream == greeter_) {
    for (Rail& rail : rails_) close_rail(rail, now);
    greeter_ = nullptr;
    keys_.reset();
  }
  // With nothing to read, the next read starts afresh.
  if (reads_.empty() && std::ranges::none_of(streams_, &Stream::is_alive)) return shut();
  if (reads_.empty() && shared_.cards.empty()) return;
  deal(now);
}

// A path that is quiet gives way to another, and early enough for that one to deliver in time.
void Route::drop_stalled_streams(Time now) {
  bool has_dropped = false;
  for (const Stream& quiet : streams_) {
    if (!quiet.is_alive() || (quiet.state == State::kOpen && quiet.owed == 0) || now - quiet.heard < stall_ / 3)
      continue;
    const auto is_other_way = [&](const Stream& other) {
      return other.path != quiet.path && (other.is_alive() || (is_spare(other) && other.is_due(now)));
    };
    if (std::ranges::none_of(streams_, is_other_way)) continue;
    if (quiet.state == State::kOpen) {
      shared_.board.warn(
          fmt::format("the stream to {} has stalled, so other paths take its share", paths_[quiet.path].to.host()));
    }
    for (Stream& stream : streams_) {
      if (stream.path != quiet.path) continue;
      stream.retry_at = now + stall_;
      if (stream.is_alive()) stream.state = State::kClosing;
      stream.waker();
    }
    has_dropped = true;
  }
  // One connection can be lost alone, as on a bad member of a bond.
  for (Stream& quiet : streams_) {
    if (quiet.state != State::kOpen || quiet.owed == 0 || now - quiet.heard < stall_ / 2) continue;
    const auto is_better = [&](const Stream& other) {
      return other.state == State::kOpen && (other.owed == 0 || other.heard > quiet.heard);
    };
    if (std::ranges::none_of(streams_, is_better)) continue;
    quiet.state = State::kClosing;
    quiet.waker();
  }
  if (has_dropped) deal(now);
}

Actor::Next Route::watch() {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  // What came while this process was paused has not been looked at yet.
  if (watch_due_ != Actor::kWhenWoken && now - watch_due_ > stall_ / kChecksInAStall) {
    const auto forgive = [&](Time& heard) { heard = std::min(now, heard + (now - watch_due_)); };
    forgive(heard_);
    for (Stream& stream : streams_) forgive(stream.heard);
    for (Rail& rail : rails_) forgive(rail.heard);
  }
  bool has_progress = false;
  for (const auto& [transfer, read] : reads_) {
    if (read->state != Landed::State::kRunning || read->landing.checksums.empty()) continue;
    report(*read);
    has_progress = true;
  }
  if (!reads_.empty() && !is_closed_) {
    drop_stalled_streams(now);
    drop_stalled_rails(now);
    const bool is_one_sided_only = shared_.settings.devices.is_one_sided_only();
    // Where streams may stand in, they do so while the reads still have time. A late rail counts all the same.
    if (mode_ == Mode::kUnknown && now - heard_ > (is_one_sided_only ? stall_ : stall_ / 2)) {
      do_without_rails(!shared_.are_cards_ready() ? "this sidecar is still registering its arena"
                       : keys_                    ? "the handshake did not end in time"
                                                  : "its keys have not come, so it may still be registering its arena",
                       now);
    } else if ((reads_owed_ != 0 || !undealt_.empty()) && now - heard_ > stall_) {
      trouble_ = "no bytes came in time";
      shut();
    }
  }
  if (is_closed_) return std::nullopt;
  // It goes on for a while after the last read, so that a run of small reads need not wake it for each.
  const bool is_idle = reads_.empty() && now - heard_ > stall_ / kChecksInAStall;
  watching_ = has_progress ? Watching::kProgress : is_idle ? Watching::kNothing : Watching::kStalls;
  if (is_idle) return watch_due_ = close_idle_streams(now);
  return watch_due_ = now + (has_progress ? kReportInterval : std::max(Millis(1), stall_ / kChecksInAStall));
}

// Each stream has a descriptor, and with TLS a buffer, at both ends. Returns when to call again.
Time Route::close_idle_streams(Time now) {
  for (size_t index = 0; index < streams_.size(); ++index) {
    Stream& stream = streams_[index];
    if (index == stream.path || is_spare(stream) || !stream.is_alive()) continue;
    if (now < heard_ + kStallsUntilIdle * stall_) return heard_ + kStallsUntilIdle * stall_;
    stream.state = State::kClosing;
    stream.waker();
  }
  return Actor::kWhenWoken;
}

}  // namespace kvside::payload

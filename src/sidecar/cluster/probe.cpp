#include "sidecar/cluster/probe.h"

#include <nlohmann/json.hpp>

namespace kvside {
namespace {

// The first rounds open the streams, and touch the room's pages.
constexpr uint64_t kProbeRounds = 4;

}  // namespace

void Probe::start(Time now) {
  if (link_->state() == Link::State::kUp) read(now);
}

void Probe::link_up(Link& link, Time now) {
  if (&link == link_.get() && rounds_ == 0 && !is_stopping()) read(now);
}

void Probe::link_lost(Link& link, kvs_status /*why*/, Time now) {
  if (&link == link_.get()) give_up(link.trouble(), now);
}

void Probe::give_up(std::string trouble, Time now) {
  trouble_ = std::move(trouble);
  fail(KVS_PEER_FAILED, *trouble_, now);
}

void Probe::read(Time now) {
  ++rounds_;
  round_began_ = now;
  round_bytes_ = 0;
  engine_.probe(transfer_ = new_id(), link_->remote(), link_->door(), room_);
}

void Probe::landed(const payload::Landed& news, Time now) {
  using State = payload::Landed::State;
  bytes_ += news.checksums.size() * payload::kFragmentBytes;
  round_bytes_ += news.checksums.size() * payload::kFragmentBytes;
  if (news.state == State::kRunning) return;
  transfer_ = 0;
  if (news.state != State::kDone && !is_stopping())
    return give_up(news.state == State::kBroken ? engine_.trouble(link_->remote()) : "it refused to send", now);
  const double seconds = std::chrono::duration<double>(now - round_began_).count();
  best_bytes_per_second_ = std::max(best_bytes_per_second_, static_cast<double>(round_bytes_) / seconds);
  if (news.state == State::kDone) link_->transfer_succeeded();
  if (rounds_ < kProbeRounds && !is_stopping()) return read(now);
  settle(0, KVS_OK);
  conclude(now);
}

bool Probe::stop(Time /*now*/) {
  if (transfer_ != 0) return engine_.cancel(transfer_), false;
  if (trouble_ || bytes_ == 0)
    return done_({.status = KVS_PEER_FAILED, .error = trouble_.value_or("no bytes came in time")}), true;
  done_({.json = nlohmann::ordered_json{{"transport", engine_.transport(link_->remote())},
                                        {"paths", engine_.paths(link_->remote())},
                                        {"bytes", bytes_},
                                        {"bytes_per_second", static_cast<uint64_t>(best_bytes_per_second_)}}
                     .dump()});
  return true;
}

}  // namespace kvside

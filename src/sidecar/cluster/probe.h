// Reads bytes of no meaning from one peer, as a pull would, to learn their path and speed. It touches no cache.
#pragma once

#include "sidecar/peers/links.h"

namespace kvside {

class Probe final : public Task {
 public:
  // The reply has JSON, or says why no bytes came.
  using Done = std::function<void(Reply)>;

  Probe(uint64_t id, Hold& hold, payload::Engine& engine, LinkRef link, Time deadline, Done done)
      : Task(id, hold, 1, deadline), engine_(engine), link_(std::move(link)), done_(std::move(done)) {}

  void start(Time now);
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void landed(const payload::Landed& news, Time now) override;

 private:
  void give_up(std::string trouble, Time now);
  void read(Time now);
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return "peer " + link_->address().text(); }

  payload::Engine& engine_;
  LinkRef link_;
  Done done_;
  std::shared_ptr<payload::Engine::ProbeRoom> room_ = std::make_shared_for_overwrite<payload::Engine::ProbeRoom>();
  uint64_t transfer_ = 0, rounds_ = 0, bytes_ = 0, round_bytes_ = 0;
  Time round_began_;
  double best_bytes_per_second_ = 0;
  std::optional<std::string> trouble_;
};

}  // namespace kvside

// The tasks that write a selection of this arena: from the arena itself, or from a peer's.
#pragma once

#include "sidecar/fetch/context.h"
#include "sidecar/loop/task.h"
#include "sidecar/peers/read_request.h"
#include "sidecar/transfers/copier.h"
#include "sidecar/transfers/selection.h"

namespace kvside {

// Moves the layers in order, a few steps ahead. A step is one layer, or several if they are small.
class LayerTransfer : public Task {
 public:
  LayerTransfer(uint64_t id, Hold& hold, Selection destination, Time deadline)
      : Task(id, hold, destination.items(), deadline), destination_(std::move(destination)) {}

  void landed(const payload::Landed& news, Time now) override;
  [[nodiscard]] std::string_view kind() const override { return "transfer"; }

 protected:
  struct Step {
    uint32_t first_layer, layers;
  };

  // `one_by_one` is for layers that become ready at different times.
  void begin(const Shape& source, bool one_by_one, Time now);
  virtual void move(uint64_t transfer, Step step, std::vector<payload::Range> into) = 0;
  [[nodiscard]] static std::vector<payload::Range> ranges_of(const Selection& side, Cut cut, Step step);

  Cut cut_;
  uint64_t layer_bytes_ = 0;
  std::map<uint64_t, Step> flying_;  // By transfer.

 private:
  void go_on(Time now);

  Selection destination_;
  uint32_t next_layer_ = 0, layers_per_step_ = 1;
};

class LocalCopy final : public LayerTransfer {
 public:
  LocalCopy(uint64_t id, Hold& hold, Copier& copier, Verifier& verifier, Selection source, Selection destination,
            Time deadline)
      : LayerTransfer(id, hold, std::move(destination), deadline),
        copier_(copier),
        verifier_(verifier),
        source_(std::move(source)) {}

  void start(Time now) { source_.is_cache() ? verified(true, now) : verifier_.check(source_.pinned(), *this); }
  void verified(bool is_good, Time now) override {
    is_good ? begin(source_.shape(), false, now) : fail(KVS_CORRUPT, kSourceIsDamaged, now);
  }

 private:
  void move(uint64_t transfer, Step step, std::vector<payload::Range> into) override {
    copier_.copy(transfer, ranges_of(source_, cut_, step), std::move(into));
  }
  bool stop(Time /*now*/) override { return flying_.empty(); }
  [[nodiscard]] std::string waiting_for() const override { return "the copy"; }

  Copier& copier_;
  Verifier& verifier_;
  Selection source_;
};

class Pull final : public LayerTransfer {
 public:
  // What a peer that pushes has made ready to read.
  struct Offer {
    HoldId lease;  // The lease's owner is the peer's incarnation.
    Shape shape;
    bool streamed;
  };
  // What to open at the peer.
  struct Side {
    std::string encoded, space;
  };
  using Source = std::variant<Side, Offer>;

  Pull(uint64_t id, Hold& hold, PeerContext& shared, LinkRef link, Source source, Selection destination, Time deadline)
      : LayerTransfer(id, hold, std::move(destination), deadline),
        shared_(shared),
        link_(std::move(link)),
        source_(std::move(source)) {}

  void start(Time now);
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;
  void landed(const payload::Landed& news, Time now) override;
  void tick(Time now) override;

 private:
  void move(uint64_t transfer, Step step, std::vector<payload::Range> into) override;
  // With a `target`, this asks again for the answer to the first `open`.
  void send_open(uint64_t target, Time now);
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return "peer " + link_->address().text(); }

  PeerContext& shared_;
  LinkRef link_;
  Source source_;
  bool has_lease_ = false;  // At the peer, or asked for.
  bool is_lost_ = false;
  Time next_renewal_ = Time::max();
};

}  // namespace kvside

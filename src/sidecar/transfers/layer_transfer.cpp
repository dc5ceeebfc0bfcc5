#include "sidecar/transfers/layer_transfer.h"

namespace kvside {
namespace {

// Enough to keep the link busy while the store's thread hears of one step and starts another.
constexpr size_t kStepsInFlight = 4;
// Layers go together up to this size. A range has a byte at least, so no step has more ranges than a layer may.
constexpr uint64_t kStepBytes = KVS_RANGES_MAX;

}  // namespace

void LayerTransfer::begin(const Shape& source, bool one_by_one, Time now) {
  try {
    cut_ = match(source, destination_.shape());
    (void)destination_.check(cut_);
  } catch (const Error& error) {
    return fail(error.status(), error.what(), now);
  }
  for (size_t piece = 0; piece < source.sizes.size(); ++piece) {
    if (source.sizes[piece] != 0) continue;
    destination_.leave_out(piece);
    settle(piece, KVS_NOT_FOUND, fmt::format("piece {} of the source is not stored", piece));
  }
  if (source.layers == 0) destination_.note_import();
  layer_bytes_ = destination_.bytes() / (destination_.is_cache() ? 1 : cut_.layers);
  if (layer_bytes_ == 0) return conclude(now);
  layers_per_step_ = one_by_one ? 1 : std::max<uint64_t>(1, kStepBytes / layer_bytes_);
  go_on(now);
}

std::vector<payload::Range> LayerTransfer::ranges_of(const Selection& side, Cut cut, Step step) {
  std::vector<payload::Range> ranges;
  for (uint32_t layer = 0; layer < step.layers; ++layer) side.append(cut, step.first_layer + layer, ranges);
  return ranges;
}

void LayerTransfer::go_on(Time now) {
  while (!is_stopping() && flying_.size() < kStepsInFlight && next_layer_ < cut_.layers) {
    const Step step{next_layer_, std::min(layers_per_step_, cut_.layers - next_layer_)};
    next_layer_ += step.layers;
    const uint64_t transfer = new_id();
    flying_.emplace(transfer, step);
    move(transfer, step, ranges_of(destination_, cut_, step));
  }
  if (!is_stopping() && flying_.empty()) settle_rest(KVS_OK);
  conclude(now);
}

void LayerTransfer::landed(const payload::Landed& news, Time now) {
  const Step step = flying_.extract(news.transfer).mapped();
  for (uint32_t layer = 0;
       news.state == payload::Landed::State::kDone && destination_.is_cache() && layer < step.layers; ++layer) {
    settle(step.first_layer + layer, KVS_OK);
  }
  go_on(now);
}

void Pull::start(Time now) {
  if (link_->state() == Link::State::kUp) link_up(*link_, now);
}

void Pull::link_up(Link& link, Time now) {
  if (&link != link_.get() || is_stopping()) return;
  if (const Offer* offer = std::get_if<Offer>(&source_)) {
    if (link.incarnation() == offer->lease.owner) return begin(offer->shape, offer->streamed, now);
    return fail(KVS_PEER_FAILED, fmt::format("another sidecar answers at {}", link.address().text()), now);
  }
  send_open(0, now);
}

void Pull::send_open(uint64_t target, Time now) {
  Request open{.verb = "open",
               .id = id(),
               .namespaces = {as_bytes(std::get<Side>(source_).space)},
               .timeout_ms = link_->lease_life_ms(),
               .target = target};
  if (target == 0) open.source = std::get<Side>(source_).encoded;
  open.orders = shared_.orders.of(open.namespaces);
  has_lease_ = link_->send(std::move(open), now);
  if (!has_lease_) fail(KVS_PEER_FAILED, waiting_for() + " takes no more requests", now);
}

void Pull::link_lost(Link& link, kvs_status why, Time now) {
  if (&link != link_.get()) return;
  has_lease_ = false;
  is_lost_ = true;
  fail(why == KVS_OK ? KVS_INVALID : KVS_PEER_FAILED, link.trouble(), now);
}

void Pull::answered(Link& link, const Reply& reply, Time now) {
  if (&link != link_.get() || !has_lease_ || next_renewal_ != Time::max()) return;
  if (reply.status == KVS_RUNNING) return send_open(id(), now);
  if (reply.status != KVS_OK) return fail(link.address(), reply.status, reply.error, now);
  if (FlushOrders::issued_ms(reply.orders, 0) < shared_.orders.issued_ms(std::get<Side>(source_).space)) {
    return fail(link.address(), KVS_STALE, "it has missed a cluster flush of the namespace", now);
  }
  next_renewal_ = now + shared_.peer_timeout;
  begin({reply.layers, reply.tensors, reply.sizes}, false, now);
}

void Pull::tick(Time now) {
  Task::tick(now);
  if (!has_lease_ || now < next_renewal_) return;
  next_renewal_ = now + shared_.peer_timeout;
  link_->renew(id(), now);
}

void Pull::move(uint64_t transfer, Step step, std::vector<payload::Range> into) {
  const Offer* offer = std::get_if<Offer>(&source_);
  ReadRequest read_request{.lease = offer != nullptr ? offer->lease : HoldId{shared_.incarnation, id()}, .cut = cut_};
  for (uint32_t layer = 0; layer < step.layers; ++layer) read_request.entries.push_back(step.first_layer + layer);
  shared_.engine.read(transfer, link_->remote(), link_->door(), read_request.pack(), std::move(into),
                      {.queue = id(), .checksums = false, .may_wait = offer != nullptr && offer->streamed});
}

void Pull::landed(const payload::Landed& news, Time now) {
  using Landing = payload::Landed::State;
  if (news.state == Landing::kRunning) return;
  fault("transfer.landed");
  if (news.state == Landing::kDone) {
    const uint64_t bytes = layer_bytes_ * flying_.at(news.transfer).layers;
    link_->pulled.add(bytes, shared_.engine.is_one_sided(link_->remote()));
    shared_.fetches.counters.bytes_pulled += bytes;
    link_->transfer_succeeded();
  } else if (news.state == Landing::kCorrupt) {
    log(Level::kWarning, "a transfer from {} failed its checksum", waiting_for());
    ++shared_.fetches.counters.corrupt_pulls;
    fail(KVS_CORRUPT,
         fmt::format(
             "the bytes from {} fail their checksum: they were damaged on the way, or changed at the source meanwhile",
             waiting_for()),
         now);
  } else if (news.state == Landing::kBroken && !is_lost_) {
    link_->transfer_broke(now);
    link_lost(*link_, KVS_PEER_FAILED, now);
  } else {
    fail(KVS_PEER_FAILED, waiting_for() + " ended the transfer", now);
  }
  LayerTransfer::landed(news, now);
}

bool Pull::stop(Time now) {
  for (const auto& [transfer, step] : flying_) shared_.engine.cancel(transfer);
  if (std::exchange(has_lease_, false)) link_->send({.verb = "unlock", .target = id()}, now);
  return flying_.empty();
}

}  // namespace kvside

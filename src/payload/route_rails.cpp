// The rails of a route, which read one-sidedly.
#include "base/fault.h"
#include "payload/route.h"

namespace kvside::payload {
namespace {

// A rail that cannot be made costs both ends a handshake that times out.
constexpr int kStallsUntilRailRetry = 30;

}  // namespace

// Cards pair up in their order, as the rails of a GPU cluster are cabled.
void Route::take_keys(std::string_view data, Time now) {
  if (keys_ || is_closed_) return;
  keys_ = unpack_keys(data);
  if (keys_->empty()) return do_without_rails("it has none", now);
  for (size_t index = rails_.size(); index < std::max(keys_->size(), shared_.cards.size()); ++index)
    rails_.push_back({{}, index % shared_.cards.size(), index % keys_->size()});
  deal(now);
}

void Route::join(Time now) {
  if (shared_.cards.empty()) return;
  if (const auto open = std::ranges::find(streams_, State::kOpen, &Stream::state);
      greeter_ == nullptr && open != streams_.end())
    send(*(greeter_ = &*open), {.kind = Header::kGreeting});
  if (!keys_ || !shared_.are_cards_ready()) return;
  for (size_t index = 0; index < rails_.size(); ++index) {
    Rail& rail = rails_[index];
    if (!rail.is_due(now) || rail.far_card >= keys_->size()) continue;
    ucx::Card& card = *shared_.cards[rail.card];
    ucx::Join join;
    rail.id = card.connect((*keys_)[rail.far_card], join);
    rail.state = State::kOpening;
    send(*greeter_, {.kind = Header::kJoin, .number = index, .position = rail.far_card}, pack_join(join));
    card.probe(rail.id, [self = shared_from_this(), index, id = rail.id](bool has_worked) {
      self->probed(index, id, has_worked);
    });
  }
}

// A rail counts only after it has read something.
void Route::probed(size_t index, uint64_t id, bool has_worked) {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Rail& rail = rails_[index];
  if (rail.id != id || rail.state != State::kOpening) return;
  if (!has_worked) {
    close_rail(rail, now + kStallsUntilRailRetry * stall_);
    return check_rails(now);
  }
  rail.state = State::kOpen;
  if (std::exchange(mode_, Mode::kOneSided) == Mode::kUnknown) heard_ = now;
  deal(now);
}

void Route::read_places(Stream& stream, const Header& header, std::string_view places, Time now) {
  std::vector<ucx::Get> gets =
      stream.flights.at({header.number, header.position}).read->landing.plan({header.position, header.size}, places);
  const Flight flight = land(stream, header);
  Rail& rail = *std::ranges::min_element(
      rails_, {}, [](const Rail& each) { return std::pair(each.state != State::kOpen, each.owed); });
  if (rail.state != State::kOpen) return give_back(flight);
  ++flight.read->writers;
  rail.owe(flight.fragment.size, now);
  const size_t index = &rail - rails_.data();
  // One core sums a third of what a card of 400 Gb/s brings, so the streams' threads do that.
  shared_.cards[rail.card]->read(
      rail.id, std::move(gets),
      [self = shared_from_this(), index, id = rail.id, flight, checksum = header.checksum](bool has_worked) {
        Loops& loops = self->shared_.loops;
        loops[loops.take_turn()].post([=] { self->rail_done(index, id, flight, has_worked, checksum); });
      });
}

void Route::rail_done(size_t index, uint64_t id, const Flight& flight, bool has_worked, uint32_t owners_checksum) {
  Read& read = *flight.read;
  Landing::Sums sums;
  if (has_worked) read.landing.sum(flight.fragment, sums);
  const bool has_failed = has_worked && fault("read.fragment");
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Rail& rail = rails_[index];
  rail.owed -= flight.fragment.size;
  --read.writers;
  if (has_worked) rail.heard = heard_ = now;
  if (has_failed) end(read, Landed::State::kBroken);
  if (read.state != Landed::State::kRunning) {
    report(read);
  } else {
    has_worked ? arrived(flight, std::move(sums), owners_checksum) : give_back(flight);
  }
  if (!has_worked && rail.id == id && rail.is_alive()) {
    close_rail(rail, now + stall_);
    check_rails(now);
  }
  deal(now);
}

void Route::close_rail(Rail& rail, Time retry_at) {
  if (!rail.is_alive()) return;
  rail.state = State::kClosed;
  rail.retry_at = retry_at;
  shared_.cards[rail.card]->close(rail.id);
  if (greeter_->state == State::kOpen)
    send(*greeter_, {.kind = Header::kLeave, .number = static_cast<uint64_t>(&rail - rails_.data())});
}

// Call after rails have closed.
void Route::check_rails(Time now) {
  if (rails_.empty() || !shared_.are_cards_ready() || std::ranges::any_of(rails_, &Rail::is_alive)) return;
  // These come back as soon as a stream is open.
  if (std::ranges::any_of(rails_, [&](const Rail& rail) { return rail.is_due(now); })) return;
  if (mode_ != Mode::kOneSided) return do_without_rails("UCX finds no path to its ports", now);
  trouble_ = "its one-sided reads failed";
  shut();
}

void Route::drop_stalled_rails(Time now) {
  for (Rail& rail : rails_) {
    if (rail.state != State::kOpen || rail.owed == 0 || now - rail.heard < stall_ / 2) continue;
    if (std::ranges::count(rails_, State::kOpen, &Rail::state) == 1) return;
    shared_.board.warn(fmt::format("the rail on {} has stalled, so other cards take its share",
                                   shared_.settings.devices.cards[rail.card].port));
    close_rail(rail, now + stall_);
  }
}

void Route::do_without_rails(std::string_view cause, Time now) {
  if (mode_ != Mode::kUnknown || is_closed_) return;
  const Devices& devices = shared_.settings.devices;
  trouble_ = fmt::format("no one-sided reads from the peer on {}: {}", door_.address.host(), cause);
  shared_.board.warn(devices.is_one_sided_only()
                         ? fmt::format("{}; --transport {} allows nothing else", trouble_, name_of(devices.transport))
                         : trouble_ + "; reading over TCP");
  if (devices.is_one_sided_only()) return shut();
  mode_ = Mode::kStreams;
  heard_ = now;
  deal(now);
}

}  // namespace kvside::payload

#include "payload/engine.h"

#include "payload/route.h"
#include "payload/sender.h"

namespace kvside::payload {

Engine::Engine(Settings settings, const std::vector<Secret>& secrets)
    : shared_{std::move(settings), secrets.empty() ? nullptr : std::make_unique<Tls>()} {
  if (shared_.tls) admit(secrets);
  const Settings& own = shared_.settings;
  for (const ucx::Device& device : own.devices.cards)
    shared_.cards.push_back(std::make_unique<ucx::Card>(device, own.stall));
  for (size_t index = 0; index < shared_.cards.size(); ++index) {
    shared_.cards[index]->start(own.arena, [this, &device = own.devices.cards[index]](std::string failure) {
      shared_.board.post([&](News& news) {
        if (!failure.empty()) return (void)(news.failure = std::move(failure));
        news.notes.push_back(
            fmt::format("UCX has registered the arena{}{}", device.port.empty() ? "" : " on ", device.port));
      });
    });
  }
}

// The actors use the cards, and the cards post to the loops.
Engine::~Engine() {
  for (const auto& [remote, route] : routes_) route->close();
  shared_.loops.stop();
}

void Engine::admit(const std::vector<Secret>& secrets) {
  shared_.tls->admit(secrets);
  shared_.loops.wake_all();
}

std::string_view Engine::transport() const {
  const Transport own = settings().devices.transport;
  return name_of(own == Transport::kAuto ? Transport::kRdma : own);
}

std::string_view Engine::transport(uint64_t remote) const {
  if (shared_.cards.empty()) return transport();
  const auto found = routes_.find(remote);
  const Route::Mode mode = found != routes_.end() ? found->second->mode() : Route::Mode::kUnknown;
  return mode == Route::Mode::kUnknown ? "" : mode == Route::Mode::kOneSided ? transport() : name_of(Transport::kTcp);
}

bool Engine::is_one_sided(uint64_t remote) const { return !shared_.cards.empty() && transport(remote) == transport(); }

std::string Engine::paths(uint64_t remote) const {
  return routes_.contains(remote) ? routes_.at(remote)->describe() : "";
}

std::string Engine::trouble(uint64_t remote) const {
  return routes_.contains(remote) ? routes_.at(remote)->trouble() : "";
}

void Engine::adopt(Fd socket) {
  const int fd = socket.get();
  shared_.loops[shared_.loops.take_turn()].add(std::make_unique<Sender>(shared_, serves_, std::move(socket)), fd);
}

const std::shared_ptr<Route>& Engine::route_to(uint64_t remote, const Door& door) {
  std::shared_ptr<Route>& route = routes_[remote];
  if (!route || route->is_closed()) route = Route::make(shared_, door);
  return route;
}

void Engine::connect(uint64_t remote, const Door& door) {
  if (!shared_.cards.empty()) route_to(remote, door)->connect();
}

void Engine::read(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request,
                  std::vector<Range> into, ReadOptions options) {
  start(remote, door,
        std::make_shared<Read>(Read{transfer, numbers_(), std::move(read_request), options,
                                    Landing(settings().arena.data(), std::move(into), options.checksums)}));
}

void Engine::probe(uint64_t transfer, uint64_t remote, const Door& door, const std::shared_ptr<ProbeRoom>& room) {
  std::vector<Range> into;
  for (uint64_t offset = 0; offset < room->size(); offset += kFragmentBytes) into.push_back({offset, kFragmentBytes});
  start(remote, door,
        std::make_shared<Read>(
            Read{transfer, numbers_(), "", {.queue = transfer}, Landing(room->data(), std::move(into), true), room}));
}

void Engine::start(uint64_t remote, const Door& door, const std::shared_ptr<Read>& read) {
  while (!(by_transfer_[read->transfer] = route_to(remote, door))->start(read)) continue;
}

void Engine::cancel(uint64_t transfer) {
  if (const auto found = by_transfer_.find(transfer); found != by_transfer_.end()) found->second->cancel(transfer);
}

void Engine::disconnect(uint64_t remote) {
  if (const auto route = routes_.extract(remote)) route.mapped()->close();
}

News Engine::take_news() {
  News news = shared_.board.take();
  for (const Landed& landed : news.landed) {
    if (landed.state != Landed::State::kRunning) by_transfer_.erase(landed.transfer);
  }
  // A card has become ready.
  if (!news.notes.empty()) {
    for (const auto& [remote, route] : routes_) route->connect();
  }
  return news;
}

}  // namespace kvside::payload

#include "sidecar/fetch/peer_lookup.h"

namespace kvside {

PeerLookup::PeerLookup(uint64_t id, Hold& hold, Caller caller, std::vector<NamespaceId> spaces, std::string found,
                       FetchSources sources, Time deadline, Done done)
    : DirectoryUser(id, hold.id()),
      spaces_(std::move(spaces)),
      found_(std::move(found)),
      sources_(std::move(sources)),
      deadline_(deadline),
      done_(std::move(done)) {
  started_by = std::move(caller);
}

void PeerLookup::start(Time now) {
  const size_t ranks = spaces_.size();
  std::vector<uint32_t> lacking;
  for (uint32_t entry = 0; entry < found_.size(); ++entry) {
    if (found_[entry] != 0) continue;
    lacking.push_back(entry);
    if (missing_.empty() || missing_.back() != entry / ranks) missing_.push_back(entry / ranks);
  }
  ask(std::exchange(sources_.links, {}), now);
  if (sources_.directory != nullptr) {
    const Request& request = started_by->request();
    std::vector<PeerDirectory::Object> objects;
    for (const uint32_t entry : sought_ = PeerDirectory::sample(lacking))
      objects.emplace_back(spaces_[entry % ranks], as_view(request.keys[entry / ranks]));
    is_searching_ = true;
    sources_.directory->find_peers(id(), objects, !request.each, now);
  }
  conclude(now);
}

void PeerLookup::follow(uint64_t /*search*/, const Leads& leads, Time now) {
  if (has_ended()) return;
  is_searching_ = false;
  leads_ = leads;
  ask(std::exchange(leads_.links, {}), now);
  conclude(now);
}

void PeerLookup::ask(std::span<const LinkRef> links, Time now) {
  for (const LinkRef& link : links) {
    if (std::ranges::count(asked_, link) != 0) continue;
    asked_.push_back(link);
    awaited_.push_back(link);
    if (link->state() == Link::State::kUp) send(*link, now);
  }
}

void PeerLookup::send(Link& link, Time now) {
  const Request& asked = started_by->request();
  Request request{.verb = "lookup", .id = id(), .namespaces = asked.namespaces, .layouts = asked.layouts, .each = true};
  for (const uint32_t key : missing_) request.keys.push_back(asked.keys[key]);
  if (link.send(std::move(request), now)) return;
  shortfall_ = KVS_LIMIT;
  std::erase(awaited_, LinkRef(&link));
}

void PeerLookup::link_up(Link& link, Time now) {
  if (std::ranges::count(awaited_, LinkRef(&link)) == 0) return;
  send(link, now);
  conclude(now);
}

void PeerLookup::link_lost(Link& link, kvs_status why, Time now) {
  if (std::erase(awaited_, LinkRef(&link)) == 0) return;
  if (why != KVS_OK) shortfall_ = why;
  conclude(now);
}

void PeerLookup::answered(Link& link, const Reply& reply, Time now) {
  if (std::erase(awaited_, LinkRef(&link)) == 0) return;
  const size_t ranks = spaces_.size();
  if (reply.status != KVS_OK || reply.found.size() != missing_.size() * ranks) {
    shortfall_ = KVS_PEER_FAILED;
  } else {
    for (size_t index = 0; index < reply.found.size(); ++index) {
      if (reply.found[index] != 0) found_[missing_[index / ranks] * ranks + index % ranks] = 1;
    }
  }
  conclude(now);
}

void PeerLookup::tick(Time now) {
  if (now < deadline_) return;
  shortfall_ = KVS_TIMEOUT;
  end();
}

// The spares are asked if the peers that the directory named first turn out not to have what it said.
void PeerLookup::conclude(Time now) {
  if (found_.find('\0') == std::string::npos) return end();
  if (is_searching_ || !awaited_.empty()) return;
  if (leads_.spares && found_[sought_[leads_.last_hinted]] == 0) ask(std::exchange(leads_, {}).spares(now), now);
  if (awaited_.empty()) end();
}

void PeerLookup::end() {
  awaited_.clear();
  if (done_) std::exchange(done_, {})(found_, shortfall_);
}

}  // namespace kvside

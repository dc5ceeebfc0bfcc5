#include "ucx/reads.h"

#include "base/fault.h"

namespace kvside::ucx {
namespace {

// A read that has ended is reported at once, and progress this often, since each report wakes three threads.
constexpr Millis kReportInterval{2};

}  // namespace

Reads::Reads(Messenger& tcp, Worker* rdma, Routes& routes, std::span<char> arena)
    : tcp_(tcp), routes_(routes), arena_(arena) {
  if (rdma != nullptr) gets_.emplace(*rdma);
  tcp.receive(kFragmentMessage, [this](std::string_view header_bytes, std::string_view data, uint64_t channel) {
    const auto header = read_header<FragmentHeader>(header_bytes);
    const auto found = header ? reads_.find(header->transfer) : reads_.end();
    if (found == reads_.end() || found->second.channel != channel || fault("read.fragment")) return;
    const auto confirmation = read_header<ConfirmationHeader>(header_bytes);
    found->second.landing->take(header->position, data,
                                confirmation ? std::optional<uint32_t>(confirmation->checksum) : std::nullopt);
    note_progress(found->second);
  });
  tcp.receive(kPlacesMessage, [this](std::string_view header, std::string_view data, uint64_t channel) {
    if (const auto places = read_header<PlacesHeader>(header)) take_places(*places, data, channel);
  });
}

void Reads::take_places(const PlacesHeader& header, std::string_view places, uint64_t channel) {
  const auto found = reads_.find(header.transfer);
  if (found == reads_.end() || found->second.channel != channel) return;
  Read& read = found->second;
  const Route* route = routes_.find(read.remote, channel);
  if (gets_ && route != nullptr && route->path == Route::Path::kRdma) {
    gets_->add(route->lane, header.queue, read.landing, read.landing->plan(header.position, places));
  } else {
    read.landing->end(Landed::State::kBroken);
  }
  note_progress(read);
}

void Reads::note_progress(Read& read) {
  has_ended_ |= !read.landing->is_running();
  if (Route* route = routes_.find(read.remote, read.channel)) {
    route->heard = Clock::now();
    if (std::exchange(read.is_waiting, false)) ++route->reads;
  }
}

void Reads::start(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request,
                  std::vector<Range> ranges, ReadOptions options) {
  Route& route = routes_.open(remote, door);
  if (!options.may_wait && route.reads++ == 0) route.heard = Clock::now();
  const AskHeader ask{transfer, total_bytes(ranges), options.checksums ? 0 : AskHeader::kConfirm, door.secret.size()};
  const auto landing = std::make_shared<Landing>(arena_, transfer, std::move(ranges), options.checksums);
  reads_.emplace(transfer, Read{landing, remote, route.channel, options.may_wait});
  if (landing->is_running()) {
    routes_.ask(route, ask, door.secret + std::move(read_request));
  } else {
    has_ended_ = true;
  }
}

void Reads::cancel(uint64_t transfer) {
  if (const auto found = reads_.find(transfer); found != reads_.end()) {
    found->second.landing->end(Landed::State::kRefused);
    has_ended_ = true;
  }
}

bool Reads::pump() {
  return gets_ && gets_->pump([this](const Landing& landing) {
    Read& read = reads_.at(landing.news.transfer);
    note_progress(read);
    if (landing.awaits_confirmation()) tcp_.send(read.channel, kFinishedMessage, FinishedHeader{landing.news.transfer});
  });
}

Time Reads::report(Time now, std::vector<Landed>& news) {
  if (!has_ended_ && now < next_report_) return next_report_;
  const bool is_waiting = routes_.sweep(now);
  for (auto next = reads_.begin(); next != reads_.end();) {
    const auto current = next++;
    const Read& read = current->second;
    Route* route = routes_.find(read.remote, read.channel);
    if (route == nullptr) read.landing->end(Landed::State::kBroken);
    Landed& landed = read.landing->news;
    const bool is_over = !read.landing->is_running() && read.landing->gets_in_flight == 0;
    if (!is_over && landed.checksums.empty()) continue;
    news.push_back(
        {landed.transfer, std::exchange(landed.checksums, {}), is_over ? landed.state : Landed::State::kRunning});
    if (!is_over) continue;
    if (route != nullptr && !read.is_waiting) --route->reads;
    reads_.erase(current);
  }
  has_ended_ = false;
  next_report_ = now + kReportInterval;
  return is_waiting ? next_report_ : Time::max();
}

}  // namespace kvside::ucx

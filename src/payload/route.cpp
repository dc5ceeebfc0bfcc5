// The reads of a route, and how their fragments are dealt.
#include "payload/route.h"

#include "base/fault.h"

namespace kvside::payload {
namespace {

// What a stream or a rail may owe. That keeps 400 Gb/s busy, and is little to wait for after a cancel.
constexpr uint64_t kWindowBytes = uint64_t{16} << 20U;
// A window is filled up once it has this much room, so that gets leave in batches.
constexpr uint64_t kRefillBytes = kWindowBytes / 4;

}  // namespace

bool Route::start(const std::shared_ptr<Read>& read) {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  if (is_closed_) return false;
  if (reads_owed_ == 0) heard_ = now;
  reads_owed_ += read->is_waiting ? 0 : 1;
  read->sequence = ++last_sequence_;
  reads_.emplace(read->transfer, read);
  if (read->landing.is_whole()) return end(*read, Landed::State::kDone), true;
  enqueue(read);
  deal(now);
  if (watching_ == Watching::kNothing) {
    watching_ = Watching::kStalls;
    watchdog_();
  }
  return true;
}

void Route::cancel(uint64_t transfer) {
  const std::lock_guard lock(mutex_);
  const auto found = reads_.find(transfer);
  if (found == reads_.end()) return;
  end(*std::shared_ptr(found->second), Landed::State::kRefused);
  deal(Clock::now());
}

void Route::close() {
  const std::lock_guard lock(mutex_);
  shut();
}

void Route::connect() {
  const std::lock_guard lock(mutex_);
  deal(Clock::now());
}

Route::Mode Route::mode() const {
  const std::lock_guard lock(mutex_);
  return is_closed_ ? Mode::kUnknown : mode_;
}

bool Route::is_closed() const {
  const std::lock_guard lock(mutex_);
  return is_closed_;
}

std::string Route::trouble() const {
  const std::lock_guard lock(mutex_);
  return trouble_;
}

// ---- Dealing ----

void Route::enqueue(const std::shared_ptr<Read>& read) {
  if (read->state == Landed::State::kRunning && read->landing.has_more())
    undealt_.try_emplace({read->options.queue, read->sequence}, read);
}

void Route::deal(Time now) {
  if (!is_closed_) dial(now);
  if (!is_closed_) join(now);
  for (Stream* stream = nullptr; !undealt_.empty() && (stream = stream_with_room()) != nullptr;) {
    auto next = undealt_.upper_bound({last_queue_, UINT64_MAX});
    if (next == undealt_.end()) next = undealt_.begin();
    last_queue_ = next->first.first;
    const std::shared_ptr<Read> read = next->second;
    get(*stream, read, now);
    if (read->is_waiting || !read->landing.has_more()) undealt_.erase(next);
  }
}

// The stream that owes the least.
Route::Stream* Route::stream_with_room() {
  Stream* best = nullptr;
  uint64_t owed = 0, rails = 0;
  for (Stream& stream : streams_) {
    if (stream.state != State::kOpen || (is_spare(stream) && best != nullptr)) continue;
    owed += stream.owed;
    if (best == nullptr || stream.owed < best->owed) best = &stream;
  }
  for (const Rail& rail : rails_) {
    owed += rail.owed;
    rails += rail.state == State::kOpen ? 1 : 0;
  }
  if (best == nullptr || mode_ == Mode::kUnknown) return nullptr;
  return (mode_ == Mode::kOneSided ? owed < rails * kWindowBytes : best->owed < kWindowBytes) ? best : nullptr;
}

void Route::get(Stream& stream, const std::shared_ptr<Read>& read, Time now) {
  const bool is_probe = read->read_request.empty(), is_one_sided = mode_ == Mode::kOneSided;
  const uint16_t flags = (is_one_sided ? Header::kOneSided : 0) | (read->options.checksums ? 0 : Header::kChecksum) |
                         (is_probe ? Header::kProbe : 0);
  if (!is_probe && std::exchange(read->asked_on[&stream - streams_.data()], stream.id) != stream.id) {
    for (const uint64_t number : std::exchange(finished_, {}))
      send(stream, {.kind = Header::kForget, .number = number});
    send(stream, {.kind = Header::kAsk, .flags = flags, .number = read->number, .position = read->landing.size()},
         read->read_request);
  }
  const Fragment fragment = read->landing.take();
  const Flight flight{read, fragment, read->is_waiting ? 0 : fragment.size, is_one_sided};
  stream.flights.try_emplace({read->number, fragment.position}, flight);
  stream.owe(flight.owed, now);
  send(stream, {.kind = Header::kGet,
                .flags = flags,
                .number = read->number,
                .position = fragment.position,
                .size = static_cast<uint32_t>(fragment.size)});
}

void Route::give_back(const Flight& flight) {
  flight.read->landing.give_back(flight.fragment);
  enqueue(flight.read);
}

// ---- Answers ----

// Null if the stream does not owe that fragment.
Route::Flight* Route::answered(Stream& stream, const Header& header, Time now) {
  const auto found = stream.flights.find({header.number, header.position});
  if (found == stream.flights.end()) return nullptr;
  Flight& flight = found->second;
  const bool fits = header.size == flight.fragment.size &&
                    (flight.is_one_sided ? header.kind == Header::kPlaces
                                         : header.kind == Header::kBytes && header.data_bytes == header.size);
  if (!fits && header.kind != Header::kRefusal) throw Error(KVS_INVALID, "its answer does not fit the get");
  if (std::exchange(flight.read->is_waiting, false)) {
    ++reads_owed_;
    heard_ = now;
    stream.owe(flight.owed = flight.fragment.size, now);
    enqueue(flight.read);
    if (header.kind == Header::kBytes) deal(now);
  }
  return is_closed_ ? nullptr : &flight;
}

Route::Flight Route::land(Stream& stream, const Header& header) {
  Flight flight = std::move(stream.flights.extract({header.number, header.position}).mapped());
  stream.owed -= flight.owed;
  return flight;
}

void Route::take_answer(size_t index, const Header& header, std::string_view data) {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  if (header.kind == Header::kKeys && &streams_[index] == greeter_) return take_keys(data, now);
  // A later version may have more kinds.
  if (header.kind != Header::kPlaces && header.kind != Header::kRefusal) return;
  Stream& stream = streams_[index];
  stream.heard = heard_ = now;
  if (answered(stream, header, now) == nullptr) return;
  header.kind == Header::kPlaces ? read_places(stream, header, data, now)
                                 : end(*land(stream, header).read, Landed::State::kRefused);
  deal(now);
}

const Landing* Route::begin_writing(size_t index, const Header& header, bool is_unwanted) {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_[index];
  const Flight* flight = answered(stream, header, now);
  if (flight == nullptr || is_unwanted) return nullptr;
  stream.writing = flight->read;
  ++stream.writing->writers;
  return &stream.writing->landing;
}

void Route::end_writing(size_t index, const Header& header, bool has_moved, std::optional<Landing::Sums> sums) {
  const bool has_failed = sums && fault("read.fragment");
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_[index];
  if (has_moved) stream.heard = heard_ = Clock::now();
  const std::shared_ptr<Read> read = std::exchange(stream.writing, nullptr);
  if (!read) return;
  --read->writers;
  if (has_failed) end(*read, Landed::State::kBroken);
  if (read->state != Landed::State::kRunning) return report(*read);
  if (!sums) return;
  arrived(land(stream, header), std::move(*sums), header.checksum);
  if (stream.owed <= kWindowBytes - kRefillBytes) deal(Clock::now());
}

void Route::arrived(const Flight& flight, Landing::Sums sums, uint32_t owners_checksum) {
  Read& read = *flight.read;
  if (read.suspect == flight.fragment.position) return end(read, Landed::State::kCorrupt);
  if (!read.options.checksums && sums.front() != owners_checksum) {
    if (read.suspect) return;
    read.suspect = flight.fragment.position;
    return give_back(flight);
  }
  read.landing.arrived(flight.fragment, std::move(sums));
  if (read.landing.is_whole()) return end(read, Landed::State::kDone);
  if (!read.landing.checksums.empty() && std::exchange(watching_, Watching::kProgress) != Watching::kProgress)
    watchdog_();
}

// ---- Ending ----

// The caller keeps the read alive.
void Route::end(Read& read, Landed::State state) {
  if (read.state != Landed::State::kRunning) return;
  read.state = state;
  if (state == Landed::State::kDone && !read.asked_on.empty()) finished_.push_back(read.number);
  undealt_.erase({read.options.queue, read.sequence});
  for (Stream& stream : streams_) {
    auto next = stream.flights.lower_bound({read.number, 0});
    for (; next != stream.flights.end() && next->first.first == read.number; next = stream.flights.erase(next))
      stream.owed -= next->second.owed;
  }
  report(read);
}

void Route::report(Read& read) {
  const bool is_over = read.state != Landed::State::kRunning && read.writers == 0;
  if (is_over ? reads_.erase(read.transfer) == 0 : read.landing.checksums.empty()) return;
  if (is_over && !read.is_waiting) --reads_owed_;
  shared_.board.post([&](News& news) {
    news.landed.push_back(
        {read.transfer, std::exchange(read.landing.checksums, {}), is_over ? read.state : Landed::State::kRunning});
  });
}

void Route::shut() {
  if (std::exchange(is_closed_, true)) return;
  for (const auto& [transfer, read] : std::map(reads_)) end(*read, Landed::State::kBroken);
  for (Rail& rail : rails_) close_rail(rail, Time::max());
  for (Stream& stream : streams_) {
    if (stream.is_alive()) stream.state = State::kClosing;
    stream.waker();
  }
  watchdog_();
}

}  // namespace kvside::payload

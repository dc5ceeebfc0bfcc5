#include "payload/sender.h"

#include "base/checksum.h"
#include "base/fault.h"

namespace kvside::payload {
namespace {

constexpr Millis kHandshakeLeast{5000}, kRegistrationPoll{5};
// Each task of a reader has up to four reads that wait.
constexpr size_t kGetsMax = 65536;
constexpr size_t kMessagesPerStep = 256, kMessageBytesPerStep = size_t{64} << 10U;
// Below this, a system call for each range costs more than the kernel's copy.
constexpr size_t kSendFileFromBytes = size_t{128} << 10U;

// The processor cannot foresee where a scattered range lies, so each is fetched while the one before is summed.
uint32_t checksum_of(const std::vector<std::string_view>& parts) {
  constexpr size_t kLine = 64, kFetchedAhead = 4096;
  uint32_t sum = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string_view next = index + 1 < parts.size() ? parts[index + 1].substr(0, kFetchedAhead) : "";
    for (size_t at = 0; at < next.size(); at += kLine) __builtin_prefetch(&next[at], 0, 2);
    sum = checksum(parts[index].data(), parts[index].size(), sum);
  }
  return sum;
}

}  // namespace

Sender::Sender(Shared& shared, Serves& serves, Fd socket)
    : shared_(shared),
      serves_(serves),
      connection_(std::move(socket), shared.security),
      handshake_deadline_(Clock::now() + std::max(shared.settings.stall, kHandshakeLeast)) {}

Sender::~Sender() {
  while (!rails_.empty()) leave(rails_.begin()->first);
}

Actor::Next Sender::step() {
  try {
    if (!connection_.open()) {
      if (Clock::now() < handshake_deadline_) return handshake_deadline_;
      throw Error(KVS_DENIED, "its handshake did not end in time");
    }
    const bool has_more = receive();
    if (unsent_.empty()) prepare_answers();
    const bool has_sent = send();
    if (has_more || (has_sent && (!ready_.empty() || (owes_keys_ && shared_.are_cards_ready())))) return kAtOnce;
    return owes_keys_ ? Clock::now() + kRegistrationPoll : kWhenWoken;
  } catch (const Error& error) {
    if (error.status() == KVS_DENIED) shared_.board.post([](News& news) { ++news.strangers; });
    return std::nullopt;
  }
}

bool Sender::receive() {
  std::erase_if(waiting_, [&](const std::vector<Get>& gets) {
    if (gets.front().serve->state == Serve::State::kAsked) return false;
    ready_.insert(ready_.end(), gets.begin(), gets.end());
    return true;
  });
  for (size_t count = 0; count < kMessagesPerStep; ++count, inbox_.pop()) {
    const Header* header = inbox_.header(connection_);
    const std::string* data = header != nullptr ? inbox_.data(connection_, kReadRequestBytesMax) : nullptr;
    if (data == nullptr) return false;
    handle(*header, *data);
  }
  return true;
}

void Sender::handle(const Header& header, const std::string& data) {
  switch (header.kind) {
    case Header::kAsk:
      return serves_.ask({header.number, data, header.position, (header.flags & Header::kOneSided) != 0});
    case Header::kGet:
      return take_get(header);
    case Header::kForget:
      return serves_.end(header.number);
    case Header::kGreeting:
      return (void)(owes_keys_ = true);
    case Header::kJoin:
      return join(header, data);
    case Header::kLeave:
      return leave(header.number);
    default:  // A later version may have more kinds.
      return;
  }
}

// The gets of one read keep their order.
void Sender::take_get(const Header& header) {
  if (++gets_ > kGetsMax) throw Error(KVS_LIMIT, "it asks for too many fragments");
  Get get{header, serves_.find(header.number, waker)};
  const auto earlier =
      std::ranges::find_if(waiting_, [&](const auto& gets) { return gets.front().serve == get.serve; });
  if (earlier != waiting_.end()) return earlier->push_back(std::move(get));
  if (get.serve && get.serve->state == Serve::State::kAsked) return waiting_.push_back({std::move(get)});
  ready_.push_back(std::move(get));
}

void Sender::join(const Header& header, std::string_view data) {
  ucx::Join join = unpack_join(data);
  if (header.number >= kCardsMax || header.position >= keys_.size()) {
    throw Error(KVS_INVALID, "it joins a card that is not there");
  }
  leave(header.number);
  ucx::Card& card = *shared_.cards[header.position];
  rails_[header.number] = {&card, card.accept(keys_[header.position], std::move(join))};
}

void Sender::leave(uint64_t rail) {
  if (const auto left = rails_.extract(rail)) left.mapped().first->close(left.mapped().second);
}

// Takes answers up to the first that has payload.
void Sender::prepare_answers() {
  messages_.clear();
  if (owes_keys_ && shared_.are_cards_ready()) {
    std::vector<ucx::Key> keys;
    keys_.clear();
    for (const auto& card : shared_.cards) keys.push_back(*keys_.emplace_back(card->lend_key()));
    append_message(messages_, {.kind = Header::kKeys}, pack_keys(keys));
    owes_keys_ = false;
  }
  std::vector<std::string_view> payload;
  for (bool has_summed = false;
       !ready_.empty() && payload.empty() && !has_summed && messages_.size() < kMessageBytesPerStep;
       ready_.pop_front(), --gets_) {
    has_summed = (ready_.front().header.flags & Header::kChecksum) != 0;
    payload = answer(ready_.front());
  }
  unsent_.add(messages_.data(), messages_.size());
  for (const std::string_view part : payload) unsent_.add(part.data(), part.size());
}

// Nothing if the get is to be refused.
std::optional<std::vector<std::string_view>> Sender::bytes_of(const Get& get) const {
  static std::array<char, kFragmentBytesMax> zeros;
  const std::span<char> arena = shared_.settings.arena;
  const Fragment fragment{get.header.position, get.header.size};
  const bool is_one_sided = (get.header.flags & Header::kOneSided) != 0;
  if (fragment.size > kFragmentBytesMax) return std::nullopt;
  if (is_one_sided ? shared_.cards.empty() : shared_.settings.devices.is_one_sided_only()) return std::nullopt;

  std::vector<std::string_view> parts;
  if ((get.header.flags & Header::kProbe) != 0) {
    // A reader with the arena's key can read all of the arena anyway.
    const std::span<char> source = is_one_sided ? arena : zeros;
    for (uint64_t left = fragment.size; left != 0; left -= parts.back().size())
      parts.emplace_back(source.data(), std::min<uint64_t>(left, source.size()));
    return parts;
  }
  if (!get.serve || get.serve->state != Serve::State::kReady || !get.serve->spread.has(fragment)) return std::nullopt;
  get.serve->spread.for_each(fragment,
                             [&](const Spread::Part& part) { parts.emplace_back(&arena[part.offset], part.size); });
  return parts;
}

std::vector<std::string_view> Sender::answer(const Get& get) {
  Header header{.number = get.header.number, .position = get.header.position, .size = get.header.size};
  std::optional<std::vector<std::string_view>> parts = bytes_of(get);
  if (parts && (get.header.flags & Header::kChecksum) != 0) {
    header.checksum = checksum_of(*parts);
    // The user stops a serve before it reuses the ranges. So if the serve still stands, the checksum is that of the
    // right bytes, whenever the kernel or a card reads them.
    std::atomic_thread_fence(std::memory_order_acquire);
    if (!get.serve || get.serve->state != Serve::State::kReady) parts.reset();
  }
  if (!parts) {
    header.kind = Header::kRefusal;
    append_message(messages_, header);
    return {};
  }
  if (fault("serve.fragment")) return {};
  if ((get.header.flags & Header::kOneSided) == 0) {
    header.kind = Header::kBytes;
    header.data_bytes = header.size;
    append_message(messages_, header);
    return std::move(*parts);
  }
  std::vector<Range> places;
  for (const std::string_view part : *parts)
    places.push_back({static_cast<uint64_t>(part.data() - shared_.settings.arena.data()), part.size()});
  header.kind = Header::kPlaces;
  append_message(messages_, header, {reinterpret_cast<const char*>(places.data()), places.size() * sizeof(Range)});
  return {};
}

bool Sender::send() {
  const Settings& settings = shared_.settings;
  const auto offset_of = [&](const iovec& slice) {
    return reinterpret_cast<uintptr_t>(slice.iov_base) - reinterpret_cast<uintptr_t>(settings.arena.data());
  };
  const auto is_for_sendfile = [&](const iovec& slice) {
    return slice.iov_len >= kSendFileFromBytes && offset_of(slice) < settings.arena.size() &&
           settings.arena_file >= 0 && !connection_.is_encrypted();
  };
  while (!unsent_.empty()) {
    const std::span<iovec> rest = unsent_.rest();
    const size_t copied = std::ranges::find_if(rest, is_for_sendfile) - rest.begin();
    const size_t sent = copied != 0 ? connection_.send(rest.first(copied), copied != rest.size())
                                    : connection_.send_file(settings.arena_file, offset_of(rest[0]), rest[0].iov_len);
    if (sent == 0) return false;
    unsent_.consume(sent);
  }
  return !ready_.empty() || connection_.flush();
}

}  // namespace kvside::payload

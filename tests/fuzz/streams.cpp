// The bytes that either end of a stream gets, through a real socket and a real engine.
#include <poll.h>

#include "../support/bare_engine.h"
#include "base/checksum.h"
#include "fuzz.h"
#include "payload/landing.h"
#include "sidecar/peers/read_request.h"

namespace kvside::fuzz::streams {
namespace {

using payload::Header, payload::Range;

constexpr std::string_view kServed = "three objects, and an empty one";
constexpr char kUntouched = '\x5a';

std::string message(const Header& header, std::string_view data = "") {
  std::string bytes;
  append_message(bytes, header, data);
  return bytes;
}

void wait_for(std::initializer_list<int> descriptors) {
  std::vector<pollfd> fds;
  for (const int fd : descriptors) fds.push_back({fd, POLLIN});
  require(poll(fds.data(), fds.size(), 60'000) != 0, "the engine goes on");
}

// Returns false once the other end has closed.
bool read_more(const Fd& socket, std::string& bytes) {
  std::array<char, 65536> more{};
  const ssize_t size = recv(socket.get(), more.data(), more.size(), MSG_DONTWAIT);
  if (size > 0) bytes.append(more.data(), size);
  return size > 0 || (size < 0 && errno == EAGAIN);
}

// ---- What an owner gets ----

class Owner {
 public:
  explicit Owner(const std::vector<Secret>& secrets)
      : engine_(test::engine_settings(arena_, payload::Transport::kTcp), secrets) {}

  // Returns all that the owner answers. Each ask with a valid read request is served kServed.
  std::string answer(std::string_view input, bool waits_for_bytes) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) == 0, "there are sockets");
    const Fd own(ends[0]);
    send(own.get(), input.data(), input.size(), MSG_NOSIGNAL);
    engine_.adopt(Fd(ends[1]));
    std::string answers;
    for (bool is_open = true; is_open; is_open = read_more(own, answers)) {
      serve();
      // The owner drops what it has not answered when the stream ends, so that comes after a quiet while.
      std::array<pollfd, 2> fds{{{own.get(), POLLIN}, {engine_.fd(), POLLIN}}};
      const int quiet_ms = waits_for_bytes && !answers.ends_with(kServed) ? 60'000 : 1;
      if (poll(fds.data(), fds.size(), quiet_ms) == 0) shutdown(own.get(), SHUT_WR);
    }
    serve();
    engine_.stop_serving(1);
    return answers;
  }
  size_t asks = 0;

 private:
  void serve() {
    for (const payload::Asked& ask : engine_.take_news().asked) {
      ++asks;
      const auto request = ReadRequest::unpack(ask.read_request);
      require(!request || request->pack() == ask.read_request, "a read request survives packing");
      request ? engine_.serve(ask, 1, 1, {{64, 14}, {0, 0}, {78, kServed.size() - 14}}) : engine_.refuse(ask);
    }
  }

  std::string arena_ = std::string(64, kUntouched).append(kServed).append(64, kUntouched);
  payload::Engine engine_;
};

std::vector<std::string> owner_seeds() {
  const std::string ask =
      message({.kind = Header::kAsk, .number = 5, .position = kServed.size()}, ReadRequest{{9, 512}, {0, 4}}.pack());
  const std::string get =
      message({.kind = Header::kGet, .flags = Header::kChecksum, .number = 5, .size = kServed.size()});
  const std::string start(kStreamPreamble);
  return {start + ask + get, start + message({.kind = Header::kGreeting}) + message({.kind = Header::kLeave}) +
                                 message({.kind = Header::kForget, .number = 4}) +
                                 message({.kind = Header::kGet, .flags = Header::kProbe, .size = 9}) + ask + ask + get};
}

bool run_owner(std::string_view input) {
  static Owner open({}), keyed({{"name", std::string(32, 's')}});
  keyed.answer(input, false);
  require(keyed.asks == 0, "a caller with no secret asks nothing");
  const std::string answers = open.answer(input, std::ranges::count(owner_seeds(), input) != 0);
  for (std::string_view rest = answers; rest.size() >= sizeof(Header);) {
    Header header;
    rest.copy(reinterpret_cast<char*>(&header), sizeof header);
    const std::string_view data = rest.substr(sizeof header, header.data_bytes);
    require(data.find(kUntouched) == std::string_view::npos, "an owner sends only the ranges that it serves");
    rest.remove_prefix(sizeof header + data.size());
  }
  return answers.ends_with(kServed);
}

// ---- What a reader gets ----

// A card would trust the keys and places, so those are parsed here, with no engine.
void parse_for_cards(std::string_view data, const std::vector<Range>& ranges, std::string& arena) {
  const auto survives = [](const auto& parse) {
    try {
      parse();
    } catch (const Error& error) {
      require(error.status() == KVS_INVALID, "a bad message is invalid");
    }
  };
  survives([&] { require(payload::pack_keys(payload::unpack_keys(data)) == data, "keys survive packing"); });
  survives(
      [&] { require(data.starts_with(payload::pack_join(payload::unpack_join(data))), "a join survives packing"); });
  survives([&] {
    const payload::Landing landing(arena.data(), ranges, true);
    for (const ucx::Get& get : landing.plan({0, landing.size()}, data)) std::memset(get.to, 0, get.size);
  });
}

// The first part gives the sizes of the ranges; if it is longer than needed, the owner's checksums count. Each other
// part is a message, whose number counts from that of the read.
bool run_reader(std::string_view input) {
  constexpr size_t kRangesMax = 8, kScale = 1031, kGap = 64;
  static std::string arena(kGap + kRangesMax * (128 * kScale + kGap), kUntouched);
  static const test::Listener listener;
  static payload::Engine engine(test::engine_settings(arena, payload::Transport::kTcp));
  const std::vector<std::string_view> parts = split(input);
  std::vector<Range> ranges;
  uint64_t end = kGap;
  for (const uint8_t code : parts[0].substr(0, kRangesMax)) {
    ranges.push_back({end, code < 128U ? code : (code - 128U) * kScale});
    end += ranges.back().size + kGap;
  }
  if (payload::total_bytes(ranges) == 0) return false;
  const bool has_checksums = parts[0].size() <= kRangesMax;
  engine.read(1, 1, {listener.address()}, "request", ranges, {.checksums = has_checksums});

  Fd socket;
  require(rig::eventually([&] { return bool(socket = listener.take()); }), "the reader calls");
  std::string asked, answers;
  while (asked.size() < kStreamPreamble.size() + sizeof(Header)) wait_for({socket.get()}), read_more(socket, asked);
  Header ask;
  asked.copy(reinterpret_cast<char*>(&ask), sizeof ask, kStreamPreamble.size());
  for (const std::string_view part : std::span(parts).subspan(1)) {
    Header header;
    const size_t size = part.copy(reinterpret_cast<char*>(&header), sizeof header);
    header.number += ask.number;
    answers.append(bytes_of(header), 0, size).append(part.substr(size));
  }
  send(socket.get(), answers.data(), answers.size(), MSG_NOSIGNAL);
  shutdown(socket.get(), SHUT_WR);
  const payload::Landed landed = test::end_of_read(engine, [&] { wait_for({engine.fd()}); });
  engine.disconnect(1);
  // No port waits for a minute afterwards.
  const linger at_once{.l_onoff = 1};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);

  const bool is_done = landed.state == payload::Landed::State::kDone;
  require(has_checksums ? is_done == (landed.checksums.size() == ranges.size()) : landed.checksums.empty(),
          "a read with checksums is done when every range is, and no other has any");
  for (size_t index = 0; index < landed.checksums.size(); ++index)
    require(landed.checksums[index] == checksum(&arena[ranges[index].offset], ranges[index].size),
            "a range's checksum is that of its bytes");
  for (const std::string_view part : parts)
    parse_for_cards(part.substr(std::min(part.size(), sizeof(Header))), ranges, arena);
  for (const Range& range : ranges) std::memset(&arena[range.offset], kUntouched, range.size);
  static const std::string untouched(arena.size(), kUntouched);
  require(arena == untouched, "an owner writes only inside the ranges");
  return is_done;
}

std::vector<std::string> reader_seeds() {
  const std::string bytes = message({.kind = Header::kBytes,
                                     .data_bytes = kServed.size(),
                                     .size = kServed.size(),
                                     .checksum = checksum(kServed.data(), kServed.size())},
                                    kServed);
  const std::string places = bytes_of(Range{640, 16}) + bytes_of(Range{0, 15});
  return {join({{14, 0, 7, 10}, bytes}), join({{14, 0, 7, 10, 0, 0, 0, 0, 0}, bytes}),
          join({{14, 0, 7, 10},
                message({.kind = Header::kKeys}, payload::pack_keys({{4096, "address", "rkey"}})),
                message({.kind = Header::kPlaces, .number = 1}, places),
                message({.kind = Header::kRefusal, .number = 1}),
                message({.kind = Header::kJoin}, payload::pack_join({1, "address"})),
                bytes})};
}

}  // namespace
}  // namespace kvside::fuzz::streams

namespace kvside::fuzz {

constexpr Target kStreamOwner{"stream-owner", streams::run_owner, streams::owner_seeds};
constexpr Target kStreamReader{"stream-reader", streams::run_reader, streams::reader_seeds};

}  // namespace kvside::fuzz

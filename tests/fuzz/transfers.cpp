// What a peer sends to a sidecar that pulls from it: its replies, and its active messages.
#include <thread>

#include "base/checksum.h"
#include "node.h"
#include "rig/process.h"
#include "sidecar/peers/read_request.h"

namespace kvside::fuzz {
namespace {

using ucx::FragmentHeader;

std::string fragment(uint64_t position, std::string_view data) {
  return bytes_of(FragmentHeader{.position = position}).append(data);
}

std::string places(uint64_t position, const std::vector<ucx::Range>& ranges) {
  std::string message = bytes_of(ucx::PlacesHeader{.transfer = 1, .position = position});
  for (const ucx::Range& range : ranges) message += bytes_of(range);
  return message;
}

// A node, and a mock peer that it is linked to over real ZeroMQ and real UCX on loopback.
class Pull {
 public:
  Pull() : node_(bind_and_configure()), back_(connect_to("tcp://" + node_.peers->address())) {
    worker_.receive(ucx::kAskMessage,
                    [this](std::string_view header, std::string_view /*read_request*/, uint64_t channel) {
                      asks_.emplace_back(channel, ucx::read_header<ucx::AskHeader>(header).value().transfer);
                    });
    node_.call({.verb = "hello", .session = kOwnSession, .version = kProtocolVersion});
  }

  // The parts are the reply to a hello or nothing, the reply to a lock, and fragments with their headers.
  bool run(std::span<const std::string_view> parts, bool each) {
    if (!parts[0].empty()) greet(parts[0]);
    while (state() != Link::State::kUp) greet(encode(Reply{.version = kProtocolVersion, .ucx_port = port_}));
    lock_reply_ = parts[1];
    fragments_ = parts.subspan(2);

    const HoldId id{kOwnSession, ++last_id_};
    node_.ask(encode(Request{.verb = "lock",
                             .id = id.id,
                             .session = id.owner,
                             .namespaces = list({"a", "b"}),
                             .keys = list({"k0", "k1"}),
                             .each = each,
                             .timeout_ms = kTimeoutMsMax}));
    while (node_.jobs.size() != 0) turn();
    const std::vector<Extent> extents = node_.store.extents(node_.store.get(id, HoldKind::kLease).entries);
    for (const Extent& extent : extents) {
      require(checksum(node_.directory.arena().data() + extent.offset, extent.size) == extent.checksum,
              "what is pulled matches its checksum");
    }
    node_.require_whole();
    lock_reply_ = {};
    fragments_ = {};
    return extents.size() == 4;
  }

 private:
  Config bind_and_configure() {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.bind("tcp://127.0.0.1:*");
    Config config = fresh_config();
    config.dir = scratch_ / "kvside";
    config.listen = Address{"127.0.0.1", 0};
    config.peers = {Address::parse(socket_.get(zmq::sockopt::last_endpoint).substr(std::strlen("tcp://")))};
    config.peer_timeout = std::chrono::minutes(10);
    return config;
  }

  [[nodiscard]] Link::State state() const { return node_.peers->links.all().front()->state(); }

  // Has the node connect anew, and answers its hello.
  void greet(std::string_view reply) {
    hello_reply_ = reply;
    if (state() == Link::State::kUp) send(caller_, "a reply to no request");
    while (state() == Link::State::kUp) turn();
    if (state() == Link::State::kDown) {
      // A hello from any peer ends the back-off, and a lock then dials.
      node_.ask(back_, encode(Request{.verb = "hello", .version = kProtocolVersion}));
      node_.ask(encode(Request{
          .verb = "lock", .id = ++last_id_, .session = kOwnSession, .namespaces = list({"a"}), .keys = list({"k"})}));
      node_.call({.verb = "unlock", .session = kOwnSession, .target = last_id_});
    }
    while (state() == Link::State::kConnecting || state() == Link::State::kSilent) turn();
  }

  void turn() {
    node_.turn();
    for (zmq::message_t caller, empty, frame; receive_frame(socket_, caller);) {
      require(receive_frame(socket_, empty) && receive_frame(socket_, frame), "a request is one frame");
      caller_ = caller.to_string();
      send(caller_, answer(try_decode<Request>(frame.to_string_view()).value()));
    }
    worker_.progress();
    for (const auto& [channel, transfer] : std::exchange(asks_, {})) {
      for (const std::string_view part : fragments_) {
        const auto header = ucx::read_header<FragmentHeader>(part);
        if (!header) continue;
        worker_.send(channel, ucx::kFragmentMessage, FragmentHeader{header->transfer + transfer, header->position},
                     std::string(part.substr(sizeof *header)));
      }
      // Ends a transfer that would otherwise wait for more.
      worker_.send(channel, ucx::kFragmentMessage, FragmentHeader{transfer, FragmentHeader::kRefused});
    }
    // The threads of ZeroMQ and UCX have the next move.
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  std::string answer(const Request& request) {
    const bool is_hello = request.verb == "hello";
    const std::string plain = encode(Reply{});
    const std::string_view planned = is_hello ? hello_reply_ : request.verb == "lock" ? lock_reply_ : plain;
    std::optional<Reply> reply = try_decode<Reply>(planned);
    if (!reply) return std::string(planned);
    // Each hello is of a new process, so no input inherits a back-off.
    if (is_hello) reply->incarnation = ++incarnation_;
    reply->incarnation = reply->incarnation != 0 ? reply->incarnation : incarnation_;
    reply->id = request.id;
    // The node must never be sent to a port that is not the mock's.
    if (static_cast<uint16_t>(reply->ucx_port) != 0)
      reply->ucx_port = (reply->ucx_port & ~uint64_t{UINT16_MAX}) | port_;
    return encode(*reply);
  }

  void send(std::string_view caller, std::string_view frame) {
    for (const std::string_view part : {caller, std::string_view()}) send_frame(socket_, part, true);
    send_frame(socket_, frame, false);
  }

  rig::Scratch scratch_;
  std::array<char, 64> arena_{};
  ucx::Context context_{arena_, ucx::Context::Network::kIpv4, {"lo"}};
  ucx::Worker worker_{context_};
  uint16_t port_ = worker_.listen({"127.0.0.1", 0});
  zmq::socket_t socket_{shared_context(), zmq::socket_type::router};
  Node node_;
  zmq::socket_t back_;
  std::string caller_, hello_reply_;
  std::string_view lock_reply_;
  std::span<const std::string_view> fragments_;
  std::vector<std::pair<uint64_t, uint64_t>> asks_;
  uint64_t last_id_ = 0, incarnation_ = 0;
};

bool run_peer_replies(std::string_view input) {
  const std::vector<std::string_view> parts = split(input);
  // A frame that is refused ends the link, and a new one is slow to make. Only the hello gets to do that.
  if (parts.size() < 2 || !try_decode<Reply>(parts[1])) return false;
  static Pull pull;
  return pull.run(parts, input.size() % 2 == 0);
}

constexpr std::string_view kStream = "three objects, and an empty one";

std::vector<std::string> peer_reply_seeds() {
  std::vector<Extent> extents;
  uint64_t position = 0;
  for (const uint64_t size : {14, 0, 7, 10}) {
    extents.push_back({64, size, checksum(&kStream[position], size), Extent::kPresent});
    position += size;
  }
  const std::string offer = encode(Reply{.layouts = list({"bf16", ""}), .extents = pack_extents(extents), .count = 2});
  return {join({"", offer, fragment(0, kStream)}),
          join({"", offer, fragment(0, kStream.substr(0, 16)), fragment(16, kStream.substr(16))}),
          join({encode(Reply{.version = kProtocolVersion, .ucx_port = 1}), offer, fragment(0, kStream)})};
}

// With no network, and so far more often. The first part gives the sizes of the ranges, and the rest are messages.
// A first part that is longer than needed asks for a confirmation in place of checksums. A message with an odd
// transfer has places, and this function plays the card that reads them.
bool run_active_messages(std::string_view input) {
  constexpr char kUntouched = '\x5a';
  constexpr size_t kRangesMax = 8, kScale = 257, kGap = 64;
  const std::vector<std::string_view> parts = split(input);
  std::vector<ucx::Range> ranges;
  uint64_t end = kGap;
  for (const uint8_t code : parts[0].substr(0, kRangesMax)) {
    ranges.push_back({end, code < 128U ? code : (code - 128U) * kScale});
    end += extent_bytes(ranges.back().size) + kGap;
  }
  const bool has_checksums = parts[0].size() <= kRangesMax;
  std::string arena(end, kUntouched);
  ucx::Landing landing(arena, 0, ranges, has_checksums);
  for (const std::string_view message : std::span(parts).subspan(1)) {
    if (const auto places = ucx::read_header<ucx::PlacesHeader>(message); places && places->transfer % 2 != 0) {
      for (const ucx::Get& get : landing.plan(places->position, message.substr(sizeof *places))) {
        require(get.size != 0 && get.to < end && get.size <= end - get.to, "an RDMA read lands in the arena");
        std::memset(&arena[get.to], static_cast<int>(get.from % 64), get.size);
        landing.arrived(get.size);
      }
    } else if (const auto header = ucx::read_header<FragmentHeader>(message)) {
      landing.take(header->position, message.substr(sizeof *header));
    }
    if (!ucx::read_header<ucx::AskHeader>(message)) continue;
    const std::string_view data = message.substr(sizeof(ucx::AskHeader));
    if (const auto read_request = ReadRequest::unpack(data))
      require(read_request->pack() == data, "a voucher survives packing");
  }

  const bool is_done = landing.news.state == ucx::Landed::State::kDone;
  require(has_checksums ? is_done == (landing.news.checksums.size() == ranges.size()) : landing.news.checksums.empty(),
          "a read with checksums is done when every range is, and no other has any");
  for (size_t i = 0; i < ranges.size(); ++i) {
    char* const bytes = &arena[ranges[i].offset];
    require(i >= landing.news.checksums.size() || landing.news.checksums[i] == checksum(bytes, ranges[i].size),
            "a range's checksum is that of its bytes");
    std::memset(bytes, kUntouched, ranges[i].size);
  }
  require(arena == std::string(end, kUntouched), "a sender writes only inside the ranges");
  return is_done;
}

std::vector<std::string> active_message_seeds() {
  const std::string ask = bytes_of(ucx::AskHeader{512}) + ReadRequest{{9, 512}, {0, 4}}.pack();
  return {join({{14, 0, 7, 10}, fragment(0, kStream.substr(0, 16)), fragment(16, kStream.substr(16)), ask}),
          join({{1, '\x8f'}, fragment(0, std::string(3000, 'a')), fragment(3000, std::string(856, 'b'))}),
          join({{14, 0, 7, 10, 0, 0, 0, 0, 0}, fragment(0, kStream), fragment(kStream.size(), "")}),
          join({{14, 0, 7, 10}, places(0, {{640, 16}}), places(16, {{0, 3}, {64, 0}, {128, 12}})}),
          join({{14, 0, 7, 10, 0, 0, 0, 0, 0}, places(0, {{0, 31}}), fragment(31, "")})};
}

}  // namespace

constexpr Target kPeerReplies{"peer-replies", run_peer_replies, peer_reply_seeds};
constexpr Target kActiveMessages{"active-messages", run_active_messages, active_message_seeds};

}  // namespace kvside::fuzz

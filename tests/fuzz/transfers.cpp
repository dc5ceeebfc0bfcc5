// What a peer sends to a sidecar that pulls from it: its replies, and the bytes of its stream.
#include <thread>

#include "../support/bare_engine.h"
#include "base/checksum.h"
#include "node.h"
#include "rig/process.h"

namespace kvside::fuzz {
namespace {

using payload::Header;

// A node, and a mock peer that it is linked to over real ZeroMQ and a real stream on loopback.
class Pull {
 public:
  Pull() : node_(bind_and_configure()), back_(connect_to("tcp://" + node_.peers->address())) {
    node_.call({.verb = "hello", .session = kOwnSession, .version = kProtocolVersion});
  }

  // The parts are the reply to a hello or nothing, the reply to a lock, and the bytes that answer each get.
  bool run(std::span<const std::string_view> parts, bool each) {
    if (!parts[0].empty()) greet(parts[0]);
    while (state() != Link::State::kUp)
      greet(encode(Reply{.version = kProtocolVersion, .ucx_port = port_, .transport = "tcp"}));
    lock_reply_ = parts[1];
    bytes_ = parts.size() > 2 ? parts[2] : "";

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
    bytes_ = {};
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
      node_.ask(back_, encode(Request{.verb = "hello", .version = kProtocolVersion, .transport = "tcp"}));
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
    serve_stream();
    // The threads of ZeroMQ and of the engine have the next move.
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  // A get past the bytes is refused.
  void serve_stream() {
    if (Fd caller = listener_.take()) {
      stream_.emplace(std::move(caller), Connection::Security());
      inbox_.pop();
    }
    try {
      for (const Header* asked = nullptr; stream_ && stream_->open() && (asked = inbox_.header(*stream_)) != nullptr &&
                                          inbox_.data(*stream_, SIZE_MAX) != nullptr;
           inbox_.pop()) {
        if (asked->kind != Header::kGet) continue;
        const bool has_it = asked->position == 0 && asked->size <= bytes_.size();
        std::string message;
        payload::append_message(
            message,
            {has_it ? Header::kBytes : Header::kRefusal, 0, asked->size, asked->number, asked->position, asked->size},
            has_it ? bytes_.substr(0, asked->size) : "");
        iovec all{message.data(), message.size()};
        stream_->send({&all, 1});
      }
    } catch (const Error&) {
      stream_.reset();
    }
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
    // The node must never be sent to a place that is not the mock's.
    reply->ucx_port = (reply->ucx_port & ~uint64_t{UINT16_MAX}) | port_;
    reply->hosts.clear();
    return encode(*reply);
  }

  void send(std::string_view caller, std::string_view frame) {
    for (const std::string_view part : {caller, std::string_view()}) send_frame(socket_, part, true);
    send_frame(socket_, frame, false);
  }

  rig::Scratch scratch_;
  test::Listener listener_;
  uint16_t port_ = listener_.address().port();
  std::optional<Connection> stream_;
  payload::Inbox inbox_;
  zmq::socket_t socket_{shared_context(), zmq::socket_type::router};
  Node node_;
  zmq::socket_t back_;
  std::string caller_, hello_reply_;
  std::string_view lock_reply_, bytes_;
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
  Reply offer{.layouts = list({"bf16", ""}), .extents = pack_extents(extents), .count = 2};
  const std::string bare = encode(offer), bytes(kStream);
  offer.data = kStream;
  return {join({"", bare, bytes}), join({"", encode(offer)}),
          join({encode(Reply{.version = kProtocolVersion, .ucx_port = 1, .transport = "tcp"}), bare, bytes})};
}

}  // namespace

constexpr Target kPeerReplies{"peer-replies", run_peer_replies, peer_reply_seeds};

}  // namespace kvside::fuzz

#include "node.h"

#include <fcntl.h>

#include "rig/process.h"

namespace kvside::fuzz {
namespace {

Fd live_sessions(const Paths& paths) {
  Fd file = open_file(paths.lock, O_RDONLY);
  for (const uint64_t id : {kSession, kOtherSession, kOwnSession}) require(try_lock_byte(file, id), "a session lives");
  return file;
}

}  // namespace

zmq::context_t& shared_context() {
  static auto* const context = new zmq::context_t(1, 16384);
  return *context;
}

const std::string& scratch_dir() {
  static const rig::Scratch scratch;
  static const std::string dir = scratch / "kvside";
  return dir;
}

std::string new_endpoint() {
  static uint64_t count = 0;
  // Not inproc, since queues ask the kernel who calls.
  return fmt::format("ipc://@kvside-fuzz-{}-{}", getpid(), count++);
}

zmq::socket_t connect_to(const std::string& endpoint) {
  zmq::socket_t socket(shared_context(), zmq::socket_type::dealer);
  socket.set(zmq::sockopt::linger, 0);
  socket.connect(endpoint);
  return socket;
}

Config fresh_config() {
  [[maybe_unused]] static const bool is_quiet = (log_level = Level::kError, start_log(false), true);
  return {.dir = scratch_dir(), .size = kArenaBytes, .max_objects = 12, .wipe = true};
}

std::vector<Request> busy_day() {
  const auto hello = [](uint64_t session) -> Request {
    return {.verb = "hello", .session = session, .version = kProtocolVersion, .pid = 7, .name = "engine"};
  };
  const auto reserve = [](uint64_t id, std::string_view space, std::vector<kvs_bytes> keys, std::string_view parent) {
    const std::vector<uint64_t> sizes(keys.size(), 1000);
    return Request{.verb = "reserve",
                   .id = id,
                   .session = kSession,
                   .namespaces = list({space}),
                   .layouts = list({"bf16"}),
                   .keys = std::move(keys),
                   .parent = parent,
                   .sizes = sizes};
  };
  const auto commit = [](uint64_t id, size_t keys) -> Request {
    return {.verb = "commit", .session = kSession, .checksums = std::vector<uint64_t>(keys, 5), .target = id};
  };
  return {
      hello(kSession),
      hello(kOtherSession),
      reserve(1, "a", list({"k0", "k1", "k2", "k3"}), ""),
      commit(1, 4),
      reserve(2, "b", list({"k0", "k1"}), ""),
      commit(2, 2),
      {.verb = "lock", .id = 3, .session = kSession, .namespaces = list({"a", "b"}), .keys = list({"k0", "k1", "k2"})},
      {.verb = "join", .id = 1, .session = kOtherSession, .target = 3, .owner = kSession},
      reserve(4, "a", list({"k3", "k4", "k5"}), "k2"),
      {.verb = "cache",
       .id = 2,
       .session = kOtherSession,
       .name = "pool",
       .namespaces = list({"a"}),
       .layers = 2,
       .tensors = 2,
       .blocks = 3,
       .block_bytes = 250},
      {.verb = "remove", .namespaces = list({"a"}), .keys = list({"k1"})},
      {.verb = "flush", .namespaces = list({"b"})},
  };
}

Site::Site(Config settings) : config(std::move(settings)) {
  directory.open();
  cache.emplace(directory.records(), directory.index(), config.eviction, directory.arena());
  if (config.listen) place.emplace(config);
  presence = live_sessions(directory.paths());
}

Node::Node(Config settings)
    : Site(std::move(settings)),
      kvside::Node(config, read_cluster_keys(config.cluster_key), place ? &*place : nullptr, directory, *cache, nullptr,
                   nullptr, shared_context(), {endpoint, new_endpoint()}) {}

// A request that gets no reply hangs here, which libFuzzer reports.
Reply Node::ask(zmq::socket_t& socket, std::string_view frame) {
  require(send_frame(socket, "", true) && send_frame(socket, frame, false), "a request can be sent");
  while (!receive_frame(socket, reply_)) turn();
  require(reply_.empty() && receive_frame(socket, reply_) && !reply_.more(), "a reply is one frame");
  const std::optional<Reply> reply = try_decode<Reply>(reply_.to_string_view());
  require(reply.has_value(), "a reply can be decoded");
  require(reply->error.find('\n') == std::string_view::npos, "an error is one line");
  return *reply;  // NOLINT(bugprone-unchecked-optional-access)
}

Reply Node::call(const Request& request) {
  Reply reply = ask(encode(request));
  require(reply.status == KVS_OK, fmt::format("{} succeeds: {}", request.verb, reply.error));
  return reply;
}

void Node::require_whole() {
  while (jobs.size() != 0 || !verifier.is_idle()) turn();
  const Objects::Totals& totals = store.objects.totals();
  std::map<uint64_t, uint64_t> ends;
  for (Slot slot = 1; slot < store.objects.slot_count(); ++slot) {
    const ObjectRecord& object = store.objects[slot];
    if (object.state == State::kFree) continue;
    require(ends.emplace(object.offset, object.offset + extent_bytes(object.size)).second, "no extent is shared");
  }
  uint64_t last_end = 0;
  for (const auto& [start, end] : ends) require(start >= std::exchange(last_end, end), "no two extents overlap");
  require(last_end <= config.size, "every extent is inside the arena");
  require(totals.bytes_used + totals.bytes_reserved + totals.bytes_retiring + store.objects.bytes_free() == config.size,
          "the bytes add up");

  while (!store.holds.all().empty()) store.release(store.holds.all().begin()->first);
  for (Slot slot = 1; slot < store.objects.slot_count(); ++slot) {
    if (store.objects[slot].state == State::kLive) store.objects.let_go(slot);
  }
  require(totals.bytes_reserved + totals.bytes_retiring + totals.bytes_held == 0, "nothing is held without a hold");
  const std::vector<kvs_bytes> key = list({"the whole arena"});
  const Batch batch{store.namespaces.open("last", ""), key, {&config.size, 1}};
  require(store.reserve({kOwnSession, 1}, batch, 0).entries.back() != kNoSlot, "eviction can clear the whole arena");
  store.release({kOwnSession, 1});

  while (!store.namespaces.by_name().empty()) store.objects.flush(store.namespaces.by_name().begin()->second);
  while (store.objects.sweep()) continue;
  require(totals.records == 0 && store.objects.bytes_free() == config.size, "a flush frees everything");
}

}  // namespace kvside::fuzz

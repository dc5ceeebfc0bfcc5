// Replies to libkvside, from a mock sidecar. The input's first byte picks the call, and the rest is what it is told.
#include <deque>
#include <mutex>

#include "node.h"
#include "rig/client.h"

namespace kvside::fuzz {
namespace {

// Its files are real, so that the client can map them.
class MockSidecar {
 public:
  MockSidecar() {
    directory_.open();
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::rcvtimeo, 100);
    socket_.bind(directory_.paths().endpoint());
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) serve();
    });
  }

  [[nodiscard]] const std::string& dir() const { return config_.dir; }
  // The answers to the next requests. After them every answer is a plain success.
  void plan(std::deque<Reply> replies) {
    const std::scoped_lock guard(mutex_);
    replies_ = std::move(replies);
  }

 private:
  void serve() {
    zmq::message_t frame;
    if (!receive_frame(socket_, frame, zmq::recv_flags::none)) return;
    while (frame.more()) {
      send_frame(socket_, frame.to_string_view(), true);
      receive_frame(socket_, frame);
    }
    Request request;
    decode(frame.to_string_view(), request);
    const std::scoped_lock guard(mutex_);
    Reply reply{.namespace_ids = std::vector<uint64_t>(request.namespaces.size())};
    if (!replies_.empty() && request.verb != "hello" && request.verb != "ping") {
      reply = replies_.front();
      replies_.pop_front();
    }
    // With others, the client would only wait for its deadline.
    reply.id = request.id;
    reply.arena_id = directory_.records().arena_id();
    if (reply.arena_bytes == 0) reply.arena_bytes = kArenaBytes;
    send_frame(socket_, encode(reply), false);
  }

  rig::Scratch scratch_;
  Config config_{.dir = scratch_ / "kvside", .size = kArenaBytes, .max_objects = 1};
  CacheDir directory_{config_, [] {}};
  zmq::socket_t socket_{shared_context(), zmq::socket_type::router};
  std::mutex mutex_;
  std::deque<Reply> replies_;
  std::jthread thread_;
};

// Each call touches every byte that the library hands out.
struct Calls {
  bool lock(uint32_t flags) const {
    const std::array spaces{client.space(), client.space()};
    const kvs_query query{sizeof query, flags, spaces.data(), spaces.size(), keys.data(), keys.size()};
    kvs_id lease = 0;
    return kvs_lock(client.get(), &query, &lease) == KVS_OK && read(lease);
  }
  bool lock_prefix() const { return lock(0); }
  bool lock_each() const { return lock(KVS_QUERY_EACH); }

  bool join() const {
    kvs_id lease = 0;
    return kvs_join(client.get(), {1, 1}, &lease) == KVS_OK && read(lease);
  }

  bool read(kvs_id id) const {
    const rig::Lease lease(client.get(), id);
    const kvs_lock_result result = lease.result();
    require(result.hits <= result.key_count && result.peer_hits <= result.hits, "a result's counts agree");
    for (const kvs_object& object : std::span(result.objects, result.key_count * result.space_count)) {
      if (object.data != nullptr) kvs_checksum(object.data, object.size);
    }
    const size_t first = 0;
    return result.hits != 0 && kvs_unlock_keys(client.get(), id, &first, 1) == KVS_OK;
  }

  bool put() const {
    const kvs_batch batch = client.batch(keys);
    std::vector<kvs_status> statuses(keys.size());
    if (kvs_put(client.get(), &batch, keys.data(), statuses.data()) != KVS_OK) return false;
    return std::ranges::all_of(statuses, [](kvs_status status) { return status <= KVS_EXISTS; });
  }

  bool transfer() const {
    const kvs_side from{.struct_size = sizeof from, .id = 1}, to{.struct_size = sizeof to, .id = 2};
    kvs_id task = 0;
    if (kvs_transfer(client.get(), &from, &to, nullptr, &task) != KVS_OK) return false;
    kvs_task_result result{.struct_size = sizeof result};
    require(kvs_progress(client.get(), task, KVS_ALL, UINT32_MAX, &result) == KVS_OK, "a task ends");
    require(result.status != KVS_RUNNING && result.final_count == result.item_count, "at its end all is final");
    kvs_checksum(result.statuses, result.item_count * sizeof *result.statuses);
    return kvs_finish(client.get(), task) == KVS_OK;
  }

  bool lookup() const {
    const kvs_query query = client.query(keys, KVS_QUERY_EACH);
    std::vector<uint8_t> found(keys.size());
    size_t hits = 0;
    const kvs_status status = kvs_lookup(client.get(), &query, &hits, found.data());
    require(hits <= keys.size(), "a lookup hits no more keys than it names");
    return status == KVS_OK;
  }

  bool list_all() const {
    const auto visit = [](void* /*context*/, kvs_bytes key, size_t /*size*/, uint32_t /*checksum*/) {
      kvs_checksum(key.data, key.size);
      return 0;
    };
    return kvs_list(client.get(), client.space(), visit, nullptr) == KVS_OK;
  }

  bool report() const {
    char* json = nullptr;
    const kvs_status status = kvs_report(client.get(), "stats", &json);
    kvs_free(json);
    return status == KVS_OK;
  }

  rig::Client client;
  std::vector<kvs_bytes> keys = list({"k0", "k1", "k2"});
};

constexpr std::array kCalls{&Calls::lock_prefix, &Calls::lock_each, &Calls::join,   &Calls::put,
                            &Calls::lookup,      &Calls::list_all,  &Calls::report, &Calls::transfer};

bool run_replies(std::string_view input) {
  if (input.empty()) return false;
  std::deque<Reply> replies;
  for (const std::string_view frame : split(input.substr(1))) {
    if (std::optional<Reply> reply = try_decode<Reply>(frame)) replies.push_back(std::move(*reply));
  }
  if (replies.empty()) return false;
  static MockSidecar sidecar;
  static const Calls calls{rig::Client(sidecar.dir(), 600'000)};
  sidecar.plan(std::move(replies));
  const bool is_valid = (calls.*kCalls[static_cast<uint8_t>(input[0]) % kCalls.size()])();
  sidecar.plan({});
  require(kvs_ping(calls.client.get()) == KVS_OK, "a client outlives any reply");
  return is_valid;
}

std::vector<std::string> reply_seeds() {
  constexpr Extent kLocal{64, 100, 5, Extent::kPresent}, kFar{4096, 12288, 6, Extent::kPresent | Extent::kPulled};
  static constexpr std::array kHits{kLocal, kLocal, kLocal, kFar, Extent{}, kFar};
  static constexpr std::array kSlots{kLocal, Extent{0, 2, 0, Extent::kWritable}, Extent{192, 2, 0, Extent::kWritable}};
  const std::string_view hits = pack_extents(kHits);
  const std::vector<std::pair<char, std::vector<Reply>>> talks{
      {0, {{.extents = hits, .count = 3, .ranks = 2}}},
      {0,
       {{.status = KVS_RUNNING, .extents = hits.substr(0, 2 * sizeof(Extent)), .count = 1, .ranks = 2},
        {.incarnation = 2, .extents = hits, .count = 3, .ranks = 2, .shortfall = KVS_TIMEOUT}}},
      {1, {{.arena_bytes = kArenaBytes, .extents = hits, .count = 3, .ranks = 2, .each = true}}},
      {2, {{.extents = hits, .count = 6, .ranks = 1}, {.status = KVS_NOT_FOUND, .error = "there is no lease"}}},
      {3, {{.status = KVS_NO_SESSION}, {.extents = pack_extents(kSlots)}, {.statuses = {KVS_OK, KVS_EXISTS, KVS_OK}}}},
      {4, {{.namespace_ids = {4097}, .count = 3, .found = "\1\1\1"}}},
      {5, {{.extents = hits, .keys = list({"k0", "k1"}), .next = 4096}, {.keys = list({"k2"})}}},
      {6, {{.json = R"({"objects":1})"}}},
      {7,
       {{.status = KVS_RUNNING, .count = 1, .statuses = {KVS_OK}, .items = 2},
        {.count = 2, .statuses = {KVS_OK}, .items = 2}}},
  };
  std::vector<std::string> seeds;
  for (const auto& [call, replies] : talks) seeds.push_back(call + join_encoded(replies));
  return seeds;
}

}  // namespace

constexpr Target kReplies{"replies", run_replies, reply_seeds};

}  // namespace kvside::fuzz

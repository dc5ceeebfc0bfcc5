// Plays a trace against sidecars as an engine would: lock the prefix, read it, unlock, store the rest.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "base/error.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"
#include "kvctl/progress.h"
#include "kvctl/replay/blocks.h"
#include "kvctl/replay/trace_file.h"

namespace kvctl {
namespace {

class Replay {
 public:
  explicit Replay(size_t block_bytes) : block_bytes_(block_bytes) {}

  void serve(const Connection& node, std::span<const uint64_t> ids) {
    ++requests_;
    blocks_ += ids.size();
    if (ids.empty()) return;
    std::vector<std::string> names;
    for (const uint64_t id : ids) names.push_back(block_key(id, block_bytes_));
    const std::vector<kvs_bytes> keys = as_bytes(names);

    const size_t hits = read_prefix(node, ids, keys);
    if (hits == ids.size()) return;
    kvs_batch batch = node.batch(std::span(keys).subspan(hits), hits > 0 ? keys[hits - 1] : kvs_bytes{});
    batch.flags |= KVS_BATCH_OPTIONAL;
    store(node, ids.subspan(hits), batch);
  }

  [[nodiscard]] uint64_t corrupt_blocks() const { return corrupt_blocks_; }

  [[nodiscard]] Record summary(double seconds) const {
    const uint64_t bytes_read = hit_blocks_ * block_bytes_;
    const uint64_t bytes_stored = stored_blocks_ * block_bytes_;
    return {{"requests", requests_},
            {"blocks", blocks_},
            {"hit_blocks", hit_blocks_},
            {"recomputed_blocks", blocks_ - hit_blocks_},
            {"local_hit_blocks", hit_blocks_ - peer_hit_blocks_ - disk_hit_blocks_ - object_store_hit_blocks_},
            {"disk_hit_blocks", disk_hit_blocks_},
            {"peer_hit_blocks", peer_hit_blocks_},
            {"object_store_hit_blocks", object_store_hit_blocks_},
            {"corrupt_blocks", corrupt_blocks_},
            {"stored_blocks", stored_blocks_},
            {"declined_blocks", declined_blocks_},
            {"no_room_blocks", no_room_blocks_},
            {"hit_ratio", blocks_ == 0 ? 0 : static_cast<double>(hit_blocks_) / static_cast<double>(blocks_)},
            {"bytes_read", bytes_read},
            {"bytes_stored", bytes_stored},
            {"seconds", seconds},
            {"gb_per_second", seconds == 0 ? 0 : static_cast<double>(bytes_read + bytes_stored) / 1e9 / seconds}};
  }

 private:
  size_t read_prefix(const Connection& node, std::span<const uint64_t> ids, std::span<const kvs_bytes> keys) {
    const Lease lease(node, keys, 0, 0);
    const kvs_lock_result result = lease.wait();
    for (size_t i = 0; i < result.hits; ++i) {
      object_store_hit_blocks_ += result.objects[i].flags == KVS_OBJECT_FROM_OBJECT_STORE ? 1 : 0;
      const std::span block(static_cast<const std::byte*>(result.objects[i].data), result.objects[i].size);
      if (block.size() == block_bytes_ && block_matches(ids[i], block)) continue;
      ++corrupt_blocks_;
      kvs_verify(node.client(), &result.objects[i], 1, nullptr);
    }
    hit_blocks_ += result.hits;
    peer_hit_blocks_ += result.peer_hits;
    disk_hit_blocks_ += result.disk_hits;
    return result.hits;
  }

  // A full arena, or a flush in the meantime, costs an engine no more than these blocks, so the replay goes on too.
  void store(const Connection& node, std::span<const uint64_t> ids, const kvs_batch& batch) {
    const std::vector<size_t> sizes(ids.size(), block_bytes_);
    std::vector<kvs_slot> slots(ids.size());
    kvs_id reservation = 0;
    const kvs_status reserved = kvs_reserve(node.client(), &batch, sizes.data(), slots.data(), &reservation);
    if (reserved == KVS_NO_ROOM) {
      no_room_blocks_ += ids.size();
      return;
    }
    check(reserved);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (slots[i].status == KVS_OK) fill_block(ids[i], {static_cast<std::byte*>(slots[i].data), block_bytes_});
    }

    std::vector<kvs_status> outcomes(ids.size());
    const kvs_status committed = kvs_commit(node.client(), reservation, outcomes.data());
    if (committed == KVS_STALE) return;
    check(committed);
    stored_blocks_ += std::ranges::count(outcomes, KVS_OK);
    declined_blocks_ += std::ranges::count(outcomes, KVS_DECLINED);
    no_room_blocks_ += std::ranges::count(outcomes, KVS_NO_ROOM);
  }

  size_t block_bytes_;
  uint64_t requests_ = 0;
  uint64_t blocks_ = 0;
  uint64_t hit_blocks_ = 0;
  uint64_t peer_hit_blocks_ = 0;
  uint64_t disk_hit_blocks_ = 0;
  uint64_t object_store_hit_blocks_ = 0;
  uint64_t corrupt_blocks_ = 0;
  uint64_t stored_blocks_ = 0;
  uint64_t declined_blocks_ = 0;
  uint64_t no_room_blocks_ = 0;
};

std::vector<Connection> connect_nodes(const Arguments& arguments) {
  std::vector<Connection> nodes;
  Endpoint endpoint = arguments.endpoint;
  for (const std::string& dir : arguments.nodes) {
    endpoint.dir = dir;
    nodes.emplace_back(endpoint);
  }
  if (nodes.empty()) nodes.emplace_back(endpoint);
  for (const Connection& node : nodes) {
    if (const uint64_t capacity = stat_of(node, "bytes_capacity"); arguments.block_bytes > capacity) {
      throw kvside::Error(KVS_NO_ROOM, "no room: a block of {} is larger than a whole arena of {}; lower --block-size",
                          kvside::format_size(arguments.block_bytes), kvside::format_size(capacity));
    }
  }
  return nodes;
}

}  // namespace

int run_replay(const Arguments& arguments) {
  if (arguments.curve) return run_curve(arguments);
  if (arguments.block_bytes == 0) throw kvside::Error(KVS_INVALID, "replay needs --block-size SIZE, such as 4KiB");
  std::vector<size_t> sessions;
  const Trace trace = read_trace(arguments.operands[0], arguments.route == "session" ? &sessions : nullptr);
  const std::vector<Connection> nodes = connect_nodes(arguments);

  Replay replay(arguments.block_bytes);
  const auto start = std::chrono::steady_clock::now();
  {
    Progress progress("replay", trace.size());
    for (size_t i = 0; i < trace.size(); ++i) {
      replay.serve(nodes[(sessions.empty() ? i : sessions[i]) % nodes.size()], trace[i]);
      progress.advance(1);
    }
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  print_record(arguments.style, replay.summary(elapsed.count()));
  if (replay.corrupt_blocks() == 0) return kExitDone;
  print_error(fmt::format("found {}: the bytes differ from what a replay stores under the key",
                          count_of(replay.corrupt_blocks(), "corrupt block")));
  return kExitMiss;
}

int run_trace(const Arguments& arguments) {
  write_trace(generate_workload(arguments.workload, arguments.requests, arguments.seed), std::cout);
  return kExitDone;
}

}  // namespace kvctl

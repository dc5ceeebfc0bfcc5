// The row that shows the longest turn of the request loop while a long prompt is stored, pulled, hit and released.
#include <nlohmann/json.hpp>

#include "bench/chains.h"

namespace kvside::bench {
namespace {

// 16 tokens a key.
constexpr size_t kRanks = 8, kLongKeys = 512 * kKiB / 16, kShortKeys = 8 * kKiB / 16, kBlockBytes = 256;
constexpr size_t kPrompts = 5;

double longest_turn_ms(const rig::Client& client) {
  return nlohmann::json::parse(client.report("latencies")).at("longest_turn_us").get<double>() / 1e3;
}

void lock_prompt(const rig::Client& client, const kvs_query& query, std::string_view bytes, size_t peer_hits) {
  kvs_id id = 0;
  rig::check(kvs_lock(client.get(), &query, &id));
  const rig::Lease lease(client.get(), id);
  const kvs_lock_result result = lease.result();
  if (result.hits != query.key_count || result.peer_hits != peer_hits)
    throw Error(KVS_NOT_FOUND, "{} of {} keys hit, {} at the peer", result.hits, query.key_count, result.peer_hits);
  for (size_t entry = 0; entry < result.hits * kRanks; ++entry) {
    const kvs_object& object = result.objects[entry];
    if (as_view({object.data, object.size}) != bytes.substr(entry / kRanks * kBlockBytes, kBlockBytes))
      throw Error(KVS_CORRUPT, "object {} has the wrong bytes", entry);
  }
}

// With new sidecars, since each reports its longest turn since its start. Returns the reader's and the owner's.
std::array<double, 2> turns_for(size_t keys) {
  const rig::Port owner_port, reader_port;
  const auto flags = [](const rig::Port& own, const std::vector<const rig::Port*>& peers) {
    rig::Words words = rig::peer_flags(std::to_string(kLongKeys * kRanks * kBlockBytes), own, peers);
    words.insert(words.end(), {"--max-objects", std::to_string(kLongKeys * kRanks)});
    return words;
  };
  const rig::Sidecar owner(flags(owner_port, {})), reader(flags(reader_port, {&owner_port}));
  const Chain chain(0, keys);
  const std::string bytes = rig::pattern("prompt", keys * kBlockBytes);
  rig::Client writer(owner.dir());
  const rig::Ranks ranks(reader.dir(), kRanks);
  for (const std::string& name : rig::numbered("rank", kRanks)) {
    rig::check(writer.use(name));
    chain.put(writer, bytes.data(), kBlockBytes);
  }
  const kvs_query query = ranks.query(chain.keys());
  lock_prompt(ranks[0], query, bytes, keys);
  lock_prompt(ranks[0], query, bytes, 0);
  if (!rig::eventually([&] { return ranks[0].stat("bytes_held") == 0; }))
    throw Error(KVS_TIMEOUT, "the prompt is still held");
  return {longest_turn_ms(ranks[0]), longest_turn_ms(writer)};
}

}  // namespace

// The claim is that no turn is long, so these are the worst of the rounds and not the medians.
Figures measure_long_prompt() {
  Figures figures{{"turn_reader", "ms", 0, 0, "a prompt of 8k tokens"},
                  {"turn_owner", "ms", 0, 0, "a prompt of 8k tokens"}};
  for (size_t prompt = 0; prompt < kPrompts; ++prompt) {
    const std::array ours = turns_for(kLongKeys), floor = turns_for(kShortKeys);
    for (size_t side = 0; side < figures.size(); ++side) {
      figures[side].ours = std::max(figures[side].ours, ours.at(side));
      figures[side].floor = std::max(figures[side].floor, floor.at(side));
    }
  }
  return figures;
}

}  // namespace kvside::bench

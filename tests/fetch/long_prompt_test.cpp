// Prompts that a fetch takes in several windows, from real peers and disks.
#include <nlohmann/json.hpp>

#include "rig/transfer.h"
#include "sidecar/store/holds.h"
#include "support/disk_node.h"
#include "support/queue_rows.h"

namespace kvside::test::long_prompt {
namespace {

constexpr size_t kWindow = kChangesPerSlice, kObjectBytes = 256;

Words roomy(Words flags) {
  flags.insert(flags.end(), {"--max-objects", "100000"});
  return flags;
}

// A client with a namespace for each rank.
class Ranks {
 public:
  Ranks(const Sidecar& sidecar, const std::string& model, size_t count) {
    for (const std::string& name : numbered(model + "/", count)) {
      check(clients_.emplace_back(sidecar.dir()).use(name));
      spaces_.push_back(clients_.back().space());
    }
  }

  const Client& operator[](size_t rank) const { return clients_[rank]; }
  [[nodiscard]] Lease lock(const Words& keys, uint32_t flags = 0) const {
    const auto borrowed = views(keys);
    kvs_query query = clients_.front().query(borrowed, flags, 60'000);
    query.spaces = spaces_.data();
    query.space_count = spaces_.size();
    kvs_id id = 0;
    check(kvs_lock(clients_.front().get(), &query, &id));
    return {clients_.front().get(), id};
  }

 private:
  std::vector<Client> clients_;
  std::vector<kvs_namespace*> spaces_;
};

// Runs of keys lie in the arena, on the disk or at one of two peers, or nowhere. The lease must be what a plain count
// over those places gives.
TEST(LongPrompt, ALockGetsWhatItsSourcesHaveBetweenThem) {
  constexpr size_t kModels = 12, kPlaces = 4, kDisk = 0, kArena = 1;
  const std::array<Port, 3> ports;
  const Sidecar left(roomy(patient_peer_flags("32MiB", ports[0], {})));
  const Sidecar right(roomy(patient_peer_flags("32MiB", ports[1], {})));
  DiskNode reader(roomy(patient_peer_flags("32MiB", ports[2], {ports.data(), &ports[1]})), "1GiB");
  const std::array<const Sidecar*, kPlaces> sidecars{&reader, &reader, &left, &right};

  struct Model {
    std::string name;
    size_t ranks;
    Words keys;
    std::vector<unsigned> places;  // For each entry, a bit for each place that has it.
  };
  std::vector<Model> models;
  std::mt19937_64 random(1);
  for (const std::string& name : numbered("model", kModels)) {
    const size_t ranks = 1 + random() % 3;
    Model& model = models.emplace_back(Model{name, ranks, numbered("k", (kWindow + random() % (5 * kWindow)) / ranks)});
    model.places.resize(model.keys.size() * ranks);
    for (size_t rank = 0; rank < ranks; ++rank) {
      for (size_t key = 0; key < model.keys.size();) {
        const unsigned places = random() % 12 == 0 ? 0 : 1 + random() % ((1U << kPlaces) - 1);
        const size_t end = std::min(model.keys.size(), key + 1 + random() % (random() % 2 == 0 ? 8 : kWindow));
        for (; key < end; ++key) model.places[key * ranks + rank] = places;
      }
    }
  }
  for (size_t place = 0; place < kPlaces; ++place) {
    for (const Model& model : models) {
      const Ranks ranks(*sidecars.at(place), model.name, model.ranks);
      for (size_t rank = 0; rank < model.ranks; ++rank) {
        Words keys;
        for (size_t key = 0; key < model.keys.size(); ++key) {
          if ((model.places[key * model.ranks + rank] >> place & 1U) != 0) keys.push_back(model.keys[key]);
        }
        ranks[rank].store(keys, kObjectBytes, "", KVS_BATCH_UNCHAINED);
      }
    }
    if (place == kDisk) reader.reboot();
  }

  for (const Model& model : models) {
    SCOPED_TRACE(model.name);
    const bool each = random() % 2 == 0;
    const Ranks ranks(reader, model.name, model.ranks);
    const Lease lease = ranks.lock(model.keys, each ? KVS_QUERY_EACH : 0);
    const kvs_lock_result result = lease.result();
    size_t hits = 0, peer_hits = 0, disk_hits = 0;
    for (size_t key = 0; key < model.keys.size(); ++key) {
      const auto places = std::span(model.places).subspan(key * model.ranks, model.ranks);
      const auto all_in = [&](unsigned some) {
        return std::ranges::all_of(places, [&](unsigned one) { return (one & some) != 0; });
      };
      if (!all_in(UINT_MAX) && !each) break;
      for (size_t rank = 0; rank < model.ranks; ++rank) {
        ASSERT_EQ(lease.bytes(key * model.ranks + rank),
                  places[rank] != 0 ? std::optional(pattern(model.keys[key], kObjectBytes)) : std::nullopt)
            << key;
      }
      if (!all_in(UINT_MAX)) continue;
      ++hits;
      if (!all_in(1U << kArena)) ++(all_in(1U << kArena | 1U << kDisk) ? disk_hits : peer_hits);
    }
    EXPECT_EQ(result.hits, hits);
    EXPECT_EQ(result.peer_hits, peer_hits);
    EXPECT_EQ(result.disk_hits, disk_hits);
    EXPECT_EQ(result.shortfall, KVS_OK);
    DiskNode::await_writes(ranks[0]);
    if (!each) {
      EXPECT_EQ(ranks[0].stat("bytes_held"), hits * model.ranks * kObjectBytes);
    }
  }
  for (const Sidecar* sidecar : sidecars) EXPECT_TRUE(settles(*sidecar));
}

class LongPromptAtAPeer : public testing::TestWithParam<uint32_t> {
 protected:
  const Words keys_ = numbered("k", 8 * kWindow);
  Port far_port_, near_port_;
};
INSTANTIATE_TEST_SUITE_P(Lock, LongPromptAtAPeer, testing::Values(0, KVS_QUERY_EACH),
                         [](const auto& info) { return info.param != 0 ? "Each" : "Prefix"; });

TEST_P(LongPromptAtAPeer, IsAskedForAWindowAtATimeAndPulledOnceForTwoLocks) {
  const Sidecar far(roomy(patient_peer_flags("8MiB", far_port_, {})));
  const Sidecar near(roomy(patient_peer_flags("8MiB", near_port_, {&far_port_})));
  const Client there(far.dir()), here(near.dir());
  there.store(keys_, kObjectBytes);
  EXPECT_TRUE(holds_patterns(here.lock(keys_, GetParam()), keys_, kObjectBytes));
  EXPECT_EQ(here.stat("peers_asked"), keys_.size() / kWindow);
  EXPECT_EQ(here.stat("keys_pulled"), keys_.size());

  here.flush();
  far.process().freeze();
  const Lease first = here.lock(keys_, GetParam()), second = here.lock(keys_, GetParam());
  far.process().thaw();
  for (const Lease* lease : {&first, &second}) EXPECT_TRUE(holds_patterns(*lease, keys_, kObjectBytes));
  EXPECT_EQ(there.stat("bytes_served"), 2 * keys_.size() * kObjectBytes);
  EXPECT_TRUE(settles(far));
}

TEST_P(LongPromptAtAPeer, ComesWholeWhenAReplicaDiesHalfWay) {
  const Port spare_port;
  Faults faults;
  const Sidecar far(roomy(patient_peer_flags("8MiB", far_port_, {})), Sidecar::Start::kNow, faults.command());
  const Sidecar spare(roomy(patient_peer_flags("8MiB", spare_port, {})));
  const Sidecar near(roomy(patient_peer_flags("8MiB", near_port_, {&far_port_, &spare_port})));
  const Client here(near.dir());
  // The spare lacks the first key, so the lock has to wait for the other's offer.
  Client(far.dir()).store(keys_, kObjectBytes);
  Client(spare.dir()).store({keys_.begin() + 1, keys_.end()}, kObjectBytes);
  faults.arm("peer.lock", Fault::kCrash, 5);
  const Lease lease = here.lock(keys_, GetParam());
  EXPECT_TRUE(holds_patterns(lease, keys_, kObjectBytes));
  EXPECT_EQ(lease.result().shortfall, KVS_OK);
  EXPECT_TRUE(faults.await("peer.lock"));
  EXPECT_TRUE(settles(spare));
}

TEST_P(LongPromptAtAPeer, ComesWholeThroughALimitThatFitsOneWindow) {
  Words flags = roomy(patient_peer_flags("8MiB", far_port_, {}));
  flags.push_back("--peer-limit=" + std::to_string(kWindow * kObjectBytes));
  const Sidecar far(flags);
  const Sidecar near(roomy(patient_peer_flags("8MiB", near_port_, {&far_port_})));
  Client(far.dir()).store(keys_, kObjectBytes);
  const Client here(near.dir());
  EXPECT_TRUE(holds_patterns(here.lock(keys_, GetParam()), keys_, kObjectBytes));
  EXPECT_TRUE(settles(far));
}

TEST_P(LongPromptAtAPeer, ComesWholeFromADiskBehindAnArenaThatFitsNoWindow) {
  DiskNode far(roomy(patient_peer_flags("8MiB", far_port_, {})));
  DiskNode::store(Client(far.dir()), keys_, kObjectBytes);
  std::ranges::replace(far.flags, std::string("8MiB"), std::to_string(kWindow * kObjectBytes * 3 / 4));
  far.reboot();
  const Sidecar near(roomy(patient_peer_flags("8MiB", near_port_, {&far_port_})));
  const Client here(near.dir());
  EXPECT_TRUE(holds_patterns(here.lock(keys_, GetParam()), keys_, kObjectBytes));
  EXPECT_TRUE(settles(far));
}

TEST_P(LongPromptAtAPeer, EndsWithAShortfallWhereTheArenaIsFull) {
  constexpr size_t kFitting = 5 * kWindow / 2;
  const Sidecar far(roomy(patient_peer_flags("8MiB", far_port_, {})));
  const Sidecar near(roomy(patient_peer_flags(std::to_string(kFitting * kObjectBytes), near_port_, {&far_port_})));
  Client(far.dir()).store(keys_, kObjectBytes);
  const Client here(near.dir());
  {
    const Lease lease = here.lock(keys_, GetParam());
    EXPECT_TRUE(holds_patterns(lease, numbered("k", kFitting), kObjectBytes));
    EXPECT_EQ(lease.result().shortfall, KVS_NO_ROOM);
    EXPECT_EQ(here.stat("shortfalls"), 1);
  }
  for (const Sidecar* sidecar : {&near, &far}) EXPECT_TRUE(settles(*sidecar));
}

TEST(LongPrompt, APrefixPastTheLimitOfOneLockIsCutWithAShortfall) {
  constexpr size_t kRanks = 8, kFitting = keys_max(kRanks);
  const Port far_port, near_port;
  const Sidecar far(roomy(patient_peer_flags("16MiB", far_port, {})));
  const Sidecar near(roomy(patient_peer_flags("16MiB", near_port, {&far_port})));
  const Client there(far.dir()), here(near.dir());
  const Words keys = numbered("k", 2 * kFitting);
  there.store({keys.begin(), keys.begin() + kFitting + 5}, 1);
  const auto borrowed = views(keys);
  const auto query_of = [&](const std::vector<kvs_namespace*>& spaces) {
    return kvs_query{sizeof(kvs_query), 0, spaces.data(), spaces.size(), borrowed.data(), borrowed.size(), 120'000};
  };
  const std::vector near_spaces(kRanks, here.space()), far_spaces(kRanks, there.space());
  const auto lock = [&](const Client& client, const kvs_query& query) {
    kvs_id id = 0;
    check(kvs_lock(client.get(), &query, &id));
    const kvs_lock_result result = Lease(client.get(), id).result();
    return std::pair(result.hits, result.shortfall);
  };
  size_t hits = 0;
  const kvs_query at_far = query_of(far_spaces);
  check(kvs_lookup(there.get(), &at_far, &hits, nullptr));
  EXPECT_EQ(hits, kFitting + 5);
  EXPECT_EQ(lock(there, at_far), std::pair(kFitting, KVS_LIMIT));
  EXPECT_EQ(lock(here, query_of(near_spaces)), std::pair(kFitting, KVS_LIMIT));
  for (const Client* client : {&here, &there}) EXPECT_EQ(client->stat("shortfalls"), 1);

  // A prefix that ends by itself has no shortfall.
  there.remove({keys[7]});
  EXPECT_EQ(lock(there, at_far), std::pair(size_t{7}, KVS_OK));
}

TEST(LongPrompt, APushOfManySlicesMovesOnlyWhatTheReceiverLacks) {
  const Words keys = numbered("k", 3 * kEntriesPerSlice);
  for (const uint32_t flags : {0U, KVS_QUERY_EACH}) {
    const Port from_port, to_port;
    const Sidecar from(roomy(patient_peer_flags("16MiB", from_port, {})));
    const Sidecar to(roomy(patient_peer_flags("16MiB", to_port, {})));
    const Client sender(from.dir()), receiver(to.dir());
    sender.store(keys, kObjectBytes);
    receiver.store(keys, kObjectBytes);
    const Words lacking{keys[kEntriesPerSlice + 1], keys.back()};
    ASSERT_EQ(receiver.remove(lacking), 2);
    EXPECT_EQ(rig::Task::push(sender, sender.query(views(keys), flags, 60'000), to_port.address()).wait().status,
              KVS_OK);
    EXPECT_EQ(sender.stat("bytes_served"), 2 * kObjectBytes);
    EXPECT_TRUE(holds_patterns(receiver.lock(keys), keys, kObjectBytes));
    EXPECT_TRUE(settles(from) && settles(to));
  }
}

}  // namespace
}  // namespace kvside::test::long_prompt

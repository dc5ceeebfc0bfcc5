// Random transfers against a reference that lists the address of every unit. Whole arenas are compared.
#include <numeric>
#include <random>

#include "support/transfer_pair.h"

namespace kvside::test {
namespace {

// All sizes are in units, of a size that each case picks.
struct Stream {
  size_t unit, layers, tensors;
  std::vector<size_t> parts;  // What each piece has in one tensor of one layer.
};

class TransferDice {
 public:
  explicit TransferDice(uint64_t seed) : engine_(seed) {}
  size_t below(size_t limit) { return engine_() % limit; }
  Blocks distinct(size_t count, size_t limit) {
    Blocks all(limit);
    std::iota(all.begin(), all.end(), 0);
    // Runs of neighbours must come up too, since those are merged.
    if (below(3) != 0) std::ranges::shuffle(all, engine_);
    return {all.begin(), all.begin() + static_cast<ptrdiff_t>(count)};
  }
  // A slice with this many units in all.
  kvs_slice slice(size_t units) {
    size_t count = 1 + below(4);
    while (units % count != 0) --count;
    return {below(3), units / count, count, units / count + below(3)};
  }

 private:
  std::mt19937_64 engine_;
};

// Some memory on one node, and a random way to name a stream of it.
class RandomSide {
 public:
  RandomSide(TransferDice& dice, const TransferNode& node, const std::string& name, const Stream& stream, bool is_cache,
             bool is_source)
      : client_(node.client), stream_(stream), splits_(is_cache ? 1 : stream.layers * stream.tensors) {
    const size_t pieces = stream.parts.size(), places = pieces + dice.below(4);
    const bool is_even = std::ranges::count(stream.parts, stream.parts[0]) == pieces;
    const size_t slices = is_even ? std::array<size_t, 3>{0, 1, pieces}[dice.below(3)] : pieces;
    size_t room = stream.parts[0] * splits_;
    for (size_t i = 0; i < slices; ++i) {
      const kvs_slice slice = part.slices.emplace_back(dice.slice(stream.parts[i] * splits_));
      room = std::max(room, slice.offset + (slice.count - 1) * slice.stride + slice.size + dice.below(2));
      part.slices.back() = {slice.offset * stream.unit, slice.size * stream.unit, slice.count,
                            slice.stride * stream.unit};
    }
    part.blocks = dice.distinct(pieces, places);
    if (is_source && dice.below(4) == 0) part.blocks.back() = part.blocks.front();
    piece_bytes_ = room * stream.unit;
    is_cache ? make_cache(dice, name, places) : make_objects(name, places, is_source);
  }
  RandomSide(const RandomSide&) = delete;
  RandomSide& operator=(const RandomSide&) = delete;
  ~RandomSide() {
    if (!cache_ && !lease_) kvs_abort(client_.get(), part.id);
  }

  // Where each unit of the stream is in the arena.
  [[nodiscard]] std::vector<size_t> offsets() const {
    std::vector<size_t> all;
    for (size_t layer = 0; layer < stream_.layers; ++layer) {
      for (size_t tensor = 0; tensor < stream_.tensors; ++tensor) {
        for (size_t piece = 0; piece < part.blocks.size(); ++piece) {
          const std::vector<size_t> inside = offsets_in_piece(piece);
          const size_t start =
              cache_ ? starts_[0] + cache_->layout.offset(part.first_layer + layer, tensor, part.blocks[piece])
                     : starts_[part.blocks[piece]];
          const size_t skipped = cache_ ? 0 : (layer * stream_.tensors + tensor) * stream_.parts[piece];
          for (size_t unit = 0; unit < stream_.parts[piece]; ++unit) all.push_back(start + inside.at(skipped + unit));
        }
      }
    }
    return all;
  }

  // The same source, as another session names it.
  [[nodiscard]] Part published(const std::string& peer) const {
    Part named = part;
    named.peer = peer;
    named.id = 0;
    named.keys = keys_;
    named.cache = name_;
    return named;
  }

  Part part;

 private:
  void make_cache(TransferDice& dice, const std::string& name, size_t blocks) {
    part.first_layer = dice.below(2);
    const size_t layers_after = dice.below(2);
    part.layer_count = layers_after != 0 || dice.below(2) == 0 ? stream_.layers : 0;
    cache_.emplace(client_, name_ = name,
                   Layout{static_cast<uint32_t>(part.first_layer + stream_.layers + layers_after),
                          static_cast<uint32_t>(stream_.tensors), blocks, piece_bytes_});
    cache_->fill(name);
    part.id = cache_->id;
    note_start(cache_->data, true);
  }

  void make_objects(const std::string& name, size_t count, bool is_source) {
    const Words keys = numbered(name + "/", count);
    if (is_source) {
      client_.store(keys_ = keys, piece_bytes_);
      part.id = lease_.emplace(client_.lock(keys, KVS_QUERY_LOCAL)).id();
      for (size_t i = 0; i < count; ++i) note_start(lease_->result().objects[i].data, false);
    } else {
      const rig::Reservation made = client_.reserve(keys, piece_bytes_);
      check(made.status);
      part.id = made.id;
      for (const kvs_slot& slot : made.slots) note_start(slot.data, true);
    }
  }

  void note_start(const void* data, bool is_writable) {
    const kvs_mapping* arena = nullptr;
    check(kvs_hold_mapping(client_.get(), part.id, &arena));
    starts_.push_back(static_cast<const char*>(data) -
                      static_cast<const char*>(is_writable ? arena->writable : arena->readable));
    kvs_release_mapping(arena);
  }

  [[nodiscard]] std::vector<size_t> offsets_in_piece(size_t piece) const {
    const kvs_slice slice =
        part.slices.empty() ? kvs_slice{0, piece_bytes_, 1, 0} : part.slices[part.slices.size() == 1 ? 0 : piece];
    std::vector<size_t> all;
    for (size_t run = 0; run < slice.count; ++run) {
      for (size_t at = 0; at < slice.size; at += stream_.unit) all.push_back(slice.offset + run * slice.stride + at);
    }
    return all;
  }

  const Client& client_;
  Stream stream_;
  size_t splits_, piece_bytes_ = 0;
  std::string name_;
  Words keys_;
  std::optional<Cache> cache_;
  std::optional<Lease> lease_;
  std::vector<size_t> starts_;
};

std::string_view whole_arena(const TransferNode& node) {
  const kvs_mapping* arena = nullptr;
  check(kvs_hold_mapping(node.client.get(), 0, &arena));
  const std::string_view bytes(static_cast<const char*>(arena->readable), arena->size);
  kvs_release_mapping(arena);  // The client keeps it.
  return bytes;
}

enum class Way { kPull, kPush, kLocal };

class TransferModelTest : public TransferPair {
 protected:
  void run_cases(Way way) {
    constexpr uint64_t kCases = 100;
    for (uint64_t seed = 0; seed < kCases && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      const TransferNode& to = seed % 2 == 0 ? here_ : there_;
      const TransferNode& other = seed % 2 == 0 ? there_ : here_;
      run_case(way, seed * 3 + static_cast<uint64_t>(way), way == Way::kLocal ? to : other, to);
    }
    EXPECT_TRUE(settles(here_.sidecar));
    EXPECT_TRUE(settles(there_.sidecar));
  }

 private:
  void run_case(Way way, uint64_t seed, const TransferNode& from, const TransferNode& to) {
    TransferDice dice(seed);
    const bool from_cache = dice.below(3) != 0, to_cache = dice.below(3) != 0;
    Stream out{std::array<size_t, 4>{1, 7, 64, 256}[dice.below(4)], 1, 1,
               std::vector(1 + dice.below(6), 1 + dice.below(8))};
    if (from_cache || to_cache) out = {out.unit, 1 + dice.below(4), 1 + dice.below(3), out.parts};
    if (dice.below(3) == 0) std::ranges::generate(out.parts, [&] { return 1 + dice.below(8); });
    Stream in = out;
    // A gather or a scatter.
    if (dice.below(3) == 0) (dice.below(2) == 0 ? in : out).parts = {std::reduce(out.parts.begin(), out.parts.end())};

    const std::string name = std::to_string(seed);
    const RandomSide source(dice, from, "source " + name, out, from_cache, true);
    const RandomSide destination(dice, to, "destination " + name, in, to_cache, false);
    const std::vector<size_t> reads = source.offsets(), writes = destination.offsets();
    ASSERT_EQ(reads.size(), writes.size());
    sent_ = whole_arena(from);
    expected_ = whole_arena(to);
    for (size_t i = 0; i < reads.size(); ++i) sent_.copy(&expected_[writes[i]], out.unit, reads[i]);

    if (way == Way::kPull) {
      Task::transfer(to.client, source.published(from.address()), destination.part).succeed();
    } else if (way == Way::kLocal) {
      Task::transfer(to.client, dice.below(2) == 0 ? source.part : source.published(""), destination.part).succeed();
    } else {
      const bool is_streamed = from_cache && dice.below(2) == 0;
      const Task receive = Task::receive(to.client, name, destination.part);
      const Task push = Task::transfer(from.client, source.part, {.peer = to.address(), .receive = name},
                                       is_streamed ? KVS_TRANSFER_STREAMED : 0);
      for (size_t layer = 1; is_streamed && layer <= out.layers; ++layer) push.ready(layer);
      push.succeed();
      // The sender's "done" alone must mean that the bytes are there.
      EXPECT_TRUE(whole_arena(to) == expected_);
      receive.succeed();
    }
    EXPECT_TRUE(whole_arena(to) == expected_);
    EXPECT_TRUE(way == Way::kLocal || whole_arena(from) == sent_);
  }

  std::string sent_, expected_;
};

TEST_F(TransferModelTest, PullsMatchTheReference) { run_cases(Way::kPull); }
TEST_F(TransferModelTest, PushesMatchTheReference) { run_cases(Way::kPush); }
TEST_F(TransferModelTest, LocalCopiesMatchTheReference) { run_cases(Way::kLocal); }

}  // namespace
}  // namespace kvside::test

#include "sidecar/transfers/selection.h"

#include <numeric>

namespace kvside {
namespace {

// The bytes that each piece has in one tensor of one layer.
std::vector<uint64_t> part_sizes(const Shape& shape, Cut cut, std::string_view name) {
  std::vector<uint64_t> sizes = shape.sizes;
  const uint64_t parts = shape.layers != 0 ? 1 : uint64_t{cut.layers} * cut.tensors;
  for (size_t piece = 0; piece < sizes.size(); ++piece) {
    if (sizes[piece] % parts != 0) {
      throw Error(KVS_INVALID, "piece {} of {} has {} bytes, which do not divide into {} layers of {} tensors", piece,
                  name, sizes[piece], cut.layers, cut.tensors);
    }
    sizes[piece] /= parts;
  }
  return sizes;
}

}  // namespace

void add_range(std::vector<payload::Range>& ranges, uint64_t offset, uint64_t size) {
  if (ranges.empty() || ranges.back().offset + ranges.back().size != offset) ranges.push_back({offset, 0});
  ranges.back().size += size;
}

void check_stored(const Shape& source) {
  if (const auto missing = std::ranges::find(source.sizes, 0); missing != source.sizes.end()) {
    throw Error(KVS_NOT_FOUND, "piece {} of the source is not stored", missing - source.sizes.begin());
  }
}

Cut match(const Shape& source, const Shape& destination) {
  const Shape& cache = destination.layers != 0 ? destination : source;
  if (source.layers != 0 && (source.layers != cache.layers || source.tensors != cache.tensors)) {
    throw Error(KVS_LAYOUT_MISMATCH, "the source has {} layers of {} tensors, and the destination {} of {}",
                source.layers, source.tensors, destination.layers, destination.tensors);
  }
  // A peer can claim any shape.
  constexpr uint64_t kSizeMax = UINT64_MAX / KVS_KEYS_MAX;
  if (source.sizes.empty() || std::ranges::max(source.sizes) > kSizeMax ||
      (cache.layers != 0 && (cache.layers > KVS_LAYERS_MAX || cache.tensors - 1 >= KVS_TENSORS_MAX))) {
    throw Error(KVS_INVALID, "the source has a shape that no memory can have");
  }
  const Cut cut =
      cache.layers != 0 ? Cut{static_cast<uint32_t>(cache.layers), static_cast<uint32_t>(cache.tensors)} : Cut{};
  if (const uint64_t ranges = source.sizes.size() * cut.tensors; ranges > KVS_RANGES_MAX) {
    throw Error(KVS_LIMIT, "the source has {} ranges in a layer, past the limit of {}", ranges, KVS_RANGES_MAX);
  }
  const std::vector<uint64_t> from = part_sizes(source, cut, "the source");
  const std::vector<uint64_t> to = part_sizes(destination, cut, "the destination");
  const std::string_view where = cache.layers != 0 ? " in each tensor" : "";

  if (cache.layers != 0 || from.size() != to.size()) check_stored(source);
  if (from.size() == to.size()) {
    for (size_t piece = 0; piece < from.size(); ++piece) {
      if (from[piece] == 0 || from[piece] == to[piece]) continue;
      throw Error(KVS_INVALID, "piece {} has {} bytes{} at the source, and {} at the destination", piece, from[piece],
                  where, to[piece]);
    }
  } else if (from.size() != 1 && to.size() != 1) {
    throw Error(KVS_INVALID, "the source has {} pieces and the destination {}; they must be as many, or one side one",
                from.size(), to.size());
  } else if (std::reduce(from.begin(), from.end()) != std::reduce(to.begin(), to.end())) {
    throw Error(KVS_INVALID, "the source has {} bytes{}, and the destination {}", std::reduce(from.begin(), from.end()),
                where, std::reduce(to.begin(), to.end()));
  }
  return cut;
}

Selection::Selection(Store& store, uint64_t session, const Side& side, Use use) : store_(store), use_(use) {
  check_side(side, name());
  if (!side.receive.empty() || (use == Use::kDestination && side.target == 0)) {
    throw Error(KVS_INVALID, "{}",
                use == Use::kSource ? "a receive task cannot be a source"
                                    : "a destination on this node is the id of a cache or a reservation");
  }
  const NamespaceId space = side.target != 0 ? kNoNamespace : store.namespaces.find(side.space, side.layout);
  const Hold* hold =
      side.target != 0 ? store.holds.find({session, side.target}) : store.holds.find_cache(space, side.cache);
  if (!side.keys.empty()) {
    select_objects(store.find({.spaces = {&space, 1}, .keys = side.keys, .each = true}), side);
  } else if (hold == nullptr && side.target == 0) {
    throw Error(KVS_NOT_FOUND, "there is no cache {:?} in the namespace {:?}", side.cache, side.space);
  } else if (hold == nullptr || hold->about.kind >= HoldKind::kTask) {
    throw Error(KVS_NOT_FOUND, "there is no cache, reservation or lease {}", side.target);
  } else if (hold->about.kind == HoldKind::kCache) {
    select_blocks(*hold, side);
  } else if (hold->about.kind == HoldKind::kLease && use == Use::kDestination) {
    throw Error(KVS_INVALID, "a lease cannot be a destination, since objects never change");
  } else {
    select_objects(std::span(hold->entries).subspan(hold->about.kind == HoldKind::kLease ? 0 : 1), side);
  }

  (void)check(is_cache() ? Cut{static_cast<uint32_t>(layers_), static_cast<uint32_t>(tensors_)} : Cut{});
  if (use == Use::kDestination) {
    const std::vector<payload::Range> covered = footprint();
    const auto twice = std::ranges::adjacent_find(covered, [](payload::Range before, payload::Range after) {
      return before.offset + before.size > after.offset;
    });
    if (twice != covered.end()) {
      const uint64_t at = twice[1].offset;
      const auto piece = std::find_if(pieces_.rbegin(), pieces_.rend(), [&](const Piece& some) {
        return at >= some.offset && at - some.offset < (some.count - 1) * some.stride + some.size;
      });
      throw Error(KVS_INVALID, "the destination has bytes of index {} twice",
                  side.blocks.at(pieces_.rend() - piece - 1));
    }
  }
  // Last, since a constructor that throws has no destructor.
  for (const Slot slot : pinned_) store_.objects.pin(slot);
}

Selection::~Selection() {
  for (const Slot slot : pinned_) store_.objects.unpin(slot);
}

void Selection::select_blocks(const Hold& cache, const Side& side) {
  const CacheLayout& layout = cache.about.layout;
  if (side.first_layer >= layout.layers || side.layer_count > layout.layers - side.first_layer) {
    throw Error(KVS_INVALID, "{} names layer {}, and its cache has layers 0 to {}", name(),
                side.first_layer + std::max<uint64_t>(side.layer_count, 1) - 1, layout.layers - 1);
  }
  if (side.blocks.empty()) throw Error(KVS_INVALID, "{} is a cache, so it needs a list of blocks", name());
  const ObjectRecord& memory = store_.objects[pinned_.emplace_back(cache.entries.front())];
  first_layer_ = side.first_layer;
  layers_ = side.layer_count != 0 ? side.layer_count : layout.layers - first_layer_;
  tensors_ = layout.tensors;
  const uint64_t block_bytes = memory.size / layout.pages();
  tensor_bytes_ = block_bytes * layout.blocks;
  for (const uint64_t block : side.blocks) {
    if (block >= layout.blocks) {
      throw Error(KVS_INVALID, "{} names block {}, at position {}, and its cache has blocks 0 to {}", name(), block,
                  pieces_.size(), layout.blocks - 1);
    }
    add_piece(side, block, memory.offset + block * block_bytes, block_bytes);
  }
}

void Selection::select_objects(std::span<const Slot> slots, const Side& side) {
  if (side.first_layer != 0 || side.layer_count != 0) {
    throw Error(KVS_INVALID, "{} is no cache, so it has no layers; select its bytes with a slice", name());
  }
  const size_t count = side.blocks.empty() ? slots.size() : side.blocks.size();
  if (slots.empty()) throw Error(KVS_INVALID, "{} has no objects", name());
  if (count > KVS_KEYS_MAX) throw Error(KVS_LIMIT, "{} pieces are past the limit of {}", count, KVS_KEYS_MAX);
  for (size_t position = 0; position < count; ++position) {
    const uint64_t index = side.blocks.empty() ? position : side.blocks[position];
    if (index >= slots.size()) {
      throw Error(KVS_INVALID, "{} names index {}, at position {}, and it has indices 0 to {}", name(), index, position,
                  slots.size() - 1);
    }
    const Slot slot = slots[index];
    if (use_ == Use::kDestination && (slot == kNoSlot || store_.objects[slot].state != State::kReserved)) {
      throw Error(KVS_INVALID, "slot {} of the destination cannot be written: its key exists or found no room", index);
    }
    if (slot == kNoSlot) {
      pieces_.emplace_back();
    } else {
      add_piece(side, index, store_.objects[slot].offset, store_.objects[slot].size);
      pinned_.push_back(slot);
    }
  }
  if (side.slice_count() > 1 && side.slice_count() != count) {
    throw Error(KVS_INVALID, "{} has {} slices for {} pieces", name(), side.slice_count(), count);
  }
}

void Selection::add_piece(const Side& side, uint64_t index, uint64_t offset, uint64_t size) {
  const kvs_slice slice = side.slice(pieces_.size());
  const uint64_t room = size - std::min(size, slice.offset);
  Piece piece{offset + slice.offset, slice.size != 0 ? slice.size : room, std::max<uint64_t>(slice.count, 1),
              slice.stride};
  if (piece.count > 1 && piece.stride < piece.size) {
    throw Error(KVS_INVALID, "a slice of {} has runs of {} bytes, which overlap at a stride of {}", name(), piece.size,
                piece.stride);
  }
  if (room == 0 || piece.size > room || (piece.count > 1 && piece.count - 1 > (room - piece.size) / piece.stride)) {
    throw Error(KVS_INVALID, "{} names {} bytes{} from offset {} of {} {}, past the end of its {} bytes", name(),
                piece.size, piece.count > 1 ? fmt::format(", {} times every {},", piece.count, piece.stride) : "",
                slice.offset, is_cache() ? "block" : "object", index, size);
  }
  if (piece.stride == piece.size) piece.size *= std::exchange(piece.count, 1);
  pieces_.push_back(piece);
}

Shape Selection::shape() const {
  Shape shape{layers_, tensors_};
  shape.sizes.reserve(pieces_.size());
  for (const Piece& piece : pieces_) shape.sizes.push_back(piece.size * piece.count);
  return shape;
}

uint64_t Selection::bytes() const {
  uint64_t bytes = 0;
  for (const Piece& piece : pieces_) bytes += piece.size * piece.count;
  return is_cache() ? bytes * tensors_ : bytes;
}

uint64_t Selection::check(Cut cut) const {
  if (is_cache() ? cut.layers != layers_ || cut.tensors != tensors_
                 : cut.layers - 1 >= KVS_LAYERS_MAX || cut.tensors - 1 >= KVS_TENSORS_MAX) {
    throw Error(KVS_INVALID, "{} cannot have {} layers of {} tensors", name(), cut.layers, cut.tensors);
  }
  uint64_t ranges = 0;
  for (const Piece& piece : pieces_) {
    ranges += is_cache() ? std::min<uint64_t>(piece.count, UINT32_MAX) * tensors_
                         : std::max<uint64_t>(cut.tensors, piece.count / cut.layers);
  }
  if (ranges > KVS_RANGES_MAX) {
    throw Error(KVS_LIMIT, "{} has {} ranges in a layer, past the limit of {}", name(), ranges, KVS_RANGES_MAX);
  }
  return ranges;
}

void Selection::append(Cut cut, uint32_t layer, std::vector<payload::Range>& ranges) const {
  // A cache has the whole piece in each tensor. An object has one part for each.
  const uint64_t parts = is_cache() ? 1 : uint64_t{cut.layers} * cut.tensors;
  for (uint64_t tensor = 0; tensor < cut.tensors; ++tensor) {
    const uint64_t part = (first_layer_ + layer) * cut.tensors + tensor;
    for (const Piece& piece : pieces_) {
      uint64_t left = piece.size * piece.count / parts;
      if (left == 0) continue;
      const uint64_t skipped = is_cache() ? 0 : part * left;
      uint64_t run = piece.offset + part * tensor_bytes_ + skipped / piece.size * piece.stride;
      for (uint64_t within = skipped % piece.size; left != 0; within = 0, run += piece.stride) {
        const uint64_t size = std::min(left, piece.size - within);
        add_range(ranges, run + within, size);
        left -= size;
      }
    }
  }
}

std::vector<payload::Range> Selection::footprint() const {
  std::vector<payload::Range> ranges;
  for (const Piece& piece : pieces_) {
    for (uint64_t run = 0; run < piece.count; ++run) ranges.push_back({piece.offset + run * piece.stride, piece.size});
  }
  std::ranges::sort(ranges, {}, &payload::Range::offset);
  return ranges;
}

bool Selection::shares_layers(const Selection& other) const {
  return !is_cache() ||
         (first_layer_ < other.first_layer_ + other.layers_ && other.first_layer_ < first_layer_ + layers_);
}

std::optional<size_t> Selection::first_outside(std::span<const payload::Range> footprint) const {
  std::vector<payload::Range> merged;
  for (const payload::Range range : footprint) add_range(merged, range.offset, range.size);
  for (size_t position = 0; position < pieces_.size(); ++position) {
    const Piece& piece = pieces_[position];
    for (uint64_t run = 0, offset = piece.offset; run < piece.count; ++run, offset += piece.stride) {
      const auto after = std::ranges::upper_bound(merged, offset, {}, &payload::Range::offset);
      if (after == merged.begin() || offset + piece.size > after[-1].offset + after[-1].size) return position;
    }
  }
  return std::nullopt;
}

bool overlap(std::span<const payload::Range> left, std::span<const payload::Range> right) {
  while (!left.empty() && !right.empty()) {
    if (left.front().offset > right.front().offset) std::swap(left, right);
    if (left.front().offset + left.front().size > right.front().offset) return true;
    left = left.subspan(1);
  }
  return false;
}

}  // namespace kvside

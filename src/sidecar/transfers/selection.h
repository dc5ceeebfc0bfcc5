// One side of a transfer, checked and compiled to byte ranges of the arena.
//
// The bytes of a transfer form one stream for each layer: tensor after tensor, and in each the pieces in their order.
// The two sides cut that stream into ranges independently.
#pragma once

#include "payload/transfer.h"
#include "sidecar/peers/read_request.h"
#include "sidecar/store/store.h"

namespace kvside {

// What one side must know of the other.
struct Shape {
  uint64_t layers = 0, tensors = 0;  // 0 unless it is a cache.
  // The bytes of each piece, and for a cache those in one tensor. 0 is an object that is missing.
  std::vector<uint64_t> sizes;
};

// Appends a range, or extends the last.
void add_range(std::vector<payload::Range>& ranges, uint64_t offset, uint64_t size);
// Throws KVS_NOT_FOUND if a piece is missing.
void check_stored(const Shape& source);
// Throws, naming what differs, unless the sides fit. A source's piece may be missing only where nothing depends on it.
Cut match(const Shape& source, const Shape& destination);

class Selection {
 public:
  enum class Use { kSource, kDestination };

  // Pins the memory. `session` owns the side's `target`. Throws, naming the bad index and the valid range.
  Selection(Store& store, uint64_t session, const Side& side, Use use);
  Selection(Selection&& other) noexcept = default;
  Selection& operator=(Selection&&) = delete;
  ~Selection();

  [[nodiscard]] Shape shape() const;
  [[nodiscard]] bool is_cache() const { return layers_ != 0; }
  [[nodiscard]] uint64_t first_layer() const { return first_layer_; }
  [[nodiscard]] std::span<const Slot> pinned() const { return pinned_; }
  // Needs a piece that is not missing.
  [[nodiscard]] const NamespaceRecord& space() const {
    return *store_.namespaces.at(store_.objects[pinned_.front()].space);
  }
  // Layers of a cache, and otherwise pieces.
  [[nodiscard]] size_t items() const { return is_cache() ? layers_ : pieces_.size(); }
  // The bytes of one layer of a cache, and otherwise of all pieces.
  [[nodiscard]] uint64_t bytes() const;
  // Call for a destination that gets the bytes of stored objects, which may be of any age.
  void note_import() const { store_.namespaces.usage(store_.objects[pinned_.front()].space).is_all_new = false; }
  void leave_out(size_t piece) { pieces_[piece] = {}; }

  // Returns about how many ranges one layer has. Throws if that is past the limit, or the cut does not fit.
  [[nodiscard]] uint64_t check(Cut cut) const;
  // Appends the ranges of one layer, counted from the first. Neighbours are merged.
  void append(Cut cut, uint32_t layer, std::vector<payload::Range>& ranges) const;

  // The bytes that it covers, in order: for a cache, those of layer 0 and tensor 0.
  [[nodiscard]] std::vector<payload::Range> footprint() const;
  // The position of the first piece that is not all inside a destination's footprint.
  [[nodiscard]] std::optional<size_t> first_outside(std::span<const payload::Range> footprint) const;
  [[nodiscard]] bool shares_layers(const Selection& other) const;

 private:
  struct Piece {
    uint64_t offset = 0;  // In the arena; for a cache, in layer 0 and tensor 0.
    uint64_t size = 0, count = 0, stride = 0;
  };

  void select_blocks(const Hold& cache, const Side& side);
  void select_objects(std::span<const Slot> slots, const Side& side);
  void add_piece(const Side& side, uint64_t index, uint64_t offset, uint64_t size);
  [[nodiscard]] std::string_view name() const { return use_ == Use::kSource ? "the source" : "the destination"; }

  Store& store_;
  Use use_;
  std::vector<Piece> pieces_;
  std::vector<Slot> pinned_;
  uint64_t first_layer_ = 0, layers_ = 0, tensors_ = 0, tensor_bytes_ = 0;
};

// Whether two footprints have a byte in common.
bool overlap(std::span<const payload::Range> left, std::span<const payload::Range> right);

}  // namespace kvside

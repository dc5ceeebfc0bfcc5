#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/posix.h"
#include "shm/format.h"

namespace kvside {

// Places extents in the arena, in O(1), and joins neighbouring holes at once. Holes are listed by size class, with
// a bitmap of the classes that have one, as in TLSF (Masmano et al., 2004). All of it is private memory.
class Allocator {
 public:
  // An extent, which has the number of its object's slot, or a hole. 0 is the edge of the arena.
  using Block = uint32_t;

  Allocator(uint64_t capacity, uint32_t slots);

  // Sizes are multiples of kExtentAlignment.
  [[nodiscard]] bool fits(uint64_t size) const { return find_hole(size) != 0; }
  // Needs fits(size). Returns the offset.
  uint64_t allocate(Slot slot, uint64_t size);
  // Takes a given extent, past all that were taken before. False if it is not free.
  [[nodiscard]] bool claim(Slot slot, uint64_t offset, uint64_t size);
  // Returns the hole that the extent is now part of, or 0 if the slot has no extent.
  Block release(Slot slot);
  // A closed hole is given to nobody. Release nothing until it is open again.
  void close(Block hole);
  // Of the holes in a size's own class, fits() looks at only one, which is this one from now on.
  void open(Block hole);

  [[nodiscard]] uint64_t free_bytes() const { return free_bytes_; }
  [[nodiscard]] uint64_t holes() const { return holes_; }
  // The size of a hole of the largest class, so another may be a sixteenth larger.
  [[nodiscard]] uint64_t largest_hole() const;

  // The blocks in the order of their addresses, in a ring through 0.
  [[nodiscard]] Block before(Block block) const { return nodes_[block].before; }
  [[nodiscard]] Block after(Block block) const { return nodes_[block].after; }
  [[nodiscard]] uint64_t size(Block block) const { return nodes_[block].size; }
  [[nodiscard]] bool is_hole(Block block) const { return block >= first_hole_; }

 private:
  static constexpr unsigned kSplitBits = 4;  // Each power of two has 16 classes.
  static constexpr unsigned kClasses = 64U << kSplitBits;

  struct Node {
    uint64_t offset, size;
    Block before, after;
    Block previous, next;  // In a hole's class.
  };

  static unsigned class_of(uint64_t size);
  [[nodiscard]] Block find_hole(uint64_t size) const;
  void place(Block block, uint64_t offset, uint64_t size, Block ahead_of);
  void displace(Block block);
  Block add_hole(uint64_t offset, uint64_t size, Block ahead_of);
  void remove_hole(Block hole);
  void carve(Block hole, Slot slot, uint64_t offset, uint64_t size);

  Block first_hole_;
  Block unused_;     // No node from here on was ever used.
  Block spare_ = 0;  // A list of the hole nodes that are not in use.
  LazyArray<Node> nodes_;
  std::array<Block, kClasses> classes_{};
  std::array<uint64_t, kClasses / 64> filled_{};
  uint64_t free_bytes_ = 0, holes_ = 0;
};

}  // namespace kvside

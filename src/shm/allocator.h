#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/posix.h"
#include "shm/format.h"

namespace kvside {

// Places extents in the arena, in O(1), and joins neighbouring holes at once. Holes are listed by size class, with
// a bitmap of the classes that have one, as in TLSF (Masmano et al., 2004). All of it is private memory.
//
// The arena can have zones, such as NUMA nodes. A hole is listed in the zone where it starts, and may reach into
// others.
class Allocator {
 public:
  // An extent, which has the number of its object's slot, or a hole. 0 is the edge of the arena.
  using Block = uint32_t;

  using Zone = uint8_t;
  static constexpr Zone kAnyZone = UINT8_MAX;

  // Each zone but the last has `zone_bytes`.
  Allocator(uint64_t capacity, uint32_t slots, uint64_t zone_bytes = UINT64_MAX);

  // Sizes are multiples of kExtentAlignment.
  [[nodiscard]] bool fits(uint64_t size) const {
    return std::ranges::any_of(zones_, [&](const Holes& holes) { return find_hole(holes, size) != 0; });
  }
  // Whether an extent could start in that zone.
  [[nodiscard]] bool fits(uint64_t size, Zone zone) const { return find_place(size, zone).first != 0; }
  // Needs fits(size), and takes another zone if it must. With no zone, the zones take turns. Returns the offset.
  uint64_t allocate(Slot slot, uint64_t size, Zone zone = kAnyZone);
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

  struct Holes {
    std::array<Block, kClasses> classes{};
    std::array<uint64_t, kClasses / 64> filled{};
    Block reaching_in = 0;  // It starts in an earlier zone.
  };

  static unsigned class_of(uint64_t size);
  [[nodiscard]] Block find_hole(const Holes& holes, uint64_t size) const;
  // A hole, or 0, and an offset in it.
  [[nodiscard]] std::pair<Block, uint64_t> find_place(uint64_t size, size_t zone) const;
  // Returns the hole's own zone. The later ones that it covers get `reaching_in`.
  Holes& mark_zones(const Node& hole, Block reaching_in);
  void place(Block block, uint64_t offset, uint64_t size, Block ahead_of);
  void displace(Block block);
  Block add_hole(uint64_t offset, uint64_t size, Block ahead_of);
  void remove_hole(Block hole);
  void carve(Block hole, Slot slot, uint64_t offset, uint64_t size);

  Block first_hole_;
  Block unused_;     // No node from here on was ever used.
  Block spare_ = 0;  // A list of the hole nodes that are not in use.
  LazyArray<Node> nodes_;
  uint64_t zone_bytes_;
  std::vector<Holes> zones_;
  size_t turn_ = 0;
  uint64_t free_bytes_ = 0, holes_ = 0;
};

}  // namespace kvside

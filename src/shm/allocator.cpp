#include "shm/allocator.h"

#include <bit>

namespace kvside {

// There is at most one more hole than there are extents.
Allocator::Allocator(uint64_t capacity, uint32_t slots, uint64_t zone_bytes)
    : first_hole_(slots),
      unused_(slots),
      nodes_(size_t{2} * slots + 1),
      zone_bytes_(zone_bytes),
      zones_((capacity - 1) / zone_bytes + 1) {
  add_hole(0, capacity, 0);
}

uint64_t Allocator::allocate(Slot slot, uint64_t size, Zone zone) {
  for (size_t next = zone < zones_.size() ? zone : turn_++;; ++next) {
    const auto [hole, offset] = find_place(size, next % zones_.size());
    if (hole == 0) continue;
    carve(hole, slot, offset, size);
    return offset;
  }
}

std::pair<Allocator::Block, uint64_t> Allocator::find_place(uint64_t size, size_t zone) const {
  if (zone >= zones_.size()) return {};
  if (const Block hole = find_hole(zones_[zone], size)) return {hole, nodes_[hole].offset};
  const Block hole = zones_[zone].reaching_in;
  const uint64_t start = zone * zone_bytes_;
  return {hole != 0 && nodes_[hole].offset + nodes_[hole].size - start >= size ? hole : 0, start};
}

Allocator::Holes& Allocator::mark_zones(const Node& hole, Block reaching_in) {
  if (zones_.size() == 1) return zones_.front();
  const size_t first = hole.offset / zone_bytes_, last = (hole.offset + hole.size - 1) / zone_bytes_;
  for (size_t zone = first + 1; zone <= last; ++zone) zones_[zone].reaching_in = reaching_in;
  return zones_[first];
}

bool Allocator::claim(Slot slot, uint64_t offset, uint64_t size) {
  const Block last = before(0);
  const Node& node = nodes_[last];
  if (!is_hole(last) || offset < node.offset || size > node.size || offset - node.offset > node.size - size) {
    return false;
  }
  carve(last, slot, offset, size);
  return true;
}

Allocator::Block Allocator::release(Slot slot) {
  uint64_t offset = nodes_[slot].offset;
  uint64_t size = std::exchange(nodes_[slot].size, 0);
  if (size == 0) return 0;
  for (const Block neighbour : {before(slot), after(slot)}) {
    if (!is_hole(neighbour)) continue;
    offset = std::min(offset, nodes_[neighbour].offset);
    size += nodes_[neighbour].size;
    remove_hole(neighbour);
  }
  displace(slot);
  return add_hole(offset, size, after(slot));
}

void Allocator::close(Block hole) {
  const Node& node = nodes_[hole];
  const unsigned size_class = class_of(node.size);
  Holes& holes = mark_zones(node, 0);
  (node.previous != 0 ? nodes_[node.previous].next : holes.classes[size_class]) = node.next;
  nodes_[node.next].previous = node.previous;
  if (holes.classes[size_class] == 0) holes.filled[size_class / 64] &= ~(uint64_t{1} << (size_class % 64));
  free_bytes_ -= node.size;
  --holes_;
}

void Allocator::open(Block hole) {
  Node& node = nodes_[hole];
  const unsigned size_class = class_of(node.size);
  Holes& holes = mark_zones(node, hole);
  node.previous = 0;
  node.next = std::exchange(holes.classes[size_class], hole);
  nodes_[node.next].previous = hole;
  holes.filled[size_class / 64] |= uint64_t{1} << (size_class % 64);
  free_bytes_ += node.size;
  ++holes_;
}

uint64_t Allocator::largest_hole() const {
  uint64_t largest = 0;
  for (const Holes& holes : zones_) {
    size_t word = holes.filled.size() - 1;
    while (word != 0 && holes.filled[word] == 0) --word;
    if (holes.filled[word] != 0)
      largest = std::max(largest, nodes_[holes.classes[word * 64 + std::bit_width(holes.filled[word]) - 1]].size);
  }
  return largest;
}

unsigned Allocator::class_of(uint64_t size) {
  const unsigned power = std::bit_width(size) - 1;
  return power << kSplitBits | ((size >> (power - kSplitBits)) & ((1U << kSplitBits) - 1));
}

// The newest hole of the size's own class may fit, which serves a cache of equal objects exactly. Any hole of a
// higher class does.
Allocator::Block Allocator::find_hole(const Holes& holes, uint64_t size) const {
  const unsigned own = class_of(size);
  if (nodes_[holes.classes[own]].size >= size) return holes.classes[own];
  uint64_t mask = ~uint64_t{1} << (own % 64);
  for (unsigned word = own / 64; word < holes.filled.size(); ++word, mask = UINT64_MAX) {
    if (const uint64_t bits = holes.filled[word] & mask) return holes.classes[word * 64 + std::countr_zero(bits)];
  }
  return 0;
}

void Allocator::place(Block block, uint64_t offset, uint64_t size, Block ahead_of) {
  nodes_[block] = {.offset = offset, .size = size, .before = before(ahead_of), .after = ahead_of};
  nodes_[before(ahead_of)].after = block;
  nodes_[ahead_of].before = block;
}

void Allocator::displace(Block block) {
  nodes_[before(block)].after = after(block);
  nodes_[after(block)].before = before(block);
}

Allocator::Block Allocator::add_hole(uint64_t offset, uint64_t size, Block ahead_of) {
  const Block hole = spare_ != 0 ? std::exchange(spare_, nodes_[spare_].next) : unused_++;
  place(hole, offset, size, ahead_of);
  open(hole);
  return hole;
}

void Allocator::remove_hole(Block hole) {
  close(hole);
  displace(hole);
  nodes_[hole].next = std::exchange(spare_, hole);
}

void Allocator::carve(Block hole, Slot slot, uint64_t offset, uint64_t size) {
  const Node whole = nodes_[hole];
  remove_hole(hole);
  if (offset > whole.offset) add_hole(whole.offset, offset - whole.offset, whole.after);
  place(slot, offset, size, whole.after);
  const uint64_t rest = whole.offset + whole.size - (offset + size);
  if (rest != 0) add_hole(offset + size, rest, whole.after);
}

}  // namespace kvside

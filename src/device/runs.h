#pragma once

#include <kvside_device.h>

#include <vector>

#include "base/entry.h"
#include "device/tiles.h"

namespace kvside::device {

// The blocks of each object of a copy.
class Runs {
 public:
  // With no lengths, each object has one block.
  Runs(size_t objects, const uint32_t* lengths, const uint32_t* blocks) {
    for (size_t object = 0; object < objects; ++object) {
      const uint32_t length = lengths != nullptr ? lengths[object] : 1;
      if (length == 0) throw Error(KVS_INVALID, "object {} has no blocks", object);
      ends_.push_back(ends_.back() + length);
    }
    const std::span all = need(blocks, ends_.back(), "blocks");
    blocks_.assign(all.begin(), all.end());
  }

  std::span<const uint32_t> operator[](size_t object) const {
    return std::span(blocks_).subspan(ends_[object], ends_[object + 1] - ends_[object]);
  }
  void add_moves(size_t object, uint64_t arena_offset, uint64_t block_bytes, std::vector<Move>& moves) const {
    for (const uint32_t block : (*this)[object]) {
      if (block != KVS_NO_BLOCK) moves.push_back({arena_offset, block});
      arena_offset += block_bytes;
    }
  }

 private:
  std::vector<size_t> ends_{0};
  std::vector<uint32_t> blocks_;
};

}  // namespace kvside::device

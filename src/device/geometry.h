#pragma once

#include <kvside_device.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "device/tiles.h"

namespace kvside::device {

// An engine's tensors, arranged for copying. They must follow the rules of kvs_tensor.
struct Geometry {
  struct Group {
    uint64_t object_bytes = 0;
    uint32_t block_count = UINT32_MAX;
    bool has_gap = false;
  };
  // Neighbouring planes of one layer and group, which one job copies.
  struct Step {
    uint32_t group;
    uint32_t first_plane;
    uint32_t plane_count = 0;
    uint64_t page_bytes_max = 0;
  };

  explicit Geometry(std::span<const kvs_tensor> tensors) {
    for (const kvs_tensor& tensor : tensors) {
      if (tensor.group >= groups.size()) groups.resize(tensor.group + 1);
      if (tensor.layer == layers.size()) layers.emplace_back();
      Group& group = groups[tensor.group];
      const uint64_t offset = std::exchange(group.object_bytes, group.object_bytes + tensor.page_bytes);
      group.has_gap = group.has_gap || tensor.data == nullptr;
      if (tensor.data == nullptr) continue;
      std::vector<Step>& steps = layers.back();
      if (steps.empty() || steps.back().group != tensor.group) {
        steps.push_back({tensor.group, static_cast<uint32_t>(planes.size())});
      }
      ++steps.back().plane_count;
      steps.back().page_bytes_max = std::max<uint64_t>(steps.back().page_bytes_max, tensor.page_bytes);
      planes.push_back({static_cast<char*>(tensor.data), tensor.stride_bytes, tensor.page_bytes, offset});
      group.block_count = std::min(group.block_count, tensor.block_count);
    }
  }

  std::vector<Plane> planes;
  std::vector<Group> groups;
  std::vector<std::vector<Step>> layers;
};

}  // namespace kvside::device
